"""Changes to one object that are undone on exit, even by an exception. Every saving is built from these."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

_ABSENT = object()


@contextmanager
def swap_item(mapping: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    before = mapping.get(key, _ABSENT)
    mapping[key] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            mapping.pop(key, None)
        else:
            mapping[key] = before


def swap(instance: Any, name: str, value: Any) -> AbstractContextManager[None]:
    """Set an attribute on the instance. One that came from the class comes from the class again afterwards."""
    return swap_item(vars(instance), name, value)


def _forward_name(module: nn.Module) -> str:
    return "_old_forward" if "_hf_hook" in vars(module) and "_old_forward" in vars(module) else "forward"


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """The forward inside accelerate's device hooks, which fetch the weights and must keep running."""
    return getattr(module, _forward_name(module))


def swap_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    return swap(module, _forward_name(module), forward)


def has_class_forward(module: nn.Module) -> bool:
    """False if someone has replaced the forward on this instance."""
    return getattr(own_forward(module), "__func__", None) is type(module).forward


def has_hooks(module: nn.Module) -> bool:
    """Whether skipping or repeating a call to this module would be noticed."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_offloaded(module: nn.Module) -> bool:
    """Whether `device_map` lends this module its weights only while it runs."""
    hook = vars(module).get("_hf_hook")
    return any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    """Put torch's random state back on exit, so that a check draws no numbers from the run."""
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng(devices=[], device_type="cpu")
    return torch.random.fork_rng(devices=[device], device_type=device.type)
