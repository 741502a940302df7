"""The data of `SFTTrainer`: our labels where TRL has no marked template, and a report of the rows that it drops."""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import (
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    Trainer,
    TrainingArguments,
)

from ..chats.template import Processor
from ..labels.callback import NoSupervisedTokensError
from ..labels.chat import tokenize_chat
from ..labels.files import without_filler
from ..labels.nested import flat_dataset, has_nested_features
from ..loss.targets import IGNORE
from ..utils import compat
from ..utils.patch import swap
from .rows import is_untidy, tidy

_STREAM_SAMPLE = 256
_LABELS_CHATS = "_lean_labels_chats"  # set where `tokenize_chat` labels the data; True once it has


@contextmanager
def labelling_chats(trainer: Trainer, args: Sequence[object], kwargs: dict[str, Any]) -> Iterator[None]:
    """Around the constructor: hide `assistant_only_loss` from TRL where it would refuse the template or the rows."""
    config = config_among(args, kwargs)
    is_wanted = getattr(config, "assistant_only_loss", False)
    if not is_wanted or not (is_untidy(kwargs.get("train_dataset")) or _refuses_template(config, args, kwargs)):
        yield
        return
    vars(trainer)[_LABELS_CHATS] = False
    with swap(config, "assistant_only_loss", False):
        yield
    if vars(trainer).get(_LABELS_CHATS) is False:
        raise ValueError(
            "assistant_only_loss=True needs a chat template with {% generation %} marks when the dataset has images or "
            "is not prepared by the trainer. Label the conversations with tokenize_chat, and unset assistant_only_loss."
        )


def config_among(args: Sequence[object], kwargs: dict[str, Any]) -> TrainingArguments | None:
    return next((each for each in (*args, *kwargs.values()) if isinstance(each, TrainingArguments)), None)


def _refuses_template(config: PreTrainedConfig, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether TRL has no marked version of the chat template that it is about to use."""
    from trl.chat_template_utils import get_training_chat_template

    if getattr(config, "chat_template_path", None):
        return False
    kinds = PreTrainedTokenizerBase, ProcessorMixin
    processor = next((each for each in (*args, *kwargs.values()) if isinstance(each, kinds)), None)
    if processor is None:
        model = args[0] if args else kwargs["model"]
        processor = AutoProcessor.from_pretrained(model if isinstance(model, str) else model.config.name_or_path)
    try:
        get_training_chat_template(processor, require_prefix_preservation=False)
    except ValueError:
        return bool(processor.chat_template)
    return False


def _label_chat(row: dict[str, Any], processor: Processor, features: object) -> dict[str, list[int]]:
    """The columns from which TRL builds its labels."""
    from trl import maybe_convert_to_chatml

    row = maybe_convert_to_chatml(without_filler(dict(row), features))
    messages = row["prompt"] + row["completion"] if "prompt" in row else row.get("messages")
    if not isinstance(messages, list):
        raise ValueError("assistant_only_loss=True needs conversations, in `messages` or in `prompt` and `completion`.")
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    options = {"tools": tools or None, **(row.get("chat_template_kwargs") or {})}
    encoded = tokenize_chat(messages, processor, **options)
    ids = encoded["input_ids"]
    columns = {"input_ids": ids, "assistant_masks": [int(label != IGNORE) for label in encoded["labels"]]}
    if "prompt" in row:
        text = processor.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False, **options)
        prompt = getattr(processor, "tokenizer", processor)(text, add_special_tokens=False)["input_ids"]
        given = next((at for at, (a, b) in enumerate(zip(prompt, ids, strict=False)) if a != b), len(prompt))
        columns["completion_mask"] = [int(at >= given) for at in range(len(ids))]
    return columns


def prepare_dataset(trainer: Trainer, prepare: Callable[..., Any], raw: Any, args: Sequence[Any]) -> Any:
    """`SFTTrainer._prepare_dataset`, with our labels where TRL has none, and a report of the rows that it drops."""
    processor, config, packing, formatting, _ = args
    if formatting is None:
        raw = tidy(raw, str(processor.chat_template))
    if _LABELS_CHATS in vars(trainer):
        vars(trainer)[_LABELS_CHATS] = True
        if "input_ids" not in (raw.column_names or ()):
            raw = raw.map(_label_chat, fn_kwargs={"processor": processor, "features": raw.features})
    if has_nested_features(raw) and packing:
        raw = flat_dataset(raw)
    if has_nested_features(raw):
        prepare = partial(_prepare_nested, prepare)
    prepared = prepare(raw, *args)
    if trainer.lean.label_check != "off":
        _report_dropped_rows(raw, prepared, lambda rows: prepare(rows, *args), args, trainer.lean.label_check)
    return prepared


def _prepare_nested(prepare: Callable[..., Any], raw: Any, *args: Any) -> Any:
    """TRL would cut the list of a row's sequences. Here each sequence is cut, and dropped if it has no label left."""
    config = args[1]
    if config.max_length is not None:
        part = slice(-config.max_length, None) if config.truncation_mode == "keep_end" else slice(config.max_length)
        raw = raw.map(_cut_sequences, fn_kwargs={"part": part}, features=raw.features).filter(_has_sequences)
    with swap(config, "max_length", None):
        return prepare(raw, *args)


def _cut_sequences(row: dict[str, Any], part: slice) -> dict[str, list[Any]]:
    kept = [at for at, labels in enumerate(row["labels"]) if any(label != IGNORE for label in labels[part])]
    return {name: [row[name][at][part] for at in kept] for name in ("input_ids", "labels")}


def _has_sequences(row: dict[str, Any]) -> bool:
    return len(row["input_ids"]) > 0


def _report_dropped_rows(
    raw: Any, prepared: Any, prepare: Callable[[Any], Any], args: Sequence[Any], mode: str
) -> None:
    """TRL drops the rows that truncation has left without labels, in silence. For a stream, count among the first."""
    _, config, packing, _, name = args
    if packing or config.max_length is None:
        return
    if hasattr(raw, "__len__"):
        total, kept, among = len(raw), len(prepared), "the"
    elif compat.is_read_from_tables(raw):  # any other stream may be unable to start again
        total, kept = (sum(1 for _ in rows) for rows in (raw.take(_STREAM_SAMPLE), prepare(raw.take(_STREAM_SAMPLE))))
        among = "the first" if total == _STREAM_SAMPLE else "the"
    else:
        return
    if kept >= total:
        return
    message = (
        f"TRL dropped {total - kept:,} of {among} {total:,} rows of the {name} dataset: within "
        f"max_length={config.max_length} tokens they have no labels. Truncation probably removed their answers; raise "
        "max_length or shorten the prompts."
    )
    if kept == 0 and among == "the" and name == "train" and mode == "error":
        raise NoSupervisedTokensError(message)
    warnings.warn(message, stacklevel=2)
