"""What code outside `memory/weights/` needs to know of a model whose weights are streamed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from .patch import swap
from .walk import all_modules

ATTRIBUTE = "lean_trainer_weights"  # of each decoder layer
ENDS = "lean_trainer_ends"  # of each module whose call may read streamed embeddings or a streamed head


def streamer_of(model: nn.Module) -> Any:
    layers = (vars(module).get(ATTRIBUTE) for module in all_modules(model))
    return next((layer.streamer for layer in layers if layer is not None), None)


def holding(module: nn.Module) -> AbstractContextManager[None]:
    """Have the weights on the device, if this is a streamed layer."""
    layer = vars(module).get(ATTRIBUTE)
    return nullcontext() if layer is None else layer.held()


def holding_layer_of(part: nn.Module, model: nn.Module) -> AbstractContextManager[None]:
    layers = (each for each in all_modules(model) if vars(each).get(ATTRIBUTE) is not None)
    return holding(next((layer for layer in layers if any(each is part for each in all_modules(layer))), part))


@contextmanager
def staying_in_place(model: nn.Module) -> Iterator[None]:
    """Trainer and accelerate move a model to their device whenever they prepare it."""
    with nullcontext() if streamer_of(model) is None else swap(model, "to", lambda *args, **kwargs: model):
        yield


def ends_in_slices(model: nn.Module) -> AbstractContextManager[None]:
    """For code that reads a streamed head's weight without calling the model."""
    ends = vars(model).get(ENDS)
    return nullcontext() if ends is None else ends.sliced()
