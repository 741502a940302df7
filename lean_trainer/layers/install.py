"""Putting fused forwards in the place of the modules' own, for one pack at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ..core import Record
from ..utils.hub_kernels import computes_as_its_class
from ..utils.patch import own_forward, swap_forwards


class FusedForward:
    """Stands in for one module's forward. It is made once, so a pack pays only for the swap."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.code = type(module).forward
        self.stock = own_forward(module) if computes_as_its_class(module) else None
        self.replacement: object = self
        self.record = Record()

    def may_replace(self) -> bool:
        """False while the module runs a forward that the user has given it or its class."""
        if self.is_outdated():
            return False
        current = own_forward(self.module)
        if current != self.stock and computes_as_its_class(self.module):
            self.stock = current
        return current == self.stock

    def is_outdated(self) -> bool:
        """An objective may patch the class between two of its passes, so each call asks."""
        return type(self.module).forward is not self.code

    def run_stock(self, *args: object, **kwargs: object) -> Tensor:
        if self.is_outdated():
            return type(self.module).forward(self.module, *args, **kwargs)
        assert self.stock is not None
        return self.stock(*args, **kwargs)


@contextmanager
def installed(forwards: Iterable[FusedForward], record: Record | None = None) -> Iterator[None]:
    usable = [forward for forward in forwards if forward.may_replace()]
    record = record or Record()
    for forward in usable:
        forward.record = record
    with swap_forwards({forward.module: forward.replacement for forward in usable}):
        yield
