"""Keeping fp16 from skipping a step that Trainer would take.

A shared token gets the sum of its sequences' gradients, and a pack sums over several micro-batches. In fp16 such a sum
can overflow at a loss scale that suits each of its terms. The step is then repeated at a lower scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ..core import Record, RunContext
from ..utils import compat
from ..utils.distributed import gather
from ..utils.walk import all_parameters

_BACKOFF = 4.0


class Overflow(Exception):
    """The loss scale has been lowered, so the step has to be run again."""


@dataclass
class LossScale:
    """The loss scale during the attempts at one step."""

    scaler: torch.amp.GradScaler | None
    model: nn.Module
    context: RunContext
    lowered_by: float = 1.0

    def check(self, records: Sequence[Record], micro_batches: int) -> None:
        """Raise `Overflow` if the step that made these records is worth repeating. All ranks call this together."""
        scaler, context = self.scaler, self.context
        if scaler is None or not scaler.is_enabled() or context.is_trial:
            return
        if context.sharding or not context.may_discard_gradients:
            return
        terms = max([1, *(count for record in records for count in record.noted("summed sequences"))])
        if any(record.counts["packs"] for record in records):
            terms *= micro_batches
        overflows, counts = gather([terms > 1 and self._has_overflowed(), terms], context.device)
        if not any(overflows):
            return
        if self.lowered_by >= max(counts):  # Trainer's step would overflow too, so the scaler skips it as usual
            scaler.update(scaler.get_scale() * self.lowered_by)
            return
        scaler.update(scaler.get_scale() / _BACKOFF)
        self.lowered_by *= _BACKOFF
        raise Overflow

    def _has_overflowed(self) -> bool:
        groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for parameter in all_parameters(self.model):
            gradient = parameter.grad
            if gradient is not None and gradient.dtype != torch.bfloat16:
                values = gradient.coalesce().values() if gradient.is_sparse else gradient
                groups.setdefault((values.device, values.dtype), []).append(values)
        return any(map(compat.any_not_finite, groups.values()))
