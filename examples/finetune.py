"""Fine-tune a chat model with LoRA and LeanTrainer, and save an adapter that plain PEFT loads.

With no arguments it teaches SmolLM2-135M-Instruct to turn shop orders into JSON. `--help` lists the flags.
"""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path

import torch
from datasets import Dataset, load_dataset
from datasets.exceptions import DatasetGenerationError
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    TrainingArguments,
    set_seed,
)

from lean_trainer import LeanConfig, LeanTrainer, get_qalora_model, prepare_for_training

LOADERS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".parquet": "parquet", ".txt": "text"}


def flag(default, text):
    return field(default=default, metadata={"help": text})


@dataclass
class Options:
    model: str = flag("HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
    dataset: str | None = flag(None, "A hub id or a file, with `prompt` and `completion`, `messages` or `text`.")
    split: str = flag("train", "The hub dataset's split.")
    output_dir: str = flag("outputs/adapter", "Where the adapter is saved.")
    load_in_4bit: bool = flag(False, "QLoRA; needs bitsandbytes.")
    qalora: bool = flag(False, "QA-LoRA adapters in place of plain ones.")
    checkpointing: bool = flag(False, "Checkpoint and offload every layer, whether or not memory is short.")
    steps: int = flag(30, "Optimizer steps.")
    batch_size: int = flag(16, "Rows in a step.")
    learning_rate: float = flag(1e-3, "The peak learning rate.")
    rank: int = flag(16, "The adapters' rank.")
    max_length: int = flag(1024, "Longer rows are cut to this many tokens.")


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


def load_rows(options):
    if options.dataset is None:
        return Dataset.from_list(list(shop_orders()))
    path = Path(options.dataset)
    if path.suffix.lower() not in LOADERS and not path.is_file():
        return load_dataset(options.dataset, split=options.split)
    if not path.is_file() or path.suffix.lower() not in LOADERS:
        raise SystemExit(f"--dataset {path}: expected an existing file that ends in one of {', '.join(LOADERS)}.")
    kind = LOADERS[path.suffix.lower()]
    as_written = {"keep_default_na": False, "converters": dict.fromkeys(["prompt", "completion", "text"], str)}
    try:
        rows = load_dataset(kind, data_files=str(path), split="train", **(as_written if kind == "csv" else {}))
    except (DatasetGenerationError, StopIteration, ValueError) as error:
        cause = error.__cause__ or "it has no rows"
        raise SystemExit(
            f"--dataset {path}: expected {kind} in UTF-8, and nothing else in the file ({cause})."
        ) from None
    return rows.filter(lambda row: any(value not in ("", None) for value in row.values()))


def split_row(row, tokenizer):
    """The text that is given, and the whole text. The model learns the difference."""
    if row.get("messages"):
        prompt, completion = row["messages"][:-1], row["messages"][-1:]
    elif row.get("prompt") is not None and row.get("completion") is not None:
        prompt, completion = row["prompt"], row["completion"]
    elif row.get("text") is not None:
        return "", row["text"] + tokenizer.eos_token
    else:
        filled = [name for name, value in row.items() if value is not None]
        raise SystemExit(
            f"A row has {filled}; each needs `prompt` and `completion`, `messages`, or `text`, spelt exactly so. "
            "In a CSV file they are the first line, separated by commas."
        )
    if not isinstance(prompt, list):
        if not tokenizer.chat_template:
            return f"{prompt}\n", f"{prompt}\n{completion}{tokenizer.eos_token}"
        prompt, completion = (
            [{"role": "user", "content": str(prompt)}],
            [{"role": "assistant", "content": str(completion)}],
        )
    given = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    return given, tokenizer.apply_chat_template(prompt + completion, tokenize=False)


def token_ids(text, tokenizer):
    return tokenizer(text, add_special_tokens=not tokenizer.chat_template).input_ids


def encode(row, tokenizer, max_length):
    given, ids = (token_ids(text, tokenizer) for text in split_row(row, tokenizer))
    shared = next((at for at, (a, b) in enumerate(zip(given, ids, strict=False)) if a != b), len(given))
    return {"input_ids": ids[:max_length], "labels": ([-100] * shared + ids[shared:])[:max_length]}


def fastest_dtype():
    if torch.cuda.is_available():
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def load_model(options, dtype):
    four_bit = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    extra = {"quantization_config": BitsAndBytesConfig(**four_bit)} if options.load_in_4bit else {}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, device_map=device, **extra)
    lora = LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return prepare_for_training((get_qalora_model if options.qalora else get_peft_model)(model, lora))


def answer(model, tokenizer, ids):
    ids = torch.tensor([ids], device=model.device)
    output = model.eval().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=40, do_sample=False)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def main():
    options, lean = HfArgumentParser((Options, LeanConfig), description=__doc__).parse_args_into_dataclasses()
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = load_rows(options)
    data = rows.map(
        encode, fn_kwargs={"tokenizer": tokenizer, "max_length": options.max_length}, remove_columns=rows.column_names
    )
    dtype = fastest_dtype()
    model = load_model(options, dtype)

    given = split_row(rows[0], tokenizer)[0]
    question = token_ids(given, tokenizer)[-options.max_length :] if given else data[0]["input_ids"][:16]
    before = answer(model, tokenizer, question)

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
    trainer.train()
    trainer.save_model()

    print(f"\nPrompt: {tokenizer.decode(question)}\nBefore: {before}\nAfter:  {answer(model, tokenizer, question)}")
    print(f"\nThe adapter is in {options.output_dir}; load it with peft.AutoPeftModelForCausalLM.from_pretrained.")


if __name__ == "__main__":
    main()
