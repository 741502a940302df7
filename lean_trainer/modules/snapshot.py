"""Remembering how modules are set up.

A `Snapshot` can put their settings back, after a check or for a recompute. An `Outline` only notices that their code
has changed, and is quick enough for every call of a layer.
"""

import sys
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, compress
from operator import attrgetter, is_, methodcaller
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from .. import compat

_forward_of = methodcaller("get", "forward")
_class_forward = attrgetter("forward")
_CONTAINERS = (dict, list, set, deque)
_LONGEST_COPIED = 10_000  # a longer container holds data rather than state, and only its growth is undone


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


class Reading(NamedTuple):
    sizes: list[int]  # of all the containers
    filled: list[Any]  # those that were not empty
    contents: list[Any]  # a copy of each of these
    trains: list[bool]


class Snapshot:
    """The modules' attributes, hooks and adapters, what their containers hold, and which of their parameters train.

    `others` are further containers. The weights themselves are left alone, as sharding swaps those.
    """

    def __init__(self, modules: Iterable[nn.Module], others: Iterable[dict[str, Any]] = ()) -> None:
        self.containers: list[Any] = list(others)
        self.places: list[tuple[dict[str, Any], str]] = []
        self.containers += [each for table in self.containers for each in _containers_in(table)]
        for module in modules:
            parameters, buffers = compat.own_parameters(module), compat.own_buffers(module)
            self.containers.append(vars(module))
            inner = _containers_in(vars(module))
            self.containers += [each for each in inner if each is not parameters and each is not buffers]
            self.places += [(parameters, name) for name, weight in parameters.items() if weight is not None]

    def read(self) -> Reading:
        filled = [each for each in filter(None, self.containers) if len(each) <= _LONGEST_COPIED]
        return Reading(list(map(len, self.containers)), filled, list(map(_copy, filled)), self._trains())

    def _trains(self) -> list[bool]:
        return [getattr(table.get(name), "requires_grad", False) for table, name in self.places]

    def is_as(self, reading: Reading) -> bool:
        if list(map(len, self.containers)) != reading.sizes or self._trains() != reading.trains:
            return False
        return all(map(_holds, reading.filled, reading.contents))

    def restore(self, reading: Reading, kept: Collection[str] = ()) -> None:
        """The attributes that are named in `kept` stay as they are now."""
        for container, size in compress(zip(self.containers, reading.sizes, strict=True), self.containers):
            if not size:
                container.clear()
            elif size > _LONGEST_COPIED and isinstance(container, list):
                del container[size:]
        for container, contents in zip(reading.filled, reading.contents, strict=True):
            if not _holds(container, contents):
                _refill(container, contents, kept)
        for (table, name), now, before in zip(self.places, self._trains(), reading.trains, strict=True):
            if now != before and table.get(name) is not None:
                table[name].requires_grad_(before)

    @contextmanager
    def as_at(self, reading: Reading) -> Iterator[None]:
        """For a recompute, after an objective has changed the layer since its forward, as `set_adapter` does."""
        if self.is_as(reading):
            yield
            return
        now = self.read()
        self.restore(reading, compat.ZERO_COUNTERS)
        try:
            yield
        finally:
            self.restore(now, compat.ZERO_COUNTERS)


def _containers_in(table: dict[str, Any]) -> list[Any]:
    return [each for each in table.values() if isinstance(each, _CONTAINERS)]


def _copy(container: Any) -> Any:
    if isinstance(container, dict):
        return dict(container)
    return list(container)


def _holds(container: Any, contents: Any) -> bool:
    """Whether it holds these very objects."""
    if len(container) != len(contents) or not all(map(is_, container, contents)):
        return False
    return not isinstance(container, dict) or all(map(is_, container.values(), contents.values()))


def _refill(container: Any, contents: Any, kept: Collection[str]) -> None:
    if isinstance(container, dict):
        contents = contents | {name: container[name] for name in kept if name in container}
        for key in container.keys() - contents:  # not `clear`, as another thread may be reading an attribute
            del container[key]
        container.update(contents)
        if isinstance(container, OrderedDict):  # hooks run in this order
            for key in contents:
                container.move_to_end(key)
        return
    container.clear()
    if isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
