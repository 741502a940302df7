"""Where tensors wait while they are off the device: pinned host memory first, and then files.

One ledger counts the host memory of every store in the process, so activations, weights, gradients and optimizer state
cannot each take all that may be pinned. Copies run on a side stream while the device computes.

The four waits
    The host runs far ahead of the device, and the allocator hands a freed block straight back to the compute stream.
    1. A copy out waits for compute, which may still be writing the source.
    2. Compute waits for that copy before the source is dropped. This comes a layer late, for the overlap.
    3. A copy back waits for compute, which may still be using the block that was just allocated for it.
    4. Compute waits for that copy before it reads the result, or before an unused prefetch is dropped.
    The host touches a pinned buffer only after it has waited for that buffer's copy itself, and torch's pinned
    allocator reuses none while a copy is pending.
"""

import functools
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage

from .. import compat
from ..utils.distributed import local_ranks
from ..utils.system import MappedFiles, Mapping, Pages, can_drop_pages, host_available, sweeping, whole_mappings
from .files import Files, Shelf, is_ram_backed

SHARE_OF_HOST = 0.4  # the rest is left to the data, the system and its cache of the files
_SHARE_RESERVED = 0.25


class Parcel(Protocol):
    def prefetch(self) -> None:
        """Start bringing the bytes back."""

    def get(self) -> Tensor:
        """The bytes, on their own device. Works without a prefetch, and more than once."""


class Streams:
    """One device's copy stream, in torch's device-neutral terms. The compute stream is looked up at every call."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.side = torch.Stream(device)

    def pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def empty_pinned_cache(self) -> None:
        compat.empty_pinned_cache()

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


class Tier(StrEnum):
    PINNED = "in pinned host memory"
    HOST = "in ordinary host memory"
    FILE = "in files"


@dataclass(frozen=True)
class Home:
    tensor: Tensor
    tier: Tier
    pages: Pages | None = None

    def load(self, for_writing: bool = False) -> None:
        if self.pages is not None:
            self.pages.load(for_writing)

    def write(self, values: Tensor, adds: bool = False) -> None:
        """By the host, at once."""
        self.load(for_writing=True)
        if adds:
            self.tensor.add_(values.cpu())
        else:
            self.tensor.copy_(values)
        self.drop()

    def drop(self) -> None:
        if self.pages is not None:
            self.pages.drop()

    def within(self, view: Tensor) -> "Home":
        """The part of it from the view's first element to its last."""
        if self.pages is None or view.untyped_storage().data_ptr() != self.tensor.untyped_storage().data_ptr():
            return Home(view, self.tier)
        span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        return Home(view, self.tier, self.pages._replace(tensor=view.as_strided((span,), (1,))))


_OWN: weakref.WeakKeyDictionary[UntypedStorage, tuple[Tier, Mapping | None]] = weakref.WeakKeyDictionary()


def own_home(tensor: Tensor) -> Home | None:
    """The home of a contiguous tensor that lies in memory which a store has made, and so may write to."""
    if not tensor.is_cpu or hasattr(tensor, "__tensor_flatten__") or tensor.untyped_storage() not in _OWN:
        return None
    tier, mapping = _OWN[tensor.untyped_storage()]
    return Home(tensor.detach(), tier, None if mapping is None else Pages(tensor.detach(), mapping))


def sweeping_homes(others: Iterable[Pages] = ()) -> AbstractContextManager[None]:
    """While a library reads or writes many homes in one call, keep their pages out of memory, and the `others`."""
    own = [(storage, mapping) for storage, (_, mapping) in list(_OWN.items()) if mapping is not None]
    pages = [Pages(torch.empty(0, dtype=torch.uint8).set_(storage), mapping) for storage, mapping in own]
    if not pages:
        return nullcontext()
    return sweeping([*whole_mappings(pages), *others])


def _new_home(data: Tensor, like: Tensor, tier: Tier, mapping: Mapping | None = None) -> Home:
    _OWN[data.untyped_storage()] = tier, mapping if can_drop_pages() else None
    home = own_home(viewed_like(data, like))
    assert home is not None
    return home


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def viewed_like(data: Tensor, like: Tensor) -> Tensor:
    return data.view(like.dtype).view(like.shape)


class Ledger:
    """The bytes of host memory that the stores hold."""

    def __init__(self) -> None:
        self.held = 0
        self.cached: Counter[int] = Counter()  # the freed pinned blocks of each size

    def limit(self) -> int:
        """This process's part of what the stores of a machine may hold."""
        return int((host_available() + self.held) * SHARE_OF_HOST) // local_ranks()

    def charge(self, buffer: Tensor, is_pinned: bool = False) -> Tensor:
        """Count it for as long as it lives."""
        block = block_size(len(buffer))
        self.held += block
        weakref.finalize(buffer.untyped_storage(), self._free, block, is_pinned).atexit = False
        return buffer

    def _free(self, block: int, is_pinned: bool) -> None:
        self.held -= block
        self.cached[block] += is_pinned

    def pin(self, streams: Streams, size: int, limit: int) -> Tensor:
        """torch keeps a freed pinned block for its own size alone, so they are given back once they crowd the limit."""
        block, cached = block_size(size), sum(block * count for block, count in list(self.cached.items()))
        if self.cached[block]:
            self.cached[block] -= 1
        elif cached and self.held + cached + block > limit:
            streams.empty_pinned_cache()
            self.cached.clear()
        return self.charge(streams.pinned(size), is_pinned=True)


