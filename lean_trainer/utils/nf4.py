"""A stack of experts' matrices in bitsandbytes' NF4, which looks like the dense stack to transformers and PEFT.

It takes 4.5 bits a weight. Choosing experts dequantises only those. Any other operation sees the whole stack
dequantised, and one that works in place, such as PEFT's merge, quantises its result again.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import compat

_BLOCK = 64  # weights that share a scale
BYTES_PER_WEIGHT = 0.5 + 4 / _BLOCK
EXPERTS_IMPLEMENTATION = "lean_trainer"  # in transformers' registry: the one that reads such stacks in parts
aten = torch.ops.aten


class NF4Stack(Tensor):
    """`codes` and `scales` have a row for each expert, whose matrix is padded to whole blocks."""

    codes: Tensor
    scales: Tensor

    def __new__(
        cls,
        codes: Tensor,
        scales: Tensor,
        matrix: Sequence[int],
        dtype: torch.dtype,
        device: torch.device | None = None,
    ) -> Self:
        stack = compat.storageless(cls, (len(codes), *matrix), dtype=dtype, device=device or codes.device)
        stack.codes, stack.scales = codes, scales
        return stack

    def __init__(self, *args: object) -> None:
        """`__new__` has done it all."""

    @classmethod
    def quantise(cls, dense: Tensor, device: torch.device | None = None) -> Self:
        """One expert at a time, on `device`. The result lies where `dense` does."""
        from bitsandbytes.functional import quantize_4bit

        blocks = -(-dense.shape[1:].numel() // _BLOCK)
        codes = dense.new_empty((len(dense), blocks * _BLOCK // 2), dtype=torch.uint8)
        scales = dense.new_empty((len(dense), blocks), dtype=torch.float32)
        for expert, matrix in enumerate(dense.detach()):
            flat = F.pad(matrix.to(device).flatten(), (0, -matrix.numel() % _BLOCK))
            packed, state = quantize_4bit(flat, blocksize=_BLOCK, quant_type="nf4")
            codes[expert], scales[expert] = packed.flatten(), state.absmax
        return cls(codes, scales, dense.shape[1:], dense.dtype)

    def dequantised(self, experts: int | slice | Tensor = slice(None)) -> Tensor:
        import bitsandbytes  # noqa: F401  it defines the operator

        codes, scales = self.codes[experts], self.scales[experts]
        shape = (scales.numel(), _BLOCK)
        flat = torch.ops.bitsandbytes.dequantize_4bit(
            codes.reshape(-1, 1), scales.flatten(), _BLOCK, "nf4", shape, self.dtype
        )
        matrix = self.shape[1:]
        return flat.view(*scales.shape[:-1], -1)[..., : math.prod(matrix)].unflatten(-1, matrix)

    def shown_on(self, device: torch.device) -> "NF4Stack":
        """For a streamed stack, whose parts come to the device whenever it is used there."""
        return NF4Stack(self.codes, self.scales, self.shape[1:], self.dtype, device)

    def first_experts(self, count: int) -> "NF4Stack":
        return self._changed(lambda part: part[:count])

    def _changed(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "NF4Stack":
        return NF4Stack(change(self.codes), change(self.scales), self.shape[1:], dtype or self.dtype)

    def _take(self, other: Tensor) -> None:
        quantised = other if isinstance(other, NF4Stack) else NF4Stack.quantise(other.to(self.dtype).expand(self.shape))
        self.codes.copy_(quantised.codes)
        self.scales.copy_(quantised.scales)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        self._take(other)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"NF4Stack(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.Size, torch.dtype]]:
        return ["codes", "scales"], (self.shape[1:], self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], form: tuple[torch.Size, torch.dtype], *_: object) -> "NF4Stack":
        return NF4Stack(parts["codes"], parts["scales"], *form)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:  # type: ignore[override]
        kwargs, stack = kwargs or {}, args[0]
        if isinstance(stack, NF4Stack):
            if func in (aten.detach.default, aten.alias.default):
                return stack.shown_on(stack.device)
            if func is aten.clone.default:
                return stack._changed(Tensor.clone)
            if func is compat.to_copy:
                return stack._changed(lambda part: part.to(kwargs.get("device"), copy=True), kwargs.get("dtype"))
            if func is aten.select.int and args[1] == 0:
                return stack.dequantised(args[2])
            if func is aten.index.Tensor and len(args[1]) == 1:
                return stack.dequantised(args[1][0])
            if func in (aten.copy_.default, aten.set_.source_Tensor):
                stack._take(args[1])
                return stack
        dense_args, dense_kwargs = compat.tree_map_only(NF4Stack, NF4Stack.dequantised, (args, kwargs))
        result = func(*dense_args, **dense_kwargs)
        if isinstance(stack, NF4Stack) and any(each is stack for each in compat.written_arguments(func, args, kwargs)):
            stack._take(result)
            return stack
        return result
