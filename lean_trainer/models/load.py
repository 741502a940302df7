"""`load_model`: `from_pretrained`, except for the step that fills the empty model with its weights."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module, resolve_trust_remote_code
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.quantizers import AutoHfQuantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.utils import find_adapter_config_file

from .. import compat
from ..modules.parts import expert_modules, find_head, input_embeddings, is_4bit, keep_4bit_trainable
from ..ops.tensors import borrowed_randomness
from ..utils import system
from ..utils.distributed import launched_ranks
from ..utils.nf4 import BYTES_PER_WEIGHT, EXPERTS_IMPLEMENTATION, NF4Stack
from .filling import MOST_OF_A_CARD, BriefFilling, Filling, Treatment, prune_cache
from .source import note_source, read_file

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_NOT_OF_THE_CONFIG = ("dtype", "torch_dtype", "quantization_config")
_DEQUANTISED_FORMATS = ("mxfp4", "fp8")


def load_model(
    name_or_path: str | os.PathLike[str], *, load_in_4bit: bool = False, **from_pretrained_kwargs: Any
) -> PreTrainedModel:
    """Load a checkpoint one weight at a time, into the class that it names.

    Weights that stay on the host are mapped from the checkpoint, or from a cache of converted weights, so they take no
    memory until they are read. Weights stored in MXFP4 or FP8 are dequantised. Any other quantisation, a GGUF file and
    a saved adapter are left to `from_pretrained`.

    Args:
        name_or_path: a model on the Hub, or a folder.
        load_in_4bit: quantise the linear layers and the stacked experts with bitsandbytes' NF4. The model goes to the
            GPU if it fits there, and otherwise stays on the host, from where `LeanTrainer` streams it. On several
            ranks it waits on the host until the trainer places or shards it.
        from_pretrained_kwargs: such as `dtype`, `device_map` or `attn_implementation`.
    """
    if not isinstance(load_in_4bit, bool):
        raise ValueError(f"load_in_4bit is {load_in_4bit!r}; use True or False.")
    prune_cache()
    return load_as(None, os.fspath(name_or_path), True, from_pretrained_kwargs | {"load_in_4bit": load_in_4bit})


def load_as(kind: Any, name: str, quantises_experts: bool, given: dict[str, Any]) -> Any:
    """`load_model` into this class, or for None into the one that the checkpoint names."""
    load_in_4bit = given.pop("load_in_4bit", False)
    hub = {key: value for key, value in given.items() if key in HUB_OPTIONS}
    if given.get("gguf_file") or _is_an_adapter(name, hub) or compat.why_lost(compat.LOADING):
        if load_in_4bit:
            given.setdefault("quantization_config", BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"))
        return AutoModelForCausalLM.from_pretrained(name, **given)
    config, options = _config(name, given)
    kind = kind or named_class(config, name, given)
    is_dequantised = stored_format(config).get("quant_method") in _DEQUANTISED_FORMATS
    source = _take_stored_format(config) if is_dequantised and not _asks_to_keep_the_format(config, options) else None
    quantises = _ask_for_4_bits(config, options, load_in_4bit)
    if not quantises and (stored_format(config) or options.get("quantization_config")):
        return kind.from_pretrained(name, config=config, **options)
    worker = _place(kind, config, options) if quantises else None
    treatment = Treatment(quantises, quantises and quantises_experts, worker)
    loader = _loader(kind, partial(Filling, treatment=treatment), source, options.get("key_mapping"))
    try:
        loaded = loader.from_pretrained(name, config=config, **options)
    except SafetensorError:  # while it looked for the dtype, and without the file's name
        for file in sorted(Path(name).glob("*.safetensors")):
            read_file(file)
        raise
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if source is not None:
        delattr(model, compat.WEIGHT_CONVERSIONS)  # or saving would try to quantise it again
    if quantises:
        _finish_4_bits(model, "experts_implementation" in given)
    return loaded


def load_briefly(kind: Any, folder: Path, attention: str) -> tuple[PreTrainedModel, dict[str, Any]]:
    """A model for a few forward passes on the host, which holds only the layer that runs; and the loading's report."""
    options = {"config": kind.config_class.from_pretrained(folder), "attn_implementation": attention}
    with borrowed_randomness(), compat.without_zero3():
        return _loader(kind, BriefFilling, None, None).from_pretrained(folder, output_loading_info=True, **options)


