"""Changes to one object that are undone on exit, even by an exception. Every saving is built from these."""

import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

from . import compat

_ABSENT = object()
_shared: dict[tuple[int, str], tuple[ExitStack, int]] = {}  # what undoes each shared change, and its number of users
_lock = threading.Lock()


@contextmanager
def swap_item(mapping: MutableMapping[str, Any], key: str, value: object) -> Iterator[None]:
    before = mapping.get(key, _ABSENT)
    mapping[key] = value
    try:
        yield
    finally:
        _restore(mapping, key, before)


def _restore(mapping: MutableMapping[str, Any], key: str, before: object) -> None:
    if before is _ABSENT:
        mapping.pop(key, None)
    else:
        mapping[key] = before


@contextmanager
def swap_shared(mapping: MutableMapping[str, Any], key: str, value: object) -> Iterator[None]:
    """`swap_item` for a change that other threads may make too. The last of them to leave undoes it."""
    place = id(mapping), key
    with _lock:
        undo, users = _shared.get(place, (ExitStack(), 0))
        if not users:
            undo.enter_context(swap_item(mapping, key, value))
        _shared[place] = undo, users + 1
    try:
        yield
    finally:
        with _lock:
            undo, users = _shared.pop(place)
            if users > 1:
                _shared[place] = undo, users - 1
            else:
                undo.close()


def swap(instance: object, name: str, value: object) -> AbstractContextManager[None]:
    """Set an attribute on the instance. One that came from the class comes from the class again afterwards."""
    return swap_item(vars(instance), name, value)


def _forward_name(module: nn.Module) -> str:
    hooked = compat.DEVICE_HOOK in vars(module) and compat.HOOKED_FORWARD in vars(module)
    return compat.HOOKED_FORWARD if hooked else "forward"


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """The forward inside accelerate's device hooks, which fetch the weights and must keep running."""
    return getattr(module, _forward_name(module))


def swap_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    return swap(module, _forward_name(module), forward)


@contextmanager
def swap_forwards(forwards: Mapping[nn.Module, object]) -> Iterator[None]:
    """`swap_forward` for hundreds of modules, without a context for each."""
    places = [(vars(module), _forward_name(module)) for module in forwards]
    before = [attributes.get(name, _ABSENT) for attributes, name in places]
    try:
        for (attributes, name), forward in zip(places, forwards.values(), strict=True):
            attributes[name] = forward
        yield
    finally:
        for (attributes, name), value in zip(places, before, strict=True):
            _restore(attributes, name, value)


def has_class_forward(module: nn.Module) -> bool:
    """False if someone has replaced the forward on this instance."""
    return getattr(own_forward(module), "__func__", None) is type(module).forward


def has_hooks(module: nn.Module) -> bool:
    """Whether skipping or repeating a call to this module would be noticed."""
    return any(compat.forward_hooks(module)) or any(compat.backward_hooks(module))


def is_offloaded(module: nn.Module) -> bool:
    """Whether `device_map` lends this module its weights only while it runs."""
    hook = vars(module).get(compat.DEVICE_HOOK)
    return hook is not None and any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))
