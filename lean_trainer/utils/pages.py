"""The memory pages of tensors that lie in a mapped file, which count as the process's memory once they are read.

Dropping them frees that memory and leaves the tensor valid: the next read maps them again. A page that has been written
to is no longer the file's, and is never dropped. This needs Linux; elsewhere no tensor is known to be mapped.
"""

import ctypes
import errno
import functools
import mmap
import os
from bisect import bisect_right
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

_PAGE = mmap.PAGESIZE
_MARGIN = 2 << 20  # a read also maps its neighbours, up to this far
_WILL_NEED, _DONT_NEED, _POPULATE = 3, 4, 22
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
_MAPS, _PAGEMAP = Path("/proc/self/maps"), Path("/proc/self/pagemap")


class UnreadableWeights(OSError):
    """A file in which weights lie no longer has them."""


def can_drop_pages() -> bool:
    return os.access(_PAGEMAP, os.R_OK)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _advise(start: int, stop: int, advice: int) -> int:
    failed = _library().madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), advice)
    return ctypes.get_errno() if failed else 0


def _states(start: int, stop: int) -> np.ndarray:
    with _PAGEMAP.open("rb", buffering=0) as table:
        return np.frombuffer(os.pread(table.fileno(), (stop - start) // _PAGE * 8, start // _PAGE * 8), np.uint64)


def _written(states: np.ndarray) -> np.ndarray:
    return (states & (_PRESENT | _SWAPPED) != 0) & (states & _OF_A_FILE == 0)


class Mapping(NamedTuple):
    start: int
    stop: int
    path: str


class Pages(NamedTuple):
    """It keeps its tensor alive, so that the addresses stay that tensor's."""

    tensor: Tensor
    mapping: Mapping
    margin: int = _MARGIN  # the bytes on either side that are dropped with it

    @staticmethod
    def of_whole_file(tensor: Tensor, path: str) -> "Pages | None":
        mapping = Mapping(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, path)
        return Pages(tensor, mapping) if can_drop_pages() else None

    def _range(self, margin: int = 0) -> tuple[int, int]:
        start = self.tensor.data_ptr()
        stop = min(start + self.tensor.nbytes + margin, self.mapping.stop)
        return max(start - margin, self.mapping.start) // _PAGE * _PAGE, -(-stop // _PAGE) * _PAGE

    def drop(self) -> None:
        start, stop = self._range(self.margin)
        kept = np.flatnonzero(_written(_states(start, stop)))
        for before, after in zip([-1, *kept], [*kept, (stop - start) // _PAGE], strict=True):
            if after > before + 1:
                _advise(start + int(before + 1) * _PAGE, start + int(after) * _PAGE, _DONT_NEED)

    def is_changed(self) -> bool:
        """Whether most of it has been written to since it was mapped."""
        return bool(_written(_states(*self._range())).mean() > 0.5)

    def read_ahead(self) -> None:
        """Have the system read them from the disk in the background. They are not the process's memory yet."""
        _advise(*self._range(), _WILL_NEED)

    def load(self) -> None:
        """Reading a page that the file no longer has would kill the process. This raises instead."""
        if _advise(*self._range(), _POPULATE) in (errno.EFAULT, errno.EIO):
            raise UnreadableWeights(
                f"{self.mapping.path} has been cut short or cannot be read, and the model's frozen weights lie in it. "
                "Put the file back as it was; the adapters are unharmed, and can be saved."
            )


class MappedFiles:
    """The files that the process has mapped at this moment."""

    def __init__(self) -> None:
        lines = _MAPS.read_text(errors="replace").splitlines() if can_drop_pages() else []
        rows = [row for row in (line.split(maxsplit=5) for line in lines) if len(row) == 6 and row[4] != "0"]
        self.all: list[Mapping] = []
        for addresses, *_, path in rows:
            start, stop = addresses.split("-")
            self.all.append(Mapping(int(start, 16), int(stop, 16), path))

    def pages_of(self, tensor: Tensor) -> Pages | None:
        """None unless it is one stretch of a mapped file."""
        if not tensor.is_cpu or not tensor.is_contiguous() or not tensor.numel():
            return None
        index = bisect_right(self.all, tensor.data_ptr(), key=lambda mapping: mapping.start) - 1
        is_inside = index >= 0 and tensor.data_ptr() + tensor.nbytes <= self.all[index].stop
        return Pages(tensor, self.all[index]) if is_inside else None

    def whole_files(self, tensors: Iterable[Tensor]) -> list[Pages]:
        """For each file in which some of the tensors lie, all of its pages."""
        found = {pages.mapping: pages for pages in map(self.pages_of, tensors) if pages is not None}
        return [pages._replace(margin=mapping.stop - mapping.start) for mapping, pages in found.items()]
