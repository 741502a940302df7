"""Putting a checkpoint's weights back into the live model, for resuming and for `load_best_model_at_end`.

Every stored tensor must find its place, and every weight that trains must be written to. That is read off the weights'
version counters, so it holds however a library names or converts them.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from ..utils import compat
from ..utils.patch import swap
from .load.files import ONE_AT_A_TIME, Checkpoint, weight_files
from .note import CONFIG, active_adapters, adapters_of

PROMPT_ENCODER = "prompt_encoder.safetensors"  # the weights behind a tuned prompt, of which PEFT saves only the result


def restore(model: nn.Module, folder: Path) -> None:
    files, adapters = weight_files(folder), _saved_adapters(model, folder)
    if adapters:
        load_adapter_weights(model, adapters, folder)
    elif files:
        with _expecting_every_weight(model, folder) as unplaced:
            unplaced += _load_whole(model, Checkpoint(files))
    else:
        raise ValueError(f"Can't find a valid checkpoint at {folder}: it holds no weights for this model.")


def _saved_adapters(model: nn.Module, folder: Path) -> dict[str, Path]:
    if not adapters_of(model):
        return {}
    found = {file.parent.name: file.parent for file in sorted(folder.glob(f"*/{CONFIG}"))}
    if (folder / CONFIG).is_file():
        found["default" if found or "default" in adapters_of(model) else active_adapters(model)[0]] = folder
    return found


def load_adapter_weights(model: Any, adapters: Mapping[str, Path], folder: Path) -> None:
    from peft.utils import load_peft_weights

    with _expecting_every_weight(model, folder) as unplaced:
        for name, place in adapters.items():
            if name not in adapters_of(model):
                trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
                model.load_adapter(str(place), name)
                for parameter in trained:
                    parameter.requires_grad_(True)
                continue
            unplaced += _load_adapter(model, name, load_peft_weights(str(place), device="cpu"))
        if (folder / PROMPT_ENCODER).is_file():
            unplaced += model.load_state_dict(load_file(folder / PROMPT_ENCODER), strict=False).unexpected_keys


@torch.no_grad()
def _load_adapter(model: Any, name: str, stored: dict[str, Tensor]) -> list[str]:
    """Returns the names that find no place."""
    from peft.utils import get_peft_model_state_dict, set_peft_model_state_dict

    unexpected = set_peft_model_state_dict(model, stored, name).unexpected_keys
    unplaced = [key for key in unexpected if ".modules_to_save." not in key]  # PEFT stores a resized one twice
    if not unplaced or model.peft_config[name].is_prompt_learning:
        return []
    # For some families, PEFT's conversion of older adapters garbles names that were right.
    live = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    if not live.keys() >= stored.keys():
        return unplaced
    for key, tensor in stored.items():
        live[key].copy_(tensor)
    return []


@contextmanager
def _expecting_every_weight(model: nn.Module, folder: Path) -> Iterator[list[str]]:
    """Gives a list for the names of the stored tensors that find no place."""
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad and each.numel()}
    before = {name: (compat.version(each), each.data_ptr()) for name, each in trained.items()}
    unplaced: list[str] = []
    yield unplaced
    now = dict(model.named_parameters())
    untouched = [name for name, each in trained.items() if (compat.version(each), each.data_ptr()) == before[name]]
    missing = [name for name in untouched if now.get(name) is trained[name]]
    problems = [f"{_some(unplaced)} of its tensors find no place in the model"] if unplaced else []
    problems += [f"it lacks {_some(missing)} of the weights that train"] if missing else []
    if problems:
        raise ValueError(
            f"The checkpoint in {folder} is not this model's: {', and '.join(problems)}. Build the model and its "
            "adapters as in the run that wrote it."
        )


def _some(names: Collection[str]) -> str:
    return f"{len(names):,} (such as {min(names)})"


def _load_whole(model: nn.Module, checkpoint: Checkpoint) -> Collection[str]:
    """Returns the names that find no place. transformers converts them from the stored form, as when it loads."""
    if not isinstance(model, PreTrainedModel) or getattr(model, "hf_quantizer", None) is not None:
        return model.load_state_dict(checkpoint.tensors, strict=False).unexpected_keys
    conversions = get_model_conversion_mapping(model)
    settings = LoadStateDictConfig(device_map={"": "cpu"} | ONE_AT_A_TIME, weight_mapping=conversions)
    with ExitStack() as stack:
        stack.enter_context(swap(model, compat.WEIGHT_CONVERSIONS, None))
        for module in model.modules():
            for method in ("register_parameter", "register_buffer"):
                stack.enter_context(swap(module, method, partial(_copy_in, checkpoint, module)))
        account = convert_and_load_state_dict_in_model(model, checkpoint.lazily(list(checkpoint.tensors)), settings)[0]
    return [*account.unexpected_keys, *(name for name, *_ in account.mismatched_keys), *account.conversion_errors]


@torch.no_grad()
def _copy_in(checkpoint: Checkpoint, module: nn.Module, name: str, value: Tensor, persistent: bool = True) -> None:
    """A frozen weight is written only if it differs, so that one which is mapped from a file stays so."""
    own = getattr(module, name)
    if own.requires_grad or not own.is_cpu or not own.equal(value):
        own.copy_(value)
    checkpoint.release()
