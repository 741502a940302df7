"""One call of the head, kept unevaluated, and the cross-entropy and argmax that can be computed from it in chunks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import Record
from ..ops.cross_entropy import RowSpec
from ..utils.fallback import Switch
from ..utils.precision import wide_dtype
from ..utils.twins import unwatched
from .chunked import LossInputs, chunked_argmax, chunked_loss
from .projection import Projection, Weights
from .targets import IGNORE, supervised
from .view import LogitsView

TOKEN_MEAN = "lean_trainer: mean over this many targets"  # a key in the metadata of a loss's autograd node


@dataclass(frozen=True)
class LossOptions:
    chunk_tokens: int | None = None
    num_targets: int | None = None  # where the host has already counted and checked the labels
    repeats: Tensor | None = None  # of the first targets; the others are copies of these, and need no logits
    replay: bool = False  # whether a head that is not plainly linear may be run again on each chunk
    record: Record = field(default_factory=Record)
    eager_calls: list[int] = field(default_factory=list)  # the ids of the head calls whose loss holds gradients

    def note_dense(self, reason: str) -> None:
        self.record.fallbacks.setdefault(Switch.FUSED_LOSS, reason)


class CrossEntropy(NamedTuple):
    loss: Tensor
    entropy: Tensor | None = None  # summed over the targets
    hits: Tensor | None = None  # targets that are the most likely token


class Terms(NamedTuple):
    """What defines a cross-entropy, beside the logits and the targets."""

    class_weight: Tensor | None = None
    ignore_index: int = IGNORE
    reduction: str = "mean"
    smoothing: float = 0.0
    dft_weighting: bool = False
    statistics: bool = False


def mark_token_mean(loss: Tensor, targets: Tensor | int) -> None:
    node: Any = loss.grad_fn
    if node is not None:
        node.metadata[TOKEN_MEAN] = targets


@dataclass(eq=False)
class HeadCall:
    projection: Projection
    hidden: Tensor
    weights: Weights
    options: LossOptions
    zero: Tensor
    living: list[Any] = field(default_factory=list)  # weak references to the lazy logits made from this call
    has_fused_loss: bool = False  # whose gradient goes around the logits
    wants_dense_gradient: bool = False  # so it has to go through them after all

    def zero_like(self, view: LogitsView) -> Tensor:
        return self.zero.view(view.dtype)[0].expand(view.shape)

    def dense(self, chain: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
        logits = self.projection.dense(self.hidden, self.weights)
        for operation in chain:
            logits = operation(logits)
        return logits

    def _inputs(self, view: LogitsView, rows: Tensor, targets: Tensor, **spec: Any) -> LossInputs:
        whole = len(view.columns) == self.projection.vocab
        columns = slice(None) if whole else slice(view.columns.start, view.columns.stop)
        self.options.record.counts["fused loss calls"] += 1
        row_spec = RowSpec(view.scale, view.cap, **spec)
        return LossInputs(self.projection, rows, targets, row_spec, self.options.chunk_tokens, columns=columns)

    def argmax(self, view: LogitsView, dim: int | None = None, keepdim: bool = False, **other: Any) -> Tensor | None:
        dim = other.pop("axis", dim)
        if other or dim not in (view.axis, view.axis - view.rows.ndim):
            return None
        with unwatched() as watch:
            rows, hidden = view.rows.flatten(), self.hidden.flatten(0, -2)
            best = chunked_argmax(self._inputs(view, rows, rows), hidden, self.weights)
            if watch is not None:
                watch.require_equal(rows)
                moved = watch.moved(self.hidden).any(-1).flatten()[rows]
                watch.set_twin(best, (best + moved) % len(view.columns))
        best = best.view(view.rows.shape).to(view.device)
        return best if keepdim else best.squeeze(view.axis)

    def understands(self, view: LogitsView, target: Tensor, terms: Terms) -> bool:
        """Whether the chunked loss covers this form of `F.cross_entropy`."""
        weight = terms.class_weight
        return (
            view.axis == 1
            and target.dtype == torch.long
            and target.shape == view.rows.squeeze(1).shape
            and 0 <= terms.smoothing <= 1
            and terms.reduction in (("mean", "sum") if self.projection.replay else ("mean", "sum", "none"))
            and (weight is None or (weight.shape == (len(view.columns),) and not weight.requires_grad))
        )

    def cross_entropy(
        self, view: LogitsView, anchor: tuple[Tensor, Tensor | None] | None, target: Tensor, terms: Terms
    ) -> CrossEntropy:
        """`anchor` is the lazy logits and the gradient to send them, or None if they take no gradient."""
        target = target.to(self.hidden.device)
        with unwatched() as watch, torch.set_grad_enabled(anchor is not None):
            result = self._cross_entropy(view, anchor, target, terms)
            if watch is not None:
                watch.require_equal((view.rows, terms.class_weight))
                moved = watch.moved(self.hidden).any(-1).flatten()[view.rows.squeeze(1)]
                moved = (moved & (target != terms.ignore_index)) | watch.moved(target)
                loss = result.loss.detach()
                watch.set_twin(loss, loss + (moved if terms.reduction == "none" else moved.any()))
        return result._replace(loss=result.loss.to(view.device))

    def _may_be_eager(self) -> bool:
        """A loss that makes its gradients at once holds them until backward, so only one makes any given gradient."""
        earlier = self.options.eager_calls
        trains_head = any(weight is not None and weight.requires_grad for weight in self.weights)
        if id(self) in earlier or (earlier and trains_head):
            return False
        if torch.is_grad_enabled():
            earlier.append(id(self))
        return True

    def _cross_entropy(
        self, view: LogitsView, anchor: tuple[Tensor, Tensor | None] | None, target: Tensor, terms: Terms
    ) -> CrossEntropy:
        options, weight = self.options, terms.class_weight
        weight = None if weight is None else weight.to(target.device, wide_dtype(self.projection.dtype))
        positions, counts = supervised(target, len(view.columns), terms.ignore_index, options.num_targets)
        number = len(positions)
        if options.repeats is not None and counts is not None and terms.reduction != "none":
            positions, counts = positions[: len(options.repeats)], options.repeats.to(target.device)
        targets, rows = target.flatten()[positions], view.rows.flatten()[positions]
        spec = {"smoothing": terms.smoothing, "class_weight": weight, "statistics": terms.statistics}
        inputs = self._inputs(view, rows, targets if counts is None else targets.clamp(min=0), **spec)
        is_shared = options.repeats is not None
        inputs = replace(
            inputs, counts=counts, is_shared=is_shared, is_eager=self._may_be_eager(), dft_weighting=terms.dft_weighting
        )
        loss, each = chunked_loss(inputs, self.hidden.flatten(0, -2), self.weights, terms.reduction == "none", anchor)
        options.record.counts["rows of logits"] += len(rows)

        counts = torch.ones_like(targets) if counts is None else counts
        if terms.reduction == "none":
            loss = loss.new_zeros(target.numel()).index_copy(0, positions, loss).view(target.shape)
        elif terms.reduction == "mean":
            loss = loss / (counts if weight is None else weight[inputs.targets] * counts).sum()
            if weight is None:
                mark_token_mean(loss, number)
        if each.entropy is None or not terms.statistics:
            return CrossEntropy(loss)
        return CrossEntropy(loss, (each.entropy * counts).sum(), ((each.argmax == inputs.targets) * counts).sum())