def _is_an_adapter(name: str, hub: dict[str, Any]) -> bool:
    return not Path(name, "config.json").is_file() and find_adapter_config_file(name, **hub) is not None


def _asks_to_keep_the_format(config: PreTrainedConfig, options: dict[str, Any]) -> bool:
    method = getattr(options.get("quantization_config"), "quant_method", None)
    return method == stored_format(config)["quant_method"]


def _config(name: str, given: dict[str, Any]) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The config with the options that set its fields applied, and the options that are left."""
    options = dict(given)
    config = options.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        options.pop("code_revision", None)
        return copy.deepcopy(config), options
    for_config = {key: value for key, value in options.items() if key not in _NOT_OF_THE_CONFIG}
    config, unused = AutoConfig.from_pretrained(config or name, return_unused_kwargs=True, **for_config)
    kept = {"trust_remote_code", *HUB_OPTIONS, *_NOT_OF_THE_CONFIG, *unused}
    return config, {key: value for key, value in options.items() if key in kept}


def named_class(config: PreTrainedConfig, name: str, options: Mapping[str, Any]) -> type[PreTrainedModel]:
    """The checkpoint's own code comes from the same revision and cache as its weights."""
    architecture, classes = (config.architectures or [""])[0], getattr(config, "auto_map", None) or {}
    local = getattr(transformers, architecture, None)
    if local is None or not isinstance(config, local.config_class):
        local = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    named = [auto for auto, path in classes.items() if isinstance(path, str) and path.endswith(f".{architecture}")]
    auto = next((auto for auto in (*named, "AutoModelForCausalLM") if auto in classes), None)
    is_builtin = local is not None and local.__module__.startswith("transformers.")
    if auto and resolve_trust_remote_code(options.get("trust_remote_code"), name, is_builtin, True):
        hub = {key: value for key, value in options.items() if key in (*HUB_OPTIONS, "code_revision")}
        remote = get_class_from_dynamic_module(classes[auto], name, **hub)
        remote.register_for_auto_class(auto)
        return compat.with_generation(remote)
    if local is None:
        raise ValueError(f"{name} names no class that transformers has. Load it with its own class's from_pretrained.")
    return local


def stored_format(config: PreTrainedConfig) -> dict[str, Any]:
    found = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config(decoder=True)))
    stored: Any = next(filter(None, found), {})
    if isinstance(stored, dict):
        return stored
    return stored.to_dict()


def _take_stored_format(config: PreTrainedConfig) -> Any:
    """Make the config describe the dense model. Returns transformers' quantiser that dequantises the checkpoint."""
    stored = stored_format(config)
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    return AutoHfQuantizer.from_config(stored | {"dequantize": True}, pre_quantized=True)


