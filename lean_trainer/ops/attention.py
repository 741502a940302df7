"""Attention over a prefix tree, one block of queries at a time.

The flat tokens lie in depth-first order. A block is a run of them, and its keys are the ancestors of its first token
followed by its own. Those are gathered again in backward, so no copy of a prefix's keys and values is kept.

Padded groups
    Attention over a layout as a few padded calls, where a GPU has no variable-length kernel for it. A group is a batch
    of runs of queries, each with the keys that it may see, padded to one size. Its queries, keys and values are
    gathered for the call and again in backward, so that neither those copies nor the scores are kept.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .. import compat
from ..saving import Switch
from .matmul import is_emulated
from .tensors import Context, first_order, is_ampere_or_later, wide_dtype

_MOST_PAIRS_IN_CACHE = 512**2  # beyond this the scores leave the cache, and torch's blocked backward wins
# From queries, keys and values as (batch, heads, tokens, width) and an additive mask, to an output with heads third.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class Block:
    queries: slice
    keys: Tensor | None  # flat indices; None if the block is a whole sequence, which attends to itself alone
    mask: Callable[[torch.dtype], Tensor] | None  # makes the additive (queries, keys) mask; None is plainly causal

    def select(self, tensor: Tensor) -> Tensor:
        """The block's keys or values, from (1, heads, tokens, width)."""
        if self.keys is None:
            return tensor[:, :, self.queries]
        return tensor.transpose(1, 2).index_select(1, self.keys).transpose(1, 2)


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and is_ampere_or_later(device)


def dense_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, p: float) -> Tensor:
    """torch's SDPA, kept off its quadratic kernel: on a GPU only flash, which has no mask, takes grouped keys."""
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and not (query.is_cpu or (mask is None and has_flash(query.device, query.dtype))):
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    return F.scaled_dot_product_attention(query, key, value, mask, p, mask is None, scale=scale, enable_gqa=groups > 1)


def cpu_attention(query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float) -> Tensor:
    """Takes (1, heads, tokens, width), with any number of query heads to a key head. Returns the heads third."""
    return _CpuAttention.apply(query, key, value, blocks, scale)


class _CpuAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float
    ) -> Tensor:
        output, sums = query.new_empty(query.transpose(1, 2).shape), []
        for block in blocks:
            mask = None if block.mask is None else block.mask(query.dtype)
            operands = query[:, :, block.queries], block.select(key), block.select(value)
            part, log_sum = compat.cpu_attention_forward(*operands, 0.0, mask is None, attn_mask=mask, scale=scale)
            output[:, block.queries] = part.transpose(1, 2)
            sums.append(log_sum)
        ctx.blocks, ctx.scale = blocks, scale
        ctx.save_for_backward(query, key, value, output, torch.cat(sums, 2))
        return output

    @staticmethod
    @first_order(Switch.REGROUP, Switch.UNPAD)
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        d_query = torch.empty_like(output)
        wide = torch.promote_types(key.dtype, torch.float32)
        d_key, d_value = key.new_zeros((2, *key.transpose(1, 2).shape), dtype=wide)
        for block in ctx.blocks:
            rows, mask = block.queries, None if block.mask is None else block.mask(query.dtype)
            operands = gradient[:, rows].transpose(1, 2), query[:, :, rows], block.select(key), block.select(value)
            if query.dtype == torch.bfloat16 and operands[1].shape[2] * operands[2].shape[2] <= _MOST_PAIRS_IN_CACHE:
                parts = _short_backward(*operands, mask, ctx.scale)
            else:
                results = output[:, rows].transpose(1, 2), log_sums[:, :, rows]
                parts = compat.cpu_attention_backward(
                    *operands, *results, 0.0, mask is None, attn_mask=mask, scale=ctx.scale
                )
            d_query[:, rows] = parts[0].transpose(1, 2)
            for total, part in zip((d_key, d_value), parts[1:], strict=True):
                if block.keys is None:
                    total[:, rows] += part.transpose(1, 2)
                else:
                    total[0].index_add_(0, block.keys, part[0].transpose(0, 1).to(wide))
        return d_query.transpose(1, 2), d_key.transpose(1, 2), d_value.transpose(1, 2), None, None


def _short_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, ...]:
    """For a short bf16 block, on which torch's own backward costs several times its arithmetic.

    It recomputes the probabilities, and rounds to bf16 only where torch's does, or not at all if bf16 is emulated.
    """
    shapes, size = (query.shape, key.shape, value.shape), (query.shape[2], key.shape[2])
    dtype = torch.float32 if is_emulated(query) else query.dtype
    # One batch entry for each key head, with its query heads stacked along the tokens.
    query, key, value, gradient = (
        x.reshape(shapes[1][1], -1, x.shape[-1]).to(dtype) for x in (query, key, value, gradient)
    )
    scores = torch.bmm(query.float() * scale, key.float().mT)
    scores.view(-1, *size).add_(scores.new_full(size, -torch.inf).triu_(1) if mask is None else mask[0, 0])
    probabilities = torch.softmax(scores, -1, out=scores)
    d_value = torch.bmm(probabilities.to(dtype).mT, gradient)
    d_scores = torch.bmm(gradient.float(), value.float().mT).mul_(probabilities)
    d_scores = d_scores.addcmul_(probabilities, d_scores.sum(-1, keepdim=True), value=-1).mul_(scale).to(dtype)
    gradients = torch.bmm(d_scores, key), torch.bmm(d_scores.mT, query), d_value
    return tuple(each.view(shape) for each, shape in zip(gradients, shapes, strict=True))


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
