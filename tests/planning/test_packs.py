"""The planner, on lengths and keys alone."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lean_trainer.core import PackLimits
from lean_trainer.planning.packs import Rules, Span, plan_packs

TOKENS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=60), min_size=1, max_size=30)
RULES = st.builds(
    Rules,
    may_pack=st.booleans(),
    longest_pack=st.sampled_from([float("inf"), 70]),
    holds_paths=st.booleans(),
    pads_attention=st.booleans(),
    on_a_cpu=st.booleans(),
)


def spans_of(rows, **fields):
    return [Span(len(row), np.array(row), **fields) for row in rows]


@given(TOKENS, st.integers(1, 200), RULES)
def test_every_sequence_is_in_one_pack_that_shares_only_equal_tokens(rows, limit, rules):
    packs = plan_packs(spans_of(rows), PackLimits(limit, limit), rules)
    assert sorted(index for pack in packs for index in pack.members) == list(range(len(rows)))
    for members, depths, tokens in packs:
        own = [rows[index] for index in members]
        if depths is None:
            assert tokens == len(own) * max(map(len, own))
            assert len(own) == 1 or tokens <= 1.1 * max(limit, *map(len, own))
            continue
        assert rules.may_pack and depths[0] == 0 and tokens == sum(map(len, own)) - sum(depths)
        assert all(a[:depth] == b[:depth] for a, b, depth in zip(own, own[1:], depths[1:], strict=False))
        assert tokens <= max(min(limit, rules.longest_pack), *map(len, own))


@given(TOKENS, st.integers(1, 200), st.integers(1, 4), RULES)
def test_a_micro_batch_with_a_router_loss_is_never_split(rows, limit, size, rules):
    spans = [Span(len(row), np.array(row), micro_batch=index // size) for index, row in enumerate(rows)]
    owners = [{index // size for index in pack.members} for pack in plan_packs(spans, PackLimits(limit, limit), rules)]
    assert sum(map(len, owners)) == len(set().union(*owners)) == -(-len(rows) // size)


def test_a_prompt_is_computed_once_if_the_pack_may_grow_for_it():
    spans = spans_of([[7] * 100 + [index] * 10 for index in range(6)])
    assert [pack.tokens for pack in plan_packs(spans, PackLimits(120, 200), Rules())] == [160]
    assert [pack.tokens for pack in plan_packs(spans, PackLimits(120, 120), Rules())] == [120] * 3


def test_tokens_that_see_later_ones_are_shared_only_with_those():
    ahead = np.array([0] * 5 + [3, 2, 1, 0] + [0])
    spans = spans_of([[7] * 7 + [index] * 3 for index in range(2)], ahead=ahead)
    assert plan_packs(spans, PackLimits(99, 99), Rules())[0].depths == [0, 5]


def test_on_a_card_many_small_packs_give_way_to_one_padded_group():
    spans, limits = [Span(length) for length in range(40, 60)], PackLimits(4096, 4096)
    assert len(plan_packs(spans, limits, Rules(longest_pack=128))) > 7
    assert [pack.depths for pack in plan_packs(spans, limits, Rules(longest_pack=128, on_a_cpu=False))] == [None]
