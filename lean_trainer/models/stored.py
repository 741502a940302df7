"""From a model's tensors in memory to those that its checkpoint stores: their names, their ties, and the rest.

transformers renames and stacks tensors as it loads them, and other loaders know only the checkpoint's own names. The
conversion is reversed for one block of a layer at a time, so that the model is never held whole.
"""

import hashlib
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from .. import compat
from ..utils.patch import swap
from .source import files_by_tensor, provenance_of, source_config

Named = tuple[str, Tensor]
_OTHER_SENSES = re.compile(r"vis(ual|ion)|vit|image|audio|modal|projector")
_DENSE = ("F64", "F32", "F16", "BF16")


class Ties:
    """Leaves out the tied weights if they all still equal their sources. If any differs, the saved model is untied."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.sources: dict[str, str] = dict(getattr(model, "all_tied_weights_keys", None) or {})
        self.hold = True

    def without_copies(self, tensors: Iterable[Named]) -> Iterator[Named]:
        involved = {*self.sources, *self.sources.values()}
        digests: dict[str, bytes] = {}
        waiting: list[Named] = []
        for name, tensor in tensors:
            if name in involved:
                digests[name] = hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).digest()
            if name in self.sources:
                waiting.append((name, tensor))
            else:
                yield name, tensor
        self.hold = all(digests[name] == digests.get(self.sources[name]) for name, _ in waiting)
        if not self.hold:
            yield from waiting


def under_stored_names(model: PreTrainedModel, tensors: Iterable[Named]) -> Iterator[Named]:
    unsaved = compat.keys_not_saved(model)
    for _, block in groupby((each for each in tensors if each[0] not in unsaved), lambda each: _block_of(each[0])):
        yield from _reverted(model, dict(block)).items()


def _block_of(name: str) -> str:
    """Such as `model.layers.3.mlp`. No conversion joins the tensors of two of these."""
    within_layer = re.match(r".*?\.\d+\.[^.]+", name)
    return within_layer[0] if within_layer else ".".join(name.split(".")[:-2])


def _reverted(model: PreTrainedModel, block: dict[str, Tensor]) -> dict[str, Tensor]:
    get_parameter = model.get_parameter
    with ExitStack() as stack:
        # Some conversions look up a weight's shape by its plain name, which PEFT's wrappers have changed.
        stack.enter_context(
            swap(model, "get_parameter", lambda name: block[name] if name in block else get_parameter(name))
        )
        if any(map(_is_a_quantisers, getattr(model, compat.WEIGHT_CONVERSIONS, None) or ())):
            stack.enter_context(swap(model, compat.WEIGHT_CONVERSIONS, None))  # the dense model's own are used then
        return compat.revert_conversions(model, block)


def _is_a_quantisers(conversion: object) -> bool:
    return any(".integrations." in type(each).__module__ for each in getattr(conversion, "operations", ()))


def skipped_on_loading(model: PreTrainedModel, written: Collection[str]) -> Iterator[Named]:
    """The tensors of the source checkpoint that transformers has no module for, such as `mtp.*`."""
    folder = provenance_of(model).folder
    source = source_config(folder)
    if folder is None or source is None:
        return
    files = files_by_tensor(folder)
    if _depth(source) != _depth(model.config.to_dict()) or 2 * len(files.keys() & written) < len(written):
        return  # the model has been cut down, or the folder now holds another
    owners = {_owner(name) for name in written} | {name for name, _ in model.named_modules()}
    names = [name for name in files if _owner(name) not in owners and not name.endswith("inv_freq")]
    if source.get("model_type") != model.config.model_type:  # only the language model was loaded, and is saved
        names = [name for name in names if not _OTHER_SENSES.search(name)]
    if "quantization_config" in source and any(_stored_dtype(files[name], name) not in _DENSE for name in names):
        warnings.warn(
            f"{len(names):,} tensors that transformers does not load, such as {names[0]}, are quantised in "
            f"{folder}, so the merged model is saved without them.",
            stacklevel=2,
        )
        return
    for name in names:
        with safe_open(files[name], "pt") as file:
            yield name, file.get_tensor(name)


def _owner(name: str) -> str:
    """The module of a tensor, or of a quantised weight's scales."""
    return name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]


def _depth(config: dict[str, Any]) -> object:
    return (config.get("text_config") or config).get("num_hidden_layers")


def _stored_dtype(path: Path, name: str) -> str:
    with safe_open(path, "pt") as file:
        return file.get_slice(name).get_dtype()
