"""One call of the head, kept unevaluated, and the cross-entropy and argmax that can be computed from it in chunks.

Views
    What has been done to lazy logits since the head, in the form that the chunked loss can run. Reshapes and slices act
    on `rows`, an index into the hidden states shaped like the logits with a vocabulary of one. Scalar products and one
    tanh fold into a `RowSpec`. Each rule returns None for a call it does not fully understand.
"""

import weakref
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..core import IGNORE
from ..ops.tensors import Context, differentiated, wide_dtype
from ..ops.torch_kernels import RowSpec
from ..ops.twins import unwatched
from ..saving import Record, Switch
from .chunked import LossInputs, Projection, Weights, chunked_argmax, chunked_loss

TOKEN_MEAN = "lean_trainer: mean over this many targets"  # a key in the metadata of a loss's autograd node


def check_labels(labels: Tensor, vocab: int, ignore_index: int = IGNORE) -> None:
    """Raise here what would otherwise be a device-side assert. Reads the labels on the host."""
    bad = (labels != ignore_index) & ((labels < 0) | (labels >= vocab))
    if bad.any():
        place = bad.nonzero()[0].tolist()
        where = f"row {place[0]}" + (f", position {', '.join(map(str, place[1:]))}" if place[1:] else "")
        raise ValueError(
            f"Label {labels[tuple(place)].item()} at {where} is outside the vocabulary of {vocab}. Mask a label with "
            f"{ignore_index}; after adding tokens, call model.resize_token_embeddings(len(tokenizer))."
        )


def supervised(labels: Tensor, vocab: int, ignore_index: int, num_targets: int | None) -> tuple[Tensor, Tensor | None]:
    """The flat positions to score, and which of them really have a label (None: all).

    Without `num_targets` this waits for the device once. With it nothing waits: the caller has counted and checked
    the labels on the host, and exactly that many positions come back.
    """
    if num_targets is None:
        host = labels.cpu()
        check_labels(host, vocab, ignore_index)
        return (host.flatten() != ignore_index).nonzero()[:, 0].to(labels.device), None
    ignored = labels.flatten() == ignore_index
    problem = "The model's loss has more targets than the batch has labels."
    compat.assert_without_waiting((~ignored).sum() <= num_targets, problem)
    positions = ignored.to(torch.uint8).argsort(stable=True)[:num_targets]
    return positions, ~ignored[positions]


