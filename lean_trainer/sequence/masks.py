"""What stands where the model expects its attention mask: the layout, and the rule for one kind of layer.

The layout travels in the mask argument, so a checkpointed layer finds its own when it runs again in backward.
Whatever attention needs from it is made by the first layer that asks, and kept for the others.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..core import Layout
from ..ops.attention import Block, Group, Groups
from ..ops.tensors import upload
from ..ops.varlen import Spans
from ..saving import Record
from .layout import branches_by_length, indices_on, padded_calls, span_indices

# The model's own rule. From flat indices as (runs, queries) and (runs, keys), to a mask as (runs, 1, queries, keys).
OwnMask = Callable[[Tensor, Tensor], Tensor]
NAME_PREFIX = "lean_trainer_"  # of the attention implementation in the config, while a layout runs
# Beyond this many pairs each mask is made anew whenever it is used, so that their memory stays linear in the length.
_MOST_CACHED_PAIRS = 1 << 22
_MOST_CACHED_PAIRS_IN_GROUPS = 1 << 24
_FEWEST_QUERIES, _JOINED_QUERIES, MOST_QUERIES = 64, 256, 1024  # in a run of a padded group
_PAIRS_FOR_A_CALL = 1 << 18  # a further padded call has to save at least this many pairs
_KEY_ALIGNMENT = 8  # SDPA copies a mask whose rows are not aligned


@dataclass(frozen=True)
class Run:
    """The flat tokens `start:stop` as queries."""

    start: int
    stop: int
    keys: np.ndarray  # the flat index of every token that one of them may see

    def __len__(self) -> int:
        return self.stop - self.start


def causal_runs(layout: Layout, size: int, window: int | None, *, joined: int, whole: float = 0) -> list[Run]:
    """Runs of up to `size` queries, whose keys are the first query's ancestors and then the run itself.

    Neighbouring branches of a tree share a run of up to `joined` queries. A sequence that shares nothing stays in one
    run up to `whole` tokens.
    """
    runs: list[Run] = []
    ancestors = np.zeros(0, np.int64)  # of the last run's first query
    least_depth = 0  # among the last run's queries
    for branch, uncut in zip(layout.branches, layout.whole.branches, strict=True):
        follows_the_last = 0 < branch.depth == uncut.depth  # and so has no kept ancestors of its own
        if follows_the_last and len(ancestors) and branch.stop - runs[-1].start <= joined:
            least_depth = min(least_depth, branch.depth)
            runs[-1] = _run(runs[-1].start, branch.stop, ancestors, least_depth, window)
            continue
        is_whole = not branch.depth and branch.stop - branch.start <= whole
        for start, stop in _equal_parts(branch.start, branch.stop, branch.stop if is_whole else size):
            least_depth = branch.depth + start - branch.start
            ancestors = layout.paths[branch.sequence][:least_depth]
            runs.append(_run(start, stop, ancestors, least_depth, window))
    return runs


def sequence_runs(layout: Layout, size: int) -> list[Run]:
    """Runs of up to `size` queries whose keys are their whole sequence."""
    return [
        Run(start, stop, layout.paths[branch.sequence])
        for branch in layout.branches
        for start, stop in _equal_parts(branch.start, branch.stop, size)
    ]


def _run(start: int, stop: int, ancestors: np.ndarray, least_depth: int, window: int | None) -> Run:
    first_seen = 0 if window is None else max(0, least_depth - window + 1)
    return Run(start, stop, np.concatenate([ancestors[first_seen:], np.arange(start, stop)]))


def _equal_parts(start: int, stop: int, size: int) -> list[tuple[int, int]]:
    count = -(-(stop - start) // size)
    step = -(-(stop - start) // count)
    return [(first, min(first + step, stop)) for first in range(start, stop, step)]


@dataclass(eq=False)
class LayoutMask:
    """A model that computes with its mask fails on this object, in the probe, and is then not packed."""

    layout: Layout
    record: Record
    window: int | None = None  # a query sees this many of the latest positions of its sequence
    own_mask: OwnMask | None = None  # for any rule but causality and a sliding window
    follows_paths: bool = False  # that rule goes by the depth in a sequence, and so holds on a tree
    cache: dict[Hashable, Any] = field(default_factory=dict)

    def to(self, *args: object, **kwargs: object) -> Self:
        """`device_map` calls this. The tensors are made on whichever device asks for them."""
        return self

    def __getitem__(self, index: object) -> Self:
        """A model may slice its mask in a way that keeps all of it."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part in (slice(None), slice(0, None), Ellipsis) for part in parts):
            raise TypeError("The model cuts its attention mask, which it cannot do on a layout.")
        return self

    def within(self, window: int | None) -> "LayoutMask":
        """The same layout under a sliding window."""
        if window is None or window >= self.layout.longest:
            return self
        return self._cached(("window", window), lambda: LayoutMask(self.layout, self.record, window))

    def spans(self, device: torch.device, by_length: bool = False) -> list[Spans]:
        """For a variable-length kernel: all the branches at once or, `by_length`, perhaps a few sets of them."""
        return self._cached(("spans", device, by_length), lambda: self._spans(device, by_length))

    def blocks(self, device: torch.device, size: int, whole: float) -> list[Block]:
        """For a CPU: runs of up to `size` queries. A sequence that shares nothing stays whole up to `whole` tokens."""
        return self._cached(("blocks", device, size, whole), lambda: self._blocks(device, size, whole))

    def groups(self, device: torch.device, most_pairs: int) -> Groups:
        """For padded calls, each on about `most_pairs` pairs of a query and a key at most."""
        return self._cached(("groups", device, most_pairs), lambda: self._groups(device, most_pairs))

    def dense(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The additive mask of all the tokens at once, which is quadratic."""
        tokens = torch.arange(self.layout.tokens, device=device)[None]
        ends = torch.from_numpy(self.layout.subtree_ends)[None].to(device)
        mask = _Rule(self.window, self.own_mask, self.layout, tokens, tokens, ends, is_kept=False)(dtype)
        if self.own_mask is None:
            return mask
        # The model's own rule holds only along the path of the query's branch.
        lasts = np.concatenate([np.full(stop - start, stop - 1) for _, start, stop, _ in self.layout.branches])
        last = torch.from_numpy(lasts)[:, None].to(device)
        return mask.masked_fill((tokens > last) | (last >= ends), torch.finfo(dtype).min)

    def _cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self.cache:
            self.cache[key] = make()
        return self.cache[key]

    def _spans(self, device: torch.device, by_length: bool) -> list[Spans]:
        layout = self.layout
        parts = branches_by_length(layout) if by_length else [list(layout.branches)]
        spans = []
        for branches in parts:
            is_all = len(parts) == 1
            indices = indices_on(layout, device) if is_all else upload(span_indices(layout, branches), device)
            spans.append(
                Spans(
                    indices["query_offsets"],
                    indices["key_offsets"],
                    most_queries=max(branch.stop - branch.start for branch in branches),
                    most_keys=max(len(layout.paths[branch.sequence]) for branch in branches),
                    gather=None if is_all and not layout.shares else indices["keys"],
                    rows=None if is_all else indices["queries"],
                )
            )
        return spans

    def _runs(self, size: int, joined: int, whole: float = 0) -> list[Run]:
        if self.own_mask is None:
            return causal_runs(self.layout, size, self.window, joined=joined, whole=min(whole, self.window or whole))
        if self.layout.shares and not self.follows_paths:
            raise NotImplementedError("Prefixes can be shared only under a causal mask or a sliding window.")
        return sequence_runs(self.layout, size)

    def _blocks(self, device: torch.device, size: int, whole: float) -> list[Block]:
        runs = self._runs(size, size, whole)
        is_kept = sum(len(run) * len(run.keys) for run in runs) <= _MOST_CACHED_PAIRS
        ends = self.layout.subtree_ends
        blocks = []
        for run in runs:
            is_alone = len(run.keys) == len(run)
            rows = slice(run.start, run.stop)
            if is_alone and self._is_plainly_causal(run):
                blocks.append(Block(rows, None, None))
                continue
            arrays = np.arange(run.start, run.stop), run.keys, ends[run.keys]
            queries, keys, key_ends = (torch.from_numpy(array)[None].to(device) for array in arrays)
            rule = _Rule(self.window, self.own_mask, self.layout, queries, keys, key_ends, is_kept)
            blocks.append(Block(rows, None if is_alone else keys[0], rule))
        return blocks

    def _is_plainly_causal(self, run: Run) -> bool:
        is_one_chain = self.layout.subtree_ends[run.start : run.stop].min() >= run.stop
        return self.own_mask is None and len(run) <= (self.window or len(run)) and bool(is_one_chain)

    def _groups(self, device: torch.device, most_pairs: int) -> Groups:
        most_keys = self.layout.longest if self.window is None else self.window + MOST_QUERIES
        size = min(max(most_pairs // most_keys, _FEWEST_QUERIES), MOST_QUERIES)
        runs = self._runs(size, min(size, _JOINED_QUERIES))
        heights, widths = np.array([[len(run), len(run.keys)] for run in runs]).T
        members = padded_calls(heights, widths, _PAIRS_FOR_A_CALL, most_pairs)
        arrays = _padded([[runs[index] for index in group] for group in members], self.layout)
        moved = upload(arrays, device)
        pairs = sum(len(group) * heights[group].max() * widths[group].max() for group in members)
        is_kept = pairs <= _MOST_CACHED_PAIRS_IN_GROUPS
        groups = []
        for number in range(len(members)):
            queries, keys, ends = (moved[f"{name} {number}"] for name in ("queries", "keys", "ends"))
            rule = _Rule(self.window, self.own_mask, self.layout, queries, keys, ends, is_kept)
            groups.append(Group(queries, keys, rule))
        return Groups(groups, moved["places"])


def _padded(groups: list[list[Run]], layout: Layout) -> dict[str, np.ndarray]:
    """A run is padded with its last query, whose copies nothing reads, and with keys that no query sees."""
    arrays = {"places": np.zeros(layout.tokens, np.int64)}
    all_ends = layout.subtree_ends
    first_row = 0
    for number, runs in enumerate(groups):
        height = max(map(len, runs))
        width = -(-max(len(run.keys) for run in runs) // _KEY_ALIGNMENT) * _KEY_ALIGNMENT
        queries = np.zeros((len(runs), height), np.int64)
        keys, ends = np.zeros((2, len(runs), width), np.int64)
        for row, run in enumerate(runs):
            queries[row] = np.minimum(run.start + np.arange(height), run.stop - 1)
            keys[row] = run.keys[np.minimum(np.arange(width), len(run.keys) - 1)]
            ends[row, : len(run.keys)] = all_ends[run.keys]
            arrays["places"][run.start : run.stop] = first_row + np.arange(len(run))
            first_row += height
        arrays |= {f"queries {number}": queries, f"keys {number}": keys, f"ends {number}": ends}
    return arrays


@dataclass
class _Rule:
    """Makes the additive mask of a batch of runs."""

    window: int | None
    own_mask: OwnMask | None
    layout: Layout
    queries: Tensor
    keys: Tensor
    ends: Tensor  # of the keys' subtrees
    is_kept: bool
    kept: dict[torch.dtype, Tensor] = field(default_factory=dict)

    def __call__(self, dtype: torch.dtype) -> Tensor:
        if dtype in self.kept:
            return self.kept[dtype]
        mask = self._make(dtype)
        if self.is_kept:
            self.kept[dtype] = mask
        return mask

    def _make(self, dtype: torch.dtype) -> Tensor:
        lowest = torch.finfo(dtype).min
        queries, keys = self.queries[:, None, :, None], self.keys[:, None, None]
        hidden = queries >= self.ends[:, None, None]
        if self.layout.past is not None and self.own_mask is None:
            hidden |= (keys > queries) & (keys < self.layout.tokens)
        elif self.own_mask is None:
            hidden |= keys > queries
        else:
            own = self.own_mask(self.queries, self.keys).to(hidden.device)
            if own.dtype != torch.bool:
                return own.to(dtype).clamp(min=lowest).masked_fill(hidden, lowest)
            hidden |= ~own
        if self.window is not None:
            depths = indices_on(self.layout, hidden.device)["depths"]
            hidden |= depths[keys] <= depths[queries] - self.window
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, lowest)
