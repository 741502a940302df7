"""Finding a model's RMS norms, and running them through the one that saves only its input.

Each modelling file has its own class for this. One is recognised by what it computes: a trial compares its output and
gradients with the formula's.
"""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core import Record
from ..ops.rms_norm import Formula, rms_norm
from ..utils import compat
from ..utils.hub_kernels import computes_as_its_class
from ..utils.patch import is_offloaded, swap_item
from ..utils.precision import autocast_dtype
from ..utils.probing import settings_of, trial
from ..utils.walk import all_modules
from .inputs import mark_recomputable
from .install import FusedForward, installed

Norms = list[tuple[nn.Module, Formula]]
_HOST = torch.device("cpu")


def find_norms(model: nn.Module) -> Norms:
    known: dict[Any, Formula | None] = {}
    norms = []
    for module in all_modules(model):
        weights = {name: weight for name, weight in compat.own_parameters(module).items() if weight is not None}
        weight = weights.pop("weight", None)
        simple = weight is None or (type(weight) is nn.Parameter and weight.ndim == 1 and weight.itemsize <= 4)
        if weights or not simple or compat.own_children(module) or compat.own_buffers(module):
            continue
        epsilons = [value for value in vars(module).values() if type(value) is float and 0 < value < 0.01]
        if not epsilons or not computes_as_its_class(module) or is_offloaded(module):
            continue
        key = type(module), None if weight is None else weight.shape, settings_of(module)
        if key not in known:
            known[key] = _formula(module, weight, epsilons)
        if (formula := known[key]) is not None:
            norms.append((module, formula))
    return norms


def _formula(module: nn.Module, own_weight: Tensor | None, epsilons: list[float]) -> Formula | None:
    generator, width = torch.Generator().manual_seed(0), 24 if own_weight is None else len(own_weight)
    with _HOST, torch.enable_grad(), torch.autocast("cpu", enabled=False):
        scales = torch.tensor([1e-4, 1e-2, 1.0, 1e3])[:, None]  # small enough for epsilon to show
        x = (torch.randn(2, 4, width, generator=generator).add_(0.5) * scales).requires_grad_()
        weight = None if own_weight is None else torch.randn(width, generator=generator).requires_grad_()
        upstream = torch.randn(x.shape, generator=generator)

        def results(output: Tensor) -> Tensor:
            d_x, *d_weight = torch.autograd.grad(output, [x] if weight is None else [x, weight], upstream)
            return torch.cat([part.flatten() for part in (output, d_x * scales, *d_weight)])

        expected = []
        for training in (False, True):
            try:
                with trial(module, _HOST, training), swap_item(compat.own_parameters(module), "weight", weight):
                    expected.append(results(type(module).forward(module, x)))
            except (RuntimeError, TypeError, ValueError, AttributeError, IndexError):  # it is something else
                return None
        for formula in (Formula(epsilon, offset) for epsilon in epsilons for offset in (0.0, 1.0)):
            got = results(rms_norm(x, weight, formula))
            if all(torch.allclose(got, each, rtol=1e-4, atol=1e-4) for each in expected):
                return formula
    return None


def fused_norms(norms: Norms, record: Record | None = None) -> AbstractContextManager[None]:
    return installed(norm_forwards(norms), record)


def norm_forwards(norms: Norms) -> list["FusedNorm"]:
    formulas: dict[Hashable, Formula] = {}
    return [FusedNorm(module, formula, formulas) for module, formula in norms]


class FusedNorm(FusedForward):
    """`formulas` is shared by a model's norms, and adds the dtype that each class returns for each kind of input."""

    def __init__(self, module: nn.Module, formula: Formula, formulas: dict[Hashable, Formula]) -> None:
        super().__init__(module)
        self.formula, self.formulas = formula, formulas

    def __call__(self, *args: Any, **kwargs: object) -> Tensor:
        weight = compat.own_parameters(self.module).get("weight")
        x = args[0] if len(args) == 1 and not kwargs and not self.is_outdated() else None
        if x is None or x.itemsize > 4 or not x.numel() or (weight is not None and x.shape[-1] != weight.shape[0]):
            return self.run_stock(*args, **kwargs)
        code = getattr(self.stock, "__func__", None)
        key = code, self.formula, x.dtype, None if weight is None else weight.dtype, autocast_dtype(x.device)
        if key not in self.formulas:
            with torch.no_grad():
                self.formulas[key] = self.formula._replace(dtype=self.run_stock(x[(slice(1),) * (x.ndim - 1)]).dtype)
        formula = self.formulas[key]
        output = rms_norm(x, weight, formula)
        if torch.is_grad_enabled():
            mark_recomputable(output, partial(rms_norm, formula=formula), x, weight)
        self.record.note("fused norm", id(self.module))
        return output
