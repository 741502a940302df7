"""Help for tensor code: precision and autocast, rounding, autograd functions, transfers and the random state."""

import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..saving import SECOND_ORDER, Fallback, Switch

_BLOCK = 1 << 20  # elements, which bounds the temporaries
_HOST = torch.device("cpu")


@functools.cache
def is_ampere_or_later(device: torch.device) -> bool:
    """Whether the device is a CUDA card with bf16 matmuls and flash attention."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    if not on:
        return None
    return torch.get_autocast_dtype(device.type)


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Autocast to `dtype`, or none for None."""
    if dtype == autocast_dtype(device):
        return nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def compute_dtype(device: torch.device, default: torch.dtype) -> torch.dtype:
    """The dtype in which a matmul on tensors of dtype `default` would run here and now."""
    if default == torch.float64:
        return default
    return autocast_dtype(device) or default


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of `dtype` values are kept."""
    return torch.promote_types(dtype, torch.float32)


def rounds_like_half(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether matmuls in `dtype` keep no more than about ten bits, as they do in fp32 under TF32."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return dtype.itemsize < 4 or backend.matmul.fp32_precision not in ("none", "ieee")


def round_stochastically(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Each value goes to one of its two neighbours in `dtype`, the nearer one more often. An exact one stays."""
    rounded = values.to(dtype, memory_format=torch.contiguous_format)
    if dtype.itemsize >= values.itemsize or dtype.itemsize < 2:
        return rounded
    block = _BLOCK if values.is_cpu else 32 * _BLOCK
    for exact, nearest in zip(values.reshape(-1).split(block), rounded.view(-1).split(block), strict=True):
        if (values.dtype, dtype) == (torch.float32, torch.bfloat16):  # bf16 is the upper half of fp32's bits
            bits = torch.randint(1 << 16, exact.shape, generator=generator, dtype=torch.int32, device=exact.device)
            bits = bits.add_(exact.view(torch.int32)).bitwise_and_(-1 << 16)
            torch.where(nearest.isnan(), nearest, bits.view(torch.float32).bfloat16(), out=nearest)
            continue
        error = exact - nearest
        other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign_(error))
        chance = error / (other.to(exact.dtype) - nearest)
        draws = torch.rand(len(exact), generator=generator, device=exact.device)
        nearest.copy_(torch.where(draws < chance, other, nearest))
    return rounded


class Context(Protocol):
    """The first argument of an autograd function. A forward may also leave attributes here, for its backward."""

    saved_tensors: tuple[Any, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None: ...


def differentiated(function: Callable[..., Tensor], operands: Sequence[Any], gradient: Tensor) -> list[Tensor | None]:
    """A backward by ordinary operations: each operand's gradient, given that of `function(*operands)`.

    Under `create_graph=True` the results can be differentiated again.
    """
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in operands]
        result = function(*aliases)
    wanted = [tensor for tensor in aliases if tensor is not None and tensor.requires_grad]
    parts = iter(torch.autograd.grad(result, wanted, gradient, create_graph=creates_graph, allow_unused=True))
    return [next(parts) if tensor is not None and tensor.requires_grad else None for tensor in aliases]


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """The tensors as int64 arrays. This waits for the device once."""
    flat = torch.cat([tensor.to(tensors[0].device).flatten().long() for tensor in tensors]).cpu().numpy()
    ends = np.cumsum([tensor.numel() for tensor in tensors])
    return [part.reshape(tensor.shape) for part, tensor in zip(np.split(flat, ends[:-1]), tensors, strict=True)]


def upload(values: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """`values` with each array as a tensor on the device: int32 if it was, and otherwise int64. Nothing waits."""
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    sizes = [-(-array.size // 2) * 2 for array in arrays.values()]  # kernels want their operands aligned to 16 bytes
    host = torch.empty(sum(sizes), dtype=torch.long, pin_memory=device.type == "cuda")
    for part, array in zip(host.split(sizes), arrays.values(), strict=True):
        part.numpy()[: array.size] = array.ravel()
    parts = host.to(device, non_blocking=device.type == "cuda").split(sizes)
    moved = dict(values)
    for (name, array), part in zip(arrays.items(), parts, strict=True):
        tensor = part[: array.size].view(array.shape)
        moved[name] = tensor.int() if array.dtype == np.int32 else tensor
    return moved


def first_order(*savings: Switch) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Marks a backward that builds no graph. torch's `once_differentiable` can drop the second derivative silently."""

    def decorate(backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def checked(ctx: Context, *gradients: Tensor) -> Any:
            if torch.is_grad_enabled():
                raise Fallback(savings, SECOND_ORDER.reason)
            return backward(ctx, *gradients)

        return checked

    return decorate


def leaves_of(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Those whose `grad` a backward pass from these tensors would add to."""
    waiting: list[Any] = [get_gradient_edge(each).node for each in tensors if each.requires_grad]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if type(node).__name__ == "AccumulateGrad":
                yield node.variable


class RandomState:
    """The state of Python's, NumPy's and torch's generators, on the host and on one device."""

    def __init__(self, device: torch.device = _HOST) -> None:
        self.device = device
        self.python, self.numpy = random.getstate(), np.random.get_state()
        self.torch = self._read()

    def _read(self) -> list[torch.Tensor]:
        if self.device.type in ("cpu", "meta"):
            return [torch.get_rng_state()]
        return [torch.get_rng_state(), torch.get_device_module(self.device).get_rng_state(self.device)]

    def torch_has_moved(self) -> bool:
        return not all(map(torch.equal, self.torch, self._read()))

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.torch[0])
        if len(self.torch) > 1:
            torch.get_device_module(self.device).set_rng_state(self.torch[1], self.device)


@contextmanager
def borrowed_randomness(device: torch.device = _HOST) -> Iterator[None]:
    state = RandomState(device)
    try:
        yield
    finally:
        state.restore()
