"""The rules by which functions of lazy logits, such as their log-softmax, stay lazy until a row is reduced to a number.

Elementwise operations, softmax and indexing of the rows are recorded. A gather, a sum or another reduction over the
vocabulary runs the record in chunks. A rule returns None for a call that it does not fully understand.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import compat
from ..ops.tensors import autocast, autocast_dtype
from .head_call import LogitsView, applied, mark_token_mean
from .rowwise import Apply, Node, Operand, Select, evaluate

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow")
_ELEMENTWISE = frozenset(
    {pattern.format(name) for name in _ARITHMETIC for pattern in ("{}", "__{}__", "__r{}__")}
    | {"neg", "__neg__", "exp", "log", "log1p", "square", "sqrt", "abs", "tanh", "sigmoid", "nan_to_num", "isinf"}
    | {"clamp", "clamp_min", "clamp_max", "minimum", "maximum", "where", "masked_fill", "logaddexp", "xlogy"}
    | {"special_entr", "special_xlogy", "float", "bfloat16", "half", "detach", "contiguous", "clone"}
)
_MOST_ROUTES = 256  # each is a pass over the heads, and their number can double with every operation
_SHAPING = frozenset({"view", "reshape", "flatten", "__getitem__"})
_REDUCTIONS = frozenset({"sum", "mean", "logsumexp", "amax", "argmax"})


class _Form(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device


def _is_lazy(tensor: Tensor) -> bool:
    return hasattr(type(tensor), "as_node")


def _own_copies(arguments: object) -> Any:
    """The caller may change a real tensor before the expression runs."""
    return compat.tree_map_only(Tensor, lambda tensor: tensor if _is_lazy(tensor) else tensor.clone(), arguments)


def _operand(tensor: Any, shape: torch.Size) -> Node | None:
    if _is_lazy(tensor):
        if tensor.shape != shape:
            return None
        return tensor.as_node()
    if tensor.shape[:-1].numel() == 1:
        return Operand(tensor.reshape(tensor.shape[-1:]), None)
    rows = torch.arange(tensor.shape[:-1].numel(), device=tensor.device).view(tensor.shape[:-1])
    return Operand(tensor, rows.expand(shape[:-1]).flatten())


def _record(function: Callable[..., Tensor], like: Tensor, *args: object, **kwargs: object) -> Node | None:
    """The node for a call that treats each row alone, or None if an argument does not fit the rows of `like`."""
    tensors = [each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    leading = torch.broadcast_shapes(*(tensor.shape[:-1] for tensor in tensors))
    nodes = {id(tensor): _operand(tensor, like.shape) for tensor in tensors} if leading == like.shape[:-1] else {}
    if not nodes or None in nodes.values():
        return None
    arguments = compat.tree_map_only(Tensor, lambda tensor: nodes[id(tensor)], (args, kwargs))
    node = Apply(function, arguments, torch.is_grad_enabled(), autocast_dtype(like.device))
    if len(node.routes) <= _MOST_ROUTES:
        return node
    return None


def _map(function: Callable[..., Tensor], like: Any, *args: object, **kwargs: object) -> Any:
    """A lazy result with the shape of `like`. One element of each argument shows its dtype."""
    args, kwargs = _own_copies((args, kwargs))
    if (node := _record(function, like, *args, **kwargs)) is None:
        return None
    leaves, structure = compat.tree_flatten((args, kwargs))
    operands = [each for each in leaves if isinstance(each, Tensor)]
    others = [None if isinstance(each, Tensor) else (each,) for each in leaves]
    device, dtype = like.device, autocast_dtype(like.device)

    def whole(*tensors: Tensor) -> Tensor:
        given = iter(tensors)
        own_args, own_kwargs = structure.unflatten([each[0] if each else next(given) for each in others])
        with autocast(device, dtype):
            return function(*own_args, **own_kwargs)

    sample = whole(*map(_one_element_like, operands))
    with torch.set_grad_enabled(sample.requires_grad and torch.is_grad_enabled()):
        return like.recorded(whole, operands, _Form(like.shape, sample.dtype, device), node)


def _one_element_like(tensor: Tensor) -> Tensor:
    shape = (1, 1) if tensor.ndim else ()
    return torch.ones(shape, dtype=tensor.dtype, device=tensor.device, requires_grad=tensor.requires_grad)


def _reduce(function: Callable[..., Tensor], like: Tensor, *args: object) -> Tensor | None:
    """The real result, shaped (..., few), of a function that keeps a few numbers of each row."""
    if (node := _record(function, like, *_own_copies(args))) is None:
        return None
    tracks = any(isinstance(each, Tensor) and each.requires_grad for each in args)
    with torch.set_grad_enabled(torch.is_grad_enabled() and tracks):
        return evaluate(node, like.shape[:-1].numel(), like.device).view(*like.shape[:-1], -1).clone()


def derive(like: Any, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a call with the lazy tensor `like` among its arguments, or None if it needs real values."""
    if "out" in kwargs or like.ndim < 2 or not like.numel():
        return None
    if name in _ELEMENTWISE or (
        name == "to" and all(isinstance(x, torch.dtype) for x in (*args[1:], *kwargs.values()))
    ):
        return _map(func, like, *args, **kwargs)
    if name in _SHAPING and like.logits_view is None and args[0] is like:
        return _shape(like, func, name, args[1:], kwargs)
    if name in _REDUCTIONS:
        return _reduction(name, *args, **kwargs)
    rule = _RULES.get(name)
    if rule is None:
        return None
    return rule(func, like, *args, **kwargs)


