"""Which tokens of a layout go through a mixer in which call. All on the host.

A mixer can hand on only its final state, so a call whose state is read cannot be padded. The tree is therefore cut at
a few depths, its levels. A level's call runs every shared stretch between that depth and the one before, which all have
one length. Each sequence then finishes from its deepest level, padded on the right beside others of like length. So the
number of calls does not grow with the sequences, and only shared stretches too short to repay a call are repeated.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core import Layout
from . import binning

_MOST_LEVELS = 4
_SHORTEST = 2  # on one token that has a state, a mixer takes its path for decoding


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
    for level in _levels(depths, overhead) if with_states else ():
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
        for group in binning.padded_calls(np.ones_like(lengths), lengths, overhead) if len(chosen) else ():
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
