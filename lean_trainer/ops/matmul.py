"""Matrix products at the best rate that the device has. On a GPU these are plain calls to torch.

A half-precision matmul multiplies and sums in fp32, and rounds once. An x86 CPU without instructions for it emulates
that at a quarter of its fp32 rate or less, so there the same sum is taken from fp32 copies of small blocks.
On an AMD CPU with AVX-512, torch's default fp32 matmul (MKL's) runs at half the rate of oneDNN's, which torch also has.
"""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from .tensors import Context, is_ampere_or_later

_BLOCK = 1024  # on each side, so that the three copies take at most 12 MiB
_MOST_RANKS = 16  # a left-hand matrix this short is an adapter's
_NARROWEST = 128  # oneDNN compiles a kernel for each shape, which a narrower product does not repay


@functools.cache
def _cpu_emulates(dtype: torch.dtype) -> bool:
    if dtype.itemsize != 2 or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return not compat.why_lost(compat.CPU_TUNING) and not compat.cpu_has_instructions_for(dtype)


@functools.cache
def _onednn_is_faster() -> bool:
    info = Path("/proc/cpuinfo")
    is_amd = info.exists() and "AuthenticAMD" in info.read_text()
    suits = is_amd and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return suits and not compat.why_lost(compat.CPU_TUNING)


