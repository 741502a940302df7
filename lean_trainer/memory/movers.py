"""Moving tensors between their homes in a store and the device. `store.py` explains the numbered waits."""

import threading
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.system import HeapWatch
from .store import Home, Store, Streams, Tier, as_bytes, viewed_like

Homes = Sequence[Home]
Arrivals = list[tuple[Any, Any]]  # memory on the device, if there is any, and the event or thread that fills it
SLICE_BYTES = {"cpu": 8 << 20, "accelerator": 64 << 20}  # of a large tensor, moved at a time
SLICES_LEAVING = 4


def slice_bytes(device: torch.device) -> int:
    return SLICE_BYTES["cpu" if device.type == "cpu" else "accelerator"]


class Mapper:
    """On a CPU a tensor is used where it lies, and only its pages come and go."""

    layers_in_flight = 1

    def __init__(self) -> None:
        # Passes outside a step, such as the probes, leave freed pages in the heap for every layer too.
        self.heap = HeapWatch(ceiling=0)

    def prefetch(self, homes: Homes) -> Arrivals:
        """A thread reads the files while the cores compute."""
        reader = threading.Thread(target=_read_ahead, args=[homes], name="lean_trainer_reader")
        reader.start()
        return [(None, reader)]

    def receive(self, homes: Homes, arrivals: Arrivals) -> list[Tensor]:
        self.abandon(arrivals)
        for home in homes:
            home.load()
        return [home.tensor for home in homes]

    def abandon(self, arrivals: Arrivals) -> None:
        for _, reader in arrivals:
            reader.join()

    def drop(self, homes: Homes) -> None:
        for home in homes:
            home.drop()
        self.heap()

    def send(self, home: Home, values: Tensor, adds: bool = False) -> None:
        """Write the values to their home, or add them to it. They may lie there already."""
        if values.data_ptr() == home.tensor.data_ptr():
            home.drop()
        else:
            home.write(values, adds)
        self.heap()

    def settle(self) -> None:
        pass


def _read_ahead(homes: Homes) -> None:
    for pages in filter(None, (home.pages for home in homes)):
        pages.read_ahead()


class _Leaving(NamedTuple):
    source: Tensor
    event: Any
    staging: Tensor | None  # from which the host has yet to write to the home
    home: Home
    adds: bool


class Copier:
    """On an accelerator each fetch is a copy on a side stream."""

    layers_in_flight = 3  # one runs, one arrives, and the last kernels of a third may still hold theirs

    def __init__(self, streams: Streams, store: Store) -> None:
        self.streams, self.store = streams, store
        self.staged: deque[Any] = deque()  # the last event of each fetch that went through staging buffers
        self.leaving: deque[_Leaving] = deque()
        self.last_sent: Any = None

    @cached_property
    def outward(self) -> Streams:
        """A second stream, as a card copies in both directions at once."""
        assert self.store.make_streams is not None
        return self.store.make_streams(self.streams.device)

    def prefetch(self, homes: Homes) -> Arrivals:
        while len(self.staged) > 1:
            self.streams.make_host_wait(self.staged.popleft())
        sources = list(map(self._source, homes))
        arrivals: Arrivals = []
        try:
            for home, source in zip(homes, sources, strict=True):
                arrivals.append(self._start(home, source))
        except BaseException:
            self.abandon(arrivals)
            raise
        events = [event for home, (_, event) in zip(homes, arrivals, strict=True) if home.tier != Tier.PINNED]
        self.staged += [event for event in events if event is not None][-1:]
        return arrivals

    def _source(self, home: Home) -> Tensor | None:
        """Pinned bytes to copy from, if there can be any."""
        if home.tier == Tier.PINNED:
            return as_bytes(home.tensor)
        staging = self.store.pinned(home.tensor.nbytes, self.streams.device)
        if staging is not None:
            home.load()
            staging.copy_(as_bytes(home.tensor))
            home.drop()
        return staging

    def _start(self, home: Home, source: Tensor | None) -> tuple[Tensor, Any]:
        destination = self.streams.empty(home.tensor.nbytes)
        if source is None:  # in the compute stream's own order
            home.load()
            destination.copy_(as_bytes(home.tensor))
            home.drop()
            return destination, None
        self.streams.wait_for_compute()  # wait 3
        return destination, self.streams.copy(destination, source)

    def receive(self, homes: Homes, arrivals: Arrivals) -> list[Tensor]:
        if (event := _last_event(arrivals)) is not None:
            self.streams.make_compute_wait(event)  # wait 4
        return [viewed_like(data, home.tensor) for home, (data, _) in zip(homes, arrivals, strict=True)]

    def abandon(self, arrivals: Arrivals) -> None:
        if (event := _last_event(arrivals)) is not None:
            self.streams.make_compute_wait(event)  # wait 4

    def drop(self, homes: Homes) -> None:
        pass

    def send(self, home: Home, values: Tensor, adds: bool = False) -> None:
        """Start to write the values to their home, or to add them to it. Only `settle` makes the home readable."""
        is_direct = home.tier == Tier.PINNED and not adds
        values = (values.to(home.tensor.dtype) if is_direct else values).contiguous()
        buffer = as_bytes(home.tensor) if is_direct else self.store.pinned(values.nbytes, self.streams.device)
        if buffer is None:
            self.settle()
            home.write(values, adds)
            return
        self.outward.wait_for_compute()  # wait 1
        self.last_sent = self.outward.copy(buffer, as_bytes(values))
        staging = None if is_direct else viewed_like(buffer, values)
        self.leaving.append(_Leaving(values, self.last_sent, staging, home, adds))
        self._finish(leave=SLICES_LEAVING * slice_bytes(self.streams.device))

    def _finish(self, leave: int) -> None:
        """Let go of the earliest sources, until the others take at most this many bytes."""
        held = sum(each.source.nbytes for each in self.leaving)
        while self.leaving and held > leave:
            first = self.leaving[0]
            if first.staging is None:
                self.outward.make_compute_wait(first.event)  # wait 2
            else:
                self.outward.make_host_wait(first.event)
                first.home.write(first.staging, first.adds)
            held -= self.leaving.popleft().source.nbytes

    def settle(self) -> None:
        self._finish(leave=0)
        if self.last_sent is not None:
            self.outward.make_host_wait(self.last_sent)
            self.last_sent = None


def mover_for(store: Store, device: torch.device) -> Mapper | Copier:
    if store.streams_of is None:
        return Mapper()
    return Copier(store.streams_of(device), store)


def _last_event(arrivals: Arrivals) -> object:
    return next((event for _, event in reversed(arrivals) if event is not None), None)
