"""Keeping fp16 from skipping a step that Trainer would take.

A shared token gets the sum of its sequences' gradients, and a pack sums over several micro-batches. In fp16 such a sum
can overflow at a loss scale that suits each of its terms. The step is then repeated at a lower scale.
"""

from dataclasses import dataclass

import torch
from torch import nn

from ..utils import compat
from ..utils.distributed import gather

_BACKOFF = 4.0


@dataclass
class LossScale:
    """The loss scale during the attempts at one step."""

    scaler: torch.amp.GradScaler
    model: nn.Module
    device: torch.device
    lowered_by: float = 1.0

    def lower_after_overflow(self, terms: int) -> bool:
        """Whether the step should be repeated, given the most `terms` in one of its sums. All ranks call this."""
        overflows, counts = gather([terms > 1 and self._has_overflowed(), terms], self.device)
        if not any(overflows):
            return False
        if self.lowered_by >= max(counts):  # Trainer's step would overflow too, so the scaler skips it as usual
            self.scaler.update(self.scaler.get_scale() * self.lowered_by)
            return False
        self.scaler.update(self.scaler.get_scale() / _BACKOFF)
        self.lowered_by *= _BACKOFF
        return True

    def _has_overflowed(self) -> bool:
        groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for parameter in self.model.parameters():
            gradient = parameter.grad
            if gradient is not None and gradient.dtype != torch.bfloat16:
                values = gradient.coalesce().values() if gradient.is_sparse else gradient
                groups.setdefault((values.device, values.dtype), []).append(values)
        return any(map(compat.any_not_finite, groups.values()))
