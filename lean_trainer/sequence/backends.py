"""The ways to compute one layer's attention over a layout. `BACKENDS` lists them, and the first that suits a call runs.

Queries, keys and values come as (1, heads, tokens, width), and outputs have the heads third.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import compat
from ..core import Shape
from ..ops.attention import Block, cpu_attention, dense_attention, grouped_attention, take_rows
from ..ops.tensors import autocast, compute_dtype, is_ampere_or_later
from ..ops.varlen import Kernel, choose_kernel, varlen_attention
from .masks import LayoutMask

_HAS_OWN_CODE = "this model's attention has code or masks of its own"
_BLOCK_QUERIES = 192  # on a CPU
LONGEST_WHOLE = 2 * _BLOCK_QUERIES  # the longest sequence whose scores eager attention keeps there
# torch's CPU kernel skips the keys that causality hides only 512 at a time. Up to this length, blocks skip more.
_LONGEST_CUT = 1024
_MOST_PAIRS, _MOST_SCORES = 1 << 24, 1 << 26  # in one padded call; a pair has a score for each head


class AttentionWay(NamedTuple):
    """What a layer's attention computes. A checkpoint keeps this until backward, so it holds no activation."""

    own: Callable[..., Tensor] | None = None  # the model's function, or None for plain softmax attention
    scale: float = 1.0
    dropout: float = 0.0
    holds_scores: bool = False  # the model's function builds them, as eager attention does
    is_flash: bool = False  # it is flash-attn, which takes the sequences' bounds and no mask

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """On a part of the layout. Without a mask that is plainly causal."""
        if self.own is not None:
            if mask is None and self.holds_scores:
                mask = query.new_full((1, 1, query.shape[2], key.shape[2]), torch.finfo(query.dtype).min).triu_(1)
            return self.own(query, key, value, mask)
        if query.is_cuda and query.dtype == torch.bfloat16 and not is_ampere_or_later(query.device):
            if mask is not None:  # in bf16, SDPA would hold the scores
                mask = mask.float()
            output = dense_attention(query.float(), key.float(), value.float(), mask, self.scale, self.dropout)
            return output.transpose(1, 2).to(query.dtype, memory_format=torch.contiguous_format)
        return dense_attention(query, key, value, mask, self.scale, self.dropout).transpose(1, 2)


@dataclass
class AttentionCall:
    query: Tensor
    key: Tensor
    value: Tensor
    mask: LayoutMask
    way: AttentionWay

    @property
    def rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """The operands as (tokens, heads, width)."""
        query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in (self.query, self.key, self.value))
        return query, key, value

    @cached_property
    def kernel(self) -> Kernel | str:
        """The variable-length kernel, or the reason why there is none."""
        if self.way.own is not None:
            return _HAS_OWN_CODE
        return choose_kernel(*self.rows, self.way.scale, self.mask.window, self.way.dropout)

    def note(self, text: str) -> None:
        self.mask.record.counts.attention.add(text)


def attention(call: AttentionCall) -> Tensor:
    if call.way.own is not None:
        return _first_that_suits(call)
    dtype = compute_dtype(call.query.device, call.query.dtype)
    with autocast(call.query.device, None):
        return _first_that_suits(
            replace(call, query=call.query.to(dtype), key=call.key.to(dtype), value=call.value.to(dtype))
        )


def _first_that_suits(call: AttentionCall) -> Tensor:
    return next(run for suits, run in BACKENDS if suits(call))(call)


def flash_arguments(*values: object) -> dict[str, Any]:
    return dict(zip(("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"), values, strict=True))


def _flash_on_paths(call: AttentionCall) -> Tensor:
    """flash-attn itself, on a copy of each path's keys and values, for the softcaps and sinks that only it has."""
    call.note("one flash-attn call a layer")
    (spans,) = call.mask.spans(call.query.device)

    def attend(query: Tensor, *own_tokens: Tensor) -> Tensor:
        assert spans.gather is not None
        paths = [take_rows(x.transpose(1, 2)[0], spans.gather[None]).transpose(1, 2) for x in own_tokens]
        return own(query, *paths, None, **flash_arguments(*spans.arguments))

    own: Any = call.way.own
    if not torch.is_grad_enabled():
        return attend(call.query, call.key, call.value)
    return checkpoint(attend, call.query, call.key, call.value, use_reentrant=False)


