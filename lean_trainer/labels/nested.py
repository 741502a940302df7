"""Rows that hold several sequences. They are flattened before the user's collator, which sees ordinary rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch.utils.data import IterableDataset
from transformers import Trainer

from ..utils.model import is_causal_lm
from ..utils.patch import swap

DESCRIPTION = "Made by lean_trainer.tokenize_dataset."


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
    return dataset.map(_flat_columns, batched=True) if has_nested_features(dataset) else dataset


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
