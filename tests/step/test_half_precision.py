"""Weights in bf16 or fp16 learn as fp32 ones do, in the memory that Trainer takes."""

import copy

import pytest
import torch
from torch import nn
from transformers import Adafactor, Trainer

from lean_trainer import LeanTrainer
from lean_trainer.memory.parking import PIECE_ELEMENTS, Parking
from lean_trainer.ops.agree import compare
from lean_trainer.step.piecewise import Piecewise

from ..helpers import (
    Allocations,
    arguments,
    collate,
    llama,
    make_rows,
    make_trainer,
    pretrained,
    reference,
    train,
    weights,
)

HALVES = torch.bfloat16, torch.float16


def fall_in_loss(model, **options):
    """Of the stored weights, computed in fp32."""

    def loss():
        return copy.deepcopy(model).float()(**collate(make_rows())).loss.item()

    before = loss()
    args = arguments(8, 1, max_steps=12, optim="adamw_torch_fused", learning_rate=1e-5, max_grad_norm=1.0)
    trainer = train(model, args=args, **options)
    return before - loss(), trainer


@pytest.mark.parametrize("dtype", HALVES)
def test_a_half_precision_checkpoint_learns_as_fp32_does(dtype):
    model = llama(initializer_range=0.05).to(dtype)
    expected, in_fp32 = fall_in_loss(copy.deepcopy(model).float())
    fall, trainer = fall_in_loss(pretrained(model))
    assert fall == pytest.approx(expected, rel=0.05)
    assert not fall_in_loss(model, kind=Trainer)[0] > 0.5 * expected or dtype == torch.float16
    assert {each.dtype for each in trainer.model.parameters()} == {dtype}
    assert trainer.plan["half_precision"].enabled and not in_fp32.plan["half_precision"].enabled


def bnb_adamw(parameters, **options):
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(parameters, **options)


OPTIMIZERS = {
    "AdamW": lambda each: torch.optim.AdamW(each, lr=1e-4, weight_decay=0.1, amsgrad=True),
    "fused AdamW": lambda each: torch.optim.AdamW(each, lr=1e-4, fused=True),
    "SGD": lambda each: torch.optim.SGD(each, lr=0.1, momentum=0.9),
    "Adagrad": lambda each: torch.optim.Adagrad(each, lr=3e-4),
    "NAdam": lambda each: torch.optim.NAdam(each, lr=1e-4),
    "torch's Adafactor": lambda each: torch.optim.Adafactor(each, lr=1e-4),
    "transformers' Adafactor": lambda each: Adafactor(each, lr=1e-4, relative_step=False),
    "8-bit AdamW": lambda each: bnb_adamw(each, lr=1e-4),
}


def stepped(make, dtype, steps=10, resume_at=None):
    """Weights near 1 with a steady small gradient: a large one, a transposed one, a scalar and one in fp32."""
    generator = torch.Generator().manual_seed(0)
    start = [1 + torch.rand(shape, generator=generator).bfloat16().float() for shape in [(256, 256), (40, 9), (), (7,)]]
    start = [each.bfloat16().float() for each in start]
    start[1] = start[1].T
    parameters = [nn.Parameter(each.to(dtype if each.ndim != 1 else torch.float32, copy=True)) for each in start]
    optimizer, hooks = make(parameters), Piecewise(Parking(None))
    for step in range(steps):
        if step == resume_at:
            saved, optimizer, hooks = copy.deepcopy(optimizer.state_dict()), make(parameters), Piecewise(Parking(None))
            hooks.attach(optimizer, 0)
            optimizer.load_state_dict(saved)
        hooks.attach(optimizer, step)
        for parameter in parameters:
            parameter.grad = torch.full_like(parameter, 2**-13)
        optimizer.step()
        assert all(each.grad is not None for each in parameters)
    return [each.detach().float() - before for each, before in zip(parameters, start, strict=True)], optimizer


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_moves_the_weights_as_in_fp32_and_resumes_exactly(name, dtype, monkeypatch):
    monkeypatch.setitem(PIECE_ELEMENTS, "cpu", 20_000)
    expected, _ = stepped(OPTIMIZERS[name], torch.float32)
    moves, optimizer = stepped(OPTIMIZERS[name], dtype)
    assert moves[0].mean().item() == pytest.approx(expected[0].mean().item(), rel=0.03)
    assert torch.equal(moves[3], expected[3])
    assert all(state.get("step", 10) == 10 for state in optimizer.state.values()) and len(optimizer.state) == 4
    assert all(map(torch.equal, stepped(OPTIMIZERS[name], dtype, resume_at=5)[0], moves))


def test_the_state_is_no_larger_than_trainers_and_a_step_holds_one_piece(monkeypatch):
    monkeypatch.setitem(PIECE_ELEMENTS, "cpu", 1 << 12)
    weight = nn.Parameter(torch.ones(1024, 512, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.AdamW([weight], fused=True)
    Piecewise(Parking(None)).attach(optimizer, 0)
    with Allocations() as allocations:
        optimizer.step()
    assert 2 * weight.nbytes <= allocations.peak <= 2 * weight.nbytes + 64 * (1 << 12)


def test_a_given_optimizers_hooks_run_once_and_first():
    model, calls = llama().bfloat16(), []
    optimizer, before = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0), weights(model)
    trainer = make_trainer(model, optimizers=(optimizer, None))
    trainer.create_optimizer()
    optimizer.register_step_pre_hook(lambda *_: calls.append(model.lm_head.weight.grad.zero_()))
    trainer.train()
    changed = {name for name, each in weights(model).items() if not torch.equal(each, before[name])}
    assert len(calls) == 1 and "model.norm.weight" in changed and "lm_head.weight" not in changed


@pytest.mark.parametrize("dtype", HALVES)
def test_a_run_resumes_to_the_same_bits_and_trainer_resumes_it_too(dtype):
    args = arguments(optim="adamw_torch", learning_rate=1e-4, max_steps=3, save_strategy="steps", save_steps=1)
    whole = train(llama().to(dtype), args=args)
    resumed, stock = (
        make_trainer(llama().to(dtype), args=args),
        make_trainer(llama().to(dtype), kind=Trainer, args=args),
    )
    for trainer in (resumed, stock):
        trainer.train("out/checkpoint-1")
    assert all(map(torch.equal, weights(resumed.model).values(), weights(whole.model).values()))
    assert stock.state.global_step == 3


def error_of_many_packs(kind=LeanTrainer, **options):
    model, rows = llama(num_hidden_layers=1).bfloat16(), make_rows([6] * 128)
    truth = reference(copy.deepcopy(model).float(), collate(rows))[1]
    return compare(train(model, rows, kind, arguments(128, 1), **options).kept.gradients, truth).total


def test_a_step_of_128_packs_rounds_no_more_than_trainers(monkeypatch):
    lean, stock = {"max_tokens_per_forward": 6}, error_of_many_packs(Trainer)
    assert error_of_many_packs(lean=lean) == pytest.approx(stock, rel=0.03)
    monkeypatch.setattr("lean_trainer.memory.files.is_ram_backed", lambda folder: True)
    with pytest.warns(UserWarning, match="128 packs in the weights' own half precision, as .* has no room"):
        assert error_of_many_packs(lean=lean) > 1.5 * stock
