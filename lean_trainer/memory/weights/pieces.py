"""The frozen tensors of a layer that can be streamed, each by the attribute through which the model reads it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...adapters.prepare import adapter_weights
from ...utils import compat
from ...utils.nf4 import NF4Stack
from ...utils.quantised import is_4bit, is_quantised
from .homes import Home


@dataclass(eq=False)
class Piece:
    """A dense weight is one piece. A 4-bit weight is two: its codes and its scales."""

    owner: Any
    name: str
    home: Home

    def read(self) -> Tensor:
        return getattr(self.owner, self.name)

    def put(self, tensor: Tensor) -> None:
        setattr(self.owner, self.name, tensor)

    def is_at_home(self) -> bool:
        """False if the user has moved or replaced the weight, or has made it trainable."""
        return self.read().data_ptr() == self.home.tensor.data_ptr() and not getattr(self.owner, "requires_grad", False)


def streamable(model: nn.Module, layers: Sequence[nn.Module]) -> list[list[tuple[nn.Module, str]]]:
    """For each layer, the module and name of each frozen matrix that no other layer uses."""
    users = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    adapters = set(map(id, adapter_weights(model)))
    return [
        [
            (module, name)
            for module in layer.modules()
            for name, weight in compat.own_parameters(module).items()
            if _is_frozen_matrix(module, weight) and users[id(weight)] == 1 and id(weight) not in adapters
        ]
        for layer in layers
    ]


def _is_frozen_matrix(module: nn.Module, weight: Any) -> bool:
    if weight is None or weight.requires_grad or weight.ndim < 2 or weight.is_meta or not weight.is_contiguous():
        return False
    is_plain = type(weight) is nn.Parameter and not is_quantised(weight) and weight.numel() > 0
    return is_plain or isinstance(weight, NF4Stack) or (is_4bit(module) and weight.quant_state is not None)


def attributes_of(module: nn.Module, name: str, device: torch.device) -> list[tuple[object, str]]:
    """Those that hold this weight's data. Its small parts go to the device for good."""
    weight = compat.own_parameters(module)[name]
    if isinstance(weight, NF4Stack):
        if weight.device != device:
            torch.utils.swap_tensors(weight, nn.Parameter(weight.shown_on(device), False))
        return [(weight, "codes"), (weight, "scales")]
    if not is_4bit(module):
        return [(weight, "data")]
    state = weight.quant_state
    scales = state.absmax
    state.to(device)
    state.absmax = scales
    return [(weight, "data"), (state, "absmax")]


def release_from_graph(output: Tensor, since: int, layer: nn.Module) -> None:
    """bitsandbytes keeps a view of each weight for backward, which no checkpoint drops. Give it the weight itself.

    That is on the device again when the layer's backward runs. `since` is the number of the layer's first node.
    """
    quantised: list[Any] = list(filter(is_4bit, layer.modules()))
    weights = {id(each.weight.quant_state): each.weight for each in quantised}
    waiting, seen = [output.grad_fn] if weights else [], set()
    while waiting:
        node: Any = waiting.pop()
        if node is None or node in seen or compat.number_of(node) < since:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        if id(getattr(node, "state", None)) in weights and node.tensors[1] is not None:
            node.tensors = None, weights[id(node.state)]
