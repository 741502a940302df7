"""Deciding that a model's frozen weights have to be streamed, and handing them to a `Streamer`."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..config import format_bytes
from ..core import RunContext
from ..modules.forwards import choose_kernels_for, is_offloaded
from ..modules.parts import find_head, input_embeddings, keep_4bit_trainable, streamer_of, without_peft
from ..plan import counted
from ..saving import Counts, Decision, Idle, switched_off
from ..utils import system
from ..utils.distributed import world_size
from ..utils.patch import swap
from ..utils.system import MappedFiles, can_drop_pages
from .files import default_folder
from .footprint import DEVICE_RESERVE, budget_of, footprint, local_bytes
from .layer_scope import Layers
from .pieces import Piece, attributes_of, streamable
from .store import LEDGER, Store, Streams, Tier
from .streamer import Streamer

NAME = "stream_weights"
_ROOM_FOR_THE_CHECKS = 96 << 20
_LARGEST_SHARE_OF_THE_HEAD = 1 / 3  # of the budget that is free once the layers are streamed


def streams_for(device: torch.device) -> Callable[[torch.device], Streams] | None:
    if device.type == "cpu":
        return None
    return Streams


def why_not_streamed(model: nn.Module, context: RunContext) -> str | None:
    device, layers = context.device, Layers(model)
    if not context.config.stream_weights:
        return switched_off(NAME)
    if why := context.weights_stay or compat.why_lost(NAME):
        return why
    if world_size() > 1 or context.sharding or getattr(model, "hf_device_map", None):
        return "it needs one process and one device, and a model that is loaded without a device_map over several"
    if context.unsupported or layers.obstacle or context.compiled:
        return context.unsupported or layers.obstacle or "torch.compile cannot follow weights that move"
    if not system.has_own_allocator(device) and not (device.type == "cpu" and can_drop_pages()):
        return "it needs a GPU with its own memory, or a CPU under Linux"
    if any(streamable(model, layers.all)):
        return None
    return "no layer has frozen dense or 4-bit weights"


def place(model: nn.Module, context: RunContext) -> None:
    """Before the model goes to its device: stream its weights if the budget cannot hold them."""
    if any(each.is_meta and each.requires_grad for each in model.parameters()) and any(
        map(is_offloaded, model.modules())
    ):
        raise ValueError(
            "This model's device_map offloads weights that train, which accelerate cannot do. Load it without a "
            "device_map, with load_model or from_pretrained: LeanTrainer streams the frozen weights that do not fit."
        )
    if streamer_of(model) is not None and context.weights_stay:
        raise ValueError(f"This model's weights are streamed, and must not be: {context.weights_stay}. Load it again.")
    if streamer_of(model) is not None or world_size() > 1 or getattr(model, "hf_device_map", None):
        return
    fixed, budget = footprint(model, context.optimizer), budget_of(context)
    most = (
        fixed.total
        + _ROOM_FOR_THE_CHECKS
        + (system.resident_bytes() if context.device.type == "cpu" else DEVICE_RESERVE)
    )
    if most <= budget:
        return
    why_not = why_not_streamed(model, context)
    if why_not is None and fixed.total + _beside_the_model(model, context.device) > budget:
        start(model, context, budget - _beside_the_model(model, context.device))
    elif context.weights_stay and fixed.total + _beside_the_model(model, context.device) > budget:
        raise ValueError(
            f"The weights do not fit in {format_bytes(budget)}, and cannot be streamed: {context.weights_stay}. "
            "Generate without vLLM, raise memory_budget, or load the model in 4 bits."
        )
    elif why_not and system.has_own_allocator(context.device) and fixed.weights > system.capacity(context.device):
        raise ValueError(
            f"The weights take {format_bytes(fixed.weights)}, more than the device has, and cannot be streamed: "
            f"{why_not}. Only frozen weights can be, so train LoRA adapters; or load it in 4 bits with load_model."
        )


def _beside_the_model(model: nn.Module, device: torch.device) -> int:
    """What is held besides. On a CPU the weights are in the resident size only as far as they have been read."""
    if device.type != "cpu":
        return DEVICE_RESERVE + _ROOM_FOR_THE_CHECKS
    mapped, unmapped = MappedFiles(), 0
    for part in (part for weight in model.parameters() for part in _parts(weight)):
        pages = mapped.pages_of(part)
        if pages is None or pages.is_changed():
            unmapped += part.nbytes
        else:
            pages.drop()
    system.trim_heap()
    return max(0, system.resident_bytes() - unmapped) + _ROOM_FOR_THE_CHECKS


def _parts(weight: Any) -> list[Tensor]:
    if hasattr(weight, "__tensor_flatten__"):
        return [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
    return [weight.data, *([weight.quant_state.absmax] if getattr(weight, "quant_state", None) else [])]


def start(model: nn.Module, context: RunContext, available: float) -> Streamer:
    """Stream every layer, and put all else on the device. `available` is the budget for the model and its step."""
    keep_4bit_trainable(model)
    device, layers = context.device, Layers(model).all
    streams = streams_for(device)
    folder = str(context.config.offload_dir or default_folder())
    store, mapped = Store(LEDGER.limit(), folder, streams, _warn, _warn), MappedFiles()
    found: list[list[Piece]] = []
    for weights in streamable(model, layers):
        found.append([])
        for owner, name in (each for weight in weights for each in attributes_of(*weight, device)):
            found[-1].append(piece := Piece(owner, name, store.home_of(getattr(owner, name), mapped)))
            piece.put(piece.home.tensor)  # at once, so that the memory is freed as the files are written
            piece.home.drop()
    streamer = Streamer(layers, store, device)
    for layer, pieces in zip(streamer.layers, found, strict=True):
        layer.pieces = pieces
    free = available - (footprint(model, context.optimizer).total - streamer.own_bytes + streamer.bytes_in_flight)
    slice_ends(model, streamer, _LARGEST_SHARE_OF_THE_HEAD * free)
    streamer.room = max(0.0, free)
    _move_the_rest(model, streamer, device)
    choose_kernels_for(without_peft(model), device)
    system.trim_heap()
    return streamer


def _warn(message: str) -> None:
    warnings.warn(f"{NAME}: {message}. The result is the same.", stacklevel=2)


def slice_ends(model: nn.Module, streamer: Streamer, largest_head: float) -> bool:
    """Stream frozen embeddings, which costs nearly nothing, and a frozen head above this size. False if none is new."""
    embeddings, head = (getattr(each, "weight", None) for each in (input_embeddings(model), find_head(model)))
    chosen = [head] if head is not None and local_bytes(head) > largest_head else []
    if embeddings is not head:
        chosen.append(embeddings)
    chosen = [each for each in chosen if type(each) is nn.Parameter and not each.requires_grad and each.ndim == 2]
    chosen = [each for each in chosen if not streamer.ends.holds(each)]
    for weight in chosen:
        streamer.ends.add(model, weight, streamer.store.home_of(weight.data.contiguous(), MappedFiles()))
    return bool(chosen)


def _streamed_ids(streamer: Streamer | None) -> set[int]:
    if streamer is None:
        return set()
    in_layers = {id(piece.owner) for layer in streamer.layers for piece in layer.pieces}
    return in_layers | {id(end.piece.owner) for end in streamer.ends.all}


def _move_the_rest(model: nn.Module, streamer: Streamer, device: torch.device) -> None:
    streamed = _streamed_ids(streamer)
    for module in model.modules():
        parameters = compat.own_parameters(module)
        others = {name: weight for name, weight in parameters.items() if id(weight) not in streamed}
        with swap(module, compat.PARAMETERS, others):
            compat.move_own_tensors(module, device)
        parameters.update(others)


class Tiers:
    def __init__(self, model: nn.Module, context: RunContext) -> None:
        self.model, self.context = model, context
        self.streamer: Streamer | None = streamer_of(model)
        self.least_spare = float("inf")  # at any step so far. Layers only ever leave, so none moves to and fro

    @property
    def relief(self) -> int:
        """The bytes of weights that need no room, if no layer stays."""
        if self.streamer is None:
            return 0
        return self.streamer.own_bytes - self.streamer.bytes_in_flight

    @property
    def kept_bytes(self) -> int:
        if self.streamer is None:
            return 0
        return self.streamer.kept_bytes

    def unread_bytes(self, models: nn.Module) -> int:
        """The weights that need room, but that the resident size lacks, as they lie unread in a mapped file."""
        streamed = _streamed_ids(self.streamer)
        weights = [weight for weight in models.parameters() if id(weight) not in streamed]
        parts = [part for weight in weights for part in _parts(weight) if type(part) is Tensor]
        return sum(pages.unread_bytes() for pages in map(MappedFiles().pages_of, parts) if pages is not None)

    def stream_more(self, available: float) -> bool:
        """Start to stream, or else stream the head too. False if neither can be done."""
        if self.streamer is not None:
            return slice_ends(self.model, self.streamer, 0)
        if why_not_streamed(self.model, self.context):
            return False
        self.streamer = start(self.model, self.context, available)
        return True

    def keep(self, spare: float, offloaded: float = 0) -> None:
        """Let as many layers stay as fit in these bytes. The others leave pinned room for the `offloaded` bytes."""
        self.least_spare = min(self.least_spare, spare)
        if self.streamer is not None:
            self.streamer.keep(self.least_spare)
            self.streamer.pin(2 * offloaded)  # their blocks come in powers of two

    def status(self, counts: Counts, steps: int) -> dict[str, Decision]:
        if self.streamer is None:
            why = why_not_streamed(self.model, self.context) or "the weights fit in the budget"
            return {NAME: Decision(False, Idle(why))}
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
            text += f"; a step moves {format_bytes(counts.streamed_bytes / steps)}"
        return {NAME: Decision(True, text)}
