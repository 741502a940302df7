"""For an estimate: what would leave a device that is too small, in which order, and what that would cost a step."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..memory.footprint import Footprint
from ..memory.layer_scope import Layers
from ..memory.movers import Copier, Mapper, slice_bytes
from ..memory.parking import Movable, is_movable, stepping_bytes
from ..memory.tiers import trains_little
from ..memory.traffic import Traffic
from ..modules.parts import find_head, input_embeddings
from ..planning.policy import HEADROOM
from ..utils.nf4 import BYTES_PER_WEIGHT


@dataclass(frozen=True, repr=False)
class Streaming:
    """The bytes that wait in `host` memory and on `disk`.

    A step of one pack has `moved` bytes to and from the device and `written` some to disk, which takes `seconds`.
    The computation of `tokens` takes as long.
    """

    host: int
    disk: int
    seconds: float
    moved: int = 0
    written: int = 0
    tokens: int = 0
    _text: str = field(default="Nothing has to leave the device.", compare=False)

    @staticmethod
    def of(traffic: Traffic, parameters: int, device: torch.device) -> "Streaming":
        kinds = traffic.frozen, traffic.trained, traffic.gradients, traffic.state
        host, disk = map(sum, zip(*kinds, strict=True))
        if not host + disk:
            return Streaming(0, 0, 0.0)
        tokens = traffic.tokens_to_hide(parameters, device)
        text = f"Off the device are {traffic.places()}. With one pack, {traffic.cost()}."
        text += f" Give a step about {tokens:,} tokens or more, or the moves will dominate."
        return Streaming(host, disk, traffic.seconds, traffic.moved, traffic.written, tokens, text)

    def __repr__(self) -> str:
        return self._text


class Leaving(NamedTuple):
    """The bytes that may leave the device. Those of the weights are less the ones that have to be on it at once."""

    frozen: int = 0
    trained: int = 0
    movable: Movable = Movable(0, 0, 0)
    stepping: int = 0  # once the optimizer has left
    ranks: int = 1  # on the machine
    buckets: int = 0  # DDP's copy of the gradients that may leave

    def copies(self, kind: str) -> int:
        """The ranks share the frozen weights, and each has its own of all the rest."""
        return 1 if kind == "frozen" else self.ranks

    def moved(
        self, fixed: Footprint, step: float, offloaded: int, device: int, elsewhere: float
    ) -> tuple[Counter[str], float]:
        """The bytes of each kind that leave as `Tiers` would move them, and those that the device then still lacks.

        A `step` has that many bytes on the device, beside the `offloaded` ones. What has no room `elsewhere` stays.
        """
        moved = Counter[str]()
        step += max(0, offloaded - elsewhere / self.ranks)
        missing, room = fixed.total + step * HEADROOM - device, max(0, elsewhere - offloaded * self.ranks)
        order = ["state", "gradients", "frozen"]
        for kind in [*(order[-1:] + order[:-1] if trains_little(fixed) else order), "trained"]:
            if missing <= 0 or (kind == "trained" and not moved["gradients"]):
                break
            if kind == "state":
                size = relief = self.movable.state
            elif kind == "gradients":
                size, relief = self.movable.sums, self.movable.gradients + self.buckets
            else:  # the layers leave one by one
                size = relief = int(min(getattr(self, kind), math.ceil(missing), room / self.copies(kind)))
            size *= self.copies(kind)
            if not relief or size > room or (kind == "gradients" and moved["state"] < self.movable.state):
                continue
            if kind in ("state", "gradients") and self.stepping > step:
                missing, step = missing + (self.stepping - step) * HEADROOM, self.stepping
            moved[kind], missing, room = size // self.copies(kind), missing - relief, room - size
        return moved, missing


def leaving_of(model: nn.Module, optim: str, device: torch.device, quantised: bool, allowed: set[str]) -> Leaving:
    def size(weight: Tensor) -> float:
        return weight.numel() * (BYTES_PER_WEIGHT if quantised else weight.itemsize)

    layers = Layers(model).all if "checkpointing" in allowed else []
    matrices = [[each for each in layer.parameters() if each.ndim > 1] for layer in layers]
    ends: set[Any] = {each.weight for each in (input_embeddings(model), find_head(model)) if each is not None}
    in_flight = (Mapper if device.type == "cpu" else Copier).layers_in_flight
    leaving = Leaving()
    frozen = [sum(size(each) for each in own if not each.requires_grad) for own in matrices]
    if "stream_weights" in allowed and any(frozen):
        held = in_flight * max(frozen) + 2 * slice_bytes(device)
        leaving = Leaving(max(0, int(sum(frozen) + sum(each.nbytes for each in ends) - held)))
    if "offload_optimizer" not in allowed:
        return leaving
    trained = [sum(each.nbytes for each in filter(is_movable, own)) for own in matrices]
    return leaving._replace(
        trained=max(0, sum(trained) - in_flight * max(trained, default=0)),
        movable=Movable.of(model, optim, device),
        stepping=stepping_bytes(model, optim, device, is_parked=True),
    )
