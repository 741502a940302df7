"""QA-LoRA (arXiv 2309.14717): adapters whose update is constant across each quantisation group.

Where a base has a zero point per group, such an update is only a change of zero points, so merging it loses nothing.
"""

import copy
from typing import Any

import torch
from torch import nn

from .. import compat
from ..modules.parts import group_size, is_hqq, lora_layers
from .pooled import PooledLinear

_WITHOUT_GROUPS = 32  # the paper's choice


def get_qalora_model(model: nn.Module, lora_config: Any, *, group_size: int | None = None) -> Any:
    """`peft.get_peft_model` with QA-LoRA adapters. What it saves is an ordinary LoRA adapter.

    Args:
        model: dense, or quantised by bitsandbytes, torchao or HQQ.
        lora_config: a plain `peft.LoraConfig`.
        group_size: how many adjacent inputs are averaged. By default each layer's own quantisation group, or 32 for
            a layer that has none.
    """
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraModel

    if not isinstance(lora_config, LoraConfig):
        raise TypeError(f"lora_config is a {type(lora_config).__name__}; pass a peft.LoraConfig.")
    if group_size is not None and (type(group_size) is not int or group_size < 1):
        raise ValueError(f"group_size is {group_size!r}; use a positive integer, or None for the base's own.")
    if lora_config.use_dora or lora_config.init_lora_weights not in (True, False, "gaussian"):
        raise ValueError("QA-LoRA needs plain adapters: set use_dora=False, and init_lora_weights=True or 'gaussian'.")
    if lora_layers(model):
        raise ValueError("The model has LoRA adapters already. Pass the base model, after merging or unloading them.")
    config = copy.deepcopy(lora_config)
    config.use_qalora = False  # PEFT's own, for GPTQ, saves another format
    if hqq := next((module for module in model.modules() if is_hqq(module)), None):
        from .qalora_hqq import FoldingLoraLinear

        compat.register_lora_layer(config, type(hqq), FoldingLoraLinear)

    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    wrapped = get_peft_model(model, config)
    adapted = set(lora_layers(wrapped))
    layers = [(name, layer) for name, layer in wrapped.named_modules() if layer in adapted]
    try:
        sizes = [_size_for(name, layer, group_size) for name, layer in layers]
    except ValueError:
        LoraModel.unload(wrapped.base_model)  # hand the model back as it came
        vars(model).pop("peft_config", None)
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
        raise
    with torch.no_grad():
        for (_, layer), size in zip(layers, sizes, strict=True):
            layer.lora_A["default"] = PooledLinear(layer.lora_A["default"], size)
    return wrapped


def _size_for(name: str, layer: Any, asked: int | None) -> int:
    name = name.removeprefix("base_model.model.")
    if "default" not in layer.lora_A or type(layer.lora_A["default"]) is not nn.Linear or layer.lora_variant:
        raise ValueError(f"QA-LoRA covers plain adapters on linear layers, and {name} is not one. Leave it out.")
    size = asked or group_size(layer.get_base_layer()) or _WITHOUT_GROUPS
    if layer.in_features % size:
        raise ValueError(
            f"A group size of {size} does not divide the {layer.in_features} inputs of {name}. "
            "Pass a group_size that does, or leave the layer out of target_modules."
        )
    return size
