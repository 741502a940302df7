"""A frozen linear layer and its LoRA adapter as one autograd node, which saves its input once, in the compute dtype.

A linear layer, dense or quantised, with at most one LoRA adapter, computed by hand for the fused nodes. PEFT casts the
input to the adapter's fp32, keeps that copy, and makes three more tensors of the output's size. Here the two products
are summed in place, and a quantised weight is dequantised again in backward rather than kept.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import compat
from ..adapters.pooled import PooledLinear
from ..core import Capabilities, RunContext
from ..modules.forwards import has_class_forward, is_offloaded, must_be_called, own_forward
from ..modules.parts import dequantiser, expert_modules, find_head, is_4bit, is_quantised, lora_layers
from ..modules.sharding import is_shard
from ..modules.snapshot import Outline
from ..ops.matmul import product, sum_of_products, weight_gradient
from ..ops.tensors import Context, autocast_dtype, first_order, wide_dtype
from ..saving import Counts, Decision, Idle, Record, Sampling, Saving, Switch, first_reason, switched_off
from .forwards import FusedForward, installed, keep_input

Tensors = Sequence[Tensor | None]
# PEFT's layers whose forward is `base(x) + B(A(dropout(x))) * scaling`.
_PLAIN_FORWARDS = {
    ("peft.tuners.lora.layer", "Linear.forward"),
    ("peft.tuners.lora.bnb", "Linear4bit.forward"),
    ("peft.tuners.lora.bnb", "Linear8bitLt.forward"),
    ("peft.tuners.lora.hqq", "HqqLoraLinear.forward"),
}


class Operands(NamedTuple):
    """The tensors of a layer that may train, in the order in which a node takes them."""

    weight: Tensor | None  # None if it is quantised
    bias: Tensor | None
    down: Tensor | None = None
    up: Tensor | None = None
    up_bias: Tensor | None = None


OPERANDS, SAVED = len(Operands._fields), 5


def is_transposed(base: nn.Module) -> bool:
    return (type(base).__module__, type(base).__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_dense(base: nn.Module) -> bool:
    if type(base) is not nn.Linear and not is_transposed(base):
        return False
    parameters = compat.own_parameters(base)
    weight = parameters.get("weight")
    if weight is None or is_quantised(weight) or "bias" not in parameters:
        return False
    return is_shard(weight) or not hasattr(weight, "__tensor_flatten__")


def is_untouched(module: nn.Module) -> bool:
    """Whether the module's call can be skipped without anyone noticing."""
    return has_class_forward(module) and not must_be_called(module) and not is_offloaded(module)


class LinearCall(NamedTuple):
    """One call of a layer. It computes in `dtype`, and fp32 master weights get their gradients in fp32."""

    dtype: torch.dtype
    output_dtype: torch.dtype
    dequantise: Callable[[], Tensor] | None
    transposed: bool
    trained_dtype: torch.dtype
    scale: float = 1.0
    dropout: float = 0.0

    @staticmethod
    def reads_input(needs: Sequence[bool]) -> bool:
        """Whether backward needs the input, given which operands want a gradient."""
        return needs[0] or needs[2]

    def _weight(self, dense: Any) -> Tensor:
        weight = dense if self.dequantise is None else self.dequantise()
        return _cast(weight.T if self.transposed else weight, self.dtype)

    def forward(self, rows: Tensor, operands: Tensors) -> tuple[Tensor, Tensors]:
        """The output, and the `SAVED` tensors that backward wants."""
        weight, bias, down, up, up_bias = operands
        if up_bias is not None:
            bias = up_bias * self.scale if bias is None else bias + up_bias * self.scale
        if bias is not None:
            bias = bias.to(self.dtype)
        if down is None or up is None:
            return sum_of_products(rows, self._weight(weight).T, bias), (weight, None, None, None, None)
        dropped, kept = _dropout(rows, self.dropout)
        down, up = _cast(down, self.dtype), _cast(up, self.dtype)
        narrow = product(dropped, down.T)
        output = sum_of_products(rows, self._weight(weight).T, bias, (narrow, up.T, self.scale))
        return output, (weight, kept, narrow, down, up)

    def backward(
        self, gradient: Tensor, rows: Any, saved: Sequence[Any], needs: Sequence[bool], want_input: bool
    ) -> tuple[Any, Tensors]:
        """The gradients of the input and of the operands. `rows` is the input, if `reads_input`."""
        weight, kept, narrow, down, up = saved
        d_weight = d_down = d_up = d_x = None
        if needs[0]:
            left, right = (rows, gradient) if self.transposed else (gradient, rows)
            d_weight = weight_gradient(left.T, right, self.trained_dtype)
        small = None
        if narrow is not None:
            d_narrow = product(gradient, up, self.scale / (1 - self.dropout))
            if needs[3]:
                d_up = weight_gradient(gradient.T, narrow, self.trained_dtype, self.scale)
            if needs[2]:
                d_down = weight_gradient(d_narrow.T, rows if kept is None else rows * kept, self.trained_dtype)
            small = d_narrow, down, 1.0
        if want_input and small is not None and kept is not None:
            d_x = sum_of_products(gradient, self._weight(weight), product(*small).mul_(kept))
        elif want_input:
            d_x = sum_of_products(gradient, self._weight(weight), None, small)
        total: Any = gradient.sum(0, dtype=wide_dtype(self.dtype)) if needs[1] or needs[4] else None
        return d_x, (d_weight, total if needs[1] else None, d_down, d_up, total * self.scale if needs[4] else None)


