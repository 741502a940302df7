"""The one way in which ranks exchange numbers."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return 1


def is_first_rank() -> bool:
    return world_size() == 1 or dist.get_rank() == 0


def gather(values: Sequence[float] | Tensor, device: torch.device) -> list[list[float]]:
    """For each value, what every rank passed. All ranks must call this together."""
    if world_size() == 1:
        return [[value] for value in (values.tolist() if isinstance(values, Tensor) else values)]
    mine = torch.as_tensor(values, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)
    everyone = [torch.empty_like(mine) for _ in range(world_size())]
    dist.all_gather(everyone, mine)
    return torch.stack(everyone, 1).tolist()


def all_agree(verdict: bool, device: torch.device) -> bool:
    return all(gather([verdict], device)[0])
