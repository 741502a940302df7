"""The host's and the devices' memory: how much there is, how much is held, and giving it back.

Mapped pages
    The memory pages of tensors that lie in a mapped file, which count as the process's memory once they are read.
    Dropping them frees that memory and leaves the tensor valid: the next read maps them again. A page of a private
    mapping that has been written to is no longer the file's, and is never dropped. This needs Linux; elsewhere no
    tensor is known to be mapped.
"""

import ctypes
import errno
import functools
import gc
import mmap
import os
import sys
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

_PAGE = mmap.PAGESIZE
_MARGIN = 2 << 20  # a read also maps its neighbours, up to this far
_DONT_NEED, _HUGE_PAGES, _POPULATE, _POPULATE_FOR_WRITING = 4, 14, 22, 23
_READ_AT_A_TIME = 4 << 20
_SWEEP_SECONDS = 0.002
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
_MAPS, _PAGEMAP = Path("/proc/self/maps"), Path("/proc/self/pagemap")
_CGROUP_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")
_HEAP_SLACK = 96 << 20
_BANDWIDTH_OF_AN_A100 = 1.555e12


class UnreadableWeights(OSError):
    """A file in which weights lie no longer has them."""


def can_drop_pages() -> bool:
    return os.access(_PAGEMAP, os.R_OK)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _advise(start: int, stop: int, advice: int) -> int:
    failed = _library().madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), advice)
    if not failed:
        return 0
    return ctypes.get_errno()


