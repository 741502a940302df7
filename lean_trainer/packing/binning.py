"""Which sequences share a pack. The functions take lengths and return lists of indices."""

import heapq
from collections.abc import Sequence

import numpy as np
import torch

from ..core import PackLimits

_CHEAP_CUT = 1 / 8  # a cut may compute a prefix again if that is at most this fraction of the pack before it
_MOST_CALLS = 3


def tokens_for_a_call(device: torch.device) -> int:
    """What one more call of the model costs, in tokens."""
    return 32 if device.type == "cpu" else 1024


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])


def pack(lengths: Sequence[int], limit: int) -> list[list[int]]:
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


def group(lengths: Sequence[int], limit: int, overhead: float | None = None) -> list[list[int]]:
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
    packs = pack([round(size) for size in sizes], limits.usual)
    return [[member for subtree in each for member in subtrees[subtree]] for each in packs]


def padded_calls(
    heights: np.ndarray, widths: np.ndarray, overhead: float, limit: int | None = None
) -> list[np.ndarray]:
    """Rectangles in at most three groups, each padded to its largest height and width.

    A further group has to save an area of `overhead`. Only one whose area is over the `limit` is cut into more.
    """
    groups = [np.argsort(-widths, kind="stable")]
    while len(groups) < _MOST_CALLS:
        cuts = [_best_cut(heights[group], widths[group]) for group in groups]
        best = max(range(len(groups)), key=lambda index: cuts[index])
        saving, place = cuts[best]
        if saving <= overhead:
            break
        groups[best : best + 1] = np.split(groups[best], [place])
    if limit is None:
        return groups
    parts = []
    for group in groups:
        most = max(1, limit // (heights[group].max() * widths[group].max()))
        parts += np.array_split(group, -(-len(group) // most))
    return parts


def _best_cut(heights: np.ndarray, widths: np.ndarray) -> tuple[int, int]:
    """The area that one cut can save among rectangles sorted from the widest down, and its place."""
    counts = np.arange(1, len(widths) + 1)
    before = counts * np.maximum.accumulate(heights) * widths[0]
    after = (counts * np.maximum.accumulate(heights[::-1]))[::-1] * widths
    savings = np.append(before[-1] - before[:-1] - after[1:], 0)
    return int(savings.max()), int(savings.argmax()) + 1
