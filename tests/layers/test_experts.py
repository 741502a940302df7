"""LoRA on stacked experts in factored form, against PEFT's dense updates."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from transformers import Trainer

from lean_trainer import LeanTrainer
from lean_trainer.modules.parts import expert_modules, stack_names
from lean_trainer.ops import experts as node
from lean_trainer.ops import experts as segments

from ..helpers import (
    Allocations,
    arguments,
    assert_same,
    assert_step_matches,
    collate,
    collator_for,
    make_rows,
    make_trainer,
    pretrained,
    reference,
    train,
    wake_adapters,
    with_lora,
)
from ..runner.test_unpad import compare
from ..zoo import BUILDABLE, tiny_model

# Plain; transposed with biases and its own gate; without a gate; with a norm after each expert; with shared experts.
FAMILIES = [each for each in ("qwen3_moe", "gpt_oss", "nemotron_h", "ergo", "deepseek_v3") if each in BUILDABLE]


def moe(model_type="qwen3_moe", **sizes):
    return tiny_model(model_type, **({"num_hidden_layers": 2} if model_type == "qwen3_moe" else {}) | sizes)


def adapted(model, **options):
    """With adapters on the stacks, whether or not `all-linear` finds them in this family."""
    stacks = [f"experts.{name}" for name in stack_names(expert_modules(model)[0])]
    return with_lora(model, target_modules=[], target_parameters=stacks, **options)


def all_fused(trainer):
    count = len(expert_modules(trainer.model))
    return len(trainer.plan.counts.experts) == count


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_form_of_experts(model_type):
    model = adapted(pretrained(moe(model_type)))
    trainer = assert_step_matches(model, collator=collator_for(model), tolerance=1e-4)
    assert all_fused(trainer) and any("experts" in name for name in trainer.kept.gradients)


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True}, {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"down_proj": 32}}]
)
def test_all_linear_with_its_router_and_pefts_scalings(options):
    model = with_lora(pretrained(moe()), **options)
    trainer = assert_step_matches(model, args=arguments(checkpointing={}))
    assert all_fused(trainer) and any("mlp.gate.lora_A" in name for name in trainer.kept.gradients)
    assert "left to PEFT" not in trainer.plan["fused_lora"].reason


def test_two_active_adapters():
    model = adapted(moe())
    model.add_adapter("other", LoraConfig(r=2, target_parameters=["experts.gate_up_proj", "experts.down_proj"]))
    model.base_model.set_adapter(["default", "other"])
    assert all_fused(assert_step_matches(wake_adapters(model)))


def test_a_pass_with_the_adapters_disabled():
    def distilled(trainer, model, inputs):
        with torch.no_grad(), model.disable_adapter():
            teacher = model(**inputs).loss
        return model(**inputs).loss * teacher

    assert all_fused(compare(lambda: with_lora(moe()), distilled))


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda experts: experts.register_forward_hook(lambda *_: None), "an inner layer has hooks"),
        (lambda experts: setattr(experts, "act_fn", torch.nn.PReLU()), "their activation has weights that train"),
    ],
)
def test_what_is_not_covered_runs_the_stock_way_and_says_why(change, why):
    model = with_lora(moe())
    change(expert_modules(model)[0])
    assert (
        f"1 of 2 layers fused; 1 run the stock way because {why}"
        in assert_step_matches(model).plan["fused_experts"].reason
    )


def test_it_follows_fused_lora():
    assert not train(with_lora(moe()), lean={"fused_lora": False}).plan["fused_experts"].enabled
    assert all_fused(train(with_lora(moe()), lean={"fused_lora": False, "fused_experts": True}))


def test_no_copy_of_a_stack_is_made_and_no_dense_gradient_taken():
    built = with_lora(moe(num_experts=96, hidden_size=128, moe_intermediate_size=128), r=1)
    stack, costs = expert_modules(built)[0].gate_up_proj.nbytes, {}
    for kind in (Trainer, LeanTrainer):
        trainer = make_trainer(copy.deepcopy(built), make_rows([12, 9]), kind, arguments(1, 2))
        with Allocations() as made:
            trainer.train()
        costs[kind] = made.peak
    assert costs[LeanTrainer] < stack / 2 and costs[Trainer] > 3 * stack


@pytest.mark.falls_back
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("place", [1, 3, 6, 11], ids=["input", "routing weights", "first down", "second up"])
def test_a_planted_fault_is_caught(place, dtype, monkeypatch):
    backward = node._Experts.backward

    def wrong(ctx, gradient):
        return tuple(each * 1.2 if at == place else each for at, each in enumerate(backward(ctx, gradient)))

    monkeypatch.setattr(node._Experts, "backward", staticmethod(wrong))
    with pytest.warns(UserWarning, match="fused_experts fell back"):
        assert not train(with_lora(moe().to(dtype))).plan["fused_experts"].enabled


def test_in_bf16_it_is_no_further_from_fp64_than_peft_is():
    built = with_lora(moe(num_experts=2).bfloat16())  # both experts are always chosen, so no choice can flip
    truth = reference(_in_fp64(built), collate(make_rows()))[1]
    ways = train(copy.deepcopy(built)).kept.gradients, reference(built, collate(make_rows()))[1]
    ours, stock = (sum((way[name] - truth[name]).norm() for name in truth) for way in ways)
    assert ours <= 1.25 * stock


def _in_fp64(model):
    model = copy.deepcopy(model).double()
    model.set_experts_implementation("eager")
    return model


@settings(max_examples=40)
@given(st.lists(st.integers(0, 8), min_size=1, max_size=60), st.sampled_from(["whole", "in parts", "grouped"]))
def test_every_way_to_multiply_agrees_with_one_matrix_for_each_row(choices, way):
    torch.manual_seed(0)
    choices, stack = torch.tensor(choices), torch.randn(9, 5, 3)
    left, right = torch.randn(len(choices), 5), torch.randn(len(choices), 3)
    own = segments.Grouped(choices, 9) if way == "grouped" else segments.Padded(choices, 9, way == "in parts")
    gradient = torch.zeros(len(own.slots), 3).index_copy(0, own.places, right)
    got = (
        own.product(left[own.slots], stack.__getitem__, 3)[own.places],
        own.outer(left[own.slots], gradient, torch.float32),
    )
    products = (
        (left[:, None] @ stack[choices])[:, 0],
        torch.zeros(9, 5, 3).index_add(0, choices, left[..., None] * right[:, None]),
    )
    assert_same(dict(enumerate(got)), dict(enumerate(products)))


@pytest.mark.parametrize("count", [32, 128, 256])
@pytest.mark.parametrize("busiest", [7, 12])
@pytest.mark.parametrize("in_parts", [False, True])
def test_uneven_experts_are_padded_by_at_most_a_quarter(count, busiest, in_parts):
    shares = [torch.arange(1, count + 1.0) ** -(power / 50) for power in range(100)]
    shares = min(shares, key=lambda each: abs(each[0] / each.mean() - busiest))
    choices = torch.multinomial(shares, 16_384, replacement=True, generator=torch.Generator().manual_seed(0))
    own = segments.Padded(choices, count, in_parts)
    assert len(own.slots) <= 1.25 * len(choices) and max(experts for experts, _ in own.shapes) <= count / 4
