"""Attention over a layout as a few padded calls, where a GPU has no variable-length kernel for it.

A group is a batch of runs of queries, each with the keys that it may see, padded to one size. Its queries, keys and
values are gathered for the call and again in backward, so that neither those copies nor the scores are kept.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..utils.autograd import Context
from ..utils.precision import wide_dtype

# From queries, keys and values as (batch, heads, tokens, width) and an additive mask, to an output with heads third.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class Group:
    queries: Tensor  # flat indices, as (runs, most queries)
    keys: Tensor  # flat indices, as (runs, most keys)
    mask: Callable[[torch.dtype], Tensor]  # makes the additive mask, as (runs, 1, most queries, most keys)


@dataclass(frozen=True)
class Groups:
    all: list[Group]
    places: Tensor  # for each flat token, its row among the groups' outputs


def grouped_attention(attend: Attend, query: Tensor, key: Tensor, value: Tensor, groups: Groups) -> Tensor:
    """Takes (1, heads, tokens, width), and returns the heads third."""
    operands = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
    outputs = []
    for group in groups.all:
        if torch.is_grad_enabled():
            outputs.append(checkpoint(_attend_in, group, attend, *operands, use_reentrant=False))
        else:
            outputs.append(_attend_in(group, attend, *operands))
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return joined.index_select(0, groups.places)[None]


def _attend_in(group: Group, attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    query = query.index_select(0, group.queries.flatten()).unflatten(0, group.queries.shape)
    key = take_rows(key, group.keys)
    value = take_rows(value, group.keys)
    output = attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), group.mask(query.dtype))
    return output.flatten(0, 1)


def take_rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """`tensor[indices]`. A row that many sequences share gets the sum of their gradients, taken in fp32."""
    return _TakeRows.apply(tensor, indices.flatten()).unflatten(0, indices.shape)


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, tensor: Tensor, indices: Tensor) -> Tensor:
        ctx.indices = indices
        ctx.shape = tensor.shape
        return tensor.index_select(0, indices)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        wide = gradient.to(wide_dtype(gradient.dtype))
        return wide.new_zeros(ctx.shape).index_add_(0, ctx.indices, wide), None
