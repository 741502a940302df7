"""A frozen linear layer and its LoRA adapter as one autograd node, which saves its input once, in the compute dtype."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.pooled import PooledLinear
from ..core import Capabilities, Pack, Record, RunContext, Saving, switched_off
from ..plan import Decision
from ..utils.fallback import first_order
from ..utils.model import find_head, lora_layers
from ..utils.patch import has_class_forward, own_forward, swap_forward
from ..utils.quantised import dequantiser
from .inputs import keep_input
from .linear import SAVED, LinearCall, Operands, base_operands, is_dense, is_untouched

# PEFT's layers whose forward is `base(x) + B(A(dropout(x))) * scaling`.
_PLAIN_FORWARDS = {
    ("peft.tuners.lora.layer", "Linear.forward"),
    ("peft.tuners.lora.bnb", "Linear4bit.forward"),
    ("peft.tuners.lora.bnb", "Linear8bitLt.forward"),
    ("peft.tuners.lora.hqq", "HqqLoraLinear.forward"),
}


def why_layers_stay(context: RunContext) -> str | None:
    """Why no layer of this run can be fused."""
    if context.sharding:
        return f"{context.sharding} shards the weights; DDP and ZeRO-2 allow fused layers"
    return "torch.compile fuses these layers itself" if context.compiled else context.unsupported


class FusedLora(Saving):
    name = "fused_lora"

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        head = find_head(model)
        # The fused loss replays an adapted head, and dequantises it once for all chunks.
        self.layers = [layer for layer in lora_layers(model) if layer is not head or not context.config.fused_loss]
        self.obstacle = why_layers_stay(context) if context.config.fused_lora else switched_off(self.name)
        self.obstacle = self.obstacle or (None if self.layers else "no LoRA layers to fuse")

    def apply(self, pack: Pack) -> AbstractContextManager[None]:
        return fused_lora(self.layers, pack.record)

    def status(self, record: Record) -> dict[str, Decision]:
        problems = Counter(map(_obstacle, self.layers))
        fused = len(record.noted("fused LoRA layer")) if record.counts else problems[None]
        notes = [f"{fused} of {len(self.layers)} LoRA layers {'fused' if record.counts else 'can be fused'}"]
        notes += [f"{count} left to PEFT because {why}" for why, count in problems.items() if why]
        notes += record.noted("LoRA call left to PEFT") if fused < problems[None] else []
        return {self.name: Decision(bool(fused), "; ".join(notes))}


def _obstacle(layer: Any) -> str | None:
    """Why this layer has to run through PEFT's own code with the adapters that are active now, if it does."""
    forward = type(layer).forward
    replaced = not has_class_forward(layer) and not isinstance(own_forward(layer), FusedLayer)
    if (forward.__module__, forward.__qualname__) not in _PLAIN_FORWARDS or replaced:
        return "the layer is not a plain linear one"
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or layer.merged:
        return "not exactly one adapter is active and unmerged"
    if names[0] in layer.lora_variant:
        return "the adapter is a variant of LoRA"
    base, down, up = layer.base_layer, layer.lora_A[names[0]], layer.lora_B[names[0]]
    dropout = layer.lora_dropout[names[0]]
    if not all(map(is_untouched, (base, down, up, dropout))):
        return "an inner layer has hooks"
    if type(down) not in (nn.Linear, PooledLinear) or type(up) is not nn.Linear or down.bias is not None:
        return "the adapter's own layers have been replaced"
    if type(dropout) not in (nn.Identity, nn.Dropout) or getattr(dropout, "p", 0) == 1:
        return "the adapter's dropout is not an ordinary one"
    if base.weight.requires_grad if is_dense(base) else dequantiser(base) is None:
        return "the base weight trains, or is in an unknown format"
    return None


@contextmanager
def fused_lora(layers: list[Any], record: Record | None = None) -> Iterator[None]:
    """Fuse those of the layers that can be."""
    with ExitStack() as stack:
        for layer in layers:
            if _obstacle(layer) is None:
                stack.enter_context(swap_forward(layer, FusedLayer(layer, record or Record())))
        yield


class FusedLayer:
    """The forward that takes the place of PEFT's.

    An objective may disable or switch adapters for a reference pass. That pass is fused too, so that it rounds exactly
    as the policy's does, and a fresh adapter gives log-ratios of zero.
    """

    def __init__(self, layer: Any, record: Record) -> None:
        self.layer, self.record, self.stock = layer, record, own_forward(layer)
        self.checked = list(layer.active_adapters)

    def prepare(self, x: Tensor) -> tuple[LinearCall, Operands] | None:
        """How to run the layer on `x` as it is set up at this moment, or None if PEFT has to."""
        layer, base = self.layer, self.layer.base_layer
        if layer.merged or (layer.active_adapters != self.checked and _obstacle(layer)):
            return None
        operands, scale, rate = base_operands(base), 1.0, 0.0
        if not layer.disable_adapters:
            name = next(name for name in layer.active_adapters if name in layer.lora_A)
            up, dropout = layer.lora_B[name], layer.lora_dropout[name]
            operands = operands._replace(down=layer.lora_A[name].weight, up=up.weight, up_bias=up.bias)
            scale, rate = layer.scaling[name], getattr(dropout, "p", 0.0) if dropout.training else 0.0
        if (call := LinearCall.of(base, x, operands, scale, rate)) is None:
            self.record.note("LoRA call left to PEFT", "fusing needs one device for a layer, and fp16=True for fp16")
            return None
        self.record.note("fused LoRA layer", id(layer))
        return call, operands

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or (prepared := self.prepare(x)) is None:
            return self.stock(x, *args, **kwargs)
        call, operands = prepared
        return _Lora.apply(call, x, *operands).to(call.output_dtype)


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: LinearCall, x: Tensor, *operands: Tensor | None) -> Tensor:
        rows, kept, ctx.restore = keep_input(x, call.dtype, call.reads_input(ctx.needs_input_grad[2:]))
        output, saved = call.forward(rows, operands)
        ctx.call, ctx.shape = call, x.shape
        ctx.save_for_backward(*kept, *saved)
        return output.view(*x.shape[:-1], -1).detach()  # not a view to autograd, so the model may change it in place

    @staticmethod
    @first_order("fused_lora", "fused_layers")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, (_, want_input, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        rows, gradient = ctx.restore(saved[:-SAVED]), gradient.reshape(-1, gradient.shape[-1])
        d_x, parts = ctx.call.backward(gradient, rows, saved[-SAVED:], needs, want_input)
        return None, None if d_x is None else d_x.view(ctx.shape), *parts
