"""How much a full fine-tune learns in half precision, beside fp32. Usage: python -m benchmarks.half_precision."""

import argparse
import tempfile

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from lean_trainer import LeanTrainer

from .merging import made_up_orders


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    data, collator, loss_of = made_up_orders(options.model)

    def fall(kind, dtype):
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        before = loss_of(model)
        with tempfile.TemporaryDirectory() as folder:
            args = TrainingArguments(
                folder, max_steps=options.steps, learning_rate=2e-5, save_strategy="no", use_cpu=True
            )
            kind(model, args, collator, data).train()
        return before - loss_of(model)

    in_fp32 = fall(Trainer, torch.float32)
    falls = {
        (kind, dtype): fall(kind, dtype) for dtype in (torch.bfloat16, torch.float16) for kind in (Trainer, LeanTrainer)
    }
    print(f"In fp32 the loss falls by {in_fp32:.4f}.")
    for (kind, dtype), amount in falls.items():
        print(f"{kind.__name__} in {dtype} reaches {amount / in_fp32:.0%} of that.")


if __name__ == "__main__":
    main()