@dataclass(frozen=True)
class LogitsView:
    rows: Tensor
    columns: range
    axis: int  # where the vocabulary is
    dtype: torch.dtype
    device: torch.device
    scale: float = 1.0
    cap: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape[: self.axis], len(self.columns), *self.rows.shape[self.axis + 1 :])

    @property
    def vocab_is_last(self) -> bool:
        return self.axis == self.rows.ndim - 1

    def after(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "LogitsView | None":
        """The view of `logits.<name>(*args, **kwargs)`."""
        rule = _RULES.get(name)
        if rule is None or "out" in kwargs:
            return None
        return rule(self, name, args, kwargs)


def _unchanged(view: LogitsView, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LogitsView | None:
    return view


def _cast(view: LogitsView, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LogitsView | None:
    if name == "to":
        if "copy" in kwargs:
            return None
        device, dtype, *_ = compat.parse_to(*args, **kwargs)
    else:
        device, dtype = None, {"float": torch.float32, "bfloat16": torch.bfloat16, "half": torch.float16}[name]
    if dtype is not None and (not dtype.is_floating_point or dtype.itemsize not in (2, 4)) and dtype != view.dtype:
        return None
    if device is not None and device.index is None and device.type == view.device.type:
        device = view.device
    return replace(view, dtype=dtype or view.dtype, device=device or view.device)


def _reshape(view: LogitsView, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LogitsView | None:
    if not view.vocab_is_last or any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        return None
    meta = torch.empty(view.shape, device="meta")
    shape = getattr(meta, name)(*args, **kwargs).shape
    if len(shape) < 2 or shape[-1] != len(view.columns):
        return None
    return replace(view, rows=view.rows.reshape(*shape[:-1], 1), axis=len(shape) - 1)


def _permute(view: LogitsView, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LogitsView | None:
    marker = torch.empty([2 if dim == view.axis else 1 for dim in range(view.rows.ndim)], device="meta")
    axis = getattr(marker, name)(*args, **kwargs).shape.index(2)
    return replace(view, rows=getattr(view.rows, name)(*args, **kwargs), axis=axis)


def _index(view: LogitsView, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LogitsView | None:
    index = args[0] if isinstance(args[0], tuple) else (args[0],)
    known = all(type(part) in (int, slice, Tensor) or part is Ellipsis for part in index)
    if not known or not view.vocab_is_last:
        return None
    used = sum(p.ndim if isinstance(p, Tensor) and p.dtype == torch.bool else p is not Ellipsis for p in index)
    columns = view.columns
    if index and index[-1] is not Ellipsis and (used == view.rows.ndim or any(p is Ellipsis for p in index)):
        if not isinstance(index[-1], slice) or index[-1].step not in (None, 1):
            return None
        columns, index = columns[index[-1]], (*index[:-1], slice(None))
    elif used >= view.rows.ndim:
        return None
    rows = view.rows[tuple(p.to(view.rows.device) if isinstance(p, Tensor) else p for p in index)]
    if not columns:
        return None
    return replace(view, rows=rows, columns=columns, axis=rows.ndim - 1)


def _scale(view: LogitsView, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LogitsView | None:
    if kwargs or len(args) != 1 or not isinstance(args[0], int | float) or args[0] == 0:
        return None
    factor = args[0] if "mul" in name else 1 / args[0]
    if view.cap is None:
        return replace(view, scale=view.scale * factor)
    return replace(view, cap=view.cap * factor)


def _tanh(view: LogitsView, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LogitsView | None:
    if view.cap is not None:
        return None
    return replace(view, cap=1.0)


_RULES: dict[str, Callable[[LogitsView, str, Any, Any], LogitsView | None]] = {
    **dict.fromkeys(["contiguous", "detach", "clone"], _unchanged),
    **dict.fromkeys(["to", "float", "bfloat16", "half"], _cast),
    **dict.fromkeys(["view", "reshape", "flatten"], _reshape),
    **dict.fromkeys(["transpose", "permute"], _permute),
    **dict.fromkeys(["mul", "__mul__", "__rmul__", "div", "__truediv__"], _scale),
    "__getitem__": _index,
    "tanh": _tanh,
}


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
    living: MutableMapping[int, Any] = field(default_factory=weakref.WeakValueDictionary)  # lazy tensors, by their age
    has_fused_loss: bool = False  # whose gradient goes around the logits
    wants_dense_gradient: bool = False  # so it has to go through them after all

    def zero_like(self, view: LogitsView) -> Tensor:
        return self.zero.view(view.dtype)[0].expand(view.shape)

    def dense(self) -> Tensor:
        return self.projection.dense(self.hidden, self.weights)

    def _inputs(self, view: LogitsView, rows: Tensor, targets: Tensor, **spec: Any) -> LossInputs:
        whole = len(view.columns) == self.projection.vocab
        columns = slice(None) if whole else slice(view.columns.start, view.columns.stop)
        self.options.record.counts.loss_calls += 1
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
        if keepdim:
            return best
        return best.squeeze(view.axis)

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
        if weight is not None:
            weight = weight.to(target.device, wide_dtype(self.projection.dtype))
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
        options.record.counts.logit_rows += len(rows)

        if counts is None:
            counts = torch.ones_like(targets)
        if terms.reduction == "none":
            loss = loss.new_zeros(target.numel()).index_copy(0, positions, loss).view(target.shape)
        elif terms.reduction == "mean" and not number:
            loss = loss + torch.nan  # torch's mean over no targets, whose gradient is zero
        elif terms.reduction == "mean":
            loss = loss / (counts if weight is None else weight[inputs.targets] * counts).sum()
        if terms.reduction == "mean" and weight is None:
            mark_token_mean(loss, number)
        if each.entropy is None or not terms.statistics:
            return CrossEntropy(loss)
        return CrossEntropy(loss, (each.entropy * counts).sum(), ((each.argmax == inputs.targets) * counts).sum())


class Recipe(NamedTuple):
    """How a lazy tensor's real values are made. It holds no lazy tensor, so a node of the graph may keep it."""

    function: Callable[..., Tensor]
    operands: tuple[Any, ...]  # recipes, and real tensors

    def dense(self) -> Tensor:
        """A recipe may be deeper than Python's stack."""
        values: dict[int, Tensor] = {}
        pending = [self]
        while pending:
            operands = pending[-1].operands
            if missing := [each for each in operands if isinstance(each, Recipe) and id(each) not in values]:
                pending.append(missing[0])
            else:
                recipe = pending.pop()
                values[id(recipe)] = recipe.function(*(values.get(id(each), each) for each in operands))
        return values[id(self)]

    def gradients(self, gradient: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        """The operands' gradients, given that of the result."""
        values = [each.dense() if isinstance(each, Recipe) else each for each in self.operands]
        values = [each.requires_grad_() if need else each.detach() for each, need in zip(values, needs, strict=True)]
        return differentiated(self.function, values, gradient)


def applied(func: Callable[..., Tensor], args: Sequence[object], kwargs: dict[str, object]) -> Callable[..., Tensor]:
    return lambda tensor: func(tensor, *args, **kwargs)


class Reveal(torch.autograd.Function):
    """Real values whose gradient flows into the lazy tensor, and so through whatever hangs on it."""

    @staticmethod
    def forward(ctx: Context, lazy: Tensor, build: Callable[[], Tensor]) -> Tensor:
        return build().data

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Touch(torch.autograd.Function):
    """Real values that also wake a wrapper's hook on their lazy twin."""

    @staticmethod
    def forward(ctx: Context, value: Tensor, logits: Tensor, zero: Tensor | None) -> Tensor:
        ctx.zero = zero
        return value.data

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return gradient, ctx.zero, None
