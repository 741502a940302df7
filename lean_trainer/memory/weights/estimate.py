"""What streaming would free and cost, from a model that has no weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...config import format_bytes
from ...utils.model import find_head, input_embeddings
from ...utils.nf4 import BYTES_PER_WEIGHT
from .movers import Copier, Mapper
from .sliced import SLICE_BYTES

_FROM_THE_HOST, _FROM_A_DISK = 12e9, 1e9  # bytes a second: PCIe 3 from pinned memory, and an ordinary SSD


@dataclass(frozen=True, repr=False)
class Streaming:
    """The bytes of weights that wait in `host` memory and on `disk`. Each pack fetches them twice, in `seconds`."""

    host: int
    disk: int
    seconds: float

    @staticmethod
    def of(streamed: int, host_room: int, on_a_cpu: bool) -> "Streaming":
        """On a CPU, what the host has room for is read from the system's cache at no cost."""
        host = min(streamed, host_room)
        disk = streamed - host
        return Streaming(host, disk, 2 * ((0 if on_a_cpu else streamed) / _FROM_THE_HOST + disk / _FROM_A_DISK))

    def __repr__(self) -> str:
        if not self.host + self.disk:
            return "No weights are streamed."
        return (
            f"{format_bytes(self.host)} of weights wait in host memory and {format_bytes(self.disk)} on disk. Fetching "
            f"them takes about {self.seconds:.1f} s for each pack, at 12 GB/s from the host and 1 GB/s from the disk. "
            "A pack that computes for longer than that hides it."
        )


def streamable_bytes(model: nn.Module, layers: Sequence[nn.Module], quantised: bool, device: torch.device) -> int:
    def size(weight: Tensor) -> float:
        return weight.numel() * (BYTES_PER_WEIGHT if quantised else weight.itemsize)

    sizes = [
        sum(size(each) for each in layer.parameters() if each.ndim > 1 and not each.requires_grad) for layer in layers
    ]
    ends: set[Any] = {each.weight for each in (input_embeddings(model), find_head(model)) if each is not None}
    mover, kind = (Mapper, "cpu") if device.type == "cpu" else (Copier, "accelerator")
    in_flight = mover.layers_in_flight * max(sizes) + 2 * SLICE_BYTES[kind]
    return max(0, int(sum(sizes) + sum(each.nbytes for each in ends) - in_flight))
