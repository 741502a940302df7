"""Cutting a layout into runs of queries that attend in one call, and finding the keys of each. All on the host."""

from dataclasses import dataclass

import numpy as np

from ..core import Layout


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
    for branch in layout.branches:
        if branch.depth and len(ancestors) and branch.stop - runs[-1].start <= joined:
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
