"""What lazy logits and the tensors derived from them have in common: a shape, no storage, and real values on demand.

No strides
    TRL asks for `stride(-1)` to learn whether its own kernel can read a tensor. A lazy tensor answers 0, so that TRL
    takes its torch path, which stays lazy. Any other caller may be about to read the memory, and gets real logits.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .. import compat
from ..ops.tensors import Context
from ..saving import Fallback, Switch

_METADATA = compat.TENSOR_METADATA | (
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype", "device", "layout"}
    | {"is_floating_point", "is_complex", "element_size", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse"}
    | {"requires_grad", "grad_fn", "is_leaf", "output_nr", "__hash__", "get_device"}
)
LONGEST_CHAIN = 48  # of lazy tensors that each refer to the one before
_OWN_GRADIENT = ("register_hook", "retain_grad", "retains_grad", "grad")  # a tensor's methods and attributes
PASSED_BY = Fallback(
    (Switch.FUSED_LOSS,), "the loss asks for the gradient of a tensor that the fused loss has passed by"
)
# Their hooks and autograd nodes pass a gradient on unchanged.
_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.", "deepspeed.", "lean_trainer.loss.lazy")


def is_wrapper(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith(_WRAPPERS)


def materialize(tree: object) -> Any:
    """`tree` with real tensors in place of any lazy ones."""
    return compat.tree_map_only(LazyTensor, lambda lazy: lazy.built("a caller that needs real logits"), tree)


class LazyTensor(Tensor):
    @classmethod
    def empty_like(cls, like: Any) -> Self:
        return compat.storageless(cls, like.shape, dtype=like.dtype, device=like.device)

    def lazily(self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a call that has this tensor among its arguments, or None if it needs the real values."""
        raise NotImplementedError

    def built(self, reason: str) -> Tensor:
        """The real tensor. It is built once, with a gradient if the lazy one has one, whatever the grad mode is."""
        raise NotImplementedError

    def is_built(self) -> bool:
        raise NotImplementedError

    def detached(self) -> "LazyTensor":
        raise NotImplementedError

    def as_place(self) -> Tensor:
        """The tensor at which this one's gradient arrives, for someone who hooks that gradient or asks for it."""
        raise NotImplementedError

    def as_node(self) -> Any:
        """This tensor as part of a row-wise expression, or None if it cannot be one."""
        raise NotImplementedError

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _METADATA or (name == "register_hook" and is_wrapper(getattr(args[1], "func", args[1]))):
            with compat.without_subclasses():
                return func(*args, **kwargs)
        if func is torch.autograd.grad:
            return _at_places(func, (materialize(args[0]), args[1]), materialize(kwargs))
        if name in _OWN_GRADIENT:
            return _at_places(func, args, kwargs)
        if name == "stride" and args[1:] == (-1,) and not args[0].is_built() and _is_called_by_trl():
            return 0  # see "No strides"
        lazies = [each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, LazyTensor)]
        if args and lazies and not any(each.is_built() for each in lazies):
            result = lazies[0].lazily(func, name, args, kwargs)
            if result is not None:
                return result
        args, kwargs = compat.tree_map_only(LazyTensor, lambda lazy: lazy.built(f"`{name}`"), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Reached only from C++, as when autograd saves the tensor."""
        if func is torch.ops.aten.detach.default:
            return args[0].detached()
        args, kwargs = compat.tree_map_only(LazyTensor, lambda lazy: lazy.built(f"`{func}`"), (args, kwargs or {}))
        return func(*args, **kwargs)


def _at_places(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args = compat.tree_map_only(LazyTensor, lambda lazy: lazy.as_place(), args)
    with compat.without_subclasses():
        return func(*args, **kwargs)


def _is_called_by_trl() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("torch.", "lean_trainer.")):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("trl.")


class Reveal(torch.autograd.Function):
    """Real values whose gradient flows into the lazy tensor, and so through whatever hangs on it."""

    @staticmethod
    def forward(ctx: Context, lazy: LazyTensor, build: Callable[[], Tensor]) -> Tensor:
        return build().data

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
