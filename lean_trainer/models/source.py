"""Where a model was loaded from, and what it was trained with. A model from `from_pretrained` says only its name.

What has been found out is kept beside the model for as long as it lives, so a change of directory does not lose it.

Mapped checkpoints
    A checkpoint's tensors, mapped from its files, with errors that name the file.
"""

import json
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.modeling_utils import load_state_dict

from ..utils.system import MappedFiles

_COMPARED_TENSORS = 16
ONE_AT_A_TIME = {"<no module>": "disk"}  # with this in its map, transformers starts no threads that read ahead
_TENSORS_AT_A_TIME = 16
_REMEDY = "Copy or download the checkpoint again; for a model from the Hub, pass force_download=True."


@dataclass
class Provenance:
    folder: Path | None = None  # that holds the checkpoint
    is_complete: bool = False  # the Hub has been asked for the small files that loading did not fetch
    tokenizer: Any = None  # or the processor, that a lean trainer had
    chat_template: str | None = None  # that was trained in place of the tokenizer's own


_known: weakref.WeakKeyDictionary[PreTrainedModel, Provenance] = weakref.WeakKeyDictionary()


def provenance_of(model: PreTrainedModel) -> Provenance:
    """Its folder is None if the checkpoint is not on this machine."""
    known = _known.setdefault(model, Provenance())
    if known.folder is None and model.name_or_path:
        is_local = Path(model.name_or_path).is_dir()
        known.folder = Path(model.name_or_path).resolve() if is_local else _snapshot_of(model, known.tokenizer)
    return known


def note_source(model: PreTrainedModel, folder: Path) -> None:
    _known[model] = Provenance(folder.absolute())


def note_training(model: PreTrainedModel, tokenizer: object, chat_template: str | None) -> None:
    known = _known.setdefault(model, Provenance())
    if isinstance(tokenizer, PreTrainedTokenizerBase | ProcessorMixin):
        known.tokenizer = tokenizer
    known.chat_template = chat_template
    provenance_of(model)  # while the weights are still the checkpoint's


def source_config(folder: Path | None) -> dict[str, Any] | None:
    """The checkpoint's config, as it is stored."""
    if folder and (folder / "config.json").is_file():
        return PreTrainedConfig.get_config_dict(folder)[0]
    return None


def hub_place(folder: Path | None) -> dict[str, str]:
    """The options with which `from_pretrained` finds this folder again, if it lies in a cache of the Hub."""
    if folder is None:
        return {}
    snapshot = next((each for each in (folder, *folder.parents) if each.parent.name == "snapshots"), None)
    if snapshot is None or not snapshot.parents[1].name.startswith("models--"):
        return {}
    place = {"revision": snapshot.name}
    if snapshot != folder:
        place["subfolder"] = str(folder.relative_to(snapshot))
    if snapshot.parents[2].resolve() != Path(constants.HF_HUB_CACHE).resolve():
        place["cache_dir"] = str(snapshot.parents[2])
    return place


def downloaded(name: str, folder: Path | None, patterns: list[str]) -> Path | None:
    """`folder`, with the repository's files that `from_pretrained` had no need for, as far as the Hub answers."""
    place: dict[str, Any] = hub_place(folder)
    if not name or Path(name).is_dir() or (folder is not None and not place) or constants.HF_HUB_OFFLINE:
        return folder
    subfolder = place.pop("subfolder", "")
    try:
        root = snapshot_download(name, allow_patterns=[str(Path(subfolder, each)) for each in patterns], **place)
    except (OSError, ValueError, HfHubHTTPError):
        return folder
    return folder or Path(root)


def mapped_files(model: PreTrainedModel) -> set[Path]:
    """The files in which the model's weights lie."""
    mapped = MappedFiles()
    pages = (mapped.pages_of(weight.data) for weight in model.parameters() if type(weight) is nn.Parameter)
    return {Path(each.mapping.path) for each in pages if each is not None}


def files_by_tensor(folder: Path) -> dict[str, Path]:
    if (folder / "model.safetensors").is_file():
        with safe_open(folder / "model.safetensors", "pt") as file:
            return dict.fromkeys(file.keys(), folder / "model.safetensors")
    if (index := folder / "model.safetensors.index.json").is_file():
        places = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
        return {name: folder / file for name, file in places.items() if (folder / file).is_file()}
    return {}


def _snapshot_of(model: PreTrainedModel, tokenizer: object) -> Path | None:
    """The cached revision that is most like the model."""
    name, mapped = "models--" + model.name_or_path.replace("/", "--"), mapped_files(model)
    hints = [*mapped, *files_of(tokenizer)]
    repositories = {parent for file in hints for parent in file.parents if parent.name == name}
    repositories.add(Path(constants.HF_HUB_CACHE, name))
    configs = sorted(file for repository in repositories for file in repository.glob("snapshots/**/config.json"))
    if len(configs) < 2:
        if not configs:
            return None
        return configs[0].parent
    return max((file.parent for file in configs), key=lambda folder: _likeness(model, folder, mapped))