def _states(start: int, stop: int) -> np.ndarray:
    with _PAGEMAP.open("rb", buffering=0) as table:
        return np.frombuffer(os.pread(table.fileno(), (stop - start) // _PAGE * 8, start // _PAGE * 8), np.uint64)


def _written(states: np.ndarray) -> np.ndarray:
    return (states & (_PRESENT | _SWAPPED) != 0) & (states & _OF_A_FILE == 0)


class Mapping(NamedTuple):
    start: int
    stop: int
    path: str
    is_shared: bool = False  # so what is written to it goes to the file

    def read_in_large_pieces(self) -> None:
        """Have the system read and map it 2 MiB at a time, where it can."""
        if can_drop_pages():
            _advise(self.start, self.stop, _HUGE_PAGES)


class Pages(NamedTuple):
    """It keeps its tensor alive, so that the addresses stay that tensor's."""

    tensor: Tensor
    mapping: Mapping
    margin: int = _MARGIN  # the bytes on either side that are dropped with it

    def _range(self, margin: int = 0) -> tuple[int, int]:
        start = self.tensor.data_ptr()
        stop = min(start + self.tensor.nbytes + margin, self.mapping.stop)
        return max(start - margin, self.mapping.start) // _PAGE * _PAGE, -(-stop // _PAGE) * _PAGE

    def drop(self) -> None:
        start, stop = self._range(self.margin)
        kept: Iterable[int] = () if self.mapping.is_shared else np.flatnonzero(_written(_states(start, stop)))
        for before, after in zip([-1, *kept], [*kept, (stop - start) // _PAGE], strict=True):
            if after > before + 1:
                _advise(start + int(before + 1) * _PAGE, start + int(after) * _PAGE, _DONT_NEED)

    def is_changed(self) -> bool:
        """Whether most of it has been written to since it was mapped."""
        return bool(_written(_states(*self._range())).mean() > 0.5)

    def unread_bytes(self) -> int:
        """What is not yet the process's memory."""
        return min(self.tensor.nbytes, _PAGE * int((_states(*self._range()) & _PRESENT == 0).sum()))

    def read_ahead(self) -> None:
        """Bring them from the disk to the system's cache, without keeping them in the process's memory.

        The system's own advice for that stops after the first few MB. Another thread may be writing to a neighbour
        meanwhile, so only pages that lie wholly inside are dropped.
        """
        for part in self.tensor.reshape(-1).split(_READ_AT_A_TIME // self.tensor.itemsize):
            pages = self._replace(tensor=part, margin=-_PAGE)
            _advise(*pages._range(), _POPULATE)
            if part.nbytes > 2 * _PAGE:
                pages.drop()

    def load(self, for_writing: bool = False) -> None:
        """Touching a page that the file no longer has would kill the process. This raises instead."""
        if _advise(*self._range(), _POPULATE_FOR_WRITING if for_writing else _POPULATE) in (errno.EFAULT, errno.EIO):
            if self.mapping.is_shared:
                raise UnreadableWeights(
                    f"A temporary file in {self.mapping.path} can no longer be read or written. Check that the disk "
                    "has room, and resume from the last checkpoint."
                )
            raise UnreadableWeights(
                f"{self.mapping.path} has been cut short or cannot be read, and the model's frozen weights lie in it. "
                "Put the file back as it was; the adapters are unharmed, and can be saved."
            )


@contextmanager
def sweeping(swept: Sequence[Pages]) -> Iterator[None]:
    """Keep dropping these pages, while a library's code reads or writes them all in one call."""
    done = threading.Event()

    def sweep() -> None:
        while not done.wait(_SWEEP_SECONDS):
            for pages in swept:
                pages.drop()

    sweeper = threading.Thread(target=sweep, name="lean_trainer_sweeper")
    sweeper.start()
    try:
        yield
    finally:
        done.set()
        sweeper.join()
        for pages in swept:
            pages.drop()


class MappedFiles:
    """The files that the process has mapped at this moment."""

    def __init__(self) -> None:
        lines = _MAPS.read_text(errors="replace").splitlines() if can_drop_pages() else []
        rows = [row for row in (line.split(maxsplit=5) for line in lines) if len(row) == 6 and row[4] != "0"]
        self.all: list[Mapping] = []
        for addresses, rights, *_, path in rows:
            start, stop = addresses.split("-")
            self.all.append(Mapping(int(start, 16), int(stop, 16), path, is_shared=rights.endswith("s")))

    def pages_of(self, tensor: Tensor) -> Pages | None:
        """None unless it is one stretch of a mapped file."""
        if not tensor.is_cpu or not tensor.is_contiguous() or not tensor.numel():
            return None
        index = bisect_right(self.all, tensor.data_ptr(), key=lambda mapping: mapping.start) - 1
        is_inside = index >= 0 and tensor.data_ptr() + tensor.nbytes <= self.all[index].stop
        if not is_inside:
            return None
        return Pages(tensor, self.all[index])

    def whole_files(self, tensors: Iterable[Tensor]) -> list[Pages]:
        """For each file in which some of the tensors lie, all of its pages."""
        return whole_mappings(map(self.pages_of, tensors))


def whole_mappings(some: Iterable[Pages | None]) -> list[Pages]:
    found = {pages.mapping: pages for pages in some if pages is not None}
    return [pages._replace(margin=mapping.stop - mapping.start) for mapping, pages in found.items()]


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def host_capacity() -> int:
    """The machine's memory, or less where a cgroup limits this process."""
    root, membership = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
    groups = [line.split(":")[-1] for line in membership.read_text().splitlines()] if membership.exists() else []
    folders = {root} | {
        root / str(part).lstrip("/") for group in groups for part in (Path(group), *Path(group).parents)
    }
    limits = [
        file.read_text().strip() for f in folders for name in _CGROUP_LIMITS if os.access(file := f / name, os.R_OK)
    ]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def host_available() -> int:
    return min(psutil.virtual_memory().available, host_capacity() - resident_bytes())


def has_own_allocator(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def capacity(device: torch.device) -> int:
    if has_own_allocator(device):
        return torch.get_device_module(device).get_device_properties(device).total_memory
    return host_capacity() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def card_speed(device: torch.device) -> float:
    """The card's speed as a multiple of an A100's. Its bandwidth stands for that, as torch reports no matmul rate."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return 1.0
    card = torch.cuda.get_device_properties(device)
    bandwidth = 2e3 * getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0) / 8
    return bandwidth / _BANDWIDTH_OF_AN_A100 or 1.0


def peak_bytes(device: torch.device) -> int:
    """The most that the process has held so far."""
    if has_own_allocator(device):
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "std::bad_alloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def raise_machine_fault(error: Exception) -> None:
    """A lack of memory or of a file says nothing about the code that met it, so a check must not catch it."""
    if is_out_of_memory(error) or isinstance(error, UnreadableWeights):
        raise error


def refusal(error: Exception) -> str:
    """What a check has learnt from an error. A model refuses what it does not support in any way it likes."""
    raise_machine_fault(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    if sys.platform != "linux":
        return None
    return getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim_heap() -> None:
    """glibc keeps the pages of freed tensors that lie between living ones. This returns them, and sets nothing."""
    if trim := _malloc_trim():
        trim(0)


def release(device: torch.device) -> None:
    gc.collect()
    trim_heap()
    if has_own_allocator(device):
        torch.accelerator.empty_cache()


class HeapWatch:
    """Trims the heap whenever the resident size has grown by some slack, which is smaller near the `ceiling`.

    A trimmed page costs a fault when it is next used, so trimming at every chance would slow the run.
    """

    def __init__(self, ceiling: float) -> None:
        self.ceiling = ceiling
        self.floor = resident_bytes()

    def __call__(self, *_: object) -> None:
        resident = resident_bytes()
        self.floor = min(self.floor, resident)
        if resident > self.floor + (_HEAP_SLACK if resident + 2 * _HEAP_SLACK < self.ceiling else _HEAP_SLACK / 8):
            trim_heap()
            self.floor = resident_bytes()


class PeakMemory:
    """The most `bytes` that were held inside this context, above what was held on entering it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.bytes, self.done = device, 0, threading.Event()

    def __enter__(self) -> "PeakMemory":
        release(self.device)
        if has_own_allocator(self.device):
            module = torch.get_device_module(self.device)
            module.reset_peak_memory_stats(self.device)
            self.before = module.memory_allocated(self.device)
        else:  # a process has only one high-water mark, which is not ours to reset
            self.before, self.sampler = resident_bytes(), threading.Thread(target=self._sample)
            self.sampler.start()
        return self

    def _sample(self) -> None:
        while not self.done.wait(0.002):
            self.bytes = max(self.bytes, resident_bytes() - self.before)

    def __exit__(self, *_: object) -> None:
        if has_own_allocator(self.device):
            self.bytes = peak_bytes(self.device) - self.before
            torch.get_device_module(self.device).reset_peak_memory_stats(self.device)
        else:
            self.done.set()
            self.sampler.join()


def on_device_of(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """Triton launches its kernels on the current device."""
    if tensor.is_cpu:
        return nullcontext()
    return torch.accelerator.device_index(tensor.device.index)
