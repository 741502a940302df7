"""How far a pack is worth growing.

The host takes about the same time to launch a layer whatever the pack's size. Once the card needs longer than that for
the layer's matmuls, more tokens buy no time and only cost memory. So a large model gets smaller packs than a small one.
"""

from collections.abc import Sequence

import torch
from torch import nn

from ..utils.quantised import is_quantised
from ..utils.walk import all_parameters

_ON_A_CPU = 768
_FEWEST, MOST_TOKENS, _STEP = 1024, 8192, 512
_FEWEST_WITH_WEIGHT_PASSES = 4096
# Tokens times a layer's parameters at which an A100 needs one and a half times as long for a layer as the host does.
_WORK_ON_AN_A100 = 3.3e11
_BANDWIDTH_OF_AN_A100 = 1.555e12


def pack_tokens(layers: Sequence[nn.Module], device: torch.device, quantised: bool = False) -> int:
    """The tokens at which a pass through these decoder layers is as efficient as it gets."""
    weights = [weight for layer in layers for weight in all_parameters(layer)]
    has_experts = any(weight.ndim == 3 and min(weight.shape) > 1 for weight in weights)  # each gets few of the tokens
    if device.type == "cpu":
        return _FEWEST_WITH_WEIGHT_PASSES if has_experts else _ON_A_CPU
    size = sum(getattr(weight, "ds_numel", weight.numel()) for weight in weights) / max(len(layers), 1)
    if has_experts or not size:
        return MOST_TOKENS
    # Dequantising a weight, or adding to its gradient, costs the same for every pack.
    passes = sum(weight.numel() for weight in weights if weight.requires_grad or is_quantised(weight))
    fewest = _FEWEST_WITH_WEIGHT_PASSES if quantised or passes > size * len(layers) / 2 else _FEWEST
    tokens = _WORK_ON_AN_A100 * _speed(device) / size
    return min(MOST_TOKENS, max(fewest, round(tokens / _STEP) * _STEP))


def _speed(device: torch.device) -> float:
    """The card's speed as a multiple of an A100's. Its bandwidth stands for that, as torch reports no matmul rate."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return 1.0
    card = torch.cuda.get_device_properties(device)
    bandwidth = 2e3 * getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0) / 8
    return bandwidth / _BANDWIDTH_OF_AN_A100 or 1.0
