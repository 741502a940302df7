"""Attention over all the sequences of a pack in one call, through torch's own variable-length CUDA kernels.

Flash runs on sm_80 and later in half precision, and the memory-efficient kernel on older cards and in fp32. Both are
causal from the bottom right, so a branch's queries may be fewer than the keys of its path. Where prefixes are shared,
the paths' keys and values are gathered for the call, dropped, and gathered again in backward.
Heads of an odd size are padded with zeros, and bf16 is computed in fp32 on a card that has no kernel for it.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import compat
from ..saving import Switch
from ..utils.system import refusal
from .agree import Bounds, worst_of
from .attention import dense_attention, has_flash
from .tensors import Context, autocast, first_order, is_ampere_or_later

_CAUSAL_FROM_BOTTOM_RIGHT = 2
_ALIGNMENT = 8
_WIDEST_FOR_FLASH = 256


@dataclass(frozen=True)
class Spans:
    """Where each branch's queries and each path's keys begin and end, as int32 offsets on the device."""

    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int
    gather: Tensor | None = None  # the flat index of each key; None if nothing is shared
    rows: Tensor | None = None  # the flat index of each query; None if they are all the tokens

    @property
    def arguments(self) -> tuple[Tensor, Tensor, int, int]:
        return self.queries, self.keys, self.most_queries, self.most_keys


@dataclass(frozen=True)
class Kernel:
    flash: bool
    scale: float
    window: int | None = None
    dropout: float = 0.0
    in_fp32: bool = False

    @property
    def name(self) -> str:
        if self.flash:
            return "flash"
        return "memory-efficient"

    @property
    def flash_options(self) -> dict[str, Any]:
        sliding = {} if self.window is None else {"window_size_left": self.window - 1, "window_size_right": 0}
        return {"scale": self.scale, **sliding}


def choose_kernel(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, p: float
) -> Kernel | str:
    """The kernel for operands of shape (tokens, heads, width), or the reason why there is none."""
    device, dtype, width = query.device, query.dtype, _padded_width(query, value)
    flash = has_flash(device, dtype) and width <= _WIDEST_FOR_FLASH
    if not query.is_cuda or query.itemsize > 4:
        return f"no variable-length kernel takes {dtype} on {device.type}"
    if why := compat.why_lost(compat.GPU_ATTENTION):
        return why
    if not flash and (window is not None or p):
        return "sliding windows and dropout need the flash kernel (sm_80 or later, in half precision)"
    in_fp32 = dtype == torch.bfloat16 and not is_ampere_or_later(device)
    example = Kernel(flash, 0.8 * width**-0.5, None if window is None else 9, in_fp32=in_fp32)
    problem = _first_use_problem(example, device, dtype, (query.shape[1], key.shape[1]), width, bool(p))
    return problem or Kernel(flash, scale, window, p, in_fp32)


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, parts: Sequence[Spans], kernel: Kernel) -> Tensor:
    """Takes and returns (tokens, heads, width), with any number of query heads to a key head. One call a part."""
    width = _padded_width(query, value)
    operands = [x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1])) for x in (query, key, value)]
    output = _Varlen.apply(*operands, parts, kernel)
    if value.shape[-1] == width:
        return output
    return output[..., : value.shape[-1]].contiguous()


def _padded_width(query: Tensor, value: Tensor) -> int:
    return -(-max(query.shape[-1], value.shape[-1]) // _ALIGNMENT) * _ALIGNMENT


def _laid_out(tensor: Tensor, rows: Tensor | None, heads: int, kernel: Kernel) -> Tensor:
    """An operand as the kernel reads it: these rows, contiguous, with `heads` heads."""
    if rows is not None:
        tensor = tensor.index_select(0, rows)
    tensor = tensor[:, :, None].expand(-1, -1, heads // tensor.shape[1], -1)
    if kernel.in_fp32:
        tensor = tensor.to(torch.float32, memory_format=torch.contiguous_format)
    return tensor.flatten(1, 2).contiguous()


def _operands(query: Tensor, key: Tensor, value: Tensor, spans: Spans, kernel: Kernel) -> tuple[Tensor, ...]:
    key_heads = key.shape[1] if kernel.flash else query.shape[1]
    return (
        _laid_out(query, spans.rows, query.shape[1], kernel),
        _laid_out(key, spans.gather, key_heads, kernel),
        _laid_out(value, spans.gather, key_heads, kernel),
    )


def _place(total: Tensor | None, part: Tensor, like: Tensor, rows: Tensor | None) -> Tensor:
    """Write one part's rows of an output or of the queries' gradient."""
    if rows is None:
        return part.to(like.dtype)
    if total is None:
        total = like.new_empty(like.shape)
    return total.index_copy_(0, rows, part.to(like.dtype))


def _collect(total: Tensor | None, part: Tensor, like: Tensor, rows: Tensor | None) -> Tensor:
    """Add one part's gradient of the keys or the values. Many branches add to one prefix, so the sum is in fp32."""
    if part.shape[1] > like.shape[1]:
        part = part.unflatten(1, (like.shape[1], -1)).sum(2)
    if rows is None:
        return part
    if total is None:
        total = like.new_zeros(like.shape, dtype=torch.float32)
    return total.index_add_(0, rows, part.float())


