"""Cross-entropy through a head, one chunk of tokens at a time.

Holds one (chunk, vocab) buffer where the plain loss holds (tokens, vocab) three times over.
The gradients are made in the forward pass, so the head's matmul is not repeated. Per-token losses cannot know their
weights yet: they keep each row's gradient apart until backward, and repeat the matmul only if the head trains.

Scale last
    Gradients are stored unnormalised and multiplied in fp32 by what arrives in backward. Dividing by the token
    count first would flush most of them to zero in fp16, before the loss scale could lift them.
    Until then every sum over rows is kept in fp32, as no loss scale could save one that has overflowed. A head that
    is replayed in fp16 makes such sums itself, so it waits for backward and gets the true gradient of its logits.

The head as the chunked loss sees it: hidden states to logits, and a chunk's gradient back again. `LinearPass` does the
three matmuls by hand in one reused buffer. `ReplayPass` runs any other head's own forward on each chunk and asks
autograd. Both sum the head's gradients in fp32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..ops.kernel_choice import row_step
from ..ops.matmul import add_product, product
from ..ops.tensors import Context, autocast, differentiated, wide_dtype
from ..ops.torch_kernels import RowResult, RowSpec, block_rows

Weights = Sequence[Tensor | None]
Replay = Callable[[Tensor, Weights], Tensor]
MIN_CHUNK_TOKENS = 32
# Unnormalised gradients lie in [-1, 1], and most are far below fp16's smallest normal number.
_FP16_GAIN = 256.0


@dataclass(frozen=True)
class Projection:
    """A head. Without `replay` its weights are (weight, bias); with it, whatever `replay` takes."""

    vocab: int
    dtype: torch.dtype
    replay: Replay | None = None
    replays_in_fp16: bool = False  # so it sums the gradients of a chunk's rows in fp16, whatever its output is

    def dense(self, hidden: Tensor, weights: Weights) -> Tensor:
        """All the logits, by ordinary differentiable operations."""
        if self.replay is not None:
            return self.replay(hidden, weights)
        operands = [None if tensor is None else tensor.to(self.dtype) for tensor in (hidden, *weights)]
        with autocast(hidden.device, None):
            return torch.nn.functional.linear(*operands)  # type: ignore[arg-type]

    def dense_backward(self, gradient: Tensor, operands: Weights, needs: Sequence[bool]) -> list[Tensor | None]:
        """The gradients of (hidden, *weights), given that of all the logits."""
        if torch.is_grad_enabled():
            return differentiated(lambda hidden, *weights: self.dense(hidden, weights), operands, gradient)
        hidden, *weights = operands
        assert hidden is not None
        gradient = gradient.reshape(-1, self.vocab)
        if self.replay is None:
            head: LinearPass | ReplayPass = LinearPass(weights, _sums(weights, needs[1:]), self.dtype, 0)
            head.hidden = hidden.flatten(0, -2).to(self.dtype)
        else:
            head = ReplayPass(weights, _sums(weights, needs[1:]), self.replay)
            head.logits(hidden.flatten(0, -2), True)
        with autocast(hidden.device, None):
            part = head.backward(gradient, None, needs[0])
        return [None if part is None else part.view(hidden.shape), *head.sums]

    def start(self, weights: Weights, needs: Sequence[bool], rows: int) -> "LinearPass | ReplayPass":
        """Begin a pass over chunks of at most `rows`. `needs` says which weights want a gradient."""
        if self.replay is None:
            return LinearPass(weights, _sums(weights, needs), self.dtype, rows)
        return ReplayPass(weights, _sums(weights, needs), self.replay)


def _sums(weights: Weights, needs: Sequence[bool]) -> list[Tensor | None]:
    return [
        torch.zeros_like(weight, dtype=wide_dtype(weight.dtype)) if need and weight is not None else None
        for weight, need in zip(weights, needs, strict=True)
    ]


class LinearPass:
    def __init__(self, weights: Weights, sums: list[Tensor | None], dtype: torch.dtype, rows: int) -> None:
        weight, bias = weights
        assert weight is not None
        self.weight = weight.detach().to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self.sums = sums
        self.buffer = self.weight.new_empty(rows, len(weight))

    def logits(self, hidden: Tensor, differentiable: bool) -> Tensor:
        self.hidden = hidden.to(self.weight.dtype)
        return product(self.hidden, self.weight.T, start=self.bias, room=self.buffer[: len(hidden)])

    def backward(self, gradient: Tensor, row_weights: Tensor | None, want_hidden: bool) -> Tensor | None:
        """Add the chunk to `sums` and return its hidden states' gradient, with each row times its weight."""
        weight_sum, bias_sum = self.sums
        if weight_sum is not None:
            hidden = self.hidden if row_weights is None else (self.hidden * row_weights).to(gradient.dtype)
            add_product(weight_sum, gradient.T, hidden)
        if bias_sum is not None:
            ones = torch.ones_like(gradient[:, :1]) if row_weights is None else row_weights.to(gradient.dtype)
            add_product(bias_sum[:, None], gradient.T, ones)
        if not want_hidden:
            return None
        part = product(gradient, self.weight)
        if row_weights is None:
            return part
        return part * row_weights


