"""Stacked experts on each card."""

import pytest
from transformers import Trainer

from lean_trainer import load_model

from ..helpers import assert_same, collate, make_rows, reference, with_lora
from ..layers.test_experts import all_fused, moe
from ..models.test_load import WIDE, dense_twin, saved
from . import simcuda
from .steps import HALF, TOLERANCE, assert_matches, loaded, not_on_sm_90, run


def test_half_precision_gradients():
    """Both experts are always chosen, so rounding flips no choice."""
    options = {"lora": True, "loading": {"dtype": HALF}, "tolerance": 2 * TOLERANCE[HALF]}
    trainer = assert_matches(moe(num_experts=2), make_rows(), HALF, **options)
    assert all_fused(trainer) and bool(trainer.counts.kernels["_grouped_mm"]) == (simcuda.SM == 90)


@not_on_sm_90
@pytest.mark.slow
def test_4_bit_experts_with_biases_in_padded_calls():
    folder = saved(moe("gpt_oss", num_hidden_layers=2, num_local_experts=16, **WIDE))
    stacks = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model, twin = with_lora(load_model(folder, load_in_4bit=True), **stacks), with_lora(dense_twin(folder), **stacks)
    model.load_state_dict({name: each for name, each in twin.state_dict().items() if "lora" in name}, strict=False)
    trainer = run(model, make_rows())
    gradients = {name: each.cpu() for name, each in trainer.kept.gradients.items()}
    assert_same(gradients, reference(twin, collate(make_rows()))[1], 1e-4)
    assert all_fused(trainer) and all(each.is_cuda for each in model.parameters())


@pytest.mark.parametrize("in_4_bits", [False, True])
def test_launches_do_not_grow_with_the_experts(in_4_bits):
    def launches(count, **options):
        built = moe(num_experts=count, num_hidden_layers=1, **WIDE)
        model = load_model(saved(built), load_in_4bit=True, dtype=HALF) if in_4_bits else loaded(built, dtype=HALF)
        return run(with_lora(model, r=8), make_rows(), HALF, **options).counts.kernels.total()

    assert launches(64) <= launches(16)
    assert in_4_bits or simcuda.SM == 90 or launches(64) < launches(64, kind=Trainer) / 4
