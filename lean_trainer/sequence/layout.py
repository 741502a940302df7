"""Laying sequences out as a prefix tree, so that each distinct token is computed once.

Two tokens are the same if their sequences begin at the same position and agree up to them. Sorted, each sequence shares
the most with the one before it, and adds one branch: its remaining tokens. That takes one sort, and is otherwise linear
in the tokens. Removing padding is the case in which nothing is shared.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import Branch, Layout, Shape
from ..ops.tensors import upload

_MOST_CALLS = 3
_SMALL_WORKSPACE = 4096  # rows
_WORKSPACE_ROUNDING = 192  # the kernel's tiles and their locks, as rows for each branch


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


def lay_out(lengths: Sequence[int], depths: Sequence[int] | None = None) -> Layout:
    """The layout of sequences that each share their first `depths[i]` tokens with the one before."""
    branches, paths, start = [], [np.zeros(0, np.int64)], 0
    for index, (length, depth) in enumerate(zip(lengths, depths or [0] * len(lengths), strict=True)):
        stop = start + length - depth
        paths.append(np.concatenate([paths[-1][:depth], np.arange(start, stop)]))
        if stop > start:
            branches.append(Branch(index, start, stop, depth))
        start = stop
    return Layout(tuple(branches), tuple(paths[1:]))


def common_start(one: np.ndarray, other: np.ndarray) -> int:
    """How many tokens two sequences begin with in common. A token may be a row of values."""
    length = min(len(one), len(other))
    differs = (one[:length] != other[:length]).reshape(length, -1).any(1)
    if not differs.any():
        return length
    return int(differs.argmax())


def flatten(layout: Layout, values: Sequence[np.ndarray]) -> np.ndarray:
    """One value for each flat token, from one for each position of each sequence."""
    return np.concatenate([values[branch.sequence][branch.depth :] for branch in layout.branches])


def most_sharing(layout: Layout) -> int:
    """The largest number of sequences that have one token in common."""
    return int(np.bincount([path[0] for path in layout.paths]).max())


def shape_of(layout: Layout, logits: int = 0) -> Shape:
    sizes = [(stop - start, depth + stop - start) for _, start, stop, depth in layout.branches]
    gathered = sum(keys for _, keys in sizes) if layout.shares else 0
    pairs = sum(queries * keys for queries, keys in sizes)
    workspace = max(_workspace_rows(part) for part in branches_by_length(layout))
    return Shape(layout.tokens, pairs, layout.longest, gathered, logits, workspace_rows=workspace)


def branches_by_length(layout: Layout) -> list[list[Branch]]:
    """The memory-efficient kernel's backward pads every branch to the longest. Where that is costly, it gets sets."""
    lengths = np.array([branch.stop - branch.start for branch in layout.branches])
    if len(lengths) * lengths.max() <= max(2 * layout.tokens, _SMALL_WORKSPACE):
        return [list(layout.branches)]
    parts = padded_calls(np.ones_like(lengths), lengths, layout.tokens // 4)
    return [[layout.branches[index] for index in part] for part in parts]


def _workspace_rows(branches: Sequence[Branch]) -> int:
    return len(branches) * (max(branch.stop - branch.start for branch in branches) + _WORKSPACE_ROUNDING)


def upload_with(layout: Layout, values: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Copy `values` to the device, and in the same transfer the indices that attention reads."""
    indices = _indices(layout)
    moved = upload(values | indices, device)
    own = {name: moved.pop(name) for name in indices}
    layout.indices[own["keys"].device] = own
    return moved


def indices_on(layout: Layout, device: torch.device) -> dict[str, Tensor]:
    """A `device_map` spreads the layers over several devices, each of which gets its own copy."""
    if device not in layout.indices:
        layout.indices[device] = upload(_indices(layout), device)
    return layout.indices[device]


def _indices(layout: Layout) -> dict[str, np.ndarray]:
    depths = np.zeros(layout.whole.tokens, np.int64)
    for branch, whole in zip(layout.branches, layout.whole.branches, strict=True):
        path = layout.paths[branch.sequence]
        depths[path[whole.depth :]] = np.arange(whole.depth, len(path))
    return span_indices(layout, layout.branches) | {"depths": depths}


def span_indices(layout: Layout, branches: Sequence[Branch]) -> dict[str, np.ndarray]:
    """What a variable-length kernel reads: the flat indices of the branches' queries and keys, and their bounds."""
    paths = [layout.paths[branch.sequence] for branch in branches]
    queries = [path[branch.depth :] for path, branch in zip(paths, branches, strict=True)]
    return {
        "queries": np.concatenate(queries),
        "keys": np.concatenate(paths),
        "query_offsets": np.cumsum([0, *map(len, queries)], dtype=np.int32),
        "key_offsets": np.cumsum([0, *map(len, paths)], dtype=np.int32),
    }
