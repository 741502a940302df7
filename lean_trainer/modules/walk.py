"""A model's modules and tensors as lists, in the order that torch gives them.

torch's own methods build every name and pass each item up through a generator for each level. With LoRA a model has
thousands of modules, and the checks go through them more than a hundred times before the first step.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from torch import nn

from .. import compat


def all_modules(model: nn.Module) -> list[Any]:
    found: dict[nn.Module, None] = {}
    waiting = [model]
    while waiting:
        module = waiting.pop()
        if module is None or module in found:
            continue
        found[module] = None
        if children := compat.own_children(module):
            waiting += reversed(children.values())
    return list(found)


def all_parameters(model: nn.Module) -> list[Any]:
    return _distinct(model, compat.own_parameters)


def all_buffers(model: nn.Module) -> list[Any]:
    return _distinct(model, compat.own_buffers)


def _distinct(model: nn.Module, table_of: Callable[[nn.Module], dict[str, Any]]) -> list[Any]:
    tables = filter(None, map(table_of, all_modules(model)))
    tensors: Iterable[Any] = chain.from_iterable(table.values() for table in tables)
    return list({id(tensor): tensor for tensor in tensors if tensor is not None}.values())