def files_of(tokenizer: object) -> Iterator[Path]:
    """The files that a tokenizer was loaded from, as far as it remembers them."""
    options = getattr(getattr(tokenizer, "tokenizer", tokenizer), "init_kwargs", {})
    paths = [value for key, value in options.items() if key.endswith("file")]
    return (Path(path) for path in (*paths, getattr(tokenizer, "vocab_file", None)) if isinstance(path, str))


def _likeness(model: PreTrainedModel, folder: Path, mapped: set[Path]) -> tuple[int, ...]:
    files, fields = files_by_tensor(folder), model.config.to_dict()
    weights = {name: each for name, each in model.named_parameters() if name in files and type(each) is nn.Parameter}
    equal = 0
    weights = {name: each for name, each in weights.items() if not each.is_meta}
    for name in sorted(weights, key=lambda name: weights[name].numel())[:_COMPARED_TENSORS]:
        with safe_open(files[name], "pt") as file:
            equal += file.get_tensor(name).to(weights[name]).equal(weights[name])
    stored = source_config(folder) or {}
    rope = fields.get("rope_parameters") or {}
    differing = sum((fields | rope).get(name, value) != value for name, value in stored.items())
    main = folder.parents[1] / "refs/main"
    is_main = main.is_file() and main.read_text().strip() == folder.name
    return bool(mapped & {file.resolve() for file in files.values()}), equal, bool(files), -differing, is_main


def weight_files(folder: Path) -> list[str]:
    """The files of a whole model's weights. The list is empty if the folder holds none."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [str(folder / name)]
        if (index := folder / f"{name}.index.json").is_file():
            shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
            return [str(folder / shard) for shard in sorted(set(shards))]
    return []


def read_file(file: str | Path) -> dict[str, Tensor]:
    if not Path(file).is_file():
        raise FileNotFoundError(f"The checkpoint's file {file} is missing. {_REMEDY}")
    try:
        if str(file).endswith(".safetensors"):
            return _read_unmapped(file)
        return load_state_dict(str(file))
    except (SafetensorError, RuntimeError, OSError, ValueError) as error:
        raise OSError(f"The checkpoint's file {file} is cut short or damaged ({error}). {_REMEDY}") from error


def _read_unmapped(file: str | Path) -> dict[str, Tensor]:
    """Making each tensor maps the pages around it, which for thousands of small experts is most of the file."""
    with safe_open(file, "pt") as opened:
        tensors, names, mapped = {}, opened.offset_keys(), MappedFiles()
        for start in range(0, len(names), _TENSORS_AT_A_TIME):
            some = {name: opened.get_tensor(name) for name in names[start : start + _TENSORS_AT_A_TIME]}
            if found := [pages for pages in map(mapped.pages_of, some.values()) if pages is not None]:
                reach = abs(found[-1].tensor.data_ptr() - found[0].tensor.data_ptr())
                found[0]._replace(margin=found[0].margin + reach).drop()
            tensors.update(some)
    return tensors


class Checkpoint:
    """It notes which tensors have been asked for, so that their pages can be dropped once they are converted."""

    def __init__(self, files: Sequence[str]) -> None:
        self.tensors = {name: tensor for file in files for name, tensor in read_file(file).items()}
        self.mapped = MappedFiles()
        self.in_use: list[str] = []

    def lazily(self, names: Sequence[str]) -> dict[str, "_Stored"]:
        return {name: _Stored(self, name) for name in names}

    def name_of(self, tensor: Tensor) -> str | None:
        """The name of the stored tensor that this one is, unconverted."""
        if type(tensor.data) is not Tensor or not tensor.is_cpu or not tensor.is_contiguous():
            return None
        form = tensor.data_ptr(), tensor.shape, tensor.dtype
        stored = ((name, self.tensors[name]) for name in self.in_use)
        return next((name for name, each in stored if (each.data_ptr(), each.shape, each.dtype) == form), None)

    def release_all(self) -> None:
        for pages in self.mapped.whole_files(self.tensors.values()):
            pages.drop()
        self.in_use.clear()

    def release(self) -> None:
        for name in self.in_use:
            if pages := self.mapped.pages_of(self.tensors[name]):
                pages.drop()
        self.in_use.clear()


class _Stored:
    """Stands for one of safetensors' slices, which transformers reads with `[...]`."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self.checkpoint, self.name = checkpoint, name

    def __getitem__(self, index: object) -> Tensor:
        self.checkpoint.in_use.append(self.name)
        return self.checkpoint.tensors[self.name]

    def is_floating_point(self) -> bool:
        return self.checkpoint.tensors[self.name].is_floating_point()

    def get_dtype(self) -> str:
        if self.is_floating_point():
            return "F"
        return "I"
