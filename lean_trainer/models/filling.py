"""Filling an empty model from a checkpoint, one weight at a time.

transformers does the converting: it stacks experts, renames, casts and dequantises. Each weight is caught as it is put
into its module. There it is quantised, and if it is to stay on the host it is exchanged for a mapped copy.

The cache of weights that loading has converted or quantised, from which they are mapped as a checkpoint's are. An entry
is a folder with a safetensors file for each weight. It is written under another name and renamed when it is complete,
so two processes can write the same one. Its name holds the source's sizes and times, so a changed source is never
served from it. A file that is mapped stays readable after it is deleted, so any entry may be pruned.
"""

import hashlib
import importlib.metadata
import io
import json
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from .. import compat
from ..modules.parts import is_4bit, is_experts, stack_names
from ..utils import system
from ..utils.distributed import local_ranks
from ..utils.nf4 import NF4Stack
from ..utils.patch import swap
from .source import ONE_AT_A_TIME, Checkpoint

_MANIFEST, _PARTIAL = "manifest.json", ".partial-"
_ABANDONED_AFTER, _UNUSED_AFTER = 24 * 3600, 30 * 24 * 3600  # seconds
_MOST_BYTES = 64 << 30  # beside the entry that was used last
MOST_OF_A_CARD = 0.75  # a larger model would leave no room to train
_LAYOUT_OF_ENTRIES = 2
_SMALL = 1 << 30  # bytes of a model that is not worth caching on a machine without a GPU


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
        if not is_current:
            return None
        return sum(file.stat().st_size for file in folder.iterdir())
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
    if not isinstance(placeholder, nn.Parameter):
        return data
    return nn.Parameter(data, data.is_floating_point())


@dataclass(frozen=True)
class Treatment:
    quantises: bool = False
    quantises_experts: bool = False
    worker: torch.device | None = None  # quantises weights that stay on the host


