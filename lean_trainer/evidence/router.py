"""The probe of a router loss: is the model's loss its cross-entropy plus a coefficient times the usual balancing loss?

The model is handed router logits that are far from balanced. Each number that may be the coefficient gets a large value
of its own, so the loss shows exactly which of them is read.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from ..core import MicroBatches, RouterLoss
from ..loss.router import balancing_loss, replacing_router_logits
from ..utils.fallback import Fallback
from ..utils.model import find_backbone, text_config, without_peft
from ..utils.patch import swap

_BOUND = 1e-4

ExtraTerm = Callable[[AbstractContextManager[None]], float | None]  # of the loss, from a forward in that context


def probe_router_loss(model: nn.Module, mask: Tensor, extra_term: ExtraTerm) -> RouterLoss | None:
    backbone, config = find_backbone(model), text_config(model)
    chosen = getattr(config, "num_experts_per_tok", None)
    if backbone is None or not isinstance(chosen, int):
        return None
    owners = {id(each): each for each in (without_peft(model), without_peft(model).config, config)}.values()
    places = [(owner, name) for owner in owners for name, value in vars(owner).items() if _is_coefficient(name, value)]
    values = [64.0 * 2**index for index in range(len(places))]
    given: list[Tensor] = []
    with ExitStack() as stack:
        for place, value in zip(places, values, strict=True):
            stack.enter_context(swap(*place, value))
        extra = extra_term(replacing_router_logits(backbone, partial(_unbalanced, given)))
    try:
        expected = float(balancing_loss(given, chosen, MicroBatches(mask.reshape(1, -1), mask.new_ones(1))))
    except (Fallback, RuntimeError):  # its routers' outputs are something else
        return None
    for place, value in zip(places, values, strict=True):
        if extra and abs(extra - value * expected) <= _BOUND * extra:
            return RouterLoss(backbone, chosen, partial(getattr, *place))
    return None


def _is_coefficient(name: str, value: object) -> bool:
    return type(value) in (int, float) and "coef" in name


def _unbalanced(given: list[Tensor], logits: Sequence[Tensor]) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    for each in logits:
        leaning = torch.randn(each.shape[-1], generator=generator, device="cpu")
        given.append((torch.randn(each.shape, generator=generator, device="cpu") + leaning).to(each.device) * 2)
    return tuple(given)