def _is_last(tensor: Tensor, dim: int | None) -> bool:
    return type(dim) is int and dim in (-1, tensor.ndim - 1)


def _shape(x: Any, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    rows = torch.arange(x.shape[:-1].numel(), device=x.device).view(*x.shape[:-1], 1)
    view = LogitsView(rows, range(x.shape[-1]), x.ndim - 1, x.dtype, x.device).after(name, args, kwargs)
    if (node := x.as_node()) is None or view is None or view.shape[-1] != x.shape[-1]:
        return None
    if not torch.is_grad_enabled():
        node = Apply(Tensor.detach, ((node,), {}), False, None)
    form = _Form(view.shape, x.dtype, x.device)
    return x.recorded(applied(func, args, kwargs), [x], form, Select(node, view.rows.flatten()))


def _reduction(name: str, x: Any, dim: Any = None, keepdim: bool = False, **other: Any) -> Tensor | None:
    dim, function = other.pop("axis", dim), partial(getattr(torch, name), **other)
    if _is_lazy(x) and x.stacked and x.as_node() and dim == 0 and not keepdim:
        return _map(lambda *parts: function(torch.stack(parts), 0), x.stacked[0], *x.stacked)
    if dim is None and name in ("sum", "mean"):
        rows = _reduction(name, x, -1, **other)
        if rows is None:
            return None
        return function(rows)
    result = _reduce(partial(function, dim=-1, keepdim=True), x, x) if _is_last(x, dim) else None
    if result is None or keepdim:
        return result
    return result.squeeze(-1)


def _softmax(
    func: Callable[..., Any], like: Tensor, x: Tensor, dim: int | None = None, *args: object, **kwargs: object
) -> Tensor | None:
    if not _is_last(x, dim):
        return None
    return _map(lambda rows: func(rows, -1, *args, **kwargs), x, x)


def _gather(
    func: Callable[..., Any], like: Tensor, x: Tensor, dim: int | None, index: Tensor, sparse_grad: bool = False
) -> Tensor | None:
    if x is not like or not _is_last(x, dim) or index.ndim != x.ndim:
        return None
    if index.shape[:-1] != x.shape[:-1]:  # gather reads only as many rows as the index has
        fits = all(size <= most for size, most in zip(index.shape[:-1], x.shape, strict=False))
        if not fits:
            return None
        return x[tuple(map(slice, index.shape[:-1]))].gather(-1, index)
    return _reduce(lambda rows, columns: rows.gather(-1, columns.expand(len(rows), -1)), x, x, index)


def _take_along_dim(
    func: Callable[..., Any], like: Tensor, x: Tensor, indices: Tensor, dim: int | None = None
) -> Tensor | None:
    if indices.shape[:-1] != x.shape[:-1]:
        return None
    return _gather(func, like, x, dim, indices)


def _max(
    func: Callable[..., Any], like: Tensor, x: Tensor, dim: int | None = None, keepdim: bool = False, **other: object
) -> Any:
    if other or not _is_last(x, dim):
        return None
    indices = x.argmax(-1, keepdim=True)
    pair = x.gather(-1, indices), indices
    return torch.return_types.max(pair if keepdim else (pair[0].squeeze(-1), pair[1].squeeze(-1)))


def _kl_div(
    func: Callable[..., Any], like: Tensor, x: Tensor, target: Tensor, reduction: str = "mean", **other: object
) -> Tensor | None:
    terms = _map(partial(func, reduction="none", **other), like, x, target)
    if terms is None or reduction == "none" or (other.get("size_average"), other.get("reduce")) != (None, None):
        if reduction == "none":
            return terms
        return None
    return terms.sum() / {"sum": 1, "batchmean": len(x), "mean": like.numel()}[reduction]


def _class_loss(
    func: Callable[..., Any], like: Tensor, x: Tensor, target: Tensor, reduction: str = "mean", **other: Any
) -> Any:
    """`F.nll_loss` and `F.cross_entropy` on (rows, classes)."""
    if x.ndim != 2 or any(other.get(name) is not None for name in ("weight", "size_average", "reduce")):
        return None
    is_soft, each = target.is_floating_point(), partial(func, reduction="none", **other)
    if is_soft:
        losses = _reduce(lambda rows, wanted: each(rows, wanted.expand_as(rows))[:, None], like, x, target)
    else:
        losses = _reduce(lambda rows, wanted: each(rows, wanted.view(-1))[:, None], like, x, target[:, None])
    if losses is None or reduction != "mean":
        if losses is None:
            return None
        if reduction == "sum":
            return losses.sum()
        return losses[:, 0]
    if is_soft:
        return losses.mean()
    count = (target != other.get("ignore_index", -100)).sum()
    mark_token_mean(mean := losses.sum() / count, count)
    return mean


def _stack(func: Callable[..., Any], like: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    parts: Any = [_map(Tensor.clone, like, each) if each.shape == like.shape else None for each in tensors]
    if dim != 0 or any(part is None for part in parts) or len({each.dtype for each in tensors}) > 1:
        return None
    count = like.shape[:-1].numel()
    rows = torch.arange(len(parts) * count, device=like.device)
    arguments = Operand(rows[:, None] // count, rows), *(Select(part.node, rows % count) for part in parts)
    form = _Form((len(parts), *like.shape), like.dtype, like.device)
    result = like.recorded(lambda *each: torch.stack(each), parts, form, Apply(_pick, (arguments, {}), True, None))
    result.stacked = tuple(parts)
    return result


def _pick(which: Tensor, *parts: Tensor) -> Tensor:
    return torch.stack(parts, 1)[torch.arange(len(which), device=which.device), which[:, 0]]


def _unbind(func: Callable[..., Any], like: Tensor, x: Tensor, dim: int = 0) -> tuple[Tensor, ...] | None:
    if dim == 0 and x.ndim > 2:
        return tuple(x[index] for index in range(len(x)))
    return None


def _split(
    func: Callable[..., Any], like: Tensor, x: Tensor, size: int | None = None, dim: int = 0, **other: object
) -> Any:
    if dim != 0 or other or type(size) is not int:
        return None
    if func.__name__ == "chunk":
        size = -(-len(x) // size)
    return tuple(x[start : start + size] for start in range(0, len(x), size))


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["softmax", "log_softmax"], _softmax),
    **dict.fromkeys([F.nll_loss.__name__, F.cross_entropy.__name__], _class_loss),
    **dict.fromkeys(["split", "chunk"], _split),
    "gather": _gather,
    "take_along_dim": _take_along_dim,
    "max": _max,
    "kl_div": _kl_div,
    "stack": _stack,
    "unbind": _unbind,
}
