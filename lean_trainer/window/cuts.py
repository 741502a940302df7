"""Which rows share a piece. Both functions take lengths and return lists of indices, longest row first."""

from collections.abc import Sequence


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])


def pack(lengths: Sequence[int], limit: int) -> list[list[int]]:
    """About as few pieces as hold the rows end to end, of about equal size. A row over the limit goes alone."""
    order = _longest_first(lengths)
    alone = [[index] for index in order if lengths[index] >= limit]
    rest = order[len(alone) :]
    pieces: list[list[int]] = [[] for _ in range(-(-sum(lengths[index] for index in rest) // limit))]
    sizes = [0] * len(pieces)
    for index in rest:
        emptiest = sizes.index(min(sizes))
        if sizes[emptiest] + lengths[index] > limit:
            emptiest = len(pieces)
            pieces.append([])
            sizes.append(0)
        pieces[emptiest].append(index)
        sizes[emptiest] += lengths[index]
    return alone + [piece for piece in pieces if piece]


def group(lengths: Sequence[int], limit: int) -> list[list[int]]:
    """Rows of like length, cut for the fewest padded tokens when each piece costs an eighth of the limit extra."""
    order = _longest_first(lengths)
    cost, end = [0.0] * (len(order) + 1), [0] * len(order)
    for first in reversed(range(len(order))):
        width = lengths[order[first]]
        stops = range(first + 1, min(len(order), first + max(1, limit // width)) + 1)
        cost[first], end[first] = min((cost[stop] + (stop - first) * width + limit / 8, stop) for stop in stops)
    pieces, first = [], 0
    while first < len(order):
        pieces.append(order[first : end[first]])
        first = end[first]
    return pieces
