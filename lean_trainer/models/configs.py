"""The config files of a merged model, set for serving and readable wherever the source checkpoint's were."""

import copy
import json
from pathlib import Path
from typing import TypeAlias

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.dynamic_module_utils import custom_object_save

from ..chats.template import Template
from ..utils import compat
from .note import own_class
from .older_fields import add_older_fields, add_older_rope
from .source import provenance_of, source_config

Tokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin | None


def write_configs(model: PreTrainedModel, folder: Path, tokenizer: Tokenizer, dtype: torch.dtype, tied: bool) -> None:
    if model.can_generate() and model.generation_config is not None:
        _generation_config(model, tokenizer).to_json_file(folder / "generation_config.json")
    config = _model_config(model, dtype, tied)
    if compat.is_remote_code(model):
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    written = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if (source := source_config(provenance_of(model).folder)) is not None:
        add_older_fields(written, source, config)
    elif model.name_or_path:
        add_older_rope(written)
    (folder / "config.json").write_text(json.dumps(written, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _model_config(model: PreTrainedModel, dtype: torch.dtype, tied: bool) -> PreTrainedConfig:
    config = copy.deepcopy(model.config)
    config.architectures = [own_class(model).__name__]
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
    template = provenance_of(model).chat_template
    if tokenizer is not None and (template or tokenizer.chat_template):
        given = config.eos_token_id
        stops = [given] if isinstance(given, int) else list(given or ())
        ends = Template(tokenizer, {"chat_template": template}).stop_tokens()
        if missing := [token for token in ends if token not in stops]:
            config.eos_token_id = missing + stops
    return config
