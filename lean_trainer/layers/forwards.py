"""Putting fused forwards in the place of the modules' own, and what those keep of their input for backward.

What a fused layer keeps of its input for backward. Projections of one input, such as query, key and value, keep one
cast copy between them. If the input is a fused norm's output they keep none: the norm has saved its own input, and runs
again, once, in backward.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import compat
from ..modules.forwards import computes_as_its_class, own_forward, swap_forwards
from ..modules.sharding import gathering_inner_weights, is_under_zero3
from ..saving import Record

_SOURCE, _CAST = "lean_trainer_source", "lean_trainer_cast"  # attributes of the input tensor, which die with it


class FusedForward:
    """Stands in for one module's forward. It is made once, so a pack pays only for the swap."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.code = type(module).forward
        self.stock = own_forward(module) if computes_as_its_class(module) else None
        self.replacement: object = self
        self.record = Record()
        self.is_under_zero3 = is_under_zero3(module)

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
    replacements = {forward.module: forward.replacement for forward in usable}
    with ExitStack() as stack:
        stack.enter_context(swap_forwards(replacements))
        if sharded := [forward.module for forward in usable if forward.is_under_zero3]:
            stack.enter_context(gathering_inner_weights(sharded))
        yield


class _Recomputation:
    """Holds no tensor between forward and backward, so that checkpointing and offload see all that is kept."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function, self.readers = function, 0
        self.value: Tensor | None = None

    def read(self, saved: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        value = (self.function(*saved) if self.value is None else self.value).to(dtype)
        self.readers -= 1
        self.value = value if self.readers > 0 else None
        return value


def mark_recomputable(output: Tensor, function: Callable[..., Tensor], *operands: Tensor | None) -> None:
    """Tell the layers that read `output` that it is `function(*operands)`."""
    setattr(output, _SOURCE, (compat.version(output), _Recomputation(function), operands))


@dataclass(frozen=True)
class Restore:
    """Turns what was saved back into the input's rows."""

    count: int  # of the saved tensors
    dtype: torch.dtype
    recomputation: _Recomputation | None = None

    def __call__(self, saved: Sequence[Tensor | None]) -> Tensor | None:
        if not self.count:
            return None
        x = saved[0] if self.recomputation is None else self.recomputation.read(saved, self.dtype)
        if x is None:
            return None
        return x.reshape(-1, x.shape[-1])


def keep_input(x: Tensor, dtype: torch.dtype, needed: bool) -> tuple[Tensor, tuple[Tensor | None, ...], Restore]:
    """The rows of `x` in `dtype`, the tensors to save, and how to restore the rows from those if they are `needed`."""
    cast = _shared_cast(x, dtype)
    rows = cast.reshape(-1, x.shape[-1])
    if not needed:
        return rows, (), Restore(0, dtype)
    made_at, recomputation, operands = vars(x).get(_SOURCE, (None, None, ()))
    if recomputation is None or made_at != compat.version(x):
        return rows, (cast,), Restore(1, dtype)
    recomputation.readers += 1
    return rows, operands, Restore(len(operands), dtype, recomputation)


def _shared_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype or x.is_inference():
        return x.to(dtype)
    key, reference = vars(x).get(_CAST, (None, None))
    copy = reference() if key == (compat.version(x), dtype) else None
    if copy is None:
        copy = x.detach().to(dtype)
        setattr(x, _CAST, ((compat.version(x), dtype), weakref.ref(copy)))
    return copy
