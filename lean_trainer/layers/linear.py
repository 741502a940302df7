"""A linear layer, dense or quantised, with at most one LoRA adapter, computed by hand for the fused nodes.

PEFT casts the input to the adapter's fp32, keeps that copy, and makes three more tensors of the output's size. Here the
two products are summed in place, and a quantised weight is dequantised again in backward rather than kept.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.matmul import product, sum_of_products, weight_gradient
from ..utils import compat
from ..utils.patch import has_class_forward, has_hooks, is_offloaded
from ..utils.precision import autocast_dtype, wide_dtype
from ..utils.quantised import dequantiser, is_4bit, is_quantised

Tensors = Sequence[Tensor | None]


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
    is_plain = weight is not None and not is_quantised(weight) and not hasattr(weight, "__tensor_flatten__")
    return is_plain and "bias" in parameters


def is_untouched(module: nn.Module) -> bool:
    """Whether the module's call can be skipped without anyone noticing."""
    return has_class_forward(module) and not has_hooks(module) and not is_offloaded(module)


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
        bias = None if bias is None else bias.to(self.dtype)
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
    return torch.native_dropout(rows, rate, True) if rate else (rows, None)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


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
        return None if call is None else (call, operands)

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
