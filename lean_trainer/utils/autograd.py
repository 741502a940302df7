"""The type of the first argument of an autograd function, which torch leaves untyped."""

from typing import Any, Protocol

from torch import Tensor


class Context(Protocol):
    """A forward may also leave attributes of its own here, for its backward."""

    saved_tensors: tuple[Any, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None: ...
