"""The cache of weights that loading has converted or quantised, from which they are mapped as a checkpoint's are.

An entry is a folder with a safetensors file for each weight. It is written under another name and renamed when it is
complete, so two processes can write the same one. Its name holds the source's sizes and times, so a changed source is
never served from it. A file that is mapped stays readable after it is deleted, so any entry may be pruned.
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ...utils.nf4 import NF4Stack

_MANIFEST, _PARTIAL = "manifest.json", ".partial-"
_ABANDONED_AFTER, _UNUSED_AFTER = 24 * 3600, 30 * 24 * 3600  # seconds
_MOST_BYTES = 64 << 30  # beside the entry that was used last


def cache_folder() -> Path:
    return Path(constants.HF_ASSETS_CACHE, "lean_trainer")


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _state_of(sources: Sequence[str]) -> str:
    return _digest([(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(os.stat, sources)])


def prune_cache() -> None:
    """Delete what killed processes have left, the entries whose source has gone or changed, and those used least."""
    sizes = []
    for folder in sorted(cache_folder().glob("*/*"), key=_age):
        if folder.name.startswith(_PARTIAL):
            is_kept = _age(folder) < _ABANDONED_AFTER
        elif (size := _size_if_current(folder)) is not None and _age(folder) < _UNUSED_AFTER:
            sizes.append(size)
            is_kept = sum(sizes[1:]) <= _MOST_BYTES
        else:
            is_kept = False
        if not is_kept:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):  # it holds other entries
                folder.parent.rmdir()


def _size_if_current(folder: Path) -> int | None:
    try:
        is_current = _state_of(json.loads((folder / _MANIFEST).read_text())["sources"]) == folder.name
        return sum(file.stat().st_size for file in folder.iterdir()) if is_current else None
    except (OSError, ValueError, KeyError):
        return None


class Entry:
    def __init__(self, files: Sequence[str], settings: object) -> None:
        self.sources = [str(Path(file).resolve()) for file in files]
        self.folder = cache_folder() / _digest((self.sources, settings)) / _state_of(self.sources)
        self.partial: Path | None = None
        self.names: list[str] = []

    def read(self) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]] | None:
        """The notes, and the parts of each weight; None if the entry is absent or no longer whole."""
        try:
            manifest = json.loads((self.folder / _MANIFEST).read_text())
            with suppress(PermissionError):
                os.utime(self.folder)
            return manifest, {name: load_file(self.folder / str(at)) for at, name in enumerate(manifest["weights"])}
        except (OSError, ValueError, SafetensorError):
            if self.folder.exists():
                shutil.rmtree(self.folder, ignore_errors=True)
            return None

    def add(self, name: str, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """Write one weight's parts, and return them mapped."""
        try:
            if self.partial is None:
                self.folder.parent.mkdir(parents=True, exist_ok=True)
                self.partial = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=self.folder.parent))
            file = self.partial / str(len(self.names))
            save_file({key: part.detach().cpu().contiguous() for key, part in parts.items()}, file)
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        except (OSError, SafetensorError) as error:
            raise OSError(
                f"The converted weights could not be written to {cache_folder()} ({error}). Free some disk space, or "
                "set HF_ASSETS_CACHE to a folder that has more. The checkpoint itself is untouched."
            ) from error
        self.names.append(name)
        return load_file(file)

    def finish(self, notes: dict[str, object]) -> None:
        if self.partial is None:
            return
        try:
            (self.partial / _MANIFEST).write_text(json.dumps(notes | {"weights": self.names, "sources": self.sources}))
            self.partial.rename(self.folder)
        except OSError:  # another process has finished first. These weights stay mapped either way
            return

    def discard_unfinished(self) -> None:
        if self.partial is not None:
            shutil.rmtree(self.partial, ignore_errors=True)


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:  # it has just been finished
        return 0


def parts_of(weight: Tensor) -> dict[str, Tensor]:
    if isinstance(weight, NF4Stack):
        return {"codes": weight.codes, "scales": weight.scales}
    state = getattr(weight, "quant_state", None)
    return {"data": weight.data} | ({} if state is None else state.as_dict(packed=True))


def weight_of(parts: dict[str, Tensor], module: nn.Module, name: str, dtype: torch.dtype) -> Tensor:
    """What `parts_of` took apart, for this place in a model that is being loaded."""
    placeholder = getattr(module, name)
    if "codes" in parts:
        return nn.Parameter(NF4Stack(parts["codes"], parts["scales"], placeholder.shape[1:], dtype), False)
    data, state = parts["data"], {key: part for key, part in parts.items() if key != "data"}
    if state:
        return type(placeholder).from_prequantized(data, state, device="cpu", module=module)
    return nn.Parameter(data, data.is_floating_point()) if isinstance(placeholder, nn.Parameter) else data
