"""How code deep inside a step says that a saving cannot be used, so that the step is run again without it."""

import functools
from collections.abc import Callable
from typing import Any

import torch


class Fallback(RuntimeError):
    """The named savings would give a wrong result here. The engine switches them off and repeats the work."""

    def __init__(self, savings: tuple[str, ...], reason: str) -> None:
        remedy = ", ".join(f"{name}=False" for name in savings)
        super().__init__(f"This step cannot use {' or '.join(savings)}, because {reason}. Use LeanConfig({remedy}).")
        self.savings, self.reason = savings, reason


def first_order(*savings: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Marks a backward that builds no graph. torch's `once_differentiable` can drop the second derivative silently."""

    def decorate(backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def checked(ctx: Any, *gradients: Any) -> Any:
            if torch.is_grad_enabled():
                raise Fallback(savings, "the loss differentiates a gradient (create_graph=True)")
            return backward(ctx, *gradients)

        return checked

    return decorate
