"""The flags of `lean-train`, from the command line and a YAML file, and the defaults of those that are not given."""

import argparse
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import HfArgumentParser, TrainingArguments

from .. import compat
from ..config import LeanConfig
from ..utils.distributed import world_size

_DESCRIPTION = (
    "Fine-tune a model with LoRA, evaluate it on held-out rows, and export it. With no --dataset it teaches a small "
    "model to turn shop orders into JSON."
)
_UNSET = object()
# YAML reads `no` and `off` as false.
_WORDS_FOR_FALSE = {
    **dict.fromkeys(("eval_strategy", "save_strategy", "logging_strategy"), "no"),
    **dict.fromkeys(("offload", "label_check"), "off"),
}
_FEW_ROWS, _MANY_ROWS = 400, 10_000


def _flag(default: object, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Options:
    model: str = _flag("HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
    dataset: list[str] | None = _flag(None, "Files, a folder or a hub id, with chats, answers, pairs or text.")
    split: str = _flag("train", "The hub dataset's split.")
    columns: list[str] | None = _flag(None, "Which columns to use, as in prompt=title,body completion=answer.")
    skip_bad_rows: bool = _flag(False, "Leave out the rows that cannot be used, in place of stopping.")
    eval_dataset: list[str] | None = _flag(None, "Rows to evaluate on, in place of holding some out.")
    eval_fraction: float | None = _flag(None, "The share of rows to hold out; by default a tenth, and at most 500.")
    chat_template_kwargs: str | None = _flag(None, 'For the chat template, as in {"enable_thinking": false}.')
    merged_dir: str | None = _flag(None, "Where the merged model is saved; by default the output_dir with -merged.")
    overwrite: bool = _flag(False, "Replace a finished model, or the checkpoints of another run.")
    load_in_4bit: bool = _flag(False, "QLoRA; needs bitsandbytes.")
    qalora: bool = _flag(False, "QA-LoRA adapters in place of plain ones.")
    trust_remote_code: bool = _flag(False, "Run the code that comes with the model.")
    checkpointing: bool = _flag(False, "Checkpoint the layers, whether or not memory is short.")
    verify: bool = _flag(False, "First compare every gradient with Trainer's, and stop if they differ.")
    steps: int | None = _flag(None, "Optimizer steps; by default those of 3 epochs, or of 1 from 10,000 rows on.")
    batch_size: int | None = _flag(None, "Sequences for each process; by default a step has 16, or 8 below 400 rows.")
    processes: int | None = _flag(None, "How many train together; by default one for each GPU.")
    rank: int = _flag(16, "The adapters' rank.")
    max_length: int | None = _flag(None, "Where a conversation is cut; by default the model's own limit.")
    beta: float = _flag(0.1, "How close DPO keeps the model to its base.")
    config: str | None = _flag(None, "A YAML file of flags. Those on the command line override it.")
    traceback: bool = _flag(False, "Show where an error happened.")

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "processes", "rank", "beta"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"--{name} is {value}; use a positive number.")
        if self.eval_fraction is not None and not 0 <= self.eval_fraction < 1:
            raise ValueError(f"--eval_fraction is {self.eval_fraction}; use a share from 0 to below 1, such as 0.1.")

    def chosen_columns(self) -> dict[str, list[str]]:
        if len(self.columns or ()) == 1 and self.columns and self.columns[0].startswith("{"):
            return _json_object(self.columns[0], "columns")
        pairs = [each.partition("=") for each in self.columns or ()]
        if not all(names for _, _, names in pairs):
            raise ValueError(f"--columns is {self.columns}; write it as in --columns prompt=text completion=label.")
        return {use: names.split(",") for use, _, names in pairs}

    def template_options(self) -> dict[str, Any]:
        return _json_object(self.chat_template_kwargs or "{}", "chat_template_kwargs")


def _json_object(text: str, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise ValueError(f"--{name} is {text!r}; use a JSON object.") from None


@dataclass(frozen=True)
class Settings:
    options: Options
    training: dict[str, Any]  # only the fields of `TrainingArguments` that the user gave
    lean: LeanConfig

    @property
    def output_dir(self) -> Path:
        return Path(self.training.get("output_dir", "outputs/adapter")).expanduser()

    @property
    def merged_dir(self) -> Path:
        if self.options.merged_dir:
            return Path(self.options.merged_dir).expanduser()
        if self.output_dir.name in ("", ".."):
            return Path(f"{self.output_dir.resolve()}-merged")
        return Path(f"{self.output_dir}-merged")

    def precision(self) -> dict[str, bool]:
        """The best that the device has, unless the user has said anything about it."""
        has_cuda = torch.cuda.is_available()
        use_cpu = self.training.get("use_cpu", not (has_cuda or torch.accelerator.is_available()))
        if self.training.keys() & {"bf16", "fp16"}:
            return {"use_cpu": use_cpu} | {name: self.training.get(name, False) for name in ("bf16", "fp16")}
        if use_cpu or not has_cuda:
            has_bf16 = not compat.why_lost(compat.CPU_TUNING) and compat.cpu_has_instructions_for(torch.bfloat16)
            return {"use_cpu": use_cpu, "bf16": use_cpu and has_bf16, "fp16": False}
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return {"use_cpu": False, "bf16": has_bf16, "fp16": not has_bf16}

    def arguments(self, rows: int, width: int, has_pairs: bool, evaluates: bool) -> dict[str, Any]:
        """For `TrainingArguments`. The best learning rate falls with the model's `width`, and is lower for DPO."""
        options, given = self.options, self.training
        switch = "activation" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient"
        own = {
            "num_train_epochs": 3 if rows < _MANY_ROWS and options.dataset else 1,
            "max_steps": options.steps or -1,
            "per_device_train_batch_size": options.batch_size
            or math.ceil((8 if rows < _FEW_ROWS else 16) / world_size()),
            "learning_rate": float(f"{4e-4 * math.sqrt(4096 / max(width, 576)) / (10 if has_pairs else 1):.0e}"),
            "warmup_steps": 0.05,
            "logging_steps": 0.02,
            "save_total_limit": 2,
            "hub_strategy": "end",
            "hub_private_repo": True,
            "report_to": "none",
            f"{switch}_checkpointing": options.checkpointing,
        }
        return own | _intervals(given, evaluates) | given | self.precision() | {"output_dir": str(self.output_dir)}


def _intervals(given: Mapping[str, Any], evaluates: bool) -> dict[str, Any]:
    """Evaluating and saving go together, ten times in a run, so that the best step can be kept."""
    strategies = [given[name] for name in ("eval_strategy", "save_strategy") if given.get(name) in ("steps", "epoch")]
    strategy, interval = [*strategies, "steps"][0], given.get("eval_steps", given.get("save_steps", 0.1))
    own = {"eval_strategy": strategy if evaluates else "no", "save_strategy": strategy}
    chosen = own | {"eval_steps": interval, "save_steps": interval} | dict(given)
    is_in_step = chosen["eval_strategy"] != "no" and chosen["save_strategy"] in (chosen["eval_strategy"], "best")
    return chosen | {"load_best_model_at_end": is_in_step}


def parse(argv: Sequence[str]) -> Settings:
    kinds = Options, TrainingArguments, LeanConfig
    parser = HfArgumentParser(
        kinds,
        prog="lean-train",
        usage="lean-train [--dataset FILE] [--model NAME] [--help for every flag]",
        description=_DESCRIPTION,
        formatter_class=argparse.HelpFormatter,
        allow_abbrev=False,
    )
    names = [[each.name for each in fields(kind) if each.init] for kind in kinds]
    unset = dict.fromkeys((name for own in names for name in own), _UNSET)
    values = parser.parse_args(argv, argparse.Namespace(**unset))
    if values.config is not _UNSET:
        values = parser.parse_args([*_flags_in(Path(values.config)), *argv], argparse.Namespace(**unset))
    options, training, lean = ({key: x for key in own if (x := getattr(values, key)) is not _UNSET} for own in names)
    for short, long in (("steps", "max_steps"), ("batch_size", "per_device_train_batch_size")):
        if short in options and long in training:
            raise ValueError(f"--{short} and --{long} are the same setting. Give only one.")
    return Settings(Options(**options), training, LeanConfig(**lean))


def _flags_in(file: Path) -> list[str]:
    """As flags, the file's values are checked and converted as the command line's are."""
    try:
        settings = yaml.safe_load(file.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file} must hold a line such as `learning_rate: 2e-4` for each flag.")
    flags = []
    for name, value in settings.items():
        if isinstance(value, list):
            flags += [f"--{name}", *map(str, value)]
        elif isinstance(value, dict):
            flags.append(f"--{name}={json.dumps(value)}")
        elif value is not None:
            flags.append(f"--{name}={_WORDS_FOR_FALSE.get(name, value) if value is False else value}")
    return flags
