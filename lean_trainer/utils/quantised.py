"""What the package knows about bitsandbytes, torchao and HQQ layers. None of them is imported unless it is in use."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from . import compat
from .nf4 import NF4Stack
from .patch import own_forward
from .walk import all_modules

# Weight-only torchao formats: those that also quantise their input are not a matmul with a dense weight.
_TORCHAO_WEIGHTS = ("Int8Tensor", "IntxUnpackedToInt8Tensor")


def _is(module: nn.Module, library: str, name: str) -> bool:
    return library in sys.modules and type(module) is getattr(sys.modules[library], name)


def is_4bit(module: nn.Module) -> bool:
    return _is(module, "bitsandbytes.nn", "Linear4bit")


def is_hqq(module: nn.Module) -> bool:
    return _is(module, "hqq.core.quantize", "HQQLinear")


def _is_torchao(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and type(module.weight).__module__.startswith("torchao.")


def is_quantised(parameter: Tensor) -> bool:
    is_of_a_library = type(parameter).__module__.startswith(("bitsandbytes.", "torchao."))
    return not parameter.is_floating_point() or is_of_a_library or isinstance(parameter, NF4Stack)


def dequantiser(module: Any, forward: Callable[..., Any] | None = None) -> Callable[[], Tensor] | None:
    """A function giving the dense weight for which the module is `F.linear`, or None if there is no such weight."""
    if getattr(forward or own_forward(module), "__func__", None) is not type(module).forward:
        return None
    if is_4bit(module):
        state = module.weight.quant_state
        if state is None or getattr(state, "packing_format_for_cpu", False):
            return None
        return lambda: sys.modules["bitsandbytes.functional"].dequantize_4bit(module.weight.data, state)
    if _is(module, "bitsandbytes.nn", "Linear8bitLt"):
        # In evaluation, and always on CUDA, it quantises its input too.
        return dense_weight(module) if module.training and module.weight.device.type in ("cpu", "xpu") else None
    if is_hqq(module):
        return module.dequantize
    if _is_torchao(module) and type(module) is nn.Linear and type(module.weight).__name__ in _TORCHAO_WEIGHTS:
        weight: Any = module.weight
        activations = getattr(weight, "act_quant_kwargs", None) or getattr(weight, "activation_quantization", None)
        return None if activations or getattr(weight, "act_pre_scale", None) is not None else weight.dequantize
    return None


def dense_weight(module: Any) -> Callable[[], Tensor] | None:
    """`dequantiser` for export, where it does not matter how the layer's own forward rounds its input."""
    if _is(module, "bitsandbytes.nn", "Linear8bitLt"):
        scales = module.state.SCB if module.weight.SCB is None else module.weight.SCB
        return None if scales is None else lambda: module.weight.data * (scales[:, None] / 127)
    return dequantiser(module)


def group_size(module: Any) -> int | None:
    """How many adjacent inputs share a scale; None for a dense layer or one with a single scale per output."""
    if is_4bit(module):
        return module.weight.blocksize
    if is_hqq(module):
        return module.meta["group_size"] if module.meta["axis"] == 1 else None
    if _is_torchao(module):
        size = getattr(module.weight, "block_size", [module.in_features])[-1]
        return size if size < module.in_features else None
    return None


def keep_4bit_trainable(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights for inference, and undo it where it has happened.

    On a CPU with avx512_bf16 one forward in eval mode repacks them, and no gradient passes a repacked layer.
    """
    for module in all_modules(model):
        if is_4bit(module):
            layer: Any = module
            layer.support_avx512bf16_for_cpu = False
            if getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
                weight = layer.weight
                weight.data, weight.quant_state = compat.unpack_4bit(weight.data, weight.quant_state)
            state = layer.weight.quant_state
            if state is not None and state.absmax.ndim == 2:  # its own unpacking leaves the scales transposed
                state.absmax = state.absmax.T.flatten().float()
