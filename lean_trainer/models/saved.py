"""Rebuilding the trained model from the folder of a saved adapter, and proving that it is the same one."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers import AutoQuantizationConfig

from ..modules.parts import input_embeddings
from .checkpoints import load_adapter_weights
from .load import HUB_OPTIONS, load_as, named_class, stored_format
from .note import CONFIG, NOTE, Note, difference_from, differs, digest_of, fingerprint, noted_outputs
from .source import provenance_of

_BY_HAND = "load the adapter onto its base yourself, and pass that model to save_merged"


def adapter_folder(folder: Path) -> Path:
    """PEFT saves an adapter that is not named "default" to a subfolder."""
    found = [folder / CONFIG] if (folder / CONFIG).is_file() else sorted(folder.glob(f"*/{CONFIG}"))
    if len(found) == 1 and not found[0].parent.relative_to(folder).name.startswith("checkpoint-"):
        return found[0].parent
    choices = f" Its subfolders {', '.join(each.parent.name for each in found)} have one." if found else ""
    raise FileNotFoundError(
        f"{folder} has no {CONFIG}.{choices} Pass the folder to which the adapter was saved, or a model."
    )


def load_adapter(folder: Path, options: Mapping[str, Any]) -> nn.Module:
    """`options` are for loading the base, and take precedence over the note."""
    from peft import PeftConfig, get_peft_model
    from peft.utils import load_peft_weights

    config = PeftConfig.from_pretrained(str(folder))
    note = (config.auto_mapping or {}).get(NOTE) or {}
    if note.get("active_with"):
        raise ValueError(f"The adapter in {folder} was trained together with {note['active_with']}, so {_BY_HAND}.")
    if note.get("quantised_by_hand"):
        raise ValueError(f"The base of the adapter in {folder} was quantised after it was loaded, so {_BY_HAND}.")
    weights = load_peft_weights(str(folder), device="cpu")
    base = _load_base(folder, config, weights, dict(options))
    _resize_embeddings(base, weights, note)
    provenance_of(base).chat_template = note.get("chat_template")
    try:
        config.inference_mode = False  # so that every weight of the adapter has to be in the file
        model = get_peft_model(base, config)
        load_adapter_weights(model, {"default": folder}, folder)
    except (ValueError, RuntimeError) as error:
        problem = f"The adapter in {folder} does not fit {type(base).__name__}, so {_BY_HAND}."
        raise ValueError(f"{problem} {error}") from error
    _check(folder, model.eval(), note)
    return model


def _check(folder: Path, model: Any, note: Note) -> None:
    base = model.get_base_model()
    start = f"The base that {base.name_or_path!r} gives is not the one that the adapter in {folder} was trained on"
    remedy = f"Pass the options with which that was loaded, such as revision or quantization_config; or {_BY_HAND}."
    if "fingerprint" not in note:
        return
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    found = fingerprint(base.requires_grad_(False), getattr(torch, note["dtype"]))
    for parameter in trainable:
        parameter.requires_grad_(True)
    is_quantised = bool(note["quantization_config"])
    if kinds := [kind for kind, text in note["fingerprint"].items() if differs(found.get(kind), text, is_quantised)]:
        raise ValueError(f"{start}: its weights differ in {', '.join(kinds[:4])}. {remedy}")
    is_outdated = "adapter" in note and differs(digest_of(model, "default"), note["adapter"])
    if "outputs" in note and not is_outdated and (error := difference_from(noted_outputs(note), model)):
        raise ValueError(
            f"{start}: its weights agree, but its outputs differ by {error:.1%}. The model was probably changed by "
            f"code of your own, so {_BY_HAND}."
        )


def _load_base(folder: Path, adapter: Any, weights: Mapping[str, Tensor], options: dict[str, Any]) -> Any:
    name, mapping = adapter.base_model_name_or_path, adapter.auto_mapping or {}
    note = mapping.get(NOTE) or {}
    place = ({"revision": adapter.revision} if adapter.revision else {}) | note.get("hub", {})
    if not Path(place.get("cache_dir", "")).is_dir():  # it is on another machine
        del place["cache_dir"]
    options = place | options
    access = {key: value for key, value in options.items() if key in (*HUB_OPTIONS, "trust_remote_code")}
    try:
        source = AutoConfig.from_pretrained(name or "", **access)
    except (OSError, ValueError) as error:
        raise OSError(
            f"The adapter in {folder} was trained on {name!r}, which cannot be loaded. Correct "
            f"`base_model_name_or_path` in its {CONFIG}, or {_BY_HAND}."
        ) from error
    is_told = "load_in_4bit" in options or "quantization_config" in options
    if "fingerprint" not in note:
        _warn_of_an_unchecked_base(folder, is_quantisation_known=bool(note or is_told or stored_format(source)))
    quantises_experts = "quantization_config" not in options
    settings = note.get("quantization_config")
    if settings and not is_told:
        quantises_experts = note["quantised_experts"]
        if settings.get("quant_method") != stored_format(source).get("quant_method"):
            options["quantization_config"] = AutoQuantizationConfig.from_dict(settings)
    kind = getattr(transformers, mapping.get("base_model_class", ""), None)
    if kind is None or not mapping["parent_library"].startswith("transformers."):
        kind = _class_for(source, adapter, weights, name, access)
    options = {"dtype": note.get("dtype"), "attn_implementation": note.get("attention")} | options
    options.setdefault("config", _config_for(kind, source, note, weights))
    return load_as(kind, name, quantises_experts, {key: value for key, value in options.items() if value is not None})


def _warn_of_an_unchecked_base(folder: Path, is_quantisation_known: bool) -> None:
    text = (
        f"The adapter in {folder} holds no fingerprint of its base, so it cannot be checked that the base has the same "
        "weights and config as in training."
    )
    if not is_quantisation_known:
        text += (
            " It also does not say how its base was quantised, so it is merged into the dense weights. If it was "
            "trained with QLoRA, pass load_in_4bit=True or its quantization_config; if not, load_in_4bit=False."
        )
    warnings.warn(text, stacklevel=5)


def _class_for(
    config: PreTrainedConfig, adapter: Any, weights: Mapping[str, Tensor], name: str, access: Mapping[str, Any]
) -> type[PreTrainedModel]:
    """For an adapter that names none. A multimodal checkpoint may have been loaded as its language model alone."""
    if adapter.task_type == "SEQ_CLS" and type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    is_text_alone = config.get_text_config() is not config and not any("language_model" in key for key in weights)
    if is_text_alone and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return named_class(config, name, access)


def _config_for(kind: Any, source: PreTrainedConfig, note: Note, weights: Mapping[str, Tensor]) -> PreTrainedConfig:
    """The config of training, with the checkpoint's own vocabulary and quantisation."""
    config = source if isinstance(source, kind.config_class) else source.get_text_config()
    if "config" in note:
        config = type(config).from_dict(note["config"])
        config.get_text_config().vocab_size = source.get_text_config().vocab_size
    elif heads := [weight for key, weight in weights.items() if key.endswith(".score.weight")]:
        config.num_labels = len(heads[0])
    if stored := stored_format(source):
        config.quantization_config = stored
    return config


def _resize_embeddings(base: PreTrainedModel, weights: Mapping[str, Tensor], note: Note) -> None:
    """PEFT saves the embeddings with an adapter if tokens were added."""
    embeddings, config = input_embeddings(base), note.get("config", {})
    path = next((name for name, module in base.named_modules() if module is embeddings), None)
    own = [key for key in weights if key.startswith(f"base_model.model.{path}.") and key.endswith(".weight")]
    sizes = [len(weights[key]) for key in own if "lora_" not in key]
    noted = (config.get("text_config") or config).get("vocab_size")
    if noted not in (None, base.config.get_text_config().vocab_size):
        sizes.append(noted)
    if sizes and sizes[0] != len(embeddings.weight):
        base.resize_token_embeddings(sizes[0], mean_resizing=False)