def _forward(operands: Sequence[Tensor], spans: Spans, kernel: Kernel) -> Sequence[Tensor]:
    """The output, the log-sum-exp, and the two tensors of the random state."""
    if kernel.flash:
        options = kernel.flash_options
        return compat.flash_forward(*operands, *spans.arguments, kernel.dropout, True, False, **options)[:4]
    batched = (tensor[None] for tensor in operands)
    output, *state = compat.efficient_forward(
        *batched, None, *spans.arguments, 0.0, _CAUSAL_FROM_BOTTOM_RIGHT, True, scale=kernel.scale
    )
    return output[0], *state[:3]


def _backward(operands: Sequence[Tensor], output: Tensor, state: Sequence[Tensor], spans: Spans, kernel: Kernel) -> Any:
    """`operands` are the output's gradient, the queries, the keys and the values."""
    log_sums, *random = state
    if kernel.flash:
        return compat.flash_backward(
            *operands, output, log_sums, *spans.arguments, kernel.dropout, True, *random, **kernel.flash_options
        )
    batched = (tensor[None] for tensor in operands)
    rule = 0.0, *random, _CAUSAL_FROM_BOTTOM_RIGHT, False
    parts = compat.efficient_backward(
        *batched, None, output[None], *spans.arguments, log_sums, *rule, scale=kernel.scale
    )
    return [part[0] for part in parts[:3]]


class _Varlen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, query: Tensor, key: Tensor, value: Tensor, parts: Sequence[Spans], kernel: Kernel) -> Any:
        query = query.contiguous()
        output = None
        states = []
        for spans in parts:
            part, *state = _forward(_operands(query, key, value, spans, kernel), spans, kernel)
            output = _place(output, part, query, spans.rows)
            states += state
        ctx.parts, ctx.kernel = parts, kernel
        ctx.save_for_backward(query, key, value, output, *states)
        return output

    @staticmethod
    @first_order(Switch.REGROUP, Switch.UNPAD)
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *states = ctx.saved_tensors
        kernel = ctx.kernel
        d_query = d_key = d_value = None
        for index, spans in enumerate(ctx.parts):
            upstream, result = (_laid_out(x, spans.rows, x.shape[1], kernel) for x in (gradient, output))
            operands = upstream, *_operands(query, key, value, spans, kernel)
            parts = _backward(operands, result, states[3 * index : 3 * index + 3], spans, kernel)
            del operands, upstream, result
            d_query = _place(d_query, parts[0], query, spans.rows)
            d_key = _collect(d_key, parts[1], key, spans.gather)
            d_value = _collect(d_value, parts[2], value, spans.gather)
        return d_query, d_key, d_value, None, None


@functools.cache
def _first_use_problem(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: tuple[int, int], width: int, drops: bool
) -> str | None:
    """Compare the kernel with one masked SDPA call for each sequence, gradients included, on this very card."""
    keep = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)  # not a checkpoint's hooks
    try:
        with torch.enable_grad(), keep, autocast(device, None):
            error = _error(kernel, device, dtype, heads, width, drops)
    except (RuntimeError, TypeError, ValueError) as failure:
        return f"the {kernel.name} kernel failed ({refusal(failure)})"
    agrees = error <= Bounds.KERNEL.at(dtype, device)
    if agrees:
        return None
    return f"the {kernel.name} kernel was {error:.1%} away from SDPA on this card"


def _error(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: tuple[int, int], width: int, drops: bool
) -> float:
    # A long sequence, a branch that shares its first 70 tokens, and a sequence of one token.
    paths = [torch.arange(150), torch.cat([torch.arange(70), torch.arange(150, 171)]), torch.arange(171, 172)]
    paths, sizes = [path.to(device) for path in paths], (150, 21, 1)
    offsets = torch.tensor([[0, 150, 171, 172], [0, 150, 241, 242]], dtype=torch.int32)
    spans = Spans(offsets[0].to(device), offsets[1].to(device), 150, 150, torch.cat(paths))
    generator = torch.Generator().manual_seed(0)
    *operands, upstream = (
        torch.randn(172, count, width, generator=generator).to(device, dtype).requires_grad_()
        for count in (heads[0], heads[1], heads[1], heads[0])
    )
    parts = []
    for path, size in zip(paths, sizes, strict=True):
        behind = torch.arange(len(path) - size, len(path))[:, None] - torch.arange(len(path))
        mask = ((behind >= 0) & (behind < (kernel.window or len(path)))).to(device)
        query, key, value = (tensor[path].transpose(0, 1)[None] for tensor in operands)
        parts.append(dense_attention(query[:, :, -size:], key, value, mask, kernel.scale, 0.0)[0].transpose(0, 1))
    outputs = varlen_attention(operands[0], operands[1], operands[2], [spans], kernel), torch.cat(parts)
    got, expected = ([output, *torch.autograd.grad(output, operands, upstream)] for output in outputs)
    if drops and torch.cuda.get_device_capability(device) not in ((8, 0), (9, 0)) and width > 192:
        raise RuntimeError("its backward takes no dropout with heads this large on this card")
    return worst_of(got, expected)
