"""Dealing a global batch's sequences to the ranks, so that all finish together and few compute the same prefix.

A rank's load is the number of distinct tokens that it gets. `deal` is pure, so every rank reaches the same result.
It searches for the lowest ceiling under which one of two ways fits: cutting the sorted sequences into runs, which suits
many small ones, and placing whole subtrees from the largest down, which suits few and uneven ones.
"""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np

from .packs import sharing_order

_PRECISION = 1.01  # of the search for a ceiling
Hands = list[list[int]]  # for each rank, its sequences


@dataclass
class _Fork:
    """A prefix of `depth` tokens, and the ranks that compute it already."""

    depth: int
    is_held: np.ndarray


class _Sorted:
    """Sequences with common prefixes side by side. Each shares `depths[i]` tokens with the one before it."""

    def __init__(self, lengths: Sequence[int], depths: Sequence[int], ranks: int) -> None:
        self.lengths, self.depths, self.ranks = list(lengths), np.array(depths), ranks
        self.totals = np.concatenate([[0], np.cumsum(np.subtract(lengths, depths))])

    def size(self, start: int, stop: int) -> int:
        return int(self.lengths[start] + self.totals[stop] - self.totals[start + 1])

    def in_runs(self, ceiling: float) -> Hands | None:
        hands: Hands = []
        start = 0
        while start < len(self.lengths):
            if len(hands) == self.ranks:
                return None
            last_total = self.totals[start + 1] + ceiling - self.lengths[start]
            stop = max(start + 1, int(np.searchsorted(self.totals, last_total, "right")) - 1)
            hands.append(list(range(start, stop)))
            start = stop
        return hands + [[] for _ in range(self.ranks - len(hands))]

    def in_subtrees(self, ceiling: float) -> Hands | None:
        """Each goes where it adds least, or else to the emptiest rank. One that fits nowhere is taken apart."""
        hands: Hands = [[] for _ in range(self.ranks)]
        loads, turns = np.zeros(self.ranks), count()
        waiting: list[tuple[int, int, int, int, list[_Fork]]] = []
        waiting.append((-self.size(0, len(self.lengths)), next(turns), 0, len(self.lengths), []))
        while waiting:
            minus_size, _, start, stop, forks = heapq.heappop(waiting)
            added = np.full(self.ranks, -minus_size, float)
            for fork in forks:
                added[fork.is_held] = -minus_size - fork.depth
            prices = np.where(loads + added <= ceiling, added * (ceiling + 1) + loads, np.inf)
            rank = int(prices.argmin())
            if prices[rank] < np.inf:
                loads[rank] += added[rank]
                hands[rank] += range(start, stop)
                for fork in forks:
                    fork.is_held[rank] = True
                continue
            if stop - start == 1:
                return None
            inner = self.depths[start + 1 : stop]
            if not forks:  # every rank will compute the prefix of all the sequences
                loads += inner.min()
            forks = [*forks, _Fork(int(inner.min()), np.full(self.ranks, not forks))]
            cuts = [start, *(start + 1 + np.flatnonzero(inner == inner.min())).tolist(), stop]
            for first, last in pairwise(cuts):
                heapq.heappush(waiting, (-self.size(first, last), next(turns), first, last, forks))
        return hands


def deal(lengths: Sequence[int], keys: Sequence[np.ndarray] | None, ranks: int) -> Hands:
    """`keys` are equal for as long as two sequences can share their tokens, and None if none may."""
    tree = None if keys is None else sharing_order(keys)
    order, depths = tree or (list(range(len(lengths))), [0] * len(lengths))
    if not order:
        return [[] for _ in range(ranks)]
    ordered = _Sorted([lengths[index] for index in order], depths, ranks)
    whole = ordered.size(0, len(order))
    common = min(depths[1:], default=0)
    least = max(max(lengths), common + (whole - common) / ranks)
    best: tuple[float, Hands] = whole, [list(range(len(order))), *([] for _ in range(ranks - 1))]
    for way in (ordered.in_runs, ordered.in_subtrees):
        best = _lowest(way, least, *best)
    return [sorted(order[place] for place in hand) for hand in best[1]]


def _lowest(way: Callable[[float], Hands | None], low: float, high: float, hands: Hands) -> tuple[float, Hands]:
    """The lowest ceiling under which this way fits, and its hands. The given `hands` fit under `high`."""
    while low * _PRECISION < high:
        middle = (low * high) ** 0.5
        if (found := way(middle)) is None:
            low = middle
        else:
            high, hands = middle, found
    return high, hands
