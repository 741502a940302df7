"""The checks that unpadding relies on at each call of a backbone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from ..core import Origin, RunContext
from ..utils import compat
from ..utils.model import find_backbone
from ..utils.outline import CodeOutline
from ..utils.patch import swap
from ..utils.walk import all_modules
from .origin import is_known
from .probes import Probe
from .real_size import RealSize, agree


class Backbone:
    """Implements `BackboneChecks`."""

    def __init__(self) -> None:
        self.origin = Origin()
        self.probe: Probe | None = None
        self.real_size = RealSize()
        self.before: list[object] = []  # the outline when the objective began, while one is watched

    def setup(self, model: nn.Module, context: RunContext, origin: Origin) -> None:
        if origin.foreign or origin != self.origin:
            self.probe = None
        self.context, self.origin = context, origin
        self.module = find_backbone(model)
        modules = [] if self.module is None else all_modules(self.module)
        kernels = [wrapper for module in modules for wrapper in compat.kernel_functions(module).values()]
        self.outline = CodeOutline([*modules, *kernels])

    def probed(self, forward: Callable[..., object]) -> Probe:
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

    @contextmanager
    def noticing_new_code(self) -> Iterator[None]:
        with swap(self, "before", self.outline.read()):
            yield

    def has_new_code(self) -> bool:
        now = self.outline.read() if self.before else []
        if now == self.before:
            return False
        seen = set(map(id, self.before))
        arrivals = [each for each in now if callable(each) and id(each) not in seen]
        return any(isinstance(each, nn.Module) or not is_known(each) for each in arrivals)

    def is_foreign(self) -> bool:
        return self.context.config.audit and self.module in self.origin.around_foreign

    def agrees(self, sizes: Sequence[int], stock: Callable[[], Tensor], lean: Callable[[], Tensor]) -> bool:
        assert self.module is not None
        if not self.real_size.is_due(self.origin, sizes):
            return True
        return agree(self.module, self.context, self.origin, stock, lean)
