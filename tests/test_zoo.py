"""Every causal LM in transformers, with every saving on, against its own gradient on the whole global batch."""

import json
import os
from dataclasses import replace

import pytest
import torch

from lean_trainer.probes.loss import LossProbe
from lean_trainer.probes.origin import read_origin

from .helpers import arguments, assert_same, collator_for, make_rows, moved, reference, shared_rows, train
from .zoo import BUILDABLE, deep_model, in_tiers, tiny_model

# Their loss changes with the padded width, so the global batch as one batch is the only one with the same answer.
WIDTH_DEPENDENT = {"cpmant", "prophetnet", "kolibri1_1"}
# On the shared sequences its own fp32 gradient is 5e-4 from the one in fp64, so ours is judged against that too.
ROUNDS_BADLY = {"dory"}
with open(os.path.join(os.path.dirname(__file__), "zoo_packs.json")) as listing:
    PACKS = set(json.load(listing))


with open(os.path.join(os.path.dirname(__file__), "zoo_shares.json")) as listing:
    SHARES = set(json.load(listing))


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


@pytest.mark.parametrize("model_type", in_tiers(BUILDABLE, every=20))
def test_leaving_out_repeated_layers_changes_no_finding(model_type):
    model = deep_model(model_type)
    origin = read_origin(model)
    origins = origin, replace(origin, repeats=())
    few, whole = (LossProbe(model, model, torch.device("cpu"), each).run() for each in origins)
    assert few == whole
    assert few is not None or model_type in ("prophetnet", "xlstm")  # the probe cannot run these two at any depth
