"""Bringing tensors from their homes in a store to the device. `store.py` explains the numbered waits."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..utils.system import HeapWatch
from .store import Home, Store, Streams, Tier, as_bytes, viewed_like

Homes = Sequence[Home]
Arrivals = list[tuple[Tensor, Any]]  # the memory of each tensor, and the event after which it holds the tensor


class Mapper:
    """On a CPU a tensor is used where it lies, and only its pages come and go."""

    layers_in_flight = 1

    def __init__(self) -> None:
        # Passes outside a step, such as the probes, leave freed pages in the heap for every layer too.
        self.heap = HeapWatch(ceiling=0)

    def prefetch(self, homes: Homes) -> Arrivals:
        for pages in filter(None, (home.pages for home in homes)):
            pages.read_ahead()
        return []

    def receive(self, homes: Homes, arrivals: Arrivals) -> list[Tensor]:
        for home in homes:
            home.load()
        return [home.tensor for home in homes]

    def abandon(self, arrivals: Arrivals) -> None:
        pass

    def drop(self, homes: Homes) -> None:
        for home in homes:
            home.drop()
        self.heap()


class Copier:
    """On an accelerator each fetch is a copy on a side stream."""

    layers_in_flight = 3  # one runs, one arrives, and the last kernels of a third may still hold theirs

    def __init__(self, streams: Streams, store: Store) -> None:
        self.streams, self.store = streams, store
        self.staged: deque[Any] = deque()  # the last event of each fetch that went through staging buffers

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


def mover_for(store: Store, device: torch.device) -> Mapper | Copier:
    if store.streams_of is None:
        return Mapper()
    return Copier(store.streams_of(device), store)


def _last_event(arrivals: Arrivals) -> object:
    return next((event for _, event in reversed(arrivals) if event is not None), None)
