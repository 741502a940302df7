"""A frozen linear layer and its LoRA adapter as one autograd node, which saves its input once, in the compute dtype."""

from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..adapters.pooled import PooledLinear
from ..core import Capabilities, Pack, Record, RunContext, Saving, switched_off
from ..plan import Decision
from ..utils import compat
from ..utils.autograd import Context
from ..utils.fallback import Switch, first_order
from ..utils.model import expert_modules, find_head, lora_layers
from ..utils.outline import Outline
from ..utils.patch import has_class_forward, own_forward
from ..utils.quantised import dequantiser
from ..utils.walk import all_modules
from .inputs import keep_input
from .install import FusedForward, installed
from .linear import SAVED, BaseLayer, LinearCall, Operands, is_dense, is_untouched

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
    name = Switch.FUSED_LORA

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        head = find_head(model)
        # The fused loss replays an adapted head, and dequantises it once for all chunks.
        self.layers = [layer for layer in lora_layers(model) if layer is not head or not context.config.fused_loss]
        if expert_modules(model):  # their adapters and their routers' are `fused_experts`' to count
            self.layers = [layer for layer in self.layers if not hasattr(layer, "parameter_name")]
        self.obstacle = why_layers_stay(context) if context.config.fused_lora else switched_off(self.name)
        self.obstacle = self.obstacle or (None if self.layers else "no LoRA layers to fuse")
        known = [layer for layer in self.layers if layer not in capabilities.origin.around_foreign]
        self.forwards = [] if self.obstacle else [FusedLayer(layer) for layer in known if _is_plain(layer)]

    def apply(self, pack: Pack) -> AbstractContextManager[None]:
        return installed(self.forwards, pack.record)

    def status(self, record: Record) -> dict[str, Decision]:
        problems = Counter(map(_obstacle, self.layers))
        fused = len(record.noted("fused LoRA layer")) if record.counts else problems[None]
        notes = [f"{fused} of {len(self.layers)} LoRA layers {'fused' if record.counts else 'can be fused'}"]
        notes += [f"{count} left to PEFT because {why}" for why, count in problems.items() if why]
        notes += record.noted("LoRA call left to PEFT") if fused < problems[None] else []
        return {self.name: Decision(bool(fused), "; ".join(notes))}


def _is_plain(layer: nn.Module) -> bool:
    forward = type(layer).forward
    return (forward.__module__, forward.__qualname__) in _PLAIN_FORWARDS


def _obstacle(layer: Any) -> str | None:
    """Why this layer has to run through PEFT's own code with the adapters that are active now, if it does."""
    replaced = not has_class_forward(layer) and not isinstance(own_forward(layer), FusedLayer)
    if not _is_plain(layer) or replaced:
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
    if "weight" not in compat.own_parameters(down) or compat.own_parameters(up).keys() != {"weight", "bias"}:
        return "the adapter's weights have been replaced"
    if base.weight.requires_grad if is_dense(base) else dequantiser(base) is None:
        return "the base weight trains, or is in an unknown format"
    return None


def fused_lora(layers: Iterable[nn.Module], record: Record | None = None) -> AbstractContextManager[None]:
    """Fuse those of the layers that can be."""
    return installed([FusedLayer(layer) for layer in layers if _is_plain(layer)], record)


class _Adapter(NamedTuple):
    name: str
    down: dict[str, Tensor]  # the parameters of `lora_A`
    up: dict[str, Tensor]
    dropout: dict[str, Any]  # the attributes of the dropout layer


class FusedLayer(FusedForward):
    """The forward that takes the place of PEFT's.

    An objective may disable or switch adapters for a reference pass. That pass is fused too, so that it rounds exactly
    as the policy's does, and a fresh adapter gives log-ratios of zero.
    """

    module: Any

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self._examine()

    def _examine(self) -> None:
        layer = self.module
        self.children = dict(compat.own_children(layer))
        self.outline = Outline(all_modules(layer)[1:])
        self.state = self._state()
        self.adapter = None
        if _obstacle(layer) is None:
            name = next(name for name in layer.active_adapters if name in layer.lora_A)
            down, up = (compat.own_parameters(each[name]) for each in (layer.lora_A, layer.lora_B))
            self.adapter = _Adapter(name, down, up, vars(layer.lora_dropout[name]))
            self.base = BaseLayer(layer.base_layer)

    def _state(self) -> tuple[object, ...]:
        layer = self.module
        return *layer.active_adapters, layer.merged, layer.training, len(layer.lora_variant)

    def prepare(self, x: Tensor) -> tuple[LinearCall, Operands] | None:
        """How to run the layer on `x` as it is set up at this moment, or None if PEFT has to."""
        layer = self.module
        if self._state() != self.state or compat.own_children(layer) != self.children or self.outline.has_changed():
            self._examine()
        if self.adapter is None or self.is_outdated():
            return None
        name, down, up, dropout = self.adapter
        operands, scale, rate = self.base.operands(), 1.0, 0.0
        if not layer.disable_adapters:
            operands = Operands(operands.weight, operands.bias, down["weight"], up["weight"], up["bias"])
            scale = layer.scaling[name]
            rate = dropout.get("p", 0.0) if dropout["training"] else 0.0
        call = self.base.call(x, operands, scale, rate) if rate < 1 else None
        if call is None:
            self.record.note("LoRA call left to PEFT", "fusing needs one device for a layer, and fp16=True for fp16")
            return None
        self.record.note("fused LoRA layer", id(layer))
        return call, operands

    def __call__(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if args or kwargs or (prepared := self.prepare(x)) is None:
            return self.run_stock(x, *args, **kwargs)
        call, operands = prepared
        output = _Lora.apply(call, x, *operands)
        return output if call.output_dtype == call.dtype else output.to(call.output_dtype)


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, call: LinearCall, x: Tensor, *operands: Tensor | None) -> Tensor:
        rows, kept, ctx.restore = keep_input(x, call.dtype, call.reads_input(ctx.needs_input_grad[2:]))
        output, saved = call.forward(rows, operands)
        ctx.call, ctx.shape = call, x.shape
        ctx.save_for_backward(*kept, *saved)
        return output.view(*x.shape[:-1], -1).detach()  # not a view to autograd, so the model may change it in place

    @staticmethod
    @first_order(Switch.FUSED_LORA, Switch.FUSED_LAYERS)
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, (_, want_input, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        rows, gradient = ctx.restore(saved[:-SAVED]), gradient.reshape(-1, gradient.shape[-1])
        d_x, parts = ctx.call.backward(gradient, rows, saved[-SAVED:], needs, want_input)
        return None, None if d_x is None else d_x.view(ctx.shape), *parts
