"""The one comparison of gradients that the audit and `verify` use."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core import RunContext
from ..utils.precision import narrowest_dtype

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


def precision_of(model: nn.Module, context: RunContext) -> torch.dtype:
    """The least precise dtype in which the run computes."""
    dtypes = context.autocast or torch.float32, narrowest_dtype(model, context.device)
    return min(dtypes, key=lambda dtype: dtype.itemsize)
