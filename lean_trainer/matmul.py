"""Matrix products in half precision, at the best rate that the device has.

A half-precision matmul multiplies and sums in fp32, and rounds once. An x86 CPU without instructions for it emulates
that at a quarter of its fp32 rate or less, so there the same sum is taken from fp32 copies of small blocks.
"""

import functools

import torch
from torch import Tensor

_BLOCK = 1024  # on each side, so that the three copies take at most 12 MiB


@functools.cache
def _cpu_emulates(dtype: torch.dtype) -> bool:
    if dtype.itemsize != 2 or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return not (
        torch.cpu._is_avx512_bf16_supported() if dtype == torch.bfloat16 else torch.cpu._is_amx_fp16_supported()
    )


def is_emulated(tensor: Tensor) -> bool:
    return tensor.is_cpu and type(tensor) is Tensor and _cpu_emulates(tensor.dtype)


def product(left: Tensor, right: Tensor) -> Tensor:
    if not is_emulated(left):
        return left @ right
    return product_into(left.new_empty(len(left), right.shape[1]), left, right)


def product_into(out: Tensor, left: Tensor, right: Tensor, start: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """`out = start + scale * left @ right`, where `start` may be `out` itself. Not differentiable."""
    if not is_emulated(left) or not left.shape[1]:
        return torch.addmm(
            out if start is None else start, left, right, beta=int(start is not None), alpha=scale, out=out
        )
    return _in_blocks(out, left, right, start, scale)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, summed in total's dtype, which may be wider, with no temporary of total's size."""
    if total.dtype == left.dtype:
        product_into(total, left, right, total)
    elif total.device.type == "cuda":
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif is_emulated(left) or left.dtype == torch.float16:  # a sum can overflow fp16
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