def _ask_for_4_bits(config: PreTrainedConfig, options: dict[str, Any], load_in_4bit: bool) -> bool:
    """Whether the model will be in 4 bits, as it also is if the checkpoint or the caller's own settings say so."""
    stored, given = stored_format(config), options.get("quantization_config")
    is_4bit_already = bool(stored.get("load_in_4bit") or getattr(given, "load_in_4bit", False))
    if load_in_4bit and not is_4bit_already and (stored or given):
        what = (
            f"the checkpoint is quantised with {stored.get('quant_method')}" if stored else "quantization_config is set"
        )
        raise ValueError(f"load_in_4bit=True needs dense, MXFP4 or FP8 weights, but {what}. Leave out load_in_4bit.")
    if load_in_4bit and not is_4bit_already:
        options["quantization_config"] = _OwnSettings(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return load_in_4bit or is_4bit_already


class _OwnSettings(BitsAndBytesConfig):
    """Marks settings whose compute dtype is to be the model's, once that is known."""


def _place(kind: type[PreTrainedModel], config: PreTrainedConfig, options: dict[str, Any]) -> torch.device | None:
    """Keep a 4-bit model on the host if the card is too small, or if several ranks may shard it.

    Returns the card if it is only to do the quantising.
    """
    if not torch.cuda.is_available():
        return None
    card = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    if options.get("device_map") is None and launched_ranks() > 1:
        options["device_map"] = {"": "cpu"}
    if options.get("device_map") is None:
        with torch.device("meta"):
            empty = kind(copy.deepcopy(config))
        ends = {each.weight for each in (input_embeddings(empty), find_head(empty)) if each is not None}
        size = sum(each.numel() * (2 if each in ends else BYTES_PER_WEIGHT) for each in empty.parameters())
        options["device_map"] = {"": card if size <= MOST_OF_A_CARD * system.capacity(card) else "cpu"}
    if options["device_map"] in ("cpu", {"": "cpu"}):
        return card
    return None


def _loader(kind: Any, filling: Callable[..., Filling], source: Any, key_mapping: object) -> Any:
    """A subclass for the one call of `from_pretrained`. The model that it makes is of the class itself."""

    def fill(model: PreTrainedModel, state_dict: object, files: list[str], settings: Any, **other: object) -> object:
        _settle_compute_dtype(model, settings)
        is_offloaded = "disk" in (settings.device_map or {}).values()
        is_elsewhere = is_offloaded or settings.device_mesh is not None or is_deepspeed_zero3_enabled()
        if source is not None and is_elsewhere and settings.hf_quantizer is not None:
            raise ValueError(
                "load_model cannot quantise an FP8 or MXFP4 model that is sharded or offloaded to disk as it loads. "
                "Leave out device_map: LeanTrainer streams the weights that do not fit."
            )
        if source is not None:
            mapping = compat.conversions_of(model, key_mapping, source)
            settings = replace(settings, hf_quantizer=source, weight_mapping=mapping)
        if files:
            note_source(model, Path(files[0]).parent)
        if is_elsewhere or not files or getattr(settings, "disable_mmap", False):
            return getattr(kind, compat.FILL_METHOD)(model, state_dict, files, settings, **other)
        return filling(model, files, settings).run(), None

    members = {"__new__": lambda _, *args, **kwargs: kind(*args, **kwargs), compat.FILL_METHOD: staticmethod(fill)}
    return type(kind.__name__, (kind,), members | {"__module__": kind.__module__, "config_class": kind.config_class})


def _settle_compute_dtype(model: PreTrainedModel, settings: Any) -> None:
    if isinstance(getattr(settings.hf_quantizer, "quantization_config", None), _OwnSettings):
        plain = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=settings.dtype)
        settings.hf_quantizer.quantization_config = model.config.quantization_config = plain
        for layer in filter(is_4bit, model.modules()):
            layer.compute_dtype = settings.dtype


def _finish_4_bits(model: PreTrainedModel, is_implementation_given: bool) -> None:
    keep_4bit_trainable(model)
    experts = [module for module in expert_modules(model) if isinstance(module.down_proj, NF4Stack)]
    if experts:
        model.hf_quantizer.__class__ = QuantiserWithExperts
    if not is_implementation_given:
        for module in experts:
            setattr(module.config, compat.EXPERTS_NAME, EXPERTS_IMPLEMENTATION)


class QuantiserWithExperts(Bnb4BitHfQuantizer):
    """Saves the experts dense, as every loader reads them. `load_model` quantises them to the same values again."""

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        tensors = model.state_dict().items()
        return {name: each.dequantised().cpu() if isinstance(each, NF4Stack) else each for name, each in tensors}, {}
