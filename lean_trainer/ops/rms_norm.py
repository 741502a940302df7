"""An RMS norm that saves only its input, where the models' own save two fp32 copies and one more."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..utils.autograd import Context
from ..utils.fallback import Switch, first_order
from ..utils.precision import autocast
from .cross_entropy import block_rows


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
    return weight.float() + formula.offset if formula.offset else weight.float()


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
