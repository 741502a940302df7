"""The saving that moves the inputs of checkpointed layers off the device."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ...config import format_bytes
from ...core import Capabilities, Pack, Record, RunContext, Saving
from ...plan import Decision
from ...utils.fallback import Switch
from ...utils.patch import swap
from ..checkpointing import Checkpointing
from .hooks import Offloader, choose_store

_TOO_SMALL = "the activations are too small to be worth moving, or fit without it; offload='disk' forces it"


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
