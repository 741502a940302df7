"""Fine-tune a chat model with LoRA and LeanTrainer, then save the adapter and a merged model.

With no arguments it teaches SmolLM2-135M-Instruct to turn shop orders into JSON. `--help` lists the flags.
"""

import io
import json
import random
from dataclasses import dataclass, field
from pathlib import Path

import pandas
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

from lean_trainer import LeanConfig, LeanTrainer, get_qalora_model, prepare_for_training, save_merged, tokenize_chat

LOADERS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".txt": "text"}
# For a base model, which has no chat template.
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"


def flag(default, text):
    return field(default=default, metadata={"help": text})


@dataclass
class Options:
    model: str = flag("HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
    dataset: str | None = flag(None, "A hub id or a file, with `prompt` and `completion`, `messages` or `text`.")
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
    max_length: int = flag(1024, "Longer sequences are cut to this many tokens.")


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


def read_csv(path):
    """A table as a spreadsheet saves it: any usual separator, any letter case in the heading, and empty rows."""
    text = path.read_text(encoding="utf-8-sig").strip("\n")
    if not text:
        raise ValueError("it has no rows")
    separator = max(",;\t|", key=text.partition("\n")[0].count)  # pandas would split a lone heading at a letter
    # Read as a row, the heading makes a longer row an error. Otherwise pandas takes its first cell for an index.
    cells = {"header": None, "dtype": str, "keep_default_na": False, "skipinitialspace": True}
    heading, *rows = pandas.read_csv(io.StringIO(text), sep=separator, **cells).values.tolist()
    return Dataset.from_list(
        [{name.strip().lower(): cell for name, cell in zip(heading, row, strict=True)} for row in rows]
    )


def load_rows(options):
    if options.dataset is None:
        return Dataset.from_list(list(shop_orders()))
    path = Path(options.dataset)
    if path.suffix.lower() not in LOADERS and not path.is_file():
        return load_dataset(options.dataset, split=options.split)
    if not path.is_file() or path.suffix.lower() not in LOADERS:
        raise SystemExit(f"--dataset {path}: expected an existing file that ends in one of {', '.join(LOADERS)}.")
    kind = LOADERS[path.suffix.lower()]
    try:
        rows = read_csv(path) if kind == "csv" else load_dataset(kind, data_files=str(path), split="train")
    except (DatasetGenerationError, StopIteration, ValueError) as error:
        cause = error.__cause__ or error
        remedy = (
            "Save it as UTF-8."
            if isinstance(cause, UnicodeError)
            else "It should hold one table, with no title above it."
        )
        raise SystemExit(
            f"--dataset {path} cannot be read as {kind}: {str(cause).strip() or 'it has no rows'}. {remedy}"
        ) from None
    if not len(rows := rows.filter(lambda row: any(str(value or "").strip() for value in row.values()))):
        raise SystemExit(f"--dataset {path} has no rows.")
    return rows


def conversation(row):
    """The row's messages, or None if it is plain text."""
    if row.get("messages"):
        return row["messages"]
    prompt, completion = row.get("prompt"), row.get("completion")
    if isinstance(prompt, list):
        return prompt + completion
    if prompt is not None and completion is not None:
        return [{"role": "user", "content": str(prompt)}, {"role": "assistant", "content": str(completion)}]
    if row.get("text") is None:
        raise SystemExit(
            f"A row has the columns {[name for name, value in row.items() if value is not None]}; each needs `prompt` "
            "and `completion`, `messages`, or `text`. A CSV file names its columns in its first line, with no title "
            "above."
        )
    return None


def encode(row, tokenizer, max_length):
    if messages := conversation(row):
        encoded = tokenize_chat(messages, tokenizer)
    else:
        encoded = dict.fromkeys(["input_ids", "labels"], tokenizer(row["text"] + tokenizer.eos_token).input_ids)
    return {name: values[:max_length] for name, values in encoded.items()}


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
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    rows = load_rows(options)
    data = rows.map(
        encode, fn_kwargs={"tokenizer": tokenizer, "max_length": options.max_length}, remove_columns=rows.column_names
    )
    dtype = fastest_dtype()
    model = load_model(options, dtype)

    given = next((at for at, label in enumerate(data[0]["labels"]) if label != -100), None)
    question = data[0]["input_ids"][: 16 if given == 0 else given]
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
    print(trainer.preview(1))
    if options.verify:
        print(check := trainer.verify())
        if not check.ok:
            raise SystemExit("The gradients differ from Trainer's, so nothing was trained.")
    trainer.train()
    trainer.save_model()
    merged_dir = options.merged_dir or f"{Path(options.output_dir).resolve()}-merged"
    save_merged(model, merged_dir, tokenizer=tokenizer)
    merged = AutoModelForCausalLM.from_pretrained(merged_dir)

    print(f"\nPrompt: {tokenizer.decode(question)}\nBefore: {before}\nAfter:  {answer(model, tokenizer, question)}")
    print(f"Merged: {answer(merged, tokenizer, question)}")
    print(f"\nThe adapter is in {options.output_dir}, and the merged model in {merged_dir}.")


if __name__ == "__main__":
    main()
