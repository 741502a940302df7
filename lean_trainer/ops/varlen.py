"""Attention over all the sequences of a pack in one call, through torch's own variable-length CUDA kernels.

Flash runs on sm_80 and later in half precision, and the memory-efficient kernel on older cards and in fp32. Both are
causal from the bottom right, so a branch's queries may be fewer than the keys of its path. Where prefixes are shared,
the paths' keys and values are gathered for the call, dropped, and gathered again in backward.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..utils import compat
from ..utils.fallback import first_order
from ..utils.precision import autocast, rounds_like_half
from .attention import dense_attention, has_flash

_CAUSAL_FROM_BOTTOM_RIGHT = 2


@dataclass(frozen=True)
class Spans:
    """Where each branch's queries and each path's keys begin and end, as int32 offsets on the device."""

    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int
    gather: Tensor | None = None  # the flat index of each key; None if nothing is shared

    @property
    def arguments(self) -> tuple[Tensor, Tensor, int, int]:
        return self.queries, self.keys, self.most_queries, self.most_keys


@dataclass(frozen=True)
class Kernel:
    flash: bool
    scale: float
    window: int | None = None
    dropout: float = 0.0

    @property
    def name(self) -> str:
        return "flash" if self.flash else "memory-efficient"

    @property
    def flash_options(self) -> dict[str, Any]:
        sliding = {} if self.window is None else {"window_size_left": self.window - 1, "window_size_right": 0}
        return {"scale": self.scale, **sliding}


def choose_kernel(query: Tensor, key: Tensor, scale: float, window: int | None, dropout: float) -> Kernel | str:
    """The kernel for CUDA operands of shape (tokens, heads, width), or the reason why there is none."""
    flash, width = has_flash(query.device, query.dtype), query.shape[-1]
    if width % 8 or width > 256 or query.itemsize > 4:
        return f"no kernel takes heads of size {width} in {query.dtype}"
    if not flash and query.dtype == torch.bfloat16:
        return "this card has no kernel for bf16"
    if not flash and (window is not None or dropout):
        return "sliding windows and dropout need the flash kernel (sm_80 or later, in half precision)"
    heads = query.shape[1], key.shape[1]
    problem = _first_use_problem(query.device, query.dtype, heads, width, flash, window is not None, bool(dropout))
    return problem or Kernel(flash, scale, window, dropout)


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, kernel: Kernel) -> Tensor:
    """Takes and returns (tokens, heads, width), with any number of query heads to a key head."""
    return _Varlen.apply(query, key, value, spans, kernel)


def _spread(tensor: Tensor, spans: Spans, heads: int) -> Tensor:
    """Keys or values as the kernel reads them: one copy for each path, with `heads` heads."""
    tensor = tensor if spans.gather is None else tensor.index_select(0, spans.gather)
    return tensor[:, :, None].expand(-1, -1, heads // tensor.shape[1], -1).flatten(1, 2).contiguous()


def _collect(gradient: Tensor, like: Tensor, spans: Spans) -> Tensor:
    """The gradient of `_spread`. Many branches add to one prefix, so the sum is kept in fp32."""
    if gradient.shape[1] > like.shape[1]:
        gradient = gradient.unflatten(1, (like.shape[1], -1)).sum(2)
    if spans.gather is None:
        return gradient
    return like.new_zeros(like.shape, dtype=torch.float32).index_add_(0, spans.gather, gradient.float())


class _Varlen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: Spans, kernel: Kernel) -> Tensor:
        query, heads = query.contiguous(), (key if kernel.flash else query).shape[1]
        operands = query, _spread(key, spans, heads), _spread(value, spans, heads)
        if kernel.flash:
            output, log_sums, *random, _ = compat.flash_forward(
                *operands, *spans.arguments, kernel.dropout, True, False, **kernel.flash_options
            )
        else:
            batched = (tensor[None] for tensor in operands)
            output, log_sums, *random, _, _ = compat.efficient_forward(
                *batched, None, *spans.arguments, 0.0, _CAUSAL_FROM_BOTTOM_RIGHT, True, scale=kernel.scale
            )
            output = output[0]
        ctx.spans, ctx.kernel, ctx.heads = spans, kernel, heads
        ctx.save_for_backward(query, key, value, output, log_sums, *random)
        return output

    @staticmethod
    @first_order("regroup", "unpad")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums, *random = ctx.saved_tensors
        spans, kernel = ctx.spans, ctx.kernel
        operands = gradient.contiguous(), query, _spread(key, spans, ctx.heads), _spread(value, spans, ctx.heads)
        if kernel.flash:
            d_query, d_key, d_value = compat.flash_backward(
                *operands, output, log_sums, *spans.arguments, kernel.dropout, True, *random, **kernel.flash_options
            )
        else:
            batched, after = (tensor[None] for tensor in operands), (0.0, *random, _CAUSAL_FROM_BOTTOM_RIGHT, False)
            parts = compat.efficient_backward(
                *batched, None, output[None], *spans.arguments, log_sums, *after, scale=kernel.scale
            )
            d_query, d_key, d_value = (part[0] for part in parts[:3])
        del operands
        return d_query, _collect(d_key, key, spans), _collect(d_value, value, spans), None, None


@functools.cache
def _first_use_problem(
    device: torch.device, dtype: torch.dtype, heads: tuple[int, int], width: int, flash: bool, slides: bool, drops: bool
) -> str | None:
    """Compare the kernel with one masked SDPA call for each sequence, gradients included, on this very card."""
    kernel = Kernel(flash, 0.8 * width**-0.5, 9 if slides else None)
    keep = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)  # not a checkpoint's hooks
    try:
        with torch.enable_grad(), keep, autocast(device, None):
            error = _error(kernel, device, dtype, heads, width, drops)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as failure:
        return f"the {kernel.name} kernel failed ({str(failure).strip().splitlines()[0]})"
    agrees = error <= (0.03 if rounds_like_half(dtype, device) else 1e-4)
    return None if agrees else f"the {kernel.name} kernel was {error:.1%} away from the loop on this card"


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
    outputs = varlen_attention(operands[0], operands[1], operands[2], spans, kernel), torch.cat(parts)
    got, expected = ([output, *torch.autograd.grad(output, operands, upstream)] for output in outputs)
    if drops and torch.cuda.get_device_capability(device) not in ((8, 0), (9, 0)) and width > 192:
        raise RuntimeError("its backward takes no dropout with heads this large on this card")
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(got, expected, strict=True)]
    return torch.stack(errors).max().nan_to_num(torch.inf).item()
