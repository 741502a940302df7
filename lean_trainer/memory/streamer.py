"""Which layers' weights are on the device at each moment.

Hooks fetch a layer before its forward, and again when its output's gradient arrives, and each fetch starts the next.
They stay on the model after training, so that it can still generate. A streamed layer has to be checkpointed: otherwise
what it saves for backward would keep its weights on the device.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import compat
from ..ops.twins import inputs_of_backward
from ..utils.distributed import local_ranks
from ..utils.patch import swap
from ..utils.system import MappedFiles
from .layer_scope import listen
from .movers import Arrivals, mover_for
from .pieces import Ends, Piece, release_from_graph
from .store import Home, Store, Tier, as_bytes

_GOLDEN_RATIO = 0.6180339887


class Streamer:
    def __init__(self, layers: Sequence[nn.Module], store: Store, device: torch.device) -> None:
        self.store, self.device, self.copies = store, device, store.streams_of is not None
        self.mover = mover_for(store, device)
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
                layer.keep_changes()
                layer.stays = False
        self.rest()
        for layer in staying:
            layer.fetch()
            layer.stays = True

    def pin(self, reserved: float) -> None:
        """Move the streamed weights to pinned memory, as far as there is room beside the `reserved` bytes.

        A machine's ranks share the pages of a frozen weight's file, so it stays there.
        """
        reserved = max(reserved, self.store.reserved)
        for piece in (piece for layer in self.layers if not layer.is_present for piece in layer.pieces):
            is_shared = local_ranks() > 1 and piece.home.tier == Tier.FILE and not piece.trains
            if piece.home.tier != Tier.PINNED and not is_shared and self.store.may_pin and piece.is_at_home():
                earlier = piece.home
                earlier.load()
                piece.home = self.store.pinned_home(earlier.tensor, self.device, reserved) or earlier
                piece.put(piece.home.tensor)
                earlier.drop()
                if piece.home is earlier:
                    return

    @contextmanager
    def serving(self, twins: Mapping[int, Tensor]) -> Iterator[None]:
        """Stream these twins in place of the weights with those ids. A twin that is elsewhere is left alone."""
        self.rest()
        try:
            with ExitStack() as stack:
                for layer in (each for each in self.layers if not each.stays):
                    pieces = [replace(each, owner=twins.get(id(each.owner), each.owner)) for each in layer.pieces]
                    stack.enter_context(swap(layer, "pieces", pieces))
                stack.callback(self.rest)
                yield
        finally:
            self.drop_pages()

    @contextmanager
    def in_a_pack(self, is_users: bool) -> Iterator[None]:
        """`is_users` says that the objective is unknown code. The layer scope trims the heap, as the budget needs."""
        with ExitStack() as stack:
            stack.callback(self.rest)
            if not self.copies:
                stack.enter_context(swap(self.mover, "heap", lambda: None))
            elif is_users and self.trained_bytes:
                owners = {id(piece.owner) for layer in self.layers for piece in layer.pieces if piece.trains}
                stack.enter_context(_NoInputs(owners))
            yield

    @property
    def homes(self) -> list[Home]:
        return [*(home for layer in self.layers for home in layer.homes), *(end.piece.home for end in self.ends.all)]

    @property
    def trained_bytes(self) -> int:
        return sum(piece.home.tensor.nbytes for layer in self.layers for piece in layer.pieces if piece.trains)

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


class _NoInputs(TorchFunctionMode):
    """Autograd cannot find a weight that has changed its device since the forward, and may take it for unused."""

    def __init__(self, owners: set[int]) -> None:
        super().__init__()
        self.owners = owners

    def __torch_function__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if self.owners.intersection(map(id, compat.tree_leaves(inputs_of_backward(func, args, kwargs)))):
            raise RuntimeError(
                "Your objective asks autograd for the gradient of single weights, which it cannot give while they are "
                "streamed. Call backward() and read .grad instead, or raise memory_budget."
            )
        return func(*args, **kwargs)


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

    @property
    def homes(self) -> list[Home]:
        return [piece.home for piece in self.pieces]

    def prefetch(self) -> None:
        if self.is_present or self.arrivals is not None:
            return
        for piece in [each for each in self.pieces if not each.is_at_home()]:
            piece.put(piece.read().to(self.streamer.device))
            self.pieces.remove(piece)
        self.arrivals = self.streamer.mover.prefetch(self.homes)

    def fetch(self) -> None:
        self.prefetch()
        if self.arrivals is not None:
            self.is_present = True  # first, so that an interruption leaves it to be dropped
            for piece, data in zip(self.pieces, self.streamer.mover.receive(self.homes, self.arrivals), strict=True):
                if self.streamer.copies:
                    piece.put(data)
            self.arrivals = None
            self.streamer.bytes_moved += self.size

    def drop(self) -> None:
        if self.arrivals is not None:
            self.streamer.mover.abandon(self.arrivals)
            self.arrivals = None
        if self.is_present and not self.stays:
            for piece in self.pieces if self.streamer.copies else ():
                piece.put(piece.home.tensor)
            self.streamer.mover.drop(self.homes)
            self.is_present = False

    def keep_changes(self) -> None:
        """Before a layer that has been on the device between steps is dropped."""
        for piece in self.pieces if self.streamer.copies else ():
            current = piece.read().cpu()
            if piece.trains and (current.shape, current.dtype) == (piece.home.tensor.shape, piece.home.tensor.dtype):
                piece.home.write(current)
            elif piece.trains:
                piece.home = self.streamer.store.new_home(current.contiguous(), self.streamer.device)
            elif not as_bytes(current).equal(as_bytes(piece.home.tensor)):
                piece.home = self.streamer.store.home_of(current.contiguous(), MappedFiles())
            piece.home.drop()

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
        torch.clear_autocast_cache()  # which would keep a cast of each weight that trains
        if hidden is None:
            self.streamer.rest()
        elif hidden.grad_fn is not None and self.streamer.copies and not self.stays:
            release_from_graph(hidden, self.first_node, self.module)

    def before_backward(self) -> None:
        self.streamer.enter(self, -1)
        compat.after_backward(self.drop)
