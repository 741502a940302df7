"""Frozen embeddings or a frozen head that look as if they were on the device, and are read from the host in parts.

An embedding gathers its rows where they lie. A matmul takes a slice of the vocabulary at a time. Views and casts stay
lazy, and any other operation gets a copy of what it reads.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ...utils import compat
from ...utils.precision import wide_dtype
from .homes import Home, Tier

SLICE_BYTES = {"cpu": 8 << 20, "accelerator": 64 << 20}
aten = torch.ops.aten


class SlicedWeight(Tensor):
    """`source` is the home's tensor, or a view of it. `meter` has one entry, the bytes read, and views share it."""

    source: Tensor
    home: Home
    meter: list[int]
    is_cast: bool  # so it stands for a copy, and a change to it must not reach the weight
    __torch_function__ = compat.no_torch_function

    def __new__(cls, source: Tensor, home: Home, device: torch.device, dtype: torch.dtype | None = None) -> Self:
        form = {"strides": source.stride(), "storage_offset": source.storage_offset()}
        weight = compat.storageless(cls, source.shape, **form, dtype=dtype or source.dtype, device=device)
        weight.source, weight.home, weight.meter, weight.is_cast = source, home, [0], False
        return weight

    def __init__(self, *args: object) -> None:
        """`__new__` has done it all."""

    @property
    def slice_bytes(self) -> int:
        return min(self.source.nbytes, SLICE_BYTES["cpu" if self.is_cpu else "accelerator"])

    def on_host(self) -> Tensor:
        return self.source.to(self.dtype)

    def _like(self, source: Tensor, dtype: torch.dtype | None = None) -> "SlicedWeight":
        other = SlicedWeight(source, self.home, self.device, dtype or self.dtype)
        other.meter, other.is_cast = self.meter, self.is_cast or dtype is not None
        return other

    def _read(self, part: Tensor | None = None) -> Tensor:
        part = self.source if part is None else part
        self.meter[0] += part.nbytes
        return part.to(self.device).to(self.dtype)

    def _slices(self, axis: int) -> Iterator[tuple[slice, Tensor]]:
        size = self.shape[axis]
        step = math.ceil(size / math.ceil(self.source.nbytes / self.slice_bytes))
        for start in range(0, size, step):
            part = self.source.narrow(axis, start, min(step, size - start))
            self.home.within(part).load()
            yield slice(start, start + step), self._read(part)
            self.home.within(part).drop()

    def _product(self, left: Tensor, out: Tensor | None) -> Tensor:
        """`left @ self`, in slices along the axis that is the vocabulary's."""
        if self.stride(0) < self.stride(1):
            out = left.new_empty(len(left), self.shape[1]) if out is None else out
            for columns, part in self._slices(1):
                out[:, columns] = left @ part
            return out
        total = left.new_zeros(len(left), self.shape[1], dtype=wide_dtype(left.dtype))
        for rows, part in self._slices(0):
            total += left[:, rows] @ part
        return total.to(left.dtype) if out is None else out.copy_(total)

    def _rows(self, ids: Tensor) -> Tensor:
        self.home.within(self.source[-1:]).load()  # which raises if the file has been cut short
        distinct, places = ids.cpu().unique(return_inverse=True)
        parts = []
        for some in distinct.split(max(1, self.slice_bytes >> 18)):  # a read maps many pages around its row
            parts.append(self.source[some])
            self.home.within(self.source[int(some[0]) : int(some[-1]) + 1]).drop()
        return self._read(torch.cat(parts)[places])

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if getattr(other, "source", None) is not self.source:
            self.source = other.on_host().clone() if isinstance(other, SlicedWeight) else other.detach().cpu()
            self.home = Home(self.source, Tier.HOST)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SlicedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self._plain().__deepcopy__(memo)

    def _plain(self) -> Tensor:
        return torch.nn.Parameter(self.on_host(), False) if isinstance(self, torch.nn.Parameter) else self.on_host()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["source"], None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:  # type: ignore[override]
        kwargs, weight = kwargs or {}, args[0]
        if func.overloadpacket in (aten.mm, aten.addmm) and isinstance(args[-1], cls) and args[-1].numel():
            return _matmul(*args, **kwargs)
        if isinstance(weight, cls):
            if func in (aten.detach.default, aten.alias.default):
                return weight._like(weight.source)
            if func.is_view:
                return compat.tree_map_only(Tensor, weight._like, func(weight.source, *args[1:], **kwargs))
            if func is aten.embedding.default and args[1].numel():
                return weight._rows(args[1])
            if func is compat.to_copy and kwargs.get("device", weight.device) != weight.device:
                return func(weight.on_host(), **kwargs)
            if func is compat.to_copy and kwargs.get("dtype", weight.dtype) != weight.dtype:
                return weight._like(weight.source, kwargs["dtype"])
            if func is compat.to_copy:
                return weight._read().clone()
        read_args, read_kwargs = compat.tree_map_only(cls, cls._read, (args, kwargs))
        if not any(each is weight for each in compat.written_arguments(func, args, kwargs)) or not isinstance(
            weight, cls
        ):
            return func(*read_args, **read_kwargs)
        if weight.is_cast:
            weight.source = weight.source.to(weight.dtype, copy=True)
        weight.source.copy_(func(read_args[0].clone(), *read_args[1:], **read_kwargs))
        return weight


def _matmul(*operands: Any, beta: float = 1, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    """`mm` or `addmm`, whose last operand is sliced."""
    *starts, left = compat.tree_map_only(SlicedWeight, SlicedWeight._read, operands[:-1])
    start = starts[0] * beta if starts and beta else None  # a copy, as `out` may be the same tensor
    result = operands[-1]._product(left, out)
    if alpha != 1:
        result.mul_(alpha)
    return result if start is None else result.add_(start)
