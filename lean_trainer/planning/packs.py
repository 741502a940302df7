"""The planner: which sequences share a pack, and how they lie in it.

`plan_packs` is pure. Regrouping gives it the sequences of a global batch, and unpadding those of one call. The limits
come from the budget, and the rules from the probes.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from ..core import Capabilities, PackLimits
from ..sequence.attention import LayoutAttention
from ..sequence.layout import common_start
from ..sequence.masks import MOST_QUERIES

_BEARABLE_PADDING = 1.1
_CHEAP_CUT = 1 / 8  # a cut may compute a prefix again if that is at most this fraction of the pack before it
# Sharing makes attention gather its keys, which fewer saved tokens than this do not repay.
_FEWEST_SAVED, _SMALLEST_FRACTION_SAVED = 4, 0.02


@dataclass(frozen=True, eq=False)
class Span:
    """One sequence, as far as planning needs to know it."""

    length: int
    key: np.ndarray | None = None  # for each token, what must be equal for it to be shared; None shares nothing
    ahead: np.ndarray | None = None  # for each token, how many later ones it sees, as within an image
    micro_batch: int | None = None  # the sequences of one stay together, for the sake of their router loss
    kept: int = 0  # of its first tokens, which a trunk supplies


@dataclass(frozen=True)
class Rules:
    """What the model allows, and what things cost on the device."""

    may_pack: bool = True  # or else sequences are only padded to one length
    longest_pack: float = math.inf
    holds_paths: bool = False  # some mixer runs every sequence whole, shared or not
    pads_attention: bool = False  # some layer would pad the sequences anyway
    longest_without_layout: float = math.inf  # longer sequences would take quadratic memory, even with no padding
    on_a_cpu: bool = True

    @staticmethod
    def of(found: Capabilities, attention: LayoutAttention, device: torch.device, may_pack: bool = True) -> "Rules":
        return Rules(
            may_pack=may_pack and not found.no_packing,
            longest_pack=found.longest_pack or math.inf,
            holds_paths=not all(way.carries_state for way in found.mixers.values()),
            pads_attention=found.pads_attention,
            longest_without_layout=attention.longest_without_layout(device),
            on_a_cpu=device.type == "cpu",
        )

    @property
    def tokens_for_a_call(self) -> int:
        """What one more call of the model costs."""
        return 32 if self.on_a_cpu else 1024


class Planned(NamedTuple):
    """One pack. Each member shares `depths[i]` tokens with the one before it, and without `depths` they are padded."""

    members: list[int]
    depths: list[int] | None
    tokens: int


def plan_packs(spans: Sequence[Span], limits: PackLimits, rules: Rules) -> list[Planned]:
    """Every sequence is in one pack. One that is over the limit goes alone, and so does such a micro-batch."""
    if rules.holds_paths:
        limits = limits._replace(key_weight=max(limits.key_weight, 0.5))
    if spans[0].micro_batch is not None:
        return _whole_micro_batches(spans, limits, rules)
    if not rules.may_pack:
        return _grouped(spans, limits, rules)
    packs = _packed(spans, limits, rules)
    if rules.on_a_cpu or len(packs) == 1 or rules.longest_pack >= limits.usual:
        return packs

    def price(plan: list[Planned]) -> int:
        return sum(each.tokens + rules.tokens_for_a_call for each in plan)

    return min(packs, _grouped(spans, limits, rules), key=price)  # a short table of positions needs many small packs


def with_idle_apart(
    spans: Sequence[Span], plan: list[Planned], idle: set[int], kept: Sequence[int], rules: Rules
) -> tuple[set[int], list[Planned]]:
    """The sequences that need no backward and a plan with packs of their own for them, if that is cheaper than `plan`.

    The first `kept[i]` tokens of a sequence cost nothing. A backward costs about as much as a forward.
    """

    def price(packs: list[Planned]) -> int:
        free = [
            max(kept[member] - depth, 0)
            for each in packs
            for member, depth in zip(each.members, each.depths or (), strict=False)
        ]
        return sum(each.tokens + rules.tokens_for_a_call for each in packs) - sum(free)

    def planned(members: list[int]) -> list[Planned]:
        limit = 2 * sum(each.length for each in spans)
        packs = plan_packs([spans[each] for each in members], PackLimits(limit, limit), rules) if members else []
        return [each._replace(members=[members[at] for at in each.members]) for each in packs]

    if not idle:
        return idle, plan
    live, apart = planned(sorted(set(range(len(spans))) - idle)), planned(sorted(idle))
    if 2 * price(live) + price(apart) >= 2 * price(plan):
        return set(), plan
    return idle, live + apart


def arranged(spans: Sequence[Span], members: list[int], depths: list[int], rules: Rules) -> Planned:
    """These sequences end to end, unless padding them is as good."""
    lengths = [spans[index].length for index in members]
    tokens, padded = sum(lengths) - sum(depths), padded_together(spans, members)
    is_rectangle = padded.tokens == tokens and lengths[0] <= rules.longest_without_layout and not any(depths)
    is_cheaper = rules.pads_attention and max(lengths) <= MOST_QUERIES and padded.tokens <= _BEARABLE_PADDING * tokens
    if is_rectangle or is_cheaper or not rules.may_pack:
        return padded
    return Planned(members, depths, tokens)


def distinct_tokens(spans: Sequence[Span]) -> int:
    """What one pack of them all would compute."""
    return sum(each.length for each in spans) - sum(_tree(spans, list(range(len(spans))))[1])


def padded_together(spans: Sequence[Span], members: list[int]) -> Planned:
    return Planned(members, None, len(members) * max(spans[index].length for index in members))


def _grouped(spans: Sequence[Span], limits: PackLimits, rules: Rules) -> list[Planned]:
    groups = group_by_length([each.length for each in spans], limits.usual, rules.tokens_for_a_call)
    return [padded_together(spans, group) for group in groups]


def _packed(spans: Sequence[Span], limits: PackLimits, rules: Rules) -> list[Planned]:
    usual, to_share = (int(min(limit, rules.longest_pack)) for limit in limits[:2])
    order, depths = _tree(spans, list(range(len(spans))))
    limits = PackLimits(usual, to_share, limits.key_weight * any(depths))
    packs, kept = [], [spans[index].kept for index in order]
    for pack in pack_tree([spans[index].length for index in order], depths, limits, kept):
        members = [order[place] for place, _ in pack]
        if any(kept):
            packs.append(_behind_a_trunk(spans, members))
        else:
            packs.append(arranged(spans, members, [depth for _, depth in pack], rules))
    return packs


def _behind_a_trunk(spans: Sequence[Span], members: list[int]) -> Planned:
    """Its tokens are those that it computes itself."""
    members, depths = _tree(spans, members)
    own = [spans[index].length - max(depth, spans[index].kept) for index, depth in zip(members, depths, strict=True)]
    return Planned(members, depths, sum(own))


def _whole_micro_batches(spans: Sequence[Span], limits: PackLimits, rules: Rules) -> list[Planned]:
    """As many in each pack as the limit allows."""

    def size(members: list[int]) -> float:
        if not rules.may_pack:
            return padded_together(spans, members).tokens
        saved = 0 if rules.holds_paths else (1 - limits.key_weight) * sum(_tree(spans, members)[1])
        return sum(spans[index].length for index in members) - saved

    groups: list[list[int]] = [[]]
    for _, indices in groupby(range(len(spans)), lambda index: spans[index].micro_batch):
        own = list(indices)
        if groups[-1] and size(groups[-1] + own) > min(limits.usual, rules.longest_pack):
            groups.append([])
        groups[-1] += own
    packs = [arranged(spans, *_tree(spans, group), rules) for group in groups]
    return [each if each.tokens <= rules.longest_pack else padded_together(spans, each.members) for each in packs]


def _tree(spans: Sequence[Span], members: list[int]) -> tuple[list[int], list[int]]:
    """The members with common prefixes side by side, and how many tokens each shares with the one before it."""
    keys = [key for index in members if (key := spans[index].key) is not None]
    tree = sharing_order(keys) if len(keys) == len(members) else None
    if tree is None:
        return members, [0] * len(members)
    order = [members[place] for place in tree[0]]
    return order, [_shareable(spans[index].ahead, depth) for index, depth in zip(order, tree[1], strict=True)]


def _shareable(ahead: np.ndarray | None, depth: int) -> int:
    """The longest start of a sequence, up to `depth`, of which no token looks further. So an image is shared whole."""
    if ahead is None:
        return depth
    is_closed = np.maximum.accumulate(np.arange(depth) + ahead[:depth]) <= np.arange(depth)
    return int(np.flatnonzero(is_closed).max(initial=-1)) + 1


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


def group_by_length(lengths: Sequence[int], limit: int, overhead: float = 0) -> list[list[int]]:
    """Sequences of like length, cut for the fewest padded tokens when each group costs `overhead` tokens extra."""
    order = _longest_first(lengths)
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


def pack_tree(
    lengths: Sequence[int], depths: Sequence[int], limits: PackLimits, kept: Sequence[int] = ()
) -> list[list[tuple[int, int]]]:
    """Packs for sorted sequences that each share `depths[i]` tokens with the one before. A size is distinct tokens.

    Each pack lists its sequences, with the number of tokens that each shares in that pack. A sequence's `kept`
    tokens are in no pack's size.
    """
    subtrees: list[list[tuple[int, int]]] = []
    sizes: list[float] = []
    for index, (length, depth) in enumerate(zip(lengths, depths, strict=True)):
        free = kept[index] if kept else 0
        added = length - depth + limits.key_weight * length * (length > depth)
        is_cheap = bool(sizes) and depth - free <= _CHEAP_CUT * sizes[-1]
        if depth <= free or (added and sizes[-1] + added > (limits.usual if is_cheap else limits.to_share)):
            subtrees.append([(index, 0)])
            sizes.append(length * (1 + limits.key_weight) - free)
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
    depths = [0, *(common_start(keys[a], keys[b]) for a, b in zip(order, order[1:], strict=False))]
    worthwhile = sum(depths) >= max(_FEWEST_SAVED, _SMALLEST_FRACTION_SAVED * sum(map(len, keys)))
    if not worthwhile:
        return None
    return (order, depths)
