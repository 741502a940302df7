"""Where tensors wait while they are off the device: pinned host memory, or files.

Pinned memory
    Activations in pinned host memory, copied on a side stream while the device computes.

The four waits
    The host runs far ahead of the device, and the allocator hands a freed block straight back to the compute stream.
    1. A copy out waits for compute, which may still be writing the source.
    2. Compute waits for that copy before the source is dropped. This comes a layer late, for the overlap.
    3. A copy back waits for compute, which may still be using the block that was just allocated for it.
    4. Compute waits for that copy before it reads the result, or before an unused prefetch is dropped.
    The host never reads or writes a pinned buffer, and torch's pinned allocator reuses none while a copy is pending.

Files
    Activations in unlinked temporary files, written and read back by one background thread. The files have no names, so
    a killed process leaves none behind. At most two writes wait at a time.

Homes
    Where a streamed tensor waits: pinned host memory, a mapped file, or the ordinary host memory that it was in. A
    tensor from a checkpoint or from `load_model`'s cache is in a file already. Any other that needs one is written to
    an unlinked temporary file, so a killed process leaves nothing behind, and the user's checkpoint is never written
    to.
"""

import mmap
import os
import tempfile
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import IO, Any, Protocol

import psutil
import torch
from torch import Tensor

from ..config import format_bytes
from ..utils.system import MappedFiles, Pages

_MAX_WAITING = 2


class Parcel(Protocol):
    def prefetch(self) -> None:
        """Start bringing the bytes back."""

    def get(self) -> Tensor:
        """The bytes, on their own device. Works without a prefetch, and more than once."""


class Store(Protocol):
    def put(self, data: Tensor) -> Parcel | None:
        """Start moving a flat uint8 tensor. None means that it has to stay where it is."""

    def settle(self) -> None:
        """Finish what is under way, and let go of the tensors held for it."""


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


def is_ram_backed(folder: str | os.PathLike[str]) -> bool:
    path = Path(folder).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # The deepest mount point counts, and among equals the latest.
    return bool(mounts) and max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype in (
        "tmpfs",
        "ramfs",
        "devtmpfs",
    )


def default_folder() -> str:
    """The temporary folder, or /var/tmp where that one is kept in memory."""
    usual = tempfile.gettempdir()
    return "/var/tmp" if is_ram_backed(usual) and os.access("/var/tmp", os.W_OK) else usual


class DiskStore:
    def __init__(self, folder: str | os.PathLike[str], on_failure: Callable[[str], None]) -> None:
        self.folder, self.on_failure = folder, on_failure
        self.failed = False
        self._waiting: deque[Future[None]] = deque()
        self._worker: ThreadPoolExecutor | None = None

    def submit(self, task: Callable[[], None]) -> Future[None]:
        self._worker = self._worker or ThreadPoolExecutor(1, "lean_trainer_offload")
        return self._worker.submit(task)

    def put(self, data: Tensor) -> "_File | None":
        self._drain(_MAX_WAITING - 1)
        if self.failed:
            return None
        parcel = _File(self, data)
        self._waiting.append(self.submit(parcel.write))
        return parcel

    def settle(self) -> None:
        self._drain(0)
        if self._worker is not None:
            self._worker.shutdown()
            self._worker = None

    def _drain(self, leave: int) -> None:
        while len(self._waiting) > leave:
            try:
                self._waiting.popleft().result()
            except OSError as error:
                if not self.failed:
                    self.failed = True
                    self.on_failure(f"writing to {self.folder} failed ({error}); free space or set offload_dir")


