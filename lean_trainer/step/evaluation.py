"""Evaluation with the savings: a loss weighted by targets, and metrics that need no full logits for an argmax."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core import Pack
from ..evidence.padding import TokenMean, users_loss
from ..loss.lazy import materialize
from ..loss.targets import IGNORE
from ..packing.sequences import Batch, real_tokens, to_host
from ..utils.distributed import gather, world_size
from ..utils.fallback import Fallback
from ..utils.patch import swap
from .context import other_models, overridden
from .run import Engine, batch_shape
from .step import TrainerState, lazy_smoothing

Prediction = tuple[Any, Any, Any]  # loss, logits, labels
StockStep = Callable[[Any], Prediction]


class Evaluation:
    """One pass over an evaluation set. `preprocess` is the user's `preprocess_logits_for_metrics`."""

    def __init__(self, trainer: Any, preprocess: Callable[[Any, Any], Any] | None = None) -> None:
        self.trainer, self.preprocess = trainer, preprocess
        self.sums: list[Tensor] = []
        self.targets, self.reads_padding = 0, False

    def mean_loss(self) -> float | None:
        """Over all targets on all ranks; None if the objective was not ours."""
        if not self.sums:
            return None
        mine = [sum(torch.stack(self.sums).tolist()), self.targets]
        total, targets = map(sum, gather(mine, self.engine.context.device))
        return total / targets if targets else float("nan")

    def step(self, engine: Engine, stock: StockStep, batch: Batch, loss_only: bool) -> Prediction:
        trainer = self.trainer
        if vars(self).get("engine") is not engine:  # the first batch, when Trainer has wrapped the model
            self.engine = engine
            engine.hold(other_models(trainer))
            engine.setup()
        is_plain = not overridden(trainer, "prediction_step") and trainer.label_names == ["labels"]
        state, before = TrainerState(trainer), (self.sums[:], self.targets)
        while True:
            hooks_acted = engine.watcher.hooks_act
            try:
                with lazy_smoothing(trainer, engine):
                    if not (is_plain and engine.counts_targets([batch])):
                        result = self._users(stock, batch, loss_only)
                    elif loss_only:
                        result = self._regrouped(stock, self._without_repeats(batch)), None, None
                    else:
                        result = self._with_logits(stock, batch)
                engine.watches.clear()
                if hooks_acted == engine.watcher.hooks_act or world_size() > 1:
                    return result
                engine.setup()
            except Fallback as fallback:
                fallback.with_traceback(None)  # or it would keep the attempt's tensors
                if fallback.savings == ("unpad",) and not self.reads_padding:  # training may not read it
                    self.reads_padding = True
                else:
                    engine.fall_back(fallback)
            state.restore()
            self.sums, self.targets = before[0][:], before[1]

    def _users(self, stock: StockStep, batch: Batch, loss_only: bool) -> Prediction:
        """The user's objective. Predictions include padded positions, so only a loss alone is unpadded."""
        pack = Pack(copy.copy(batch), batch_shape(batch), reads_padding=self.reads_padding or not loss_only)
        if not loss_only:
            return self._predict(stock, pack)
        with self.engine.apply(pack):
            return materialize(users_loss(self.engine, stock, pack.inputs))

    def _regrouped(self, stock: StockStep, batch: Batch) -> Tensor:
        engine = self.engine
        global_batch = engine.split([batch], training=False)
        total = torch.zeros((), device=engine.context.device)
        engine.objective.begin()
        for pack in global_batch.packs:
            pack = replace(pack, loss_weight=pack.targets, reads_padding=pack.reads_padding or self.reads_padding)
            with engine.apply(pack), swap(self.trainer, "compute_loss", TokenMean(engine, pack, always_watched=True)):
                total = total + stock(pack.inputs)[0].to(total.device)
        engine.objective.finish(global_batch.real_tokens, training=False)
        return self._add(total, sum(pack.targets for pack in global_batch.packs))

    def _with_logits(self, stock: StockStep, batch: Batch) -> Prediction:
        """The batch keeps its shape, as the metrics expect."""
        engine, kept = self.engine, self._without_repeats(batch)
        (host,), batcher = to_host([kept]), engine.batcher()
        batcher.check_labels([host])
        pack = replace(batcher.whole(kept, host), loss_weight=1.0, reads_padding=True)
        engine.objective.begin()
        with swap(self.trainer, "compute_loss", TokenMean(engine, pack)):
            loss, logits, labels = self._predict(stock, pack)
        engine.objective.finish([real_tokens(host)], training=False)
        self._add(loss * pack.targets if pack.targets else torch.zeros_like(loss), pack.targets)
        return loss, logits, labels

    def _predict(self, stock: StockStep, pack: Pack) -> Prediction:
        with self.engine.apply(replace(pack, needs_logits=self.preprocess is None)):
            loss, logits, labels = stock(pack.inputs)
            if logits is not None and self.preprocess is not None:
                logits = self.preprocess(logits, labels)  # here, because the loop's padding would need real logits
            return loss, materialize(logits), labels

    def _add(self, total: Tensor, targets: int) -> Tensor:
        self.sums.append(total.detach())
        self.targets += targets
        return total / targets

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
