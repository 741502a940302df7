"""Two ranks under DDP, with weights, gradients and optimizer state off the device."""

import pytest
import torch
import torch.distributed as dist
from transformers import Trainer

from lean_trainer import LeanMixin, load_model
from lean_trainer.memory.footprint import footprint
from lean_trainer.memory.replicas import in_buckets
from lean_trainer.modules.parts import keep_4bit_trainable, streamer_of

from ..helpers import assert_same, make_rows, with_lora
from ..memory.test_parking import MODELS, kinds_off_the_device, the_budget_is_the_models_alone  # noqa: F401
from ..memory.test_planner import tensors_only  # noqa: F401
from ..runner.test_unpad import PerSequence
from .on_ranks import assert_step_matches, joined, saved, trained, trainer_on, update_of, update_of_one_process

ROWS = make_rows([14, 9, 20, 11])


def within(share, folder, model, **options):
    """`share` is the budget, as a multiple of the weights."""
    budget = int(footprint(model, "sgd").weights * share)
    return trainer_on("ddp", folder, model, ROWS, lean={"memory_budget": budget}, **options)


def on_each_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.parametrize("load_in_4bit", [False, True])
def test_the_ranks_stream_one_copy_of_the_frozen_weights(load_in_4bit, folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(folder / "assets"))
    base = saved(MODELS["dense"](num_hidden_layers=24 if load_in_4bit else 8), folder / "base")
    model, untouched = (
        with_lora(load_model(base, load_in_4bit=load_in_4bit), target_modules=["q_proj"]) for _ in range(2)
    )
    keep_4bit_trainable(untouched)
    trainer = assert_step_matches(within(0.9, folder, model), untouched)
    homes = streamer_of(model).homes
    assert trainer.plan.counts.streamed_bytes and not any(home.pages.is_changed() for home in homes)
    mine, others = on_each_rank([home.pages.mapping.path for home in homes])
    assert mine == others


@pytest.mark.parametrize(("share", "kinds"), [(4.0, 1), (1.8, 2), (0.8, 3)])
def test_a_full_fine_tune_takes_the_step_of_one_process(share, kinds, folder):
    joined()
    model, untouched = MODELS["dense"](), MODELS["dense"]()
    start = trained(untouched)
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight.add_(dist.get_rank())  # the first rank's weights count
    trainer = within(share, folder, model)
    trainer.train()
    assert_same(
        {name: each - start[name] for name, each in trained(model).items()},
        update_of_one_process(untouched, ROWS),
        1e-4,
    )
    assert len(kinds_off_the_device(trainer)) == kinds
    buckets = sum(each.nbytes for each in in_buckets(trainer.model_wrapped))
    assert kinds == 1 or buckets < 0.01 * footprint(model, "sgd").weights
    assert trainer.verify().ok


def test_ranks_with_different_budgets_clip_and_resume_as_trainer_does(folder):
    joined()
    options = {"max_steps": 2, "learning_rate": 0.1, "max_grad_norm": 0.5, "save_strategy": "steps", "save_steps": 1}
    share = (0.8, 9.0)[dist.get_rank()]
    expected = update_of(trainer_on("ddp", folder / "stock", MODELS["experts"](), ROWS, Trainer, **options))
    assert_same(update_of(within(share, folder, MODELS["experts"](), **options)), expected, 1e-3)
    resumed = within(share, folder, MODELS["experts"](), **options)
    assert_same(update_of(resumed, str(folder / "run" / "checkpoint-1")), expected, 1e-3)


def test_a_users_objective_is_averaged_as_under_trainer(folder):
    joined()
    stock = trainer_on("ddp", folder, MODELS["dense"](), ROWS, PerSequence)
    expected = update_of(stock)
    ours = within(0.8, folder, MODELS["dense"](), kind=type("Ours", (LeanMixin, PerSequence), {}))
    assert_same(update_of(ours), expected, 1e-4)
    assert len(kinds_off_the_device(ours)) == 3


class Normalising(Trainer):
    """It reads and changes the gradients as soon as the ranks have averaged them."""

    def backward(self, loss):
        self.accelerator.backward(loss)

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.backward(loss := model(**inputs).loss)
        if self.accelerator.sync_gradients:
            for weight in model.parameters():
                weight.grad.div_(weight.grad.norm())
        return loss.detach()


def test_a_users_training_step_reads_averaged_gradients(folder):
    joined()
    expected = update_of(trainer_on("ddp", folder, MODELS["tied"](), ROWS, Normalising))
    ours = within(0.8, folder, MODELS["tied"](), kind=type("Ours", (LeanMixin, Normalising), {}))
    assert_same(update_of(ours), expected, 1e-4)
    assert len(kinds_off_the_device(ours)) == 3


def test_a_backward_that_would_not_be_averaged_is_refused(folder):
    joined()
    kind = type("Direct", (LeanMixin, Normalising), {"backward": lambda self, loss: loss.backward()})
    with pytest.raises(RuntimeError, match=r"in place of loss\.backward"):
        within(0.8, folder, MODELS["dense"](), kind=kind).train()


def test_ddp_wraps_after_an_evaluation_although_every_saving_is_lost(folder, monkeypatch):
    joined()
    monkeypatch.setattr("lean_trainer.compat.why_lost", lambda need: "a name is gone")
    trainer = trainer_on("ddp", folder, MODELS["dense"](), ROWS)
    trainer.evaluate(ROWS)
    assert not assert_step_matches(trainer, MODELS["dense"]()).plan["regroup"].enabled


def test_gradients_that_leave_after_ddp_has_taken_them(folder):
    joined()
    trainer = within(3.2, folder, MODELS["dense"]())
    trainer.train_dataset = make_rows([14, 90, 20, 11])  # whose activations need the gradients' room
    assert not trainer._lean_parking.holds_gradients
    assert_step_matches(trainer, MODELS["dense"]())
    assert "gradients" in kinds_off_the_device(trainer)


def test_one_ranks_refusal_is_raised_once_and_stops_all(folder):
    joined()
    share = (9.0, 0.01)[dist.get_rank()]
    with pytest.raises(ValueError, match=("Rank 1 has stopped the run", "memory_budget is")[dist.get_rank()]):
        within(share, folder, with_lora(MODELS["dense"](), r=2)).train()


def test_frozen_weights_that_differ_are_refused(folder):
    joined()
    model = with_lora(MODELS["dense"](), r=2)
    with torch.no_grad():
        model.get_input_embeddings().weight[-1] += dist.get_rank()
    with pytest.raises(ValueError, match=(r"embed_tokens\.weight differs between", "Rank 0")[dist.get_rank()]):
        within(0.9, folder, model).train()
