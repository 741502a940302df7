"""Cross-entropy through a head, one chunk of tokens at a time.

Holds one (chunk, vocab) buffer where the plain loss holds (tokens, vocab) three times over.
The gradients of a sum are made in the forward pass, so the head's matmul is never repeated. Per-token losses
cannot know their weights yet, and repeat it in backward.

Scale last
    Gradients are stored unnormalised and multiplied in fp32 by what arrives in backward. Dividing by the token
    count first would flush most of them to zero in fp16, before the loss scale could lift them.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..precision import autocast, wide_dtype
from .kernels import row_step
from .projection import Projection, Weights
from .rows import RowResult, RowSpec, block_rows

MIN_CHUNK_TOKENS = 32


def default_chunk_tokens(vocab: int, dtype: torch.dtype, device: torch.device) -> int:
    """Rows per chunk, from the shapes alone: enough to run the matmuls at full rate, whatever memory is free."""
    room, fewest, most = (40 << 20, 128, 1024) if device.type == "cpu" else (512 << 20, 512, 8192)
    return min(most, max(fewest, room // (vocab * dtype.itemsize) // 64 * 64))


@dataclass
class Job:
    """Which rows of the hidden states to score against which targets, and how."""

    projection: Projection
    rows: Tensor
    targets: Tensor
    spec: RowSpec = field(default_factory=RowSpec)
    chunk_tokens: int | None = None
    valid: Tensor | None = None  # False where a row is there only to keep the shapes known to the host
    columns: slice = field(default_factory=lambda: slice(None))
    by_confidence: bool = False  # weigh each token by its own detached probability
    result: RowResult | None = None  # filled by the forward pass

    def chunks(self) -> list[slice]:
        """Equal parts, so that no last chunk of a few rows pays for reading the whole head."""
        most = self.chunk_tokens or default_chunk_tokens(self.projection.vocab, self.projection.dtype, self.rows.device)
        count = -(-len(self.rows) // most)
        size = min(most, -(-len(self.rows) // max(count, 1) // 16) * 16)
        return [slice(start, start + size) for start in range(0, len(self.rows), max(size, 1))]


def chunked_loss(job: Job, hidden: Tensor, weights: Weights, per_token: bool, anchor: Any = None) -> Tensor:
    """The sum of the job's losses, or each of them. `anchor` is a pair: a tensor, and the gradient to send it."""
    tensor, gradient = anchor or (None, None)
    eager = torch.is_grad_enabled() and not per_token
    return _ChunkedLoss.apply(job, per_token, eager, gradient, tensor, hidden, *weights)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, job: Job, per_token: bool, eager: bool, anchor_gradient: Any, anchor: Any, *operands: Any
    ) -> Tensor:
        ctx.job, ctx.anchor_gradient = job, anchor_gradient
        ctx.save_for_backward(*operands)
        needs = [eager and need for need in ctx.needs_input_grad[5:]]
        job.result, gradients, gain = _sweep(job, operands, needs, None)
        ctx.ready = (gradients, gain) if eager else None
        return job.result.loss.clone() if per_token else job.result.loss.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        job, operands = ctx.job, ctx.saved_tensors
        if ctx.ready is not None:  # scaled in place, so a second backward computes them again
            (gradients, gain), ctx.ready = ctx.ready, None
        else:
            per_row = None
            if upstream.ndim and len(upstream):
                largest = upstream.abs().max().clamp(min=torch.finfo(upstream.dtype).tiny)
                per_row, upstream = upstream / largest, largest
            _, gradients, gain = _sweep(job, operands, ctx.needs_input_grad[5:], per_row)
        factor = upstream.sum() * (job.spec.slope / gain)
        scaled = (
            None if g is None else _scale_(g, factor).to(x.dtype) for g, x in zip(gradients, operands, strict=True)
        )
        return None, None, None, None, ctx.anchor_gradient, *scaled


def _scale_(tensor: Tensor, factor: Tensor) -> Tensor:
    """See "Scale last". A factor with no dimensions would be rounded to the tensor's dtype on a GPU."""
    if tensor.dtype == factor.dtype:
        return tensor.mul_(factor)
    for block in tensor.split(block_rows(tensor.shape[-1], tensor.device)):
        block.mul_(factor.view(1))
    return tensor


def _sweep(job: Job, operands: Any, needs: Any, per_row: Tensor | None) -> tuple[RowResult, list[Tensor | None], float]:
    """One pass over the chunks. Returns the losses, the operands' gradients, and the gain that those carry."""
    hidden, *weights = operands
    chunks, differentiable = job.chunks(), any(needs)
    head = job.projection.start(weights, needs[1:], len(job.rows[chunks[0]]) if chunks else 0)
    gain = head.gain if job.spec.class_weight is None else 1.0
    hidden_gradient = torch.zeros_like(hidden) if needs[0] else None
    loss, entropy = hidden.new_zeros((2, len(job.rows)), dtype=wide_dtype(job.projection.dtype))
    argmax = torch.zeros_like(job.targets)
    with autocast(hidden.device, None):
        for chunk in chunks:
            logits = head.logits(hidden.index_select(0, job.rows[chunk]), differentiable)
            result = row_step(logits[:, job.columns], job.targets[chunk], job.spec, gain if differentiable else None)
            own = _own_weights(job, chunk, result.loss)
            loss[chunk] = result.loss if own is None else result.loss * own
            if result.entropy is not None and result.argmax is not None:
                entropy[chunk], argmax[chunk] = result.entropy, result.argmax
            if not differentiable:
                continue
            if per_row is not None:
                own = per_row[chunk] if own is None else own * per_row[chunk]
            _zero_outside_(logits, job.columns)
            part = head.backward(logits, None if own is None else own[:, None], needs[0])
            if hidden_gradient is not None and part is not None:
                hidden_gradient.index_add_(0, job.rows[chunk], part.to(hidden.dtype))
    return RowResult(loss, entropy, argmax), [hidden_gradient, *head.sums], gain


def _own_weights(job: Job, chunk: slice, loss: Tensor) -> Tensor | None:
    weights = loss.neg().exp() if job.by_confidence else None
    if job.valid is None:
        return weights
    return job.valid[chunk].to(loss.dtype) if weights is None else weights * job.valid[chunk]


def _zero_outside_(gradient: Tensor, columns: slice) -> None:
    if columns != slice(None):
        start, stop, _ = columns.indices(gradient.shape[1])
        gradient[:, :start] = 0
        gradient[:, stop:] = 0


def chunked_argmax(job: Job, hidden: Tensor, weights: Weights) -> Tensor:
    """The best column for each of the job's rows. The job's targets are not used."""
    chunks = job.chunks()
    best = torch.empty_like(job.rows)
    with torch.no_grad(), autocast(hidden.device, None):
        head = job.projection.start(weights, [False] * len(weights), len(job.rows[chunks[0]]) if chunks else 0)
        for chunk in chunks:
            logits = head.logits(hidden.index_select(0, job.rows[chunk]), False)
            best[chunk] = job.spec.transform_(logits[:, job.columns]).argmax(1)
    return best
