"""Stochastic rounding, under which a change that is smaller than the dtype's precision survives on average."""

import torch
from torch import Tensor

_BLOCK = 1 << 20  # elements, which bounds the temporaries


def round_stochastically(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Each value goes to one of its two neighbours in `dtype`, the nearer one more often. An exact one stays."""
    rounded = values.to(dtype, memory_format=torch.contiguous_format)
    if dtype.itemsize >= values.itemsize or dtype.itemsize < 2:
        return rounded
    for exact, nearest in zip(values.reshape(-1).split(_BLOCK), rounded.view(-1).split(_BLOCK), strict=True):
        error = exact - nearest
        other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign_(error))
        chance = error / (other.to(exact.dtype) - nearest)
        draws = torch.rand(len(exact), generator=generator, device=exact.device)
        nearest.copy_(torch.where(draws < chance, other, nearest))
    return rounded
