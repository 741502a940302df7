"""The wrappers that a lean trainer puts around the user's collator.

Flattening
    Rows that hold several sequences. They are flattened before the user's collator, which sees ordinary rows.

Repairs
    Mending the labels that a collator gets wrong, where the rows show what was meant.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset
from transformers import Trainer

from ..core import IGNORE
from ..modules.parts import is_causal_lm, placeholder_tokens, text_config
from ..planning.sequences import has_token_labels
from ..utils.patch import swap

DESCRIPTION = "Made by lean_trainer.tokenize_dataset."
MASKS = "the rows' own labels replace those that the collator copied from input_ids"
STOPS = "the real EOS tokens, which the collator masked as padding, have their labels back"
PLACEHOLDERS = "the labels on image, video and audio placeholders are masked"
_COMPARED = 8  # tokens
_Given = tuple[Tensor, Tensor | None]  # a row's ids, and its labels if it has any


def is_nested(row: object) -> bool:
    """Whether both `input_ids` and `labels` are lists of lists, or the arrays that a dataset's format makes of them."""
    return isinstance(row, Mapping) and all(_holds_sequences(row.get(name)) for name in ("input_ids", "labels"))


def _holds_sequences(value: Any) -> bool:
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        return False
    return len(value) > 0 and (isinstance(value[0], list | tuple) or getattr(value[0], "ndim", 0) == 1)


def flatten(rows: Sequence[Any]) -> list[Any]:
    """Each sequence gets its own part of the columns that have one for each, and the row's other columns."""
    flat = []
    for row in rows:
        if not is_nested(row):
            flat.append(row)
            continue
        count = len(row["input_ids"])
        split = {name for name, value in row.items() if _holds_sequences(value) and len(value) == count}
        flat += [{name: value[at] if name in split else value for name, value in row.items()} for at in range(count)]
    return flat


class CollatorWrapper:
    """A collator around the user's, which it keeps under the name that Trainer's own wrapper uses."""

    def __init__(self, collator: Callable[[Any], Any]) -> None:
        self.data_collator: Any = collator

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "data_collator":  # while it is copied or unpickled
            raise AttributeError(name)
        return getattr(self.data_collator, name)


def collators_in(collator: object) -> list[Any]:
    """The wrappers from the outside in, and last the user's own collator."""
    chain = [collator]
    while "data_collator" in getattr(chain[-1], "__dict__", ()):
        chain.append(vars(chain[-1])["data_collator"])
    return chain


def library_of(collator: object) -> str:
    return str(getattr(collators_in(collator)[-1], "__module__", "")).partition(".")[0]


class Flattening(CollatorWrapper):
    def __call__(self, rows: Any) -> Any:
        return self.data_collator(flatten(rows) if isinstance(rows, list) else rows)


def has_nested_features(dataset: object) -> bool | None:
    """What the types of a `datasets` dataset say, or None if there are none to go by."""
    features = getattr(dataset, "features", None)
    if not isinstance(features, Mapping) or getattr(dataset, "format", {}).get("type") == "custom":
        return None
    items = [getattr(features.get(name), "feature", None) for name in ("input_ids", "labels")]
    return all(hasattr(item, "feature") for item in items)


def flat_dataset(dataset: Any) -> Any:
    """One row for each sequence."""
    if isinstance(dataset, list):
        return flatten(dataset)
    if not has_nested_features(dataset):
        return dataset
    return dataset.map(_flat_columns, batched=True)


