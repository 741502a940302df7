"""What can be read off a model without running it."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import ModelOutput

from . import compat
from .walk import all_modules


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def find_head(model: nn.Module) -> nn.Module | None:
    """The module that makes the logits: the active copy, where PEFT keeps the head in `modules_to_save`."""
    getter = getattr(model, "get_output_embeddings", None)
    head: Any = (getter() if getter else None) or getattr(model, "lm_head", None)
    copies = getattr(head, "modules_to_save", None)
    if isinstance(copies, nn.ModuleDict) and not head.disable_adapters:
        head = next((copies[name] for name in head.active_adapters if name in copies), head)
    return head if isinstance(head, nn.Module) else None


def find_backbone(model: nn.Module) -> nn.Module | None:
    """The decoder that turns token ids or their embeddings into hidden states. Of a VLM, its language model."""
    outermost = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if outermost is None or outermost.config.is_encoder_decoder:
        return None
    backbone = outermost.get_decoder()
    while find_head(backbone) is not None and backbone is not getattr(backbone, "base_model", backbone):
        backbone = backbone.base_model
    takes = inspect.signature(type(backbone).forward).parameters
    return backbone if find_head(backbone) is None and {"input_ids", "attention_mask"} <= takes.keys() else None


def lora_layers(model: nn.Module) -> list[Any]:
    peft = sys.modules.get("peft.tuners.lora.layer")
    return [module for module in all_modules(model) if peft and isinstance(module, peft.LoraLayer)]


def is_experts(module: nn.Module) -> bool:
    """Whether it uses transformers' experts interface, which sets these flags."""
    return {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys()


def expert_modules(model: nn.Module) -> list[Any]:
    return list(filter(is_experts, all_modules(model)))


def stack_names(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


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
    found = {id(config): config for module in all_modules(model) if (config := vars(module).get("config")) is not None}
    return (config for config in found.values() if compat.attention_name(config))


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


def logits_of(outputs: ModelOutput, has_loss: bool) -> Tensor:
    if isinstance(outputs, dict):
        return outputs["logits"]
    return outputs[int(has_loss)] if isinstance(outputs, tuple | list) else outputs


def loss_of(outputs: ModelOutput) -> Tensor:
    return outputs["loss"] if isinstance(outputs, dict) else outputs[0]


def placeholder_tokens(model: nn.Module) -> set[int]:
    """The ids that stand for an image, a video or audio in a multimodal model's input."""
    config = getattr(without_peft(model), "config", None)
    names = (f"{kind}_token_{suffix}" for kind in ("image", "video", "audio") for suffix in ("id", "index"))
    return {token for name in names if isinstance(token := getattr(config, name, None), int)}
