"""Which tokens of a layout go through a mixer in which call. All on the host.

A mixer can hand on only its final state, so a call whose state is read cannot be padded. The tree is therefore cut at
a few depths, its levels. A level's call runs every shared stretch between that depth and the one before, which all have
one length. Each sequence then finishes from its deepest level, padded on the right beside others of like length. So the
number of calls does not grow with the sequences, and only shared stretches too short to repay a call are repeated.

A trunk
    Its levels lie where its prefixes end, and the states there are kept. A later call resumes each sequence from the
    deepest of them that is on its path.

Shapes on a card
    The fused kernels are compiled for each number of rows, so that is rounded up to a power of two.

The states
    The cache that a mixer is handed on the prefix tree. transformers' own cache copies states in place, so no gradient
    can pass through it. This one has the same methods, and only keeps the tensors.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..core import Layout
from ..ops.attention import take_rows
from .layout import padded_calls

_MOST_LEVELS = 4
_SHORTEST = 2  # on one token that has a state, a mixer takes its path for decoding
Key = tuple[str, int]  # the kind of state, and its index among a layer's states of that kind


class MixerCall(NamedTuple):
    tokens: np.ndarray  # flat indices, as (rows, width)
    parents: np.ndarray | None  # for each row, the row of all the levels' calls whose final state it starts from
    is_level: bool


@dataclass(frozen=True)
class MixerPlan:
    calls: list[MixerCall]
    places: np.ndarray  # for each flat token, its place among the calls' outputs

    @property
    def ends(self) -> np.ndarray:
        """For each row of the levels' calls, the token after which its state is taken."""
        return np.concatenate([np.zeros(0, np.int64), *(call.tokens[:, -1] for call in self.calls if call.is_level)])

    @property
    def size(self) -> int:
        return sum(call.tokens.size for call in self.calls)


class Costs(NamedTuple):
    overhead: float  # the tokens that one more call has to save
    has_few_shapes: bool = False


def plan_mixer(layout: Layout, costs: Costs, with_states: bool) -> MixerPlan:
    """Unless it is `with_states`, every sequence runs whole."""
    cuts = _Cuts(layout, costs)
    if with_states:
        cuts.add_shared_levels()
    return cuts.finished()


def plan_for_trunk(layout: Layout, costs: Costs) -> MixerPlan:
    cuts = _Cuts(layout, costs)
    lengths = np.array(list(map(len, cuts.paths)))
    for level in _levels(np.array(list(map(len, layout.paths))), costs.overhead):
        cuts.add_level(level, np.flatnonzero(lengths >= level))
    return cuts.finished()


def plan_behind_trunk(layout: Layout, costs: Costs, ends: np.ndarray, matched: Sequence[np.ndarray]) -> MixerPlan:
    """The trunk's states, whose `ends` these are, come before the levels' own. Tokens before them get no output."""
    cuts = _Cuts(layout, costs, rows=len(ends))
    for index, path in enumerate(matched):
        if len(reached := np.flatnonzero(np.isin(path, ends))):
            cuts.done[index] = reached[-1] + 1
            cuts.parents[index] = np.argmax(ends == path[reached[-1]])
    if len(set(cuts.done)) == 1:
        cuts.add_shared_levels()
    afresh = _Cuts(layout, costs, rows=len(ends))
    afresh.add_shared_levels()
    return min(cuts.finished(), afresh.finished(), key=lambda plan: plan.size + costs.overhead * len(plan.calls))


