"""Convolutions and recurrent layers on the prefix tree."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.models.lfm2 import modeling_lfm2

from lean_trainer import prepare_for_training
from lean_trainer.sequence import mixers
from lean_trainer.sequence.layout import flatten
from lean_trainer.sequence.mixer_plan import Costs, plan_behind_trunk, plan_for_trunk, plan_mixer
from lean_trainer.sequence.trunk import Tree

from ..helpers import (
    arguments,
    assert_same,
    assert_step_matches,
    collate,
    distinct,
    gradients,
    in_a_check,
    make_rows,
    pretrained,
    shared_rows,
    train,
    with_lora,
)
from ..zoo import tiny_model
from .test_unpad import NEVER_KEPT, compare, one_pass

POPULAR = ["qwen3_5_text", "lfm2", "nemotron_h", "granitemoehybrid"]


@pytest.fixture
def every_level(monkeypatch):
    """These short rows pass their states on as long ones do."""
    monkeypatch.setitem(mixers.TOKENS_FOR_A_CALL, "cpu", 0)


TREES = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14).map(np.array), min_size=1, max_size=12)
COSTS = st.builds(Costs, st.integers(0, 6), st.booleans())


def histories_of(plan, ids, finals):
    """The ids that the mixer has seen when it gives each flat token's output. It adds the levels' to `finals`."""
    histories = []
    for call in plan.calls:
        starts = [[] for _ in call.tokens] if call.parents is None else [finals[parent] for parent in call.parents]
        rows = [start + ids[row].tolist() for start, row in zip(starts, call.tokens, strict=True)]
        histories += [row[: len(row) - back] for row in rows for back in reversed(range(call.tokens.shape[1]))]
        finals += rows * call.is_level
        assert call.tokens.shape[1] >= 2
    return [histories[place] for place in plan.places]


def assert_whole_histories(tree, histories):
    for sequence, path in zip(tree.sequences, tree.layout.paths, strict=True):
        assert [histories[token] for token in path] == [sequence[: at + 1].tolist() for at in range(len(path))]


@settings(max_examples=200)
@given(TREES.map(Tree), COSTS)
def test_any_tree_gives_each_token_its_whole_history_in_a_few_calls(tree, costs):
    plan = plan_mixer(tree.layout, costs, with_states=True)
    assert_whole_histories(tree, histories_of(plan, flatten(tree.layout, tree.sequences), []))
    assert len(plan.calls) <= 10
    assert not costs.has_few_shapes or all(len(call.tokens).bit_count() == 1 for call in plan.calls)


@settings(max_examples=200)
@given(TREES.map(Tree), TREES, COSTS)
def test_any_tree_behind_any_trunk_does_too(trunk, tails, costs):
    tree = Tree([np.append(trunk.sequences[index % len(trunk.sequences)], tail) for index, tail in enumerate(tails)])
    kept, finals = plan_for_trunk(trunk.layout, costs), []
    assert_whole_histories(trunk, histories_of(kept, flatten(trunk.layout, trunk.sequences), finals))
    matched = [trunk.match(tree.sequences[branch.sequence]) for branch in tree.layout.branches]
    plan = plan_behind_trunk(tree.layout, costs, kept.ends, matched)
    histories = histories_of(plan, flatten(tree.layout, tree.sequences), finals)
    for branch, path in zip(tree.layout.branches, matched, strict=True):
        for at in range(max(branch.depth, len(path)), branch.depth + branch.stop - branch.start):
            assert histories[branch.start + at - branch.depth] == tree.sequences[branch.sequence][: at + 1].tolist()


def behind_one_prompt(count=16, length=200):
    prompt = [10 + at * at % 97 for at in range(length)]
    rows = make_rows([8 + at % 5 for at in range(count)])
    return [{"input_ids": prompt + row["input_ids"], "labels": [-100] * length + row["input_ids"]} for row in rows]


@contextmanager
def rows_into_a_mixer(model):
    seen = []
    projection = next(each for each in mixers.find_mixers(model)[0].children() if isinstance(each, torch.nn.Linear))
    with projection.register_forward_pre_hook(lambda _, args: None if in_a_check() else seen.append(args[0].shape[:2])):
        yield seen


@pytest.mark.parametrize("model_type", POPULAR)
def test_a_long_prompt_goes_through_the_mixers_once(model_type):
    model, rows = pretrained(tiny_model(model_type, max_position_embeddings=4096)), behind_one_prompt()
    with rows_into_a_mixer(model) as seen:
        trainer = assert_step_matches(model, rows, tolerance=1e-4, args=arguments(4, 4))
    reference, *calls = seen
    assert len(calls) <= 3 and sum(shape.numel() for shape in calls) <= 0.15 * reference.numel()
    assert "the mixers pass their states down the tree" in trainer.plan["regroup"].reason


def test_no_projection_sees_a_fifth_of_stocks_rows_in_the_first_step_with_its_checks():
    model, rows, seen = tiny_model("nemotron_h", max_position_embeddings=4096), behind_one_prompt(32), Counter()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda module, args: seen.update({module: args[0].shape[:-1].numel()}))
    train(model, rows, args=arguments(8, 4))
    assert 0 < max(seen.values()) <= 0.2 * collate(rows)["input_ids"].numel()


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "falcon_h1", "mamba"])
def test_a_users_loss_with_checkpointing_and_offload(model_type, every_level):
    rows, options = shared_rows(), {"checkpointing": {}}
    trainer = compare(lambda: tiny_model(model_type), one_pass, rows, options=options, lean={"offload": "disk"})
    assert trainer.seen == distinct(rows) + NEVER_KEPT and trainer.plan["offload"].enabled


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mixer_that_ignores_its_state_is_found_and_runs_whole_sequences(dtype, every_level):
    trainer = train(tiny_model("jamba").to(dtype), shared_rows(), lean={"max_tokens_per_forward": 128})
    assert "the mixers run each sequence whole" in trainer.plan["regroup"].reason
    assert trainer.plan.counts.computed_positions == distinct(shared_rows())


@pytest.mark.usefixtures("checkpointing_as_asked")
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        (
            "qwen4_exp_text",
            {"indexer_budget": 8, "ple_layer_ids": [1], "ngram_vocab_size_base": 101, "eos_token_id": 2},
        ),
        ("inkling_text", {"sliding_window_size": 6}),
    ],
)
def test_attention_that_goes_by_the_index_runs_whole_while_the_rest_shares(model_type, options):
    model, rows = pretrained(tiny_model(model_type, **options)), behind_one_prompt(4, 40)
    trainer = assert_step_matches(model, rows, tolerance=1e-4, args=arguments(4, 1, checkpointing={}))
    assert "attention is run on whole sequences" in trainer.plan["regroup"].reason
    assert trainer.plan.counts.computed_positions == distinct(rows)


def test_qlora(every_level):
    def build():
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = AutoModelForCausalLM.from_pretrained("base", quantization_config=config, device_map="cpu")
        return prepare_for_training(with_lora(model)).train()

    tiny_model("qwen3_5_text", hidden_size=64).save_pretrained("base")
    trainer, stock = train(build(), shared_rows()), build()
    stock(**collate(shared_rows())).loss.backward()
    assert_same(trainer.kept.gradients, gradients(stock), 1e-4)
    assert "pass their states" in trainer.plan["regroup"].reason and trainer.plan["fused_lora"].enabled


def test_a_kernel_that_takes_boundaries_gets_the_whole_pack_in_one_call(monkeypatch):
    convolve = modeling_lfm2.causal_conv1d_fn

    def within_sequences(x, *args, seq_idx=None, **kwargs):
        sizes = [x.shape[-1]] if seq_idx is None else seq_idx[0].bincount().tolist()
        return torch.cat([convolve(part, *args, **kwargs) for part in x.split(sizes, -1)], -1)

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", within_sequences)
    with rows_into_a_mixer(model := tiny_model("lfm2")) as seen:
        trainer = assert_step_matches(model)
    assert "take the sequences' boundaries" in trainer.plan["regroup"].reason and {shape[0] for shape in seen[1:]} == {
        1
    }
