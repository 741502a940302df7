"""A model's tensors with the adapters merged in, one layer at a time, leaving the live model as it is.

Each adapted layer is copied in fp32, with the dequantised weight that training saw in place of a quantised one, and
PEFT's own `merge` runs on the copy. A linear layer's result is then checked against the copy's output before merging.

The stored form
    From a model's tensors in memory to those that its checkpoint stores: their names, their ties, and the rest.
    transformers renames and stacks tensors as it loads them, and other loaders know only the checkpoint's own names.
    The conversion is reversed for one block of a layer at a time, so that the model is never held whole.
"""

import copy
import hashlib
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import align_module_device
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .. import compat
from ..modules.forwards import is_offloaded
from ..modules.parts import dense_weight, holding, is_quantised, own_class
from ..modules.sharding import gathered
from ..ops.agree import Bounds, worst_of
from ..ops.tensors import wide_dtype
from ..utils.nf4 import NF4Stack
from ..utils.patch import swap
from .source import files_by_tensor, provenance_of, source_config

Named = tuple[str, Tensor]
_OTHER_SENSES = re.compile(r"vis(ual|ion)|vit|image|audio|modal|projector")
_DENSE = ("F64", "F32", "F16", "BF16")


class Merged(NamedTuple):
    name: str
    tensor: Tensor  # on the host. It is in fp32 where an adapter has been merged
    dtype: torch.dtype | None  # of the live model's tensor, or None if that is quantised
    has_changed: bool  # by merging, or because it trains


def merged_tensors(module: nn.Module, prefix: str = "") -> Iterator[Merged]:
    """The state dict of the plain model. With sharded weights, all ranks must consume this together."""
    module = live = without_wrapper(module)
    while is_adapted(live):
        live = live.get_submodule("base_layer")
    originals = {**compat.own_parameters(live), **compat.own_buffers(live)}
    is_merged = is_adapted(module)
    if is_merged or _is_quantised_layer(module, prefix):
        module = _merged(module, prefix.rstrip("."))
    for name, tensor in _own_tensors(module).items():
        original = originals.get(name)
        is_dense = original is not None and not (tensor.is_floating_point() and is_quantised(original))
        if name == "weight" and getattr(live, "source_cls", None) is Conv1D:  # bitsandbytes has transposed it
            tensor = tensor.T
        if name not in compat.unsaved_buffers(module):
            dtype = original.dtype if original is not None and is_dense else None
            yield Merged(prefix + name, tensor, dtype, is_merged or getattr(original, "requires_grad", False))
    for name, child in compat.own_children(module).items():
        if child is not None:
            with holding(without_wrapper(child)):
                yield from merged_tensors(child, f"{prefix}{name}.")


def is_adapted(module: nn.Module) -> bool:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(module, tuners.BaseTunerLayer)


def _is_quantised_layer(module: nn.Module, name: str) -> bool:
    own = [each for each in module.parameters(recurse=False) if not isinstance(each, NF4Stack)]
    if not any(map(is_quantised, own)) and not hasattr(module, "qweight"):
        return False
    if dense_weight(module) is None:
        raise ValueError(
            f"{name.rstrip('.')} is a {type(module).__name__}, whose weights cannot be dequantised here. Merge the "
            "adapter into the dense base model with PEFT instead."
        )
    return True


def without_wrapper(module: Any) -> nn.Module:
    """The module that really runs, inside FSDP's checkpointing, or where PEFT keeps a trainable copy or token rows."""
    while compat.CHECKPOINTED_MODULE in compat.own_children(module):
        module = compat.own_children(module)[compat.CHECKPOINTED_MODULE]
    if not hasattr(module, "original_module"):
        return module
    if module.disable_adapters:
        return module.original_module
    if hasattr(module, "token_adapter"):
        return module.token_adapter
    copies = module.modules_to_save
    return next((copies[name] for name in module.active_adapters if name in copies), module.original_module)


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    with align_module_device(module, "cpu") if is_offloaded(module) else nullcontext():
        tensors = {**compat.own_parameters(module), **compat.own_buffers(module)}
        return {name: whole(tensor).cpu() for name, tensor in tensors.items() if tensor is not None}


