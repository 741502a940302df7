"""Fine-tune a chat model with LoRA and LeanTrainer, then save the adapter and a merged model that Ollama can serve.

With no arguments it teaches SmolLM2-135M-Instruct to turn shop orders into JSON. `--help` lists the flags.
"""

import json
import random
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from datasets import load_dataset
from jinja2 import TemplateError
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    TrainingArguments,
    set_seed,
)

from lean_trainer import (
    LeanConfig,
    LeanTrainer,
    get_qalora_model,
    load_model,
    prepare_for_training,
    save_merged,
    tokenize_dataset,
)

FILE_ENDINGS = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".txt")
# For a base model, which has no chat template.
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"


def flag(default, text):
    return field(default=default, metadata={"help": text})


@dataclass
class Options:
    model: str = flag("HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
    dataset: str | None = flag(None, "A file or a hub id: chats, prompts and completions, Alpaca, ShareGPT or text.")
    split: str = flag("train", "The hub dataset's split.")
    output_dir: str = flag("outputs/adapter", "Where the adapter is saved.")
    merged_dir: str | None = flag(None, "Where the merged model is saved; by default the adapter's folder and -merged.")
    load_in_4bit: bool = flag(False, "QLoRA; needs bitsandbytes.")
    qalora: bool = flag(False, "QA-LoRA adapters in place of plain ones.")
    checkpointing: bool = flag(False, "Checkpoint and offload every layer, whether or not memory is short.")
    verify: bool = flag(False, "First compare every gradient with Trainer's, and stop if they differ.")
    steps: int = flag(30, "Optimizer steps.")
    batch_size: int = flag(16, "Sequences in a step.")
    learning_rate: float = flag(1e-3, "The peak learning rate.")
    rank: int = flag(16, "The adapters' rank.")
    max_length: int = flag(1024, "A longer conversation is cut, and a longer text is split.")


def shop_orders(count=480):
    choose = random.Random(0).choice
    things = ["lamps", "chairs", "kettles", "notebooks", "blankets", "mugs", "umbrellas", "baskets"]
    colours, towns = ["red", "green", "blue", "white", "black"], ["Lyon", "Osaka", "Porto", "Leeds", "Quito", "Accra"]
    forms = [
        "Please send {count} {colour} {item} to {town}.",
        "Our shop in {town} has run out of {item}. We need {count} more, in {colour}.",
        "Could I have {count} {item}? They should be {colour}, and go to our {town} office.",
    ]
    for _ in range(count):
        order = {
            "item": choose(things),
            "colour": choose(colours),
            "count": choose(range(2, 40)),
            "town": choose(towns),
        }
        yield {"prompt": choose(forms).format(**order), "completion": json.dumps(order)}


def load_data(options, tokenizer):
    source = options.dataset or list(shop_orders())
    if options.dataset and not Path(source).is_file() and Path(source).suffix.lower() not in FILE_ENDINGS:
        source = load_dataset(source, split=options.split)
    try:
        return tokenize_dataset(source, tokenizer, max_length=options.max_length)
    except (FileNotFoundError, ValueError) as error:
        raise SystemExit(str(error)) from None


def first_question(data):
    """What comes before the first token that is learnt. A row may hold several sequences."""
    ids, labels = data[0]["input_ids"], data[0]["labels"]
    if isinstance(ids[0], list):
        ids, labels = ids[0], labels[0]
    given = next(at for at, label in enumerate(labels) if label != -100)
    return ids[: given or 16]


def fastest_dtype():
    if torch.cuda.is_available():
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def adapted_model(options, dtype):
    model = load_model(options.model, dtype=dtype, load_in_4bit=options.load_in_4bit)
    lora = LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return prepare_for_training((get_qalora_model if options.qalora else get_peft_model)(model, lora))


def answer(model, tokenizer, ids):
    ids = torch.tensor([ids], device=model.get_input_embeddings().weight.device)
    output = model.eval().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=40, do_sample=False)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def ollama_modelfile(tokenizer):
    """Ollama does not read Jinja. This gives it the text that the chat template puts around plain messages."""

    def around(*roles):
        messages = [{"role": role, "content": "§§"} for role in roles]
        # The BOS token stays. Ollama adds one only under `add_bos_token`, which transformers no longer saves.
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False).split("§§")

    opening, _, after_answer, prompt = around("user", "assistant", "user")
    with suppress(TemplateError, ValueError):  # some templates have no system role
        before, after, _ = around("system", "user")
        opening = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + opening + "{{ end }}"
    question = '{{ if eq .Role "user" }}{{ .Content }}' + prompt + "{{ end }}"
    answer = '{{ if eq .Role "assistant" }}{{ .Content }}' + after_answer + "{{ end }}"
    template = opening + "{{ range .Messages }}" + question + answer + "{{ end }}"
    return f'FROM .\nTEMPLATE """{template}"""\n'


def main():
    options, lean = HfArgumentParser((Options, LeanConfig), description=__doc__).parse_args_into_dataclasses()
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    data = load_data(options, tokenizer)
    dtype = fastest_dtype()
    model = adapted_model(options, dtype)

    # transformers 5.17 has only the older name.
    switch = "activation" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient"
    args = TrainingArguments(
        options.output_dir,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=max(1, options.steps // 6),
        save_strategy="no",
        report_to="none",
        **{f"{switch}_checkpointing": options.checkpointing},
    )
    trainer = LeanTrainer(model, args, DataCollatorForSeq2Seq(tokenizer), data, processing_class=tokenizer, lean=lean)
    print(trainer.preview(1))
    question = first_question(data)
    before = answer(model, tokenizer, question)
    if options.verify:
        print(check := trainer.verify())
        if not check.ok:
            raise SystemExit("The gradients differ from Trainer's, so nothing was trained.")
    trainer.train()
    trainer.save_model()
    merged_dir = options.merged_dir or f"{Path(options.output_dir).resolve()}-merged"
    save_merged(model, merged_dir, tokenizer=tokenizer)
    try:
        Path(merged_dir, "Modelfile").write_text(ollama_modelfile(tokenizer), encoding="utf-8")
    except (TemplateError, ValueError):
        print("This chat template rewrites its messages. To serve the model with Ollama, write a Modelfile by hand.")
    merged = load_model(merged_dir)

    print(f"\nPrompt: {tokenizer.decode(question)}\nBefore: {before}\nAfter:  {answer(model, tokenizer, question)}")
    print(f"Merged: {answer(merged, tokenizer, question)}")
    print(f"\nThe adapter is in {options.output_dir}, and the merged model in {merged_dir}.")


if __name__ == "__main__":
    main()