LEDGER = Ledger()


class Store:
    """It uses the host's memory until the ledger reaches `limit`, and then files in the `folder`.

    Without `make_streams` the device is the CPU, or copies are to be synchronous, as they are once pinning has failed.
    """

    def __init__(
        self,
        limit: int,
        folder: str,
        make_streams: Callable[[torch.device], Streams] | None,
        on_slowdown: Callable[[str], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self.limit, self.folder, self.on_slowdown = limit, folder, on_slowdown
        self.streams_of = None if make_streams is None else functools.cache(make_streams)
        self.make_streams, self.may_pin = make_streams, make_streams is not None
        self.shelf = Shelf(folder)
        self.files = None if is_ram_backed(folder) else Files(folder, on_failure)
        self._leaving: deque[tuple[Streams, Tensor, Any]] = deque()

    def has_room(self, size: int, reserved: float = 0) -> bool:
        return LEDGER.held + block_size(size) + reserved <= self.limit

    def pinned(self, size: int, device: torch.device) -> Tensor | None:
        if self.streams_of is None or not self.may_pin:
            return None
        try:
            return LEDGER.pin(self.streams_of(device), size, self.limit)
        except RuntimeError as error:
            self.may_pin = False
            self.on_slowdown(f"pinning host memory failed ({error}), so copies no longer overlap with compute")
            return None

    def put(self, data: Tensor) -> Parcel | None:
        """Start to move an activation's bytes. None means that they have to stay where they are."""
        if not self.has_room(len(data)):
            self.release_sources(0)
            if self.files is None:
                return None
            return self.files.put(data)
        if (buffer := self.pinned(len(data), data.device)) is None:
            return _Copy(data.device, LEDGER.charge(data.to("cpu", copy=True)))
        assert self.streams_of is not None
        streams = self.streams_of(data.device)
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
        """Finish what is under way, and let go of the tensors that are held for it."""
        self.release_sources(0)
        if self.files is not None:
            self.files.settle()

    def home_of(self, weight: Tensor, mapped: MappedFiles) -> Home:
        """Where a weight lies, if that is off the device, or else a new place."""
        pages = mapped.pages_of(weight)
        if pages is not None and not pages.is_changed():
            pages.mapping.read_in_large_pieces()
            return Home(weight, Tier.FILE, pages)
        if weight.is_cpu and self.streams_of is not None:
            return Home(weight, Tier.HOST)
        return self.new_home(weight, weight.device)

    def writable_home_of(self, weight: Tensor, mapped: MappedFiles, device: torch.device) -> Home:
        """For a weight that trains, which must not stay in the checkpoint's file."""
        home = own_home(weight) or self.new_home(weight, device)
        if (pages := mapped.pages_of(weight)) is not None:
            pages.drop()
        return home

    def new_home(self, tensor: Tensor, device: torch.device) -> Home:
        """A copy that may be written to, for use on this device. That of a meta tensor has no values yet."""
        if (home := self.pinned_home(tensor, device, self.reserved)) is not None:
            return home
        data, mapping = self.shelf.add(tensor.nbytes, None if tensor.is_meta else as_bytes(tensor.cpu()))
        mapping.read_in_large_pieces()
        return _new_home(data, tensor, Tier.FILE, mapping)

    @property
    def reserved(self) -> float:
        """The host memory that new homes leave to activations and to the staging of files."""
        return _SHARE_RESERVED * self.limit

    def pinned_room(self) -> int:
        """About the bytes of new homes that would be pinned. A quarter of the average block is unused."""
        if not self.may_pin:
            return 0
        return int(max(0, self.limit - self.reserved - LEDGER.held) * 3 / 4)

    def require_room(self, size: int) -> None:
        """For new homes of this many bytes."""
        if size > self.pinned_room():
            self.shelf.require_room(size - self.pinned_room())

    def pinned_home(self, weight: Tensor, device: torch.device, reserved: float = 0) -> Home | None:
        """None unless the ledger has room for it beside the `reserved` bytes."""
        if not self.has_room(weight.nbytes, reserved) or (buffer := self.pinned(weight.nbytes, device)) is None:
            return None
        if not weight.is_meta:
            viewed_like(buffer, weight).copy_(weight)
        return _new_home(buffer, weight, Tier.PINNED)


def block_size(size: int) -> int:
    """Pinned blocks come in powers of two."""
    return 1 << (size - 1).bit_length()


class _Copy(NamedTuple):
    device: torch.device
    buffer: Tensor

    def prefetch(self) -> None:
        pass

    def get(self) -> Tensor:
        return self.buffer.to(self.device)


class _Pinned:
    def __init__(self, store: Store, streams: Streams, buffer: Tensor) -> None:
        self.store, self.streams, self.buffer = store, streams, buffer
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
