"""Comparing foreign code with the stock way at the real size, as it may treat a long batch unlike a short one.

The comparison takes two forwards without a gradient, in the run's mode with dropout off. It is made on the 1st, 2nd,
4th, 8th... occasion, and whenever a size exceeds all that were compared or a foreign module's settings have changed.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..core import Origin, RunContext
from ..utils.precision import rounds_like_half
from ..utils.probing import dithered, settings_of, switch_off_dropout, trial
from .compare import NOISE_MARGIN, compare, precision_of

_BOUND_IN_FP32, _BOUND_IN_HALF = 2e-4, 0.02
Forward = Callable[[], Tensor]


class RealSize:
    """Remembers what has been compared in one run."""

    def __init__(self) -> None:
        self.occasions = 0
        self.largest: np.ndarray | int = 0
        self.settings: list[str] = []

    def is_due(self, origin: Origin, sizes: Sequence[int]) -> bool:
        """Call this once on each occasion, and compare if it says so."""
        self.occasions += 1
        settings = list(map(settings_of, origin.foreign))
        is_new = settings != self.settings or bool(np.greater(sizes, self.largest).any())
        self.settings, self.largest = settings, np.maximum(sizes, self.largest)
        return is_new or self.occasions.bit_count() == 1


def agree(model: nn.Module, context: RunContext, origin: Origin, stock: Forward, lean: Forward) -> bool:
    """Whether the two forwards give one result, to within rounding. Sharded ranks run equally many of them."""

    def run(forward: Forward) -> dict[str, Tensor]:
        with trial(model, context.device, model.training, origin.foreign), torch.no_grad():
            switch_off_dropout(model)
            return {"": forward()}

    expected, dtype = run(stock), precision_of(model, context)
    error = compare(run(lean), expected).total
    if not rounds_like_half(dtype, context.device):
        return error <= _BOUND_IN_FP32
    if error <= _BOUND_IN_HALF and not context.sharding:
        return True
    with dithered(model, dtype):
        noise = compare(run(stock), expected).total
    return error <= max(_BOUND_IN_HALF, NOISE_MARGIN * noise)
