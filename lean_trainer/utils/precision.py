"""Reading and setting autocast on any device, also one that has none."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .walk import all_modules, all_parameters


@functools.cache
def is_ampere_or_later(device: torch.device) -> bool:
    """Whether the device is a CUDA card with bf16 matmuls and flash attention."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if on else None


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Autocast to `dtype`, or none for None."""
    if dtype == autocast_dtype(device):
        return nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def compute_dtype(device: torch.device, default: torch.dtype) -> torch.dtype:
    """The dtype in which a matmul on tensors of dtype `default` would run here and now."""
    return default if default == torch.float64 else autocast_dtype(device) or default


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of `dtype` values are kept."""
    return torch.promote_types(dtype, torch.float32)


def rounds_like_half(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether matmuls in `dtype` keep no more than about ten bits, as they do in fp32 under TF32."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return dtype.itemsize < 4 or backend.matmul.fp32_precision not in ("none", "ieee")


def narrowest_dtype(model: torch.nn.Module, device: torch.device, *seen: object) -> torch.dtype:
    """The least precise dtype in which a model computes, given some tensors from one of its forwards."""
    dtypes = [each.dtype for each in (*seen, *all_parameters(model)) if isinstance(each, torch.Tensor)]
    asked = [vars(module).get("compute_dtype") for module in all_modules(model)]
    dtypes += filter(None, [autocast_dtype(device), *asked])
    if device.type == "cuda" and torch.int8 in dtypes:  # bitsandbytes quantises the activations too
        dtypes.append(torch.float16)
    return min(
        [torch.float32, *(dtype for dtype in dtypes if dtype.is_floating_point)], key=lambda dtype: dtype.itemsize
    )
