"""The bytes that a step moves between the tiers and about how long that takes, for the plan and the estimates."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..config import format_bytes
from ..utils.system import card_speed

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
        kinds = {"optimizer state": self.state, "gradients": self.gradients, "trained weights": self.trained}
        phrases = [
            f"{name}: {format_bytes(each.host)} in host memory and {format_bytes(each.disk)} in files"
            for name, each in kinds.items()
            if sum(each)
        ]
        return "; ".join(phrases) or "the optimizer's state leaves the device as it is made"

    def cost(self, parameters: int, device: torch.device, tokens: float | None) -> str:
        """`tokens` are those of a step, if they are known."""
        text = (
            f"a step moves {format_bytes(self.moved)} and writes {format_bytes(self.written)} to disk, which takes "
            f"about {self.seconds:.1f} s at 12 GB/s to the host and 1 GB/s to a disk"
        )
        wanted = self.tokens_to_hide(parameters, device)
        if tokens is not None and tokens < wanted:
            text += (
                f". That is longer than the computation of its {tokens:,.0f} tokens, so raise the batch size or "
                f"gradient_accumulation_steps until a step has about {wanted:,} or more"
            )
        return text
