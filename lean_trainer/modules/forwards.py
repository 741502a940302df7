"""Swapping a module's forward, and telling whose code that forward is.

Telling the hub kernels that transformers installs from those that a user registers. On a GPU, `from_pretrained`
replaces the forward of norms, activations and a few functions with kernels from the hub. Such a kernel computes what
the class's own forward does, so it is trusted as that code is, and may be fused over.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn

from .. import compat
from ..utils.patch import ABSENT, restore_item, swap
from .sharding import is_skippable


def _forward_name(module: nn.Module) -> str:
    hooked = compat.DEVICE_HOOK in vars(module) and compat.HOOKED_FORWARD in vars(module)
    if not hooked:
        return "forward"
    return compat.HOOKED_FORWARD


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """The forward inside accelerate's device hooks, which fetch the weights and must keep running."""
    return getattr(module, _forward_name(module))


def swap_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    return swap(module, _forward_name(module), forward)


@contextmanager
def swap_forwards(forwards: Mapping[nn.Module, object]) -> Iterator[None]:
    """`swap_forward` for hundreds of modules, without a context for each."""
    places = [(vars(module), _forward_name(module)) for module in forwards]
    before = [attributes.get(name, ABSENT) for attributes, name in places]
    try:
        for (attributes, name), forward in zip(places, forwards.values(), strict=True):
            attributes[name] = forward
        yield
    finally:
        for (attributes, name), value in zip(places, before, strict=True):
            restore_item(attributes, name, value)


def has_class_forward(module: nn.Module) -> bool:
    """False if someone has replaced the forward on this instance."""
    return getattr(own_forward(module), "__func__", None) is type(module).forward


def has_hooks(module: nn.Module) -> bool:
    """Whether repeating a call to this module would be noticed."""
    return any(compat.forward_hooks(module)) or any(compat.backward_hooks(module))


def must_be_called(module: nn.Module) -> bool:
    """Whether a fused layer that skipped this module's call would be noticed."""
    hooks = (hook for table in compat.forward_hooks(module) for hook in table.values())
    return has_hooks(module) and (any(compat.backward_hooks(module)) or not all(map(is_skippable, hooks)))


def is_offloaded(module: nn.Module) -> bool:
    """Whether `device_map` lends this module its weights only while it runs."""
    hook = vars(module).get(compat.DEVICE_HOOK)
    return hook is not None and any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))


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
        for module in filter(has_default_kernel, model.modules()):
            stack.enter_context(swap_forward(module, MethodType(type(module).forward, module)))
        yield


def choose_kernels_for(model: Any, device: torch.device) -> None:
    """transformers chooses by where the weights lie, which for a streamed model is the host."""
    if device.type != "cpu" and getattr(model, "use_kernels", False):
        setattr(model, compat.KERNELS_DEVICE, device)
        model.set_use_kernels(True)
