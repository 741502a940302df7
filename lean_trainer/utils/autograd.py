"""Help for writing autograd functions."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor


class Context(Protocol):
    """The first argument of an autograd function. A forward may also leave attributes here, for its backward."""

    saved_tensors: tuple[Any, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None: ...


def differentiated(function: Callable[..., Tensor], operands: Sequence[Any], gradient: Tensor) -> list[Tensor | None]:
    """A backward by ordinary operations: each operand's gradient, given that of `function(*operands)`.

    Under `create_graph=True` the results can be differentiated again.
    """
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in operands]
        result = function(*aliases)
    wanted = [tensor for tensor in aliases if tensor is not None and tensor.requires_grad]
    parts = iter(torch.autograd.grad(result, wanted, gradient, create_graph=creates_graph, allow_unused=True))
    return [next(parts) if tensor is not None and tensor.requires_grad else None for tensor in aliases]
