"""Evaluation with the savings: a loss weighted by targets, and metrics that need no full logits for an argmax."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from ..checks.guard import Guard
from ..checks.schedule import regrouped
from ..config import format_bytes
from ..core import IGNORE, Counted, MicroBatch
from ..data.peek import lengths_of_rows
from ..loss.lazy import materialize
from ..memory.footprint import budget_of
from ..modules.parts import text_config
from ..planning.sequences import Batch, batch_shape, real_tokens, to_host
from ..probes.cost import run_footprint
from ..utils import system
from ..utils.distributed import gather, raise_together
from ..utils.patch import swap
from .contract import lazy_smoothing
from .retry import History, Retry
from .run import Run

Prediction = tuple[Any, Any, Any]  # loss, logits, labels
StockStep = Callable[[Any], Prediction]


def _room_beside_the_model(run: Run) -> float:
    """Evaluation holds no gradients."""
    models = [each.model for each in run.savings.each_model()]
    fixed = (
        run.planner.budget.fixed
        if run.planner.is_measured
        else run_footprint(models, run.context, run.planner.tiers, 1)
    )
    return budget_of(run.context) - fixed.total + fixed.gradients


def require_room_for_metrics(run: Run, trainer: Trainer) -> None:
    """Trainer gathers all the logits for `compute_metrics`, long after the start. All ranks call this together."""
    args, device = trainer.args, run.context.device
    wants_logits = trainer.compute_metrics is not None and trainer.preprocess_logits_for_metrics is None
    is_stock = not any(map(run.contract.overrides, ("prediction_step", "evaluation_loop", "evaluate")))
    if run.context.is_trial or not (wants_logits and is_stock) or args.prediction_loss_only:
        return
    datasets = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
    batch, most = args.eval_batch_size * args.world_size, 0
    for lengths in filter(None, map(lengths_of_rows, datasets)):
        rows = len(lengths)
        if args.batch_eval_metrics:
            rows = min(rows, batch)
        elif args.eval_accumulation_steps and system.has_own_allocator(device):
            rows = min(rows, batch * args.eval_accumulation_steps)
        itemsize = 4 if run.context.autocast else run.evidence.dtype.itemsize
        copies = 2 if args.eval_do_concat_batches and rows > batch else 1
        width = max(lengths) if copies == 2 else sum(lengths) // len(lengths)
        most = max(most, copies * rows * width * run.known.capabilities.vocab * itemsize)
    room, error = _room_beside_the_model(run), None
    if most > room > 0:
        error = ValueError(
            f"For compute_metrics, Trainer would gather {format_bytes(most)} of logits, and only "
            f"{format_bytes(max(room, 0))} are free. "
            "Pass preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1)."
        )
    raise_together(error, device)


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
        pack = replace(batcher.whole(kept, host), reads_padding=True, may_cache=self._has_room_for_a_cache(kept))
        objective.begin()
        with self._as_the_loss(guard, pack):
            loss, logits, labels = self._predict(guard, stock, pack)
        objective.finish([real_tokens(host)], training=False)
        self.sums.append((loss.detach() * pack.targets if pack.targets else torch.zeros_like(loss), pack.targets))
        return loss, logits, labels

    @cached_property
    def _room(self) -> float:
        return _room_beside_the_model(self.run)

    def _has_room_for_a_cache(self, batch: Batch) -> bool:
        config = text_config(self.trainer.model)
        per_token = 2 * getattr(config, "num_hidden_layers", math.inf) * getattr(config, "hidden_size", math.inf)
        return batch_shape(batch).tokens * per_token * self.run.evidence.dtype.itemsize <= self._room / 2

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
        ranks, groups = self.run.context.ranks_per_batch, self.run.context.batch_groups
        if groups == 1 or not state.end_of_dataloader or state.remainder <= 0:
            return batch
        if len(labels) * groups != state.active_dataloader.total_batch_size:
            return batch  # the collator joins sequences, so they cannot be told apart
        labels = labels.clone()
        labels[max(0, state.remainder - accelerator.process_index // ranks * len(labels)) :] = IGNORE
        return {**batch, "labels": labels}
