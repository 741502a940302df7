"""Remembering how modules are set up at one moment: their attributes, hooks, adapters and trainable parameters.

An objective may change these between two calls of the model, as `set_adapter` does. A layer that is recomputed later
has to find them as they were.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from operator import attrgetter, is_, is_not
from typing import Any, NamedTuple

from torch import nn

from . import compat
from .walk import all_modules

_requires_grad = attrgetter("requires_grad")
_is_present = partial(is_not, None)


class Reading(NamedTuple):
    sizes: list[int]
    keys: list[object]
    values: list[object]
    trains: list[bool]


class Settings:
    """Reading takes about two microseconds for each module, as none of it runs in Python."""

    def __init__(self, root: nn.Module) -> None:
        self.weights = list(filter(None, map(compat.own_parameters, all_modules(root))))
        self.tables: list[dict[Any, Any]] = []
        for module in all_modules(root):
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
