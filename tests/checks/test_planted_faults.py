"""Faults planted in each saving. The audit has to find each, blame that saving, and leave the run's gradient right."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import Trainer

from lean_trainer import LeanMixin, LeanTrainer
from lean_trainer.checks.knowledge import Subject
from lean_trainer.layers import gated_mlp, lora
from lean_trainer.loss import chunked
from lean_trainer.memory import activations as hooks
from lean_trainer.memory import layer_scope, tiling
from lean_trainer.modules.forwards import swap_forward
from lean_trainer.ops import attention
from lean_trainer.ops import torch_kernels as rope
from lean_trainer.runner import batcher as packing
from lean_trainer.runner import outputs
from lean_trainer.saving import Fallback, Saving

from ..helpers import Allocations, arguments, assert_same, llama, make_rows, make_trainer, shared_rows, train, with_lora
from ..runner.test_unpad import PerSequence
from ..step.test_objectives import lean
from .test_foreign_code import our_warnings

pytestmark = pytest.mark.falls_back


def in_backward(function, change):
    """Pass each gradient that an autograd function returns through `change(its place, gradient)`."""

    def plant(monkeypatch):
        backward = function.backward

        def wrong(ctx, *gradients):
            return tuple(
                each if each is None else change(at, each) for at, each in enumerate(backward(ctx, *gradients))
            )

        monkeypatch.setattr(function, "backward", staticmethod(wrong))

    return plant


def too_large(place, gradient):
    return gradient * 1.4


def in_the_recompute(monkeypatch):
    run = layer_scope._LayerRun.__call__
    monkeypatch.setattr(
        layer_scope._LayerRun, "__call__", lambda self, x, *args: run(self, x.flip(-1) if self.has_run else x, *args)
    )


def in_the_offload(monkeypatch):
    unpack = hooks._unpack
    monkeypatch.setattr(
        hooks, "_unpack", lambda saved: unpack(saved) if torch.is_tensor(saved) else unpack(saved).flip(-1)
    )


def in_the_scoring(monkeypatch):
    scoring = packing.scoring
    monkeypatch.setattr(packing, "scoring", lambda head, scored: scoring(head, scored.roll(1)))


FAULTS = {
    "the loss's gradient": ("fused_loss", in_backward(chunked._ChunkedLoss, lambda at, g: g * 1.4 if at > 4 else g)),
    "the adapters' gradients": ("fused_lora", in_backward(lora._Lora, lambda at, g: g * 1.4 if at > 1 else g)),
    "no gradient for the adapters": ("fused_lora", in_backward(lora._Lora, lambda at, g: g * (at < 2))),
    "the MLP's gradients": ("fused_layers", in_backward(gated_mlp._GatedMlp, too_large)),
    "no gradient through RoPE": ("fused_layers", in_backward(rope._Rope, lambda at, g: g * 0)),
    "no gradient for queries and keys": ("regroup", in_backward(attention._CpuAttention, lambda at, g: g * (at > 1))),
    "the scored tokens": ("share_prefixes", in_the_scoring),
    "the scattered gradient": ("unpad", in_backward(outputs._Scatter, too_large)),
    "the recompute": ("checkpointing", in_the_recompute),
    "the offload": ("offload", in_the_offload),
    "the slices' gradient": ("tile_mlp", in_backward(tiling._Keep, too_large)),
}


def build(dtype, sharpness=1):
    model = llama()
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= sharpness
    return with_lora(model.to(dtype))


def trained(model, kind, **lean_config):
    args = arguments(checkpointing={}, bf16=model.dtype == torch.bfloat16)
    return train(model, shared_rows(), kind, args, **({"lean": lean_config} if lean_config else {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_audit_blames_the_saving_at_fault(fault, dtype, monkeypatch):
    name, plant = FAULTS[fault]
    stock = PerSequence if name == "unpad" else Trainer
    plant(monkeypatch)
    ours = trained(build(dtype), type("Ours", (LeanMixin, stock), {}), offload="disk")
    blamed = {row for row, decision in ours.plan.items() if "in the audit" in decision.reason}
    followers = {"regroup": {"unpad"}, "checkpointing": {"offload", "tile_mlp"}}.get(name, set())
    assert name in blamed and blamed <= {name, *followers}
    assert_same(ours.kept.gradients, trained(build(dtype), stock).kept.gradients, 1e-4 if dtype.itemsize == 4 else 0.1)


@pytest.mark.usefixtures("checkpointing_as_asked")
@pytest.mark.parametrize("fault", [None, "no gradient for the adapters", "no gradient for queries and keys"])
def test_sharp_attention_in_bf16_hides_no_fault_and_raises_no_false_alarm(fault, monkeypatch):
    if fault:
        FAULTS[fault][1](monkeypatch)
    with our_warnings() as warned:
        trained(build(torch.bfloat16, sharpness=200), LeanTrainer)
    assert [text.split()[0] for text in warned] == ([FAULTS[fault][0]] if fault else [])


def test_a_fault_that_a_fresh_adapter_would_hide(monkeypatch):
    in_backward(lora._Lora, lambda at, gradient: gradient * (1 + (at == 4)))(monkeypatch)  # that of `lora_A`
    model = get_peft_model(llama(), LoraConfig(target_modules="all-linear"))
    assert "in the audit" in train(model).plan["fused_lora"].reason


@pytest.mark.parametrize("audit", [True, False])
def test_a_wrong_saving_that_someone_adds_is_caught_by_the_audit_or_else_by_verify(audit, monkeypatch):
    class Wrong(Saving):
        name = "wrong"

        def setup(self, model, context, capabilities):
            self.mlp = model.model.layers[0].mlp

        def installed(self, record):
            stock = self.mlp.forward
            return swap_forward(self.mlp, lambda x: 1.1 * stock(x))

    monkeypatch.setattr("lean_trainer.runner.runner.ADDED", [Wrong])
    trainer = make_trainer(llama(), lean={"audit": audit})
    assert trainer.verify().ok == audit
    trainer.train()
    assert ("in the audit" in trainer.plan["wrong"].reason) == audit


def test_the_audit_of_a_checkpointed_run_needs_no_more_memory_than_its_steps():
    def peak(audit):
        model = with_lora(llama(num_hidden_layers=16, intermediate_size=256))
        trainer = make_trainer(model, make_rows([200]), args=arguments(1, 1, checkpointing={}), lean={"audit": audit})
        with Allocations() as made:
            trainer.train()
        return made.peak

    assert peak(True) <= peak(False)


def test_the_checks_of_a_known_model_take_a_few_forwards_and_only_at_the_first_step(monkeypatch):
    calls, call = [], Subject.call
    monkeypatch.setattr(Subject, "call", lambda *args, **inputs: calls.append(1) or call(*args, **inputs))
    train(with_lora(llama()), args=arguments(max_steps=3))
    assert len(calls) == 6  # three probes, the measurement of the cost, and the audit's two ways


def test_a_fallback_inside_a_users_objective_stops_the_run():
    def loss(trainer, model, inputs):
        raise Fallback(("fused_loss",), "it never helps")

    with pytest.raises(RuntimeError, match="before its first step, because it never helps.*fused_loss=False"):
        train(llama(), kind=lean(loss))
