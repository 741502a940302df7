"""The kernels in plain torch: the loss's row step, the RMS norm, the gated activation and the rotary embedding.

An RMS norm that saves only its input, where the models' own save two fp32 copies and one more.

The rotary embedding of queries and keys as one autograd node, which saves only the angles' cosines and sines. A head's
first `half` values are rotated with its next `half`, and any others pass through. Outputs lie in memory with the tokens
before the heads, as attention over a layout reads them.

The row step: a chunk of logits becomes its losses and, in the same memory, its gradient. This is the version in plain
torch. It works in fp32 on a few rows at a time, which on a CPU stay in cache, so the chunk is read once and written
once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..saving import Switch
from .tensors import Context, autocast, first_order, wide_dtype

_CPU_BLOCK_ELEMENTS = 400_000  # 1.6 MB of fp32, shared by the threads' caches
_DEVICE_BLOCK_ELEMENTS = 1 << 25  # enough work per launch to keep an accelerator busy


@dataclass(frozen=True)
class RowSpec:
    """The loss is taken of `scale * z`, or of `cap * tanh(scale * z)`, where z is the head's output."""

    scale: float = 1.0
    cap: float | None = None
    smoothing: float = 0.0
    class_weight: Tensor | None = None
    statistics: bool = False

    @property
    def slope(self) -> float:
        """The constant part of the derivative of that transform. The row step leaves it to its caller."""
        return self.scale * (1.0 if self.cap is None else self.cap)

    def transform_(self, logits: Tensor) -> Tensor:
        if self.scale != 1.0:
            logits.mul_(self.scale)
        if self.cap is None:
            return logits
        return logits.tanh_().mul_(self.cap)


class RowResult(NamedTuple):
    loss: Tensor
    entropy: Tensor | None = None
    argmax: Tensor | None = None


