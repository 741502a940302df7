import pytest
import torch

from lean_trainer import prepare_for_training
from lean_trainer.layers import lora as linear
from lean_trainer.layers.gated_mlp import find_mlps, fused_mlps
from lean_trainer.layers.lora import fused_lora
from lean_trainer.modules.parts import dequantiser, lora_layers

from ..helpers import (
    Allocations,
    arguments,
    assert_same,
    collate,
    gradients,
    in_a_check,
    llama,
    make_rows,
    make_trainer,
    train,
    weights,
    with_lora,
)
from .bases import FORMATS, quantised

PROJECTIONS = ["q_proj", "v_proj", "up_proj", "down_proj"]


def build(name, head=False, targets=PROJECTIONS, **options):
    return prepare_for_training(with_lora(quantised(name, head), target_modules=targets, **options))


def pefts_gradients(model):
    model.train()(**collate(make_rows()), use_cache=False).loss.backward()
    return gradients(model)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("head", ["dense", "quantised", "quantised with lora"])
def test_gradients_match_peft_before_and_after_an_evaluation(name, head):
    options = {"head": head != "dense", "targets": PROJECTIONS + ["lm_head"] * ("lora" in head)}
    expected = pefts_gradients(build(name, **options))
    args = arguments(learning_rate=0.0, checkpointing={})
    trainer = make_trainer(build(name, **options), args=args, lean={"offload": "disk", "loss_chunk_tokens": 8})
    for _ in range(2):
        trainer.train()
        assert_same(trainer.kept.gradients, expected)
        assert all(trainer.plan[saving].enabled for saving in ("fused_loss", "regroup", "fused_lora", "offload"))
        assert trainer.plan.counts.packed
        assert trainer.evaluate(make_rows())["eval_loss"] > 0


@pytest.mark.parametrize("name", FORMATS)
def test_a_run_resumes_to_the_same_weights(name):
    def run(resume):
        model = build(name)
        args = arguments(2, 1, max_steps=3, optim="adamw_torch", save_strategy="steps", save_steps=1)
        make_trainer(model, args=args).train(resume)
        return weights(model)

    straight = run(None)
    assert_same(run("out/checkpoint-1"), straight, 0)


def test_a_4bit_model_that_has_generated_before_training_still_trains():
    model = with_lora(quantised("4bit", dtype=torch.bfloat16), target_modules=PROJECTIONS)
    model.eval().generate(torch.tensor([[9, 10]]), max_new_tokens=1)  # repacks, where the CPU has avx512_bf16
    got = train(model).kept.gradients
    assert got.keys() == weights(model).keys() and all(gradient.any() for gradient in got.values())
    assert_same(
        got, train(with_lora(quantised("4bit", dtype=torch.bfloat16), target_modules=PROJECTIONS)).kept.gradients, 0
    )


def test_fused_lora_keeps_no_dequantised_weight():
    layer = lora_layers(build("4bit"))[-1]
    with fused_lora([layer]), Allocations() as made:
        output = layer(torch.randn(2, 128, requires_grad=True))
    assert made.peak >= 128 * 64 * 4 > 4 * made.held and output.requires_grad


@pytest.mark.parametrize("targets", [["q_proj"], ["lm_head"]])
def test_a_quantised_head_is_dequantised_once_and_not_kept(targets, monkeypatch):
    import bitsandbytes.functional as bnb

    trainer = make_trainer(build("4bit", True, targets), args=arguments(8, 1), lean={"loss_chunk_tokens": 4})
    dequantise, made = bnb.dequantize_4bit, []

    def spy(data, state, **options):
        dense = dequantise(data, state, **options)
        if len(dense) == 160 and not in_a_check():
            made.append(torch.multiprocessing.reductions.StorageWeakRef(dense.untyped_storage()))
        return dense

    monkeypatch.setattr(bnb, "dequantize_4bit", spy)
    trainer.train()
    assert len(made) == 1 and made[0].expired()


class Rounded(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight.mul(8).round() / 8)


def test_an_unknown_format_runs_its_own_forward():
    def rounded():
        model = llama()
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.__class__ = Rounded
        return with_lora(model)

    trainer = train(rounded())
    assert_same(trainer.kept.gradients, pefts_gradients(rounded()))
    assert "unknown format" in trainer.plan["fused_lora"].reason and trainer.plan["fused_loss"].enabled


def test_decoding_leaves_a_quantised_layer_to_its_own_kernel(monkeypatch):
    model = with_lora(quantised("4bit"))
    layers, dequantised = lora_layers(model), []
    monkeypatch.setattr(
        linear, "dequantiser", lambda module: lambda: dequantised.append(module) or dequantiser(module)()
    )
    with fused_lora(layers), fused_mlps(find_mlps(model)):
        model.generate(torch.arange(10, 20)[None], min_new_tokens=5, max_new_tokens=5, use_cache=True)
    assert len(dequantised) == len(layers)  # for the prompt, and for no new token
