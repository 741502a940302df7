"""The steps that `verify` runs: on the trainer itself, with gradients that go to twins of its parameters."""

import copy
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import Trainer

from .. import compat
from ..checks.verify import Result, Verification, Way, verify
from ..config import LeanConfig
from ..data.peek import first_batches, loader_of
from ..memory.layer_scope import Layers
from ..modules.parts import input_embeddings, reshard, sharding_of, streamer_of
from ..modules.trial import detached_twins, switch_off_dropout, trial
from ..ops.tensors import borrowed_randomness
from ..planning.sequences import Batch
from ..utils import system
from ..utils.distributed import gather, world_size
from ..utils.patch import swap
from .run import Run, other_models, read_context, start_run

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


_FP16_SCALE = 256.0
_STOCK = "this is the stock way"


def verify_trainer(trainer: Trainer) -> Verification:
    model, device = trainer.model, trainer.args.device
    is_unplaced = all(parameter.device.type != device.type for parameter in model.parameters())
    if is_unplaced or (sharding_of(model) == "ZeRO-3" and trainer.model_wrapped is model):
        raise RuntimeError(
            "The model is placed and sharded only when training starts. Call verify() from a callback's "
            "on_train_begin, or after train()."
        )
    with loader_of(trainer) as loader:
        batches = first_batches(loader, trainer.args.gradient_accumulation_steps)
    if not batches:
        raise ValueError("The training dataset is empty, so there is nothing to verify.")
    with ExitStack() as stack:
        stack.enter_context(_scratch(trainer))
        for each in (model, *other_models(trainer).values()):
            stack.enter_context(trial(each, device, each is model or each.training))
            switch_off_dropout(each)
        model.train()  # transformers then puts its kernels for training in place of those for inference
        layers = Layers(model)
        if (streamer := streamer_of(model)) is not None:
            streamer.keep(0)  # the stock way needs the room
            stack.enter_context(layers.checkpointed(range(len(layers.all))))
        elif getattr(trainer.args, compat.checkpointing_flag(trainer.args)) and not layers.obstacle:
            stack.enter_context(layers.checkpointed(layers.enabled() or range(len(layers.all))))
        stack.enter_context(torch.enable_grad())
        return _compare(trainer, batches)


@contextmanager
def _scratch(trainer: Trainer) -> Iterator[None]:
    """Give the trainer copies of its attributes and of their containers, and drop them afterwards."""
    own, data = vars(trainer), {id(trainer.train_dataset), id(trainer.eval_dataset)}
    trainer.__dict__ = {name: value if id(value) in data else _copied(value, 3) for name, value in own.items()}
    trainer.state = copy.copy(trainer.state)
    trainer._lean_is_looping, trainer._lean_step = False, None
    try:
        with borrowed_randomness(trainer.args.device):
            yield
    finally:
        trainer.__dict__ = own


def _copied(value: object, depth: int) -> object:
    if not depth or not isinstance(value, dict | list | set | deque):
        return value
    own = copy.copy(value)
    if isinstance(own, dict):
        own.update({key: _copied(item, depth - 1) for key, item in own.items()})
    return own


def _compare(trainer: Trainer, batches: list[Batch]) -> Verification:
    context = replace(read_context(trainer), is_trial=True)
    lean = start_run(trainer, context)
    trainer.current_gradient_accumulation_steps = len(batches)
    batches = [getattr(trainer, compat.PREPARE_INPUTS)(batch) for batch in batches]  # GRPO generates here, once
    lean.evidence.update(batches)
    quiet = LeanConfig(regroup=False, offload="off", audit=False)  # so that it neither checks nor warns
    context = replace(context, config=quiet, wants_offload=False, may_discard_gradients=False)
    if not lean.known.capabilities.unlike_trainer:
        context = replace(context, unsupported=_STOCK, users_objective=_STOCK)
    stock = start_run(trainer, context, why_no_savings=_STOCK)
    return verify(lean.known, partial(_step, trainer, lean), partial(_step, trainer, stock), batches)


def _step(trainer: Trainer, run: Run, batches: list[Batch]) -> Result:
    device, subject = run.context.device, run.known.subject
    scale = _FP16_SCALE if run.context.autocast == torch.float16 else 1.0
    positions: list[int] = []
    gradients: dict[str, Tensor] = {}
    earlier: dict[Tensor, Tensor | None] = {}  # the gradient of all that the loss reaches, in the model or not

    def backward(loss: Tensor, **options: object) -> None:
        if run.context.sharding != "ZeRO-3":
            for leaf in _leaves_of(loss):
                if leaf not in earlier:
                    earlier[leaf], leaf.grad = leaf.grad, None
            (loss * scale).backward()

    def put_gradients_back() -> None:
        for leaf, gradient in earlier.items():
            leaf.grad = gradient

    with ExitStack() as stack:
        stack.callback(put_gradients_back)
        stack.enter_context(_scratch(trainer))
        batches, count = trainer.get_batch_samples(map(copy.copy, batches), len(batches), device)
        trainer._lean_run = run
        setattr(trainer, compat.PREPARE_INPUTS, lambda inputs: inputs)
        trainer.compute_loss_context_manager = trainer.accelerator.autocast  # the model may not be wrapped in it yet
        stack.enter_context(swap(trainer.accelerator, "backward", backward))
        stack.enter_context(_collecting(subject.model, run.context.sharding, gradients, scale))
        run.evidence.update(batches)
        if (embeddings := input_embeddings(subject.model)) is not None:
            hook = embeddings.register_forward_pre_hook(lambda _, args: positions.extend(map(torch.numel, args[:1])))
            stack.enter_context(hook)
        began = time.perf_counter()
        with system.PeakMemory(device) as peak:
            loss = float(sum(trainer.training_step(subject.called, batch, count) for batch in batches))
        seconds = time.perf_counter() - began
    losses, counts = gather([loss, sum(positions)], device)
    return Result(Way(sum(losses) / len(losses), int(sum(counts)), seconds, peak.bytes), gradients)


def _leaves_of(loss: Tensor) -> Iterator[Tensor]:
    waiting: list[Any] = [loss.grad_fn]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if type(node).__name__ == "AccumulateGrad":
                yield node.variable


@contextmanager
def _collecting(model: nn.Module, sharding: str | None, gradients: dict[str, Tensor], scale: float) -> Iterator[None]:
    """Fill `gradients` with the ranks' average, on the host, leaving the model's own gradients and hooks alone."""
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if sharding == "ZeRO-3":
        yield
        return
    with ExitStack() as stack:
        if sharding:  # FSDP reduces into the sharded parameters themselves
            reshard(model)
            named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
            for parameter in named.values():
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
        else:
            named = dict(zip(named, stack.enter_context(detached_twins(model, list(named.values()))), strict=True))
        yield
        for name, parameter in named.items():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradient = (cast("DTensor", gradient).full_tensor() if sharding else gradient).float()
            if world_size() > 1 and not sharding:
                dist.all_reduce(gradient)
                gradient /= world_size()
            gradients[name] = gradient.cpu() / scale