class ReplayPass:
    def __init__(self, weights: Weights, sums: list[Tensor | None], replay: Replay) -> None:
        self.weights = [
            None if weight is None else weight.detach().requires_grad_(total is not None)
            for weight, total in zip(weights, sums, strict=True)
        ]
        self.sums = sums
        self.replay = replay

    def logits(self, hidden: Tensor, differentiable: bool) -> Tensor:
        self.hidden = hidden.detach().requires_grad_(differentiable)
        with torch.set_grad_enabled(differentiable):
            self.output = self.replay(self.hidden, self.weights)
        return self.output.detach().clone(memory_format=torch.contiguous_format)  # the head may have saved its output

    def backward(self, gradient: Tensor, row_weights: Tensor | None, want_hidden: bool) -> Tensor | None:
        trained = [index for index, weight in enumerate(self.weights) if weight is not None and weight.requires_grad]
        if row_weights is not None:
            gradient.mul_(row_weights)
        inputs: list[Any] = [self.hidden, *(self.weights[index] for index in trained)]
        hidden, *parts = torch.autograd.grad(self.output, inputs, gradient, allow_unused=True)
        del self.output
        for index, part in zip(trained, parts, strict=True):
            total = self.sums[index]
            # A weight that the head does not use gets no gradient. With zeros, an optimizer would still move it.
            self.sums[index] = None if total is None or part is None else total.add_(part)
        return hidden if want_hidden else None


