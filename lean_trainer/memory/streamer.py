"""Which layers' weights are on the device at each moment.

Hooks fetch a layer before its forward, and again when its output's gradient arrives, and each fetch starts the next.
They stay on the model after training, so that it can still generate. A streamed layer has to be checkpointed: otherwise
what it saves for backward would keep its weights on the device.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..utils.system import HeapWatch, MappedFiles
from .layer_scope import listen
from .pieces import Ends, Piece, release_from_graph
from .store import Store, Streams, Tier, as_bytes, viewed_like

Pieces = Sequence[Piece]
Arrivals = list[tuple[Tensor, Any]]  # the memory of each piece, and the event after which it holds the piece
_GOLDEN_RATIO = 0.6180339887


class Mapper:
    """On a CPU a weight is used where it lies, and only its pages come and go."""

    layers_in_flight = 1

    def __init__(self) -> None:
        # Passes outside a step, such as the probes, leave freed pages in the heap for every layer too.
        self.heap = HeapWatch(ceiling=0)

    def prefetch(self, pieces: Pieces) -> Arrivals:
        for pages in filter(None, (piece.home.pages for piece in pieces)):
            pages.read_ahead()
        return []

    def receive(self, pieces: Pieces, arrivals: Arrivals) -> None:
        for piece in pieces:
            piece.home.load()

    def abandon(self, arrivals: Arrivals) -> None:
        pass

    def drop(self, pieces: Pieces) -> None:
        for piece in pieces:
            piece.home.drop()
        self.heap()

    def keep_changes(self, pieces: Pieces) -> None:
        """Before a layer that has been on the device between steps is dropped."""


class Copier:
    """On an accelerator each fetch is a copy on a side stream."""

    layers_in_flight = 3  # one runs, one arrives, and the last kernels of a third may still hold theirs

    def __init__(self, streams: Streams, store: Store) -> None:
        self.streams, self.store = streams, store
        self.staged: deque[Any] = deque()  # the last event of each fetch that went through staging buffers

    def prefetch(self, pieces: Pieces) -> Arrivals:
        while len(self.staged) > 1:
            self.streams.make_host_wait(self.staged.popleft())
        sources = list(map(self._source, pieces))
        arrivals: Arrivals = []
        try:
            for piece, source in zip(pieces, sources, strict=True):
                arrivals.append(self._start(piece, source))
        except BaseException:
            self.abandon(arrivals)
            raise
        events = [event for piece, (_, event) in zip(pieces, arrivals, strict=True) if piece.home.tier != Tier.PINNED]
        self.staged += [event for event in events if event is not None][-1:]
        return arrivals

    def _source(self, piece: Piece) -> Tensor | None:
        """Pinned bytes to copy from, if there can be any."""
        home = piece.home
        if home.tier == Tier.PINNED:
            return as_bytes(home.tensor)
        staging = self.store.pinned(home.tensor.nbytes, self.streams.device)
        if staging is not None:
            home.load()
            staging.copy_(as_bytes(home.tensor))
            home.drop()
        return staging

    def _start(self, piece: Piece, source: Tensor | None) -> tuple[Tensor, Any]:
        destination = self.streams.empty(piece.home.tensor.nbytes)
        if source is None:  # in the compute stream's own order
            piece.home.load()
            destination.copy_(as_bytes(piece.home.tensor))
            piece.home.drop()
            return destination, None
        self.streams.wait_for_compute()  # wait 3
        return destination, self.streams.copy(destination, source)

    def receive(self, pieces: Pieces, arrivals: Arrivals) -> None:
        if (event := _last_event(arrivals)) is not None:
            self.streams.make_compute_wait(event)  # wait 4
        for piece, (data, _) in zip(pieces, arrivals, strict=True):
            piece.put(viewed_like(data, piece.home.tensor))

    def abandon(self, arrivals: Arrivals) -> None:
        if (event := _last_event(arrivals)) is not None:
            self.streams.make_compute_wait(event)  # wait 4

    def drop(self, pieces: Pieces) -> None:
        for piece in pieces:
            piece.put(piece.home.tensor)

    def keep_changes(self, pieces: Pieces) -> None:
        for piece in pieces:
            current = piece.read().cpu()
            if not as_bytes(current).equal(as_bytes(piece.home.tensor)):
                piece.home = self.store.home_of(current.contiguous(), MappedFiles())
            piece.home.drop()


def _last_event(arrivals: Arrivals) -> object:
    return next((event for _, event in reversed(arrivals) if event is not None), None)


class Streamer:
    def __init__(self, layers: Sequence[nn.Module], store: Store, device: torch.device) -> None:
        self.store, self.device, self.copies = store, device, store.streams_of is not None
        self.mover = Mapper() if store.streams_of is None else Copier(store.streams_of(device), store)
        self.layers = [StreamedLayer(self, index, module) for index, module in enumerate(layers)]
        self.ends = Ends(device)
        self.bytes_moved = 0
        self.room = 0.0  # that the budget leaves for a step, and for layers that stay
        for layer in self.layers:
            listen(layer.module, layer)

    def enter(self, layer: "StreamedLayer", direction: int) -> None:
        """Leave on the device, beside the layers that stay, only this one and the next in this direction."""
        onward = self.layers[layer.index + 1 :] if direction > 0 else self.layers[: layer.index][::-1]
        following = next((each for each in onward if each.pieces and not each.stays), None)
        for other in self.layers:
            if other is not layer and other is not following:
                other.drop()
        layer.fetch()
        if following is not None:
            following.prefetch()

    def rest(self) -> None:
        """Drop all that does not stay."""
        for layer in self.layers:
            layer.drop()

    def drop_pages(self) -> None:
        """Drop the pages that someone has read outside the layers' calls."""
        for layer in self.layers:
            layer.drop_pages()
        for end in self.ends.all:
            end.piece.home.drop()

    def keep(self, size: float) -> None:
        """Let layers of this many bytes stay on the device, spread evenly so that the others' copies hide best."""
        staying = []
        for layer in sorted(self.layers, key=lambda each: each.index * _GOLDEN_RATIO % 1):
            size -= layer.size
            if size >= 0 and layer.pieces:
                staying.append(layer)
        for layer in self.layers:
            if layer.stays and layer not in staying:
                self.mover.keep_changes(layer.pieces)
                layer.stays = False
        self.rest()
        for layer in staying:
            layer.fetch()
            layer.stays = True

    def pin(self, reserved: float) -> None:
        """Move the streamed weights to pinned memory, as far as there is room beside the `reserved` bytes."""
        for piece in (piece for layer in self.layers if not layer.is_present for piece in layer.pieces):
            if piece.home.tier != Tier.PINNED and self.store.may_pin and piece.is_at_home():
                earlier = piece.home
                earlier.load()
                piece.home = self.store.pinned_home(earlier.tensor, self.device, reserved) or earlier
                piece.put(piece.home.tensor)
                earlier.drop()
                if piece.home is earlier:
                    return

    @property
    def kept_bytes(self) -> int:
        return sum(layer.size for layer in self.layers if layer.stays)

    @property
    def bytes_of_the_ends(self) -> int:
        return sum(end.sliced.source.nbytes for end in self.ends.all)

    @property
    def own_bytes(self) -> int:
        """The bytes of all the weights that it has charge of."""
        return sum(layer.size for layer in self.layers) + self.bytes_of_the_ends

    @property
    def bytes_in_flight(self) -> int:
        slices = max((end.sliced.slice_bytes for end in self.ends.all), default=0)
        return self.mover.layers_in_flight * max(layer.size for layer in self.layers) + 2 * slices

    @property
    def all_bytes_moved(self) -> int:
        return self.bytes_moved + sum(end.sliced.meter[0] for end in self.ends.all)


