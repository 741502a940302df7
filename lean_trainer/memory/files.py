"""The store's last tier: unlinked temporary files, of which a killed process leaves none behind.

One background thread writes activations and reads them back, and at most two writes wait at a time. Weights, gradients
and optimizer state are mapped instead. A frozen weight from a checkpoint or from `load_model`'s cache lies in a file
already, which is never written to.
"""

import mmap
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO

import psutil
import torch
from torch import Tensor

from ..config import format_bytes
from ..utils.system import Mapping

_MAX_WAITING = 2
_FILE_BYTES, _ZEROS_AT_ONCE = 256 << 20, 4 << 20


class Files:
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

    def __init__(self, store: Files, data: Tensor) -> None:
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
    if is_ram_backed(usual) and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return usual


class Shelf:
    """Room in mapped files for tensors that last. Many share a file, as each mapping takes a file descriptor."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.file: IO[bytes] | None = None
        self.mapped: mmap.mmap | None = None
        self.used = 0

    def __del__(self) -> None:
        self._close()

    def _close(self) -> None:
        """The file lasts as long as any of its tensors."""
        if self.file is not None:
            self.file.close()
        self.file = self.mapped = None

    def require_room(self, size: int) -> None:
        try:
            self._prepare_folder()
            if size > (free := shutil.disk_usage(self.folder).free):
                raise OSError(f"only {format_bytes(free)} are free")
        except OSError as error:
            raise self._refusal(size, error) from error

    def add(self, size: int, data: Tensor | None = None) -> tuple[Tensor, Mapping]:
        """The bytes of `data`, or zeros. They are written out, since a full disk would kill a write to the mapping."""
        try:
            if self.mapped is None or self.used + size > len(self.mapped):
                self._open(max(size, _FILE_BYTES))
            assert self.file is not None and self.mapped is not None
            self.file.seek(self.used)
            if data is not None:
                self.file.write(data.numpy().data)
            else:
                self.file.writelines(bytes(min(_ZEROS_AT_ONCE, size - at)) for at in range(0, size, _ZEROS_AT_ONCE))
            self.file.flush()
        except OSError as error:
            self._close()
            raise self._refusal(size, error) from error
        tensor = torch.frombuffer(self.mapped, dtype=torch.uint8, count=size, offset=self.used)
        start = tensor.data_ptr() - self.used
        self.used += -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        return tensor, Mapping(start, start + len(self.mapped), self.folder, is_shared=True)

    def _prepare_folder(self) -> None:
        if is_ram_backed(self.folder):
            raise OSError("that folder is kept in memory")
        os.makedirs(self.folder, exist_ok=True)

    def _open(self, size: int) -> None:
        self._close()
        self._prepare_folder()
        self.file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        self.file.truncate(size)
        self.mapped, self.used = mmap.mmap(self.file.fileno(), size), 0

    def _refusal(self, size: int, error: OSError) -> OSError:
        return OSError(
            f"{format_bytes(size)} that do not fit on the device could not be written to {self.folder} ({error}). "
            "Free some disk space, set LeanConfig(offload_dir=...) to a folder that has more, or raise memory_budget. "
            "The model is unharmed."
        )
