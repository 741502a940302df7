"""A frozen linear layer and its LoRA adapter as one autograd node.

PEFT casts the input to the adapter's fp32, keeps that copy, and makes three more tensors of the output's size.
Here the input is saved once in the compute dtype, and the two products are summed in place.
A quantised weight is dequantised again in backward rather than kept.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..matmul import product, product_into
from ..precision import autocast_dtype, compute_dtype, wide_dtype
from ..swap import has_class_forward, has_hooks, is_offloaded, own_forward, swap_forward
from .pooled import PooledLinear
from .quantised import dequantiser, is_4bit

# PEFT's layers whose forward is `base(x) + B(A(dropout(x))) * scaling`.
_PLAIN_FORWARDS = {
    ("peft.tuners.lora.layer", "Linear.forward"),
    ("peft.tuners.lora.bnb", "Linear4bit.forward"),
    ("peft.tuners.lora.bnb", "Linear8bitLt.forward"),
    ("peft.tuners.lora.hqq", "HqqLoraLinear.forward"),
}


def lora_layers(model: nn.Module) -> list[Any]:
    peft = sys.modules.get("peft.tuners.lora.layer")
    return [module for module in model.modules() if peft and isinstance(module, peft.LoraLayer)]


def obstacle(layer: Any) -> str | None:
    """Why this layer has to run through PEFT's own code, if it does."""
    forward = type(layer).forward
    if (forward.__module__, forward.__qualname__) not in _PLAIN_FORWARDS or not has_class_forward(layer):
        return "the layer is not a plain linear one"
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or layer.merged or layer.disable_adapters:
        return "not exactly one adapter is active and unmerged"
    if names[0] in layer.lora_variant:
        return "the adapter is a variant of LoRA"
    down, up, dropout = layer.lora_A[names[0]], layer.lora_B[names[0]], layer.lora_dropout[names[0]]
    inner = (layer.base_layer, down, up, dropout)
    if any(has_hooks(module) or is_offloaded(module) or not has_class_forward(module) for module in inner):
        return "an inner layer has hooks"
    if type(down) not in (nn.Linear, PooledLinear) or type(up) is not nn.Linear or down.bias is not None:
        return "the adapter's own layers have been replaced"
    if type(dropout) not in (nn.Identity, nn.Dropout) or getattr(dropout, "p", 0) == 1:
        return "the adapter's dropout is not an ordinary one"
    if _weight_getter(layer.base_layer) is None:
        return "the base weight trains, or is in an unknown format"
    return None


def _weight_getter(base: Any) -> Callable[[], Tensor] | None:
    transposed = (type(base).__module__, type(base).__name__) == ("transformers.pytorch_utils", "Conv1D")
    if (transposed or type(base) is nn.Linear) and not type(base.weight).__module__.startswith("torchao."):
        weight = base.weight
        if weight.requires_grad or not weight.is_floating_point() or hasattr(weight, "__tensor_flatten__"):
            return None
        return (lambda: weight.T) if transposed else (lambda: weight)
    return dequantiser(base)


@contextmanager
def fused_lora(layers: list[Any]) -> Iterator[None]:
    """Fuse those of the layers that can be."""
    casts = _SharedCast()
    with ExitStack() as stack:
        for layer in layers:
            if obstacle(layer) is None:
                stack.enter_context(swap_forward(layer, _FusedLayer(layer, casts)))
        yield


class _SharedCast:
    """Lets projections of one input, such as query, key and value, save one cast copy of it between them."""

    def __init__(self) -> None:
        self.key: tuple[Any, ...] = ()
        self.source = self.copy = weakref.ref(torch.empty(0))

    def __call__(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.dtype == dtype:
            return x
        copy = self.copy()
        if copy is None or self.source() is not x or self.key != (x._version, dtype):
            copy = x.detach().to(dtype)
            self.source, self.copy, self.key = weakref.ref(x), weakref.ref(copy), (x._version, dtype)
        return copy


class _FusedLayer:
    def __init__(self, layer: Any, casts: _SharedCast) -> None:
        self.layer, self.casts, self.stock = layer, casts, own_forward(layer)
        self.active = list(layer.active_adapters)
        self.name = next(name for name in self.active if name in layer.lora_A)
        self.base, self.dropout = layer.base_layer, layer.lora_dropout[self.name]
        self.down, self.up = layer.lora_A[self.name], layer.lora_B[self.name]
        self.weight, self.training = _weight_getter(self.base), self.base.training

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer = self.layer
        changed = layer.disable_adapters or layer.merged or layer.active_adapters != self.active  # by a custom loss
        dtype = compute_dtype(x.device, vars(self.base).get("compute_dtype") or x.dtype)
        # Without autocast there is no loss scale, and the adapter's gradients would vanish in fp16.
        unscaled = dtype == torch.float16 and autocast_dtype(x.device) is None
        down, up = self.down.weight, self.up.weight
        if args or kwargs or changed or self.base.training != self.training or unscaled or x.device != up.device:
            return self.stock(x, *args, **kwargs)
        rate = getattr(self.dropout, "p", 0.0) if self.dropout.training else 0.0
        settings = self.weight, self.casts(x, dtype), layer.scaling[self.name], rate
        output = _Lora.apply(settings, x, down, up, self.base.bias, self.up.bias)
        return output.to(x.dtype) if is_4bit(self.base) else output


class _Lora(torch.autograd.Function):
    """Autograd casts each gradient to its input's dtype, so fp32 master weights get fp32 gradients."""

    @staticmethod
    def forward(
        ctx: Any, settings: Any, x: Tensor, down: Tensor, up: Tensor, bias: Tensor | None, up_bias: Tensor | None
    ) -> Tensor:
        ctx.weight, cast, ctx.scale, rate = settings
        dtype, rows = cast.dtype, cast.reshape(-1, cast.shape[-1])
        dropped, kept = torch.native_dropout(rows, rate, True) if rate else (rows, None)
        ctx.boost = 1 / (1 - rate)
        narrow = product(dropped, down.to(dtype).T)
        if up_bias is not None:
            bias = up_bias * ctx.scale if bias is None else bias + up_bias * ctx.scale
        output = rows.new_empty(*x.shape[:-1], len(up))
        # The small term goes in first, so that the sum is rounded once.
        flat = output.view(-1, len(up))
        product_into(flat, narrow, up.to(dtype).T, None if bias is None else bias.to(dtype), ctx.scale)
        product_into(flat, rows, ctx.weight().to(dtype).T, flat)
        ctx.save_for_backward(cast, kept, narrow, down, up)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cast, kept, narrow, down, up = ctx.saved_tensors
        _, want_x, want_down, want_up, want_bias, want_up_bias = ctx.needs_input_grad
        dtype, rows = cast.dtype, cast.reshape(-1, cast.shape[-1])
        gradient = gradient.reshape(-1, len(up))
        d_narrow = product(gradient, up.to(dtype)).mul_(ctx.scale * ctx.boost)
        d_up = product(gradient.T, narrow).to(up.dtype).mul_(ctx.scale) if want_up else None
        d_down = product(d_narrow.T, rows if kept is None else rows * kept) if want_down else None
        d_x = None
        if want_x:
            d_x = product(d_narrow, down.to(dtype))
            d_x = d_x if kept is None else d_x.mul_(kept)
            d_x = product_into(d_x, gradient, ctx.weight().to(dtype), d_x).view(cast.shape)
        total = gradient.sum(0, dtype=wide_dtype(dtype)) if want_bias or want_up_bias else None
        d_up_bias = total * ctx.scale if want_up_bias and total is not None else None
        return None, d_x, d_down, d_up, total if want_bias else None, d_up_bias
