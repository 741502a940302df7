"""The two kinds of work in a step. Each says which packs are due, and runs one pack's forward and backward.

Where the loss is a mean over tokens, the global batch is regrouped, and this package calls the model and weighs the
loss. Under any other objective the packs are the user's micro-batches, and the trainer's own `training_step` runs them.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import Trainer

from ..core import Counted, MicroBatch, Pack, Record
from ..evidence.guard import Guard
from ..loss.targets import IGNORE
from ..packing.sequences import Batch, batch_shape, has_token_labels, to_host
from ..utils import compat
from ..utils.patch import swap
from ..utils.walk import all_parameters
from .history import Call, History
from .objectives import lazy_smoothing
from .run import Run

_MOST_HALF_SUMS = 32


class Tally(NamedTuple):
    """Of a whole global batch, on all ranks."""

    targets: int = 0
    has_gap: bool = False  # some micro-batch has no labels


@dataclass(frozen=True)
class Place:
    """Where a step runs. `model` is as Trainer calls it, and `stock_step` is Trainer's own `training_step`."""

    run: Run
    trainer: Trainer
    model: nn.Module
    stock_step: Callable[[nn.Module, Batch, object], Tensor]
    history: History


class TokenMeanWork:
    def __init__(self, place: Place, guard: Guard, batches: Sequence[Batch]) -> None:
        self.place, self.guard, self.run = place, guard, place.run
        limits = partial(self.run.planner.limits, stock=max(map(batch_shape, batches)))
        self.global_batch = self.run.known.batcher().split(batches, to_host(batches), limits)
        self.packs: Sequence[Pack] = self.global_batch.packs
        self.micro_batches = len(batches)
        self.run.known.subject.objective.begin()

    def forward_and_backward(self, pack: Pack) -> Tensor:
        assert isinstance(pack, Counted)
        trainer, contract = self.place.trainer, self.run.contract
        with self.place.history.recording(), _applied(self.place, self.guard, pack), contract.around_pack():
            if callable(getattr(trainer.optimizer, "train", None)):  # a schedule-free optimizer
                trainer.optimizer.train()
            prepared = replace(pack, inputs=contract.prepare(pack.inputs))
            with trainer.compute_loss_context_manager():
                loss = self.guard.token_mean(self.place.model, prepared)[0]
            self.place.history.has_gradients = True
            trainer.accelerator.backward(loss, **({"scale_wrt_gas": False} if trainer.is_deepspeed_enabled else {}))
        return loss.detach().to(self.run.context.device)

    def records(self) -> list[Record]:
        return [self.global_batch.record, *(pack.record for pack in self.packs)]

    def new_loss(self, losses: Sequence[Tensor]) -> Tensor:
        return sum(losses[1:], losses[0])

    def finish(self) -> Tally:
        trainer = self.place.trainer
        self.run.known.subject.objective.finish(self.global_batch.real_tokens, training=True)
        if (every := trainer.args.torch_empty_cache_steps) and trainer.state.global_step % every == 0:
            clear_device_cache()
        self._warn_of_rounding()
        return Tally(self.global_batch.targets, self.global_batch.has_gap)

    def _warn_of_rounding(self) -> None:
        packs, trainer = len(self.packs), self.place.trainer
        if packs <= max(_MOST_HALF_SUMS, 2 * self.micro_batches) or trainer.is_deepspeed_enabled:
            return
        if any(each.requires_grad and each.dtype.itemsize == 2 for each in all_parameters(trainer.model)):
            self.run.notices.warn(
                "half-precision sums",
                f"This step summed the gradients of {packs:,} packs in the weights' own half precision (bf16 or fp16), "
                "which loses accuracy. Keep fp32 master weights with prepare_for_training(model), or raise "
                "max_tokens_per_forward.",
            )


class UsersWork:
    """`batches` are those so far, of which Trainer has the losses of the first `reported`. `count` is Trainer's."""

    def __init__(self, place: Place, guard: Guard, batches: Sequence[Batch], reported: int, count: object) -> None:
        self.place, self.guard, self.batches, self.count = place, guard, batches, count
        due = batches[place.history.kept :]  # the latest, and after a lost backward the earlier ones again
        self.packs: Sequence[Pack] = [MicroBatch(inputs=batch, shape=batch_shape(batch)) for batch in due]
        self.unreported = len(batches) - reported

    def forward_and_backward(self, pack: Pack) -> Tensor:
        assert isinstance(pack, MicroBatch)
        place, history = self.place, self.place.history
        is_known = self.guard.trusts_objective or place.run.context.unsupported
        with history.recording() if is_known else history.recording_everything(pack.inputs) as call:
            if call.iterator:  # so nothing may rest on a repeat
                pack.record.note(
                    "passed through", f"the trainer holds an iterator ({call.iterator}), so no step can be repeated"
                )
                pack = replace(pack, reads_padding=True)
            with _applied(place, self.guard, pack), self._inside_stock_step(call):
                return place.stock_step(place.model, copy.copy(pack.inputs), self.count)

    @contextmanager
    def _inside_stock_step(self, call: Call) -> Iterator[None]:
        """Put the guard around the user's `compute_loss`, and notice when backward begins."""
        trainer, run = self.place.trainer, self.place.run
        compute_loss, backward = trainer.compute_loss, trainer.accelerator.backward

        def guarded(*args: object, **kwargs: object) -> object:
            return self.guard.users_loss(partial(compute_loss, *args, **kwargs), call.journal)

        def noted_backward(*args: object, **kwargs: object) -> object:
            self.place.history.has_gradients = True
            return backward(*args, **kwargs)

        with ExitStack() as stack:
            stack.enter_context(swap(trainer, "compute_loss", guarded))
            stack.enter_context(swap(trainer.accelerator, "backward", noted_backward))
            stack.enter_context(lazy_smoothing(trainer, run.savings.policy.fused_loss))
            if run.contract.generates:  # which it has done already
                stack.enter_context(swap(trainer, compat.PREPARE_INPUTS, lambda inputs: inputs))
            yield

    def records(self) -> list[Record]:
        return [pack.record for pack in self.packs]

    def new_loss(self, losses: Sequence[Tensor]) -> Tensor:
        first, *others = losses[-self.unreported :]
        return sum(others, first)

    def finish(self) -> Tally:
        """Trainer's count of the targets if it has one, and otherwise about that."""
        if not all(map(has_token_labels, self.batches)):
            return Tally()
        count = self.count
        if count is None:
            count = (
                sum((batch["labels"] != IGNORE).sum() for batch in self.batches) * self.place.trainer.args.world_size
            )
        targets = int(torch.as_tensor(count).sum())
        return Tally(targets, has_gap=not targets)


@contextmanager
def _applied(place: Place, guard: Guard, pack: Pack) -> Iterator[None]:
    with place.run.planner.pricing(pack), guard.applying(pack, training=True):
        yield


@contextmanager
def accumulating(place: Place, more_follow: bool) -> Iterator[None]:
    """Hold back the ranks' averaging, and DeepSpeed's step, until the last pack."""
    accelerator = place.trainer.accelerator
    state = accelerator.gradient_state
    # DDP cannot hold back the first backward of a static graph. Averaging partial sums gives the same result.
    always_averages = state.plugin_kwargs.get("sync_each_batch") or getattr(place.model, "static_graph", False)
    with ExitStack() as stack:
        if more_follow:
            stack.callback(compat.set_sync_gradients, state, state.sync_gradients)
            compat.set_sync_gradients(state, False)
            if not place.trainer.is_deepspeed_enabled and not always_averages:
                stack.enter_context(accelerator.no_sync(place.model))
        yield
