"""Causal attention on a short bf16 row on a CPU, where torch's own backward costs several times its arithmetic.

The forward is torch's. The backward recomputes the probabilities, and rounds to bf16 only where torch's does,
or only at the end on a CPU that emulates bf16.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..matmul import is_emulated

_MOST_PAIRS = 512**2  # beyond this the scores leave the cache, and torch's blocked kernel wins


def is_short(query: Tensor, key: Tensor, value: Tensor) -> bool:
    alike = query.dtype == key.dtype == value.dtype == torch.bfloat16 and key.shape == value.shape
    return query.is_cpu and alike and len(query) * query.shape[2] ** 2 <= _MOST_PAIRS


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Takes (rows, heads, tokens, width), with any number of query heads to a key head. Returns heads third."""
    return _Attention.apply(query, key, value, query.shape[-1] ** -0.5 if scale is None else scale).transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scale = scale
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=True
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        shapes, length = (query.shape, key.shape, value.shape), query.shape[2]
        # One batch entry per key head, with its query heads stacked along the tokens.
        groups = len(key) * key.shape[1]
        dtype = torch.float32 if is_emulated(query) else query.dtype
        query, key, value, gradient = (
            x.reshape(groups, -1, x.shape[-1]).to(dtype) for x in (query, key, value, gradient)
        )
        future = query.new_full((length, length), -torch.inf, dtype=torch.float32).triu_(1)
        scores = torch.bmm(query.float() * ctx.scale, key.float().mT)
        scores.view(-1, length, length).add_(future)
        probabilities = torch.softmax(scores, -1, out=scores)
        d_value = torch.bmm(probabilities.to(dtype).mT, gradient)
        d_scores = torch.bmm(gradient.float(), value.float().mT).mul_(probabilities)
        d_scores = d_scores.addcmul_(probabilities, d_scores.sum(-1, keepdim=True), value=-1).mul_(ctx.scale).to(dtype)
        gradients = torch.bmm(d_scores, key), torch.bmm(d_scores.mT, query), d_value
        return *(each.view(shape) for each, shape in zip(gradients, shapes, strict=True)), None
