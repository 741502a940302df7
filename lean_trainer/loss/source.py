"""One call of the head, kept unevaluated, and the two things that can be computed from it in chunks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..precision import wide_dtype
from .chunked import Job, chunked_argmax, chunked_loss
from .projection import Projection, Weights
from .recipe import Recipe
from .rows import RowSpec
from .targets import supervised


@dataclass
class LossOptions:
    """Read at each loss, so one instance can serve a whole run."""

    chunk_tokens: int | None = None
    at_most: int | None = None  # supervised tokens, where the host has already counted and checked them
    by_confidence: bool = False
    on_statistics: Callable[[Tensor, Tensor], None] | None = None  # gets the summed entropy and the hits
    on_dense: Callable[[str], None] = lambda reason: None


@dataclass
class Source:
    projection: Projection
    hidden: Tensor
    weights: Weights
    options: LossOptions
    zero: Tensor
    living: list[Any] = field(default_factory=list)

    def zero_like(self, recipe: Recipe) -> Tensor:
        return self.zero.view(recipe.dtype)[0].expand(recipe.shape)

    @torch.no_grad()
    def dense(self, chain: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
        logits = self.projection.dense(self.hidden, self.weights)
        for operation in chain:
            logits = operation(logits)
        return logits

    def _job(self, recipe: Recipe, rows: Tensor, targets: Tensor, **spec: Any) -> Job:
        whole = len(recipe.columns) == self.projection.vocab
        columns = slice(None) if whole else slice(recipe.columns.start, recipe.columns.stop)
        row_spec = RowSpec(recipe.scale, recipe.cap, **spec)
        return Job(self.projection, rows, targets, row_spec, self.options.chunk_tokens, columns=columns)

    def argmax(self, recipe: Recipe, dim: int | None = None, keepdim: bool = False, **other: Any) -> Tensor | None:
        dim = other.pop("axis", dim)
        if other or dim not in (recipe.axis, recipe.axis - recipe.rows.ndim):
            return None
        rows = recipe.rows.flatten()
        best = chunked_argmax(self._job(recipe, rows, rows), self.hidden.flatten(0, -2), self.weights)
        best = best.view(recipe.rows.shape).to(recipe.device)
        return best if keepdim else best.squeeze(recipe.axis)

    def cross_entropy(
        self,
        recipe: Recipe,
        anchor: Callable[[], Any],
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        """`F.cross_entropy` on the recipe's logits, or None for a form of it that needs real ones."""
        understood = (
            recipe.axis == 1
            and target.dtype == torch.long
            and target.shape == recipe.rows.squeeze(1).shape
            and size_average is None
            and reduce is None
            and 0 <= label_smoothing <= 1
            and reduction in (("mean", "sum") if self.projection.replay else ("mean", "sum", "none"))
            and (weight is None or (weight.shape == (len(recipe.columns),) and not weight.requires_grad))
        )
        if not understood:
            return None
        options, device = self.options, self.hidden.device
        target = target.to(device)
        weight = None if weight is None else weight.to(device, wide_dtype(self.projection.dtype))
        positions, valid = supervised(target, len(recipe.columns), ignore_index, options.at_most)
        targets = target.flatten()[positions]
        job = self._job(
            recipe,
            recipe.rows.flatten()[positions],
            targets if valid is None else targets * valid,
            smoothing=label_smoothing,
            class_weight=weight,
            statistics=options.on_statistics is not None,
        )
        job.valid, job.by_confidence = valid, options.by_confidence
        link = anchor() if torch.is_grad_enabled() else None
        with torch.set_grad_enabled(link is not None):
            loss = chunked_loss(job, self.hidden.flatten(0, -2), self.weights, reduction == "none", link)

        counted = torch.ones_like(targets, dtype=torch.bool) if valid is None else valid
        if options.on_statistics is not None:
            assert job.result is not None and job.result.entropy is not None
            hits = (job.result.argmax == job.targets) & counted
            options.on_statistics((job.result.entropy * counted).sum(), hits.sum())
        if reduction == "none":
            loss = loss.new_zeros(target.numel()).index_copy(0, positions, loss).view(target.shape)
        elif reduction == "mean":
            loss = loss / (counted if weight is None else weight[job.targets] * counted).sum()
        return loss.to(recipe.device)
