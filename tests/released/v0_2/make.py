"""Writes the files beside it. They were made by release 0.2.0 (commit d6182e5), and must never be made again."""

import pickle
import shutil
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig

from lean_trainer import LeanConfig, LeanSFTTrainer, save_merged

BASE = Path(__file__).parent.parent / "checkpoint-1"
IDS = torch.arange(24).view(4, 6) * 5 % 31
CONFIG = {"memory_budget": "14 GiB", "unpad": False, "share_prefixes": False, "fused_layers": True, "audit": False}


def trainer(folder):
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, unk_token="<pad>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
    optimizer = {"learning_rate": 0.01, "adam_epsilon": 0.01, "optim": "adamw_torch"}
    quiet = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": "none"}
    args = SFTConfig(
        folder, per_device_train_batch_size=2, max_steps=2, save_steps=1, logging_steps=2, **optimizer, **quiet
    )
    torch.manual_seed(0)
    return LeanSFTTrainer(
        AutoModelForCausalLM.from_pretrained(BASE),
        args,
        train_dataset=Dataset.from_dict({"input_ids": IDS.tolist()}),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=2, target_modules="all-linear"),
    )


def main(folder):
    run = trainer("out")
    run.model.peft_config["default"].base_model_name_or_path = "base"
    run.train()
    skipped = shutil.ignore_patterns("README.md", "training_args.bin", "tokenizer*")
    shutil.copytree("out/checkpoint-1", folder / "checkpoint-1", ignore=skipped)
    save_merged(run.model, folder / "merged")
    (folder / "config.pickle").write_bytes(pickle.dumps(LeanConfig(**CONFIG)))
    expected = {
        "resumed": {name: p.detach() for name, p in run.model.named_parameters() if p.requires_grad},
        "num_tokens": run.state.log_history[0]["num_tokens"],
        "merged": run.model.eval()(IDS).logits.detach(),
    }
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
