"""The scope around each decoder layer, from which checkpointing, offload, tiling and streaming get their events.

A checkpointed layer keeps only its input, for the price of a second forward. That comes long after the model's call has
returned. The scope remembers what that call was like, and puts it back for the recompute: the layout, the tiling and,
where the objective may change them, the layer's hooks and adapters. With offload, a layer leaves nothing on the device
between its forward and its backward.

A layer's listener, such as its streamed weights, hears of its forward and its backward. It stays on the layer after
training, so that the model can still generate.
"""

import math
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from .. import compat
from ..config import OFFLOAD_CHOICES, check_choice, format_bytes
from ..core import Capabilities, MemoryPolicy, Pack, RunContext
from ..modules.parts import STREAMED, feeds_prefix_through_cache, without_peft
from ..modules.sharding import ZERO_3
from ..modules.snapshot import Snapshot
from ..saving import Counts, Decision, Idle, Record, Saving, Switch, first_reason, switched_off
from ..sequence.attention import running
from ..utils.patch import swap
from ..utils.system import HeapWatch
from .activations import SMALLEST_WORTH_MOVING, Offloader, choose_store
from .footprint import budget_of
from .kept_attention import KeptAttention
from .tiling import Tiler

Checkpoint = Callable[..., object]  # as transformers calls it: with a layer's function, and then its arguments
_UNNEEDED = "the packs fit without it; lower memory_budget to turn this on"
_TOO_SMALL = "the activations are too small to be worth moving, or fit without it; offload='disk' forces it"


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


class Listener(Protocol):
    def before_forward(self) -> None: ...

    def after_forward(self, hidden: Tensor | None) -> None:
        """`hidden` is the layer's output, or None if it has raised."""

    def before_backward(self) -> None:
        """This may come more than once."""


def listen(layer: nn.Module, listener: Listener) -> None:
    vars(layer)[STREAMED] = listener
    layer.register_forward_pre_hook(_before_forward, prepend=True)
    layer.register_forward_hook(_after_forward, always_call=True)


def _before_forward(layer: nn.Module, args: object) -> None:
    listener = vars(layer)[STREAMED]
    if listener is not None and not compat.is_in_backward():
        listener.before_forward()
    _before_recompute(layer)  # some versions of transformers run the hooks of a recompute


def _before_recompute(layer: nn.Module) -> None:
    """A gradient may arrive through the router logits alone, and so pass the hook on the layer's output by."""
    listener = vars(layer).get(STREAMED)
    if listener is not None and compat.is_in_backward():
        listener.before_backward()


def _after_forward(layer: nn.Module, args: object, output: object) -> None:
    listener = vars(layer)[STREAMED]
    if listener is None or compat.is_in_backward():
        return
    hidden = next((each for each in compat.tree_leaves(output) if isinstance(each, Tensor)), None)
    listener.after_forward(hidden)
    if hidden is not None and hidden.grad_fn is not None:
        hidden.register_hook(lambda gradient: listener.before_backward())


@dataclass
class LayerScope:
    layers: Layers
    counts: Counts = field(default_factory=Counts)
    ceiling: float = math.inf  # the most resident memory that a run on a CPU may hold
    snapshots: Sequence[Snapshot] = ()  # of each layer, where an objective may change it before the recompute
    offloader: Offloader | None = None
    tiler: Tiler | None = None

    @contextmanager
    def following(self, policy: MemoryPolicy) -> Iterator[None]:
        """The forwards inside this context follow the policy, and so do their recomputes, whenever they come."""
        heap = HeapWatch(self.ceiling) if policy.layers else None
        options = self.layers.options() | {"use_reentrant": False}
        with ExitStack() as stack:
            if heap is not None and self.ceiling < math.inf:
                for index in set(range(len(self.layers.all))) - set(policy.layers):
                    stack.enter_context(self.layers.all[index].register_forward_hook(heap))
            with self.layers.checkpointed(policy.layers, partial(_ScopedCheckpoint, self, policy, heap, options)):
                yield


@dataclass
class _ScopedCheckpoint:
    scope: LayerScope
    policy: MemoryPolicy
    heap: Any
    keywords: dict[str, Any]  # of `checkpoint`, under the name by which `Layers.options` finds them
    index: int
    carries_layout: ClassVar[bool] = True

    def __call__(self, function: Callable[..., object], *args: object, **kwargs: Any) -> object:
        self.scope.counts.checkpointed_layers.add(self.index)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        run = _LayerRun(function, self, is_on_the_host=bool(tensors) and tensors[0].is_cpu)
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


