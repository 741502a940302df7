"""The memory that a run holds whatever its batches: weights, gradients and optimizer state."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..config import format_bytes, parse_bytes
from ..core import RunContext
from ..modules.parts import find_head, is_quantised
from ..modules.sharding import whole_shape
from ..utils import system

DEVICE_RESERVE = 768 << 20  # an accelerator's driver context and its libraries' workspaces


@dataclass
class Head:
    vocab: int = 0
    width: int = 0
    itemsize: int = 4  # of the compute dtype
    extra: int = 0  # bytes that the loss holds whatever the chunk: a cast or dequantised weight, a gradient's sum


@dataclass(frozen=True)
class Footprint:
    weights: int
    gradients: int
    optimizer: int
    other: int = 0  # the libraries and the data, or the device's own context
    is_quantised: bool = False
    trains_adapters: bool = False
    stepping: int = 0  # that the optimizer's step holds for a moment, when the activations are gone

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.other

    def less(self, relief: "Footprint", earlier: "Footprint | None" = None) -> "Footprint":
        """Without the `relief` that is off the device, of which the `earlier` part has been taken off already."""
        earlier = earlier or Footprint(0, 0, 0)
        return replace(
            self,
            weights=self.weights - relief.weights + earlier.weights,
            gradients=self.gradients - relief.gradients + earlier.gradients,
            optimizer=self.optimizer - relief.optimizer + earlier.optimizer,
            stepping=relief.stepping,
        )

    def __str__(self) -> str:
        names = {"weights": "weights", "gradients": "gradients", "optimizer": "optimizer state", "other": "libraries"}
        return ", ".join(f"{text} {format_bytes(getattr(self, name))}" for name, text in names.items())


def local_bytes(tensor: Tensor) -> int:
    """What this process holds of a tensor that may be quantised or sharded."""
    if hasattr(tensor, "ds_tensor"):
        return tensor.ds_tensor.nbytes
    if hasattr(tensor, "__tensor_flatten__"):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return sum(local_bytes(part) for part in parts if isinstance(part, Tensor))
    scales = getattr(getattr(tensor, "quant_state", None), "absmax", None)
    return tensor.nbytes + (0 if scales is None else scales.nbytes)


def whole_bytes(weights: Iterable[Tensor]) -> int:
    """Of weights that may be sharded, once they are gathered."""
    return sum(whole_shape(weight).numel() * weight.itemsize for weight in weights)


def gathered_bytes(model: nn.Module, layers: Sequence[nn.Module], share: float = 1.0, heads: int = 2) -> int:
    """What a sharded rank holds whole at a time: two layers with one's gradients, and the head with the loss's copy.

    The layers count with this `share` of their size.
    """
    largest = max((list(layer.parameters()) for layer in layers), key=whole_bytes, default=[])
    of_layers = 2 * whole_bytes(largest) + whole_bytes(each for each in largest if each.requires_grad)
    head = find_head(model)
    return int(share * of_layers) + (0 if head is None else heads * whole_bytes(head.parameters()))


def optimizer_bytes(name: str, trainable: list[Any]) -> int:
    """The state that an optimizer of this name will keep. An unknown one is taken to keep two moments, like Adam."""
    name = name.lower()
    if any(word in name for word in ("sgd", "adafactor", "lomo")):
        return 0
    moments = 1 if any(word in name for word in ("lion", "rmsprop", "adagrad")) else 3 if "ademamix" in name else 2
    bits = next((bits for bits in (4, 8, 32) if f"{bits}bit" in name), None)
    return int(moments * sum(local_bytes(p) * (1 if bits is None else bits / 8 / p.element_size()) for p in trainable))


def footprint(model: nn.Module, optimizer: str) -> Footprint:
    parameters = list(model.parameters())
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    return Footprint(
        weights=sum(local_bytes(tensor) for tensor in (*parameters, *model.buffers()) if not tensor.is_meta),
        gradients=sum(map(local_bytes, trainable)),
        optimizer=optimizer_bytes(optimizer, trainable),
        is_quantised=any(map(is_quantised, parameters)),
        trains_adapters=bool(getattr(model, "peft_config", None)),
    )


def head_cost(head: Any, dtype: torch.dtype) -> Head:
    """The head's part in the cost of the loss, when its matmuls run in `dtype`."""
    vocab, width = getattr(head, "out_features", 0), getattr(head, "in_features", 0)
    weight = getattr(head, "weight", None)
    if not isinstance(weight, Tensor):
        return Head(vocab, width, dtype.itemsize, vocab * width * dtype.itemsize)
    per_element = 0 if weight.dtype == dtype else dtype.itemsize
    if weight.requires_grad:  # summed in fp32, then cast
        per_element += 4 + (weight.element_size() if weight.element_size() < 4 else 0)
    return Head(vocab, width, dtype.itemsize, vocab * width * per_element)


def budget_of(context: RunContext) -> int:
    given = context.config.memory_budget
    if given is None:
        return system.capacity(context.device)
    return parse_bytes(given)
