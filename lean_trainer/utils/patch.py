"""Changes to one object that are undone on exit, even by an exception. Every saving is built from these."""

import threading
from collections.abc import Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

ABSENT = object()
_shared: dict[tuple[int, str], tuple[ExitStack, int]] = {}  # what undoes each shared change, and its number of users
Key = TypeVar("Key")
_lock = threading.Lock()


@contextmanager
def swap_item(mapping: MutableMapping[Key, Any], key: Key, value: object) -> Iterator[None]:
    before = mapping.get(key, ABSENT)
    mapping[key] = value
    try:
        yield
    finally:
        restore_item(mapping, key, before)


def restore_item(mapping: MutableMapping[Key, Any], key: Key, before: object) -> None:
    if before is ABSENT:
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
