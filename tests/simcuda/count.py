"""Device calls in one steady LoRA step on 32 sequences, beside Trainer's.

`SIM_SM=75 python -m tests.simcuda.count llama gemma3_text` prints a table. Without model types, it takes all that pack.
"""

from . import simcuda  # isort: skip

import argparse
import contextlib
import io
import json
import os
import tempfile

import torch
from transformers import Trainer

from lean_trainer import LeanTrainer

from ..helpers import ROOT, make_rows, with_lora
from ..zoo import tiny_model
from .steps import HALF, loaded, run


def count(kind, model_type, dtype=HALF, sequences=32, loading=None, **shape):
    """The counts of a step whose sequences have 8 to 39 tokens."""
    model = with_lora(loaded(tiny_model(model_type, **shape).to(dtype), **loading or {}))
    rows = make_rows([8 + index % 32 for index in range(sequences)])
    return run(model, rows, dtype, (sequences, 1), kind).counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=json.loads((ROOT / "tests/zoo_packs.json").read_text()))
    parser.add_argument("--dtype", choices=["bfloat16", "float16"])
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype) if options.dtype else HALF
    print(f"| sm_{simcuda.SM}, {dtype} | Trainer | LeanTrainer | share | forwards |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for model_type in options.model_types:
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    stock, ours = (count(kind, model_type, dtype) for kind in (Trainer, LeanTrainer))
            except Exception as error:  # not every tiny model can be saved, or take LoRA on all its layers
                print(f"| {model_type} | {type(error).__name__}: {str(error)[:80]!r} |", flush=True)
                continue
            before, after = stock.kernels.total(), ours.kernels.total()
            print(f"| {model_type} | {before:,} | {after:,} | {after / before:.0%} | {ours.forwards} |", flush=True)


if __name__ == "__main__":
    from lean_trainer.ops import kernel_choice

    kernel_choice.has_triton = lambda: False  # Triton has no simulated card
    main()
