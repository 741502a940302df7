"""The saving that carries out a memory policy: checkpointing, and the offload and tiling that go with it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn

from ..config import format_bytes, parse_bytes
from ..core import Capabilities, MemoryPolicy, Pack, Record, RunContext, Saving, switched_off
from ..plan import Decision
from ..utils import system
from .checkpointing import Layers
from .offload.hooks import Destination, Offloader, choose_store
from .tiling import Tiler


class Checkpointing(Saving):
    name = "checkpointing"
    offloader: Offloader | None = None
    destination: Destination | None = None
    trouble: str | None = None  # why the store failed during the run
    slowdown: str | None = None

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        self.context, self.stateful = context, capabilities.stateful or capabilities.origin.needs_stock_batches
        layers = Layers(model)
        if "layers" not in vars(self) or layers.all != self.layers.all or capabilities.origin.foreign:
            self.tiler = Tiler(layers.all)
        self.layers: Layers = layers
        compiled = "torch.compile manages checkpointing itself" if context.compiled else None
        self.obstacle = context.unsupported or layers.obstacle or compiled
        config = context.config
        if self.destination is None:
            self.destination = choose_store(config.offload, config.offload_dir, context.device, self._fail, self._slow)
            self.offloader = None if self.destination.store is None else Offloader(self.destination.store)
        budget = system.capacity(context.device) if config.memory_budget is None else parse_bytes(config.memory_budget)
        self.ceiling = budget if context.device.type == "cpu" else math.inf

    def _fail(self, reason: str) -> None:
        self.trouble = reason

    def _slow(self, reason: str) -> None:
        self.slowdown = reason

    def why_no_offload(self) -> str | None:
        assert self.destination is not None
        return self.trouble or (None if self.offloader else self.destination.text)

    def why_no_tiling(self) -> str | None:
        if not self.context.config.tile_mlp:
            return switched_off("tile_mlp")
        if self.context.sharding == "ZeRO-3":
            return "ZeRO-3 would gather the weights for every slice"
        if "context_fn" in self.layers.options():
            return "selective checkpointing decides what is kept"
        return (
            self.obstacle or self.stateful or (None if any(self.tiler.blocks) else "no position-wise block was found")
        )

    @contextmanager
    def apply(self, pack: Pack) -> Iterator[None]:
        policy, record = pack.policy, pack.record
        if policy is None:
            yield
            return
        offloader = self.offloader if policy.offload and not self.trouble else None
        with self.layers.checkpointed(policy.layers, offloader, self.ceiling, partial(self._layer, policy, record)):
            yield
        if self.trouble:
            record.fallbacks["offload"] = self.trouble

    def _layer(self, policy: MemoryPolicy, record: Record, index: int) -> Any:
        """The context of each run of a checkpointed layer, in forward and again in backward."""
        record.note("checkpointed layer", index)
        return self.tiler.installed([index], policy.tile, record) if policy.tile else nullcontext()

    def status(self, record: Record) -> dict[str, Decision]:
        count, tiles = len(record.noted("checkpointed layer")), record.noted("tile")
        layers = f"{count} of {len(self.layers.all)} layers checkpointed"
        layers += " (use_reentrant=True was replaced)" if self.layers.options().get("use_reentrant") else ""
        idle = self.obstacle or (None if count else "no layer is checkpointed")
        unneeded = "the packs fit without it; ask for it in TrainingArguments, or lower memory_budget"
        rows = {self.name: Decision(bool(count), layers if count else unneeded)}

        assert self.destination is not None
        moved = self.offloader.bytes_moved if self.offloader and count and not self.trouble else 0
        if moved:
            place = f"to host memory, where {self.slowdown}" if self.slowdown else self.destination.text
            rows["offload"] = Decision(True, f"{format_bytes(moved)} moved {place}; {layers}")
        else:
            small = "the activations are too small to be worth moving, or fit without it; offload='disk' forces it"
            rows["offload"] = Decision(False, idle or f"{self.why_no_offload() or small}; {layers}")
        folder = self.destination.folder if moved else None
        rows["offload_dir"] = Decision(bool(folder), folder or "nothing goes to disk")

        verdicts = self.tiler.verdicts
        why = "slicing would change the blocks' output" if verdicts and not any(verdicts.values()) else None
        why = self.why_no_tiling() or idle or why or "the sequences are short, or fit without it"
        rows["tile_mlp"] = Decision(bool(tiles), f"long packs run in slices of {max(tiles):,} tokens" if tiles else why)
        return rows
