"""Every causal LM in transformers, with every saving on, against its own gradient on the whole global batch."""

import json
import os

import pytest

from .helpers import arguments, assert_same, collator_for, make_rows, moved, reference, shared_rows, train
from .zoo import BUILDABLE, in_tiers, tiny_model

# Their loss changes with the padded width, so the global batch as one batch is the only one with the same answer.
WIDTH_DEPENDENT = {"cpmant", "prophetnet", "kolibri1_1"}
# On the shared sequences its own fp32 gradient is 5e-4 from the one in fp64, so ours is judged against that too.
ROUNDS_BADLY = {"dory"}
with open(os.path.join(os.path.dirname(__file__), "zoo_packs.json")) as listing:
    PACKS = set(json.load(listing))


with open(os.path.join(os.path.dirname(__file__), "zoo_shares.json")) as listing:
    SHARES = set(json.load(listing))


def test_at_least_110_architectures_are_held_to_sharing():
    assert len(SHARES & set(BUILDABLE)) >= 110


def test_at_least_120_architectures_are_held_to_packing():
    assert len(PACKS & set(BUILDABLE)) >= 120


@pytest.mark.parametrize("model_type", in_tiers(BUILDABLE))
def test_an_accumulated_step_matches(model_type, monkeypatch, request):
    if model_type == "prophetnet":  # its backbone returns several streams for each position, which cannot be unpadded
        request.applymarker(pytest.mark.falls_back)
    model = tiny_model(model_type)
    collator, shape = collator_for(model), (8, 1) if model_type in WIDTH_DEPENDENT else (2, 4)
    expected, with_sharing = (reference(model, collator(rows()))[1] for rows in (make_rows, shared_rows))

    trainer = train(model, collator=collator, args=arguments(*shape, learning_rate=0.0))
    assert_same(trainer.kept.gradients, expected, 1e-4)
    assert trainer.plan["fused_loss"].enabled
    assert model_type not in PACKS or trainer.plan.counts.packed
    assert model_type not in WIDTH_DEPENDENT or not trainer.plan["regroup"].enabled

    monkeypatch.setattr("lean_trainer.runner.planner.tile_tokens", lambda device: 8)
    args, rows = arguments(*shape, learning_rate=0.0, checkpointing={}), shared_rows()
    trainer = train(model, rows, collator=collator, args=args, lean={"offload": "disk"})
    if model_type in ROUNDS_BADLY:
        truth = reference(tiny_model(model_type).double(), collator(rows))[1]
        ours, stock = (
            sum((each[name] - truth[name]).norm() for name in truth) for each in (trainer.kept.gradients, with_sharing)
        )
        assert ours <= 2 * stock
    else:
        assert_same(trainer.kept.gradients, with_sharing, 1e-4)
    sharing = trainer.plan["share_prefixes"]
    assert sharing.enabled or (model_type not in SHARES and "never used" not in sharing.reason)
    assert not any("in the audit" in each.reason for each in trainer.plan.values())
    if model.supports_gradient_checkpointing:
        assert trainer.plan["offload"].enabled and moved(trainer) > 0
    else:
        assert "cannot checkpoint" in trainer.plan["offload"].reason
