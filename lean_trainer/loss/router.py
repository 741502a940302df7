"""The routers' load-balancing loss for each of the micro-batches in one pack.

That loss is a product of two means over one micro-batch's tokens, so it cannot be taken over the pack. The router
logits are therefore taken from the backbone before the model sees them, and each micro-batch's means from those.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ..core import MicroBatches, RouterLoss
from ..modules.forwards import own_forward, swap_forward
from ..ops.tensors import autocast
from ..saving import Fallback, Switch

NOT_BALANCED_BY_THE_MODEL = {"output_router_logits": False}


@contextmanager
def replacing_router_logits(backbone: nn.Module, replace: Callable[[Sequence[Tensor]], object]) -> Iterator[None]:
    """The backbone returns its router logits whatever the model asks, and the model gets what `replace` returns."""
    stock = own_forward(backbone)

    def forward(*args: object, **kwargs: object) -> ModelOutput:
        outputs = stock(*args, **kwargs | {"output_router_logits": True})
        return type(outputs)(**dict(outputs) | {"router_logits": replace(outputs.get("router_logits") or ())})

    with swap_forward(backbone, forward):
        yield


@contextmanager
def taking_router_logits(router: RouterLoss) -> Iterator[list[Tensor]]:
    taken: list[Tensor] = []
    with replacing_router_logits(router.backbone, taken.extend):
        yield taken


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