def _dropout(rows: Tensor, rate: float) -> tuple[Tensor, Tensor | None]:
    if not rate:
        return (rows, None)
    return torch.native_dropout(rows, rate, True)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    return tensor.to(dtype)


def _cast_once(weight: Tensor | None, dtype: torch.dtype, sampling: Sampling) -> Tensor | None:
    if weight is None or weight.dtype == dtype:
        return weight
    if weight not in sampling.casts:
        sampling.casts[weight] = weight.to(dtype)
    return sampling.casts[weight]


class BaseLayer:
    """A dense or quantised linear layer, with what cannot change about it looked up once."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parameters = compat.own_parameters(module)
        self.is_dense = is_dense(module)
        self.is_transposed = is_transposed(module)
        self.is_4bit = is_4bit(module)

    def operands(self) -> Operands:
        if self.is_dense:
            return Operands(self.parameters["weight"], self.parameters["bias"])
        return Operands(None, getattr(self.module, "bias", None))

    def prepare(self, x: Tensor) -> tuple[LinearCall, Operands] | None:
        """How to run the layer on `x` with no adapter, or None if its own code has to."""
        operands = self.operands()
        call = self.call(x, operands)
        if call is None:
            return None
        return (call, operands)

    def call(self, x: Tensor, operands: Operands, scale: float = 1.0, dropout: float = 0.0) -> LinearCall | None:
        """None if the layer's own code has to run on this input."""
        dequantise = None
        if not self.is_dense:
            dequantise = dequantiser(self.module)
            if dequantise is None or _is_decoding(x):
                return None
        device = x.device
        autocast = autocast_dtype(device)
        dtype = vars(self.module).get("compute_dtype") or x.dtype
        if autocast is not None and dtype != torch.float64:
            dtype = autocast
        # Without autocast there is no loss scale, and an adapter's gradients would vanish in fp16.
        is_unscaled = dtype == torch.float16 and autocast is None
        stored = operands.weight if self.is_dense else next(self.module.parameters(), x)
        if is_unscaled or stored is None or stored.device != device or not x.numel():
            return None
        trained = operands.weight if operands.down is None else operands.down
        trained_dtype = dtype if trained is None else trained.dtype
        output_dtype = x.dtype if self.is_4bit else dtype
        return LinearCall(dtype, output_dtype, dequantise, self.is_transposed, trained_dtype, scale, dropout)


def _is_decoding(x: Tensor) -> bool:
    """For one new token of each sequence, a quantised layer has a kernel that never builds the dense weight."""
    return x.ndim == 3 and x.shape[1] == 1 and not torch.is_grad_enabled()


def why_layers_stay(context: RunContext) -> str | None:
    """Why no layer of this run can be fused."""
    if not context.compiled:
        return context.unsupported
    return "torch.compile fuses these layers itself"


class FusedLora(Saving):
    name = Switch.FUSED_LORA

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        head = find_head(model)
        # The fused loss replays an adapted head, and dequantises it once for all chunks.
        self.layers = [layer for layer in lora_layers(model) if layer is not head or not context.config.fused_loss]
        if expert_modules(model):  # their adapters and their routers' are `fused_experts`' to count
            self.layers = [layer for layer in self.layers if not hasattr(layer, "parameter_name")]
        self.obstacle = first_reason(
            (not context.config.fused_lora, switched_off(self.name)),
            (not self.layers, Idle("no LoRA layers to fuse")),
        ) or why_layers_stay(context)
        known = [layer for layer in self.layers if layer not in capabilities.origin.around_foreign]
        self.forwards = [] if self.obstacle else [FusedLayer(layer) for layer in known if _is_plain(layer)]

    def installed(self, record: Record) -> AbstractContextManager[None]:
        return installed(self.forwards, record)

    def status(self, counts: Counts) -> dict[str, Decision]:
        problems = Counter(map(_obstacle, self.layers))
        fused = len(counts.lora_layers) if counts.runs else problems[None]
        notes = [f"{fused} of {len(self.layers)} LoRA layers {'fused' if counts.runs else 'can be fused'}"]
        notes += [f"{count} left to PEFT because {why}" for why, count in problems.items() if why]
        if fused < problems[None]:
            notes += counts.why_left_to_peft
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
        self.outline = Outline(list(layer.modules())[1:])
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
            self.record.counts.why_left_to_peft.add("fusing needs one device for a layer, and fp16=True for fp16")
            return None
        self.record.counts.lora_layers.add(id(layer))
        if (sampling := self.record.sampling) is not None and not torch.is_grad_enabled():
            operands = operands._replace(
                down=_cast_once(operands.down, call.dtype, sampling), up=_cast_once(operands.up, call.dtype, sampling)
            )
        return call, operands

    def __call__(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if args or kwargs or (prepared := self.prepare(x)) is None:
            return self.run_stock(x, *args, **kwargs)
        call, operands = prepared
        output = _Lora.apply(call, x, *operands)
        if call.output_dtype == call.dtype:
            return output
        return output.to(call.output_dtype)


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
