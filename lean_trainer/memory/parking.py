"""Keeping a run's optimizer state, and then its gradients too, in a store instead of on the device.

The state's tensors stay in `optimizer.state` as ordinary tensors on the host, so a checkpoint is an ordinary one. A
gradient leaves as soon as autograd has made it. `step/piecewise.py` brings both back, a piece at a time, for the step.
Small weights are left alone: they hold little, and each copy costs a call.
"""

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..ops.tensors import wide_dtype
from .footprint import optimizer_bytes
from .gradients import ParkedGradient, Sum, give_gradient
from .movers import SLICES_LEAVING, Arrivals, Copier, Mapper, mover_for, slice_bytes
from .store import Home, Store, own_home

SMALLEST = 1 << 14  # elements of a weight that is worth moving
PIECE_ELEMENTS = {"cpu": 1 << 20, "accelerator": 1 << 23}  # that the optimizer steps at a time
# What the optimizer's step holds for each element of a piece: when all is on the device, and when it is fetched.
_BYTES_FOR_A_SLICE, _BYTES_FOR_A_WEIGHT = (50, 80), (16, 28)
_STEPS_SLICES = re.compile(r"(adamw?|sgd|rmsprop|adagrad|adadelta|adamax|[nr]adam)(_torch(_fused)?)?", re.IGNORECASE)
State = dict[str, Any]


def is_movable(weight: Tensor) -> bool:
    is_plain = type(weight) is nn.Parameter and weight.is_floating_point() and weight.is_contiguous()
    return is_plain and weight.requires_grad and weight.numel() >= SMALLEST


def piece_elements(device: torch.device) -> int:
    return PIECE_ELEMENTS["cpu" if device.type == "cpu" else "accelerator"]


class Movable(NamedTuple):
    """The bytes that a model's large trained weights bring with them."""

    state: int
    gradients: int  # that leave the device, less those that are on it at a time
    sums: int  # that the gradients take in the store

    @staticmethod
    def of(model: nn.Module, optimizer: str, device: torch.device) -> "Movable":
        weights = list(filter(is_movable, model.parameters()))
        sizes = [weight.nbytes for weight in weights]
        largest = max(sizes, default=0)  # a tied weight has two gradients of its size for a moment
        slices = 1 if device.type == "cpu" else SLICES_LEAVING + 2
        in_flight = 2 * largest + slices * min(2 * largest, slice_bytes(device))
        sums = sum(weight.numel() * wide_dtype(weight.dtype).itemsize for weight in weights)
        return Movable(optimizer_bytes(optimizer, weights), max(0, sum(sizes) - in_flight), sums)


def stepping_bytes(model: nn.Module, optimizer: str, device: torch.device, is_parked: bool) -> int:
    """What the optimizer's step holds for a moment, where it runs in pieces."""
    trained = [weight for weight in model.parameters() if weight.requires_grad and type(weight) is nn.Parameter]
    sizes = [weight.numel() for weight in trained if weight.itemsize == 2 or (is_parked and is_movable(weight))]
    piece = min(sum(sizes), piece_elements(device))
    if _STEPS_SLICES.fullmatch(optimizer):
        return piece * _BYTES_FOR_A_SLICE[is_parked]
    return max([piece, *sizes]) * _BYTES_FOR_A_WEIGHT[is_parked]


def large_tensors(state: State) -> dict[tuple[str, str], State]:
    """The table that holds each large tensor of a weight's state, by the state's name and the tensor's in that table.

    A quantised state keeps its tensors as attributes. bitsandbytes moves a paged one by itself.
    """
    tables: dict[tuple[str, str], Any] = {}
    for name, value in state.items():
        if hasattr(value, "__tensor_flatten__"):
            tables.update({(name, inner): vars(value) for inner in value.__tensor_flatten__()[0]})
        elif not getattr(value, "is_paged", False):
            tables[name, name] = state
    return {key: table for key, table in tables.items() if _is_large(table[key[1]])}


def _is_large(value: Any) -> bool:
    return type(value) is Tensor and value.numel() >= SMALLEST and value.layout == torch.strided