def _flat_columns(columns: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
    rows = flatten([{name: columns[name][at] for name in columns} for at in range(len(columns["input_ids"]))])
    return {name: [row[name] for row in rows] for name in columns}


@contextmanager
def flattening(trainer: Trainer, dataset: Any, is_training: bool, is_users_loss: bool) -> Iterator[Any]:
    """Around the making of a dataloader. It gives the dataset to make it of.

    In training, a row's sequences stay in one batch, so that they share their history. Evaluation counts and gathers by
    rows, so there each sequence becomes a row. With both a loss and a collator of the user's own, such rows may be
    meant for them, as the choices of a question are, and so are left alone unless `tokenize_dataset` made them.
    """
    is_users_collator = library_of(trainer.data_collator) not in ("transformers", "trl")
    is_theirs = is_users_loss and is_users_collator and not is_ours(dataset)
    may_nest = has_nested_features(dataset)
    if isinstance(dataset, list):
        may_nest = any(map(is_nested, dataset))
    if may_nest is False or is_theirs or not is_causal_lm(trainer.model):
        yield dataset
        return
    if may_nest and not is_training and not isinstance(dataset, IterableDataset):
        yield flat_dataset(dataset)
        return
    with swap(trainer, "data_collator", Flattening(trainer.data_collator)):
        yield dataset


def is_ours(dataset: object) -> bool:
    return description_of(dataset).startswith(DESCRIPTION)


def description_of(dataset: object) -> str:
    return str(getattr(getattr(dataset, "info", None), "description", ""))


def tokenizer_of(processor: object, collator: object) -> Any:
    processor = processor or getattr(collators_in(collator)[-1], "tokenizer", None)
    return getattr(processor, "tokenizer", processor)


def pad_that_stops(model: nn.Module, tokenizer: object) -> int | None:
    """The pad token, if it is also one that ends generation."""
    owner = text_config(model) if tokenizer is None else tokenizer
    others = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    stops = [getattr(owner, "eos_token_id", None), *(others if isinstance(others, list) else [others])]
    pad = getattr(owner, "pad_token_id", None)
    return pad if pad in stops else None


def repairing(trainer: Trainer, mode: str) -> AbstractContextManager[None]:
    """Around the making of a dataloader. TRL's collators label as they do by design."""
    collator, model = trainer.data_collator, trainer.model
    if mode == "off" or library_of(collator) == "trl" or not is_causal_lm(model):
        return nullcontext()
    stop = pad_that_stops(model, tokenizer_of(trainer.processing_class, collator))
    return swap(trainer, "data_collator", Repairing(collator, mode, stop, placeholder_tokens(model)))


class OverwriteCheck(CollatorWrapper):
    """Refuses a batch in which the prompts that the rows masked have labels. `mode` is that of `label_check`."""

    def __init__(self, collator: Callable[[Any], Any], mode: str) -> None:
        super().__init__(collator)
        self.mode = mode

    def __call__(self, rows: Any) -> Any:
        given = _read(rows)  # first, as a collator may change its rows
        batch = self.data_collator(rows)
        ids = batch.get("input_ids") if has_token_labels(batch) and "shift_labels" not in batch else None
        if isinstance(ids, Tensor) and ids.shape == batch["labels"].shape:
            self._repair(batch, given)
            self._check(batch, given)
        return batch

    def _repair(self, batch: Any, given: Sequence[_Given]) -> None:
        """A stock trainer's loader is only looked at."""

    def _check(self, batch: Any, given: Sequence[_Given]) -> None:
        rows = [(ids, labels) for ids, labels in given if labels is not None and len(labels) == len(ids)]
        added = int((batch["labels"] != IGNORE).sum()) - sum(int((labels != IGNORE).sum()) for _, labels in rows)
        if self.mode == "off" or len(rows) < len(given) or added <= len(rows):
            return
        if not any(_learns_the_prompt(batch["labels"].flatten(), *row) for row in rows):
            return
        collator = collators_in(self)[-1]
        problem = (
            f"The rows mask their prompts, but the collator, {getattr(collator, '__name__', type(collator).__name__)}, "
            "overwrites the labels, so the model would train on the prompts. Use DataCollatorForSeq2Seq, which keeps "
            "and pads them."
        )
        if self.mode == "error":
            raise ValueError(problem)
        self.mode = "off"
        warnings.warn(problem, stacklevel=1)


class Repairing(OverwriteCheck):
    """`repairs` describes those that have been made. `stop` is the pad token, if it also ends generation."""

    def __init__(self, collator: Callable[[Any], Any], mode: str, stop: int | None, placeholders: set[int]) -> None:
        super().__init__(collator, mode)
        self.stop, self.placeholders = stop, placeholders
        self.repairs: set[str] = set()

    def _repair(self, batch: Any, given: Sequence[_Given]) -> None:
        ids, mask = batch["input_ids"], batch.get("attention_mask")
        wanted = mask != 0 if getattr(mask, "shape", None) == ids.shape else None  # where a label is meant to be
        if (found := _in_their_places(given, ids)) is not None:
            own, is_inside = found
            self._set(batch, MASKS, is_inside & (own == IGNORE) & (batch["labels"] == ids), IGNORE)
            wanted = own != IGNORE if wanted is None else wanted & (own != IGNORE)
        elif any(labels is not None for _, labels in given):
            wanted = None
        if self.stop is not None and wanted is not None:
            is_stop, is_labelled = ids == self.stop, batch["labels"] != IGNORE
            ends_an_answer = is_stop & F.pad(is_labelled & ~is_stop, (1, -1))
            self._set(batch, STOPS, ends_an_answer & wanted & ~is_labelled, self.stop)
        if self.placeholders and any(isinstance(each, Tensor) and each.is_floating_point() for each in batch.values()):
            self._set(batch, PLACEHOLDERS, torch.isin(ids, ids.new_tensor(list(self.placeholders))), IGNORE)

    def _set(self, batch: Any, repair: str, where: Tensor, label: int) -> None:
        if (batch["labels"][where] != label).any():
            batch["labels"] = batch["labels"].masked_fill(where, label)
            self.repairs.add(repair)


def _learns_the_prompt(learnt: Tensor, ids: Tensor, labels: Tensor) -> bool:
    """Whether the end of the row's masked prompt, and the token after it, stand among the batch's labels."""
    start = int((labels != IGNORE).long().argmax())
    ending = ids[max(1, start - _COMPARED) : start + 1].to(learnt)
    return 2 <= len(ending) <= len(learnt) and bool((learnt.unfold(0, len(ending), 1) == ending).all(1).any())


def _read(rows: object) -> list[_Given]:
    """Empty unless every row has token ids."""
    given = []
    if isinstance(rows, list):
        for row in flatten(rows):
            ids = _as_tokens(row.get("input_ids")) if isinstance(row, Mapping) else None
            if ids is None:
                return []
            given.append((ids, _as_tokens(row.get("labels"))))
    return given


def _as_tokens(value: Any) -> Tensor | None:
    is_flat_list = isinstance(value, list | tuple) and bool(value) and isinstance(value[0], int)
    if is_flat_list or getattr(value, "ndim", 0) == 1:
        return torch.as_tensor(value).clone()
    return None


def _in_their_places(given: Sequence[_Given], ids: Tensor) -> tuple[Tensor, Tensor] | None:
    """The rows' labels, or else their ids, and where the rows lie. None if the collator does more than pad and cut."""
    if len(given) != len(ids):
        return None
    own, is_inside = torch.full_like(ids, IGNORE), torch.zeros_like(ids, dtype=torch.bool)
    for row, (tokens, labels) in enumerate(given):
        if labels is None:
            labels = tokens
        if len(labels) != len(tokens) or ((labels != tokens) & (labels != IGNORE)).any():
            return None
        length = min(len(tokens), ids.shape[1])
        ends = slice(length), slice(-length, None)
        matches = [(place, part) for place in ends for part in ends if ids[row, place].equal(tokens[part].to(ids))]
        if not matches:
            return None
        place, part = matches[0]
        own[row, place], is_inside[row, place] = labels[part].to(own), True
    return own, is_inside
