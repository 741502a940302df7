"""One optimizer step.

Trainer's loop makes one call for each micro-batch of the global batch. Where the loss is a mean over tokens, the whole
global batch is regrouped into packs, which all run in the last of those calls. Under any other objective each call runs
its own micro-batch as one pack. Either way:

1. The evidence is brought up to date, which probes and audits the model where that is still needed.
2. A trainer that generates does so, in a phase of its own.
3. The planner makes the packs and gives each its memory policy. One runner then takes them forward and backward.
4. What only shows after backward is checked. If that, or anything before it, fails, the step is repeated. A user's
   objective is never called again, so the run then stops.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import Trainer

from .. import compat
from ..checks.guard import Guard
from ..checks.schedule import regrouped
from ..core import IGNORE, Counted, MicroBatch, Pack, Shape
from ..data.peek import longest_sequence
from ..ops.twins import Unwatched
from ..planning.sequences import Batch, batch_shape, has_token_labels, to_host
from ..saving import Record
from ..utils.distributed import world_size
from ..utils.patch import swap
from .contract import lazy_smoothing
from .engines import accumulating, weights_of_split_batches
from .evaluation import require_room_for_metrics
from .keeping import Keeping, generating
from .retry import History, LossScale, Retry
from .run import Run
from .sums import WideSums


class Tally(NamedTuple):
    """The targets of a whole global batch, on all ranks."""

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
    def __init__(self, place: Place, guard: Guard, batches: Sequence[Batch], keeping: Keeping) -> None:
        self.place, self.guard, self.run, self.keeping = place, guard, place.run, keeping
        self.global_batch = regrouped(self.run.known, batches, training=True, choose_trunk=keeping.choose_trunk)
        self.packs: Sequence[Pack] = self.global_batch.packs
        self.record = self.global_batch.record
        self.sums: WideSums | None = None
        if len(self.packs) > len(batches):
            self.sums = WideSums(self.run, len(self.packs), len(batches))
        self.run.known.subject.objective.begin()

    def forward_and_backward(self, pack: Pack, index: int) -> Tensor:
        assert isinstance(pack, Counted)
        trainer, contract = self.place.trainer, self.run.contract
        if self.sums is not None:
            self.sums.before_pack(index)
        is_last = index == len(self.packs) - 1
        scatters = self.sums is not None and self.sums.is_needed
        with (
            accumulating(trainer, self.place.model, self.run.context, not is_last, scatters),
            self.place.history.recording(),
            self.guard.running(pack),
            self.keeping.pack(self.guard.runner, is_last),
            contract.around_pack(),
        ):
            if callable(getattr(trainer.optimizer, "train", None)):  # a schedule-free optimizer
                trainer.optimizer.train()
            prepared = replace(pack, inputs=contract.prepare(pack.inputs))
            with trainer.compute_loss_context_manager():
                loss = self.guard.token_mean(self.place.model, prepared)[0]
            self.place.history.has_gradients = True
            options = {"scale_wrt_gas": False} if trainer.is_deepspeed_enabled else {}
            self.keeping.backward(partial(trainer.accelerator.backward, **options), loss)
        return loss.detach().to(self.run.context.device)

    def finish(self) -> Tally:
        trainer = self.place.trainer
        self.run.known.subject.objective.finish(self.global_batch.real_tokens, training=True)
        if (every := trainer.args.torch_empty_cache_steps) and trainer.state.global_step % every == 0:
            clear_device_cache()
        return Tally(self.global_batch.targets, self.global_batch.has_gap)


class UsersWork:
    """`given` are the step's micro-batches so far, of which the first `done` have run. `later` ones are expected."""

    def __init__(
        self, place: Place, guard: Guard, given: Sequence[Given], done: int, later: Sequence[Batch], keeping: Keeping
    ) -> None:
        self.place, self.guard, self.given, self.due = place, guard, given, given[done:]
        self.later, self.keeping = later, keeping
        self.packs: Sequence[Pack] = [MicroBatch(inputs=batch, shape=batch_shape(batch)) for batch, _ in self.due]
        self.record = Record()
        place.run.planner.stay_within_stock(place.run.contract.stock_shape(self.due[-1].batch))
        self.weights = [1.0] * len(self.due)
        if place.run.context.splits_token_mean and given[-1].num_items_in_batch is None:
            batches = [*(each.batch for each in given), *later]
            self.weights = weights_of_split_batches(batches, place.run.context)[done:]

    def forward_and_backward(self, pack: Pack, index: int) -> Tensor:
        assert isinstance(pack, MicroBatch)
        place, guard = self.place, self.guard
        step = partial(place.stock_step, place.model, copy.copy(pack.inputs), self.due[index].num_items_in_batch)
        ahead = place.run.contract.batches_ahead([*(each.batch for each in self.due[index:]), *self.later])
        is_last = world_size() > 1 or (index == len(self.due) - 1 and not self.later)
        pack = replace(pack, idle_rows=place.run.contract.idle_rows(pack.inputs), must_reach_weights=is_last)
        with (
            accumulating(place.trainer, place.model, place.run.context, more_follow=index < len(self.due) - 1),
            place.history.recording(),
            guard.running(pack),
            self.keeping.micro_batch(guard.runner, ahead),
            self._inside_stock_step(self.weights[index]),
        ):
            loss = guard.users_objective(step)
        return _weighed(loss, self.weights[index])

    @contextmanager
    def _inside_stock_step(self, weight: float) -> Iterator[None]:
        """Keep the watch out of the preparation and the backward pass, and notice when that begins."""
        trainer, run = self.place.trainer, self.place.run
        stock = trainer.accelerator.backward

        def backward(loss: Tensor, **options: object) -> object:
            self.place.history.has_gradients = True
            return self.keeping.backward(partial(stock, **options), _weighed(loss, weight))

        prepare = Unwatched(getattr(trainer, compat.PREPARE_INPUTS))
        with (
            swap(trainer.accelerator, "backward", Unwatched(backward)),
            swap(trainer, compat.PREPARE_INPUTS, (lambda inputs: inputs) if run.contract.generates else prepare),
            lazy_smoothing(trainer, run.savings.policy.fused_loss),
            run.contract.around_objective(),
        ):
            yield

    def finish(self) -> Tally:
        """Trainer's count of the targets if it has one, and otherwise about that."""
        batches, count = [each.batch for each in self.given], self.given[-1].num_items_in_batch
        if not all(map(has_token_labels, batches)):
            return Tally()
        if count is None or self.place.run.contract.overrides("get_batch_samples"):
            count = sum((batch["labels"] != IGNORE).sum() for batch in batches) * self.place.run.context.batch_groups
        targets = int(torch.as_tensor(count).sum())
        return Tally(targets, has_gap=not targets)


