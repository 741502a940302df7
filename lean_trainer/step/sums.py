"""Summing many packs' half-precision gradients in fp32, off the device, so that it takes none of the device's memory.

Each addition in bf16 or fp16 rounds. A step that has many more packs than Trainer has micro-batches would so lose more
than Trainer's step does. Every few packs the gradients move to sums in the store, and come back for the last pack.
"""

from itertools import filterfalse

import torch
from torch import Tensor

from ..memory.gradients import Sum
from ..memory.movers import mover_for
from ..memory.parking import is_movable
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
        if self.weights:
            self._make_room()

    def _make_room(self) -> None:
        self.store, why = self.run.planner.tiers.new_store(), self.run.context.sharding and "the weights are sharded"
        self.movers = {device: mover_for(self.store, device) for device in {each.device for each in self.weights}}
        try:
            self.store.require_room(4 * sum(map(Tensor.numel, self.weights)))
        except OSError:
            why = why or f"{self.store.folder} has no room for sums in fp32"
        if why:
            self.weights = []
            self.run.notices.warn(
                "half-precision sums",
                f"This step sums the gradients of {self.packs:,} packs in the weights' own half precision, as {why}. "
                "That loses accuracy. Keep fp32 master weights with prepare_for_training(model), or raise "
                "max_tokens_per_forward.",
            )

    def before_pack(self, index: int) -> None:
        is_last = index == self.packs - 1
        if index % self.period == 0 or is_last:
            for weight in self.weights:
                self._take(weight)
        while is_last and self.sums:
            weight, total = self.sums.popitem()
            weight.grad = total.read(weight.device).view(weight.shape).to(weight.dtype)

    def _take(self, weight: Tensor) -> None:
        if type(weight.grad) is not Tensor or weight.grad.is_sparse or not weight.is_contiguous():
            return
        values, weight.grad = weight.grad.flatten(), None
        if weight in self.sums:
            self.sums[weight].add(values)
            return
        home = self.store.new_home(torch.empty(len(values), dtype=torch.float32, device="meta"), values.device)
        self.sums[weight] = Sum(home, self.movers[values.device], values)
