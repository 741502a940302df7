"""The routers' load-balancing loss for each of the micro-batches in one pack.

That loss is a product of two means over one micro-batch's tokens, so it cannot be taken over the pack. The runner
therefore takes the router logits from the backbone before the model sees them, and each micro-batch's means come from
those.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ..core import MicroBatches, Routed
from ..ops.tensors import autocast
from ..saving import Fallback, Switch

ASKING_FOR_ROUTER_LOGITS = {"output_router_logits": True}
NOT_BALANCED_BY_THE_MODEL = {"output_router_logits": False}


def router_loss_of(pack: Routed) -> Tensor:
    """The balancing loss, after a forward of the pack with `NOT_BALANCED_BY_THE_MODEL`."""
    logits = pack.router_logits.copy()
    pack.router_logits.clear()
    return balancing_loss(logits, pack.router.chosen, pack.micro_batches)


def with_router_logits(outputs: ModelOutput, logits: Sequence[Tensor] | None) -> ModelOutput:
    return type(outputs)(**dict(outputs) | {"router_logits": logits})


def balancing_loss(logits: Sequence[Tensor], chosen: int, parts: MicroBatches) -> Tensor:
    """The Switch Transformer's loss of each micro-batch, averaged by their targets. Each layer chooses `chosen`."""
    counts = parts.counts.float()
    if not logits:
        return counts.new_zeros(())
    if any(each.shape != (counts.shape[1], logits[0].shape[-1]) for each in logits):
        raise Fallback((Switch.REGROUP,), "the router logits do not have one row for each position")
    probabilities = torch.stack([each.to(counts.device) for each in logits]).softmax(-1)
    choices = probabilities.topk(chosen).indices.transpose(0, 1).flatten(1)
    routed = counts.new_zeros(probabilities.shape[1:]).scatter_add_(1, choices, counts.new_ones(()).expand_as(choices))
    with autocast(counts.device, None):
        means = counts / (counts.sum(1, keepdim=True) * len(logits))
        losses = ((means @ routed) * (means @ probabilities.sum(0, dtype=torch.float32))).sum(1) * routed.shape[1]
    return (losses * parts.targets).sum() / parts.targets.sum().clamp(min=1)