class StreamedLayer:
    def __init__(self, streamer: Streamer, index: int, module: nn.Module) -> None:
        self.streamer, self.index, self.module = streamer, index, module
        self.pieces: list[Piece] = []
        self.arrivals: Arrivals | None = None
        self.is_present = False
        self.stays = False
        self.first_node = 0

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the model holds its own weights, and streams nothing."""
        return type(None), ()

    @property
    def size(self) -> int:
        return sum(piece.home.tensor.nbytes for piece in self.pieces)

    def prefetch(self) -> None:
        if self.is_present or self.arrivals is not None:
            return
        for piece in [each for each in self.pieces if not each.is_at_home()]:
            piece.put(piece.read().to(self.streamer.device))
            self.pieces.remove(piece)
        self.arrivals = self.streamer.mover.prefetch(self.pieces)

    def fetch(self) -> None:
        self.prefetch()
        if self.arrivals is not None:
            self.is_present = True  # first, so that an interruption leaves it to be dropped
            self.streamer.mover.receive(self.pieces, self.arrivals)
            self.arrivals = None
            self.streamer.bytes_moved += self.size

    def drop(self) -> None:
        if self.arrivals is not None:
            self.streamer.mover.abandon(self.arrivals)
            self.arrivals = None
        if self.is_present and not self.stays:
            self.streamer.mover.drop(self.pieces)
            self.is_present = False

    def drop_pages(self) -> None:
        if not self.stays or self.streamer.copies:
            for piece in self.pieces:
                piece.home.drop()

    @contextmanager
    def held(self) -> Iterator[None]:
        was_present = self.is_present
        try:
            self.fetch()
            yield
        finally:
            if not was_present:
                self.drop()

    def before_forward(self) -> None:
        self.first_node = compat.next_node_number()
        self.streamer.enter(self, 1)

    def after_forward(self, hidden: Tensor | None) -> None:
        self.drop()
        if hidden is None:
            self.streamer.rest()
        elif hidden.grad_fn is not None and self.streamer.copies and not self.stays:
            release_from_graph(hidden, self.first_node, self.module)

    def before_backward(self) -> None:
        self.streamer.enter(self, -1)
        compat.after_backward(self.drop)
