"""Undoing what an objective writes in place, by copying each tensor before its first write."""

import weakref
from collections.abc import Callable, Iterable

from torch import Tensor, UntypedStorage

_MOST_BYTES = 256 << 20


class Journal:
    """With `only`, it keeps just these tensors. `listeners` hear of every write to a tensor that is not new."""

    def __init__(self, only: Iterable[Tensor] | None = None) -> None:
        self.only = None if only is None else {tensor.untyped_storage() for tensor in only}
        self.listeners: list[Callable[[UntypedStorage], None]] = []
        self.new: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self.copies: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage] = weakref.WeakKeyDictionary()
        self.is_whole = True  # False once it has had to leave out a tensor

    def note_new(self, tensor: Tensor) -> None:
        self.new.add(tensor.untyped_storage())

    def before_write(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if self.only is not None and storage not in self.only:
            return
        for listener in self.listeners:
            listener(storage)
        if storage in self.new or storage in self.copies or not self.is_whole:
            return
        if storage.nbytes() + sum(each.nbytes() for each in self.copies.values()) > _MOST_BYTES:
            self.is_whole = False
            self.copies.clear()
        else:
            self.copies[storage] = storage.clone()

    def undo(self) -> None:
        for storage, copy in self.copies.items():
            if storage.nbytes() == copy.nbytes():
                storage.copy_(copy)
