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
from ..evidence.guard import Guard, Unwatched
from ..evidence.regrouping import regrouped
from ..loss.targets import IGNORE
from ..packing.sequences import Batch, batch_shape, has_token_labels
from ..utils import compat
from ..utils.patch import swap
from ..utils.walk import all_parameters
from .history import History
from .objectives import lazy_smoothing
from .run import Run

_MOST_HALF_SUMS = 32


class Tally(NamedTuple):
    """Of a whole global batch, on all ranks."""

    targets: int = 0
    has_gap: bool = False  # some micro-batch has no labels


class Given(NamedTuple):
    """One call of `training_step`, after any generation."""

    batch: Batch
    num_items_in_batch: object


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
        self.global_batch = regrouped(self.run.known, batches, limits)
        self.packs: Sequence[Pack] = self.global_batch.packs
        self.micro_batches = len(batches)
        self.run.known.subject.objective.begin()

    def forward_and_backward(self, pack: Pack, index: int) -> Tensor:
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
    """`given` are the step's micro-batches so far, of which the first `done` have run."""

    def __init__(self, place: Place, guard: Guard, given: Sequence[Given], done: int) -> None:
        self.place, self.guard, self.given, self.due = place, guard, given, given[done:]
        self.packs: Sequence[Pack] = [MicroBatch(inputs=batch, shape=batch_shape(batch)) for batch, _ in self.due]

    def forward_and_backward(self, pack: Pack, index: int) -> Tensor:
        assert isinstance(pack, MicroBatch)
        place, guard = self.place, self.guard
        if guard.is_first_look and place.run.planner.has_room_for_stock_layers(pack.shape):
            pack = replace(pack, has_stock_layers=True)
        step = partial(place.stock_step, place.model, copy.copy(pack.inputs), self.due[index].num_items_in_batch)
        with place.history.recording(), _applied(place, guard, pack), self._inside_stock_step():
            return guard.users_objective(step)

    @contextmanager
    def _inside_stock_step(self) -> Iterator[None]:
        """Keep the watch out of the preparation and the backward pass, and notice when that begins."""
        trainer, run = self.place.trainer, self.place.run
        backward = Unwatched(trainer.accelerator.backward)

        def noted_backward(*args: object, **kwargs: object) -> object:
            self.place.history.has_gradients = True
            return backward(*args, **kwargs)

        prepare = Unwatched(getattr(trainer, compat.PREPARE_INPUTS))
        with (
            swap(trainer.accelerator, "backward", noted_backward),
            swap(trainer, compat.PREPARE_INPUTS, (lambda inputs: inputs) if run.contract.generates else prepare),
            lazy_smoothing(trainer, run.savings.policy.fused_loss),
        ):
            yield

    def records(self) -> list[Record]:
        return [pack.record for pack in self.packs]

    def finish(self) -> Tally:
        """Trainer's count of the targets if it has one, and otherwise about that."""
        batches, count = [each.batch for each in self.given], self.given[-1].num_items_in_batch
        if not all(map(has_token_labels, batches)):
            return Tally()
        if count is None or self.place.run.contract.overrides("get_batch_samples"):
            count = sum((batch["labels"] != IGNORE).sum() for batch in batches) * self.place.trainer.args.world_size
        targets = int(torch.as_tensor(count).sum())
        return Tally(targets, has_gap=not targets)


@contextmanager
def _applied(place: Place, guard: Guard, pack: Pack) -> Iterator[None]:
    with place.run.planner.pricing(pack), guard.applying(pack):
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


@contextmanager
def guarding_optimizer(trainer: Trainer, guard: Guard) -> Iterator[None]:
    """DeepSpeed steps inside the last backward, and so may a user's `training_step`. The guard has its say first."""

    def checked(step: Callable[..., object], *args: object, **kwargs: object) -> object:
        guard.require_no_doubt()
        return step(*args, **kwargs)

    stepper = trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer.optimizer
    if not hasattr(stepper, "step"):
        yield
        return
    with swap(stepper, "step", Unwatched(partial(checked, stepper.step))):
        yield
