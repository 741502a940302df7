"""Noticing that modules have changed, quickly enough to look at every call."""

import sys
from collections.abc import Iterable, Mapping
from itertools import chain
from operator import attrgetter, methodcaller
from types import FunctionType
from typing import Any

from torch import nn

from . import compat

_forward_of = methodcaller("get", "forward")
_class_forward = attrgetter("forward")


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
        self.classes = list(dict.fromkeys(map(type, self.modules)))
        self.seen = self.read()

    def read(self) -> list[object]:
        """The classes, some sizes, and then every forward, child and hook."""
        return [
            *map(type, self.modules),
            *map(len, self.attributes),
            *map(len, self.tables),
            *map(_class_forward, self.classes),
            *map(_forward_of, self.attributes),
            *chain.from_iterable(map(dict.values, filter(None, self.tables))),
        ]

    def has_changed(self) -> bool:
        return self.read() != self.seen


class CodeOutline(Outline):
    """Also every method of the modules' classes, and every function of the files that define those."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        modules = list(modules)
        classes = dict.fromkeys(parent for kind in {*map(type, modules)} for parent in defining_classes(kind))
        files = dict.fromkeys(sys.modules[kind.__module__] for kind in classes if kind.__module__ in sys.modules)
        self.names = [_functions_in(vars(owner)) for owner in (*classes, *files)]
        super().__init__(modules)

    def read(self) -> list[object]:
        return [*super().read(), *chain.from_iterable(map(table.get, names) for table, names in self.names)]


def defining_classes(kind: type) -> list[type[nn.Module]]:
    """The class and those of its parents that compute something, which leaves out general bases and mixins."""
    return [parent for parent in kind.__mro__ if "forward" in vars(parent) and parent is not nn.Module]


def _functions_in(table: Mapping[str, object]) -> tuple[Mapping[str, object], list[str]]:
    return table, [name for name, value in table.items() if isinstance(value, FunctionType | nn.Module)]
