"""How much memory there is, how much is held, and giving freed heap back to the system."""

import ctypes
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import psutil
import torch

from .pages import UnreadableWeights

_CGROUP_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")
_HEAP_SLACK = 96 << 20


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


def is_machine_fault(error: BaseException) -> bool:
    """Such an error says nothing about the code that met it, so a check raises it instead of turning a saving off."""
    return is_out_of_memory(error) or isinstance(error, UnreadableWeights)


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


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
    return nullcontext() if tensor.is_cpu else torch.accelerator.device_index(tensor.device.index)
