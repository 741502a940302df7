"""Dealing sequences to ranks, on their tokens alone."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lean_trainer.planning.ranks import deal


def load(keys):
    ordered = sorted(keys, key=np.ndarray.tobytes)
    shared = 0
    for one, other in itertools.pairwise(ordered):
        length = min(len(one), len(other))
        shared += np.append(one[:length] != other[:length], True).argmax()
    return sum(map(len, keys)) - shared


def slowest(keys, ranks):
    hands = deal(list(map(len, keys)), keys, ranks)
    assert len(hands) == ranks and sorted(itertools.chain(*hands)) == list(range(len(keys)))
    return max(load([keys[index] for index in hand]) for hand in hands)


def batch(groups, answers, prompt, answer, system=0, seed=0):
    """`prompt` and `answer` are ranges of lengths."""
    generator = np.random.default_rng(seed)

    def text(lengths):
        return generator.integers(0, 50_000, round(np.exp(generator.uniform(*np.log(lengths)))))

    start = text((system, system)) if system else np.zeros(0, int)
    prompts = [np.append(start, text(prompt)) for _ in range(groups)]
    keys = [np.append(each, text(answer)) for each in prompts for _ in range(answers)]
    return [keys[index] for index in generator.permutation(len(keys))]


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=8), min_size=1, max_size=6), st.integers(2, 3))
def test_a_small_deal_is_near_the_best_of_all(rows, ranks):
    keys = [np.repeat(row, 10) for row in rows]
    deals = itertools.product(range(ranks), repeat=len(keys))
    best = min(
        max(load([key for key, owner in zip(keys, owners, strict=True) if owner == rank]) for rank in range(ranks))
        for owners in deals
    )
    assert slowest(keys, ranks) <= 4 / 3 * best


@pytest.mark.parametrize("ranks", [8, 64])
@pytest.mark.parametrize(
    ("groups", "answers", "prompt", "answer", "system"),
    [
        (4, 1, (8, 2000), (8, 300), 0),  # for each rank: rows of uneven lengths
        (4, 2, (50, 800), (10, 300), 0),  # pairs
        (4, 2, (20, 200), (10, 100), 1500),  # behind one system prompt
        (2, 8, (300, 900), (20, 200), 0),  # groups of completions
        (0.5, 16, (1000, 1000), (20, 200), 0),  # fewer prompts than ranks
    ],
)
def test_the_slowest_rank_is_within_15_percent_of_what_no_deal_can_beat(ranks, groups, answers, prompt, answer, system):
    keys = batch(int(groups * ranks), answers, prompt, answer, system)
    repeated = (system + prompt[0]) * (ranks - groups * ranks) if groups < 1 else system * (ranks - 1)
    least = max(max(map(len, keys)), (load(keys) + repeated) / ranks)
    assert slowest(keys, ranks) <= 1.15 * least


def test_without_sharing_only_the_lengths_count():
    lengths = [60, 50, 4, 6, 40, 33, 9, 5]
    assert max(sum(lengths[index] for index in hand) for hand in deal(lengths, None, 2)) <= 1.02 * sum(lengths) / 2
    assert deal([], None, 3) == [[], [], []] and sorted(deal([5], None, 2)) == [[], [0]]
