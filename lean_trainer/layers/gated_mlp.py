"""A gated MLP, `down(activation(gate(x)) * up(x))`, as one autograd node.

It saves the outputs of gate and up, and recomputes the activation and the product in backward: two tensors of the wide
size, where autograd keeps four. An MLP is recognised by what it computes, with small stand-ins for its projections.
"""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import compat
from ..modules.forwards import (
    computes_as_its_class,
    has_class_forward,
    must_be_called,
    own_forward,
    without_default_kernels,
)
from ..modules.sharding import unsharded
from ..modules.snapshot import Outline
from ..modules.trial import settings_of, trial
from ..ops.agree import Bounds, worst_of
from ..ops.kernel_choice import gate_for
from ..ops.tensors import Context, first_order
from ..ops.torch_kernels import ACTIVATIONS, Activation
from ..saving import Record, Switch
from ..utils.patch import swap
from .forwards import FusedForward, installed, keep_input
from .lora import OPERANDS, SAVED, BaseLayer, FusedLayer, LinearCall, is_untouched

_HOST, _WIDTH = torch.device("cpu"), 12


@dataclass(frozen=True)
class Form:
    """The names of the gate, up and down projections. With two names, the first makes gate and up side by side."""

    names: tuple[str, ...]
    activation: Activation

    def halves(self, wide: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(wide) == 2:
            return wide
        return wide[0].chunk(2, -1)


Mlps = list[tuple[nn.Module, Form]]


def _is_projection(module: nn.Module) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def find_mlps(model: nn.Module) -> Mlps:
    known: dict[Any, Form | None] = {}
    mlps = []
    for module in model.modules():
        children = compat.own_children(module)
        if not 2 <= len(children) <= 5 or compat.own_parameters(module) or compat.own_buffers(module):
            continue
        names = tuple(name for name, child in children.items() if _is_projection(child))
        others = [child for name, child in children.items() if name not in names and child is not None]
        has_weights = any(True for child in others for _ in child.parameters())
        if len(names) not in (2, 3) or has_weights or not has_class_forward(module):
            continue
        if not all(map(computes_as_its_class, others)):
            continue
        key = type(module), names, settings_of(module), tuple((type(child), settings_of(child)) for child in others)
        if key not in known:
            known[key] = _form(module, names)
        if (form := known[key]) is not None:
            mlps.append((module, form))
    return mlps


def _form(module: nn.Module, names: tuple[str, ...]) -> Form | None:
    generator = torch.Generator().manual_seed(0)
    with _HOST, torch.enable_grad(), torch.autocast("cpu", enabled=False):
        scales = torch.tensor([0.1, 0.5, 1.0, 2.0, 30.0, 1e4])[:, None]  # large enough for a clamp to show
        x = (torch.randn(2, 6, _WIDTH, generator=generator) * scales).requires_grad_()
        upstream = torch.randn(x.shape, generator=generator)

        def results(output: Tensor) -> list[Tensor]:
            """One tensor for each scale."""
            return list(torch.cat([output, *torch.autograd.grad(output, x, upstream)]).transpose(0, 1))

        for order in itertools.permutations(names):
            sizes = [_WIDTH] * 3 if len(order) == 3 else [2 * _WIDTH, _WIDTH]
            layers = [partial(F.linear, weight=torch.randn(size, _WIDTH, generator=generator) / 3) for size in sizes]
            try:
                expected = [results(_run_on(module, order, layers, x, training)) for training in (False, True)]
            except (RuntimeError, TypeError, ValueError, AttributeError, IndexError):  # it is something else
                continue
            for form in (Form(order, activation) for activation in ACTIVATIONS):
                gate, up = form.halves([layer(x) for layer in layers[:-1]])
                got = results(layers[-1](form.activation.forward(gate) * up))
                if all(worst_of(got, each) <= Bounds.FORMULA.exact for each in expected):
                    return form
    return None


def _run_on(module: nn.Module, names: Sequence[str], layers: Sequence[Any], x: Tensor, training: bool) -> Tensor:
    """The module's own forward, with these functions in place of its projections."""
    with trial(module, _HOST, training), without_default_kernels(module), ExitStack() as stack:
        for name, layer in zip(names, layers, strict=True):
            stack.enter_context(swap(module, name, layer))
        for name, child in module.named_children():
            if name not in names:
                stack.enter_context(unsharded(child))
        return type(module).forward(module, x)


def fused_mlps(mlps: Mlps, record: Record | None = None) -> AbstractContextManager[None]:
    """Use this with `fused_lora`: an MLP is fused only if its adapted projections are."""
    return installed([FusedMlp(module, form) for module, form in mlps], record)


class FusedMlp(FusedForward):
    def __init__(self, module: nn.Module, form: Form) -> None:
        super().__init__(module)
        self.form = form
        self.activations = {name: child for name, child in module.named_children() if name not in form.names}
        self._examine()

    def _examine(self) -> None:
        children = compat.own_children(self.module)
        self.children = dict(children)
        self.outline = Outline(filter(None, children.values()))
        self.layers: list[FusedLayer | BaseLayer] = []
        is_same = all(
            children.get(name) is each and computes_as_its_class(each) for name, each in self.activations.items()
        )
        if not is_same or any(map(must_be_called, self.module.children())):
            return
        for layer in (children[name] for name in self.form.names):
            if isinstance(forward := own_forward(layer), FusedLayer):
                self.layers.append(forward)
            elif is_untouched(layer):
                self.layers.append(BaseLayer(layer))

    def __call__(self, *args: Any, **kwargs: object) -> Tensor:
        if len(args) != 1 or kwargs or self.is_outdated():
            return self.run_stock(*args, **kwargs)
        if compat.own_children(self.module) != self.children or self.outline.has_changed():
            self._examine()
        prepared = [each for layer in self.layers if (each := layer.prepare(args[0])) is not None]
        if len(prepared) < len(self.form.names) or len({call.dtype for call, _ in prepared}) > 1:
            return self.run_stock(*args)
        calls, operands = zip(*prepared, strict=True)
        self.record.counts.mlps.add(id(self.module))
        return _GatedMlp.apply(self.form, calls, args[0], *itertools.chain(*operands)).to(calls[-1].output_dtype)


def _groups(values: Sequence[Any], size: int, count: int) -> list[Sequence[Any]]:
    return [values[index * size : (index + 1) * size] for index in range(count)]


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, form: Form, calls: Sequence[LinearCall], x: Tensor, *flat: Tensor | None) -> Tensor:
        *operands, last = _groups(flat, OPERANDS, len(calls))
        needs = _groups(ctx.needs_input_grad[3:], OPERANDS, len(calls))
        rows, kept, ctx.restore = keep_input(x, calls[0].dtype, any(map(LinearCall.reads_input, needs[:-1])))
        wide, saved = zip(*(call.forward(rows, own) for call, own in zip(calls, operands, strict=False)), strict=True)
        gate, up = form.halves(wide)
        output, saved_last = calls[-1].forward(gate_for(form.activation, gate, up).output(), last)
        ctx.form, ctx.calls, ctx.needs, ctx.shape = form, calls, needs, x.shape
        ctx.save_for_backward(*itertools.chain(*saved), *saved_last, gate, up, *kept)
        return output.view(*x.shape[:-1], -1).detach()

    @staticmethod
    @first_order(Switch.FUSED_LORA, Switch.FUSED_LAYERS)
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors, calls, needs, activation = ctx.saved_tensors, ctx.calls, ctx.needs, ctx.form.activation
        saved, (gate, up, *kept) = _groups(tensors, SAVED, len(calls)), tensors[SAVED * len(calls) :]
        gating = gate_for(activation, gate, up)
        product = gating.recomputed() if LinearCall.reads_input(needs[-1]) else None
        d_product, last = calls[-1].backward(gradient.reshape(gate.shape[0], -1), product, saved[-1], needs[-1], True)
        del product
        d_wide = gating.gradients(d_product, joined=len(calls) == 2)
        del d_product
        rows, want_input, d_x, parts = ctx.restore(kept), ctx.needs_input_grad[2], None, []
        for call, upstream, own, wanted in zip(calls, d_wide, saved, needs, strict=False):
            part, gradients = call.backward(upstream, rows, own, wanted, want_input)
            d_x = part if d_x is None else d_x.add_(part)
            parts += gradients
        return None, None, None if d_x is None else d_x.view(ctx.shape), *parts, *last