class _Cuts:
    """A plan in the making. `rows` counts the states that exist so far."""

    def __init__(self, layout: Layout, costs: Costs, rows: int = 0) -> None:
        self.tokens, self.costs, self.rows = layout.tokens, costs, rows
        self.paths = [layout.paths[branch.sequence] for branch in layout.branches]
        self.depths = np.array([branch.depth for branch in layout.branches])
        self.done = np.zeros_like(self.depths)  # the tokens of each path that a state covers
        self.parents = np.full_like(self.depths, -1)
        self.calls: list[MixerCall] = []

    def add_shared_levels(self) -> None:
        """All the paths have to be equally far."""
        start = int(self.done[0])
        for level in _levels(np.maximum(self.depths - start, 0), self.costs.overhead):
            joins = self.depths >= start + level  # the path before it
            self.add_level(start + level, np.flatnonzero(joins | np.append(joins[1:], False)))

    def add_level(self, level: int, members: np.ndarray) -> None:
        firsts, start = members[self.depths[members] < level], self.done[members[0]]
        self._add([self.paths[index][start:level] for index in firsts], firsts, is_level=True)
        self.parents[members] = self.rows + np.searchsorted(firsts, members, side="right") - 1
        self.done[members] = level
        self.rows += len(self.calls[-1].tokens)

    def finished(self) -> MixerPlan:
        rests = [path[count:] for path, count in zip(self.paths, self.done, strict=True)]
        lengths = np.array(list(map(len, rests)))
        for has_state in (False, True):
            chosen = np.flatnonzero((lengths > 0) & ((self.done > 0) == has_state))
            if len(chosen):
                for group in padded_calls(np.ones_like(chosen), lengths[chosen], self.costs.overhead):
                    self._add([rests[index] for index in chosen[group]], chosen[group], is_level=False)
        # A token's first place is a real one, as padding repeats a token or a row before it.
        tokens, firsts = np.unique(np.concatenate([call.tokens.ravel() for call in self.calls]), return_index=True)
        places = np.zeros(self.tokens, np.int64)
        places[tokens] = firsts
        return MixerPlan(self.calls, places)

    def _add(self, stretches: list[np.ndarray], paths: np.ndarray, is_level: bool) -> None:
        count = 1 << (len(paths) - 1).bit_length() if self.costs.has_few_shapes else len(paths)
        rows = np.minimum(np.arange(count), len(paths) - 1)
        parents = self.parents[paths][rows] if self.done[paths[0]] else None
        self.calls.append(MixerCall(_padded(stretches)[rows], parents, is_level))


def _levels(depths: np.ndarray, overhead: float) -> list[int]:
    levels = [0]
    shared = np.zeros_like(depths)  # with the path before, up to the levels chosen so far
    for _ in range(_MOST_LEVELS):
        free = [int(depth) for depth in np.unique(depths) if min(abs(depth - each) for each in levels) >= _SHORTEST]
        gains = [np.maximum(depth - shared[depths >= depth], 0).sum() for depth in free]
        if not free or max(gains) <= overhead:
            break
        levels.append(free[int(np.argmax(gains))])
        shared = np.where(depths >= levels[-1], np.maximum(shared, levels[-1]), shared)
    return sorted(levels[1:])


def _padded(rests: list[np.ndarray]) -> np.ndarray:
    columns = np.arange(max(_SHORTEST, *map(len, rests)))
    return np.stack([rest[np.minimum(columns, len(rest) - 1)] for rest in rests])


class States:
    """For one call of one mixer, which starts from `before` and leaves `after`."""

    def __init__(self, before: dict[Key, Tensor] | None = None) -> None:
        self.before = before or {}
        self.after: dict[Key, Tensor] = {}

    @classmethod
    def following(cls, levels: Sequence["States"], parents: Tensor) -> Self:
        """Each row starts from the final state of its parent, a row of the levels' calls."""
        joined = {key: torch.cat([level.after[key] for level in levels]) for key in levels[0].after}
        return cls({key: take_rows(tensor, parents) for key, tensor in joined.items()})

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.before.get(("convolution", state_idx))

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **other: object
    ) -> Tensor:
        earlier = self.get_conv_state(layer_idx, state_idx)
        whole = conv_states if earlier is None else torch.cat([earlier, conv_states], -1)
        last = whole[..., -conv_kernel_size:]
        self.after["convolution", state_idx] = F.pad(last, (conv_kernel_size - last.shape[-1], 0))
        return whole

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.before.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0, **other: object) -> Tensor:
        self.after["recurrent", state_idx] = state
        return state

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return bool(self.before)

    def is_recording_past(self, layer_idx: int) -> bool:
        return True  # which keeps a mixer from changing the states in place

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    @property
    def layers(self) -> Mapping[int, SimpleNamespace]:
        """How the mixers of older transformers, such as 5.17, read the same things."""
        layer = SimpleNamespace(
            conv_states={index: state for (kind, index), state in self.before.items() if kind == "convolution"},
            recurrent_states={index: state for (kind, index), state in self.before.items() if kind == "recurrent"},
            record_past=True,
        )
        return defaultdict(lambda: layer)