def whole(tensor: Tensor) -> Tensor:
    """Dense, and gathered from all the ranks."""
    if isinstance(tensor, NF4Stack):
        return tensor.dequantised()
    return gathered(tensor)


def _dense_copy(module: Any, name: str) -> Any:
    """An independent copy on the host, in fp32 and eval mode, without hooks."""
    if _is_quantised_layer(module, name):
        weight: Any = dense_weight(module)()  # type: ignore[misc]
        twin: Any = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        twin.weight = nn.Parameter(weight.to("cpu", torch.float32), False)
        twin.bias = (
            None if module.bias is None else nn.Parameter(module.bias.to("cpu", torch.float32, copy=True), False)
        )
        return twin
    twin = object.__new__(own_class(module))
    skipped = ("forward", compat.HOOKED_FORWARD, compat.DEVICE_HOOK)
    vars(twin).update(
        {
            key: copy.copy(value) if type(value) in (list, dict, set) else value
            for key, value in vars(module).items()
            if key not in skipped
        }
    )
    vars(twin).update(vars(nn.Module()), training=False)
    compat.unsaved_buffers(twin).update(compat.unsaved_buffers(module))
    compat.own_parameters(twin).update(dict.fromkeys(compat.own_parameters(module)))
    for key, tensor in _own_tensors(module).items():
        tensor = tensor.to(wide_dtype(tensor.dtype) if tensor.is_floating_point() else tensor.dtype, copy=True)
        if key in compat.own_parameters(module):
            compat.own_parameters(twin)[key] = nn.Parameter(tensor, False)
        else:
            compat.own_buffers(twin)[key] = tensor
    for key, child in compat.own_children(module).items():
        compat.own_children(twin)[key] = None if child is None else _dense_copy(child, f"{name}.{key}")
    if hasattr(twin, "lora_A") and dense_weight(module.get_base_layer()) is not None:  # the format's own LoRA class
        twin.__class__ = sys.modules["peft.tuners.lora.layer"].Linear
        vars(twin).update(fan_in_fan_out=False, is_target_conv_1d_layer=False)
    return twin


@torch.no_grad()
def _merged(module: nn.Module, name: str) -> nn.Module:
    layer = _dense_copy(module, name)
    if not is_adapted(layer):
        return layer
    base, kind = layer.get_base_layer(), f"{type(module).__module__}.{type(module).__name__}"
    x = (
        torch.randn(1, 4, base.in_features, generator=torch.Generator().manual_seed(0), dtype=base.weight.dtype)
        if type(base) is nn.Linear
        else None
    )
    try:
        expected = None if x is None else layer(x)
        while is_adapted(layer):  # several of an expert layer's weights each have their own wrapper
            if not layer.disable_adapters and set(layer.active_adapters) - set(layer.merged_adapters):
                layer.merge()
            layer = layer.base_layer
    except (NotImplementedError, RuntimeError, ValueError, TypeError) as error:
        raise ValueError(f"{name} ({kind}) cannot be merged: {error} Save the adapter with save_pretrained.") from error
    if expected is not None and worst_of(layer(x), expected) > Bounds.MERGED_LAYER.exact:
        raise ValueError(
            f"{name} ({kind}) cannot be merged: no plain linear layer computes what its adapter does. Save the adapter "
            "with save_pretrained."
        )
    return layer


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
    if within_layer:
        return within_layer[0]
    return ".".join(name.split(".")[:-2])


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
    if ".weight." in name:
        return name.partition(".weight.")[0]
    return name.rpartition(".")[0]


def _depth(config: dict[str, Any]) -> object:
    return (config.get("text_config") or config).get("num_hidden_layers")


def _stored_dtype(path: Path, name: str) -> str:
    with safe_open(path, "pt") as file:
        return file.get_slice(name).get_dtype()
