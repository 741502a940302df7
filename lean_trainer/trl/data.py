"""The datasets of TRL's trainers. TRL tokenizes them whole; then what it lost is put back, and long rows are cut.

TRL's `max_length`. Its default cuts nothing that the model can hold, and a chosen one is obeyed and counted.

Untidy rows
    Conversations that `SFTTrainer` would misread: ShareGPT's roles, and a string `prompt` beside `messages`.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from functools import partial
from typing import Any

from transformers import (
    AutoConfig,
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    Trainer,
    TrainingArguments,
)

from .. import compat
from ..core import IGNORE
from ..data.collators import flat_dataset, flatten, has_nested_features, is_nested
from ..data.label_check import NoSupervisedTokensError
from ..data.messages import ROLES, is_conversation
from ..data.peek import lengths_of_rows
from ..utils.distributed import is_first_rank
from ..utils.patch import swap
from .chats import COLUMNS, AnswersOnly, Labeller

STREAM_SAMPLE = 256
_COLUMNS = ("messages", "conversations")
_LABELS_CHATS = "_lean_labels_chats"  # set where TRL cannot label the assistant's turns; True once ours has


def is_default(config: Any) -> bool:
    """The default is the very object that the class holds, where an equal number from the user is another one."""
    default = next((field.default for field in fields(config) if field.name == "max_length"), None)
    return default is not None and config.max_length is default


def limit_of(config: Any, model: Any) -> int | None:
    """`model` is the trainer's first argument, which may be a name."""
    if not is_default(config):
        return config.max_length
    if isinstance(model, str):
        given = {"trust_remote_code": getattr(config, "trust_remote_code", False)} | (config.model_init_kwargs or {})
        hub = ("trust_remote_code", "revision", "subfolder", "cache_dir", "token", "max_position_embeddings")
        model_config = AutoConfig.from_pretrained(model, **{name: given[name] for name in hub if name in given})
    else:
        model_config = model.config
    positions = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(positions, int):
        return None
    return max(positions, config.max_length)


def sample_of(dataset: Any) -> Any:
    """The whole of a dataset, or the first rows of a stream; none of a stream that may be unable to start again."""
    if hasattr(dataset, "__len__"):
        return dataset
    if not compat.is_read_from_tables(dataset):
        return []
    return list(itertools.islice(dataset, STREAM_SAMPLE))


def report_long_rows(rows: Any, dropped: int, limit: int, name: str) -> None:
    """`rows` come from `sample_of`, and are not cut yet."""
    lengths: Sequence[int] = lengths_of_rows(rows)
    cut = sum(length > limit for length in lengths)
    findings = [f"TRL dropped {dropped:,} rows"] if dropped > 0 else []
    if cut:
        longest = max(lengths)
        findings.append(f"it cuts {cut:,} of the {len(lengths):,} rows checked, whose longest has {longest:,} tokens")
    if findings and is_first_rank():
        warnings.warn(
            f"The {name} dataset has rows longer than max_length={limit}: {', and '.join(findings)}. The model does "
            "not learn from what is left out; raise max_length or shorten the prompts.",
            stacklevel=2,
        )


def _first_row(dataset: Any) -> Mapping[str, Any]:
    """Empty where reading it could lose it."""
    if not hasattr(dataset, "column_names") or "input_ids" in (dataset.column_names or ()):
        return {}
    if hasattr(dataset, "__len__"):
        if len(dataset) and dataset.format["type"] != "custom":
            return dataset[0]
        return {}
    if compat.is_read_from_tables(dataset) or "conversations" in (dataset.column_names or ()):
        return next(iter(dataset), {})
    return {}


def _column(row: Mapping[str, Any]) -> str | None:
    return next((name for name in _COLUMNS if is_conversation(row.get(name))), None)


def _has_stray_prompt(row: Mapping[str, Any]) -> bool:
    return "prompt" in row and "completion" not in row


def _role(message: Mapping[str, Any]) -> str:
    return message.get("role") or message["from"]


def is_untidy(dataset: object) -> bool:
    row = _first_row(dataset)
    name = _column(row)
    if name is None:
        return False
    return _has_stray_prompt(row) or any(_role(each) in ROLES or "from" in each for each in row[name])


def tidy(dataset: Any, template: str) -> Any:
    if not is_untidy(dataset):
        return dataset
    row = _first_row(dataset)
    if _has_stray_prompt(row):
        dataset = dataset.remove_columns("prompt")
    return dataset.map(_with_usual_roles, fn_kwargs={"name": _column(row), "template": template})


