"""Summing many packs' half-precision gradients in fp32, off the device, so that it takes none of the device's memory.

Each addition in bf16 or fp16 rounds. A step that has many more packs than Trainer has micro-batches would so lose more
than Trainer's step does. Every few packs the gradients move to sums in the store, and come back for the last pack.
A rank sums its own shard of a sharded gradient.
"""

from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from ..memory.gradients import Sum
from ..memory.movers import mover_for
from ..memory.parking import is_movable
from ..modules.sharding import is_shard, local_part
from .run import Run

_PACKS_AT_A_TIME = 4


class WideSums:
    def __init__(self, run: Run, packs: int, micro_batches: int) -> None:
        self.run, self.packs, self.period = run, packs, max(_PACKS_AT_A_TIME, micro_batches)
        self.sums: dict[Tensor, Sum] = {}
        self.weights: list[Tensor] = []
        if packs > 2 * self.period and run.context.may_discard_gradients:
            trained = [each for each in run.known.subject.model.parameters() if each.requires_grad and each.numel()]
            if run.context.parking.holds_gradients:  # those are summed in fp32 already
                trained = list(filterfalse(is_movable, trained))
            self.weights = [each for each in trained if each.itemsize == 2]
        self.is_needed = bool(self.weights)  # on all ranks alike, whatever room each has
        if self.is_needed:
            self._make_room()

    def _make_room(self) -> None:
        self.store = self.run.planner.tiers.new_store()
        self.movers = {device: mover_for(self.store, device) for device in {each.device for each in self.weights}}
        try:
            self.store.require_room(4 * sum(local_part(each).numel() for each in self.weights))
        except OSError:
            self.weights = []
            self.run.notices.warn(
                "half-precision sums",
                f"This step sums the gradients of {self.packs:,} packs in the weights' own half precision, as "
                f"{self.store.folder} has no room for sums in fp32. That loses accuracy. Keep fp32 master weights "
                "with prepare_for_training(model), or raise max_tokens_per_forward.",
            )

    @torch.no_grad()
    def before_pack(self, index: int) -> None:
        is_last = index == self.packs - 1
        if index % self.period == 0 or is_last:
            for weight in filter(_has_gradient_like_itself, self.weights):
                self._take(weight)
        while is_last and self.sums:
            weight, total = self.sums.popitem()
            weight.grad = torch.empty_like(weight)
            local_part(weight.grad).view(-1).copy_(total.read(weight.device))

    def _take(self, weight: Any) -> None:
        values, weight.grad = local_part(weight.grad).flatten(), None
        if weight in self.sums:
            self.sums[weight].add(values)
            return
        home = self.store.new_home(torch.empty(len(values), dtype=torch.float32, device="meta"), values.device)
        self.sums[weight] = Sum(home, self.movers[values.device], values)


def _has_gradient_like_itself(weight: Any) -> bool:
    """Whether the gradient is dense, and this rank holds the same part of it as of the weight."""
    gradient = weight.grad
    if is_shard(gradient):
        return gradient.placements == weight.placements and local_part(weight).numel() > 0
    return type(gradient) is Tensor and not gradient.is_sparse and weight.is_contiguous()
