"""RMS norms that save their input as it is, where the models' own save two fp32 copies and one more.

Each modelling file has its own class for this. One is recognised by what it computes: a trial compares its output
and gradients with the formula's.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..loss.rows import block_rows
from ..precision import autocast_dtype
from ..swap import fork_rng, has_class_forward, is_offloaded, own_forward, swap_forward, swap_item

Formula = tuple[float, float]  # epsilon, and what is added to the weight


def find_norms(model: nn.Module) -> list[tuple[nn.Module, Formula]]:
    known: dict[Any, Formula | None] = {}
    norms = []
    for module in model.modules():
        weights = [weight for weight in module._parameters.values() if weight is not None]
        weight = module._parameters.get("weight")
        simple = len(weights) == 1 and type(weight) is nn.Parameter and weight.ndim == 1 and weight.itemsize <= 4
        if not simple or module._modules or module._buffers or not has_class_forward(module) or is_offloaded(module):
            continue
        settings = {k: v for k, v in vars(module).items() if not k.startswith("_") and k not in ("training", "forward")}
        key = type(module), weights[0].shape, repr(settings)
        if key not in known:
            known[key] = _formula(module, [value for value in settings.values() if isinstance(value, float)])
        if (formula := known[key]) is not None:
            norms.append((module, formula))
    return norms


def _formula(module: Any, epsilons: list[float]) -> Formula | None:
    generator = torch.Generator().manual_seed(0)
    width = len(module.weight)
    with torch.device("cpu"), torch.enable_grad(), torch.autocast("cpu", enabled=False), fork_rng(torch.device("cpu")):
        scales = torch.tensor([1e-4, 1e-2, 1.0, 1e3])[:, None]  # small enough for epsilon to show
        x = (torch.randn(2, 4, width, generator=generator).add_(0.5) * scales).requires_grad_()
        weight = torch.randn(width, generator=generator).requires_grad_()
        upstream = torch.randn(x.shape, generator=generator)

        def results(output: Tensor) -> list[Tensor]:
            d_x, d_weight = torch.autograd.grad(output, (x, weight), upstream)
            return [output, d_x * scales, d_weight]

        try:
            with swap_item(module._parameters, "weight", weight):
                expected = results(own_forward(module)(x))
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError):  # it is something else
            return None
        for formula in ((epsilon, offset) for epsilon in epsilons for offset in (0.0, 1.0)):
            got = results(_RmsNorm.apply(x, weight, formula, torch.float32))
            if all(torch.allclose(a, b, rtol=1e-4, atol=1e-4) for a, b in zip(got, expected, strict=True)):
                return formula
    return None


@contextmanager
def fused_norms(norms: list[tuple[nn.Module, Formula]]) -> Iterator[None]:
    dtypes: dict[Any, torch.dtype] = {}
    with ExitStack() as stack:
        for module, formula in norms:
            if has_class_forward(module):  # or else it has been given a kernel
                stack.enter_context(swap_forward(module, _FusedNorm(module, formula, dtypes)))
        yield


class _FusedNorm:
    def __init__(self, module: Any, formula: Formula, dtypes: dict[Any, torch.dtype]) -> None:
        self.module, self.formula, self.dtypes, self.stock = module, formula, dtypes, own_forward(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        weight = self.module.weight
        if kwargs or len(args) != 1 or args[0].shape[-1] != len(weight) or args[0].itemsize > 4 or not args[0].numel():
            return self.stock(*args, **kwargs)
        x = args[0]
        key = type(self.module), x.dtype, weight.dtype, autocast_dtype(x.device)
        if key not in self.dtypes:  # the classes differ in the dtype they return
            with torch.no_grad():
                self.dtypes[key] = self.stock(x[(slice(1),) * (x.ndim - 1)]).dtype
        epsilon, offset = self.formula
        if x.is_cuda and not offset and x.dtype == weight.dtype == self.dtypes[key]:  # torch has a kernel there
            with torch.autocast("cuda", enabled=False):
                return nn.functional.rms_norm(x, weight.shape, weight, epsilon)
        return _RmsNorm.apply(x, weight, self.formula, self.dtypes[key])


def _blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A few rows of each at a time, so that the fp32 copies stay small."""
    rows = block_rows(tensors[0].shape[-1], tensors[0].device)
    return zip(*(tensor.reshape(-1, tensor.shape[-1]).split(rows) for tensor in tensors), strict=True)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, formula: Formula, dtype: torch.dtype) -> Tensor:
        epsilon, ctx.offset = formula
        output, inverse = x.new_empty(x.shape, dtype=dtype), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
        gain = weight.float() + ctx.offset
        for rows, result, factor in _blocks(x, output, inverse):
            wide = rows.to(torch.float32, copy=True)
            torch.rsqrt(wide.square().mean(-1, keepdim=True).add_(epsilon), out=factor)
            result.copy_(wide.mul_(factor).mul_(gain))
        ctx.save_for_backward(x, weight, inverse)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse = ctx.saved_tensors
        gain = weight.float() + ctx.offset
        d_x, d_weight = x.new_empty(x.shape), torch.zeros_like(gain) if ctx.needs_input_grad[1] else None
        for rows, upstream, factor, result in _blocks(x, gradient, inverse, d_x):
            unit, upstream = rows.to(torch.float32, copy=True).mul_(factor), upstream.to(torch.float32, copy=True)
            if d_weight is not None:
                d_weight += (upstream * unit).sum(0)
            along = (upstream.mul_(gain) * unit).mean(-1, keepdim=True)
            result.copy_(upstream.addcmul_(unit, along, value=-1).mul_(factor))
        return d_x, d_weight, None, None
