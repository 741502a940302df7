"""The one way in which ranks exchange numbers."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

_FIRST = "lean_trainer_first_error"


def world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return 1


def launched_ranks() -> int:
    """On all machines, as the launcher says. That is known before the ranks have met."""
    return int(os.environ.get("WORLD_SIZE", 1))


def local_ranks() -> int:
    """The number of those that run on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def own_rank() -> int:
    if world_size() == 1:
        return 0
    return dist.get_rank()


def is_first_rank() -> bool:
    return own_rank() == 0


def gather(values: Sequence[float] | Tensor, device: torch.device) -> list[list[float]]:
    """For each value, what every rank passed. All ranks must call this together."""
    if world_size() == 1:
        return [[value] for value in (values.tolist() if isinstance(values, Tensor) else values)]
    mine = torch.as_tensor(values, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)
    everyone = [torch.empty_like(mine) for _ in range(world_size())]
    dist.all_gather(everyone, mine)
    return torch.stack(everyone, 1).tolist()


def gather_arrays(array: np.ndarray, device: torch.device) -> list[np.ndarray]:
    """Every rank's array, of one dimension and any length. All ranks must call this together."""
    sizes = list(map(int, gather([len(array)], device)[0]))
    mine = torch.from_numpy(np.pad(array, (0, max(sizes) - len(array)))).to(device)
    everyone = [torch.empty_like(mine) for _ in sizes]
    dist.all_gather(everyone, mine)
    return [row[:size] for row, size in zip(torch.stack(everyone).cpu().numpy(), sizes, strict=True)]


def all_agree(verdict: bool, device: torch.device) -> bool:
    return all(gather([verdict], device)[0])


def raise_together(error: Exception | None, device: torch.device) -> None:
    """If any rank has an error, the first of them raises it, and the others one of its kind that points to it.

    All ranks must call this together.
    """
    failed = gather([error is not None], device)[0]
    if not any(failed):
        return
    first, shared = failed.index(1), [error]
    if world_size() > 1:
        dist.broadcast_object_list(shared, first, device=device)
    cause: Any = shared[0]
    if own_rank() == first:
        raise cause
    echo = type(cause)(f"Rank {first} has stopped the run; see its error.")
    vars(echo)[_FIRST] = cause
    raise echo


def first_error(error: Exception) -> Exception:
    """The other rank's error that this one points to, or else itself."""
    return vars(error).get(_FIRST, error)
