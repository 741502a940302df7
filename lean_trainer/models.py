"""What can be read off a model without running it."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from .loss.heads import find_head


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_causal_lm(model: nn.Module) -> bool:
    """Whether it has a language-model head, and is neither an encoder-decoder nor a masked LM."""
    model = without_peft(model)
    if find_head(model) is None or getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    names = {kind.__name__ for kind in type(model).__mro__}
    if names & set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()):
        return True
    return not names & set(MODEL_FOR_MASKED_LM_MAPPING_NAMES.values()) and not type(model).__name__.endswith("Training")


def text_config(model: nn.Module) -> Any:
    """The language model's config; None for a model that has none."""
    model = without_peft(model)
    return model.config.get_text_config() if isinstance(model, PreTrainedModel) else None


def configs(model: nn.Module) -> Iterator[Any]:
    """Each config object that a module of this model reads."""
    found = {id(config): config for module in model.modules() if (config := vars(module).get("config")) is not None}
    return (config for config in found.values() if hasattr(config, "_attn_implementation"))


def input_embeddings(model: Any) -> Any:
    try:
        return model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)


def input_vocab(model: nn.Module) -> int | None:
    size = getattr(text_config(model), "vocab_size", None)
    return size or getattr(input_embeddings(model), "num_embeddings", None)


def feeds_prefix_through_cache(model: nn.Module) -> bool:
    """Prefix tuning reaches the layers in the key-value cache, which a checkpointed layer drops."""
    kind = getattr(getattr(model, "active_peft_config", None), "peft_type", None)
    return kind in ("PREFIX_TUNING", "CARTRIDGE")
