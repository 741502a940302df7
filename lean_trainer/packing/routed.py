"""Packs under a router loss. It is a function of one micro-batch, so a micro-batch is never split between two."""

from collections.abc import Callable, Iterator
from itertools import groupby
from operator import attrgetter

import numpy as np

from ..core import Layout
from .layout import sharing_order
from .sequences import TokenSequence

Sequences = list[TokenSequence]


def whole_micro_batches(sequences: Sequences, size: Callable[[Sequences], float], limit: float) -> Iterator[Sequences]:
    """Runs of micro-batches whose `size` is within the limit. A larger micro-batch goes alone."""
    pack: Sequences = []
    for _, members in groupby(sequences, attrgetter("micro_batch")):
        own = list(members)
        if pack and size(pack + own) > limit:
            yield pack
            pack = []
        pack += own
    yield pack


def padded_size(sequences: Sequences) -> int:
    return len(sequences) * max(map(len, sequences))


def flat_size(sequences: Sequences) -> int:
    return sum(map(len, sequences))


def shared_size(sequences: Sequences, first_position: int, key_weight: float) -> float:
    """A shared token counts again for the `key_weight` of its gathered key."""
    tree = sharing_order([each.key(first_position) for each in sequences])
    return flat_size(sequences) - (0 if tree is None else (1 - key_weight) * sum(tree[1]))


def membership(sequences: Sequences, layout: Layout | None) -> dict[str, np.ndarray]:
    """The fields of `MicroBatches`. Without a layout the sequences are padded on the right."""
    rows = np.unique([each.micro_batch for each in sequences], return_inverse=True)[1]
    width = max(map(len, sequences))
    paths = [at * width + np.arange(len(each)) for at, each in enumerate(sequences)] if layout is None else layout.paths
    counts = np.zeros((rows.max() + 1, padded_size(sequences) if layout is None else layout.tokens), np.int64)
    for row, path in zip(rows, paths, strict=True):
        counts[row, path] += 1
    return {"counts": counts, "targets": np.bincount(rows, [each.targets for each in sequences]).astype(np.int64)}
