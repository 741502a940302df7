"""The config files of a merged model, set for serving and readable wherever the source checkpoint's were."""

import copy
import json
from pathlib import Path
from typing import Any, TypeAlias

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.dynamic_module_utils import custom_object_save

from ..chats.template import Template
from ..utils import compat
from .stored import source_folder

Tokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin | None


def write_configs(model: PreTrainedModel, folder: Path, tokenizer: Tokenizer, dtype: torch.dtype, tied: bool) -> None:
    if model.can_generate() and model.generation_config is not None:
        _generation_config(model, tokenizer).to_json_file(folder / "generation_config.json")
    config = _model_config(model, dtype, tied)
    if compat.is_remote_code(model):
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if (source := source_folder(model)) is not None:
        written = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        _add_older_spellings(written, PreTrainedConfig.get_config_dict(source)[0], config)
        (folder / "config.json").write_text(json.dumps(written, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _model_config(model: PreTrainedModel, dtype: torch.dtype, tied: bool) -> PreTrainedConfig:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    for each in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
        vars(each).pop("quantization_config", None)
        each.dtype = dtype
        if getattr(each, "use_cache", None) is False:  # as training leaves it
            each.use_cache = True
        if getattr(each, "tie_word_embeddings", False) and not tied:
            each.tie_word_embeddings = False
    return config


def _generation_config(model: PreTrainedModel, tokenizer: Tokenizer) -> GenerationConfig:
    """With the cache on, and stopping wherever the chat template ends an answer."""
    config = copy.deepcopy(model.generation_config)
    if config.use_cache is False:
        config.use_cache = True
    if getattr(tokenizer, "chat_template", None):
        given = config.eos_token_id
        stops = [given] if isinstance(given, int) else list(given or ())
        if missing := [token for token in Template(tokenizer, {}).stop_tokens() if token not in stops]:
            config.eos_token_id = missing + stops
    return config


def _add_older_spellings(written: dict[str, Any], source: dict[str, Any], config: PreTrainedConfig) -> None:
    """Put back the source's fields that transformers now writes under other names, such as `rope_theta`.

    A loader that knows only the older name would take its default in silence, and compute another model.
    """
    if source.get("model_type") != written.get("model_type"):
        if isinstance(source.get("text_config"), dict):  # only the language model was loaded
            _add_older_spellings(written, source["text_config"], config)
        return
    for name in config.sub_configs:
        if isinstance(written.get(name), dict) and isinstance(source.get(name), dict):
            _add_older_spellings(written[name], source[name], getattr(config, name))
    stale = _stale_rope_fields(source, config)
    for name in source.keys() - written.keys() - stale - {"quantization_config", *config.sub_configs}:
        if name == "torch_dtype":
            written[name] = str(config.dtype).removeprefix("torch.")
        elif name in config.attribute_map or name in vars(config):
            written[name] = getattr(config, name, source[name])
        elif not name.startswith("_"):
            written[name] = source[name]


def _stale_rope_fields(source: dict[str, Any], config: PreTrainedConfig) -> set[str]:
    """The source's fields about RoPE, if the user has changed it since loading."""
    names = {name for name in source if "rope" in name or "rotary" in name}
    if not names:
        return names
    loaded = type(config).from_dict(copy.deepcopy(source))
    unchanged = getattr(loaded, "rope_parameters", None) == getattr(config, "rope_parameters", None)
    return set() if unchanged else names
