"""Remembering how modules are set up, to notice a change or to undo it."""

import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from operator import attrgetter, is_, is_not, methodcaller
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from .. import compat

_forward_of = methodcaller("get", "forward")
_class_forward = attrgetter("forward")
_requires_grad = attrgetter("requires_grad")
_is_present = partial(is_not, None)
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
    sizes: list[int]
    keys: list[object]
    values: list[object]
    trains: list[bool]


class Settings:
    """Reading takes about two microseconds for each module, as none of it runs in Python."""

    def __init__(self, root: nn.Module) -> None:
        self.weights = list(filter(None, map(compat.own_parameters, root.modules())))
        self.tables: list[dict[Any, Any]] = []
        for module in root.modules():
            weights = compat.own_parameters(module), compat.own_buffers(module)
            hooks = *compat.forward_hooks(module), *compat.backward_hooks(module)
            filled = [each for each in vars(module).values() if isinstance(each, dict) and each]
            self.tables += vars(module), *hooks
            self.tables += [each for each in filled if not any(each is other for other in (*weights, *hooks))]

    @property
    def parameters(self) -> Iterator[nn.Parameter]:
        """They are looked up each time, as FSDP puts the gathered ones in the place of its shards."""
        return filter(_is_present, chain.from_iterable(map(dict.values, self.weights)))

    def read(self) -> Reading:
        filled = list(filter(None, self.tables))
        return Reading(
            list(map(len, self.tables)),
            list(chain.from_iterable(map(dict.keys, filled))),
            list(chain.from_iterable(map(dict.values, filled))),
            list(map(_requires_grad, self.parameters)),
        )

    def restore(self, reading: Reading) -> None:
        items = zip(reading.keys, reading.values, strict=True)
        for table, size in zip(self.tables, reading.sizes, strict=True):
            before = dict(islice(items, size))
            before |= {name: table[name] for name in compat.ZERO_COUNTERS if name in table}
            if list(table) != list(before) or not all(map(is_, table.values(), before.values())):
                table.clear()
                table.update(before)
        for parameter, trains in zip(self.parameters, reading.trains, strict=True):
            if parameter.requires_grad != trains:
                parameter.requires_grad_(trains)

    @contextmanager
    def as_at(self, reading: Reading) -> Iterator[None]:
        now = self.read()
        if (now.sizes, now.trains) == (reading.sizes, reading.trains) and all(map(is_, now.values, reading.values)):
            yield
            return
        self.restore(reading)
        try:
            yield
        finally:
            self.restore(now)


class Snapshot:
    """The contents of dicts, lists, sets and deques, which `restore` puts back into the same containers."""

    def __init__(self) -> None:
        # Flat lists, because a model has tens of thousands of these, and as many pairs would wake the collector.
        self.containers: list[Any] = []
        self.contents: list[Any] = []
        self.empty: list[Any] = []
        self.lengths: list[tuple[list[Any], int]] = []

    def add(self, container: Any, depth: int, skip: Collection[int] = ()) -> "Snapshot":
        """Remember a container, and those inside it down to `depth`, except the ones whose ids are in `skip`."""
        if len(container) > _LONGEST_COPIED:
            self.lengths += [(container, len(container))] if isinstance(container, list) else []
            return self
        is_mapping = isinstance(container, dict)
        self.containers.append(container)
        self.contents.append(dict(container) if is_mapping else list(container))
        for value in (container.values() if is_mapping else container) if depth else ():
            if isinstance(value, _CONTAINERS) and id(value) not in skip:
                if value:
                    self.add(value, depth - 1, skip)
                else:
                    self.empty.append(value)
        return self

    def restore(self) -> None:
        for container in filter(None, self.empty):
            container.clear()
        for container, contents in zip(self.containers, self.contents, strict=True):
            if isinstance(container, dict):
                for key in container.keys() - contents:
                    del container[key]
                for key in contents:
                    if key not in container or container[key] is not contents[key]:
                        container[key] = contents[key]
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(contents)
        for container, length in self.lengths:
            del container[length:]
