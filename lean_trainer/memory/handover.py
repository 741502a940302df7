"""Giving a model's weights to a streamer, and putting the others on the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..modules.parts import find_head, input_embeddings
from ..utils.patch import swap
from ..utils.system import MappedFiles
from .footprint import local_bytes
from .pieces import Piece, attributes_of
from .store import Store
from .streamer import Streamer


def parts_of(weight: Any) -> list[Tensor]:
    if hasattr(weight, "__tensor_flatten__"):
        return [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
    return [weight.data, *([weight.quant_state.absmax] if getattr(weight, "quant_state", None) else [])]


def hand_over(
    weights: Sequence[tuple[nn.Module, str]], store: Store, mapped: MappedFiles, device: torch.device, trained: bool
) -> list[Piece]:
    """Give each of a layer's weights a home, and leave it there."""
    pieces = []
    for owner, name in (each for weight in weights for each in attributes_of(*weight, device)):
        data = getattr(owner, name)
        home = store.writable_home_of(data, mapped, device) if trained else store.home_of(data, mapped)
        pieces.append(Piece(owner, name, home, trained))
        pieces[-1].put(home.tensor)  # at once, so that the memory is freed as the files are written
        home.drop()
    return pieces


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


def streamed_ids(streamer: Streamer | None) -> set[int]:
    if streamer is None:
        return set()
    in_layers = {id(piece.owner) for layer in streamer.layers for piece in layer.pieces}
    return in_layers | {id(end.piece.owner) for end in streamer.ends.all}


def move_the_rest(model: nn.Module, streamer: Streamer, device: torch.device) -> None:
    streamed = streamed_ids(streamer)
    for module in model.modules():
        parameters = compat.own_parameters(module)
        others = {name: weight for name, weight in parameters.items() if id(weight) not in streamed}
        with swap(module, compat.PARAMETERS, others):
            compat.move_own_tensors(module, device)
        parameters.update(others)
    _unmap_small_weights(streamer, streamed)


def _unmap_small_weights(streamer: Streamer, streamed: set[int]) -> None:
    """A read of a norm's weight maps up to 2 MiB of its file around it, which in a deep model adds up."""
    mapped = MappedFiles()
    for weight in (each for layer in streamer.layers for each in layer.module.parameters()):
        if id(weight) in streamed or type(weight) is not nn.Parameter:
            continue
        pages = mapped.pages_of(weight.data)
        if pages is not None and weight.nbytes < pages.margin:
            weight.data = weight.data.clone()
            pages.drop()
