"""Activations in pinned host memory, copied on a side stream while the device computes.

The four waits
    The host runs far ahead of the device, and the allocator hands a freed block straight back to the compute stream.
    1. A copy out waits for compute, which may still be writing the source.
    2. Compute waits for that copy before the source is dropped. This comes a layer late, for the overlap.
    3. A copy back waits for compute, which may still be using the block that was just allocated for it.
    4. Compute waits for that copy before it reads the result, or before an unused prefetch is dropped.
    The host never reads or writes a pinned buffer, and torch's pinned allocator reuses none while a copy is pending.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .store import Parcel, Store


class Streams:
    """One device's copy stream, in torch's device-neutral terms. The compute stream is looked up at every call."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.side = torch.Stream(device)

    def pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def wait_for_compute(self) -> None:
        self.side.wait_stream(torch.accelerator.current_stream(self.device))

    def copy(self, destination: Tensor, source: Tensor) -> Any:
        """Queue a copy on the side stream, and return the event that follows it."""
        with self.side:
            destination.copy_(source, non_blocking=True)
        return self.side.record_event()

    def make_compute_wait(self, event: Any) -> None:
        torch.accelerator.current_stream(self.device).wait_event(event)

    def make_host_wait(self, event: torch.Event) -> None:
        event.synchronize()


class HostStore:
    """Takes up to `limit` bytes, and hands the rest to `overflow`.

    With `streams=None`, and after pinning has failed, it copies synchronously to ordinary memory: the reference.
    """

    def __init__(
        self,
        limit: int,
        overflow: Store | None,
        on_fallback: Callable[[str], None],
        streams: Callable[[torch.device], Streams] | None = Streams,
    ) -> None:
        self.limit, self.overflow, self.on_fallback, self.make_streams = limit, overflow, on_fallback, streams
        self.held_bytes = 0
        self._streams: dict[torch.device, Streams] = {}
        self._leaving: deque[tuple[Streams, Tensor, Any]] = deque()

    def put(self, data: Tensor) -> Parcel | None:
        if self.held_bytes + block_size(len(data)) > self.limit:
            self.release_sources(0)
            return self.overflow.put(data) if self.overflow else None
        if self.make_streams is None:
            return _Copy(self, data.device, data.to("cpu", copy=True))
        streams = self._streams.get(data.device) or self._streams.setdefault(
            data.device, self.make_streams(data.device)
        )
        try:
            buffer = streams.pinned(len(data))
        except RuntimeError as error:
            self.make_streams = None
            self.on_fallback(f"pinning host memory failed ({error}), so copies no longer overlap with compute")
            return self.put(data)
        streams.wait_for_compute()  # wait 1
        self._leaving.append((streams, data, streams.copy(buffer, data)))
        self.release_sources(1)
        return _Pinned(self, streams, buffer)

    def release_sources(self, leave: int) -> None:
        while len(self._leaving) > leave:
            streams, _, event = self._leaving[0]
            streams.make_compute_wait(event)  # wait 2
            self._leaving.popleft()

    def settle(self) -> None:
        self.release_sources(0)
        if self.overflow:
            self.overflow.settle()


def block_size(size: int) -> int:
    """Pinned blocks come in powers of two."""
    return 1 << (size - 1).bit_length()


class _Copy:
    def __init__(self, store: HostStore, device: torch.device, buffer: Tensor) -> None:
        self.store, self.device, self.buffer = store, device, buffer
        store.held_bytes += block_size(len(buffer))

    def prefetch(self) -> None:
        pass

    def get(self) -> Tensor:
        return self.buffer.to(self.device)

    def __del__(self) -> None:
        self.store.held_bytes -= block_size(len(self.buffer))


class _Pinned(_Copy):
    def __init__(self, store: HostStore, streams: Streams, buffer: Tensor) -> None:
        super().__init__(store, streams.device, buffer)
        self.streams = streams
        self.arriving: tuple[Tensor, Any] | None = None

    def prefetch(self) -> None:
        if self.arriving is None:
            self.store.release_sources(0)
            destination = self.streams.empty(len(self.buffer))
            self.streams.wait_for_compute()  # wait 3
            self.arriving = destination, self.streams.copy(destination, self.buffer)

    def get(self) -> Tensor:
        self.prefetch()
        assert self.arriving is not None
        (data, event), self.arriving = self.arriving, None
        self.streams.make_compute_wait(event)  # wait 4
        return data

    def __del__(self) -> None:
        if self.arriving is not None:
            self.streams.make_compute_wait(self.arriving[1])  # wait 4
        super().__del__()
