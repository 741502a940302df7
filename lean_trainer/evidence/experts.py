"""The check of fused experts, against their own code and PEFT's, on a few of one layer's experts.

The stock way holds a dense copy of every adapted stack, which is the memory that the run does not have. So this check
comes first, and the probes and the audit then run the fused experts on both of their sides.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ..core import RunContext
from ..layers.experts import FusedExperts, FusedStacks, why_stock, wrappers_of
from ..utils import compat
from ..utils.model import stack_names
from ..utils.nf4 import NF4Stack
from ..utils.patch import own_forward, swap, swap_item
from ..utils.precision import autocast, rounds_like_half
from ..utils.probing import trial
from ..utils.streamed import holding_layer_of
from ..utils.system import is_machine_fault
from .compare import compare, precision_of
from .nodes import random_like, results_of

_FEWEST, _MOST, _MOST_WEIGHTS = 2, 6, 1 << 22  # experts, and the weights of one of their stacks
_TOKENS = 12
_BOUND_IN_FP32, _BOUND_IN_HALF = 1e-3, 0.06


def why_experts_differ(saving: FusedExperts, model: nn.Module, context: RunContext) -> str | None:
    usable = [layer for layer in saving.layers if not why_stock(layer)]
    kinds = {(type(wrappers_of(each)[1]), *(p.shape for p in each.parameters())): each for each in usable}
    for layer in kinds.values():
        is_half = rounds_like_half(precision_of(layer, context), context.device)
        try:
            with holding_layer_of(layer, model):
                error = _error(layer, context)
        except Exception as failure:  # a model refuses what it does not support in any way it likes
            if is_machine_fault(failure):
                raise
            return f"in a probe it raised {type(failure).__name__}: {failure}"
        if not error <= (_BOUND_IN_HALF if is_half else _BOUND_IN_FP32):
            return f"in a probe it changed the result by {error:.1%}"
    return None


def _error(layer: nn.Module, context: RunContext) -> float:
    wrappers, experts = wrappers_of(layer)
    stack = experts.down_proj
    count = min(len(stack), max(_FEWEST, min(_MOST, _MOST_WEIGHTS // stack.shape[1:].numel())))
    device = stack.device if stack.device.type == context.device.type else context.device
    x = torch.empty(_TOKENS, stack.shape[2 if experts.is_transposed else 1], dtype=stack.dtype, device=device)
    weights = torch.empty(_TOKENS, 2, dtype=stack.dtype, device=device, requires_grad=True)
    steps = torch.arange(_TOKENS, device=device)
    choices = torch.stack([steps**2 % count, (steps**2 + 1) % count], 1)

    def call(forward: Callable[..., Tensor], x: Tensor, weights: Tensor) -> Tensor:
        return forward(x, choices, weights)

    results = []
    with trial(layer, device, training=True), torch.enable_grad(), autocast(device, context.autocast):
        for is_stock in (False, True):
            with _few_experts(layer, count, device, is_stock) as trained:
                forward = own_forward(layer) if is_stock else FusedStacks(layer)
                results.append(results_of(partial(call, forward), [x, weights], trained))
    return compare(results[0], results[1], floor=0).worst


@contextmanager
def _few_experts(layer: nn.Module, count: int, device: torch.device, is_stock: bool) -> Iterator[list[Tensor]]:
    """Leave the layer `count` experts, with random adapters. Gives the tensors that train."""
    wrappers, experts = wrappers_of(layer)
    names, whole = stack_names(experts), len(experts.down_proj)
    places: list[tuple[nn.Module, str, Tensor]] = []
    for name, own in compat.own_parameters(experts).items():
        if name in names and isinstance(own, NF4Stack):
            places.append((experts, name, own.dequantised(slice(count)) if is_stock else own.first_experts(count)))
        elif own is not None:
            is_stacked = any(name in (stack, f"{stack}_bias") for stack in names)
            places.append((experts, name, own[:count] if is_stacked else own))
    for wrapper in wrappers:
        for adapter, down in wrapper.lora_A.items():
            up, ranks = wrapper.lora_B[adapter], len(down.weight) // whole * count
            places.append((down, "weight", random_like(down.weight[:ranks], 0) / down.weight.shape[1] ** 0.5))
            places.append((up, "weight", random_like(up.weight[:, :ranks], 1) / (8 * wrapper.scaling[adapter] or 1)))
    trained: list[Tensor] = []
    with ExitStack() as stack:
        for module in (*wrappers, experts):
            stack.enter_context(swap(module, "num_experts", count))
        for module, name, value in places:
            table = compat.own_parameters(module)
            twin = nn.Parameter(value.detach().to(device), table[name].requires_grad)
            stack.enter_context(swap_item(table, name, twin))
            trained += [twin] if twin.requires_grad else []
        if is_stock and compat.experts_name(experts.config) != "eager":
            stack.enter_context(swap(experts.config, compat.EXPERTS_NAME, "eager"))
        yield trained
