"""The planner's side of streaming: when it starts during a run, how many layers stay, and the plan's row."""

from collections import Counter

from torch import nn

from ...config import format_bytes
from ...core import Record, RunContext
from ...plan import Decision, counted
from ...utils.streamed import streamer_of
from .homes import Tier
from .placement import NAME, slice_ends, start, why_not_streamed
from .streamer import Streamer

MOVED = "streamed bytes"


class Tiers:
    def __init__(self, model: nn.Module, context: RunContext) -> None:
        self.model, self.context = model, context
        self.streamer: Streamer | None = streamer_of(model)
        self.least_spare = float("inf")  # at any step so far. Layers only ever leave, so none moves to and fro

    @property
    def relief(self) -> int:
        """The bytes of weights that need no room, if no layer stays."""
        return 0 if self.streamer is None else self.streamer.own_bytes - self.streamer.bytes_in_flight

    @property
    def kept_bytes(self) -> int:
        return 0 if self.streamer is None else self.streamer.kept_bytes

    @property
    def bytes_moved(self) -> int:
        return 0 if self.streamer is None else self.streamer.all_bytes_moved

    def stream_more(self, available: float) -> bool:
        """Start to stream, or else stream the head too. False if neither can be done."""
        if self.streamer is not None:
            return slice_ends(self.model, self.streamer, 0)
        if why_not_streamed(self.model, self.context):
            return False
        self.streamer = start(self.model, self.context, available)
        return True

    def keep(self, spare: float) -> None:
        """Let as many layers stay as fit in these bytes."""
        self.least_spare = min(self.least_spare, spare)
        if self.streamer is not None:
            self.streamer.keep(self.least_spare)
            self.streamer.pin()

    def rest(self) -> None:
        if self.streamer is not None:
            self.streamer.rest()

    def status(self, record: Record, steps: int) -> dict[str, Decision]:
        if self.streamer is None:
            return {
                NAME: Decision(False, why_not_streamed(self.model, self.context) or "the weights fit in the budget")
            }
        layers: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        for layer in (each for each in self.streamer.layers if each.pieces):
            places = ["on the device" if layer.stays else piece.home.tier for piece in layer.pieces]
            layers[places[-1]] += 1
            for place, piece in zip(places, layer.pieces, strict=True):
                sizes[place] += piece.home.tensor.nbytes
        shown = ["on the device", Tier.PINNED, *[Tier.HOST] * bool(sizes[Tier.HOST]), Tier.FILE]
        text = ", ".join(f"{counted(layers[place], 'layer')} ({format_bytes(sizes[place])}) {place}" for place in shown)
        if ends := self.streamer.bytes_of_the_ends:
            text += f"; {format_bytes(ends)} of the embeddings and head are read in parts"
        if steps:
            text += f"; a step moves {format_bytes(record.counts[MOVED] / steps)}"
        return {NAME: Decision(True, text)}
