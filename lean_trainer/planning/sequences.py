"""Taking micro-batches apart into sequences without padding, on the host, and putting sequences together again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..core import IGNORE, Counting, Layout, Shape
from ..ops.tensors import download
from ..sequence.layout import flatten

Batch = Mapping[str, Any]
HostBatch = dict[str, np.ndarray]
PACKING_KEYS = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"})
_TOKEN_KEYS = ("input_ids", "labels", "shift_labels", "attention_mask", "position_ids")


class KeepWhole(Exception):
    """This micro-batch has to go through the model as it is. The message says why."""


class LeftPadding(NamedTuple):
    """The ways in which a sequence can lose its left padding and still give the same output."""

    keeping_positions: bool = False
    restarting_positions: bool = False


@dataclass(frozen=True, eq=False)
class TokenSequence:
    ids: np.ndarray
    labels: np.ndarray
    start: int | None = None  # the first position id; None leaves the positions to the model
    targets: int = 0
    micro_batch: int | None = None  # from which it came, where that matters

    def __len__(self) -> int:
        return len(self.ids)

    def positions(self, default: int = 0) -> np.ndarray:
        return np.arange(len(self)) + (default if self.start is None else self.start)

    def key(self, default: int) -> np.ndarray:
        """Equal for as long as two sequences have the same ids at the same positions."""
        return self.ids + ((default if self.start is None else self.start) << 32)


def has_token_labels(batch: object) -> bool:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return isinstance(labels, Tensor) and labels.ndim == 2 and labels.numel() > 0 and not labels.is_floating_point()


def batch_shape(batch: object) -> Shape:
    keys = ("input_ids", "labels", "attention_mask", "inputs_embeds")
    tensors = (batch.get(key) for key in keys) if isinstance(batch, Mapping) else ()
    tensor = next((each for each in tensors if isinstance(each, Tensor) and each.ndim >= 2), None)
    if tensor is None:
        return Shape.of(1, 1)
    return Shape.of(*tensor.shape[:2])


def to_host(batches: Sequence[Batch]) -> list[HostBatch]:
    """The (sequences, positions) tensors of each batch, in one transfer."""
    wanted = [
        {key: value for key in _TOKEN_KEYS if isinstance(value := batch.get(key), Tensor) and value.ndim == 2}
        for batch in batches
    ]
    arrays = iter(download([tensor for batch in wanted for tensor in batch.values()]))
    return [{key: next(arrays) for key in batch} for batch in wanted]


def target_mask(host: HostBatch, counting: Counting) -> np.ndarray:
    """True at each position whose label the loss uses."""
    if "shift_labels" in host:
        return host["shift_labels"] != IGNORE
    used = host["labels"] != IGNORE
    if not counting.first:
        used[:, 0] = False
    if not counting.padding and "attention_mask" in host:
        used &= host["attention_mask"] != 0
    return used


def real_tokens(host: HostBatch) -> int:
    """Positions that are not padding."""
    if "attention_mask" not in host:
        return host["labels"].size
    return int(np.count_nonzero(host["attention_mask"]))


def split_batch(
    batch: Batch,
    host: HostBatch,
    counting: Counting,
    left_padding: Callable[[], LeftPadding],
    separates: Callable[[frozenset[str]], bool],
    keeps_unlabelled: bool = False,
) -> list[TokenSequence]:
    """The sequences that have labels, each cut after its last one, unless it `keeps_unlabelled` tokens too.

    The two callables ask the probe, if need be.
    """
    keys = {key for key, value in batch.items() if value is not None}
    if unknown := sorted(keys - PACKING_KEYS - (set(host) - {"shift_labels"})):
        raise KeepWhole(f"the batch holds `{unknown[0]}` in a form that cannot be regrouped")
    if "input_ids" not in host or any(array.shape != host["labels"].shape for array in host.values()):
        raise KeepWhole("the batch's tensors differ in shape")
    if keys & PACKING_KEYS and ("position_ids" not in host or "attention_mask" in host):
        raise KeepWhole("the batch is flattened in an unknown way")
    mask, used = host.get("attention_mask", np.ones_like(host["labels"])), target_mask(host, counting)
    if ((mask != 0) & (mask != 1)).any() or (used & (mask == 0)).any():
        raise KeepWhole("padding has labels, or the attention mask is not all 0 and 1")

    sequences = []
    needed = mask != 0 if keeps_unlabelled and used.any() else used
    for row in np.flatnonzero(needed.any(1)):
        positions = host["position_ids"][row] if "position_ids" in host else None
        bounds = _bounds(mask[row], needed[row], positions)
        if len(bounds) > 2 and ("attention_mask" in host or not separates(frozenset(keys & PACKING_KEYS))):
            raise KeepWhole("the batch is flattened, and the model's own attention does not keep its sequences apart")
        for begin, end in zip(bounds, bounds[1:], strict=False):
            if begin and used[row, begin] and not counting.first:
                raise KeepWhole("a sequence's first token has a label, which the position before it predicts")
            if len(kept := np.flatnonzero(needed[row, begin:end])):
                span = slice(begin, begin + kept[-1] + 1)
                start = _start(bounds[0], begin, positions, left_padding)
                targets = int(used[row, span].sum())
                sequences.append(TokenSequence(host["input_ids"][row, span], host["labels"][row, span], start, targets))
    return sequences


def _bounds(mask: np.ndarray, used: np.ndarray, positions: np.ndarray | None) -> list[int]:
    """Where the real tokens begin, where flattened sequences follow each other, and where the labels end."""
    begin, end = int(mask.argmax()), len(used) - int(used[::-1].argmax())
    if not mask[begin:end].all():
        raise KeepWhole("the attention mask has a gap inside a sequence")
    restarts = [] if positions is None else (np.flatnonzero(np.diff(positions[begin:end]) != 1) + begin + 1).tolist()
    return [begin, *restarts, end]


def _start(padding: int, begin: int, positions: np.ndarray | None, ask: Callable[[], LeftPadding]) -> int | None:
    if padding and not any(ask()):
        raise KeepWhole("left padding changes this model's output")
    if positions is not None:
        return int(positions[begin])
    return padding if padding and not ask().restarting_positions else None  # restarted, equal prefixes can be shared


def padded(sequences: Sequence[TokenSequence], pad_id: int) -> dict[str, Any]:
    def column(values: list[np.ndarray], filler: int) -> np.ndarray:
        table = np.full((len(values), max(map(len, values))), filler, np.int64)
        for row, value in zip(table, values, strict=True):
            row[: len(value)] = value
        return table

    inputs = {
        "input_ids": column([each.ids for each in sequences], pad_id),
        "attention_mask": column([np.ones_like(each.ids) for each in sequences], 0),
        "labels": column([each.labels for each in sequences], IGNORE),
    }
    if any(each.start is not None for each in sequences):
        inputs["position_ids"] = column([each.positions() for each in sequences], 0)
    return inputs


def packed(sequences: Sequence[TokenSequence], layout: Layout, counting: Counting, first: int = 0) -> dict[str, Any]:
    """The inputs for a layout, whose positions count from `first`.

    Where tokens are shared, a flat token may have several targets. Then `labels` lists all the targets, `scored` says
    which token's logits go with each, and `repeats` counts the distinct pairs, which come first.
    """
    inputs = {
        "input_ids": flatten(layout, [each.ids for each in sequences])[None],
        "position_ids": flatten(layout, [each.positions(first) for each in sequences])[None],
        "use_cache": False,
    }
    shift, labels = int(not counting.first), np.concatenate([each.labels for each in sequences])
    if shift:  # or the end of one sequence would predict the start of the next
        labels[np.cumsum([0, *map(len, sequences[:-1])])] = IGNORE
    if len(labels) == layout.tokens:
        return inputs | {"labels": labels[None]}
    places = np.flatnonzero(labels != IGNORE)
    pairs = (np.concatenate(layout.paths)[places - shift] << 32) + labels[places]
    distinct, repeats = np.unique(pairs, return_counts=True)
    pairs = np.concatenate([distinct, np.repeat(distinct, repeats - 1)])
    labels = np.pad(pairs & 0xFFFFFFFF, (shift, 0), constant_values=IGNORE)
    return inputs | {"labels": labels[None], "scored": np.pad(pairs >> 32, (0, shift)), "repeats": repeats}


def membership(sequences: Sequence[TokenSequence], layout: Layout | None) -> dict[str, np.ndarray]:
    """The fields of `MicroBatches`. Without a layout the sequences are padded on the right."""
    rows = np.unique([each.micro_batch or 0 for each in sequences], return_inverse=True)[1]
    width = max(map(len, sequences))
    paths = [at * width + np.arange(len(each)) for at, each in enumerate(sequences)] if layout is None else layout.paths
    counts = np.zeros((rows.max() + 1, len(sequences) * width if layout is None else layout.tokens), np.int64)
    for row, path in zip(rows, paths, strict=True):
        counts[row, path] += 1
    return {"counts": counts, "targets": np.bincount(rows, [each.targets for each in sequences]).astype(np.int64)}
