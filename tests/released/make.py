"""Writes the files beside it. They were made by release 0.1.0 (commit b96780b), and must never be made again.

To add a later release's files, run this with that release on the path and another folder as the argument.
"""

import pickle
import shutil
import sys
from pathlib import Path

import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, LlamaConfig, TrainingArguments

from lean_trainer import LeanConfig, LeanTrainer, get_qalora_model, prepare_for_training

IDS = torch.arange(24).view(4, 6) * 5 % 31
DATA = [{"input_ids": ids, "labels": ids} for ids in IDS]


def arguments(folder):
    return TrainingArguments(
        str(folder),
        per_device_train_batch_size=2,
        max_steps=2,
        save_steps=1,
        learning_rate=0.01,
        adam_epsilon=0.01,
        optim="adamw_torch",
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )


def main(folder):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, num_attention_heads=2))
    LeanTrainer(model, arguments("out"), train_dataset=DATA).train()
    shutil.copytree("out/checkpoint-1", folder / "checkpoint-1")
    expected = {"resumed": model.state_dict()}

    base = AutoModelForCausalLM.from_pretrained("out/checkpoint-1")
    adapted = get_qalora_model(base, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False), group_size=4)
    adapted.save_pretrained(folder / "qalora")
    (folder / "qalora/README.md").unlink()
    expected["qalora"] = adapted(IDS).logits.detach()

    # The hooks that bridge dtypes and the pooled layer are this package's classes in the pickle.
    layer = adapted.base_model.model.model.layers[0]
    prepared = torch.nn.Sequential(
        torch.nn.Linear(8, 8).bfloat16(), torch.nn.LayerNorm(8).bfloat16(), layer.self_attn.q_proj.lora_A["default"]
    )
    prepare_for_training(prepared.bfloat16(), trainable_dtype=None, fp32_norms=True)
    torch.save(prepared, folder / "prepared.pt")
    expected["prepared"] = prepared(IDS.view(3, 8).bfloat16()).detach()

    (folder / "config.pickle").write_bytes(pickle.dumps(LeanConfig(fused_lora=False, memory_budget="14GB")))
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