def default_chunk_tokens(vocab: int, dtype: torch.dtype, device: torch.device) -> int:
    """Rows per chunk, from the shapes alone: enough to run the matmuls at full rate, whatever memory is free."""
    room, fewest, most = (40 << 20, 128, 1024) if device.type == "cpu" else (512 << 20, 512, 8192)
    return min(most, max(fewest, room // (vocab * dtype.itemsize) // 64 * 64))


@dataclass(frozen=True)
class LossInputs:
    """Which rows of the hidden states to score against which targets, and how."""

    projection: Projection
    rows: Tensor
    targets: Tensor
    spec: RowSpec = field(default_factory=RowSpec)
    chunk_tokens: int | None = None
    counts: Tensor | None = None  # how often each row counts; 0 if it only keeps the shapes known to the host
    is_eager: bool = True  # it may make its gradients in the forward pass
    is_shared: bool = False  # a row may stand for many sequences, or come many times
    columns: slice = field(default_factory=lambda: slice(None))
    dft_weighting: bool = False  # weigh each token by its own detached probability

    @property
    def gain(self) -> float:
        """What the row step multiplies the gradient of the logits by."""
        if self.projection.dtype == torch.float16 and self.spec.class_weight is None:
            return _FP16_GAIN
        return 1.0

    def chunks(self) -> list[slice]:
        """Equal parts, so that no last chunk of a few rows pays for reading the whole head."""
        most = self.chunk_tokens or default_chunk_tokens(self.projection.vocab, self.projection.dtype, self.rows.device)
        count = -(-len(self.rows) // most)
        size = min(most, -(-len(self.rows) // max(count, 1) // 16) * 16)
        return [slice(start, start + size) for start in range(0, len(self.rows), max(size, 1))]


def chunked_loss(
    inputs: LossInputs,
    hidden: Tensor,
    weights: Weights,
    per_token: bool,
    anchor: tuple[Tensor, Tensor | None] | None = None,
) -> tuple[Tensor, RowResult]:
    """The sum of the losses or each of them, and the rows' statistics.

    `anchor` is a pair: a tensor, and the gradient to send it.
    """
    tensor, gradient = anchor or (None, None)
    trains_head = any(weight is not None and weight.requires_grad for weight in weights)
    must_wait = inputs.projection.replays_in_fp16 or (per_token and trains_head)
    eager = inputs.is_eager and torch.is_grad_enabled() and not must_wait
    loss, *statistics = _ChunkedLoss.apply(inputs, per_token, eager, gradient, tensor, hidden, *weights)
    return loss, RowResult(loss, *statistics)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        inputs: LossInputs,
        per_token: bool,
        eager: bool,
        anchor_gradient: Tensor | None,
        anchor: tuple[Tensor, Tensor | None] | None,
        *operands: Any,
    ) -> tuple[Any, ...]:
        ctx.inputs, ctx.anchor_gradient = inputs, anchor_gradient
        ctx.save_for_backward(*operands)
        needs = [eager and need for need in ctx.needs_input_grad[5:]]
        per_row, factor = _within_one(inputs, None) if eager else (None, None)
        ctx.rows_apart = per_token and eager
        result, gradients = _sweep(inputs, operands, needs, per_row, ctx.rows_apart)
        ctx.ready = (gradients, factor) if eager else None
        ctx.mark_non_differentiable(result.entropy, result.argmax)
        return result.loss if per_token else result.loss.sum(), result.entropy, result.argmax

    @staticmethod
    def backward(ctx: Context, upstream: Tensor, *_: object) -> tuple[Tensor | None, ...]:
        inputs, operands, needs = ctx.inputs, ctx.saved_tensors, ctx.needs_input_grad[5:]
        if torch.is_grad_enabled():
            parts = differentiated(partial(_dense_losses, inputs), operands, upstream.expand(len(inputs.rows)))
            return None, None, None, None, ctx.anchor_gradient, *parts
        upstream = upstream * (inputs.spec.slope / inputs.gain)
        if ctx.ready is not None:
            gradients, factor = ctx.ready
            ctx.ready = None  # they are scaled in place, so a second backward computes them again
            factor = upstream if factor is None else upstream * factor
            if ctx.rows_apart and gradients[0] is not None:
                gradients[0] = _weighted_sum(inputs, operands[0], gradients[0], factor)
                factor = None
        else:
            per_row, factor = upstream.expand(len(inputs.rows)), None
            if not inputs.projection.replays_in_fp16:
                per_row, factor = _within_one(inputs, per_row)
            gradients = _sweep(inputs, operands, needs, per_row)[1]
        scaled = (
            None if g is None else _scale_(g, factor).to(x.dtype) for g, x in zip(gradients, operands, strict=True)
        )
        return None, None, None, None, ctx.anchor_gradient, *scaled


def _within_one(inputs: LossInputs, per_row: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Split the rows' weights into ones that, times the counts, are safe in half precision, and a common factor."""
    counts = inputs.counts if inputs.is_shared and inputs.projection.dtype == torch.float16 else None
    if per_row is None and counts is not None:
        per_row = torch.ones_like(counts, dtype=torch.float32)
    if per_row is None or not len(per_row):
        return None, None
    weights = per_row if counts is None else per_row * counts
    largest = weights.abs().max().clamp(min=torch.finfo(weights.dtype).tiny)
    return per_row / largest, largest


def _dense_losses(inputs: LossInputs, hidden: Tensor, *weights: Tensor | None) -> Tensor:
    """For `create_graph=True`: the same losses by ordinary operations, which hold all the targets' logits."""
    spec = inputs.spec
    logits = inputs.projection.dense(hidden[inputs.rows], weights)[:, inputs.columns]
    logits = logits.to(wide_dtype(logits.dtype)) * spec.scale
    if spec.cap is not None:
        logits = logits.tanh() * spec.cap
    losses = F.cross_entropy(
        logits, inputs.targets, spec.class_weight, reduction="none", label_smoothing=spec.smoothing
    )
    own = _own_weights(inputs, slice(None), losses.detach())
    if own is None:
        return losses
    return losses * own


def _scale_(tensor: Tensor, factor: Tensor | None) -> Tensor:
    """See "Scale last". A factor with no dimensions would be rounded to the tensor's dtype on a GPU."""
    if factor is None:
        return tensor
    if tensor.dtype == factor.dtype:
        return tensor.mul_(factor)
    for block in tensor.split(block_rows(tensor.shape[-1], tensor.device)):
        block.mul_(factor.view(1))
    return tensor


def _sum_dtype(inputs: LossInputs, hidden: Tensor) -> torch.dtype:
    if inputs.is_shared or hidden.dtype == torch.float16:
        return wide_dtype(hidden.dtype)
    return hidden.dtype


def _weighted_sum(inputs: LossInputs, hidden: Tensor, of_rows: Tensor, weights: Tensor) -> Tensor:
    """The gradient of the hidden states, from each row's own gradient and its weight."""
    total = torch.zeros_like(hidden, dtype=_sum_dtype(inputs, hidden))
    step = block_rows(hidden.shape[-1], hidden.device)
    for rows, part, weight in zip(inputs.rows.split(step), of_rows.split(step), weights.split(step), strict=True):
        total.index_add_(0, rows, (part * weight[:, None]).to(total.dtype))
    return total


def _sweep(
    inputs: LossInputs, operands: Any, needs: Sequence[bool], per_row: Tensor | None, rows_apart: bool = False
) -> tuple[RowResult, list[Tensor | None]]:
    """One pass over the chunks. Returns the losses, and the operands' gradients times the inputs' gain.

    With `rows_apart`, the hidden states' gradient has a row for each of the inputs' rows, in their order.
    """
    hidden, *weights = operands
    chunks, differentiable = inputs.chunks(), any(needs)
    head = inputs.projection.start(weights, needs[1:], len(inputs.rows[chunks[0]]) if chunks else 0)
    places = torch.arange(len(inputs.rows), device=inputs.rows.device) if rows_apart else inputs.rows
    shape = len(places if rows_apart else hidden), hidden.shape[-1]
    hidden_gradient = hidden.new_zeros(shape, dtype=_sum_dtype(inputs, hidden)) if needs[0] else None
    gain = inputs.gain if differentiable else None
    loss, entropy = (hidden.new_zeros(len(inputs.rows), dtype=wide_dtype(inputs.projection.dtype)) for _ in range(2))
    argmax = torch.zeros_like(inputs.targets)
    with autocast(hidden.device, None):
        for chunk in chunks:
            logits = head.logits(hidden.index_select(0, inputs.rows[chunk]), differentiable)
            result = row_step(logits[:, inputs.columns], inputs.targets[chunk], inputs.spec, gain)
            own = _own_weights(inputs, chunk, result.loss)
            loss[chunk] = result.loss if own is None else result.loss * own
            if result.entropy is not None and result.argmax is not None:
                entropy[chunk], argmax[chunk] = result.entropy, result.argmax
            if per_row is not None:
                own = per_row[chunk] if own is None else own * per_row[chunk]
            if differentiable:
                _zero_outside_(logits, inputs.columns)
                part = head.backward(logits, None if own is None else own[:, None], needs[0])
                if hidden_gradient is not None and part is not None:
                    hidden_gradient.index_add_(0, places[chunk], part.to(hidden_gradient.dtype))
            del logits  # or two chunks would be held at once where each is a new tensor
    return RowResult(loss, entropy, argmax), [hidden_gradient, *head.sums]


def _own_weights(inputs: LossInputs, chunk: slice, loss: Tensor) -> Tensor | None:
    weights = loss.neg().exp() if inputs.dft_weighting else None
    if inputs.counts is None:
        return weights
    if weights is None:
        return inputs.counts[chunk].to(loss.dtype)
    return weights * inputs.counts[chunk]


def _zero_outside_(gradient: Tensor, columns: slice) -> None:
    if columns != slice(None):
        start, stop, _ = columns.indices(gradient.shape[1])
        gradient[:, :start] = 0
        gradient[:, stop:] = 0


def chunked_argmax(inputs: LossInputs, hidden: Tensor, weights: Weights) -> Tensor:
    """The best column for each of the inputs' rows. The inputs' targets are not used."""
    chunks = inputs.chunks()
    best = torch.empty_like(inputs.rows)
    with torch.no_grad(), autocast(hidden.device, None):
        head = inputs.projection.start(weights, [False] * len(weights), len(inputs.rows[chunks[0]]) if chunks else 0)
        for chunk in chunks:
            logits = head.logits(hidden.index_select(0, inputs.rows[chunk]), False)
            best[chunk] = inputs.spec.transform_(logits[:, inputs.columns]).argmax(1)
    return best