class Filling:
    """`settings` is transformers' own description of the load."""

    def __init__(self, model: PreTrainedModel, files: Sequence[str], settings: Any, treatment: Treatment) -> None:
        self.model, self.settings, self.treatment = model, settings, treatment
        self.checkpoint = Checkpoint(files)
        self.unconverted: list[str] = []
        self.entry = Entry(files, self._description()) if self._is_worth_caching() else None

    def _is_worth_caching(self) -> bool:
        """A dense model that the trainer will move to the card waits in memory, if the host has the room."""
        if set(map(str, (self.settings.device_map or {"": "cpu"}).values())) != {"cpu"}:
            return False
        size = sum(each.nbytes for each in self.model.parameters())
        room = MOST_OF_A_CARD * system.capacity(torch.device("cuda")) if torch.cuda.is_available() else _SMALL
        return self.treatment.quantises or size > min(room, system.host_available() / 2)

    def _description(self) -> tuple[object, ...]:
        """All that decides the converted weights beside the source."""
        libraries = ["transformers", *["bitsandbytes"] * self.treatment.quantises]
        weights = [
            (name, each.shape, each.dtype, type(each)) for name, each in self.model.state_dict(keep_vars=True).items()
        ]
        conversions = [(each.source_patterns, each.target_patterns) for each in self.settings.weight_mapping]
        quantisation = getattr(self.model.config, "quantization_config", None), self.treatment.quantises_experts
        versions = _LAYOUT_OF_ENTRIES, list(map(importlib.metadata.version, libraries))
        return versions, weights, conversions, quantisation, self.settings.dtype_plan

    def run(self) -> object:
        """Returns transformers' account of the missing and unexpected weights."""
        with ExitStack() as stack:
            if self.entry is not None and local_ranks() > 1:  # the first converts, and the others map what it wrote
                with suppress(OSError):  # a cache that cannot be written to may yet hold the entry
                    stack.enter_context(FileLock(self.entry.folder.parent.with_suffix(".lock")))
            return self._read_or_convert()

    def _read_or_convert(self) -> object:
        if self.entry is not None and (cached := self.entry.read()) is not None:
            return self._from_cache(*cached)
        try:
            with self._catching():
                account = self._convert(list(self.checkpoint.tensors))
            if (
                self.entry is not None
                and self.entry.names
                and not (account.conversion_errors or account.mismatched_keys)
            ):
                self._finish(self.entry, account.missing_keys)
            return account
        finally:
            if self.entry is not None:
                self.entry.discard_unfinished()

    def _convert(self, names: Sequence[str]) -> Any:
        places = self.settings.device_map or {"": "cpu"}
        if self.treatment.worker is not None:
            places = {"": self.treatment.worker}
        settings = replace(self.settings, device_map=places | ONE_AT_A_TIME)
        return compat.convert_and_load(self.model, self.checkpoint.lazily(names), settings)[0]

    def _finish(self, entry: Entry, missing: set[str]) -> None:
        stored = self.model.state_dict().keys() - missing
        for name, buffer in self.model.named_buffers():
            if name in stored:
                entry.add(name, parts_of(buffer))
        used = getattr(self.model, compat.WEIGHT_CONVERSIONS)
        conversions = [at for at, each in enumerate(self.settings.weight_mapping) if any(each is x for x in used)]
        entry.finish({"unconverted": self.unconverted, "conversions": conversions})

    def _from_cache(self, notes: dict[str, Any], weights: dict[str, dict[str, Tensor]]) -> object:
        account = self._convert(notes["unconverted"])
        for path, parts in weights.items():
            owner, _, name = path.rpartition(".")
            module = self.model.get_submodule(owner)
            weight = weight_of(parts, module, name, getattr(module, name).dtype)
            setattr(module, name, compat.marked_as_loaded(weight))
            account.missing_keys.discard(path)
        used = [self.settings.weight_mapping[index] for index in notes["conversions"]]
        setattr(self.model, compat.WEIGHT_CONVERSIONS, used)
        return account

    def _catching(self) -> ExitStack:
        stack = ExitStack()
        for path, module in self.model.named_modules():
            if compat.own_parameters(module):
                stack.enter_context(swap(module, "register_parameter", partial(self._place, path, module)))
        return stack

    def _place(self, path: str, module: nn.Module, name: str, weight: Tensor) -> None:
        given, dtype = weight, getattr(module, name).dtype
        if type(weight) is nn.Parameter and weight.is_floating_point() and self._is_stack(module, name):
            weight = nn.Parameter(weight.detach().to(dtype))  # as dequantising it may have chosen another
        if self.treatment.quantises:
            weight = self._quantised(module, name, weight)
        stored_as = self.checkpoint.name_of(weight)
        if stored_as is not None:
            self.unconverted.append(stored_as)
        elif self.entry is not None:
            weight = weight_of(self.entry.add(f"{path}.{name}".lstrip("."), parts_of(weight)), module, name, dtype)
        nn.Module.register_parameter(module, name, compat.marked_as_loaded(weight))
        self.checkpoint.release()
        if stored_as is None and given.is_cpu:
            system.trim_heap()

    def _is_stack(self, module: nn.Module, name: str) -> bool:
        return is_experts(module) and name in stack_names(module)

    def _quantised(self, module: nn.Module, name: str, weight: Tensor) -> Tensor:
        if self._is_stack(module, name) and self.treatment.quantises_experts:
            return nn.Parameter(NF4Stack.quantise(weight), False)
        if is_4bit(module) and name == "weight" and type(weight) is nn.Parameter:  # it was stored in another format
            settings = vars(module.weight) | {"requires_grad": False}
            return sys.modules["bitsandbytes.nn"].Params4bit(weight.detach(), **settings).to(weight.device)
        return weight


class BriefFilling(Filling):
    """Leaves nothing in memory or on disk. Experts that have to be stacked are read again for each of their calls."""

    def __init__(self, model: PreTrainedModel, files: Sequence[str], settings: Any) -> None:
        super().__init__(model, files, settings, Treatment())
        self.stacked_from: dict[nn.Module, dict[str, list[str]]] = defaultdict(dict)
        for layer in (each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)):
            layer.register_forward_hook(lambda *_: self.checkpoint.release_all())

    def _is_worth_caching(self) -> bool:
        return False

    def _place(self, path: str, module: nn.Module, name: str, weight: Tensor) -> None:
        if self._is_stack(module, name) and self.checkpoint.name_of(weight) is None:
            if module not in self.stacked_from:
                module.register_forward_pre_hook(self._stack)
                module.register_forward_hook(self._forget)
            self.stacked_from[module][name] = list(self.checkpoint.in_use)
            weight = nn.Parameter(weight.new_zeros(()).expand(weight.shape), False)
        nn.Module.register_parameter(module, name, compat.marked_as_loaded(weight))
        self.checkpoint.release()

    def _stack(self, module: nn.Module, args: object) -> None:
        with redirect_stderr(io.StringIO()):  # its progress bar
            self._convert([stored for names in self.stacked_from[module].values() for stored in names])

    def _forget(self, module: nn.Module, args: object, output: object) -> None:
        for name in self.stacked_from[module]:
            weight = getattr(module, name)
            weight.data = weight.new_zeros(()).expand(weight.shape)
