"""The files that go with an exported model's weights: its configs, its tokenizer and whatever else its loaders read.

Older fields
    The fields of a checkpoint's config that transformers now writes under other names, such as `rope_theta`. A loader
    that knows only the older name would take its default in silence, and compute another model. So an export keeps
    them. Which settings an older field stands for is found by reading the config with it and without it.

The config files of a merged model, set for serving and readable wherever the source checkpoint's were.
"""

import copy
import json
import re
import shutil
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeAlias

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import (
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.dynamic_module_utils import custom_object_save

from .. import compat
from ..data.template import Template
from ..modules.parts import own_class
from .source import downloaded, files_of, provenance_of, source_config

_WEIGHT_FILE = re.compile(r"(adapter_model|model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_VOCABULARIES = ["*.model", "tokenizer.model.v*", "*.tiktoken", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"]
# These repeat what a tokenizer holds, so the base's copies could contradict the trained one.
_TOKEN_LISTS = ["special_tokens_map.json", "added_tokens.json"]
_TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json", *_TOKEN_LISTS]
_OTHERS = ["*processor_config.json"]
PATTERNS = ["config.json", *_VOCABULARIES, *_TOKENIZER, *_OTHERS, "*.py"]
Fields = dict[str, Any]
Settings = dict[tuple[object, ...], object]  # each value of a config by its path, such as (rope_parameters, rope_theta)
_ABSENT = object()
Tokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin | None


def is_a_weight_file(name: str) -> bool:
    return bool(_WEIGHT_FILE.fullmatch(name))


def is_a_models_file(name: str) -> bool:
    """Whether a loader would take this file for a part of the model beside it."""
    own = ["config.json", "generation_config.json", *_VOCABULARIES, *_TOKENIZER, *_OTHERS]
    return is_a_weight_file(name) or any(fnmatch(name, pattern) for pattern in own)


def tokenizer_in(folder: Path | None, trust_remote_code: bool | None) -> Any:
    """None if the folder has none."""
    for file, loader in (("processor_config.json", AutoProcessor), ("tokenizer_config.json", AutoTokenizer)):
        if folder is not None and (folder / file).is_file():
            return loader.from_pretrained(folder, trust_remote_code=trust_remote_code)
    return None


def complete_source(model: PreTrainedModel) -> Path | None:
    """The folder of the model's checkpoint, with the small files that loading it did not fetch."""
    known = provenance_of(model)
    if not known.is_complete:
        known.folder, known.is_complete = downloaded(model.name_or_path, known.folder, PATTERNS), True
    return known.folder


def write_companions(folder: Path, source: Path | None, tokenizer: Any) -> None:
    """Save the tokenizer, and add the files that it does not write from where it and the model came from."""
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        words = getattr(tokenizer, "tokenizer", tokenizer)
        origin = _origin_of(words, source)
        _copy(origin, folder, _VOCABULARIES)
        if origin is not None:
            _write_token_lists(folder, origin, words)
    _copy(source, folder, _OTHERS)
    configs = folder.glob("*config.json")
    if any("auto_map" in json.loads(file.read_text(encoding="utf-8")) for file in configs):
        _copy(source, folder, ["*.py"])


def _origin_of(tokenizer: Any, source: Path | None) -> Path | None:
    """A folder with the tokenizer's own files. A checkpoint of Trainer's may lack those that the base's folder has."""
    name = tokenizer.name_or_path
    own = Path(name) if name and Path(name).is_dir() else next((file.parent for file in files_of(tokenizer)), None)
    if own != source:
        own = downloaded(name, own, _VOCABULARIES + _TOKEN_LISTS)
    if own is not None and any(next(own.glob(pattern), None) for pattern in _VOCABULARIES):
        return own
    if source is None or not any(next(source.glob(pattern), None) for pattern in _VOCABULARIES):
        return own
    try:
        theirs = AutoTokenizer.from_pretrained(source, trust_remote_code=False).get_vocab()
    except (OSError, ValueError, ImportError):
        return own
    ours, added = tokenizer.get_vocab(), set(tokenizer.get_added_vocab().values())
    if all(ours.get(token) == at or at in added for token, at in theirs.items()):
        return source
    return own


def _copy(source: Path | None, folder: Path, patterns: list[str]) -> None:
    if source is not None:
        for file in (file for pattern in patterns for file in source.glob(pattern)):
            if file.is_file() and not (folder / file.name).exists():
                shutil.copyfile(file, folder / file.name)


def _write_token_lists(folder: Path, origin: Path, tokenizer: Any) -> None:
    """A loader that reads a SentencePiece model, as Ollama does, learns of further tokens only from these."""
    added = {token: at for token, at in tokenizer.get_added_vocab().items() if at >= tokenizer.vocab_size}
    if added and ((origin / "added_tokens.json").is_file() or (folder / "tokenizer.model").is_file()):
        (folder / "added_tokens.json").write_text(json.dumps(added, indent=2), encoding="utf-8")
    if (origin / "special_tokens_map.json").is_file():
        named = dict(tokenizer.special_tokens_map)
        others = [token for token in tokenizer.all_special_tokens if token not in named.values()]
        fields = named | ({"additional_special_tokens": others} if others else {})
        (folder / "special_tokens_map.json").write_text(json.dumps(fields, indent=2), encoding="utf-8")


def write_chat_template(folder: Path, template: str) -> None:
    """transformers prefers this file to any template in the tokenizer's config."""
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def add_older_fields(written: Fields, source: Fields, config: PreTrainedConfig) -> None:
    """Add to `written`, which is `config` as it is saved, the fields that only the `source` checkpoint has."""
    if source.get("model_type") != written.get("model_type"):
        if isinstance(source.get("text_config"), dict):  # only the language model was loaded
            add_older_fields(written, source["text_config"], config)
        return
    for name in config.sub_configs:
        if isinstance(written.get(name), dict) and isinstance(source.get(name), dict):
            add_older_fields(written[name], source[name], getattr(config, name))
    older: Fields = {}
    for name in source.keys() - written.keys() - {"quantization_config", *config.sub_configs}:
        if name == "torch_dtype":
            older[name] = str(config.dtype).removeprefix("torch.")
        elif name in config.attribute_map or name in vars(config):
            older[name] = getattr(config, name, source[name])
        elif not name.startswith("_"):
            older |= _up_to_date(name, source, written, type(config))
    written |= older


def add_older_rope(written: Fields) -> None:
    """For a checkpoint that cannot be found: the older fields whose loss would matter most."""
    for fields in (written, written.get("text_config") or {}):
        rope = dict(fields.get("rope_parameters") or {})
        if "rope_theta" in rope:
            fields["rope_theta"] = rope.pop("rope_theta")
            if rope.get("rope_type", "default") != "default":
                fields["rope_scaling"] = fields["rope_parameters"]


def _up_to_date(name: str, source: Fields, written: Fields, kind: type[PreTrainedConfig]) -> Fields:
    """The field as it was, or with the new value of the one setting that it names, or else nothing."""
    value = source[name]
    loaded, now = _read(kind, source), _read(kind, written)
    without = _read(kind, {key: each for key, each in source.items() if key != name}) or loaded
    overridden = _differing(now, _read(kind, written | {name: value}))
    settings = _differing(loaded, without) | overridden
    if not settings & _differing(loaded, now):
        return {name: value}
    path = settings.pop()
    is_only_renamed = not settings and loaded.get(path, _ABSENT) == value and path in now
    if not is_only_renamed:
        return {}
    return {name: now[path]}


def _read(kind: type[PreTrainedConfig], fields: Fields) -> Settings:
    """Empty if transformers refuses these fields."""
    try:
        return _flat(kind.from_dict(copy.deepcopy(fields)).to_dict())
    except (KeyError, TypeError, ValueError, StrictDataclassError):
        return {}


def _flat(fields: Mapping[Any, object]) -> Settings:
    settings: Settings = {}
    for key, value in fields.items():
        if isinstance(value, Mapping):
            settings |= {(key, *path): each for path, each in _flat(value).items()}
        else:
            settings[key,] = value
    return settings


def _differing(one: Settings, other: Settings) -> set[tuple[object, ...]]:
    return {path for path in one.keys() | other.keys() if one.get(path, _ABSENT) != other.get(path, _ABSENT)}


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
    """The generation config, with the cache on, and stopping wherever the chat template ends an answer."""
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
