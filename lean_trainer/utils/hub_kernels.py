"""Telling the hub kernels that transformers installs from those that a user registers.

On a GPU, `from_pretrained` replaces the forward of norms, activations and a few functions with kernels from the hub.
Such a kernel computes what the class's own forward does, so it is trusted as that code is, and may be fused over.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn

from . import compat
from .patch import has_class_forward, own_forward, swap_forward
from .walk import all_modules


def has_default_kernel(module: nn.Module) -> bool:
    """Whether the module's forward is a kernel from transformers' own mapping."""
    name = getattr(type(module), "kernel_layer_name", None)
    if name is None or has_class_forward(module):
        return False
    forward = getattr(own_forward(module), "__func__", own_forward(module))
    marked = vars(module).get(compat.KERNEL_REPOSITORY)  # older versions of `kernels` leave no mark
    return any(
        getattr(compat.loaded_kernel(repository), "forward", None) is forward and marked in (None, repository)
        for repository in _repositories(compat.default_kernels().get(name, {}))
    )


def _repositories(entry: object) -> list[Any]:
    """An entry of the mapping goes by device, and then perhaps by mode."""
    if not isinstance(entry, dict):
        return [entry]
    return [repository for value in entry.values() for repository in _repositories(value)]


def computes_as_its_class(module: nn.Module) -> bool:
    return has_class_forward(module) or has_default_kernel(module)


@contextmanager
def without_default_kernels(model: nn.Module) -> Iterator[None]:
    """Run the classes' own forwards, as a trial on the host must."""
    with ExitStack() as stack:
        for module in filter(has_default_kernel, all_modules(model)):
            stack.enter_context(swap_forward(module, MethodType(type(module).forward, module)))
        yield


def choose_kernels_for(model: Any, device: torch.device) -> None:
    """transformers chooses by where the weights lie, which for a streamed model is the host."""
    if device.type != "cpu" and getattr(model, "use_kernels", False):
        setattr(model, compat.KERNELS_DEVICE, device)
        model.set_use_kernels(True)
