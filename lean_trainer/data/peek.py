"""Looking at what a training dataloader will produce, without changing what it then produces."""

import copy
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer

from .. import compat
from ..ops.tensors import borrowed_randomness
from ..utils.patch import swap
from .collators import Flattening, collators_in, flatten, has_nested_features

_ANSWERS = "chosen_ids", "rejected_ids", "completion_ids"
PEEKED_LOADER = "_lean_peeked_loader"  # where a trainer keeps a stream, and the loader that has read from it


def is_stream(loader: DataLoader) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset)


def is_indexed(loader: DataLoader) -> bool:
    dataset = getattr(loader, "dataset", None)
    return not is_stream(loader) and hasattr(dataset, "__len__") and getattr(loader, "batch_sampler", None) is not None


def _scratch(collator: Callable[..., Any]) -> Any:
    """A copy whose own random generators may advance. Trainer keeps the user's collator in `data_collator`."""
    twin = copy.copy(collator)
    if twin is not collator:
        for name, value in getattr(twin, "__dict__", {}).items():
            if isinstance(value, torch.Generator | random.Random | np.random.Generator | np.random.RandomState):
                vars(twin)[name] = copy.deepcopy(value)
            elif name == "data_collator":
                vars(twin)[name] = _scratch(value)
    return twin


def collate(loader: DataLoader, indices: Sequence[int], collator: Callable[..., Any] | None = None) -> Any:
    dataset = loader.dataset
    with borrowed_randomness():
        fetch = getattr(dataset, "__getitems__", None)
        rows = fetch(list(indices)) if fetch else [dataset[index] for index in indices]
        return (collator or _scratch(loader.collate_fn))([copy.copy(row) for row in rows])


def sample_batches(
    loader: Any, rows: int, batch_size: int, wrap: Callable[[Any], Any] | None = None
) -> Iterator[tuple[list[int], Any]]:
    """Batches of rows drawn from the whole dataset, with their indices. The same on every rank and in every run."""
    indices = random.Random(0).sample(range(len(loader.dataset)), min(rows, len(loader.dataset)))
    collator = None if wrap is None else wrap(_scratch(loader.collate_fn))
    for start in range(0, len(indices), batch_size):
        chosen = sorted(indices[start : start + batch_size])
        yield chosen, collate(loader, chosen, collator)


def longest_sequence(loader: Any) -> Any:
    """The dataset's longest sequence as a batch, where it can be found without running the user's code on every row."""
    lengths = lengths_of_rows(loader.dataset) if is_indexed(loader) else []
    if not any(lengths):
        return None
    collator = _scratch(loader.collate_fn)
    is_flattened = any(isinstance(each, Flattening) for each in collators_in(collator))

    def longest_alone(rows: list[Any]) -> Any:
        return collator([max(flatten(rows), key=_length)] if is_flattened else rows)

    return collate(loader, [int(np.argmax(lengths))], longest_alone)


def lengths_of_rows(dataset: Any) -> list[int]:
    """The length of each row's longest sequence, in any column. Empty if that would run the user's code."""
    if isinstance(dataset, list):
        if not all(type(x) is dict for x in dataset):
            return []
        return [max(map(_length, flatten([row]))) for row in dataset]
    if not hasattr(dataset, "with_format") or dataset.format["type"] == "custom":
        return []
    names = [name for name in ("input_ids", "prompt_ids", *_ANSWERS) if name in dataset.column_names]
    if not names:
        return []
    is_nested, lengths = bool(has_nested_features(dataset)), []
    for table in dataset.select_columns(names).with_format("arrow").iter(10_000):
        own = {name: _lengths(table[name], is_nested) for name in names}
        prompts = own.pop("prompt_ids", 0)
        lengths += (np.max([*own.values()] or [[0]], 0) + np.array(prompts)).tolist()
    return lengths


