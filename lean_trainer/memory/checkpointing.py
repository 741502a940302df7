"""Checkpointing the layers that a memory policy names, as a saving and for a hand-written loop.

A checkpointed layer keeps only its input between forward and backward. The price is a second forward pass of it.
"""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn

from ..config import OFFLOAD_CHOICES, check_choice, format_bytes, parse_bytes
from ..core import Capabilities, MemoryPolicy, Pack, Record, RunContext
from ..modules.parts import feeds_prefix_through_cache, without_peft
from ..modules.snapshot import Snapshot
from ..plan import Decision
from ..saving import Saving, Switch
from ..utils import system
from ..utils.patch import swap
from .activations import SMALLEST_WORTH_MOVING, Offloader, choose_store
from .layer_scope import Layers, LayerScope

_UNNEEDED = "the packs fit without it; ask for it in TrainingArguments, or lower memory_budget"
_TOO_SMALL = "the activations are too small to be worth moving, or fit without it; offload='disk' forces it"


def refuses_checkpointing(model: nn.Module) -> bool:
    return not getattr(without_peft(model), "supports_gradient_checkpointing", True) or feeds_prefix_through_cache(
        model
    )


class Checkpointing(Saving):
    name = Switch.CHECKPOINTING

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        self.scope = LayerScope(model)
        self.repeats = capabilities.origin.repeats
        self.stateful = capabilities.stateful or capabilities.origin.needs_stock_batches
        compiled = "torch.compile manages checkpointing itself" if context.compiled else None
        self.obstacle = context.unsupported or self.layers.obstacle or compiled
        given = context.config.memory_budget
        budget = system.capacity(context.device) if given is None else parse_bytes(given)
        self.scope.ceiling = budget if context.device.type == "cpu" else math.inf
        # A stateful layer changes its own attributes, which must not be put back.
        is_unknown = (context.users_objective or capabilities.users_objective) and not context.masks_padding
        if is_unknown and not (self.obstacle or self.stateful):
            self.scope.settings = [Snapshot(layer.modules()) for layer in self.layers.all]

    @property
    def layers(self) -> Layers:
        return self.scope.layers

    def apply(self, pack: Pack) -> AbstractContextManager[None]:
        return self.scope.following(pack.policy, pack.record)

    def why_idle(self, record: Record) -> str | None:
        return self.why_off or (None if record.noted("checkpointed layer") else "no layer is checkpointed")

    def describe(self, record: Record) -> str:
        text = f"{len(record.noted('checkpointed layer'))} of {len(self.layers.all)} layers checkpointed"
        return text + (" (use_reentrant=True was replaced)" if self.layers.options().get("use_reentrant") else "")

    def status(self, record: Record) -> dict[str, Decision]:
        return {
            self.name: Decision(False, _UNNEEDED) if self.why_idle(record) else Decision(True, self.describe(record))
        }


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
    scope = LayerScope(model)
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
        with scope.following(policy, Record()):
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
    def apply(self, pack: Pack) -> Iterator[None]:
        assert self.offloader is not None
        try:
            with swap(self.checkpointing.scope, "offloader", self.offloader):
                yield
        finally:
            self.offloader.store.settle()
        if self.failure:
            pack.record.fallbacks[self.name] = self.failure

    def report(self, record: Record) -> dict[str, Decision]:
        idle, layers = self.checkpointing.why_idle(record), self.checkpointing.describe(record)
        moved = self.offloader.bytes_moved if self.offloader and self.is_on and not idle else 0
        if moved:
            place = f"to host memory, where {self.slowdown}" if self.slowdown else self.destination.text
            row = Decision(True, f"{format_bytes(moved)} moved {place}; {layers}")
        else:
            row = Decision(False, self.failure or idle or f"{self.obstacle or _TOO_SMALL}; {layers}")
        folder = self.destination.folder if moved else None
        return {self.name: row, "offload_dir": Decision(bool(folder), folder or "nothing goes to disk")}
