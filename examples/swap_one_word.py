"""An ordinary LoRA fine-tune, in which only the trainer's name has changed. Pass a model's name to try another one."""

import sys

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, TrainingArguments

from lean_trainer import LeanTrainer  # in place of transformers' Trainer

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
lora = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora)
texts = [f"Counting down from {top}: " + ", ".join(map(str, range(top, 0, -1))) for top in range(2, 18)]
args = TrainingArguments("outputs/example", learning_rate=1e-3, logging_steps=1, save_strategy="no")

trainer = LeanTrainer(model, args, DataCollatorForLanguageModeling(tokenizer, mlm=False), list(map(tokenizer, texts)))
trainer.train()
trainer.save_model()
