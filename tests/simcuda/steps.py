"""Training steps on the simulated card, set up as a user sets them up, and their counts."""

import copy

import pytest
import torch
from transformers import TrainerCallback

from lean_trainer import LeanTrainer

from ..helpers import arguments, assert_same, collate, make_trainer, pretrained, reference, with_lora
from . import simcuda

HALF = torch.bfloat16 if simcuda.SM >= 80 else torch.float16
KERNEL = {torch.float32: "efficient varlen", HALF: "flash varlen" if simcuda.SM >= 80 else "efficient varlen"}
TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.08}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
not_on_sm_90 = pytest.mark.skipif(simcuda.SM == 90, reason="this takes the same branches as on sm_80")


def only_on(card):
    return pytest.mark.skipif(card != simcuda.SM, reason=f"this is about sm_{card}")


def loaded(model, **options):
    return pretrained(model, device_map="cuda", **options)


class CountLastStep(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        self.forwards = 0
        self.hook = model.get_input_embeddings().register_forward_pre_hook(self.count_forward)
        simcuda.listen(True)

    def count_forward(self, module, args):
        self.forwards += 1

    def on_pre_optimizer_step(self, *args, **kwargs):
        self.kernels, self.syncs, self.attention = map(copy.copy, (simcuda.kernels, simcuda.syncs, simcuda.attention))
        simcuda.listen(False)
        self.hook.remove()


def run(model, rows, dtype=torch.float32, shape=(2, 4), kind=LeanTrainer, checkpointing=None, lean=None, **options):
    """Two steps that change no weight. The trainer's `counts` are the second's, when the checks are over."""
    options = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "learning_rate": 0.0, **options}
    args = arguments(*shape, use_cpu=False, max_steps=2, checkpointing=checkpointing, **options)
    counts = CountLastStep()
    trainer = make_trainer(model, rows, kind, args, callbacks=[counts], **({"lean": lean} if lean else {}))
    trainer.counts = counts
    if dtype == torch.float16:
        trainer.accelerator.scaler._init_scale = 256.0
    trainer.train()
    return trainer


def assert_matches(built, rows, dtype=torch.float32, tolerance=None, lora=False, loading=None, **options):
    """Load the model on the card, and compare its step with that of the untouched model on the host."""
    model, tolerance = loaded(built, **loading or {}), tolerance or TOLERANCE[dtype]
    if lora:
        built, model = (with_lora(each, **{} if lora is True else lora) for each in (built, model))
        model.load_state_dict(built.state_dict())
    loss, expected = reference(built, collate(rows))
    trainer = run(model, rows, dtype, **options)
    assert_same({name: each.cpu() for name, each in trainer.kept.gradients.items()}, expected, tolerance)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss, rel=tolerance)
    assert all(trainer.plan[name].enabled for name in ("fused_loss", "regroup", "fused_layers", "audit")), trainer.plan
    return trainer
