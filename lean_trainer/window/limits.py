"""What a short probe cannot see, read from the config: terms that only training adds, and effects of length."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ..models import configs, text_config


@dataclass(frozen=True)
class Limits:
    keep_whole: str | None = None  # why no batch may be re-cut
    no_packing: str | None = None
    widest: int | None = None  # a batch wider than this gets other results from the model, so it stays whole
    longest_pack: int | None = None  # for tables and scalings that go by the index in the piece


def read_limits(model: nn.Module) -> Limits:
    config = text_config(model)
    if config is None:
        return Limits()
    keep_whole = None
    if any(getattr(each, "output_router_logits", False) for each in configs(model)):
        keep_whole = "the router loss depends on which rows share a batch"
    elif getattr(config, "z_loss_coefficient", 0):
        keep_whole = "the z-loss averages over padding"
    elif any(name.endswith("attn_chunk_length") for name in vars(config)):
        keep_whole = "this model trains only on widths that its attention chunks divide"
    no_packing = "attention is chunked" if getattr(config, "attention_chunk_size", None) else None

    positions = getattr(config, "max_position_embeddings", None)
    positions = positions if isinstance(positions, int) and positions > 0 else None
    ropes = _rope_settings(config)
    original = [
        rope["original_max_position_embeddings"] for rope in ropes if "original_max_position_embeddings" in rope
    ]
    switches = [
        (rope.get("original_max_position_embeddings") if rope["rope_type"] == "longrope" else None) or positions or 0
        for rope in ropes
        if rope["rope_type"] == "longrope" or "dynamic" in rope["rope_type"]
    ]
    return Limits(
        keep_whole, no_packing, min(switches, default=None), min(filter(None, [positions, *original]), default=None)
    )


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    """One for the model, or one for each kind of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [each for each in (settings, *settings.values()) if isinstance(each, dict) and "rope_type" in each]
