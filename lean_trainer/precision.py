"""Reading and setting autocast on any device, also one that has none."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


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
