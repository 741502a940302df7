"""Noticing that modules have changed, quickly enough to look at every call."""

from collections.abc import Iterable
from itertools import chain
from operator import methodcaller
from typing import Any

from torch import nn

from . import compat

_forward_of = methodcaller("get", "forward")


class Outline:
    """The classes, children, hooks and forwards of some modules, as they were when it was made.

    A comparison takes under a microsecond for each module, as none of it runs in Python.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.modules = list(modules)
        self.attributes = list(map(vars, self.modules))
        self.tables: list[dict[Any, Any]] = []
        for module in self.modules:
            self.tables += compat.own_children(module), *compat.forward_hooks(module), *compat.backward_hooks(module)
        self.seen = self.read()

    def read(self) -> list[object]:
        """The classes, some sizes, and then every forward, child and hook."""
        return [
            *map(type, self.modules),
            *map(len, self.attributes),
            *map(len, self.tables),
            *map(_forward_of, self.attributes),
            *chain.from_iterable(map(dict.values, filter(None, self.tables))),
        ]

    def has_changed(self) -> bool:
        return self.read() != self.seen
