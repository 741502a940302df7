"""fp16 on a T4: sums over many sequences lose nothing, and no step is skipped that Trainer takes."""

import pytest
import torch
from transformers import Trainer, TrainerCallback

from lean_trainer import LeanTrainer, prepare_for_training

from ..helpers import arguments, assert_same, collate, llama, make_trainer, reference, with_lora
from ..runner.test_unpad import PerSequence
from .steps import GROUPED, loaded, only_on

pytestmark = only_on(75)
SEQUENCES = 256


def templated_rows():
    """Every row learns the same first tokens, and then many rows learn different ones after the same token."""
    rows = [[10, 11, 12, 13, 14 + index % 64, 15 + index // 64] for index in range(SEQUENCES)]
    return [{"input_ids": ids, "labels": ids} for ids in rows]


class NoteScales(TrainerCallback):
    def __init__(self, trainer):
        self.accelerator, self.skipped = trainer.accelerator, 0

    def on_step_end(self, *args, **kwargs):
        self.skipped += self.accelerator.optimizer_step_was_skipped


def train_in_fp16(model, kind=LeanTrainer, steps=1, scale=2.0**16, rows=None, **lean):
    args = arguments(SEQUENCES // 2, 2, use_cpu=False, fp16=True, max_steps=steps, learning_rate=0.0, max_grad_norm=1e9)
    trainer = make_trainer(model, rows or templated_rows(), kind, args, **({"lean": lean} if lean else {}))
    trainer.accelerator.scaler._init_scale = scale
    trainer.notes = NoteScales(trainer)
    trainer.add_callback(trainer.notes)
    trainer.train()
    return trainer


SET_UPS = {
    "lora": lambda model: with_lora(model),
    "a trained head": lambda model: with_lora(model, modules_to_save=["lm_head"]),
    "lora on the head": lambda model: with_lora(model, target_modules=["q_proj", "lm_head"]),
}


def built(set_up):
    model = llama(**GROUPED)
    model.model.norm.weight.data *= 8  # hidden states as large as a trained model's
    model.lm_head.weight.data[11:14, 0] = 3  # and so are a few entries of the head
    return prepare_for_training(SET_UPS[set_up](loaded(model.half())))


@pytest.mark.parametrize("fused_loss", [True, False])
@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_token_that_hundreds_of_sequences_learn_gets_their_whole_gradient(set_up, fused_loss):
    expected = reference(built(set_up).float(), collate(templated_rows()))[1]
    trainer = train_in_fp16(built(set_up), scale=256.0, fused_loss=fused_loss)
    assert not trainer.notes.skipped and trainer.accelerator.scaler.get_scale() == 256
    assert_same(trainer.kept.gradients, expected, 0.02)
    assert trainer.plan["share_prefixes"].enabled and trainer.plan["fused_loss"].enabled == fused_loss


@pytest.mark.parametrize(("objective", "scale"), [(Trainer, 2.0**16), (PerSequence, 2.0**14)])
def test_no_more_steps_are_skipped_than_by_trainer(objective, scale):
    kind = LeanTrainer if objective is Trainer else type("Ours", (objective, LeanTrainer), {})
    stock = train_in_fp16(built("lora"), objective, steps=4, scale=scale)
    ours = train_in_fp16(built("lora"), kind, steps=4, scale=scale)
    assert ours.notes.skipped <= stock.notes.skipped < 4 and ours.plan["share_prefixes"].enabled
    assert_same(ours.kept.gradients, stock.kept.gradients, 0.02)


def test_an_overflow_that_no_scale_cures_costs_one_halving_as_in_trainer():
    model = built("lora")
    next(each for each in model.parameters() if each.requires_grad).register_hook(lambda gradient: gradient * torch.inf)
    trainer = train_in_fp16(model, scale=256.0, audit=False)
    assert trainer.notes.skipped == 1 and trainer.accelerator.scaler.get_scale() == 128
