"""The scope around each decoder layer, which carries the layout and the memory policy from forward into backward.

A checkpointed layer runs again long after the model's call has returned. The scope remembers what that call was like,
and puts it back for the recompute: the layout, the tiling and, where the objective may change them, the layer's hooks
and adapters. With offload, a layer leaves nothing on the device between its forward and its backward.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from .. import compat
from ..core import MemoryPolicy, Record
from ..modules.parts import STREAMED, feeds_prefix_through_cache, without_peft
from ..modules.snapshot import Snapshot
from ..sequence.attention import running
from ..utils.patch import swap
from ..utils.system import HeapWatch
from .activations import Offloader

Checkpoint = Callable[..., object]  # as transformers calls it: with a layer's function, and then its arguments
Surround = Callable[[], AbstractContextManager[object]]
Tile = Callable[[int, int, Record], AbstractContextManager[None]]  # from a layer's index and the tokens in a slice


class Layers:
    """A model's checkpointable layers, in order."""

    def __init__(self, model: nn.Module) -> None:
        self.flagged: list[Any] = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
        self.all = [module for module in self.flagged if isinstance(module, GradientCheckpointingLayer)]
        self.obstacle = None
        if feeds_prefix_through_cache(model):
            self.obstacle = "checkpointing would drop the tuned prefix"
        elif not self.all or not getattr(without_peft(model), "supports_gradient_checkpointing", True):
            self.obstacle = f"{type(without_peft(model)).__name__} cannot checkpoint layer by layer"

    def enabled(self) -> tuple[int, ...]:
        """The layers on which checkpointing has been switched on."""
        return tuple(index for index, layer in enumerate(self.all) if layer.gradient_checkpointing)

    def options(self) -> dict[str, Any]:
        """The arguments for `checkpoint` that it was switched on with."""
        functions = (getattr(layer, compat.CHECKPOINT_FUNCTION, None) for layer in self.all)
        return dict(getattr(next(functions, None), "keywords", {}))

    @contextmanager
    def checkpointed(self, indices: Collection[int], own: Callable[[int], Checkpoint] | None = None) -> Iterator[None]:
        """Checkpoint exactly these layers: with torch's non-reentrant function, or each with its `own`."""
        options: dict[str, Any] = self.options() | {"use_reentrant": False}
        plain = partial(checkpoint, **options)
        with ExitStack() as stack:
            for index, layer in enumerate(self.all):
                if layer.gradient_checkpointing != (index in indices):
                    stack.enter_context(swap(layer, "gradient_checkpointing", index in indices))
                if index in indices:
                    stack.enter_context(swap(layer, compat.CHECKPOINT_FUNCTION, own(index) if own else plain))
            for module in self.flagged if indices else ():
                if not isinstance(module, GradientCheckpointingLayer):  # they turn the key-value cache off
                    stack.enter_context(swap(module, "gradient_checkpointing", True))
                    stack.enter_context(swap(module, compat.CHECKPOINT_FUNCTION, plain))
            yield


class LayerScope:
    """The savings for offload and tiling each put their part here while they are applied."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = Layers(model)
        self.ceiling = math.inf  # the most resident memory that a run on a CPU may hold
        self.settings: list[Snapshot] = []  # of each layer, where an objective may change them before the recompute
        self.offloader: Offloader | None = None
        self.tile: Tile | None = None

    @contextmanager
    def following(self, policy: MemoryPolicy, record: Record) -> Iterator[None]:
        """The forwards inside this context follow the policy, and so do their recomputes, whenever they come."""
        heap = HeapWatch(self.ceiling) if policy.layers else None
        options = self.layers.options() | {"use_reentrant": False}
        with ExitStack() as stack:
            if heap is not None and self.ceiling < math.inf:
                for index in set(range(len(self.layers.all))) - set(policy.layers):
                    stack.enter_context(self.layers.all[index].register_forward_hook(heap))
            own = partial(_ScopedCheckpoint, self, policy, record, heap, options)
            with self.layers.checkpointed(policy.layers, own):
                yield


@dataclass
class _ScopedCheckpoint:
    scope: LayerScope
    policy: MemoryPolicy
    record: Record
    heap: HeapWatch | None
    keywords: dict[str, Any]  # of `checkpoint`, under the name by which `Layers.options` finds them
    index: int
    carries_layout: ClassVar[bool] = True

    def __call__(self, function: Callable[..., object], *args: object, **kwargs: Any) -> object:
        self.record.note("checkpointed layer", self.index)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        run = _LayerRun(
            function,
            self.scope.layers.all[self.index],
            self._contexts(),
            self.heap if tensors and tensors[0].is_cpu else None,
        )
        is_last = self.index == len(self.scope.layers.all) - 1  # its backward comes at once
        offloader = self.scope.offloader
        if offloader is None or not self.policy.offload or is_last or not torch.is_grad_enabled():
            return checkpoint(run, *args, **self.keywords, **kwargs)
        versions = list(map(compat.version, tensors))
        with offloader.hooks(args):
            output = checkpoint(run, *args, **self.keywords, **kwargs)
        if versions != list(map(compat.version, tensors)):  # the hooks bypass autograd's own check
            raise RuntimeError("A checkpointed layer changed its input in place. Train it without checkpointing.")
        return output

    def _contexts(self) -> tuple[Surround, Surround, Surround]:
        """What the recompute has to put back, and what both runs need."""
        scope, now = self.scope, running()
        settings: Surround = nullcontext
        tiling: Surround = nullcontext
        if scope.settings:
            settings = partial(scope.settings[self.index].as_at, scope.settings[self.index].read())
        if scope.tile is not None and self.policy.tile:
            tiling = partial(scope.tile, self.index, self.policy.tile, self.record)
        return settings, nullcontext if now is None else now.again, tiling


class _LayerRun:
    """Called once in forward, and again for each recompute."""

    def __init__(
        self,
        function: Callable[..., object],
        layer: nn.Module,
        contexts: tuple[Surround, Surround, Surround],
        heap: HeapWatch | None,
    ) -> None:
        self.function, self.heap = function, heap
        self.weights = vars(layer).get(STREAMED)
        self.settings, self.layout, self.tiling = contexts
        self.has_run = False

    def __call__(self, *args: object, **kwargs: object) -> object:
        if self.heap is not None:
            self.heap()
        with ExitStack() as stack:
            if self.has_run and self.weights is not None and compat.is_in_backward():
                self.weights.before_backward()  # a gradient may arrive through the router logits alone
            if self.has_run:
                stack.enter_context(self.settings())
                stack.enter_context(self.layout())
            self.has_run = True
            stack.enter_context(self.tiling())
            return self.function(*args, **kwargs)