def _length(row: dict[str, Any]) -> int:
    def length(name: str) -> int:
        if not hasattr(row.get(name), "__len__"):
            return 0
        return len(row[name])

    return length("prompt_ids") + max(map(length, ("input_ids", *_ANSWERS)))


def _lengths(column: Any, is_nested: bool) -> list[int]:
    """The length of each row's longest sequence."""
    import pyarrow.compute

    if not is_nested:
        return [length or 0 for length in pyarrow.compute.list_value_length(column).to_pylist()]
    longest = np.zeros(len(column), int)
    rows = pyarrow.compute.list_parent_indices(column).to_numpy()
    np.maximum.at(longest, rows, pyarrow.compute.list_value_length(pyarrow.compute.list_flatten(column)).to_numpy())
    return longest.tolist()


class Tap:
    """Shows `look` the batches of a stream's first pass, reading ahead for as long as `look` returns True.

    What is read ahead is handed on in order, so a stream that can be read only once loses nothing.
    """

    def __init__(
        self, loader: DataLoader, look: Callable[[Any], bool], wrap: Callable[[Any], Any] = lambda collator: collator
    ) -> None:
        self.loader, self.look, self.wrap = getattr(loader, "base_dataloader", loader), look, wrap
        self.waiting: deque[Any] = deque()
        self.start, self.undo = getattr(self.loader, compat.LOADER_START), ExitStack()
        self.undo.enter_context(swap(self.loader, compat.LOADER_START, self._start))

    def remove(self) -> None:
        self.undo.close()

    def _start(self) -> "Tap":
        self.undo.close()
        with swap(self.loader, "collate_fn", self.wrap(self.loader.collate_fn)):  # a pass keeps the one it began with
            self.batches = self.start()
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

    def _reset(self, *args: object, **kwargs: object) -> None:
        """How a loader with persistent workers begins another pass."""
        self.waiting.clear()
        compat.restart_loader(self.batches, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("batches"), name)


class _Rewind(Tap):
    """Keeps what is read while peeking. Every later pass begins with that, up to the first that is not a peek."""

    def __init__(self, loader: DataLoader) -> None:
        super().__init__(loader, self._keep)
        self.seen: list[Any] = []
        self.is_peeking = True

    def _keep(self, batch: object) -> bool:
        self.seen += [batch] * self.is_peeking
        return False

    def _start(self) -> "Tap":
        self.waiting = deque(self.seen)
        if "batches" not in vars(self):
            self.batches = self.start()
        elif not self.is_peeking:  # a loader draws its workers' seed when a pass begins
            torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
        if not self.is_peeking:
            self.remove()
            self.seen = []
        return self


@contextmanager
def loader_of(trainer: Trainer) -> Iterator[Any]:
    """The training dataloader, to look at. A stream's is kept for training, so that nothing read from it is lost."""
    prepared = compat.prepared_loaders(trainer.accelerator)
    before = len(prepared)
    with borrowed_randomness():
        loader = trainer.get_train_dataloader()
        if is_stream(loader):
            vars(trainer)[PEEKED_LOADER] = trainer.train_dataset, loader
        else:
            del prepared[before:]
        yield loader


def first_batches(loader: Any, count: int) -> list[Any]:
    """The first batches that this rank will train on. All ranks call this together."""
    base = getattr(loader, "base_dataloader", loader)
    with ExitStack() as stack:
        stack.enter_context(swap(base, "persistent_workers", False))
        if is_stream(loader):
            rewind = getattr(vars(base).get(compat.LOADER_START), "__self__", None)
            if not isinstance(rewind, _Rewind):
                rewind = _Rewind(loader)
            rewind.is_peeking = True
            stack.callback(setattr, rewind, "is_peeking", False)
        else:
            stack.enter_context(swap(base, "collate_fn", _scratch(base.collate_fn)))
        batches = list(itertools.islice(loader, count))
    if hasattr(loader, "end") and loader.gradient_state.active_dataloader is loader:
        loader.end()  # accelerate does this only at the end of a pass
    return batches
