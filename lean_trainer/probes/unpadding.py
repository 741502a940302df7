"""The checks that unpadding relies on at each call of a backbone.

The real size
    Comparing foreign code with the stock way at the real size, as it may treat a long batch unlike a short one. The
    comparison takes two forwards without a gradient, in the run's mode with dropout off. It is made on the 1st, 2nd,
    4th, 8th... occasion, and whenever a size exceeds all that were compared or a foreign module's settings have
    changed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from .. import compat
from ..core import Origin, RunContext
from ..modules.parts import find_backbone, precision_of
from ..modules.snapshot import CodeOutline
from ..modules.trial import dithered, settings_of, switch_off_dropout, trial, trial_ids, without_repeats
from ..ops.agree import NOISE_MARGIN, Bounds, compare
from ..ops.tensors import autocast, rounds_like_half
from ..utils.patch import swap
from ..utils.system import raise_machine_fault
from .backbone import Probe
from .origin import is_known

Forward = Callable[[], Tensor]
_TRIAL_TOKENS = 8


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

    def run(forward: Forward) -> Tensor:
        with (
            without_repeats(origin.repeats),
            trial(model, context.device, model.training, origin.foreign),
            torch.no_grad(),
        ):
            switch_off_dropout(model)
            return forward()

    expected, dtype = run(stock), precision_of(model, context)
    error = compare(run(lean), expected).total
    if not rounds_like_half(dtype, context.device):
        return error <= Bounds.REAL_SIZE.exact
    if error <= Bounds.REAL_SIZE.rough and not context.sharding:
        return True
    with dithered(model, dtype):
        noise = compare(run(stock), expected).total
    return error <= max(Bounds.REAL_SIZE.rough, NOISE_MARGIN * noise)


class BackboneChecks:
    """One model's, which last for the run."""

    def __init__(self) -> None:
        self.origin = Origin()
        self.probe: Probe | None = None
        self.wrapper_is_plain: bool | None = None  # whether a multimodal wrapper adds nothing to text, once probed
        self.real_size = RealSize()
        self.before: list[object] = []  # the outline when the objective began, while one is watched

    def setup(self, model: nn.Module, context: RunContext, origin: Origin) -> None:
        if origin.foreign or origin != self.origin:
            self.probe = self.wrapper_is_plain = None
        self.context, self.origin = context, origin
        self.module = find_backbone(model)
        modules = [] if self.module is None else list(self.module.modules())
        kernels = [wrapper for module in modules for wrapper in compat.kernel_functions(module).values()]
        self.outline = CodeOutline([*modules, *kernels])

    def probed(self, forward: Callable[..., object]) -> Probe:
        """Probe the backbone at its first call, which is inside whatever wraps the model."""
        if self.probe is None:
            assert self.module is not None
            together = self.context.sharding is not None
            probe = Probe(self.module, forward, self.context.device, self.origin, together)
            probe.run()
            if together:
                probe.settle()
            self.probe = probe
        self.probe.call = forward
        return self.probe

    def probe_wrapper(self, wrapper: nn.Module | None) -> None:
        """Call this outside the model's forward. A trunk needs token ids, which a wrapper does not hand on."""
        context, backbone = self.context, self.module
        if wrapper is None or backbone is None:
            return
        self.wrapper_is_plain = False
        if self.origin.foreign or context.sharding or context.unsupported or context.compiled:
            return
        ids = trial_ids(wrapper, _TRIAL_TOKENS)[None].to(context.device)

        def hidden(module: nn.Module) -> Tensor:
            with autocast(context.device, context.autocast):
                return module(input_ids=ids, use_cache=False)[0]

        try:
            self.wrapper_is_plain = agree(
                wrapper, context, self.origin, partial(hidden, wrapper), partial(hidden, backbone)
            )
        except Exception as error:  # it needs an image, or returns something else
            raise_machine_fault(error)

    @contextmanager
    def noticing_new_code(self) -> Iterator[None]:
        """Entered around an objective that may change the model between its calls."""
        with swap(self, "before", self.outline.read()):
            yield

    def has_new_code(self) -> bool:
        """Whether the objective has added a hook or a forward that no probe has seen."""
        now = self.outline.read() if self.before else []
        if now == self.before:
            return False
        seen = set(map(id, self.before))
        arrivals = [each for each in now if callable(each) and id(each) not in seen]
        return any(isinstance(each, nn.Module) or not is_known(each) for each in arrivals)

    def is_foreign(self) -> bool:
        """Whether the backbone runs foreign code, whose unpadded calls have to be compared with the stock ones."""
        return self.context.config.audit and self.module in self.origin.around_foreign

    def agrees(self, sizes: Sequence[int], stock: Callable[[], Tensor], lean: Callable[[], Tensor]) -> bool:
        """False if a call of these sizes is due for that comparison, and fails it."""
        assert self.module is not None
        if not self.real_size.is_due(self.origin, sizes):
            return True
        return agree(self.module, self.context, self.origin, stock, lean)
