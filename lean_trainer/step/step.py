"""One optimizer step.

Trainer's loop makes one call for each micro-batch of the global batch. Where the loss is a mean over tokens, the whole
global batch is regrouped into packs, which all run in the last of those calls. Under any other objective each call runs
its own micro-batch as one pack. Either way:

1. The evidence is brought up to date, which probes and audits the model where that is still needed.
2. A trainer that generates does so, in a phase of its own.
3. The planner gives each pack its memory policy, and the pack runs forward and backward with the savings applied.
4. What only shows after backward is checked. If that, or anything before it, fails, the attempt is undone and repeated.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..core import MicroBatch, Record
from ..evidence.guard import Guard
from ..packing.sequences import Batch, batch_shape
from .budget_check import require_room_for_dataset
from .loss_scale import LossScale
from .retry import Responses, retrying
from .work import Place, Tally, TokenMeanWork, UsersWork, accumulating


class Step:
    """`batches` are a global batch, or else one batch of a caller's own, for which Trainer's scaling holds."""

    def __init__(self, place: Place, batches: Sequence[Batch], is_global_batch: bool = True) -> None:
        self.place, self.run, self.history = place, place.run, place.history
        self.batches = batches
        self.is_global_batch = is_global_batch
        self.given: list[Batch] = []  # the micro-batches that Trainer has handed over, after any generation
        self.reported = 0  # how many of their losses Trainer has received
        self.records: list[Record] = []  # of what the savings did
        self.tally = Tally()
        trainer, context = place.trainer, self.run.context
        self.number = trainer.state.global_step + 1
        self.loss_scale = LossScale(trainer.accelerator.scaler, trainer.model, context, len(batches))
        self.responses = Responses(
            fall_back=self.run.known.fall_back,
            check_again=partial(self.run.evidence.update, batches),
            tighten=self.run.planner.tighten,
            may_repeat=is_global_batch and context.may_repeat_step,
        )

    def expects(self, batch: object) -> bool:
        return not self.is_complete and batch is self.batches[len(self.given)]

    @property
    def is_complete(self) -> bool:
        return len(self.given) == len(self.batches)

    def take(self, batch: Batch, count: object) -> Tensor:
        """Answer Trainer's call for the next micro-batch. `count` is its `num_items_in_batch`."""
        if not self.given:
            self.run.evidence.update(self.batches)
            require_room_for_dataset(self.run, self.place.trainer)
        self.given.append(self._generated(batch) if self.run.contract.generates else batch)
        if self._is_token_mean() and not self.is_complete:
            return torch.zeros((), device=self.run.context.device)

        for attempt in retrying(self.history, self.responses):
            with attempt:
                guard = Guard(self.run.known)
                work = self._work(guard, count)
                packs = self.run.planner.assign(work.packs)
                losses = []
                for pack in packs:
                    with accumulating(self.place, more_follow=pack is not packs[-1]):
                        losses.append(work.forward_and_backward(pack))
                guard.review(self.responses.may_repeat, self.number)
                records = [*self.records[: self.history.kept], *work.records()]
                if self.is_complete and self.is_global_batch:
                    self.loss_scale.check(records)

        self.history.keep()
        self.records = records
        self.reported = len(self.given)
        if self.is_complete:
            self.tally = work.finish()
            self.run.known.add_step(records)
            self.run.planner.review(self.number)
        return work.new_loss(losses)

    def _is_token_mean(self) -> bool:
        return self.is_global_batch and self.run.known.counts_targets(self.batches)

    def _work(self, guard: Guard, count: object) -> TokenMeanWork | UsersWork:
        if self._is_token_mean():
            return TokenMeanWork(self.place, guard, self.batches)
        return UsersWork(self.place, guard, self.given, self.reported, count)

    def _generated(self, batch: Batch) -> Batch:
        """Sample and score the completions. A repeat of the packs keeps them."""
        for attempt in retrying(self.history, self.responses.without_planner()):
            with attempt:
                guard = Guard(self.run.known)
                pack = MicroBatch(inputs=batch, shape=batch_shape(batch))
                with self.history.recording(), guard.generating(pack):
                    generated = self.run.contract.prepare(batch)
        self.history.forget()
        self.run.savings.policy.record.add(pack.record)
        return generated
