"""Everything that needs a GPU, in one command: the short tests marked `gpu`, whole steps of a 1B Llama, and the loss.

It needs no model from the hub, nor trl or datasets. It shrinks each workload until `Trainer` fits the card, and stops
within the time given. The model is a saved checkpoint that `from_pretrained` loads, and each of our runs ends with
`verify()`. The Markdown table is written again after every run, so an interrupted command loses nothing.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import harness

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LLAMA_1B |= {
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
TINY = LLAMA_1B | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 1000}
# A workload's name, batch, accumulation and longest sequence, and its contenders. The most telling come first.
STEPS = [
    ("mixed", 32, 1, 256, ["LeanTrainer", "Trainer"]),
    ("mixed", 1, 16, 256, ["LeanTrainer", "Trainer"]),
    ("shared-prompt", 4, 4, 1024, ["LeanTrainer", "Trainer"]),
    ("pairs", 8, 1, 512, ["LeanTrainer, pairwise", "Trainer, pairwise"]),
    ("long", 1, 1, 4096, ["+ offload", "+ tiling", "Trainer, checkpointing"]),
]
USABLE = 0.75  # of the card; the rest is for its driver, and for what the allocator cannot reuse
PLAIN_LOSS_BYTES = 16  # for each logit, with a share for the head and its gradient
LOSSES = ["lean_trainer", "matmuls alone", "plain", "plain, compiled"]
PEER_LOSSES = {"TRL": "trl", "Liger": "liger_kernel", "cut-cross-entropy": "cut_cross_entropy", "Unsloth": "unsloth"}
PEER_STEPS = {"Trainer, flattening": "torch", "Trainer, Liger": "liger_kernel", "Unsloth": "unsloth"}


def run_tests(seconds):
    try:
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--ignore", "tests/gpu"],
            cwd=harness.ROOT,
            text=True,
            capture_output=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return False, "out of time"
    print(done.stdout[-6000:], file=sys.stderr)
    return done.returncode == 0, (done.stdout.strip() or done.stderr.strip()).splitlines()[-1]


def installed(peers, options):
    from importlib.machinery import PathFinder

    path = [*filter(None, [options.peer_path]), *sys.path]
    return [name for name, module in peers.items() if PathFinder.find_spec(module, path)]


def row(workload, name, runs, time_key, memory_key, factor=1):
    if harness.failure(runs):
        return [workload, name, harness.failure(runs)]
    figures = f"{harness.median(runs, time_key) * factor:,.1f}", f"{harness.median(runs, memory_key):,.0f}"
    return [workload, name, *figures, runs[0].get("verify", "")]


def card_bytes(options):
    import torch

    return torch.cuda.get_device_properties().total_memory if options.device == "cuda" else 0


def fitted(options, batch, length, checkpointing):
    """The batch, and then the length, halved until Trainer's step fits the card."""
    import torch
    from transformers import LlamaConfig

    from lean_trainer import estimate_memory

    config, dtype = LlamaConfig(**LLAMA_1B), getattr(torch, options.dtype)
    while length > 64:
        shape = {"batch_size": batch, "seq_len": length, "checkpointing": checkpointing}
        if estimate_memory(config, dtype=dtype, **shape).stock.total <= USABLE * options.card_bytes:
            break
        if batch > 2:
            batch //= 2
        else:
            length //= 2
    return batch, length


def step_rows(options, deadline, workload, batch, accumulation, length, names):
    if options.tiny:
        length = 32
    else:
        batch, length = fitted(options, batch, length, checkpointing=workload == "long")
    shape = {"batch": batch, "accumulation": accumulation, "max_length": length, "steps": 4, "data": workload}
    own = argparse.Namespace(
        **vars(options), **shape, model=TINY if options.tiny else LLAMA_1B, method="lora", verify=True
    )
    title = f"LoRA step, {workload}, {batch} x {accumulation}, up to {length:,} tokens"
    for name in names:
        for runs in harness.contest("benchmarks.training", own, [name], deadline=deadline).values():
            yield row(title, name, runs, "step", "mib", 1000)


def loss_rows(options, deadline, names):
    tokens, width, vocab = (64, 32, 1000) if options.tiny else (8192, 2048, 128256)
    while not options.tiny and PLAIN_LOSS_BYTES * tokens * vocab > USABLE * options.card_bytes:
        tokens //= 2
    own = argparse.Namespace(**vars(options), tokens=tokens, hidden=[width], vocab=vocab, repeats=3)
    for name in names:
        for runs in harness.contest("benchmarks.loss", own, [name], deadline=deadline).values():
            for head in ("frozen", "trained"):
                title = f"loss, {tokens:,} tokens, {width} x {vocab:,}, {head} head"
                yield row(title, name, runs, f"{width} {head} ms", f"{width} {head} MiB")


def main():
    parser = harness.parser(__doc__, rounds=1)
    parser.add_argument("--output", default="gpu-results.md")
    parser.add_argument("--minutes", type=float, default=7.8, help="what has not run by then is listed as out of time")
    parser.add_argument("--tiny", action="store_true", help="toy sizes and no tests, to try the command without a GPU")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # Kaggle has two cards, and Trainer would replicate over both
    began, options = time.monotonic(), harness.settle(parser.parse_args())
    if options.device != "cuda" and not options.tiny:
        parser.error("no GPU was found; use --tiny to try the command on a CPU")
    deadline, output = began + 60 * options.minutes, Path(options.output)
    options.card_bytes = card_bytes(options)
    passed, summary = (True, "not run") if options.tiny else run_tests(15 * options.minutes)
    output.write_text(heading := f"{harness.machine(options)}\n\nTests: {summary}\n\n")
    rows = []
    with tempfile.TemporaryDirectory() as options.checkpoint:
        for each in itertools.chain(
            *(step_rows(options, deadline, *step) for step in STEPS),
            loss_rows(options, deadline, LOSSES),
            step_rows(options, deadline, *STEPS[0][:4], installed(PEER_STEPS, options)),
            loss_rows(options, deadline, installed(PEER_LOSSES, options)),
        ):
            rows.append(each)
            table = harness.table(["workload", "contender", "ms", "peak MiB", "verify"], rows)
            output.write_text(f"{heading}{table}\n")
    print(output.read_text())
    sys.exit(not passed or any("FAILED" in each[-1] for each in rows))


if __name__ == "__main__":
    main()