class Parking:
    """`why_inseparable` says why an optimizer cannot step its weights a few at a time, if it cannot."""

    def __init__(self, why_inseparable: Callable[[Any], str | None]) -> None:
        self.why_inseparable = why_inseparable
        self.optimizer: Any = None
        self.verdicts = WeakIdKeyDictionary()
        self.holds_state = self.holds_gradients = False
        self.homes = WeakIdKeyDictionary()  # of each weight's gradient, with a weak reference to the sum in it
        self.store: Store | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the trainer starts afresh."""
        return Parking, (self.why_inseparable,)

    def obstacle(self) -> str | None:
        """Ask only when memory is short, as the answer may take a trial of the optimizer."""
        if self.optimizer is None:
            return None
        if self.optimizer not in self.verdicts:
            self.verdicts[self.optimizer] = self.why_inseparable(self.optimizer)
        return self.verdicts[self.optimizer]

    def known_obstacle(self) -> str | None:
        if self.optimizer is None:
            return None
        return self.verdicts.get(self.optimizer)

    def open(self, store: Store, device: torch.device) -> None:
        self.store, self.device = store, device
        self.mover: Mapper | Copier = mover_for(store, device)

    def new_home(self, shape: torch.Size, dtype: torch.dtype) -> Home:
        assert self.store is not None
        return self.store.new_home(torch.empty(shape, dtype=dtype, device="meta"), self.device)

    def takes(self, weight: Tensor) -> bool:
        return self.holds_state and is_movable(weight)

    def gather_state(self) -> None:
        """Move the state that is elsewhere, as it is after the first steps on the device or after loading."""
        for weight, state in getattr(self.optimizer, "state", {}).items():
            if self.takes(weight):
                self.put_state(state, {key: table[key[1]] for key, table in large_tensors(state).items()})
        self.settle()

    def put_state(self, state: State, earlier: dict[tuple[str, str], Tensor]) -> None:
        """Send a weight's state to the store, to the homes of its `earlier` tensors where those fit."""
        for key, table in large_tensors(state).items():
            values = table[key[1]]
            home = own_home(earlier[key]) if key in earlier else None
            if home is not None and values is earlier[key]:
                continue
            if home is None or (home.tensor.shape, home.tensor.dtype) != (values.shape, values.dtype):
                home = self.new_home(values.shape, values.dtype)
            self.put(home.tensor, values)
            table[key[1]] = home.tensor

    def put(self, place: Tensor, values: Tensor) -> None:
        """Copy the values to their place, whether that is in the store or not."""
        home = None if self.store is None else own_home(place)
        if home is not None and values.device.type == self.device.type:
            self.mover.send(home, values)
        elif home is not None:
            home.write(values)
        elif values is not place:
            place.copy_(values)

    def settle(self) -> None:
        if self.store is not None:
            self.mover.settle()

    @contextmanager
    def collecting(self, model: nn.Module) -> Iterator[None]:
        """Around a backward pass."""
        weights = list(filter(is_movable, model.parameters())) if self.holds_gradients else []
        try:
            with ExitStack() as stack:
                for weight in weights:
                    stack.enter_context(weight.register_post_accumulate_grad_hook(self._collect))
                yield
        finally:
            for weight in weights:
                self._collect(weight)  # it may be from before the gradients began to leave
                give_gradient(weight, weight.grad)
            self.settle()

    def _collect(self, weight: Tensor) -> None:
        gradient = weight.grad
        if type(gradient) is Tensor and not gradient.is_sparse and not gradient.requires_grad:
            total = self.start_sum(weight, gradient.to(self.device))
            weight.grad = ParkedGradient(total, torch.empty_like(weight, device="meta"), weight.device)

    def start_sum(self, weight: Tensor, first: Tensor) -> Sum:
        """In the home of the weight's last gradient, unless someone still holds that one."""
        home, user = self.homes.get(weight, (None, None))
        if home is None or user() is not None or home.tensor.shape != weight.shape:
            home = self.new_home(weight.shape, wide_dtype(weight.dtype))
        total = Sum(home, self.mover, first)
        self.homes[weight] = home, weakref.ref(total)
        return total

    def state_homes(self) -> list[Home]:
        states = getattr(self.optimizer, "state", {}).values() if self.holds_state else ()
        found = (own_home(table[key[1]]) for state in states for key, table in large_tensors(state).items())
        return [home for home in found if home is not None]

    def gradient_homes(self) -> list[Home]:
        return [home for home, _ in self.homes.values()]


class Fetch:
    """Tensors on their way to the device. Each lies in the store, or is on its device already."""

    def __init__(self, parking: Parking, tensors: Sequence[Tensor]) -> None:
        self.parking, self.tensors = parking, list(tensors)
        found = enumerate(map(own_home, tensors)) if parking.store is not None else ()
        self.homes = {index: home for index, home in found if home is not None}
        self.arrivals: Arrivals = parking.mover.prefetch(list(self.homes.values())) if self.homes else []

    def get(self) -> list[Tensor]:
        tensors = self.tensors
        if self.homes:
            arrived = self.parking.mover.receive(list(self.homes.values()), self.arrivals)
            self.arrivals = []
            fetched = dict(zip(self.homes, arrived, strict=True))
            tensors = [fetched.get(index, tensor) for index, tensor in enumerate(tensors)]
        if self.parking.store is None:
            return tensors
        return [tensor.to(self.parking.device) for tensor in tensors]

    def close(self) -> None:
        if self.homes:
            self.parking.mover.abandon(self.arrivals)
            self.parking.mover.drop(list(self.homes.values()))
        self.homes, self.arrivals = {}, []
