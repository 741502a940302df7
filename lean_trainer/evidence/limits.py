"""What a short probe cannot see, read from the config: terms that only training adds, and effects of length."""

from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ..core import Capabilities
from ..utils.model import configs, text_config
from ..utils.walk import all_buffers

ROUTER_LOSS = "the router loss depends on which sequences share a batch"


def with_limits(found: Capabilities, model: nn.Module) -> Capabilities:
    config = text_config(model)
    if config is None:
        return found
    if getattr(config, "z_loss_coefficient", 0):
        found = replace(found, extra_terms="the z-loss averages over padding", loss_reads_padding=True)
    elif any(getattr(each, "output_router_logits", False) for each in configs(model)):
        found = replace(found, extra_terms=ROUTER_LOSS)
    if any(name.endswith("attn_chunk_length") for name in vars(config)):
        found = replace(found, no_splitting="this model trains only on widths that its attention chunks divide")
    if getattr(config, "attention_chunk_size", None):
        found = replace(found, no_packing="attention is chunked")

    positions = getattr(config, "max_position_embeddings", None)
    positions = positions if isinstance(positions, int) and positions > 0 else None
    ropes = _rope_settings(config)
    switches = [
        (rope.get("original_max_position_embeddings") if rope["rope_type"] == "longrope" else None) or positions or 0
        for rope in ropes
        if rope["rope_type"] == "longrope" or "dynamic" in rope["rope_type"]
    ]
    lengths = [rope.get("original_max_position_embeddings") for rope in ropes]
    if not ropes or any(positions in buffer.shape for buffer in all_buffers(model)):
        lengths.append(positions)
    if getattr(config, "attn_temperature_tuning", False):  # it goes by the index in the batch, not by the position
        lengths.append(config.floor_scale - 1)
        switches.append(config.floor_scale - 1)
    return replace(found, widest=min(switches, default=None), longest_pack=min(filter(None, lengths), default=None))


def _rope_settings(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """One for the model, or one for each kind of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [each for each in (settings, *settings.values()) if isinstance(each, dict) and "rope_type" in each]