def block_rows(width: int, device: torch.device) -> int:
    if device.type == "cpu":
        return max(torch.get_num_threads(), _CPU_BLOCK_ELEMENTS * torch.get_num_threads() // 2 // width)
    return max(1, _DEVICE_BLOCK_ELEMENTS // width)


def torch_row_step(logits: Tensor, targets: Tensor, spec: RowSpec, gain: float | None) -> RowResult:
    """Unless `gain` is None, overwrite `logits` with `gain / spec.slope` times each row's gradient."""
    rows, vocab = logits.shape
    step = block_rows(vocab, logits.device)
    dtype = wide_dtype(logits.dtype)
    in_place = gain is not None and logits.dtype == dtype and logits.is_contiguous()
    scratch = None if in_place else logits.new_empty((min(step, rows), vocab), dtype=dtype)
    results = [
        _block(block, block if scratch is None else scratch[: len(block)], column, spec, gain)
        for block, column in zip(logits.split(step), targets[:, None].split(step), strict=True)
    ]
    losses, entropies, argmaxes = zip(*results, strict=True)
    if spec.statistics:
        return RowResult(torch.cat(losses)[:, 0], torch.cat(entropies), torch.cat(argmaxes))
    return RowResult(torch.cat(losses)[:, 0])


def _block(logits: Tensor, work: Tensor, targets: Tensor, spec: RowSpec, gain: float | None) -> RowResult:
    spec.transform_(work.copy_(logits))
    bend = None if spec.cap is None or gain is None else (work / spec.cap).square_().neg_().add_(1)
    argmax = work.argmax(1) if spec.statistics else None
    log_probs = torch.log_softmax(work, 1, out=work)

    # The loss is -(on_target * log p[target] + sum(on_all * log p)).
    on_target: Tensor | float = 1 - spec.smoothing
    on_all: Tensor | float = spec.smoothing / work.shape[1]
    total: Tensor | float = 1.0
    if spec.class_weight is not None:
        on_target, on_all = spec.class_weight[targets] * on_target, spec.class_weight * on_all
        total = on_target + on_all.sum()
    loss = log_probs.gather(1, targets).mul_(-on_target)
    if spec.smoothing:
        loss -= (log_probs * on_all).sum(1, keepdim=True)
    entropy = (log_probs.exp() * log_probs).nansum(1).neg_() if spec.statistics else None

    if gain is not None:
        gradient = log_probs.exp_()
        if spec.class_weight is not None:
            gradient.mul_(total)
        if spec.smoothing:
            gradient.sub_(on_all)
        gradient.scatter_(1, targets, gradient.gather(1, targets).sub_(on_target))
        if bend is not None:
            gradient.mul_(bend)
        logits.copy_(gradient if gain == 1 else gradient.mul_(gain))
    return RowResult(loss, entropy, argmax)


class Formula(NamedTuple):
    epsilon: float
    offset: float  # what is added to the weight, as Gemma adds 1
    dtype: torch.dtype = torch.float32  # of the output


def rms_norm(x: Tensor, weight: Tensor | None, formula: Formula) -> Tensor:
    if x.is_cuda and _is_uniform(x, weight, formula):  # torch's kernel saves no more than ours would
        return _with_torch(x, weight, formula)
    if not torch.is_grad_enabled():
        return _forward(x, weight, formula)
    return _RmsNorm.apply(x, weight, formula)


def _is_uniform(x: Tensor, weight: Tensor | None, formula: Formula) -> bool:
    return not formula.offset and x.dtype == formula.dtype and (weight is None or weight.dtype == x.dtype)


def _gain(weight: Tensor, formula: Formula) -> Tensor:
    if not formula.offset:
        return weight.float()
    return weight.float() + formula.offset


def _with_torch(x: Tensor, weight: Tensor | None, formula: Formula) -> Tensor:
    """torch's fused kernel, which wants one dtype."""
    if not _is_uniform(x, weight, formula):
        x, weight = x.float(), None if weight is None else _gain(weight, formula)
    with autocast(x.device, None):
        return F.rms_norm(x, x.shape[-1:], weight, formula.epsilon).to(formula.dtype)


def _blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A few rows of each at a time, so that the fp32 copies stay small."""
    rows = block_rows(tensors[0].shape[-1], tensors[0].device)
    if tensors[0].numel() <= rows * tensors[0].shape[-1]:
        return iter([tensors])
    return zip(*(tensor.reshape(-1, tensor.shape[-1]).split(rows) for tensor in tensors), strict=True)


def _unit(rows: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The normalised rows in fp32, and the factor that made them."""
    wide = rows.float()
    factor = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    return wide * factor, factor


def _forward(x: Tensor, weight: Tensor | None, formula: Formula) -> Tensor:
    if x.is_cuda and weight is not None:
        return _with_torch(x, weight, formula)
    output = x.new_empty(x.shape, dtype=formula.dtype)
    gain = 1.0 if weight is None else _gain(weight, formula)
    for rows, result in _blocks(x, output):
        torch.mul(_unit(rows, formula.epsilon)[0], gain, out=result)
    return output


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor | None, formula: Formula) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(x, weight)
        return _forward(x, weight, formula)

    @staticmethod
    @first_order(Switch.FUSED_LAYERS)
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), formula, trains = ctx.saved_tensors, ctx.formula, ctx.needs_input_grad[1]
        if x.is_cuda and weight is not None:
            x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_(trains)
            with torch.enable_grad():
                parts = torch.autograd.grad(_with_torch(x, weight, formula), (x, weight)[: 1 + trains], gradient)
            return parts[0], parts[1] if trains else None, None
        gain = 1.0 if weight is None else _gain(weight, formula)
        d_x, d_weight = x.new_empty(x.shape), x.new_zeros(x.shape[-1], dtype=torch.float32) if trains else None
        for rows, upstream, result in _blocks(x, gradient, d_x):
            (unit, factor), upstream = _unit(rows, formula.epsilon), upstream.float()
            if d_weight is not None:
                d_weight += (upstream * unit).reshape(-1, x.shape[-1]).sum(0)
            upstream = upstream * gain
            along = (upstream * unit).mean(-1, keepdim=True)
            torch.mul(upstream.addcmul_(unit, along, value=-1), factor, out=result)
        return d_x, d_weight, None


class Activation(NamedTuple):
    name: str
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # from the output's gradient and the input