def _suits_the_cpu_kernel(call: AttentionCall) -> bool:
    is_plain = call.way.own is None and not call.way.dropout and call.key.shape == call.value.shape
    return call.query.is_cpu and is_plain and not compat.why_lost(compat.CPU_ATTENTION)


def _cpu_kernel(call: AttentionCall) -> Tensor:
    whole = math.inf if call.mask.layout.longest > _LONGEST_CUT else 0
    blocks = call.mask.blocks(call.query.device, _BLOCK_QUERIES, whole)
    return cpu_attention(call.query, call.key, call.value, blocks, call.way.scale)


def _variable_length_kernel(call: AttentionCall) -> Tensor:
    assert isinstance(call.kernel, Kernel)
    parts = call.mask.spans(call.query.device, by_length=not call.kernel.flash)
    if len(parts) == 1:
        call.note(f"one {call.kernel.name} call a layer")
    else:
        call.note(f"up to three {call.kernel.name} calls a layer")
    return varlen_attention(*call.rows, parts, call.kernel)[None]


def _padded_groups(call: AttentionCall) -> Tensor:
    pairs = _MOST_PAIRS
    if call.way.holds_scores or (call.way.own is None and not call.query.is_cuda):
        pairs = _MOST_SCORES // call.query.shape[1]
    call.note(f"a few padded calls a layer, as {call.kernel}")
    call.mask.record.has_padded_attention = True
    groups = call.mask.groups(call.query.device, pairs)
    return grouped_attention(call.way.attend, call.query, call.key, call.value, groups)


def pairs_at_once(shape: Shape, heads: int, window: float, device: torch.device) -> float:
    """The most pairs whose scores eager attention over a layout holds while one layer's backward runs."""
    if device.type == "cpu":
        return min(shape.attention_pairs, _BLOCK_QUERIES * min(shape.longest, window + _BLOCK_QUERIES))
    return min(2 * shape.attention_pairs, _MOST_SCORES // heads)


def _loop(call: AttentionCall) -> Tensor:
    """A block that gathers its keys is checkpointed, so that neither their copy nor its mask is kept."""
    query, key, value, attend = call.query, call.key, call.value, call.way.attend
    if call.way.own is not None:
        call.note(f"a loop, as {_HAS_OWN_CODE}")
    blocks = call.mask.blocks(query.device, _BLOCK_QUERIES, 2 * _BLOCK_QUERIES if call.way.holds_scores else math.inf)

    def gathering(block: Block, rows: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend(rows, block.select(key), block.select(value), block.mask and block.mask(rows.dtype))

    sizes = [block.queries.stop - block.queries.start for block in blocks]
    # Split in (1, tokens, heads, width) order, the projections' own, so that backward joins them in that layout.
    sizes.append(key.shape[2] - query.shape[2])  # of the kept tokens, which have no queries
    keys, values = (tensor.transpose(1, 2).split(sizes, dim=1)[:-1] for tensor in (key, value))
    parts = zip(query.transpose(1, 2).split(sizes[:-1], dim=1), keys, values, strict=True)
    outputs = []
    for block, part in zip(blocks, parts, strict=True):
        rows, own_key, own_value = (tensor.transpose(1, 2) for tensor in part)
        if block.keys is None:
            outputs.append(attend(rows, own_key, own_value, block.mask and block.mask(rows.dtype)))
        elif torch.is_grad_enabled():
            outputs.append(checkpoint(gathering, block, rows, key, value, use_reentrant=False))
        else:
            outputs.append(gathering(block, rows, key, value))
    if len(outputs) == 1:
        return outputs[0].contiguous()
    return torch.cat(outputs, dim=1)


BACKENDS: tuple[tuple[Callable[[AttentionCall], bool], Callable[[AttentionCall], Tensor]], ...] = (
    (lambda call: call.way.is_flash, _flash_on_paths),
    (_suits_the_cpu_kernel, _cpu_kernel),
    (lambda call: call.query.is_cpu, _loop),
    (lambda call: isinstance(call.kernel, Kernel), _variable_length_kernel),
    (lambda call: True, _padded_groups),
)
