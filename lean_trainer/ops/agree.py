"""Whether two results agree: the one comparison, and every bound that a check holds it to."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .tensors import rounds_like_half

NOISE_MARGIN = 3  # an error may be this many times what rounding does to the stock way


class Difference(NamedTuple):
    total: float  # the norm of the difference, relative to the expected norm
    scale: float  # the part of that which lies along the expected direction; rounding adds little to it
    worst: float  # of one tensor
    name: str  # of that tensor


def compare(got: Mapping[str, Tensor], expected: Mapping[str, Tensor], floor: float = 0.01) -> Difference:
    """A tensor whose norm is under `floor` times the largest is held to the others' rounding."""
    if not expected:
        return Difference(math.nan, math.nan, math.nan, "no parameter")
    gaps, norms, along = {}, {}, 0.0
    for name, tensor in expected.items():
        wanted = tensor.detach().float()
        gap = got[name].detach().float() - wanted
        figures = torch.stack([gap.norm(), wanted.norm().nan_to_num(0, 0), (gap * wanted).sum()])
        gaps[name], norms[name], product = figures.nan_to_num(math.inf, math.inf, math.inf).tolist()
        along += product
    smallest = max(floor * max(norms.values()), 1e-12)
    worst, name = max((gaps[name] / max(norms[name], smallest), name) for name in gaps)
    norm = max(math.hypot(*norms.values()), 1e-12)
    return Difference(math.hypot(*gaps.values()) / norm, abs(along) / norm**2, worst, name)


def difference(got: Tensor, expected: Tensor) -> float:
    """The worst position's error, relative to how much the positions differ from each other. Takes (tokens, width)."""
    if got.shape != expected.shape:
        return float("inf")
    got, expected = got.float(), expected.float()
    spread = (expected - expected.mean(0)).norm(dim=1).mean()
    return ((got - expected).norm(dim=1).max() / spread).nan_to_num(float("inf")).item()


def tolerances(dtype: torch.dtype, device: torch.device) -> tuple[float, float]:
    """Bounds on `difference` between runs of the same shape, and between runs whose shapes round differently."""
    return (4e-3, 0.15) if rounds_like_half(dtype, device) else (2e-4, 2e-4)