def passing_shapes(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """For small matmuls whose shapes will not come again, as the checks' are.

    Where a CPU has half-precision instructions, torch compiles a kernel for each shape and keeps it for good, which
    after the checks is about 100 MiB. Inside this context such a CPU emulates them.
    """
    is_native = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512" and dtype.itemsize == 2
    if is_native and not _cpu_emulates(dtype):
        return compat.dispatch_mode(_emulated)
    return nullcontext()


def _emulated(func: Any, types: object, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    if types or func.overloadpacket not in (torch.ops.aten.mm, torch.ops.aten.addmm):
        return func(*args, **kwargs)
    *starts, left, right = args
    if left.itemsize != 2 or left.dtype != right.dtype or not left.shape[1] or kwargs.get("beta", 1) not in (0, 1):
        return func(*args, **kwargs)
    out = kwargs["out"] if "out" in kwargs else left.new_empty(len(left), right.shape[1])
    start = starts[0] if starts and kwargs.get("beta", 1) else None
    return _in_blocks(out, left, right, start, kwargs.get("alpha", 1))


def is_emulated(tensor: Tensor) -> bool:
    return tensor.itemsize == 2 and tensor.is_cpu and type(tensor) is Tensor and _cpu_emulates(tensor.dtype)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not _onednn_is_faster() or right.dtype != torch.float32 or type(right) not in (Tensor, nn.Parameter):
        return False
    is_large = left.shape[0] > _MOST_RANKS and min(right.shape) >= _NARROWEST
    is_dense = right.is_contiguous() or right.T.is_contiguous()  # its kernel for a slice is 400 times slower
    return is_large and is_dense and left.stride(0) >= left.stride(1) and bool(torch.backends.mkldnn.enabled)


def product(
    left: Tensor, right: Tensor, scale: float = 1.0, start: Tensor | None = None, room: Tensor | None = None
) -> Tensor:
    """`start + scale * left @ right`, where `start` is a bias or a matrix. Not differentiable.

    The result may be written to `room`, which may be `start` itself. Only this function knows of oneDNN.
    """
    if left.is_cpu and scale == 1 and _suits_onednn(left, right):
        if start is not None and start.ndim > 1:
            return compat.onednn_linear(left, right.T, None).add_(start)
        if room is None or not right.T.is_contiguous():
            return compat.onednn_linear(left, right.T, start)
        for block in _blocks(right.shape[1]):  # oneDNN allocates its result, which would double the room
            room[:, block] = compat.onednn_linear(left, right.T[block], None if start is None else start[block])
        return room
    if room is None and start is None and scale == 1 and not is_emulated(left):
        return torch.mm(left, right)
    if room is None:
        room = left.new_empty(left.shape[0], right.shape[1])
    return product_into(room, left, right, start, scale)


def weight_gradient(left: Tensor, right: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """`product` as the gradient of a weight of `dtype`. Over a whole pack's tokens, the sum could overflow fp16."""
    is_narrow = left.itemsize == 2 and dtype == torch.float32
    if is_narrow and _sums_into_fp32(left):
        out = left.new_empty((left.shape[0], right.shape[1]), dtype=dtype)
        return torch.addmm(out, left, right, out_dtype=dtype, beta=0, alpha=scale, out=out)
    if is_narrow and left.dtype == torch.float16:
        total = left.new_zeros((len(left), right.shape[1]), dtype=dtype)
        add_product(total, left, right)
        return total.mul_(scale)
    return product(left, right, scale)


def batched_weight_gradient(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight_gradient` of a stack."""
    if left.itemsize == 2 and dtype == torch.float32 and _sums_into_fp32(left):
        return torch.bmm(left, right, out_dtype=dtype)
    if left.dtype == torch.float16:
        return torch.bmm(left.to(dtype), right.to(dtype))
    return torch.bmm(left, right).to(dtype)


def _sums_into_fp32(operand: Tensor) -> bool:
    """Whether one matmul can take half-precision operands like this one, and write its result in fp32."""
    if not operand.is_cuda:
        return False
    if operand.dtype == torch.bfloat16:
        return is_ampere_or_later(operand.device)
    return not torch.backends.cuda.matmul.allow_fp16_accumulation


def sum_of_products(
    left: Tensor, right: Tensor, start: Tensor | None = None, small: tuple[Tensor, Tensor, float] | None = None
) -> Tensor:
    """`left @ right`, plus `start` (a bias or a matrix), plus the `product` of `small`. Not differentiable."""
    if small is not None:  # the small term goes in first, so that the sum is rounded once
        total = product(*small, start)
    elif start is not None:  # the same call follows with and without a small term, so both round alike
        total = left.new_empty(left.shape[0], right.shape[1]).copy_(start)
    else:
        total = left.new_zeros(left.shape[0], right.shape[1])
    return product(left, right, 1.0, total, total)


def linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    """`F.linear` on a matrix of rows, differentiable once."""
    return _Linear.apply(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight.T, start=bias)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        d_x, d_weight = product(gradient, weight) if needs[0] else None, product(gradient.T, x) if needs[1] else None
        return d_x, d_weight, gradient.sum(0) if needs[2] else None


def product_into(out: Tensor, left: Tensor, right: Tensor, start: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """`out = start + scale * left @ right`, where `start` may be `out` itself. Not differentiable."""
    if is_emulated(left) and left.shape[1]:
        return _in_blocks(out, left, right, start, scale)
    if start is None:
        return torch.addmm(out, left, right, beta=0, alpha=scale, out=out)
    return torch.addmm(start, left, right, alpha=scale, out=out)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, summed in total's dtype, which may be wider, with no temporary of total's size."""
    if total.dtype == left.dtype:
        product_into(total, left, right, total)
    elif _sums_into_fp32(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif not total.is_cpu and left.dtype == torch.float16:  # a sum can overflow fp16
        for block, rows in zip(total.split(16 * _BLOCK), left.split(16 * _BLOCK), strict=True):
            block.addmm_(rows.to(total.dtype), right.to(total.dtype))
    elif is_emulated(left) or left.dtype == torch.float16:
        _in_blocks(total, left, right, total, 1.0)
    else:
        step = (3 if total.is_cpu else 32) * _BLOCK
        for block, rows in zip(total.split(step), left.split(step), strict=True):
            block += rows @ right


def _in_blocks(out: Tensor, left: Tensor, right: Tensor, start: Tensor | None, scale: float) -> Tensor:
    for rows in _blocks(len(left)):
        for columns in _blocks(right.shape[1]):
            target = out[rows, columns]
            if start is None:
                total = torch.empty_like(target, dtype=torch.float32)
            else:
                total = start.expand_as(out)[rows, columns].to(torch.float32, copy=start is not out)
            for inner in _blocks(len(right)):
                keep = int(start is not None or inner.start > 0)
                total.addmm_(left[rows, inner].float(), right[inner, columns].float(), beta=keep, alpha=scale)
            target.copy_(total)
    return out


def _blocks(size: int) -> list[slice]:
    """Equal parts."""
    step = -(-size // -(-size // _BLOCK)) if size else 1
    return [slice(start, start + step) for start in range(0, size, step)]