ACTIVATIONS = (
    Activation("silu", F.silu, torch.ops.aten.silu_backward),
    Activation(
        "gelu_tanh", partial(F.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")
    ),
    Activation("gelu", F.gelu, torch.ops.aten.gelu_backward),
)


class Gate:
    """One use of the gated activation, on matrices whose columns are adjacent. Nothing here is differentiable."""

    def __init__(self, activation: Activation, gate: Tensor, up: Tensor) -> None:
        self.activation, self.gate, self.up = activation, gate, up
        self.active: Tensor | None = None

    def output(self) -> Tensor:
        return self.activation.forward(self.gate).mul_(self.up)

    def recomputed(self) -> Tensor:
        """The output, when `gradients` is to follow."""
        self.active = self.activation.forward(self.gate)
        return self.active * self.up

    def gradients(self, upstream: Tensor, joined: bool) -> list[Tensor]:
        """The gradients of gate and up, as two tensors or `joined` side by side. This overwrites `upstream`."""
        active = self.activation.forward(self.gate) if self.active is None else self.active
        self.active = None
        d_up = active.mul_(upstream)
        d_gate = self.activation.backward(upstream.mul_(self.up), self.gate)
        if not joined:
            return [d_gate, d_up]
        return [torch.cat([d_gate, d_up], -1)]


class Rotation(NamedTuple):
    half: int
    second: int  # where the angles of the second half begin: at `half`, or at 0 if each angle is given once
    is_reversed: bool = False  # the transpose, for backward


# From queries and keys as (batch, heads, tokens, width) and the cosines and sines as (batch or 1, tokens, angles),
# into outputs of the queries' and keys' shapes.
Rotate = Callable[[Sequence[Tensor], Tensor, Tensor, Sequence[Tensor], Rotation], None]


def torch_rotate(
    inputs: Sequence[Tensor], cos: Tensor, sin: Tensor, outputs: Sequence[Tensor], rotation: Rotation
) -> None:
    half, second, is_reversed = rotation
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    if second:
        first_sin, second_sin = sin.chunk(2, -1)
    else:
        cos = torch.cat([cos, cos], -1)
        first_sin = second_sin = sin
    for x, output in zip(inputs, outputs, strict=True):
        if x.shape[-1] > 2 * half:
            output[..., 2 * half :] = x[..., 2 * half :]
            x, output = x[..., : 2 * half], output[..., : 2 * half]
        front, back = x.chunk(2, -1)
        new_front, new_back = torch.mul(x, cos, out=output).chunk(2, -1)
        if is_reversed:
            new_front.addcmul_(back, second_sin)
            new_back.addcmul_(front, first_sin, value=-1)
        else:
            new_front.addcmul_(back, first_sin, value=-1)
            new_back.addcmul_(front, second_sin)


def rope(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation, dtype: torch.dtype, rotate: Rotate
) -> tuple[Tensor, Tensor]:
    """The rotated queries and keys in `dtype`. The angles get no gradient."""
    return _Rope.apply(query, key, cos, sin, rotation, dtype, rotate)


def _rotated(
    inputs: Sequence[Tensor], cos: Tensor, sin: Tensor, rotation: Rotation, dtype: torch.dtype, rotate: Rotate
) -> list[Tensor]:
    outputs = []
    for x in inputs:
        _, heads, tokens, width = x.shape
        strides = tokens * heads * width, width, heads * width, 1
        outputs.append(x.new_empty_strided(x.shape, strides, dtype=dtype))
    rotate(inputs, cos, sin, outputs, rotation)
    return outputs


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        query: Tensor,
        key: Tensor,
        cos: Tensor,
        sin: Tensor,
        rotation: Rotation,
        dtype: torch.dtype,
        rotate: Rotate,
    ) -> tuple[Tensor, ...]:
        ctx.backwards = rotation._replace(is_reversed=True), torch.promote_types(query.dtype, dtype), rotate
        ctx.save_for_backward(cos, sin)
        return tuple(_rotated((query, key), cos, sin, rotation, dtype, rotate))

    @staticmethod
    @first_order(Switch.FUSED_LAYERS)
    def backward(ctx: Context, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *_rotated(gradients, *ctx.saved_tensors, *ctx.backwards), None, None, None, None, None
