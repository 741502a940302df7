"""The embeddings and the head of a streamed model: ordinary parameters on the host, except while the model runs.

For each call, a `SlicedWeight` takes the parameter's place in its modules. The parameter itself stays the object that
the user's optimizer and callbacks know. Once it trains or its data is replaced, it goes to the device for good.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...utils import compat
from ...utils.patch import swap_item
from ...utils.streamed import ENDS
from ...utils.walk import all_modules
from .homes import Home
from .pieces import Piece
from .sliced import SlicedWeight


class End:
    def __init__(self, model: nn.Module, weight: nn.Parameter, home: Home, device: torch.device) -> None:
        self.piece = Piece(weight, "data", home)
        self.piece.put(home.tensor)
        self.sliced: Any = nn.Parameter(SlicedWeight(home.tensor, home, device), False)
        tables = {module: compat.own_parameters(module) for module in all_modules(model)}
        self.places = [(module, name) for module, own in tables.items() for name in own if own[name] is weight]


class Ends:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.all: list[End] = []
        self.calls: list[ExitStack] = []  # one for each call that is under way

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the model holds its own weights, and streams nothing."""
        return type(None), ()

    def holds(self, weight: object) -> bool:
        return any(weight is end.piece.owner or weight is end.sliced for end in self.all)

    def add(self, model: nn.Module, weight: nn.Parameter, home: Home) -> None:
        self.all.append(end := End(model, weight, home, self.device))
        wholes = [module for module in all_modules(model) if isinstance(module, PreTrainedModel)]
        for module in (model, *wholes, *(module for module, _ in end.places)):
            if vars(module).get(ENDS) is None:
                vars(module)[ENDS] = self
                module.register_forward_pre_hook(_before_call, prepend=True, with_kwargs=True)
                module.register_forward_hook(_after_call, always_call=True)
        home.drop()

    @contextmanager
    def sliced(self) -> Iterator[None]:
        for end in [end for end in self.all if not end.piece.is_at_home()]:
            end.piece.put(end.piece.read().to(self.device))
            self.all.remove(end)
        with ExitStack() as stack:
            for end in self.all:
                for module, name in end.places:
                    if compat.own_parameters(module).get(name) is end.piece.owner:
                        stack.enter_context(swap_item(compat.own_parameters(module), name, end.sliced))
            yield


def _before_call(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """`model.device` is that of the embeddings, which is the host, so a caller may have left its inputs there."""
    ends = vars(module)[ENDS]
    if ends is None:
        return None
    ends.calls.append(ExitStack())
    ends.calls[-1].enter_context(ends.sliced())

    def moved(value: object) -> object:
        return value.to(ends.device) if type(value) is Tensor and value.ndim else value

    return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}


def _after_call(module: nn.Module, args: object, output: object) -> None:
    ends = vars(module)[ENDS]
    if ends is not None and ends.calls:
        ends.calls.pop().close()
