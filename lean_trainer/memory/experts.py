"""What stacked experts add to a layer's cost beside the tensors that they save."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layers.experts import outermost, why_stock, wrappers_of
from ..ops.segments import LARGEST_BIN, has_grouped_matmul
from ..utils import compat
from ..utils.model import expert_modules, is_experts, stack_names
from ..utils.nf4 import NF4Stack
from .cost import Bytes, LayerCost
from .footprint import local_bytes

_PADDING = 1.5  # rows in padded calls, for each real one
_WITH_ITS_CODES = 1.3  # a dequantised weight, and the gathered codes from which it is made
_SMALLEST_ALLOWANCE = 64 << 20


def stacks_of(module: nn.Module) -> list[Tensor]:
    found = (compat.own_parameters(each).get(name) for each in expert_modules(module) for name in stack_names(each))
    return [stack for stack in found if stack is not None and stack.ndim == 3]


def dense_copies(layer: nn.Module) -> int:
    """The bytes of PEFT's copies of the adapted stacks, which the stock way keeps for backward."""
    wrappers = [wrapper for each in outermost(layer) for wrapper in wrappers_of(each)[0]]
    return sum(each.get_param().numel() * each.get_param().itemsize for each in wrappers)


def pack_allowance(model: nn.Module) -> float:
    """What a pack may take on a CPU. Each pack reads all the experts, so many of them repay a large one."""
    size = sum(map(local_bytes, stacks_of(model)))
    return max(size / 4, _SMALLEST_ALLOWANCE) if size else 0


def price_experts(
    costs: Sequence[LayerCost],
    layers: Sequence[nn.Module],
    dtype: torch.dtype,
    device: torch.device,
    *,
    fused: bool,
    quantised: bool = False,
) -> None:
    for cost, layer in zip(costs, layers, strict=True):
        for module in outermost(layer):
            experts = wrappers_of(module)[1]
            if is_experts(experts) and len(stacks := stacks_of(experts)) == 2:
                is_fused = fused and not why_stock(module)
                cost.in_experts = _working_set(module, stacks[0], dtype, device, is_fused, quantised)


def _working_set(
    module: nn.Module, stack: Tensor, dtype: torch.dtype, device: torch.device, is_fused: bool, quantised: bool
) -> Bytes:
    """`stack` is the first, and the larger."""
    wrappers, experts = wrappers_of(module)
    chosen = getattr(experts.config.get_text_config(), "num_experts_per_tok", None) or 2
    rows = 2 * chosen * sum(stack.shape[1:]) * dtype.itemsize  # the input's and the output's gradients, twice each
    whole = stack.numel() * dtype.itemsize
    gradient = whole if stack.requires_grad or (wrappers and not is_fused) else 0
    if not is_fused:
        return Bytes(gradient, rows / 2)
    is_dense = not (quantised or isinstance(stack, NF4Stack)) and stack.dtype == dtype
    factors = sum(each.numel() for wrapper in wrappers[:1] for each in wrapper.parameters() if each.requires_grad)
    fixed = gradient + factors * (dtype.itemsize + 4)  # their casts and their gradients
    if device.type == "cpu":
        return Bytes(fixed + (0 if is_dense else whole / len(stack)), rows)
    if is_dense and torch.cuda.is_available() and has_grouped_matmul(device, dtype):
        return Bytes(fixed, rows)
    return Bytes(fixed + LARGEST_BIN * whole * (1 if is_dense else _WITH_ITS_CODES), rows * _PADDING)
