"""Full fine-tuning beyond the budget on a real card, with its streams, pinned memory and allocator."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer

from lean_trainer.memory import movers
from lean_trainer.memory.footprint import DEVICE_RESERVE
from lean_trainer.memory.parking import PIECE_ELEMENTS
from lean_trainer.memory.store import LEDGER

from ..helpers import assert_same, make_rows
from .steps import half, peak_of, real_llama, run

pytestmark = pytest.mark.gpu
ROWS = make_rows([300, 90, 333, 256])
STEPS = {"shape": (1, 4), "max_steps": 3, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "max_grad_norm": 0.5}
KINDS = "optimizer state: ", "gradients: ", "trained weights: "


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setitem(movers.SLICE_BYTES, "accelerator", 2 << 20)
    monkeypatch.setitem(PIECE_ELEMENTS, "accelerator", 1 << 19)


def save(dtype=torch.float32):
    """330 MiB in fp32."""
    real_llama(num_hidden_layers=28, vocab_size=2048).to(dtype).save_pretrained("base")


def trained(room=None, dtype=torch.float32, **options):
    """The trainer, and how far each weight has moved. `room` is in MiB."""
    model = AutoModelForCausalLM.from_pretrained("base")
    before = {name: each.detach().float().clone() for name, each in model.named_parameters()}
    if room is not None:
        options["lean"] = {"memory_budget": DEVICE_RESERVE + (room << 20), "max_tokens_per_forward": 600}
    trainer, peak = peak_of(lambda: run(model, ROWS, dtype, keeps_gradients=False, **STEPS | options))
    assert room is None or peak <= room << 20, trainer.plan
    return trainer, {name: each.detach().float().cpu() - before[name] for name, each in model.named_parameters()}


def kinds_off_the_card(trainer):
    return sum(kind in trainer.plan["offload_optimizer"].reason for kind in KINDS)


@pytest.mark.parametrize(
    ("room", "kinds", "optimizer", "pinned"),
    [
        (1000, 1, "adamw_torch_fused", 1 << 40),
        (600, 2, "adamw_torch", 1 << 40),
        (300, 3, "adamw_torch_fused", 1 << 40),
        (300, 3, "adamw_torch", 600 << 20),
        (300, 3, "adafactor", 0),
        (300, 3, "adamw_8bit", 1 << 40),
        (300, 3, "paged_adamw_8bit", 1 << 40),
    ],
)
def test_the_update_is_trainers_within_the_budget(room, kinds, optimizer, pinned, monkeypatch):
    if "8bit" in optimizer:
        pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(LEDGER, "limit", lambda: LEDGER.held + pinned)
    save()
    expected = trained(kind=Trainer, optim=optimizer)[1]
    trainer, update = trained(room, optim=optimizer)
    assert_same(update, expected, 0.02 if "8bit" in optimizer else 2e-3)
    assert kinds_off_the_card(trainer) == kinds - (optimizer in ("adafactor", "paged_adamw_8bit"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_rounds_no_worse_than_under_trainer(dtype):
    save()
    options = {"optim": "adamw_torch_fused"}
    truth, stock = (trained(dtype=each, kind=Trainer, **options)[1] for each in (torch.float32, dtype))
    trainer, ours = trained(300, dtype, **options)
    gaps = [sum((each[name] - truth[name]).square().sum() for name in truth).sqrt() for each in (ours, stock)]
    assert gaps[0] <= 2 * gaps[1] and kinds_off_the_card(trainer) == 3


def test_half_precision_weights_verify_and_resume():
    save(half())
    options = {"dtype": half(), "optim": "adamw_torch_fused", "save_strategy": "steps", "save_steps": 2}
    trainer, update = trained(220, **options)
    result, peak = peak_of(trainer.verify)
    assert result.ok and peak <= 220 << 20 and kinds_off_the_card(trainer) == 3
    resumed = trained(220, **options, resume_from_checkpoint="out/checkpoint-2", output_dir="again")[1]
    assert_same(resumed, update, 0.2)  # attention's backward adds in no fixed order, which flips some roundings
