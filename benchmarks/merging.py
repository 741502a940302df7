"""How much of what a short LoRA run has learnt survives merging into bf16. Usage: python -m benchmarks.merging."""

import argparse
import copy
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, TrainingArguments, set_seed

from lean_trainer import LeanTrainer, save_merged, tokenize_dataset

WORDS = ["lamp", "chair", "kettle", "notebook", "blanket", "mug", "umbrella", "basket"]


def made_up_orders(name):
    """The rows, their collator, and a function that gives a model's loss on all of them."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    orders = [(f"Order {number}: a {word}.", f" ITEM={word.upper()};") for number in range(12) for word in WORDS]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in orders]
    data, collator = tokenize_dataset(rows, tokenizer), DataCollatorForSeq2Seq(tokenizer)
    batch = collator(list(data))

    @torch.no_grad()
    def loss_of(model):
        """In fp32, so that only the weights' own rounding counts."""
        return copy.deepcopy(model).float().eval()(**batch).loss.item()

    return data, collator, loss_of


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    name = parser.parse_args().model
    set_seed(0)
    data, collator, loss_of = made_up_orders(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    before = loss_of(model)
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(folder, max_steps=12, learning_rate=5e-5, save_strategy="no", use_cpu=True)
        LeanTrainer(model, args, collator, data).train()
        trained = loss_of(model)
        save_merged(model, f"{folder}/merged")
        merged = {"save_merged": loss_of(AutoModelForCausalLM.from_pretrained(f"{folder}/merged"))}
    merged["merge_and_unload()"] = loss_of(model.merge_and_unload())
    print(f"The loss fell from {before:.4f} to {trained:.4f}.")
    for way, loss in merged.items():
        print(f"{way} keeps {(before - loss) / (before - trained):.0%} of that.")


if __name__ == "__main__":
    main()
