"""Evaluation with the savings: a loss weighted by targets, and metrics that need no full logits for an argmax."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from ..checks.guard import Guard
from ..checks.schedule import regrouped
from ..core import IGNORE, Counted, MicroBatch
from ..loss.lazy import materialize
from ..planning.sequences import Batch, batch_shape, real_tokens, to_host
from ..utils.distributed import gather
from ..utils.patch import swap
from .contract import lazy_smoothing
from .retry import History, Retry
from .run import Run

Prediction = tuple[Any, Any, Any]  # loss, logits, labels
StockStep = Callable[[Any], Prediction]


class Evaluation:
    """One pass over an evaluation set. `preprocess` is the user's `preprocess_logits_for_metrics`."""

    def __init__(self, trainer: Trainer, preprocess: Callable[[Any, Any], Any] | None = None) -> None:
        self.trainer, self.preprocess = trainer, preprocess
        self.loss: Callable[..., Any] | None = None  # while a pack runs under a mean over tokens
        self.sums: list[tuple[Tensor, int]] = []  # each batch's summed loss, and its targets

    def mean_loss(self) -> float | None:
        """Over all targets on all ranks; None if the objective was not ours."""
        if not self.sums:
            return None
        losses, counts = zip(*self.sums, strict=True)
        total, targets = map(sum, gather([sum(torch.stack(losses).tolist()), sum(counts)], self.run.context.device))
        if targets:
            return total / targets
        return float("nan")

    def step(self, run: Run, stock: StockStep, batch: Batch, loss_only: bool) -> Prediction:
        trainer, done = self.trainer, len(self.sums)
        if vars(self).get("run") is not run:  # the first batch, when Trainer has wrapped the model
            self.run = run
            self._start()
        is_overridden = run.contract.overrides("prediction_step")

        def is_token_mean() -> bool:
            return not is_overridden and trainer.label_names == ["labels"] and run.known.counts_targets([batch])

        def may_repeat() -> bool:
            is_known = is_token_mean() or (run.contract.is_declared() and self._has_declared_prediction())
            return is_known and run.known.has_repeatable_model(is_token_mean())

        def attempt() -> Prediction:
            del self.sums[done:]
            guard = self.guard
            guard.may_repeat = may_repeat()
            with history.recording(), lazy_smoothing(trainer, run.savings.policy.fused_loss):
                if not is_token_mean():
                    result = self._users(guard, stock, batch, loss_only)
                elif loss_only:
                    result = self._regrouped(guard, stock, self._without_repeats(batch)), None, None
                else:
                    result = self._with_logits(guard, stock, batch)
            guard.review()
            return result

        history = History(run.contract)
        return Retry(run, history, may_repeat, lambda problem: self.guard.fall_back(problem), self._start)(attempt)

    def _start(self) -> None:
        self.run.evidence.probe()
        self.guard = Guard(self.run.known, training=False)

    def _has_declared_prediction(self) -> bool:
        return self.run.context.masks_padding or not self.run.contract.overrides("prediction_step")

    def _users(self, guard: Guard, stock: StockStep, batch: Batch, loss_only: bool) -> Prediction:
        """The user's objective. Predictions include padded positions, so only a loss alone is unpadded."""
        pack = MicroBatch(inputs=copy.copy(batch), shape=batch_shape(batch), reads_padding=not loss_only)
        if not loss_only:
            return self._predict(guard, stock, pack)
        with guard.applying(self.run.savings.runner(None)), guard.running(pack):
            return materialize(guard.users_objective(partial(stock, pack.inputs)))

    def _regrouped(self, guard: Guard, stock: StockStep, batch: Batch) -> Tensor:
        run, objective = self.run, self.run.known.subject.objective
        global_batch = regrouped(run.known, [batch], training=False)
        total = torch.zeros((), device=run.context.device)
        objective.begin()
        with guard.applying(run.savings.runner(None)):
            for pack in global_batch.packs:
                pack = replace(pack, loss_weight=pack.targets)
                with guard.running(pack), self._as_the_loss(guard, pack):
                    total = total + stock(pack.inputs)[0].to(total.device)
        objective.finish(global_batch.real_tokens, training=False)
        targets = sum(pack.targets for pack in global_batch.packs)
        self.sums.append((total.detach(), targets))
        return total / targets

    def _with_logits(self, guard: Guard, stock: StockStep, batch: Batch) -> Prediction:
        """The batch keeps its shape, as the metrics expect."""
        kept, batcher, objective = (
            self._without_repeats(batch),
            self.run.known.batcher(),
            self.run.known.subject.objective,
        )
        (host,) = to_host([kept])
        batcher.check_labels([host])
        pack = replace(batcher.whole(kept, host), reads_padding=True)
        objective.begin()
        with self._as_the_loss(guard, pack):
            loss, logits, labels = self._predict(guard, stock, pack)
        objective.finish([real_tokens(host)], training=False)
        self.sums.append((loss.detach() * pack.targets if pack.targets else torch.zeros_like(loss), pack.targets))
        return loss, logits, labels

    @contextmanager
    def _as_the_loss(self, guard: Guard, pack: Counted) -> Iterator[None]:
        """Trainer's `prediction_step` still sorts the outputs and the labels, so the mixin hands it this loss."""

        def compute_loss(model: Callable[..., Any], inputs: Batch, return_outputs: bool = False, **_: object) -> object:
            loss, outputs = guard.token_mean(model, replace(pack, inputs=inputs), is_watched=True)
            if not return_outputs:
                return loss
            return (loss, outputs)

        with swap(self, "loss", compute_loss):
            yield

    def _predict(self, guard: Guard, stock: StockStep, pack: MicroBatch) -> Prediction:
        pack = replace(pack, needs_logits=self.preprocess is None)
        with guard.applying(self.run.savings.runner(None)), guard.running(pack):
            loss, logits, labels = stock(pack.inputs)
            if logits is not None and self.preprocess is not None:
                logits = self.preprocess(logits, labels)  # here, because the loop's padding would need real logits
            return loss, materialize(logits), labels

    def _without_repeats(self, batch: Batch) -> Batch:
        """To fill the last batch of every rank, accelerate repeats sequences. Mask them."""
        accelerator, labels = self.trainer.accelerator, batch["labels"]
        state = accelerator.gradient_state
        if accelerator.num_processes == 1 or not state.end_of_dataloader or state.remainder <= 0:
            return batch
        if len(labels) * accelerator.num_processes != state.active_dataloader.total_batch_size:
            return batch  # the collator joins sequences, so they cannot be told apart
        labels = labels.clone()
        labels[max(0, state.remainder - accelerator.process_index * len(labels)) :] = IGNORE
        return {**batch, "labels": labels}
