"""The tensors of a weight's size that a linear layer holds for a moment, which no count of saved tensors shows.

A quantised weight is dequantised, a weight in another dtype is cast, and a trained weight's gradient is made before it
is added to the one that is there. In a large model on a short pack they exceed the layer's activations.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..utils import compat
from ..utils.quantised import is_hqq, is_quantised
from ..utils.walk import all_modules
from .cost import LayerCost


def price_weight_copies(
    costs: Sequence[LayerCost], layers: Sequence[nn.Module], dtype: torch.dtype, quantised: bool = False
) -> None:
    """With `quantised`, frozen weights count as such although they are not, as in an estimate."""
    for cost, layer in zip(costs, layers, strict=True):
        for block in all_modules(layer):
            children = [getattr(each, "base_layer", each) for each in compat.own_children(block).values()]
            linears = list(filter(_is_linear, children))
            copy = max((_copy_bytes(each, dtype, quantised) for each in linears), default=0)
            gradients = sum(map(_gradient_bytes, linears))  # a fused MLP returns all of its own together
            cost.weight_copies = max(cost.weight_copies, copy + gradients)


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_hqq(module)


def _copy_bytes(linear: Any, dtype: torch.dtype, quantised: bool) -> int:
    size = linear.in_features * linear.out_features
    weight = compat.own_parameters(linear).get("weight")
    if weight is None:  # HQQ's or a parametrised one, which is made for each call
        return size * dtype.itemsize
    is_packed = is_quantised(weight) or (quantised and not weight.requires_grad)
    dense_dtype = getattr(getattr(weight, "quant_state", None), "dtype", weight.dtype)
    dequantised = size * max(dense_dtype.itemsize, 2) if is_packed else 0
    return dequantised + (0 if dense_dtype == dtype else size * dtype.itemsize)


def _gradient_bytes(linear: Any) -> int:
    weight = compat.own_parameters(linear).get("weight")
    if weight is None or not weight.requires_grad:
        return 0
    return linear.in_features * linear.out_features * weight.itemsize
