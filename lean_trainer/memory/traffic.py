"""The bytes that a step moves between the tiers and about how long that takes, for the plan and the estimates."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from ..config import format_bytes
from ..modules.parts import streamer_of
from ..plan import counted
from ..saving import Counts
from ..utils.system import card_speed
from .parking import Parking
from .store import Home, Tier
from .streamer import Streamer

FROM_THE_HOST, FROM_A_DISK = 12e9, 1e9  # bytes a second: PCIe 3 with pinned memory, and an ordinary SSD
_FLOPS_OF_AN_A100, _FLOPS_OF_A_CORE = 150e12, 50e9  # that training reaches
_FLOPS_FOR_A_WEIGHT = 8  # for each token: a forward, its recompute and a backward


class Stored(NamedTuple):
    host: int = 0
    disk: int = 0


@dataclass(frozen=True)
class Traffic:
    """What waits off the device, for a step of this many `packs`."""

    frozen: Stored
    trained: Stored
    gradients: Stored
    state: Stored
    packs: int = 1
    on_a_cpu: bool = False

    def _trips(self) -> list[tuple[Stored, int, int]]:
        """How often each kind is read, and written. A sum of several packs is read once more, for its norm."""
        gradient_reads = 1 + (self.packs > 1)
        return [
            (self.frozen, 2 * self.packs, 0),
            (self.trained, 2 * self.packs + 1, 1),
            (self.gradients, gradient_reads, self.packs),
            (self.state, 1, 1),
        ]

    @property
    def moved(self) -> int:
        return sum(sum(stored) * (reads + writes) for stored, reads, writes in self._trips())

    @property
    def written(self) -> int:
        """To the disk."""
        return sum(stored.disk * writes for stored, _, writes in self._trips())

    @property
    def seconds(self) -> float:
        """If the system caches none of the files. A CPU reads the host's memory at no cost."""
        through_disk = sum(stored.disk * (reads + writes) for stored, reads, writes in self._trips())
        return (0 if self.on_a_cpu else self.moved) / FROM_THE_HOST + through_disk / FROM_A_DISK

    def tokens_to_hide(self, parameters: int, device: torch.device) -> int:
        """The tokens in a step whose computation takes as long as the moves."""
        rate = _FLOPS_OF_A_CORE * torch.get_num_threads() if self.on_a_cpu else _FLOPS_OF_AN_A100 * card_speed(device)
        return math.ceil(self.seconds * rate / (_FLOPS_FOR_A_WEIGHT * parameters))

    def places(self) -> str:
        kinds = {"optimizer state": self.state, "gradients": self.gradients}
        kinds |= {"trained weights": self.trained, "frozen weights": self.frozen}
        return "; ".join(
            f"{name}: {format_bytes(each.host)} in host memory and {format_bytes(each.disk)} in files"
            for name, each in kinds.items()
            if sum(each)
        )

    def cost(self) -> str:
        return (
            f"a step moves {format_bytes(self.moved)} and writes {format_bytes(self.written)} to disk, which takes "
            f"about {self.seconds:.1f} s at 12 GB/s to the host and 1 GB/s to a disk"
        )


def describe_weights(streamer: Streamer, counts: Counts, steps: int) -> str:
    layers: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for layer in (each for each in streamer.layers if each.pieces):
        places = ["on the device" if layer.stays else piece.home.tier for piece in layer.pieces]
        layers[places[-1]] += 1
        for place, piece in zip(places, layer.pieces, strict=True):
            sizes[place] += piece.home.tensor.nbytes
    shown = ["on the device", Tier.PINNED, *[Tier.HOST] * bool(sizes[Tier.HOST]), Tier.FILE]
    text = ", ".join(f"{counted(layers[place], 'layer')} ({format_bytes(sizes[place])}) {place}" for place in shown)
    if ends := streamer.bytes_of_the_ends:
        text += f"; {format_bytes(ends)} of the embeddings and head are read in parts"
    if steps:
        text += f"; a step moves {format_bytes(counts.streamed_bytes / steps)}"
    return text


def describe_optimizer(model: nn.Module, parking: Parking, state_bytes: int, counts: Counts, steps: int) -> str:
    streamer = streamer_of(model)
    layers = [] if streamer is None else [each for each in streamer.layers if not each.stays]
    pieces = [piece for layer in layers for piece in layer.pieces]
    traffic = Traffic(
        frozen=_stored([piece.home for piece in pieces if not piece.trains]),
        trained=_stored([piece.home for piece in pieces if piece.trains]),
        gradients=_stored(parking.gradient_homes()),
        state=_stored(parking.state_homes()),
        packs=max(1, round(counts.packs / max(steps, 1))),
        on_a_cpu=parking.device.type == "cpu",
    )
    if not getattr(parking.optimizer, "state", None):  # the plan is first shown before the optimizer has stepped
        assert parking.store is not None
        in_host = min(state_bytes, parking.store.pinned_room())
        traffic = replace(traffic, state=Stored(in_host, state_bytes - in_host))
    text = f"{traffic.places()}; {traffic.cost()}"
    wanted = traffic.tokens_to_hide(sum(each.numel() for each in model.parameters()), parking.device)
    if steps and counts.computed_positions / steps < wanted:
        text += (
            ". That is longer than the step's computation, so raise the batch size or gradient_accumulation_steps "
            f"until a step has about {wanted:,} tokens or more"
        )
    return text


def _stored(homes: list[Home]) -> Stored:
    on_disk = sum(home.tensor.nbytes for home in homes if home.tier == Tier.FILE)
    return Stored(sum(home.tensor.nbytes for home in homes) - on_disk, on_disk)
