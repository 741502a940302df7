"""How code deep inside a step says that a saving cannot be used."""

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
    """The named savings would give a wrong result here. The step is repeated without them, or else the run stops."""

    def __init__(self, savings: tuple[str, ...], reason: str) -> None:
        settings = ", ".join("offload='off'" if name == Switch.OFFLOAD else f"{name}=False" for name in savings)
        self.savings, self.reason, self.remedy = savings, reason, f"LeanConfig({settings})"
        super().__init__(f"This step cannot use {' or '.join(savings)}, because {reason}. Use {self.remedy}.")


EXTRA_TERMS = Fallback((Switch.REGROUP,), "the model's loss is more than a mean over tokens")
ACTING_HOOK = Fallback((Switch.REGROUP, Switch.UNPAD), "a forward hook has begun to change tensors")
READS_PADDING = Fallback((Switch.UNPAD,), "the objective reads padded positions")
READS_INSIDE = Fallback((Switch.UNPAD,), "the objective uses the layers' own tensors or their key-value cache")
ODD_OUTPUT = Fallback((Switch.UNPAD,), "an output of the backbone does not have one row for each position")
SHARES_RANDOMNESS = Fallback((Switch.SHARE_PREFIXES,), "the model draws random numbers, which each sequence needs anew")
DIFFERS_AT_REAL_SIZE = Fallback(
    (Switch.REGROUP, Switch.UNPAD), "code from outside the known libraries changes its result at the real length"
)
FUSED_IN_LAYERS = Switch.FUSED_LORA, Switch.FUSED_LAYERS, Switch.FUSED_EXPERTS
SECOND_ORDER = Fallback((*FUSED_IN_LAYERS, Switch.UNPAD), "the loss differentiates a gradient (create_graph=True)")
# A step's checks report only these, so that ranks can tell each other which they have found.
FINDINGS = (
    EXTRA_TERMS,
    ACTING_HOOK,
    READS_PADDING,
    READS_INSIDE,
    ODD_OUTPUT,
    SHARES_RANDOMNESS,
    SECOND_ORDER,
    DIFFERS_AT_REAL_SIZE,
)


def first_order(*savings: Switch) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Marks a backward that builds no graph. torch's `once_differentiable` can drop the second derivative silently."""

    def decorate(backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def checked(ctx: Context, *gradients: Tensor) -> Any:
            if torch.is_grad_enabled():
                raise Fallback(savings, SECOND_ORDER.reason)
            return backward(ctx, *gradients)

        return checked

    return decorate