def _with_usual_roles(row: Mapping[str, Any], name: str, template: str) -> dict[str, Any]:
    """A role that the template names itself stays."""
    messages = []
    for message in row[name]:
        role = _role(message)
        is_known = f"'{role}'" in template or f'"{role}"' in template
        if role == "function_call" and not is_known:
            raise ValueError("SFTTrainer cannot read ShareGPT's `function_call` turns. Pass tokenize_dataset's result.")
        messages.append(
            message | {"role" if message.get("role") else "from": role if is_known else ROLES.get(role, role)}
        )
    return {name: messages}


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
    if type(trainer.data_collator).__name__ == "DataCollatorForVisionLanguageModeling":
        labeller = Labeller(trainer.processing_class, trainer.train_dataset.features)
        trainer.data_collator = AnswersOnly(trainer.data_collator, labeller)
    elif not vars(trainer)[_LABELS_CHATS]:
        raise ValueError(
            "assistant_only_loss=True needs a chat template with {% generation %} marks when the trainer does not "
            "prepare or collate the data. Give the rows their labels yourself, and unset assistant_only_loss."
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


def prepare_supervised(trainer: Trainer, stock: Callable[..., Any], limit: int | None, *args: Any) -> Any:
    """`SFTTrainer._prepare_dataset`, which takes these `args`."""
    raw, processor, config, packing, formatting, name = args
    raw = _with_checked_options(raw)
    if formatting is None:
        raw = tidy(raw, str(processor.chat_template))
    with ExitStack() as stack:
        stack.enter_context(swap(config, "max_length", None))
        stack.enter_context(swap(config, "shuffle_dataset", False))
        if _LABELS_CHATS in vars(trainer):
            stack.enter_context(swap(config, "assistant_only_loss", False))
        rows = stock(raw, processor, config, False, formatting, name)
    if _LABELS_CHATS in vars(trainer):
        vars(trainer)[_LABELS_CHATS] = True
    if formatting is None and "input_ids" not in (raw.column_names or ()):
        rows = _relabelled(trainer, rows, Labeller(processor, raw.features), config)
    if packing:
        return _packed(stock, flat_dataset(rows), limit, processor, config, name)
    if config.max_length is not None:
        rows = _cut(rows, limit, config.truncation_mode, name, trainer.lean.label_check)
    if not config.shuffle_dataset:
        return rows
    return rows.shuffle(seed=config.seed)


def _with_checked_options(rows: Any) -> Any:
    """TRL would run a template that a row brings. A stream's rows are checked as they come."""
    names = getattr(rows, "column_names", ())
    if names is not None and "chat_template_kwargs" not in names:
        return rows
    if not hasattr(rows, "__len__"):
        return rows.filter(_has_sound_options)
    for options in rows["chat_template_kwargs"]:
        _has_sound_options({"chat_template_kwargs": options})
    return rows


def _has_sound_options(row: Mapping[str, Any]) -> bool:
    if (row.get("chat_template_kwargs") or {}).get("chat_template"):
        raise ValueError(
            "A row's `chat_template_kwargs` holds a `chat_template`, whose text would be run. Remove it, and set the "
            "tokenizer's chat_template."
        )
    return True


def _may_need(labeller: Labeller, rows: Any) -> bool:
    """A stream is not read to find out."""
    if not hasattr(rows, "__len__"):
        return True
    names = [name for name in COLUMNS if name in rows.column_names]
    return bool(names) and any(map(labeller.is_needed, rows.select_columns(names)))


def _relabelled(trainer: Trainer, rows: Any, labeller: Labeller, config: Any) -> Any:
    """A dataset's row may then hold several sequences. A stream gets a row for each."""
    labels_every_row = _LABELS_CHATS in vars(trainer)
    if not labels_every_row and (trainer.lean.label_check == "off" or not _may_need(labeller, rows)):
        return rows
    learns_prompt = not trainer.completion_only_loss
    learns_all = learns_prompt and not (labels_every_row or config.assistant_only_loss)
    label = partial(_label, labeller, labels_every_row, learns_prompt, learns_all)
    if not hasattr(rows, "__len__"):
        return rows.map(partial(_as_several_rows, label), batched=True, batch_size=1)
    nested = rows.map(label, remove_columns=["input_ids", "labels"], num_proc=config.dataset_num_proc)
    if any(len(each) != 1 for each in nested["labels"]):
        return nested
    return nested.map(_only_sequence)


def _label(labeller: Labeller, always: bool, learns_prompt: bool, learns_all: bool, row: Any) -> dict[str, Any]:
    own = {"input_ids": [row["input_ids"]], "labels": [row["labels"]]}
    if not (always or labeller.is_needed(row)):
        return own
    ours = labeller.supervised(row, learns_prompt, learns_all)
    if ours["labels"]:
        return ours
    if learns_all:
        return own
    return own | {"labels": [[IGNORE] * len(row["labels"])]}


def _as_several_rows(label: Callable[[Any], dict[str, Any]], columns: Mapping[str, Any]) -> dict[str, list[Any]]:
    row = {name: columns[name][0] for name in columns}
    sequences = label(row)
    return {name: [value] * len(sequences["labels"]) for name, value in row.items()} | sequences


def _only_sequence(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: row[name][0] for name in ("input_ids", "labels")}


def _packed(stock: Callable[..., Any], rows: Any, limit: int | None, processor: object, config: Any, name: str) -> Any:
    """The default length of a pack grows to that of the longest row, where the strategy would cut that row."""
    with ExitStack() as stack:
        if config.packing_strategy == "bfd" and config.max_length is not None:
            sample = sample_of(rows)
            if is_default(config):
                longest = max([config.max_length, *lengths_of_rows(sample)])
                stack.enter_context(swap(config, "max_length", min(longest, limit or longest)))
                if sample is not rows:  # a later row of a stream may be longer still
                    stack.enter_context(swap(config, "packing_strategy", "bfd_split"))
            report_long_rows(sample, 0, config.max_length, name)
        return stock(rows, processor, config, True, None, name)


def _cut(rows: Any, limit: int | None, truncation_mode: str, name: str, mode: str) -> Any:
    """Cut each sequence, and drop it if it has no label left."""
    if truncation_mode not in ("keep_start", "keep_end"):
        raise ValueError(f"truncation_mode is {truncation_mode!r}; use 'keep_start' or 'keep_end'.")
    part = slice(-limit, None) if limit and truncation_mode == "keep_end" else slice(limit)
    features = rows.features if has_nested_features(rows) else None
    kept = rows.map(_cut_sequences, fn_kwargs={"part": part}, features=features).filter(_has_labels)
    if mode == "off" or limit is None:
        return kept
    sample = sample_of(rows)
    left = len(kept) if sample is rows else sum(_has_labels(_cut_sequences(row, part)) for row in sample)
    if left == len(sample):
        report_long_rows(sample, 0, limit, name)
        return kept
    among = "the first" if sample is not rows and len(sample) == STREAM_SAMPLE else "the"
    shortened = sum(length > limit for length in lengths_of_rows(sample)) - (len(sample) - left)
    message = (
        f"TRL dropped {len(sample) - left:,} of {among} {len(sample):,} rows of the {name} dataset: within "
        f"max_length={limit} tokens they have no labels. It cuts {max(shortened, 0):,} more. Truncation probably "
        "removed their answers; raise max_length or shorten the prompts."
    )
    if 10 * left <= len(sample) and among == "the" and name == "train" and mode == "error":
        raise NoSupervisedTokensError(message)
    warnings.warn(message, stacklevel=2)
    return kept


def _cut_sequences(row: Mapping[str, Any], part: slice) -> dict[str, list[Any]]:
    if not is_nested(row):
        return {name: row[name][part] for name in ("input_ids", "labels")}
    kept = [at for at, labels in enumerate(row["labels"]) if any(label != IGNORE for label in labels[part])]
    return {name: [row[name][at][part] for at in kept] for name in ("input_ids", "labels")}


def _has_labels(row: Mapping[str, Any]) -> bool:
    return any(label != IGNORE for sequence in flatten([row]) for label in sequence["labels"])


def prepare_preferences(trainer: Trainer, stock: Callable[..., Any], limit: int | None, *args: Any) -> Any:
    """`_prepare_dataset` of `DPOTrainer`, `KTOTrainer` or `RewardTrainer`, which takes these `args`."""
    raw, processor, config, name = args
    with swap(config, "max_length", limit):
        rows = stock(_with_checked_options(raw), processor, config, name)
    if trainer.lean.label_check == "off":
        return rows
    labeller = Labeller(processor, rows.features or raw.features)
    is_reward = hasattr(config, "center_rewards_coefficient")  # a reward model scores TRL's rendering when it is used
    if not is_reward and _may_need(labeller, rows):
        rows = rows.map(labeller.preferred)
        if getattr(trainer, "calculate_KL", False):
            rows = rows.map(_with_mismatched_answers, batched=True, batch_size=config.per_device_train_batch_size)
    if limit is not None:
        is_unpaired = "chosen" in (raw.column_names or ()) and "label" in (rows.column_names or ())  # by KTO
        dropped = len(raw) * (2 if is_unpaired else 1) - len(rows) if hasattr(raw, "__len__") else 0
        report_long_rows(sample_of(rows), dropped, limit, name)
    return rows


def _with_mismatched_answers(columns: Mapping[str, Any]) -> dict[str, Any]:
    """KTO estimates its KL term from each prompt with the answer of the row before it."""
    return {"KL_completion_ids": columns["completion_ids"][-1:] + columns["completion_ids"][:-1]}
