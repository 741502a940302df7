"""Writes the files beside it. They were made by release 0.3.0 (commit 4c28ca8), and must never be made again.

The adapter names its base "base", so every function here needs that folder in the working directory.
"""

import pickle
import shutil
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, TrainingArguments

from lean_trainer import LeanConfig, LeanTrainer, load_model, prepare_for_training, save_merged

IDS = torch.arange(24).view(4, 6) * 5 % 31
CONFIG = {"memory_budget": "14GB", "fused_experts": False, "stream_weights": False}


def trainer(folder):
    """QLoRA, so that only the adapter's note says which weights it has learnt against."""
    torch.manual_seed(0)
    model = load_model("base", dtype=torch.float32, load_in_4bit=True)
    model = prepare_for_training(get_peft_model(model, LoraConfig(r=2, target_modules="all-linear")))
    optimizer = {"learning_rate": 0.05, "adam_epsilon": 0.01, "optim": "adamw_torch"}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    args = TrainingArguments(folder, per_device_train_batch_size=2, max_steps=2, save_steps=1, **optimizer, **quiet)
    return LeanTrainer(model, args, train_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS])


def main(folder):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.2)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")
    shutil.copytree("base", folder / "base")
    run = trainer("out")
    run.train()
    run.save_model("adapter")
    skipped = shutil.ignore_patterns("README.md", "training_args.bin")
    shutil.copytree("out/checkpoint-1", folder / "checkpoint-1", ignore=skipped)
    shutil.copytree("adapter", folder / "adapter", ignore=skipped)
    save_merged(run.model, folder / "merged")
    (folder / "config.pickle").write_bytes(pickle.dumps(LeanConfig(**CONFIG)))
    expected = {
        "resumed": {name: p.detach() for name, p in run.model.named_parameters() if p.requires_grad},
        "logits": run.model.eval()(IDS).logits.detach(),
    }
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