class _File:
    """Holds its bytes in memory until they are safely written, and for good if that fails."""

    def __init__(self, store: DiskStore, data: Tensor) -> None:
        self.store, self.device, self.size = store, data.device, len(data)
        self.unwritten: Tensor | None = data.cpu()
        self.file: IO[bytes] | None = None
        self.reading: tuple[Tensor, Future[None] | None] | None = None

    def write(self) -> None:
        assert self.unwritten is not None
        os.makedirs(self.store.folder, exist_ok=True)
        self.file = tempfile.TemporaryFile(buffering=0, dir=self.store.folder)  # noqa: SIM115
        rest = self.unwritten.numpy().data
        while rest:
            rest = rest[self.file.write(rest) :]
        self.unwritten = None

    def _read(self, buffer: Tensor) -> None:
        assert self.file is not None
        self.file.seek(0)
        rest = buffer.numpy().data
        while rest:
            count = self.file.readinto(rest)  # type: ignore[attr-defined]
            if not count:
                raise OSError(f"An offloaded activation in {self.store.folder} came back short; check that disk.")
            rest = rest[count:]

    def prefetch(self) -> None:
        if self.reading is None:
            held = self.unwritten
            buffer = torch.empty(self.size, dtype=torch.uint8, device="cpu") if held is None else held
            self.reading = buffer, (self.store.submit(lambda: self._read(buffer)) if held is None else None)

    def get(self) -> Tensor:
        self.prefetch()
        assert self.reading is not None
        (buffer, done), self.reading = self.reading, None
        if done is not None:
            done.result()
        return buffer.to(self.device)

    def __del__(self) -> None:
        if self.file is not None:
            self.file.close()


class Tier(StrEnum):
    PINNED = "in pinned host memory"
    HOST = "in ordinary host memory"
    FILE = "in files"


@dataclass(frozen=True)
class Home:
    tensor: Tensor
    tier: Tier
    pages: Pages | None = None

    def load(self) -> None:
        if self.pages is not None:
            self.pages.load()

    def drop(self) -> None:
        if self.pages is not None:
            self.pages.drop()

    def within(self, view: Tensor) -> "Home":
        """The part of it from the view's first element to its last."""
        if self.pages is None or view.untyped_storage().data_ptr() != self.tensor.untyped_storage().data_ptr():
            return Home(view, self.tier)
        span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        return Home(view, self.tier, self.pages._replace(tensor=view.as_strided((span,), (1,))))


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def viewed_like(data: Tensor, like: Tensor) -> Tensor:
    return data.view(like.dtype).view(like.shape)


class Homes:
    """Without `streams` the device is the CPU, which only a file relieves."""

    def __init__(self, streams: Streams | None, pinned_room: int, folder: str, warn: Callable[[str], None]) -> None:
        self.streams, self.pinned_room, self.folder, self.warn = streams, pinned_room, folder, warn
        self.may_pin = streams is not None
        self.mapped = MappedFiles()

    def where_it_is(self, tensor: Tensor) -> Home:
        """The home of a tensor that is on the host, or else a new one."""
        pages = self.mapped.pages_of(tensor)
        if pages is not None and not pages.is_changed():
            return Home(tensor, Tier.FILE, pages)
        if tensor.is_cpu and self.streams is not None:
            return Home(tensor, Tier.HOST)
        return self.pinned_copy(tensor) or self._in_a_new_file(tensor)

    def pinned_copy(self, tensor: Tensor) -> Home | None:
        """None once the room for pinned memory is used up."""
        buffer = self.pinned(tensor.nbytes) if block_size(tensor.nbytes) <= self.pinned_room else None
        if buffer is None:
            return None
        self.pinned_room -= block_size(tensor.nbytes)
        return Home(viewed_like(buffer, tensor).copy_(tensor), Tier.PINNED)

    def pinned(self, size: int) -> Tensor | None:
        if self.streams is None or not self.may_pin:
            return None
        try:
            return self.streams.pinned(size)
        except RuntimeError as error:
            self.may_pin = False
            self.warn(f"No more host memory can be pinned ({error}), so some weights are copied without overlap.")
            return None

    def _in_a_new_file(self, tensor: Tensor) -> Home:
        try:
            if is_ram_backed(self.folder):
                raise OSError("that folder is kept in memory")
            os.makedirs(self.folder, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder) as file:
                file.write(as_bytes(tensor.cpu()).numpy().data)
                file.flush()
                mapping = mmap.mmap(file.fileno(), 0)
        except OSError as error:
            raise OSError(
                f"A frozen weight of {format_bytes(tensor.nbytes)} could not be written to {self.folder} ({error}). "
                "Free some disk space, set LeanConfig(offload_dir=...) to a folder that has more, or raise "
                "memory_budget. The model is unharmed."
            ) from error
        mapped = viewed_like(torch.frombuffer(mapping, dtype=torch.uint8), tensor)
        return Home(mapped, Tier.FILE, Pages.of_whole_file(mapped, self.folder))
