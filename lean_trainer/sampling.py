"""Looking at what a training dataloader will produce, without changing what it then produces."""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset


def is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset)


def is_indexed(loader: Any) -> bool:
    dataset = getattr(loader, "dataset", None)
    return not is_stream(loader) and hasattr(dataset, "__len__") and getattr(loader, "batch_sampler", None) is not None


@contextmanager
def borrowed_randomness() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _scratch(collator: Any) -> Any:
    """A copy whose own random generators may advance. Trainer keeps the user's collator in `data_collator`."""
    twin = copy.copy(collator)
    for name, value in getattr(twin, "__dict__", {}).items() if twin is not collator else ():
        if isinstance(value, torch.Generator | random.Random | np.random.Generator | np.random.RandomState):
            vars(twin)[name] = copy.deepcopy(value)
        elif name == "data_collator":
            vars(twin)[name] = _scratch(value)
    return twin


def collate(loader: Any, indices: Sequence[int]) -> Any:
    dataset = loader.dataset
    with borrowed_randomness():
        fetch = getattr(dataset, "__getitems__", None)
        rows = fetch(list(indices)) if fetch else [dataset[index] for index in indices]
        return _scratch(loader.collate_fn)([copy.copy(row) for row in rows])


def sample_batches(loader: Any, rows: int, batch_size: int) -> Iterator[tuple[list[int], Any]]:
    """Batches of rows drawn from the whole dataset, with their indices. The same on every rank and in every run."""
    indices = random.Random(0).sample(range(len(loader.dataset)), min(rows, len(loader.dataset)))
    for start in range(0, len(indices), batch_size):
        chosen = sorted(indices[start : start + batch_size])
        yield chosen, collate(loader, chosen)


def longest_row(loader: Any) -> Any:
    """The dataset's longest row as a batch, where it can be found without running the user's code on every row."""
    dataset = loader.dataset if is_indexed(loader) else None
    if isinstance(dataset, list) and all(isinstance(row, dict) and "input_ids" in row for row in dataset):
        lengths = [len(row["input_ids"]) for row in dataset]
    elif hasattr(dataset, "with_format") and dataset is not None and dataset.format["type"] != "custom":
        import pyarrow.compute

        if "input_ids" not in dataset.column_names:
            return None
        column = dataset.select_columns("input_ids").with_format("arrow")
        parts = (pyarrow.compute.list_value_length(table["input_ids"]) for table in column.iter(10_000))
        lengths = [length or 0 for part in parts for length in part.to_pylist()]
    else:
        return None
    return collate(loader, [int(np.argmax(lengths))]) if lengths else None


class Tap:
    """Shows `look` the batches of a stream's first pass, reading ahead for as long as `look` returns True.

    What is read ahead is handed on in order, so a stream that can be read only once loses nothing.
    """

    def __init__(self, loader: Any, look: Callable[[Any], bool]) -> None:
        self.loader, self.look = getattr(loader, "base_dataloader", loader), look
        self.waiting: deque[Any] = deque()
        vars(self.loader)["_get_iterator"] = self._start

    def remove(self) -> None:
        vars(self.loader).pop("_get_iterator", None)

    def _start(self) -> "Tap":
        self.remove()
        self.batches = self.loader._get_iterator()
        for batch in self.batches:
            self.waiting.append(batch)
            if not self.look(batch):
                break
        return self

    def __iter__(self) -> "Tap":
        return self

    def __next__(self) -> Any:
        if self.waiting:
            return self.waiting.popleft()
        batch = next(self.batches)
        self.look(batch)
        return batch

    def _reset(self, *args: Any, **kwargs: Any) -> None:
        """How a loader with persistent workers begins another pass."""
        self.waiting.clear()
        self.batches._reset(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("batches"), name)
