"""Giving a model's 4-bit weights a form that FSDP2 or DeepSpeed can shard, with their scales.

accelerate leaves bitsandbytes' parameters whole on every rank, unless their bytes pass for floats, which mixed
precision may then cast. Here the codes and the scales each become a plain parameter of a dtype that FSDP does not
cast, the carrier. The module computes as before: its quantisation state, or its stack of experts, reads those
parameters when it is used, and they are gathered.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..modules.parts import is_4bit, keep_4bit_trainable
from ..modules.sharding import PACKED, gathered, is_partitioned
from ..utils.distributed import is_first_rank
from ..utils.nf4 import NF4Stack
from ..utils.patch import swap, swap_item
from .layer_scope import Layers
from .store import as_bytes


def pack_4bit_weights(model: nn.Module, device: torch.device, carrier: torch.dtype) -> None:
    """Just before FSDP shards the model. No weight is read or copied, so one that is mapped from a file stays so."""
    keep_4bit_trainable(model)
    for module in (each for layer in Layers(model).all for each in layer.modules() if PACKED not in vars(each)):
        if is_4bit(module):
            vars(module)[PACKED] = _PackedLinear(module, device, carrier)
        elif _has_stacks(module):
            vars(module)[PACKED] = _PackedExperts(module, device, carrier)


def pack_for_deepspeed(model: nn.Module, device: torch.device) -> None:
    """DeepSpeed takes bitsandbytes' weights as they are, but would cast codes that pass for floats."""
    layer: Any
    for layer in model.modules():
        if is_4bit(layer) and layer.weight.is_floating_point() and not is_partitioned(layer.weight):
            layer.weight.data = as_bytes(layer.weight.data)[:, None]
            layer.quant_storage = layer.weight.quant_storage = torch.uint8
        elif _has_stacks(layer):
            vars(layer)[PACKED] = _PackedExperts(layer, device, torch.uint8)


def _has_stacks(module: nn.Module) -> bool:
    return any(isinstance(weight, NF4Stack) for weight in module.parameters(recurse=False))


def state_without_4bit_weights(model: nn.Module) -> dict[str, Tensor]:
    """For saving an adapter, for which accelerate would gather every weight. All ranks call this together."""
    packed = [vars(module)[PACKED] for module in model.modules() if PACKED in vars(module)]
    left_out = {id(each.table[name]) for each in packed for name in each.forms}
    tensors = ((name, each) for name, each in model.state_dict(keep_vars=True).items() if id(each) not in left_out)
    wholes = ((name, gathered(each)) for name, each in tensors)
    return {name: each.cpu() for name, each in wholes if is_first_rank()}


class _Packed:
    def __init__(self, module: Any, carrier: torch.dtype) -> None:
        self.module, self.carrier = module, carrier
        self.forms: dict[str, tuple[torch.dtype, torch.Size]] = {}

    @property
    def table(self) -> dict[str, Any]:
        """ZeRO-3 gives the module another one."""
        return compat.own_parameters(self.module)

    def add(self, name: str, tensor: Tensor) -> None:
        self.forms[name] = tensor.dtype, tensor.shape
        data, size = as_bytes(tensor), self.carrier.itemsize
        if len(data) % size or data.storage_offset() % size:
            data = nn.functional.pad(data, (0, -len(data) % size))
        self.table[name] = nn.Parameter(data.view(self.carrier)[:, None], requires_grad=False)

    def read(self, name: str) -> Tensor:
        dtype, shape = self.forms[name]
        data = as_bytes(self.table[name].data)[: shape.numel() * dtype.itemsize]
        return data.view(dtype).view(shape)


class _PackedLinear(_Packed):
    def __init__(self, module: Any, device: torch.device, carrier: torch.dtype) -> None:
        super().__init__(module, carrier)
        self.kind, self.state = type(module.weight), module.weight.quant_state
        self.add("weight", module.weight.data)
        self.add("weight_scales", self.state.absmax)
        self.state.absmax = torch.empty(0)
        self.state.to(device)
        module.quant_storage = carrier
        module.quant_state = _reading_state()(self)

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        """The module as it was loaded. Its bytes have to be whole."""
        state = copy.copy(self.state)
        state.absmax = self.read("weight_scales")
        weight = self.kind(self.table["weight"].data, quant_state=state, bnb_quantized=True)
        with (
            swap_item(self.table, "weight", weight),
            swap_item(self.table, "weight_scales", None),
            swap(self.module, "quant_state", state),
        ):
            yield


@cache
def _reading_state() -> Any:
    """bitsandbytes gives a weight that lacks a state the one of its module."""
    from bitsandbytes.functional import QuantState

    class ReadingState(QuantState):
        def __init__(self, packed: _PackedLinear) -> None:
            self.__dict__.update(vars(packed.state), packed=packed)

        @property
        def absmax(self) -> Tensor:
            return self.packed.read("weight_scales")

        def to(self, device: torch.device) -> None:
            """The scales move with the module's parameters, and the rest is on the device already."""

    return ReadingState


class _PackedExperts(_Packed):
    def __init__(self, module: Any, device: torch.device, carrier: torch.dtype) -> None:
        super().__init__(module, carrier)
        self.stacks = {}
        for name, stack in list(self.table.items()):
            if isinstance(stack, NF4Stack):
                del self.table[name]
                self.add(f"{name}_codes", stack.codes)
                self.add(f"{name}_scales", stack.scales)
                self.stacks[name] = _ReadingStack(self, name, stack, device)
                module.register_buffer(name, self.stacks[name])  # PEFT adapts no plain attribute
        module.register_state_dict_post_hook(partial(_leave_out_stacks, list(self.stacks)))

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        """The module as it was loaded. Its bytes have to be whole."""
        stacks = {name: nn.Parameter(stack.plain(), False) for name, stack in self.stacks.items()}
        buffers = compat.own_buffers(self.module)
        with ExitStack() as undo:
            for name, weight in (dict.fromkeys(self.forms) | stacks).items():
                undo.enter_context(swap_item(self.table, name, weight))
            for name in stacks:
                undo.callback(buffers.__setitem__, name, buffers.pop(name))
            yield


def _leave_out_stacks(names: list[str], module: nn.Module, tensors: dict[str, Tensor], prefix: str, _: object) -> None:
    """They are not registered as unsaved, since PEFT registers a buffer anew after each of its calls."""
    for name in names:
        tensors.pop(prefix + name, None)


class _ReadingStack(NF4Stack):
    """A stack that holds nothing itself."""

    packed: _PackedExperts
    label: str

    def __new__(cls, packed: _PackedExperts, name: str, like: Tensor, device: torch.device) -> "_ReadingStack":
        stack = compat.storageless(cls, like.shape, dtype=like.dtype, device=device)
        stack.packed, stack.label = packed, name
        return stack

    @property
    def codes(self) -> Tensor:  # type: ignore[override]
        return self.packed.read(f"{self.label}_codes")

    @property
    def scales(self) -> Tensor:  # type: ignore[override]
        return self.packed.read(f"{self.label}_scales")

    def _take(self, other: Tensor) -> None:
        """Loading a checkpoint copies each buffer that it lacks onto itself, while the bytes are sharded."""
        if not (isinstance(other, _ReadingStack) and (other.packed, other.label) == (self.packed, self.label)):
            super()._take(other)

    def plain(self) -> NF4Stack:
        return NF4Stack(self.codes, self.scales, self.shape[1:], self.dtype)

    def shown_on(self, device: torch.device) -> NF4Stack:
        return _ReadingStack(self.packed, self.label, self, device)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.Size, torch.dtype]]:
        return [], (self.shape[1:], self.dtype)
