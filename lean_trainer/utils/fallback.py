"""How code deep inside a step says that a saving cannot be used, so that the step is run again without it."""

import functools
from collections.abc import Callable
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from .autograd import Context


class Switch(StrEnum):
    """The savings that come with the package. A value names its field in LeanConfig and its row in the plan."""

    FUSED_LOSS = "fused_loss"
    FUSED_LORA = "fused_lora"
    FUSED_LAYERS = "fused_layers"
    FUSED_EXPERTS = "fused_experts"
    CHECKPOINTING = "checkpointing"
    OFFLOAD = "offload"
    TILE_MLP = "tile_mlp"
    REGROUP = "regroup"
    SHARE_PREFIXES = "share_prefixes"
    UNPAD = "unpad"


class Fallback(RuntimeError):
    """The named savings would give a wrong result here. The step switches them off and repeats the work."""

    def __init__(self, savings: tuple[str, ...], reason: str) -> None:
        remedy = ", ".join("offload='off'" if name == Switch.OFFLOAD else f"{name}=False" for name in savings)
        super().__init__(f"This step cannot use {' or '.join(savings)}, because {reason}. Use LeanConfig({remedy}).")
        self.savings, self.reason = savings, reason


def first_order(*savings: Switch) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Marks a backward that builds no graph. torch's `once_differentiable` can drop the second derivative silently."""

    def decorate(backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def checked(ctx: Context, *gradients: Tensor) -> Any:
            if torch.is_grad_enabled():
                raise Fallback(savings, "the loss differentiates a gradient (create_graph=True)")
            return backward(ctx, *gradients)

        return checked

    return decorate
