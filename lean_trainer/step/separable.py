"""Whether an optimizer may step its weights a few at a time: some are known to allow it, and any other is tried."""

import copy
import inspect
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import compat
from ..ops.agree import Bounds, worst_of
from ..ops.tensors import borrowed_randomness
from ..utils.system import refusal

# The modules of the optimizers that treat each element alone, and of those that treat each parameter alone.
_BY_ELEMENT = {
    f"torch.optim.{name}" for name in ("adam", "sgd", "rmsprop", "adagrad", "adadelta", "adamax", "nadam", "radam")
}
_BY_PARAMETER = {torch.optim.Adafactor.step.__module__, "transformers.optimization", "bitsandbytes.optim.optimizer"}
_GRADIENT_SIZES, _STEPS, _SHAPE, _RATE = (1e-3, 1e2), 3, (128, 64), 1e-2


class Traits(NamedTuple):
    """What an optimizer's class shows, without a trial."""

    is_known: bool = False  # it treats each parameter alone
    is_by_element: bool = False
    runs_hooks: bool = False  # torch wraps a class's `step` for that, unless its constructor skips torch's


def traits_of(optimizer: object) -> Traits:
    if not isinstance(optimizer, Optimizer):
        return Traits()
    step = type(optimizer).step
    module = inspect.unwrap(step).__module__
    return Traits(module in _BY_ELEMENT | _BY_PARAMETER, module in _BY_ELEMENT, getattr(step, "hooked", False))


def step_without_hooks(optimizer: Optimizer) -> None:
    step: Any = type(optimizer).step
    step.__wrapped__(optimizer)


def why_inseparable(optimizer: Any, device: torch.device) -> str | None:
    """Two copies of an unknown optimizer step scratch weights: one all at once, and the other one weight at a time."""
    name, traits = type(optimizer).__name__, traits_of(optimizer)
    if traits.is_known:
        return None
    if not traits.runs_hooks:
        return f"{name} does not run the hooks of torch's optimizers"
    if any(isinstance(each, Optimizer) for each in compat.tree_leaves(list(vars(optimizer).values()))):
        return f"{name} wraps another optimizer"
    try:
        (together, settings), (apart, other_settings) = (_tried(optimizer, device, each) for each in (False, True))
    except Exception as error:
        return f"{name} could not be tried on scratch weights ({refusal(error)})"
    has_moved = all(each.any() for each in together)
    if has_moved and settings == other_settings and worst_of(apart, together) <= Bounds.FORMULA.exact:
        return None
    return f"{name} does not treat each parameter alone"


def _tried(optimizer: Optimizer, device: torch.device, is_apart: bool) -> tuple[list[Tensor], list[float]]:
    """How far the weights moved, and the numbers that the optimizer then keeps for them all."""
    twin, weights = _scratch_copy(optimizer, device)
    before = [weight.detach().clone() for weight in weights]
    generator = torch.Generator().manual_seed(1)
    with borrowed_randomness(device), torch.no_grad():
        for _ in range(_STEPS):
            sizes = _GRADIENT_SIZES * len(twin.param_groups)
            gradients = [torch.randn(_SHAPE, generator=generator).to(device) * size for size in sizes]
            for chosen in [[], *([weight] for weight in weights)] if is_apart else [weights]:
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.grad = gradient if any(weight is each for each in chosen) else None
                step_without_hooks(twin)
    tables = [vars(twin), *twin.param_groups]
    numbers = [value for table in tables for value in table.values() if isinstance(value, int | float)]
    return [weight.detach() - start for weight, start in zip(weights, before, strict=True)], numbers


def _scratch_copy(optimizer: Optimizer, device: torch.device) -> tuple[Optimizer, list[Tensor]]:
    """With the same settings, but a learning rate that shows, and new weights in each group."""
    generator = torch.Generator().manual_seed(0)
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    twin.state, twin.param_groups = defaultdict(dict), []
    for group in optimizer.param_groups:
        own = copy.deepcopy({name: value for name, value in group.items() if name != "params"})
        own["params"] = [nn.Parameter(torch.randn(_SHAPE, generator=generator).to(device)) for _ in _GRADIENT_SIZES]
        if own.get("lr") is not None:
            own["lr"] = own["lr"] * 0 + _RATE  # it may be a tensor
        twin.param_groups.append(own)
    return twin, [weight for group in twin.param_groups for weight in group["params"]]
