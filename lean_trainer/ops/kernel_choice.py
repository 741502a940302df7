"""Which row step runs where. The Triton kernel is trusted only after it has agreed with torch on that device."""

import functools
import importlib.util
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from .cross_entropy import RowResult, RowSpec, torch_row_step

RowStep = Callable[[Tensor, Tensor, RowSpec, float | None], RowResult]


def row_step(logits: Tensor, targets: Tensor, spec: RowSpec, gain: float | None) -> RowResult:
    if logits.device.type not in ("cuda", "xpu") or logits.dtype == torch.float64 or spec.class_weight is not None:
        return torch_row_step(logits, targets, spec, gain)
    variant = RowSpec(0.5, None if spec.cap is None else 3.0, 0.1 * bool(spec.smoothing), statistics=spec.statistics)
    with torch.accelerator.device_index(logits.device.index):  # Triton launches on the current device
        return checked_row_step(logits.device, logits.dtype, variant, gain is not None)(logits, targets, spec, gain)


@functools.cache
def checked_row_step(device: torch.device, dtype: torch.dtype, variant: RowSpec, gradient: bool) -> RowStep:
    """The Triton step if this variant of it compiles and agrees with the torch step, else the torch step."""
    if importlib.util.find_spec("triton") is None:
        return torch_row_step
    try:
        from .triton_cross_entropy import triton_row_step

        _compare(triton_row_step, device, dtype, variant, 1.0 if gradient else None)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers fail with every kind of exception
        warnings.warn(
            f"The Triton loss kernel cannot be used on {device} in {dtype} ({type(error).__name__}: {error}). "
            "The loss runs in plain torch instead: the same result, more slowly. Check that triton matches torch.",
            stacklevel=2,
        )
        return torch_row_step
    return triton_row_step


def _compare(step: RowStep, device: torch.device, dtype: torch.dtype, spec: RowSpec, gain: float | None) -> None:
    vocab = 5008  # more than one block, and not a whole number of them
    ours = (torch.arange(3 * vocab, device=device).sin() * 4).view(3, vocab).to(dtype)
    targets = torch.tensor([0, 77, vocab - 1], device=device)
    ours[:, 4100] = 9  # an argmax that no rounding can move
    theirs = ours.clone()
    got, expected = step(ours, targets, spec, gain), torch_row_step(theirs, targets, spec, gain)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours, theirs, rtol=max(1e-4, 2 * torch.finfo(dtype).eps), atol=1e-6)
