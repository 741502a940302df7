"""Evaluation with the savings: a loss weighted by tokens, and metrics that need no full logits for an argmax."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .loss.lazy import materialize
from .loss.targets import IGNORE
from .run import Run
from .swap import swap
from .window.count import Batch, real_tokens, to_host
from .window.ranks import gather
from .window.regroup import Piece

Prediction = tuple[Any, Any, Any]  # loss, logits, labels
StockStep = Callable[[Any], Prediction]


class Evaluation:
    """One pass over an evaluation set. `preprocess` is the user's `preprocess_logits_for_metrics`."""

    def __init__(self, accelerator: Any, preprocess: Callable[[Any, Any], Any] | None = None) -> None:
        self.accelerator, self.preprocess = accelerator, preprocess
        self.sums: list[Tensor] = []
        self.tokens = 0

    def mean_loss(self, device: torch.device) -> float | None:
        """Over all supervised tokens on all ranks; None if the objective was not ours."""
        if not self.sums:
            return None
        total, tokens = map(sum, gather([float(torch.stack(self.sums).double().sum()), self.tokens], device))
        return total / tokens if tokens else float("nan")

    def step(self, run: Run, stock: StockStep, batch: Batch, loss_only: bool, ours: bool) -> Prediction:
        with run.savings.layers():
            if not ours:
                return self._predict(run, stock, run.whole(batch), None, loss_only)
            if loss_only:
                return self._regrouped(run, stock, self._without_repeats(batch)), None, None
            return self._with_logits(run, stock, batch)

    def _regrouped(self, run: Run, stock: StockStep, batch: Batch) -> Tensor:
        window = run.evaluation_window(batch)
        total = torch.zeros((), device=run.setting.device)
        run.objective.begin()
        for piece in window.pieces:
            with run.running(piece, piece.tokens, None):
                total = total + stock(piece.inputs)[0].to(total.device)
        run.objective.finish(window.real_tokens, training=False)
        return self._add(total, sum(piece.tokens for piece in window.pieces))

    def _with_logits(self, run: Run, stock: StockStep, batch: Batch) -> Prediction:
        """The batch keeps its shape, as the metrics expect."""
        kept = self._without_repeats(batch)
        (host,), cutter = to_host([kept]), run.windows.cutter
        assert cutter is not None
        run.windows.check([host])
        tokens = cutter.counting.count(host)
        run.objective.begin()
        loss, logits, labels = self._predict(run, stock, Piece(dict(kept), tokens, run.whole(batch).shape), 1.0, False)
        run.objective.finish([real_tokens(host)], training=False)
        self._add(loss * tokens if tokens else torch.zeros_like(loss), tokens)
        return loss, logits, labels

    def _predict(self, run: Run, stock: StockStep, piece: Piece, share: float | None, loss_only: bool) -> Prediction:
        with ExitStack() as stack:
            # The metrics may well want real logits, which is no fallback of the training.
            stack.enter_context(swap(run.savings.options, "on_dense", lambda reason: None))
            stack.enter_context(run.running(piece, share, None, lazy=loss_only or self.preprocess is not None))
            loss, logits, labels = stock(piece.inputs)
            if logits is not None and self.preprocess is not None:
                logits = self.preprocess(logits, labels)  # here, because the loop's padding would need real logits
            return loss, materialize(logits), labels

    def _add(self, total: Tensor, tokens: int) -> Tensor:
        self.sums.append(total.detach())
        self.tokens += tokens
        return total / tokens

    def _without_repeats(self, batch: Batch) -> Batch:
        """To fill the last batch of every rank, accelerate repeats rows. Mask them."""
        accelerator, labels = self.accelerator, batch["labels"]
        state = accelerator.gradient_state
        if accelerator.num_processes == 1 or not state.end_of_dataloader or state.remainder <= 0:
            return batch
        if len(labels) * accelerator.num_processes != state.active_dataloader.total_batch_size:
            return batch  # the collator joins rows, so they cannot be told apart
        labels = labels.clone()
        labels[max(0, state.remainder - accelerator.process_index * len(labels)) :] = IGNORE
        return {**batch, "labels": labels}
