"""The three remedies that a memory policy names: checkpointing, offload and tiling. The layer scope carries them out.

A checkpointed layer keeps only its input between forward and backward. The price is a second forward pass of it.
"""

import math
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from ..config import OFFLOAD_CHOICES, check_choice, format_bytes
from ..core import Capabilities, MemoryPolicy, MicroBatch, Pack, RunContext
from ..modules.parts import feeds_prefix_through_cache, without_peft
from ..modules.snapshot import Snapshot
from ..saving import Counts, Decision, Idle, Record, Saving, Switch, first_reason, switched_off
from .activations import SMALLEST_WORTH_MOVING, Offloader, choose_store
from .footprint import budget_of
from .layer_scope import Layers, LayerScope
from .tiling import Tiler

_UNNEEDED = "the packs fit without it; ask for it in TrainingArguments, or lower memory_budget"
_TOO_SMALL = "the activations are too small to be worth moving, or fit without it; offload='disk' forces it"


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
        if not (pack.policy.offload or isinstance(pack, MicroBatch)):  # whose policy may still change
            yield
            return
        before = self.offloader.bytes_moved
        try:
            yield
        finally:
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
            (context.sharding == "ZeRO-3", "ZeRO-3 would gather the weights for every slice"),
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
