"""Whether two results agree: the one comparison, and every bound that a check holds it to."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .tensors import rounds_like_half

NOISE_MARGIN = 3  # an error may be this many times what rounding does to the stock way
REBUILT_NOISE_MARGIN = 10  # the same for a model that may have been rebuilt on another device
Results = Tensor | Sequence[Tensor] | Mapping[str, Tensor]


class Bound(NamedTuple):
    """On a relative error. No model widens it."""

    exact: float  # in fp32
    rough: float  # in half precision, under TF32, or on quantised weights

    def where(self, is_rough: bool) -> float:
        if is_rough:
            return self.rough
        return self.exact

    def at(self, dtype: torch.dtype, device: torch.device) -> float:
        return self.where(rounds_like_half(dtype, device))


class Bounds:
    # The probes, by `by_position`
    SAME_SHAPE = Bound(2e-4, 4e-3)  # see "Same shape, same bits" in `probes/backbone.py`
    ANY_SHAPE = Bound(2e-4, 0.15)
    # One piece by itself
    FORMULA = Bound(1e-5, 1e-5)  # of a norm, an MLP or a rotation, which are tried in fp32
    ROUTER_LOSS = Bound(1e-4, 1e-4)
    KERNEL = Bound(1e-4, 0.03)
    PIECE = Bound(1e-3, 0.06)
    MIXER = Bound(1e-3, 0.1)
    MERGED_LAYER = Bound(1e-3, 1e-3)
    # The whole model. A flipped choice of expert is ordinary rounding in half precision.
    AUDIT_VALUE = Bound(1e-4, 0.1)  # the loss, or the hidden states
    AUDIT_GRADIENT = Bound(2e-3, 0.5)
    AUDIT_SCALE = Bound(2e-3, 0.15)
    AUDIT_WORST = Bound(0.02, math.inf)
    REAL_SIZE = Bound(2e-4, 0.02)
    VERIFY = Bound(2e-3, 0.02)
    VERIFY_WIDEST = Bound(2e-3, 0.4)  # between the two, the bound follows what rounding does to the model
    # A saved model
    FINGERPRINT = Bound(2e-5, 1e-3)
    REBUILT = Bound(2e-3, 0.1)


class Difference(NamedTuple):
    total: float  # the norm of the difference, relative to the expected norm
    scale: float  # the part of that which lies along the expected direction; rounding adds little to it
    worst: float  # of one tensor
    name: str  # of that tensor


def worst_of(got: Results, expected: Results) -> float:
    """The largest error of any one tensor, relative to its own norm."""
    return compare(got, expected, floor=0).worst


def compare(got: Results, expected: Results, floor: float = 0.01) -> Difference:
    """A tensor whose norm is under `floor` times the largest is held to the others' rounding."""
    got, expected = _named(got), _named(expected)
    if not expected:
        return Difference(math.nan, math.nan, math.nan, "no parameter")
    if {name: each.shape for name, each in got.items()} != {name: each.shape for name, each in expected.items()}:
        return Difference(math.inf, math.inf, math.inf, "the shapes")
    gaps, norms, along = {}, {}, 0.0
    for name, tensor in expected.items():
        wanted = tensor.detach().float()
        gap = got[name].detach().to(wanted.device, torch.float32) - wanted
        figures = torch.stack([gap.norm(), wanted.norm().nan_to_num(0, 0), (gap * wanted).sum()])
        gaps[name], norms[name], product = figures.nan_to_num(math.inf, math.inf, math.inf).tolist()
        along += product
    smallest = max(floor * max(norms.values()), 1e-12)
    worst, name = max((gaps[name] / max(norms[name], smallest), name) for name in gaps)
    norm = max(math.hypot(*norms.values()), 1e-12)
    return Difference(math.hypot(*gaps.values()) / norm, abs(along) / norm**2, worst, name)


def by_position(got: Tensor, expected: Tensor) -> float:
    """The worst position's error, relative to how much the positions differ from each other. Takes (tokens, width)."""
    if got.shape != expected.shape:
        return float("inf")
    got, expected = got.float(), expected.float()
    spread = (expected - expected.mean(0)).norm(dim=1).mean()
    return ((got - expected).norm(dim=1).max() / spread).nan_to_num(float("inf")).item()


def _named(results: Results) -> Mapping[str, Tensor]:
    if isinstance(results, Mapping):
        return results
    if isinstance(results, Tensor):
        return {"": results}
    return {str(index): each for index, each in enumerate(results)}
