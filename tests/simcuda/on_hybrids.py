"""Hybrids, with the fused kernels that transformers picks for their mixers on a GPU."""

import pytest
import torch
from transformers import Trainer

from lean_trainer import LeanTrainer, load_model
from lean_trainer.sequence.mixers import find_mixers

from ..helpers import assert_same, in_a_check, make_rows, shared_rows, with_lora
from ..models.test_load import saved
from ..runner.test_mixers import behind_one_prompt
from ..runner.test_unpad import PerSequence
from ..zoo import tiny_model
from . import scans
from .steps import assert_matches, loaded, only_on, run

pytestmark = only_on(80)
KERNELS = {
    "granitemoehybrid": "mamba_chunk_scan_combined",
    "nemotron_h": "mamba_chunk_scan_combined",
    "qwen3_5_text": "chunk_gated_delta_rule",
    "lfm2": "causal_conv1d_fn",
}
SOME_SHARE = behind_one_prompt(6, 60) + make_rows([9, 14])


def hybrid(model_type, **options):
    chunks = {"granitemoehybrid": {"mamba_chunk_size": 16}, "nemotron_h": {"chunk_size": 16}}
    return tiny_model(model_type, **chunks.get(model_type, {}), **options)


@pytest.mark.parametrize("model_type", KERNELS)
def test_rows_of_which_some_share_a_prompt(model_type):
    scans.calls.clear()
    lora = {"exclude_modules": ["out_proj"]} if model_type == "nemotron_h" else True  # PEFT refuses that one
    trainer = assert_matches(hybrid(model_type), SOME_SHARE, lora=lora, tolerance=1e-3)
    assert scans.calls[KERNELS[model_type]] and "pass their states down the tree" in trainer.plan["regroup"].reason
    skips_the_adapter = model_type == "granitemoehybrid"
    assert ("`out_proj` and skips any adapter" in trainer.plan["regroup"].reason) == skips_the_adapter


@pytest.mark.parametrize("model_type", KERNELS)
def test_in_full_fine_tuning_the_kernels_take_the_boundaries(model_type):
    scans.calls.clear()
    trainer = assert_matches(hybrid(model_type), make_rows(), tolerance=1e-3, checkpointing={})
    assert "take the sequences' boundaries" in trainer.plan["regroup"].reason
    assert bool(scans.calls["mamba_split_conv1d_scan_combined"]) == ("mamba" in KERNELS[model_type])


@pytest.mark.parametrize("lean", [None, {"unpad": False}])
def test_a_users_loss_trains_the_adapter_that_trainer_skips(lean):
    def gradients(kind, training=True, **options):
        model = with_lora(loaded(hybrid("granitemoehybrid")))
        for mixer in (each for each in model.modules() if hasattr(each, "conv1d") and not training):
            mixer.train = lambda mode=True, mixer=mixer: torch.nn.Module.train(mixer, False)
        return run(model, shared_rows(), shape=(4, 2), kind=kind, checkpointing={}, **options).kept.gradients

    ours = gradients(type("Ours", (PerSequence, LeanTrainer), {}), lean=lean)
    assert_same(ours, gradients(PerSequence, training=False), 1e-3)
    assert {name.split(".")[-4] for name in ours.keys() - gradients(Trainer).keys()} == {"out_proj"}


def test_a_4_bit_mixer_calls_its_layers():
    model = load_model(saved(hybrid("granitemoehybrid", hidden_size=64, mamba_d_head="auto")), load_in_4bit=True)
    trainer = run(with_lora(model, target_modules=["in_proj"]), make_rows())
    assert trainer.verify().ok and all(each.isfinite().all() for each in trainer.kept.gradients.values())


def test_the_kernels_see_few_shapes():
    model, shapes = loaded(hybrid("nemotron_h", max_position_embeddings=4096)), set()
    mixer = find_mixers(model)[0]
    mixer.in_proj.register_forward_pre_hook(lambda _, args: None if in_a_check() else shapes.add(len(args[0])))
    rows = [row for count in (3, 5, 6, 7, 9, 11, 13) for row in behind_one_prompt(count, 150 + count)]
    for count in (11, 27, 54):
        run(model, rows[:count], shape=(count, 1))
    assert len(shapes) > 1 and shapes <= {1, 2, 4, 8, 16, 32, 64}
