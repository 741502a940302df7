"""One optimizer step.

Trainer's loop makes one call for each micro-batch of the global batch. Where the loss is a mean over tokens, the whole
global batch is regrouped into packs, which all run in the last of those calls. Under any other objective each call runs
its own micro-batch as one pack. Either way:

1. The evidence is brought up to date, which probes and audits the model where that is still needed.
2. A trainer that generates does so, in a phase of its own.
3. The planner gives each pack its memory policy, and the pack runs forward and backward with the savings applied.
4. What only shows after backward is checked. If that, or anything before it, fails, the step is repeated. A user's
   objective is never called again, so the run then stops.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core import MicroBatch, Record
from ..evidence.guard import Guard
from ..packing.sequences import Batch, batch_shape
from ..utils.distributed import world_size
from .budget_check import require_room_for_dataset
from .loss_scale import LossScale
from .retry import Retry
from .work import Given, Place, Tally, TokenMeanWork, UsersWork, accumulating, guarding_optimizer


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
            require_room_for_dataset(self.run, self.place.trainer)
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
        with guarding_optimizer(self.place.trainer, guard):
            packs = self.run.planner.assign(work.packs)
            for index, pack in enumerate(packs):
                with accumulating(self.place, more_follow=pack is not packs[-1]):
                    self.losses.append(work.forward_and_backward(pack, index))
                guard.conclude()
        if self.is_complete or world_size() == 1:
            guard.review()
        self.records += work.records()
        self.done = len(self.given)
        if self.is_complete and self._may_repeat():
            self.loss_scale.check(self.records, len(self.given))
        return work

    def _work(self) -> TokenMeanWork | UsersWork:
        self.guard.may_repeat = self._may_repeat() and self.run.context.may_discard_gradients
        if self._is_token_mean():
            return TokenMeanWork(self.place, self.guard, self.forecast)
        return UsersWork(self.place, self.guard, self.given, self.done)

    def _is_token_mean(self) -> bool:
        return self.is_as_forecast and self.run.known.counts_targets(self.forecast)

    def _may_repeat(self) -> bool:
        is_token_mean = self._is_token_mean()
        is_known = is_token_mean or self.run.contract.is_declared()
        return self.owns_gradients and is_known and self.run.known.has_repeatable_model(is_token_mean)

    def _start_again(self) -> None:
        self.done, self.losses, self.records = 0, [], []
        self.run.evidence.update(self.forecast)
        self.guard = Guard(self.run.known)

    def _new_loss(self) -> Tensor:
        """The sum of the losses that Trainer has yet to receive. A repeat changes the earlier ones by rounding only."""
        first, *others = self.losses[self.reported :]
        self.reported = len(self.losses)
        return sum(others, first)

    def _generated(self, batch: Batch) -> Batch:
        """Sample and score the completions. A repeat of the packs keeps them."""
        pack = MicroBatch(inputs=batch, shape=batch_shape(batch))
        with self.guard.generating(pack):
            generated = self.run.contract.prepare(batch)
        self.run.savings.policy.record.add(pack.record)
        return generated
