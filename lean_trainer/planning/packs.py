"""Which sequences share a pack. The functions take lengths and return lists of indices."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch

from ..core import Layout, PackLimits
from .sequences import TokenSequence

_CHEAP_CUT = 1 / 8  # a cut may compute a prefix again if that is at most this fraction of the pack before it
# Sharing makes attention gather its keys, which fewer saved tokens than this do not repay.
_FEWEST_SAVED, _SMALLEST_FRACTION_SAVED = 4, 0.02
Sequences = list[TokenSequence]


def tokens_for_a_call(device: torch.device) -> int:
    """What one more call of the model costs, in tokens."""
    return 32 if device.type == "cpu" else 1024


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])


def fill_packs(lengths: Sequence[int], limit: int) -> list[list[int]]:
    """About as few packs as hold the sequences end to end, of about equal size. One over the limit goes alone."""
    order = _longest_first(lengths)
    alone = [[index] for index in order if lengths[index] >= limit]
    rest = order[len(alone) :]
    packs: list[list[int]] = [[] for _ in range(-(-sum(lengths[index] for index in rest) // limit))]
    sizes = [(0, number) for number in range(len(packs))]
    for index in rest:
        if sizes[0][0] + lengths[index] > limit:
            heapq.heappush(sizes, (0, len(packs)))
            packs.append([])
        size, emptiest = sizes[0]
        packs[emptiest].append(index)
        heapq.heapreplace(sizes, (size + lengths[index], emptiest))
    return alone + [each for each in packs if each]


def group_by_length(lengths: Sequence[int], limit: int, overhead: float | None = None) -> list[list[int]]:
    """Sequences of like length, cut for the fewest padded tokens when each group costs `overhead` tokens extra."""
    order, overhead = _longest_first(lengths), limit / 8 if overhead is None else overhead
    cost, end = [0.0] * (len(order) + 1), [0] * len(order)
    for first in reversed(range(len(order))):
        width = lengths[order[first]]
        stops = range(first + 1, min(len(order), first + max(1, limit // width)) + 1)
        cost[first], end[first] = min((cost[stop] + (stop - first) * width + overhead, stop) for stop in stops)
    groups, first = [], 0
    while first < len(order):
        groups.append(order[first : end[first]])
        first = end[first]
    return groups


def pack_tree(lengths: Sequence[int], depths: Sequence[int], limits: PackLimits) -> list[list[tuple[int, int]]]:
    """Packs for sorted sequences that each share `depths[i]` tokens with the one before. A size is distinct tokens.

    Each pack lists its sequences, with the number of tokens that each shares in that pack.
    """
    subtrees: list[list[tuple[int, int]]] = []
    sizes: list[float] = []
    for index, (length, depth) in enumerate(zip(lengths, depths, strict=True)):
        added = length - depth + limits.key_weight * length * (length > depth)
        is_cheap = bool(sizes) and depth <= _CHEAP_CUT * sizes[-1]
        if not depth or (added and sizes[-1] + added > (limits.usual if is_cheap else limits.to_share)):
            subtrees.append([(index, 0)])
            sizes.append(length * (1 + limits.key_weight))
        else:
            subtrees[-1].append((index, depth))
            sizes[-1] += added
    packs = fill_packs([round(size) for size in sizes], limits.usual)
    return [[member for subtree in each for member in subtrees[subtree]] for each in packs]


def sharing_order(keys: Sequence[np.ndarray]) -> tuple[list[int], list[int]] | None:
    """An order with common prefixes side by side, and how many tokens each sequence shares with the one before it.

    A key has an entry, or a row of them, for each token. The result is None if too little is shared to be worth it.
    """
    texts = [np.ascontiguousarray(key).tobytes() for key in keys]
    order = sorted(range(len(keys)), key=texts.__getitem__)
    depths = [0, *(_common(keys[a], keys[b]) for a, b in zip(order, order[1:], strict=False))]
    worthwhile = sum(depths) >= max(_FEWEST_SAVED, _SMALLEST_FRACTION_SAVED * sum(map(len, keys)))
    return (order, depths) if worthwhile else None


def _common(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differs = (one[:length] != other[:length]).reshape(length, -1).any(1)
    return int(differs.argmax()) if differs.any() else length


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
