"""Which calls compute one layer's attention over a layout, on each device.

Queries, keys and values come as (1, heads, tokens, width), and outputs have the heads third.
"""

import math

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import compat
from ..core import Shape
from ..ops.attention import Attend, Block, cpu_attention, dense_attention, grouped_attention
from ..ops.tensors import autocast, compute_dtype, is_ampere_or_later
from ..ops.varlen import choose_kernel, varlen_attention
from .masks import LayoutMask

_BLOCK_QUERIES = 192  # on a CPU
LONGEST_WHOLE = 2 * _BLOCK_QUERIES  # the longest sequence whose scores eager attention keeps there
# torch's CPU kernel skips the keys that causality hides only 512 at a time. Up to this length, blocks skip more.
_LONGEST_CUT = 1024
_MOST_PAIRS, _MOST_SCORES = 1 << 24, 1 << 26  # in one padded call; a pair has a score for each head


def plain_attention(query: Tensor, key: Tensor, value: Tensor, mask: LayoutMask, scale: float, p: float) -> Tensor:
    """Softmax attention and nothing else, with a dropout rate of `p`."""
    device, dtype = query.device, compute_dtype(query.device, query.dtype)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)

    def attend(query: Tensor, key: Tensor, value: Tensor, block_mask: Tensor | None) -> Tensor:
        if query.is_cuda and dtype == torch.bfloat16 and not is_ampere_or_later(device):  # SDPA would hold the scores
            block_mask = None if block_mask is None else block_mask.float()
            output = dense_attention(query.float(), key.float(), value.float(), block_mask, scale, p)
            return output.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format)
        return dense_attention(query, key, value, block_mask, scale, p).transpose(1, 2)

    with autocast(device, None):
        if query.is_cpu:
            if p or key.shape != value.shape or compat.why_lost(compat.CPU_ATTENTION):
                return _loop(attend, query, key, value, mask.blocks(device, _BLOCK_QUERIES, math.inf))
            whole = math.inf if mask.layout.longest > _LONGEST_CUT else 0
            return cpu_attention(query, key, value, mask.blocks(device, _BLOCK_QUERIES, whole), scale)
        queries, keys, values = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
        kernel = choose_kernel(queries, keys, values, scale, mask.window, p)
        if isinstance(kernel, str):
            return _in_groups(
                attend, query, key, value, mask, _MOST_PAIRS if query.is_cuda else _eager_pairs(query), kernel
            )
        parts = mask.spans(device, by_length=not kernel.flash)
        calls = f"one {kernel.name} call" if len(parts) == 1 else f"up to three {kernel.name} calls"
        mask.record.counts.attention.add(f"{calls} a layer")
        return varlen_attention(queries, keys, values, parts, kernel)[None]


def own_attention(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, mask: LayoutMask, holds_scores: bool
) -> Tensor:
    """The model's own attention function, on parts of the layout that are small enough for it."""
    why = "this model's attention has code or masks of its own"
    if not query.is_cpu:
        return _in_groups(attend, query, key, value, mask, _eager_pairs(query) if holds_scores else _MOST_PAIRS, why)
    mask.record.counts.attention.add(f"a loop, as {why}")
    whole = 2 * _BLOCK_QUERIES if holds_scores else math.inf
    return _loop(attend, query, key, value, mask.blocks(query.device, _BLOCK_QUERIES, whole))


def pairs_at_once(shape: Shape, heads: int, window: float, device: torch.device) -> float:
    """The most pairs whose scores eager attention over a layout holds while one layer's backward runs."""
    if device.type == "cpu":
        return min(shape.attention_pairs, _BLOCK_QUERIES * min(shape.longest, window + _BLOCK_QUERIES))
    return min(2 * shape.attention_pairs, _MOST_SCORES // heads)


def _eager_pairs(query: Tensor) -> int:
    return _MOST_SCORES // query.shape[1]


def _in_groups(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, mask: LayoutMask, pairs: int, why: str
) -> Tensor:
    groups = mask.groups(query.device, pairs)
    mask.record.counts.attention.add(f"a few padded calls a layer, as {why}")
    mask.record.has_padded_attention = True
    return grouped_attention(attend, query, key, value, groups)


def _loop(attend: Attend, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block]) -> Tensor:
    """A block that gathers its keys is checkpointed, so that neither their copy nor its mask is kept."""

    def gathering(block: Block, rows: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend(rows, block.select(key), block.select(value), block.mask and block.mask(rows.dtype))

    sizes = [block.queries.stop - block.queries.start for block in blocks]
    # Split in (1, tokens, heads, width) order, the projections' own, so that backward joins them in that layout.
    parts = zip(*(tensor.transpose(1, 2).split(sizes, dim=1) for tensor in (query, key, value)), strict=True)
    outputs = []
    for block, part in zip(blocks, parts, strict=True):
        rows, own_key, own_value = (tensor.transpose(1, 2) for tensor in part)
        if block.keys is None:
            outputs.append(attend(rows, own_key, own_value, block.mask and block.mask(rows.dtype)))
        elif torch.is_grad_enabled():
            outputs.append(checkpoint(gathering, block, rows, key, value, use_reentrant=False))
        else:
            outputs.append(gathering(block, rows, key, value))
    return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs, dim=1)