def _weighed(loss: Tensor, weight: float) -> Tensor:
    if weight == 1:
        return loss
    return loss * weight


@contextmanager
def guarding_optimizer(trainer: Trainer, guard: Guard, keeping: Keeping) -> Iterator[None]:
    """DeepSpeed steps inside the last backward, and so may a user's `training_step`. The guard has its say first."""

    def checked(step: Callable[..., object], *args: object, **kwargs: object) -> object:
        guard.require_no_doubt()
        if keeping.prefixes is not None:
            keeping.prefixes.before_change()
        return step(*args, **kwargs)

    stepper = trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer.optimizer
    if not hasattr(stepper, "step"):
        yield
        return
    with swap(stepper, "step", Unwatched(partial(checked, stepper.step))):
        yield


def require_room_for_dataset(run: Run, trainer: Trainer) -> None:
    """Before the first step. All ranks call this together."""
    if run.context.unsupported:
        return
    longest = longest_sequence(trainer.callback_handler.train_dataloader)
    shapes = [] if longest is None else [batch_shape(longest)]
    if shapes and run.known.counts_targets([longest]):
        parts = run.known.batcher().take_apart([longest], to_host([longest]))
        shapes = [*(pack.shape for pack in parts.wholes), *(Shape.of(1, len(each)) for each in parts.sequences)]
    run.planner.make_room(shapes)
    if run.context.config.memory_budget is None:
        run.planner.require_room_on_the_device([Shape.of(1, shape.longest) for shape in shapes])
    else:
        run.planner.require_room(shapes)