class _LayerRun:
    """One call of a checkpointed layer. It runs once in forward, and again for each recompute."""

    def __init__(self, function: Callable[..., object], call: _ScopedCheckpoint, is_on_the_host: bool) -> None:
        self.function, self.call, self.is_on_the_host = function, call, is_on_the_host
        self.layout = running()
        self.reading = call.scope.snapshots[call.index].read() if call.scope.snapshots else None
        self.attention = KeptAttention() if call.policy.keeps_attention else None
        self.has_run = False

    def __call__(self, *args: object, **kwargs: object) -> object:
        scope, index, tile = self.call.scope, self.call.index, self.call.policy.tile
        if self.is_on_the_host:
            self.call.heap()
        with ExitStack() as stack:
            if self.has_run:
                _before_recompute(scope.layers.all[index])
            if self.has_run and self.reading is not None:
                stack.enter_context(scope.snapshots[index].as_at(self.reading))
            if self.has_run and self.layout is not None:
                stack.enter_context(self.layout.again())
            if self.attention is not None:
                stack.enter_context(self.attention.replaying() if self.has_run else self.attention.recording())
                scope.counts.layers_with_kept_attention.add(index)
            self.has_run = True
            if scope.tiler is not None and tile:
                stack.enter_context(scope.tiler.installed([index], tile, scope.counts))
            return self.function(*args, **kwargs)


def refuses_checkpointing(model: nn.Module) -> bool:
    return not getattr(without_peft(model), "supports_gradient_checkpointing", True) or feeds_prefix_through_cache(
        model
    )


class Checkpointing(Saving):
    name = Switch.CHECKPOINTING

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        self.layers, self.repeats = Layers(model), capabilities.origin.repeats
        self.stateful = capabilities.stateful or capabilities.origin.needs_stock_batches
        self.obstacle = context.unsupported or self.layers.obstacle
        if context.compiled and not self.obstacle:
            self.obstacle = "torch.compile manages checkpointing itself"
        self.ceiling = budget_of(context) if context.device.type == "cpu" else math.inf
        self.snapshots: list[Snapshot] = []
        is_unknown = (context.users_objective or capabilities.users_objective) and not context.masks_padding
        if is_unknown and not (self.obstacle or self.stateful):  # a stateful layer's changes must not be put back
            self.snapshots = [Snapshot(layer.modules()) for layer in self.layers.all]

    def why_idle(self, counts: Counts) -> str | None:
        return self.why_off or first_reason((not counts.checkpointed_layers, Idle("no layer is checkpointed")))

    def describe(self, counts: Counts) -> str:
        text = f"{len(counts.checkpointed_layers)} of {len(self.layers.all)} layers checkpointed"
        if counts.layers_with_kept_attention:
            text += ", which keep their attention's output on long sequences"
        if self.layers.options().get("use_reentrant"):
            text += " (use_reentrant=True was replaced)"
        return text

    def status(self, counts: Counts) -> dict[str, Decision]:
        if self.why_idle(counts):
            return {self.name: Decision(False, Idle(_UNNEEDED))}
        return {self.name: Decision(True, self.describe(counts))}


@contextmanager
def offloaded_checkpointing(
    model: nn.Module, *, offload: str = "auto", offload_dir: str | os.PathLike[str] | None = None
) -> Iterator[None]:
    """Checkpoint the model's layers and move what that saves off the device, for a hand-written loop.

    Run forward and backward inside the context, with the model in train mode. If checkpointing is already switched
    on for some layers, those are the ones used; otherwise all are. The model is as it was afterwards.

    Args:
        offload: "host", "disk", "off", or "auto" for the store that suits the device, used for large tensors only.
        offload_dir: the folder for "disk".
    """
    check_choice("offload", offload, OFFLOAD_CHOICES)
    scope = LayerScope(Layers(model))
    layers = scope.layers
    if layers.obstacle:
        warnings.warn(f"{layers.obstacle}, so it runs without checkpointing or offload.", stacklevel=3)
        yield
        return

    def warn(reason: str) -> None:
        warnings.warn(f"offload: {reason}. The result is the same.", stacklevel=2)

    device = next((p.device for layer in layers.all for p in layer.parameters() if not p.is_meta), torch.device("cpu"))
    destination = choose_store(offload, offload_dir, device, warn, warn)
    if destination.store is None and offload != "off":
        warn(destination.text)
    elif destination.store is not None and offload == "auto":
        scope.offloader = Offloader(destination.store, SMALLEST_WORTH_MOVING)
    elif destination.store is not None:
        scope.offloader = Offloader(destination.store)
    policy = MemoryPolicy(layers.enabled() or tuple(range(len(layers.all))), offload=True)
    try:
        with scope.following(policy):
            yield
    finally:
        if destination.store is not None:
            destination.store.settle()


