"""What of a run is off the device. It leaves in the order in which a step touches it least.

That is the optimizer's state, the gradients, the frozen weights, and last the weights that train. Where little trains,
the frozen weights go first, since moving the rest would free next to nothing.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from .. import compat
from ..core import RunContext
from ..modules.forwards import choose_kernels_for
from ..modules.parts import keep_4bit_trainable, streamer_of, without_peft
from ..saving import Counts, Decision, Idle, first_reason, switched_off
from ..utils import system
from ..utils.system import MappedFiles, can_drop_pages
from .files import default_folder
from .footprint import Footprint, footprint
from .handover import hand_over, move_the_rest, parts_of, slice_ends, streamed_ids
from .layer_scope import Layers
from .parking import Movable, Parking, is_movable, stepping_bytes
from .pieces import streamable
from .store import LEDGER, Store, Streams
from .streamer import Streamer
from .traffic import describe_optimizer, describe_weights

STREAMING, PARKING = "stream_weights", compat.PARKING
_LARGEST_SHARE_OF_THE_HEAD = 1 / 3  # of the budget that is free once the layers are streamed


def trains_little(whole: Footprint) -> bool:
    return whole.gradients + whole.optimizer < whole.weights / 8


def streams_for(device: torch.device) -> Callable[[torch.device], Streams] | None:
    if not system.has_own_allocator(device):
        return None
    return Streams


def _warn(message: str) -> None:
    warnings.warn(f"Off the device, {message}. The result is the same.", stacklevel=2)


class Tiers:
    def __init__(self, model: nn.Module, context: RunContext) -> None:
        self.model, self.context = model, context
        self.parking: Parking = context.parking
        self.streamer: Streamer | None = streamer_of(model)
        self.least_spare = float("inf")  # at any step so far. Layers only ever leave, so none moves to and fro
        self.is_arranged, self.has_disk = True, False
        if self.streamer is not None and self.streamer.trained_bytes and not self.parking.holds_gradients:
            self._hold(gradients=True)  # an earlier trainer has streamed them

    def relief(self) -> Footprint:
        """The bytes that need no room, if no layer stays."""
        model, context, parking, streamer = self.model, self.context, self.parking, self.streamer
        stepping = stepping_bytes(model, context.optimizer, context.device, parking.holds_state)
        weights = 0 if streamer is None else streamer.own_bytes - streamer.bytes_in_flight
        if not parking.holds_state:
            return Footprint(weights, 0, 0, stepping=stepping)
        movable = self._movable()
        return Footprint(weights, movable.gradients * parking.holds_gradients, movable.state, stepping=stepping)

    def resident(self) -> Footprint:
        return footprint(self.model, self.context.optimizer).less(self.relief())

    def _movable(self) -> Movable:
        return Movable.of(self.model, self.context.optimizer, self.context.device)

    @property
    def kept_bytes(self) -> int:
        if self.streamer is None:
            return 0
        return self.streamer.kept_bytes

    def unread_bytes(self, models: nn.Module) -> int:
        """The weights that need room, but that the resident size lacks, as they lie unread in a mapped file."""
        streamed = streamed_ids(self.streamer)
        weights = [weight for weight in models.parameters() if id(weight) not in streamed]
        parts = [part for weight in weights for part in parts_of(weight) if type(part) is Tensor]
        return sum(pages.unread_bytes() for pages in map(MappedFiles().pages_of, parts) if pages is not None)

    def _why_nothing_leaves(self) -> str | None:
        context, device = self.context, self.context.device
        if context.engine or context.sharding:
            return f"{context.engine or context.sharding} places the weights and the optimizer itself"
        if getattr(self.model, "hf_device_map", None):
            return "it needs a model that is loaded without a device_map over several devices"
        if not system.has_own_allocator(device) and not (device.type == "cpu" and can_drop_pages()):
            return "it needs a GPU with its own memory, or a CPU under Linux"
        return context.unsupported

    def why_optimizer_stays(self) -> str | None:
        why = first_reason(
            (not self.context.config.offload_optimizer, switched_off(PARKING)),
            (not self.context.may_discard_gradients, "DeepSpeed or the optimizer takes the gradients during backward"),
        )
        return why or compat.why_lost(PARKING) or self._why_nothing_leaves()

    def _why_layers_stay(self) -> str | None:
        why = self.context.weights_stay or compat.why_lost(STREAMING) or self._why_nothing_leaves()
        if why or not self.context.compiled:
            return why or Layers(self.model).obstacle
        return "torch.compile cannot follow weights that move"

    def why_weights_stay(self) -> str | None:
        if not any(streamable(self.model, Layers(self.model).all, trained=False)):
            return self._why_layers_stay() or self.why_optimizer_stays() or "no layer has frozen dense or 4-bit weights"
        if not self.context.config.stream_weights:
            return switched_off(STREAMING)
        return self._why_layers_stay()

    def note_on_optimizer(self) -> str:
        """For a message that says that the run does not fit."""
        if self.parking.holds_state or not self._movable().state:
            return ""
        why = self.why_optimizer_stays() or self.parking.obstacle()
        return f" The optimizer stays on the device: {why}." if why else ""

    def move_more(self, available: float, may_stream: bool = True) -> bool:
        """Take the next thing off the device. False if nothing is left. `available` is for the model and its step."""
        whole = footprint(self.model, self.context.optimizer)
        parking: list[Callable[[], bool]] = [self._park_state, self._park_gradients]
        frozen: list[Callable[[], bool]] = (
            [partial(self._stream_frozen, available), self._slice_head] if may_stream else []
        )
        moves = [*frozen, *parking] if trains_little(whole) else [*parking, *frozen]
        return any(move() for move in moves) or (may_stream and self._stream_trained())

    def _may_park(self) -> bool:
        return not (self.why_optimizer_stays() or self.parking.obstacle())

    def _park_state(self) -> bool:
        return not self.parking.holds_state and self._movable().state > 0 and self._may_park() and self._hold(False)

    def _park_gradients(self) -> bool:
        is_worth_it = not self.parking.holds_gradients and self._movable().gradients > 0
        return is_worth_it and self._may_park() and self._hold(gradients=True)

    def _hold(self, gradients: bool) -> bool:
        if self.parking.store is None:
            self.parking.open(self.new_store(), self.context.device)
        self.parking.holds_state, self.parking.holds_gradients = True, gradients
        self.has_disk = False
        self.parking.gather_state()
        return True

    def new_store(self) -> Store:
        folder = str(self.context.config.offload_dir or default_folder())
        return Store(LEDGER.limit(), folder, streams_for(self.context.device), _warn, _warn)

    def require_disk(self) -> None:
        """Before a step that will make homes for the state and the gradients."""
        parking = self.parking
        if parking.store is not None and not self.has_disk:
            movable, made = self._movable(), [*parking.state_homes(), *parking.gradient_homes()]
            wanted = movable.state + movable.sums * parking.holds_gradients
            parking.store.require_room(wanted - sum(home.tensor.nbytes for home in made))
            self.has_disk = True

    def _stream_frozen(self, available: float) -> bool:
        if not self.context.config.stream_weights or not self._stream(trained=False):
            return False
        assert self.streamer is not None
        slice_ends(self.model, self.streamer, _LARGEST_SHARE_OF_THE_HEAD * (available - self.resident().total))
        return True

    def _slice_head(self) -> bool:
        if self.streamer is None or not self.context.config.stream_weights:
            return False
        return slice_ends(self.model, self.streamer, 0)

    def _stream_trained(self) -> bool:
        is_ddps = sum(map(is_movable, self.context.in_buckets)) > 1  # it always keeps the smallest
        return self.parking.holds_gradients and not is_ddps and self._stream(trained=True)

    def _stream(self, trained: bool) -> bool:
        """Hand the layers' weights of one kind to the streamer. False if it has them already, or cannot take any."""
        model, device, streamer = self.model, self.context.device, self.streamer
        if streamer is not None and any(piece.trains == trained for each in streamer.layers for piece in each.pieces):
            return False
        layers = Layers(model).all
        chosen = streamable(model, layers, trained)
        if self._why_layers_stay() or not any(chosen):
            return False
        keep_4bit_trainable(model)
        if streamer is not None:
            streamer.keep(0)
        store = self.new_store() if streamer is None else streamer.store
        mapped = MappedFiles()
        found = [hand_over(weights, store, mapped, device, trained) for weights in chosen]
        self.streamer = streamer or Streamer(layers, store, device)
        for layer, pieces in zip(self.streamer.layers, found, strict=True):
            layer.pieces += pieces
        self.is_arranged = False
        return True

    def arrange(self, available: float) -> None:
        """After `move_more`: put all that is not streamed on the device."""
        if self.streamer is not None and not self.is_arranged:
            self.streamer.room = max(0.0, available - self.resident().total)
            move_the_rest(self.model, self.streamer, self.context.device)
            choose_kernels_for(without_peft(self.model), self.context.device)
            system.trim_heap()
        self.is_arranged = True

    def keep(self, spare: float, offloaded: float = 0) -> None:
        """Let as many layers stay as fit in these bytes. The others leave pinned room for the `offloaded` bytes."""
        self.least_spare = min(self.least_spare, spare)
        if self.streamer is None:
            return
        try:
            self.streamer.keep(self.least_spare)
        except (RuntimeError, MemoryError) as error:
            if not system.is_out_of_memory(error):
                raise
            self.least_spare = self.kept_bytes / 2
            self.streamer.keep(self.least_spare)
        self.streamer.pin(2 * offloaded)  # their blocks come in powers of two

    @contextmanager
    def around_pack(self, counts: Counts) -> Iterator[None]:
        streamer = self.streamer
        with self.parking.collecting(self.model):
            if streamer is None:
                yield
                return
            before = streamer.all_bytes_moved
            with streamer.in_a_pack(is_users=bool(self.context.users_objective) and not self.context.masks_padding):
                yield
            counts.streamed_bytes += streamer.all_bytes_moved - before

    def status(self, counts: Counts, steps: int) -> dict[str, Decision]:
        streamer, parking = self.streamer, self.parking
        if streamer is None:
            weights = Decision(False, Idle(self.why_weights_stay() or "the weights fit in the budget"))
        else:
            weights = Decision(True, describe_weights(streamer, counts, steps))
        if parking.holds_state:
            optimizer = Decision(True, describe_optimizer(self.model, parking, self._movable().state, counts, steps))
        else:
            idle = Idle(self.why_optimizer_stays() or "the optimizer fits in the budget")
            optimizer = Decision(False, parking.known_obstacle() or idle)
        return {STREAMING: weights, PARKING: optimizer}
