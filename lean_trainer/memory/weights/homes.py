"""Where a streamed tensor waits: pinned host memory, a mapped file, or the ordinary host memory that it was in.

A tensor from a checkpoint or from `load_model`'s cache is in a file already. Any other that needs one is written to an
unlinked temporary file, so a killed process leaves nothing behind, and the user's checkpoint is never written to.
"""

import mmap
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

from ...config import format_bytes
from ...utils.pages import MappedFiles, Pages
from ..offload.disk import is_ram_backed
from ..offload.host import Streams, block_size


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