class Step:
    """`forecast` is what Trainer's `get_batch_samples` returned. The step is what `take` is really given."""

    def __init__(self, place: Place, forecast: Sequence[Batch], first: Batch) -> None:
        self.place, self.run, self.history = place, place.run, place.history
        self.owns_gradients = bool(forecast) and forecast[0] is first  # or else some may be the caller's
        self.forecast = forecast if self.owns_gradients else [first]
        self.is_as_forecast = self.owns_gradients
        self.is_complete = False
        self.given: list[Given] = []
        self.done = 0  # of those, how many have their gradients in the model
        self.losses: list[Tensor] = []  # of the packs that have trained
        self.reported = 0  # of those, how many Trainer has received
        self.records: list[Record] = []  # of what the savings did
        self.keeping = Keeping(place.run, place.model)
        self.tally = Tally()
        self.number = place.trainer.state.global_step + 1
        self.loss_scale = LossScale(place.trainer.accelerator.scaler, place.trainer.model, self.run.context)

    def would_end_with(self, batch: Batch) -> bool:
        """For a caller other than Trainer's loop, who does not say where a step ends."""
        return not self._expects(batch) or len(self.given) + 1 == len(self.forecast)

    def _expects(self, batch: Batch) -> bool:
        return self.is_as_forecast and len(self.given) < len(self.forecast) and batch is self.forecast[len(self.given)]

    def take(self, batch: Batch, count: object, is_last: bool) -> Tensor:
        """Answer Trainer's call for the next micro-batch. `count` is its `num_items_in_batch`."""
        self.is_as_forecast = self._expects(batch) and is_last == self.would_end_with(batch)
        self.is_complete = is_last
        if not self.given:
            self.run.evidence.update(self.forecast)
            if not self.run.known.steps:
                require_room_for_dataset(self.run, self.place.trainer)
                require_room_for_metrics(self.run, self.place.trainer)
            self.guard = Guard(self.run.known)
        self.given.append(Given(self._generated(batch) if self.run.contract.generates else batch, count))
        if self._is_token_mean() and not is_last:
            return torch.zeros((), device=self.run.context.device)

        retry = Retry(self.run, self.history, self._may_repeat, self.run.known.fall_back, self._start_again)
        work = retry(self._attempt)
        if is_last:
            self.tally = work.finish()
            self.run.known.add_step(self.records)
            self.run.planner.review(self.number)
        return self._new_loss()

    def _attempt(self) -> TokenMeanWork | UsersWork:
        """Run what is due: the latest micro-batch, or all of them if none has run or their gradients were lost."""
        guard, work = self.guard, self._work()
        planner, record = self.run.planner, Record()
        packs, runner = planner.assign(work.packs), self.run.savings.runner(record, planner)
        if isinstance(work, UsersWork) and guard.is_first_look and planner.has_room_for_stock_layers(packs[0].shape):
            runner.keep_stock_layers()
        with guarding_optimizer(self.place.trainer, guard, self.keeping), guard.applying(runner):
            for index, pack in enumerate(packs):
                self.losses.append(work.forward_and_backward(pack, index))
                guard.conclude()
        if self.is_complete or world_size() == 1:
            guard.review()
        else:
            guard.avoid()
        self.records += work.record, record
        self.done = len(self.given)
        if self.is_complete and self._may_repeat():
            self.loss_scale.check(self.records, len(self.given))
        return work

    def _work(self) -> TokenMeanWork | UsersWork:
        self.guard.may_repeat = self._may_repeat() and self.run.context.may_discard_gradients
        if self._is_token_mean():
            return TokenMeanWork(self.place, self.guard, self.forecast, self.keeping)
        later = self.forecast[len(self.given) :] if self.is_as_forecast else []
        return UsersWork(self.place, self.guard, self.given, self.done, later, self.keeping)

    def _is_token_mean(self) -> bool:
        return self.is_as_forecast and self.run.known.counts_targets(self.forecast)

    def _may_repeat(self) -> bool:
        is_token_mean = self._is_token_mean()
        is_known = is_token_mean or self.run.contract.is_declared()
        return self.owns_gradients and is_known and self.run.known.has_repeatable_model(is_token_mean)

    def _start_again(self) -> None:
        self.done, self.losses, self.records = 0, [], []
        self.keeping.release()
        self.run.evidence.update(self.forecast)
        self.guard = Guard(self.run.known)

    def _new_loss(self) -> Tensor:
        """The sum of the losses that Trainer has yet to receive. A repeat changes the earlier ones by rounding only."""
        first, *others = self.losses[self.reported :]
        self.reported = len(self.losses)
        return sum(others, first)

    def _generated(self, batch: Batch) -> Batch:
        """Sample and score the completions. A repeat of the packs keeps them."""
        pack, record = MicroBatch(inputs=batch, shape=batch_shape(batch)), Record()
        with self.guard.generating(pack, record), generating(self.run, self.guard.runner) as around_sampling:
            generated = self.run.contract.generate(batch, around_sampling)
        self.run.savings.policy.record.add(record)
        return generated
