"""Tokens with which several sequences begin are computed once, and nothing else changes."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DataCollatorWithFlattening, Trainer

from lean_trainer.core import PackLimits
from lean_trainer.planning import packs as binning
from lean_trainer.planning import packs as layout_module
from lean_trainer.planning.packs import sharing_order
from lean_trainer.sequence import backends as attention_calls
from lean_trainer.sequence.layout import flatten, lay_out

from ..helpers import (
    Allocations,
    arguments,
    assert_same,
    assert_step_matches,
    collate,
    distinct,
    llama,
    make_rows,
    make_trainer,
    positions,
    reference,
    shared_rows,
    train,
    with_lora,
)
from ..memory.test_planner import tensors_only  # noqa: F401
from ..zoo import tiny_model

TREES = st.lists(st.lists(st.integers(10, 12), min_size=1, max_size=12), min_size=1, max_size=10)


@given(TREES, st.integers(1, 40))
def test_a_layout_holds_each_distinct_token_once_and_gives_every_sequence_back(sequences, limit):
    keys = [np.array([9] * 4 + each) for each in sequences + sequences[:1]]
    order, depths = sharing_order(keys)
    lengths = [len(keys[index]) for index in order]
    layout = lay_out(lengths, depths)
    assert layout.tokens == len({tuple(key[:stop]) for key in keys for stop in range(1, len(key) + 1)})
    packs = binning.pack_tree(lengths, depths, PackLimits(limit, 2 * limit))
    assert sorted(index for pack in packs for index, _ in pack) == list(range(len(keys)))
    for pack in packs:
        own = [keys[order[index]] for index, _ in pack]
        layout = lay_out(list(map(len, own)), [depth for _, depth in pack])
        assert all((flatten(layout, own)[path] == key).all() for path, key in zip(layout.paths, own, strict=True))
        assert layout.tokens <= max(2 * limit, *map(len, own))


MODELS = {
    "llama": lambda window: with_lora(llama(num_attention_heads=4)),
    "window": lambda window: tiny_model("mistral", sliding_window=window, num_hidden_layers=2),
    "softcap": lambda window: tiny_model(
        "gemma2", sliding_window=window, num_hidden_layers=2, attn_implementation="eager", attn_logit_softcapping=0.5
    ),
    "sinks": lambda window: tiny_model("gpt_oss", sliding_window=window, num_hidden_layers=2),
    "table": lambda window: tiny_model("gpt2", n_layer=2),
}


@pytest.mark.usefixtures("checkpointing_as_asked")
@settings(max_examples=25)
@given(
    st.data(),
    TREES,
    st.sampled_from(list(MODELS)),
    st.integers(2, 12),
    st.sampled_from([None, 12, 30]),
    st.sampled_from([3, 192]),
)
def test_no_tree_mask_window_or_limit_makes_a_difference(data, tree, name, window, limit, block):
    rows = []
    for ids in ([20, 21, 22, 23, *each] for each in tree):
        choices = st.tuples(*(st.sampled_from([-100, token, 50]) for token in ids[:-1]))  # labels differ where shared
        rows.append({"input_ids": ids, "labels": [*data.draw(choices), ids[-1]]})
    batch, checkpointing = data.draw(st.integers(1, 4)), data.draw(st.sampled_from([None, {}]))
    args = arguments(batch, -(-len(rows) // batch), checkpointing=checkpointing)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_calls, "_BLOCK_QUERIES", block)
        trainer = assert_step_matches(
            MODELS[name](window), rows, tolerance=1e-4, args=args, lean={"max_tokens_per_forward": limit}
        )
    assert limit or trainer.plan["share_prefixes"].enabled == (len(rows) > 1)


def test_only_the_distinct_tokens_run_however_the_sequences_were_shuffled():
    model, rows = llama(), shared_rows()
    with positions(model) as seen:
        trainer = assert_step_matches(model, rows)
        trainer.evaluate(rows[:2])
    assert sum(seen[1:-1]) == distinct(rows) and seen[-1] == distinct(rows[:2])
    stock, real = (
        sum(collate(rows[at : at + 2])["labels"].numel() for at in range(0, 8, 2)),
        sum(len(r["labels"]) for r in rows),
    )
    expected = f"Trainer would run {stock} positions, {real} without padding; {distinct(rows)} were computed"
    assert trainer.plan["share_prefixes"].reason == expected


def test_a_labelled_prefix_goes_through_the_head_once():
    rows = [dict.fromkeys(["input_ids", "labels"], [*range(10, 50), 60 + index]) for index in range(8)]
    assert assert_step_matches(llama(), rows).plan.counts.logit_rows == 47


@pytest.mark.parametrize("lean", [{"fused_loss": False}, {"share_prefixes": False}])
def test_each_switch_alone(lean):
    plan = assert_step_matches(llama(), shared_rows(), lean=lean).plan
    assert plan["share_prefixes"].enabled == ("share_prefixes" not in lean)


def with_positions(rows):
    batch = collate(rows)
    starts = torch.tensor([[7 * (len(row["labels"]) % 2)] for row in rows])  # equal ids at other positions differ
    return batch | {"position_ids": torch.arange(batch["labels"].shape[1]) + starts}


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "collator",
    [partial(collate, side="left"), with_positions, DataCollatorWithFlattening()],
    ids=["left", "positions", "flat"],
)
def test_left_padding_given_positions_and_flattened_batches(model_type, collator):
    trainer = assert_step_matches(tiny_model(model_type), shared_rows(), collator, args=arguments(8, 1))
    assert trainer.plan["share_prefixes"].enabled


def test_with_offload_tiling_and_a_budget_that_splits_the_tree(tensors_only, monkeypatch):  # noqa: F811
    monkeypatch.setattr("lean_trainer.runner.planner.tile_tokens", lambda device: 8)
    plan = assert_step_matches(llama(), shared_rows(), args=arguments(checkpointing={}), lean={"offload": "disk"}).plan
    assert all(plan[name].enabled for name in ("share_prefixes", "offload", "tile_mlp"))
    model, rows = with_lora(llama(num_hidden_layers=8, intermediate_size=256)), long_prompt(16, 100, 40)
    expected = reference(model, collate(rows))[1]
    trainer = make_trainer(model, rows, args=arguments(16, 1), lean={"memory_budget": "12 MiB"})
    with Allocations() as made, positions(model) as seen:
        trainer.train()
    assert_same(trainer.kept.gradients, expected)
    assert len(seen) > 1 and sum(seen) < 0.6 * 16 * 140 and made.peak < 12 << 20


def test_neftune_shares_nothing():
    options = {"args": arguments(neftune_noise_alpha=5.0), "rows": shared_rows()}
    ours, stock = train(llama(), **options), train(llama(), kind=Trainer, **options)
    assert_same(ours.kept.gradients, stock.kept.gradients)
    assert "NEFTune" in ours.plan["share_prefixes"].reason


def long_prompt(count, prompt, own):
    start = make_rows([prompt])[0]["input_ids"]
    tails = make_rows([own] * count, seed=1)
    return [{"input_ids": start + each["input_ids"], "labels": [-100] * prompt + each["input_ids"]} for each in tails]


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_memory_follows_the_distinct_tokens(implementation):
    model = with_lora(llama(num_hidden_layers=6, max_position_embeddings=1024, attn_implementation=implementation))

    def peak(count):
        trainer = make_trainer(copy.deepcopy(model), long_prompt(count, 600, 3), args=arguments(count, 1))
        with Allocations() as made, positions(trainer.model) as seen:
            trainer.train()
        assert len(seen) == 1
        return made.peak

    assert peak(40) < 1.5 * peak(
        2
    )  # a copy of the prompt's keys and values for each branch would be five times as much


def test_a_prompt_longer_than_the_usual_pack_is_still_computed_once():
    model, rows = llama(max_position_embeddings=2048), long_prompt(8, 1000, 9)
    with positions(model) as seen:
        train(model, rows, args=arguments(1, 8))
    assert seen == [distinct(rows)]


def test_laying_out_thousands_of_sequences_compares_only_neighbours(monkeypatch):
    rows, calls, common = long_prompt(4096, 60, 4), [], layout_module.common_start
    monkeypatch.setattr(layout_module, "common_start", lambda *keys: calls.append(1) or common(*keys))
    order, depths = sharing_order([np.array(row["input_ids"]) for row in rows])
    assert len(calls) == 4095 and lay_out([64] * 4096, depths).tokens == distinct(rows)
