"""A checkpoint's tensors, mapped from its files, with errors that name the file."""

import json
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from ...utils.pages import MappedFiles

ONE_AT_A_TIME = {"<no module>": "disk"}  # with this in its map, transformers starts no threads that read ahead
_REMEDY = "Copy or download the checkpoint again; for a model from the Hub, pass force_download=True."


def weight_files(folder: Path) -> list[str]:
    """Those of a whole model. The list is empty if the folder holds none."""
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
        return load_file(file) if str(file).endswith(".safetensors") else load_state_dict(str(file))
    except (SafetensorError, RuntimeError, OSError, ValueError) as error:
        raise OSError(f"The checkpoint's file {file} is cut short or damaged ({error}). {_REMEDY}") from error


class Checkpoint:
    """It notes which tensors have been asked for, so that their pages can be dropped once they are converted."""

    def __init__(self, files: Sequence[str]) -> None:
        self.tensors = {name: tensor for file in files for name, tensor in read_file(file).items()}
        self.mapped = MappedFiles()
        self.in_use: list[str] = []

    def lazily(self, names: Sequence[str]) -> dict[str, "_Stored"]:
        return {name: _Stored(self, name) for name in names}

    def name_of(self, tensor: Tensor) -> str | None:
        """Of the stored tensor that this one is, unconverted."""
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
        return "F" if self.is_floating_point() else "I"
