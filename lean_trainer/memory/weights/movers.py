"""Bringing one layer's pieces to the device, and taking them away again.

No buffer is reused
    Each fetch gets new device memory, and dropping a layer only lets go of it. So whatever still refers to a weight,
    such as a tensor saved for backward, keeps it alive and unchanged. Waits 3 and 4 of "The four waits" in
    `offload/host.py` order each copy against the kernels. A staging buffer is new too, and torch's pinned allocator
    reuses none while its copy is pending. The host waits for the fetch before last, so that they cannot pile up.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...utils.system import HeapWatch
from ..offload.host import Streams
from .homes import Homes, Tier, as_bytes, viewed_like
from .pieces import Piece

Pieces = Sequence[Piece]
Arrivals = list[tuple[Tensor, Any]]  # the memory of each piece, and the event after which it holds the piece


class Mapper:
    """On a CPU a weight is used where it lies, and only its pages come and go."""

    layers_in_flight = 1

    def __init__(self) -> None:
        # Passes outside a step, such as the probes, leave freed pages in the heap for every layer too.
        self.heap = HeapWatch(ceiling=0)

    def prefetch(self, pieces: Pieces) -> Arrivals:
        for pages in filter(None, (piece.home.pages for piece in pieces)):
            pages.read_ahead()
        return []

    def receive(self, pieces: Pieces, arrivals: Arrivals) -> None:
        for piece in pieces:
            piece.home.load()

    def abandon(self, arrivals: Arrivals) -> None:
        pass

    def drop(self, pieces: Pieces) -> None:
        for piece in pieces:
            piece.home.drop()
        self.heap()

    def keep_changes(self, pieces: Pieces) -> None:
        """Before a layer that has been on the device between steps is dropped."""


class Copier:
    """On an accelerator each fetch is a copy on a side stream."""

    layers_in_flight = 3  # one runs, one arrives, and the last kernels of a third may still hold theirs

    def __init__(self, streams: Streams, homes: Homes) -> None:
        self.streams, self.homes = streams, homes
        self.staged: deque[Any] = deque()  # the last event of each fetch that went through staging buffers

    def prefetch(self, pieces: Pieces) -> Arrivals:
        while len(self.staged) > 1:
            self.streams.make_host_wait(self.staged.popleft())
        sources = list(map(self._source, pieces))
        arrivals: Arrivals = []
        try:
            for piece, source in zip(pieces, sources, strict=True):
                arrivals.append(self._start(piece, source))
        except BaseException:
            self.abandon(arrivals)
            raise
        events = [event for piece, (_, event) in zip(pieces, arrivals, strict=True) if piece.home.tier != Tier.PINNED]
        self.staged += [event for event in events if event is not None][-1:]
        return arrivals

    def _source(self, piece: Piece) -> Tensor | None:
        """Pinned bytes to copy from, if there can be any."""
        home = piece.home
        if home.tier == Tier.PINNED:
            return as_bytes(home.tensor)
        staging = self.homes.pinned(home.tensor.nbytes)
        if staging is not None:
            home.load()
            staging.copy_(as_bytes(home.tensor))
            home.drop()
        return staging

    def _start(self, piece: Piece, source: Tensor | None) -> tuple[Tensor, Any]:
        destination = self.streams.empty(piece.home.tensor.nbytes)
        if source is None:  # in the compute stream's own order
            piece.home.load()
            destination.copy_(as_bytes(piece.home.tensor))
            piece.home.drop()
            return destination, None
        self.streams.wait_for_compute()  # wait 3
        return destination, self.streams.copy(destination, source)

    def receive(self, pieces: Pieces, arrivals: Arrivals) -> None:
        if (event := _last_event(arrivals)) is not None:
            self.streams.make_compute_wait(event)  # wait 4
        for piece, (data, _) in zip(pieces, arrivals, strict=True):
            piece.put(viewed_like(data, piece.home.tensor))

    def abandon(self, arrivals: Arrivals) -> None:
        if (event := _last_event(arrivals)) is not None:
            self.streams.make_compute_wait(event)  # wait 4

    def drop(self, pieces: Pieces) -> None:
        for piece in pieces:
            piece.put(piece.home.tensor)

    def keep_changes(self, pieces: Pieces) -> None:
        for piece in pieces:
            current = piece.read().cpu()
            if not as_bytes(current).equal(as_bytes(piece.home.tensor)):
                piece.home = self.homes.where_it_is(current.contiguous())
            piece.home.drop()


def _last_event(arrivals: Arrivals) -> object:
    return next((event for _, event in reversed(arrivals) if event is not None), None)
