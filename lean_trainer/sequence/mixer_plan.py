"""Which tokens of a layout go through a mixer in which call. All on the host.

A mixer can hand on only its final state, so a call whose state is read cannot be padded. The tree is therefore cut at
a few depths, its levels. A level's call runs every shared stretch between that depth and the one before, which all have
one length. Each sequence then finishes from its deepest level, padded on the right beside others of like length. So the
number of calls does not grow with the sequences, and only shared stretches too short to repay a call are repeated.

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


def plan_mixer(layout: Layout, overhead: float, with_states: bool) -> MixerPlan:
    """One more call has to save `overhead` tokens. Unless it is `with_states`, every sequence runs whole."""
    paths = [layout.paths[branch.sequence] for branch in layout.branches]
    depths = np.array([branch.depth for branch in layout.branches])
    done = np.zeros_like(depths)  # the tokens of each path that the levels cover
    parents = np.full_like(depths, -1)
    calls: list[MixerCall] = []
    rows = start = 0
    if with_states:
        for level in _levels(depths, overhead):
            joins = depths >= level  # the path before it
            firsts = np.flatnonzero(~joins & np.append(joins[1:], False))
            tokens = np.stack([paths[index][start:level] for index in firsts])
            calls.append(MixerCall(tokens, parents[firsts] if start else None, is_level=True))
            members = np.union1d(firsts, np.flatnonzero(joins))
            parents[members] = rows + np.searchsorted(firsts, members, side="right") - 1
            done[members] = level
            rows += len(firsts)
            start = level
    rests = [path[count:] for path, count in zip(paths, done, strict=True)]
    for has_state in (False, True):
        chosen = np.array([at for at, rest in enumerate(rests) if len(rest) and bool(done[at]) == has_state], np.int64)
        lengths = np.array([len(rests[index]) for index in chosen])
        if len(chosen):
            for group in padded_calls(np.ones_like(lengths), lengths, overhead):
                tokens = _padded([rests[index] for index in chosen[group]])
                calls.append(MixerCall(tokens, parents[chosen[group]] if has_state else None, is_level=False))
    # A token's first place is a real one, as padding repeats the token before it.
    places = np.unique(np.concatenate([call.tokens.ravel() for call in calls]), return_index=True)[1]
    return MixerPlan(calls, places)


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
