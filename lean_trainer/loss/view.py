"""What has been done to lazy logits since the head, in the form that the chunked loss can run.

Reshapes and slices act on `rows`, an index into the hidden states shaped like the logits with a vocabulary of one.
Scalar products and one tanh fold into a `RowSpec`. Each rule returns None for a call it does not fully understand.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..utils import compat


@dataclass(frozen=True)
class LogitsView:
    rows: Tensor
    columns: range
    axis: int  # where the vocabulary is
    dtype: torch.dtype
    device: torch.device
    scale: float = 1.0
    cap: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape[: self.axis], len(self.columns), *self.rows.shape[self.axis + 1 :])

    @property
    def vocab_is_last(self) -> bool:
        return self.axis == self.rows.ndim - 1

    def after(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "LogitsView | None":
        """The view of `logits.<name>(*args, **kwargs)`."""
        rule = _RULES.get(name)
        return None if rule is None or "out" in kwargs else rule(self, name, args, kwargs)


def _unchanged(view: LogitsView, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LogitsView | None:
    return view


def _cast(view: LogitsView, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LogitsView | None:
    if name == "to":
        if "copy" in kwargs:
            return None
        device, dtype, *_ = compat.parse_to(*args, **kwargs)
    else:
        device, dtype = None, {"float": torch.float32, "bfloat16": torch.bfloat16, "half": torch.float16}[name]
    if dtype is not None and (not dtype.is_floating_point or dtype.itemsize not in (2, 4)) and dtype != view.dtype:
        return None
    if device is not None and device.index is None and device.type == view.device.type:
        device = view.device
    return replace(view, dtype=dtype or view.dtype, device=device or view.device)


def _reshape(view: LogitsView, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LogitsView | None:
    if not view.vocab_is_last or any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        return None
    meta = torch.empty(view.shape, device="meta")
    shape = getattr(meta, name)(*args, **kwargs).shape
    if len(shape) < 2 or shape[-1] != len(view.columns):
        return None
    return replace(view, rows=view.rows.reshape(*shape[:-1], 1), axis=len(shape) - 1)


def _permute(view: LogitsView, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LogitsView | None:
    marker = torch.empty([2 if dim == view.axis else 1 for dim in range(view.rows.ndim)], device="meta")
    axis = getattr(marker, name)(*args, **kwargs).shape.index(2)
    return replace(view, rows=getattr(view.rows, name)(*args, **kwargs), axis=axis)


def _index(view: LogitsView, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LogitsView | None:
    index = args[0] if isinstance(args[0], tuple) else (args[0],)
    known = all(type(part) in (int, slice, Tensor) or part is Ellipsis for part in index)
    if not known or not view.vocab_is_last:
        return None
    used = sum(p.ndim if isinstance(p, Tensor) and p.dtype == torch.bool else p is not Ellipsis for p in index)
    columns = view.columns
    if index and index[-1] is not Ellipsis and (used == view.rows.ndim or any(p is Ellipsis for p in index)):
        if not isinstance(index[-1], slice) or index[-1].step not in (None, 1):
            return None
        columns, index = columns[index[-1]], (*index[:-1], slice(None))
    elif used >= view.rows.ndim:
        return None
    rows = view.rows[tuple(p.to(view.rows.device) if isinstance(p, Tensor) else p for p in index)]
    return replace(view, rows=rows, columns=columns, axis=rows.ndim - 1) if columns else None


def _scale(view: LogitsView, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LogitsView | None:
    if kwargs or len(args) != 1 or not isinstance(args[0], int | float) or args[0] == 0:
        return None
    factor = args[0] if "mul" in name else 1 / args[0]
    if view.cap is None:
        return replace(view, scale=view.scale * factor)
    return replace(view, cap=view.cap * factor)


def _tanh(view: LogitsView, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LogitsView | None:
    return replace(view, cap=1.0) if view.cap is None else None


_RULES: dict[str, Callable[[LogitsView, str, Any, Any], LogitsView | None]] = {
    **dict.fromkeys(["contiguous", "detach", "clone"], _unchanged),
    **dict.fromkeys(["to", "float", "bfloat16", "half"], _cast),
    **dict.fromkeys(["view", "reshape", "flatten"], _reshape),
    **dict.fromkeys(["transpose", "permute"], _permute),
    **dict.fromkeys(["mul", "__mul__", "__rmul__", "div", "__truediv__"], _scale),
    "__getitem__": _index,
    "tanh": _tanh,
}
