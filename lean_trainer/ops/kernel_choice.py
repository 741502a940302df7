"""Which kernel runs where. A Triton kernel is trusted only after it has agreed with torch on that device."""

import functools
import importlib.util
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ..utils.system import on_device_of, refusal
from .agree import Bounds
from .torch_kernels import Activation, Gate, Rotate, Rotation, RowResult, RowSpec, rope, torch_rotate, torch_row_step

RowStep = Callable[[Tensor, Tensor, RowSpec, float | None], RowResult]
Function = TypeVar("Function")


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _suits_triton(tensor: Tensor) -> bool:
    return (tensor.is_cuda or tensor.is_xpu) and tensor.itemsize <= 4 and type(tensor) is Tensor


def row_step(logits: Tensor, targets: Tensor, spec: RowSpec, gain: float | None) -> RowResult:
    if not _suits_triton(logits) or spec.class_weight is not None:
        return torch_row_step(logits, targets, spec, gain)
    variant = RowSpec(0.5, None if spec.cap is None else 3.0, 0.1 * bool(spec.smoothing), statistics=spec.statistics)
    with on_device_of(logits):
        return checked_row_step(logits.device, logits.dtype, variant, gain is not None)(logits, targets, spec, gain)


def gate_for(activation: Activation, gate: Tensor, up: Tensor) -> Gate:
    if not _suits_triton(gate) or gate.stride() != up.stride() or gate.stride(1) != 1:
        return Gate(activation, gate, up)
    return checked_gate(gate.device, gate.dtype, activation)(activation, gate, up)


def rotate_for(query: Tensor) -> Rotate:
    if not _suits_triton(query):
        return torch_rotate
    return checked_rotate(query.device, query.dtype)


def _checked(what: str, place: str, try_triton: Callable[[], Function]) -> Function | None:
    """`try_triton` compares the kernel with the plain one, and returns it or raises."""
    if not has_triton():
        return None
    try:
        with torch.no_grad():
            return try_triton()
    except Exception as error:  # compilers and drivers fail with every kind of exception
        warnings.warn(
            f"The Triton kernel for the {what} cannot be used on {place} ({refusal(error)}). "
            "It runs in plain torch instead: the same result, more slowly. Check that triton matches torch.",
            stacklevel=3,
        )
        return None


def _values(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    """Varied values that leave the random state alone."""
    return (torch.arange(torch.Size(shape).numel(), device=device).sin() * 4).view(shape).to(dtype)


def _require_close(got: object, expected: object, dtype: torch.dtype) -> None:
    """To the rounding of values of the size that `_values` makes."""
    bound = max(Bounds.FORMULA.exact, 4 * torch.finfo(dtype).eps)
    torch.testing.assert_close(got, expected, rtol=bound, atol=4 * bound)


@functools.cache
def checked_row_step(device: torch.device, dtype: torch.dtype, variant: RowSpec, gradient: bool) -> RowStep:
    def try_triton() -> RowStep:
        from .triton_kernels import triton_row_step

        vocab = 5008  # more than one block, and not a whole number of them
        ours = _values(device, dtype, 3, vocab)
        ours[:, 4100] = 9  # an argmax that no rounding can move
        theirs = ours.clone()
        arguments = torch.tensor([0, 77, vocab - 1], device=device), variant, 1.0 if gradient else None
        got, expected = triton_row_step(ours, *arguments), torch_row_step(theirs, *arguments)
        torch.testing.assert_close(got, expected, rtol=Bounds.KERNEL.exact, atol=Bounds.KERNEL.exact)
        torch.testing.assert_close(ours, theirs, rtol=max(Bounds.KERNEL.exact, 2 * torch.finfo(dtype).eps), atol=1e-6)
        return triton_row_step

    return _checked("loss", f"{device} in {dtype}", try_triton) or torch_row_step


@functools.cache
def checked_gate(device: torch.device, dtype: torch.dtype, activation: Activation) -> type[Gate]:
    def try_triton() -> type[Gate]:
        from .triton_kernels import TritonGate

        gate, up, upstream = _values(device, dtype, 3, 3, 2560)
        ours, theirs = TritonGate(activation, gate, up), Gate(activation, gate, up)
        _require_close(ours.output(), theirs.output(), dtype)
        _require_close(ours.gradients(upstream.clone(), False), theirs.gradients(upstream, False), dtype)
        return TritonGate

    return _checked("gated activation", f"{device} in {dtype}", try_triton) or Gate


@functools.cache
def checked_rotate(device: torch.device, dtype: torch.dtype) -> Rotate:
    def try_triton() -> Rotate:
        from .triton_kernels import triton_rotate

        query, key = _values(device, dtype, 2, 5, 12, 64).transpose(1, 2).split([10, 2], 1)
        cos, sin = _values(device, dtype, 2, 2, 5, 48) / 4
        for rotation in (Rotation(24, 24), Rotation(24, 24, is_reversed=True)):
            got, expected = (rope(query, key, cos, sin, rotation, dtype, way) for way in (triton_rotate, torch_rotate))
            _require_close(got, expected, dtype)
        return triton_rotate

    return _checked("rotary embedding", f"{device} in {dtype}", try_triton) or torch_rotate
