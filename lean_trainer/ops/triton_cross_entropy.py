"""The row step as one Triton kernel: one program a row, two passes over it, arithmetic in fp32.

The first pass keeps a running maximum and sums, the second writes the gradient over the logits.
Imported only when a chunk is on a GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .cross_entropy import RowResult, RowSpec

_MAX_BLOCK = 4096


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # The sigmoid form cancels near zero, where the series is exact to fp32.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def row_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    entropies: tl.tensor,
    argmaxes: tl.tensor,
    stride: int,
    vocab: int,
    scale: float,
    cap: float,
    smoothing: float,
    gain: float,
    CAPPED: tl.constexpr,
    SMOOTHED: tl.constexpr,
    STATISTICS: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)  # a chunk may hold more than 2**31 logits
    logits += row * stride
    target = tl.load(targets + row)
    lanes = tl.arange(0, BLOCK)

    top = tl.full((), -3e38, tl.float32)  # finite, so that a block of -inf logits gives no NaN
    mass = tl.zeros((), tl.float32)  # sum of exp(y - top)
    moment = tl.zeros((), tl.float32)  # sum of exp(y - top) * (y - top)
    total = tl.zeros((), tl.float32)  # sum of y
    chosen = tl.zeros((), tl.float32)  # y[target]
    best = tl.zeros((), tl.int32)
    for start in range(0, vocab, BLOCK):
        columns = start + lanes
        inside = columns < vocab
        y = tl.load(logits + columns, mask=inside, other=0.0).to(tl.float32) * scale
        if CAPPED:
            y = cap * _tanh(y)
        if SMOOTHED:
            total += tl.sum(y, 0)
        chosen += tl.sum(tl.where(columns == target, y, 0.0), 0)
        y = tl.where(inside, y, -float("inf"))
        new_top = tl.maximum(top, tl.max(y, 0))
        decay = tl.exp(top - new_top)
        weights = tl.exp(y - new_top)
        if STATISTICS:
            best = tl.where(new_top > top, start + tl.argmax(y, 0), best)
            moment = decay * (moment + mass * (top - new_top))
            moment += tl.sum(weights * tl.where(weights > 0, y - new_top, 0.0), 0)
        mass = mass * decay + tl.sum(weights, 0)
        top = new_top

    log_mass = tl.log(mass)
    loss = top - chosen + log_mass
    if SMOOTHED:
        loss = (1 - smoothing) * loss + smoothing * (top - total / vocab + log_mass)
    tl.store(losses + row, loss)
    if STATISTICS:
        tl.store(entropies + row, log_mass - moment / mass)
        tl.store(argmaxes + row, best.to(tl.int64))

    if GRADIENT:
        for start in range(0, vocab, BLOCK):
            columns = start + lanes
            inside = columns < vocab
            y = tl.load(logits + columns, mask=inside, other=0.0).to(tl.float32) * scale
            if CAPPED:
                squashed = _tanh(y)
                y = cap * squashed
            gradient = tl.exp(y - top - log_mass) - smoothing / vocab - tl.where(columns == target, 1 - smoothing, 0.0)
            if CAPPED:
                gradient *= 1 - squashed * squashed
            tl.store(logits + columns, (gradient * gain).to(logits.dtype.element_ty), mask=inside)


def triton_row_step(logits: Tensor, targets: Tensor, spec: RowSpec, gain: float | None) -> RowResult:
    """`torch_row_step` without class weights, for logits whose columns are adjacent."""
    rows, vocab = logits.shape
    loss, entropy = logits.new_empty((2, rows), dtype=torch.float32)
    argmax = torch.empty_like(targets)
    block = min(_MAX_BLOCK, triton.next_power_of_2(vocab))
    row_kernel[(rows,)](
        logits,
        targets.contiguous(),
        loss,
        entropy,
        argmax,
        logits.stride(0),
        vocab,
        float(spec.scale),
        float(spec.cap or 0.0),
        float(spec.smoothing),
        float(gain or 0.0),
        CAPPED=spec.cap is not None,
        SMOOTHED=spec.smoothing != 0,
        STATISTICS=spec.statistics,
        GRADIENT=gain is not None,
        BLOCK=block,
        num_warps=8 if block == _MAX_BLOCK else 4,
    )
    return RowResult(loss, entropy, argmax) if spec.statistics else RowResult(loss)
