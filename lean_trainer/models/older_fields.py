"""The fields of a checkpoint's config that transformers now writes under other names, such as `rope_theta`.

A loader that knows only the older name would take its default in silence, and compute another model. So an export keeps
them. Which settings an older field stands for is found by reading the config with it and without it.
"""

import copy
from collections.abc import Mapping
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

Fields = dict[str, Any]
Settings = dict[tuple[object, ...], object]  # each value of a config by its path, such as (rope_parameters, rope_theta)

_ABSENT = object()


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
    return {name: now[path]} if is_only_renamed else {}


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