class Offload(Saving):
    name = Switch.OFFLOAD

    def __init__(self, checkpointing: Checkpointing, context: RunContext) -> None:
        self.checkpointing = checkpointing
        self.slowdown: str | None = None
        config = context.config
        self.destination = choose_store(config.offload, config.offload_dir, context.device, self._fail, self._slow)
        self.offloader = None if self.destination.store is None else Offloader(self.destination.store)

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        self.obstacle = None if self.offloader else self.destination.text

    def _fail(self, reason: str) -> None:
        self.failure = reason

    def _slow(self, reason: str) -> None:
        self.slowdown = reason

    @contextmanager
    def apply(self, pack: Pack, record: Record) -> Iterator[None]:
        assert self.offloader is not None
        before = self.offloader.bytes_moved
        try:
            yield
        finally:
            if self.offloader.bytes_moved:
                self.offloader.store.settle()
        record.counts.offloaded_bytes += self.offloader.bytes_moved - before
        if self.failure:
            record.fallbacks[self.name] = self.failure

    def report(self, record: Record) -> dict[str, Decision]:
        counts, folder = record.counts, Decision(False, Idle("nothing goes to disk"))
        idle, layers = self.checkpointing.why_idle(counts), self.checkpointing.describe(counts)
        if idle or self.why_off or not counts.offloaded_bytes:
            why = self.failure or idle or f"{self.obstacle or _TOO_SMALL}; {layers}"
            return {self.name: Decision(False, why), "offload_dir": folder}
        place = f"to host memory, where {self.slowdown}" if self.slowdown else self.destination.text
        if self.destination.folder:
            folder = Decision(True, self.destination.folder)
        row = Decision(True, f"{format_bytes(counts.offloaded_bytes)} moved {place}; {layers}")
        return {self.name: row, "offload_dir": folder}


class Tiling(Saving):
    name = Switch.TILE_MLP

    def __init__(self, checkpointing: Checkpointing) -> None:
        self.checkpointing = checkpointing
        self.tiler = Tiler([])

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        layers, why_not_recomputed = (
            self.checkpointing.layers,
            self.checkpointing.why_off or self.checkpointing.stateful,
        )
        if layers.all != self.tiler.layers or capabilities.origin.foreign:
            self.tiler = Tiler(layers.all, capabilities.origin.around_foreign)
        self.obstacle = first_reason(
            (not context.config.tile_mlp, switched_off(self.name)),
            (context.sharding == ZERO_3, "ZeRO-3 would gather the weights for every slice"),
            ("context_fn" in layers.options(), "selective checkpointing decides what is kept"),
            (why_not_recomputed, why_not_recomputed),
            (not any(self.tiler.blocks), "no position-wise block was found"),
        )

    def status(self, counts: Counts) -> dict[str, Decision]:
        if counts.tiles:
            return {self.name: Decision(True, f"long packs run in slices of {max(counts.tiles):,} tokens")}
        verdicts, why = self.tiler.verdicts, self.checkpointing.why_idle(counts)
        if verdicts and not any(verdicts.values()):
            why = why or "slicing would change the blocks' output"
        return {self.name: Decision(False, why or Idle("the sequences are short, or fit without it"))}


class Remedies(NamedTuple):
    """The savings that a memory policy uses."""

    checkpointing: Checkpointing
    offload: Offload
    tiling: Tiling

    def scope(self, chosen: Collection[Saving], counts: Counts) -> LayerScope | None:
        """The layer scope that carries out those of them that are chosen."""
        checkpointing, offload, tiling = self
        if checkpointing not in chosen:
            return None
        scope = LayerScope(checkpointing.layers, counts, checkpointing.ceiling, checkpointing.snapshots)
        if offload in chosen:
            scope.offloader = offload.offloader
        if tiling in chosen:
            scope.tiler = tiling.tiler
        return scope
