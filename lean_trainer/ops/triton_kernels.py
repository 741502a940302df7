"""The Triton kernels, all of which compute in fp32. Importing this file needs Triton.

The row step as one Triton kernel: one program a row, two passes over it, arithmetic in fp32. The first pass keeps a
running maximum and sums, the second writes the gradient over the logits. Imported only when a chunk is on a GPU.

The gated activation as one Triton kernel in each direction, with arithmetic in fp32. Forward and backward together move
11 tensors of the wide size, where torch's operators move 19. Imported only when the tensors are on a GPU.

The rotary embedding of queries and keys as one Triton kernel, with arithmetic in fp32. One program reads a token's
angles once and rotates several of its heads. Imported only when the tensors are on a GPU.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.system import on_device_of
from .torch_kernels import Gate, Rotation, RowResult, RowSpec

_MAX_BLOCK = 4096
_MAX_GATE_BLOCK = 2048
_HEADS_IN_A_BLOCK = 8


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
    if not spec.statistics:
        return RowResult(loss)
    return RowResult(loss, entropy, argmax)


@triton.jit
def _activation(x: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope. Each activation is x times a distribution function."""
    if KIND == "silu":
        share = tl.sigmoid(x)
        density = share * (1 - share)
    elif KIND == "gelu_tanh":
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        density = share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return x * share, share + x * density


@triton.jit
def forward_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    outputs: tl.tensor,
    stride: int,
    width: int,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)  # a long pack may hold more than 2**31 values
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(gates + row * stride + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups + row * stride + columns, mask=inside, other=0.0).to(tl.float32)
    active, _ = _activation(gate, KIND)
    tl.store(outputs + row * width + columns, (active * up).to(outputs.dtype.element_ty), mask=inside)


@triton.jit
def backward_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    upstreams: tl.tensor,
    d_gates: tl.tensor,
    d_ups: tl.tensor,
    stride: int,
    d_stride: int,
    width: int,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(gates + row * stride + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups + row * stride + columns, mask=inside, other=0.0).to(tl.float32)
    upstream = tl.load(upstreams + row * width + columns, mask=inside, other=0.0).to(tl.float32)
    active, slope = _activation(gate, KIND)
    tl.store(d_gates + row * d_stride + columns, (upstream * up * slope).to(d_gates.dtype.element_ty), mask=inside)
    tl.store(d_ups + row * d_stride + columns, (upstream * active).to(d_ups.dtype.element_ty), mask=inside)


class TritonGate(Gate):
    """Gate and up must have the same strides."""

    def _launch(self, kernel: triton.JITFunction, *arguments: Tensor | int) -> None:
        rows, width = self.gate.shape
        block = min(_MAX_GATE_BLOCK, triton.next_power_of_2(width))
        grid = rows, triton.cdiv(width, block)
        with on_device_of(self.gate):
            kernel[grid](self.gate, self.up, *arguments, width, KIND=self.activation.name, BLOCK=block)

    def output(self) -> Tensor:
        output = self.gate.new_empty(self.gate.shape)
        self._launch(forward_kernel, output, self.gate.stride(0))
        return output

    def recomputed(self) -> Tensor:
        return self.output()

    def gradients(self, upstream: Tensor, joined: bool) -> list[Tensor]:
        upstream = upstream.contiguous()
        if joined:
            results = [upstream.new_empty(upstream.shape[0], 2 * upstream.shape[1])]
            d_gate, d_up = results[0].chunk(2, -1)
        else:
            d_gate, d_up = results = [upstream, upstream.new_empty(upstream.shape)]
        self._launch(backward_kernel, upstream, d_gate, d_up, self.gate.stride(0), d_gate.stride(0))
        return results


@triton.jit
def rope_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    new_queries: tl.tensor,
    new_keys: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_batch_stride: int,
    query_head_stride: int,
    query_token_stride: int,
    key_batch_stride: int,
    key_head_stride: int,
    key_token_stride: int,
    angle_batch_stride: int,
    tokens: int,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    SECOND: tl.constexpr,
    REVERSED: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    batch, token = row // tokens, row % tokens
    lanes = tl.arange(0, BLOCK)[None, :]
    angles = batch * angle_batch_stride + token * (HALF + SECOND) + lanes
    first_cos = tl.load(cosines + angles, mask=lanes < HALF, other=0.0).to(tl.float32)
    first_sin = tl.load(sines + angles, mask=lanes < HALF, other=0.0).to(tl.float32)
    second_cos = tl.load(cosines + angles + SECOND, mask=lanes < HALF, other=0.0).to(tl.float32)
    second_sin = tl.load(sines + angles + SECOND, mask=lanes < HALF, other=0.0).to(tl.float32)
    if REVERSED:
        first_sin, second_sin = -second_sin, -first_sin

    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    for which in tl.static_range(2):
        if which == 0:
            is_head = heads < QUERY_HEADS
            source = queries + batch * query_batch_stride + token * query_token_stride + heads * query_head_stride
            target = new_queries + (row * QUERY_HEADS + heads) * WIDTH
        else:
            is_head = heads < KEY_HEADS
            source = keys + batch * key_batch_stride + token * key_token_stride + heads * key_head_stride
            target = new_keys + (row * KEY_HEADS + heads) * WIDTH
        inside = is_head & (lanes < HALF)
        front = tl.load(source + lanes, mask=inside, other=0.0).to(tl.float32)
        back = tl.load(source + HALF + lanes, mask=inside, other=0.0).to(tl.float32)
        tl.store(target + lanes, (front * first_cos - back * first_sin).to(target.dtype.element_ty), mask=inside)
        tl.store(
            target + HALF + lanes, (back * second_cos + front * second_sin).to(target.dtype.element_ty), mask=inside
        )
        for start in tl.static_range(2 * HALF, WIDTH, BLOCK):
            passes = is_head & (start + lanes < WIDTH)
            rest = tl.load(source + start + lanes, mask=passes, other=0.0)
            tl.store(target + start + lanes, rest.to(target.dtype.element_ty), mask=passes)


def triton_rotate(
    inputs: Sequence[Tensor], cos: Tensor, sin: Tensor, outputs: Sequence[Tensor], rotation: Rotation
) -> None:
    """`torch_rotate`, for outputs that lie in memory as (batch, tokens, heads, width)."""
    query, key = (x if x.stride(-1) == 1 else x.contiguous() for x in inputs)
    cos, sin = cos.contiguous(), sin.contiguous()
    batch, heads, tokens, width = query.shape
    grid = batch * tokens, triton.cdiv(max(heads, key.shape[1]), _HEADS_IN_A_BLOCK)
    with on_device_of(query):
        rope_kernel[grid](
            query,
            key,
            *outputs,
            cos,
            sin,
            *query.stride()[:3],
            *key.stride()[:3],
            cos.stride(0) if cos.shape[0] > 1 else 0,
            tokens,
            QUERY_HEADS=heads,
            KEY_HEADS=key.shape[1],
            WIDTH=width,
            HALF=rotation.half,
            SECOND=rotation.second,
            REVERSED=rotation.is_reversed,
            HEADS=_HEADS_IN_A_BLOCK,
            BLOCK=triton.next_power_of_2(rotation.half),
        )
