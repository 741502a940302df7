"""What the offloader asks of a place to keep bytes. State lives on the parcel and dies with the graph."""

from typing import Protocol

from torch import Tensor


class Parcel(Protocol):
    def prefetch(self) -> None:
        """Start bringing the bytes back."""

    def get(self) -> Tensor:
        """The bytes, on their own device. Works without a prefetch, and more than once."""


class Store(Protocol):
    def put(self, data: Tensor) -> Parcel | None:
        """Start moving a flat uint8 tensor. None means that it has to stay where it is."""

    def settle(self) -> None:
        """Finish what is under way, and let go of the tensors held for it."""
