"""A saved adapter on the base that it was trained on.

PEFT's config names the base, but not how it was loaded. A QLoRA adapter has learnt against the rounded weights, and
merging it into the dense ones gives another model. So the trainer notes the dtype and the quantisation under
`auto_mapping`, which is PEFT's field for finding the base, and whose other keys PEFT ignores.
"""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, AutoTokenizer, PreTrainedModel
from transformers.quantizers import AutoQuantizationConfig

from ..utils.model import input_embeddings, without_peft
from ..utils.nf4 import NF4Stack
from ..utils.quantised import is_quantised
from .load.model import load_model, named_class

CONFIG = "adapter_config.json"
_NOTE = "base_model_loading"
_ACCESS = ("token", "trust_remote_code", "cache_dir", "local_files_only")


def note_base(model: nn.Module) -> None:
    """In the adapters' configs, from where `save_pretrained` writes it if they have a `task_type`."""
    adapters = getattr(model, "peft_config", None) or {}
    mapping = _mapping(model) if adapters else None
    for config in adapters.values():
        config.auto_mapping = mapping


def note_base_in(folder: str | Path, model: nn.Module) -> None:
    """In the saved configs that have no `task_type`, where PEFT has replaced the note."""
    for name, config in (getattr(model, "peft_config", None) or {}).items():
        found = [path for path in (Path(folder, name, CONFIG), Path(folder, CONFIG)) if path.is_file()]
        if found and config.task_type is None and config.auto_mapping:
            fields = json.loads(found[0].read_text(encoding="utf-8")) | {"auto_mapping": config.auto_mapping}
            partial = found[0].with_suffix(".partial")
            partial.write_text(json.dumps(fields, indent=2, sort_keys=True), encoding="utf-8")
            partial.replace(found[0])


def _mapping(model: nn.Module) -> dict[str, Any] | None:
    base = without_peft(model)
    if not isinstance(base, PreTrainedModel):
        return None
    settings = getattr(base.config, "quantization_config", None)
    if settings is None and any(map(is_quantised, base.parameters())):
        return None  # by hand, in a way that cannot be repeated
    if settings is not None and not isinstance(settings, dict):
        settings = settings.to_dict()
    dtype = base.config.dtype if settings and base.config.dtype else base.dtype  # in which it was quantised
    loading = {
        "dtype": str(dtype).removeprefix("torch."),
        "quantization_config": json.loads(json.dumps(settings, default=str)),
        "quantised_experts": any(isinstance(each, NF4Stack) for each in base.parameters()),
    }
    kind = next(each for each in type(base).__mro__ if not each.__name__.startswith("FSDP"))
    return {"base_model_class": kind.__name__, "parent_library": kind.__module__, _NOTE: loading}


def load_adapter(folder: Path, options: Mapping[str, Any]) -> nn.Module:
    """`options` are for loading the base, and take precedence over the note."""
    from peft import PeftConfig, PeftModel
    from peft.utils import get_peft_model_state_dict, load_peft_weights

    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(
            f"{folder} has no {CONFIG}. Pass the folder to which the adapter was saved, or a model."
        )
    config = PeftConfig.from_pretrained(str(folder))
    weights = load_peft_weights(str(folder), device="cpu")
    base = _load_base(folder, config, weights, dict(options))
    _resize_embeddings(base, weights)
    model = PeftModel.from_pretrained(base, str(folder))
    if _lora_size(get_peft_model_state_dict(model, save_embedding_layers=False)) < _lora_size(weights):
        raise ValueError(
            f"The adapter in {folder} does not fit {type(base).__name__}, which lacks some of the layers that it "
            "adapts. Load it onto its base yourself, and pass that model."
        )
    return model


def _lora_size(weights: Mapping[str, torch.Tensor]) -> int:
    """Names cannot be compared, as PEFT converts an older adapter's. It skips those that match no layer, in silence."""
    return sum(weight.numel() for name, weight in weights.items() if "lora_" in name)


def _load_base(folder: Path, adapter: Any, weights: Mapping[str, torch.Tensor], options: dict[str, Any]) -> Any:
    name, mapping = adapter.base_model_name_or_path, adapter.auto_mapping or {}
    if adapter.revision:
        options.setdefault("revision", adapter.revision)
    access = {key: value for key, value in options.items() if key in (*_ACCESS, "revision")}
    try:
        config = AutoConfig.from_pretrained(name or "", **access)
    except (OSError, ValueError) as error:
        raise OSError(
            f"The adapter in {folder} was trained on {name!r}, which cannot be loaded. Correct "
            f"`base_model_name_or_path` in its {CONFIG}, or load the adapter onto its base and pass that model."
        ) from error
    note = mapping.get(_NOTE)
    is_settled = "load_in_4bit" in options or "quantization_config" in options or hasattr(config, "quantization_config")
    if note is None and not is_settled:
        warnings.warn(
            f"The adapter in {folder} does not say how its base was quantised, so it is merged into the dense weights. "
            "If it was trained with QLoRA, pass load_in_4bit=True or its quantization_config; if not, "
            "load_in_4bit=False.",
            stacklevel=4,
        )
    if note is not None:
        options.setdefault("dtype", note["dtype"])
    leaves_experts = "quantization_config" in options
    if note is not None and note["quantization_config"] and "load_in_4bit" not in options and not leaves_experts:
        leaves_experts = not note["quantised_experts"]
        if note["quantised_experts"] or not hasattr(config, "quantization_config"):
            options["quantization_config"] = AutoQuantizationConfig.from_dict(note["quantization_config"])
    kind = getattr(transformers, mapping.get("base_model_class", ""), None) or _class_for(config, weights, access)
    if kind is named_class(config, access.get("trust_remote_code")) and not leaves_experts:
        return load_model(name, **options)
    if options.pop("load_in_4bit", False):
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return kind.from_pretrained(name, **options)


def _class_for(config: Any, weights: Mapping[str, torch.Tensor], access: Mapping[str, Any]) -> type[PreTrainedModel]:
    """A multimodal checkpoint may have been loaded whole, or as its language model alone."""
    is_text_alone = config.get_text_config() is not config and not any("language_model" in name for name in weights)
    if is_text_alone and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        with torch.device("meta"):
            return type(AutoModelForCausalLM.from_config(config))
    return named_class(config, access.get("trust_remote_code"))


def _resize_embeddings(base: PreTrainedModel, weights: Mapping[str, torch.Tensor]) -> None:
    """PEFT saves the embeddings with an adapter if tokens were added."""
    embeddings = input_embeddings(base)
    path = next((name for name, module in base.named_modules() if module is embeddings), None)
    for name, weight in weights.items():
        is_whole = name.startswith(f"base_model.model.{path}.") and name.endswith(".weight") and "lora_" not in name
        if is_whole and len(weight) != len(base.get_input_embeddings().weight):
            base.resize_token_embeddings(len(weight), mean_resizing=False)


def tokenizer_for(folder: Path, model: nn.Module, options: Mapping[str, Any]) -> Any:
    """The one that was saved with the adapter, or else the base's. None if neither has one."""
    access = {key: value for key, value in options.items() if key in _ACCESS}
    for place in (str(folder), without_peft(model).name_or_path):
        for file, loader in (("processor_config.json", AutoProcessor), ("tokenizer_config.json", AutoTokenizer)):
            if Path(place, file).is_file():
                return loader.from_pretrained(place, **access)
    return None if Path(place).is_dir() else AutoTokenizer.from_pretrained(place, **access)
