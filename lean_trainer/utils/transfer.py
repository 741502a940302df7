"""Moving many small integer tensors between the host and a device in one copy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """The tensors as int64 arrays. This waits for the device once."""
    flat = torch.cat([tensor.to(tensors[0].device).flatten().long() for tensor in tensors]).cpu().numpy()
    ends = np.cumsum([tensor.numel() for tensor in tensors])
    return [part.reshape(tensor.shape) for part, tensor in zip(np.split(flat, ends[:-1]), tensors, strict=True)]


def upload(values: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """`values` with each array as a tensor on the device: int32 if it was, and otherwise int64. Nothing waits."""
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    sizes = [-(-array.size // 2) * 2 for array in arrays.values()]  # kernels want their operands aligned to 16 bytes
    host = torch.empty(sum(sizes), dtype=torch.long, pin_memory=device.type == "cuda")
    for part, array in zip(host.split(sizes), arrays.values(), strict=True):
        part.numpy()[: array.size] = array.ravel()
    parts = host.to(device, non_blocking=device.type == "cuda").split(sizes)
    moved = dict(values)
    for (name, array), part in zip(arrays.items(), parts, strict=True):
        tensor = part[: array.size].view(array.shape)
        moved[name] = tensor.int() if array.dtype == np.int32 else tensor
    return moved
