"""Logits that are not computed until something other than a cross-entropy or an argmax needs them.

The head returns a tensor with a shape and no storage. The model's own code shifts, scales and caps it, which is
recorded, and hands it to `F.cross_entropy`, where the chunked loss runs. Any other operation builds the real logits.

Lazy logits are real autograd outputs
    DDP, FSDP and ZeRO hang their backward hooks on a module's output. So the head's call is a node of the graph, as
    is each recorded operation, and the chunked loss sends a stride-0 zero down that chain while its real gradients
    go to the borrowed hidden states and weights. Any other gradient that arrives there takes the dense path.

Built once, and all together
    Real logits are made under `enable_grad` and kept, or an argmax under `no_grad` would cost the loss its gradient.
    Every living lazy tensor of one head call is built at the same moment, so that they alias as real ones would.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from .projection import Projection, Weights
from .recipe import Recipe
from .source import LossOptions, Source

Operation = Callable[[Tensor], Tensor]

_METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype", "device", "layout"}
    | {"is_floating_point", "is_complex", "element_size", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse"}
    | {"requires_grad", "grad_fn", "is_leaf", "_base", "_is_view", "_version", "output_nr", "__hash__", "get_device"}
    | {"_backward_hooks"}
)
# Their hooks and autograd nodes pass a gradient on unchanged.
_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.", "deepspeed.", __name__)


def lazy_logits(hidden: Tensor, weights: Weights, projection: Projection, options: LossOptions, copy: bool) -> Tensor:
    """What a head returns in place of its logits. With `copy`, the weights' memory may be freed after this call."""
    rows = torch.arange(hidden.shape[:-1].numel(), device=hidden.device).view(*hidden.shape[:-1], 1)
    recipe = Recipe(rows, range(projection.vocab), rows.ndim - 1, projection.dtype, hidden.device)
    zero = torch.zeros(
        1, dtype=torch.float64 if projection.dtype == torch.float64 else torch.float32, device=rows.device
    )
    logits, *borrowed = _Borrow.apply(recipe, projection, zero, copy, hidden, *weights)
    return logits.adopt(Source(projection, borrowed[0], borrowed[1:], options, zero), None, ())


def materialize(tree: Any) -> Any:
    """`tree` with real logits in place of any lazy ones."""
    return tree_map_only(LazyLogits, lambda logits: logits.built("a caller that needs real logits"), tree)


class LazyLogits(Tensor):
    recipe: Recipe
    source: Source
    parent: "LazyLogits | None"
    chain: tuple[Operation, ...]
    value: Tensor | None = None
    anchored = False

    @staticmethod
    def __new__(cls, recipe: Recipe) -> "LazyLogits":
        self = Tensor._make_wrapper_subclass(cls, recipe.shape, dtype=recipe.dtype, device=recipe.device)
        self.recipe = recipe
        return self

    def adopt(self, source: Source, parent: "LazyLogits | None", chain: tuple[Operation, ...]) -> "LazyLogits":
        self.source, self.parent, self.chain = source, parent, chain
        source.living.append(weakref.ref(self))
        return self

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _METADATA or (name == "register_hook" and _is_wrapper(getattr(args[1], "func", args[1]))):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(args[0], LazyLogits) and args[0].value is None:
            result = args[0].lazily(func, name, args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = tree_map_only(LazyLogits, lambda logits: logits.built(f"`{name}`"), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only from C++, as when autograd saves the tensor."""
        if func is torch.ops.aten.detach.default:
            alias = LazyLogits(args[0].recipe).adopt(args[0].source, args[0], (*args[0].chain, Tensor.detach))
            alias.value = None if args[0].value is None else args[0].value.detach()
            return alias
        args, kwargs = tree_map_only(LazyLogits, lambda logits: logits.built(f"`{func}`"), (args, kwargs or {}))
        return func(*args, **kwargs)

    def lazily(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The result of a call on these logits, or None if it needs the real ones."""
        if name == "view_as":
            func, name, args = Tensor.view, "view", (args[0].shape,)
        if any(isinstance(arg, LazyLogits) for arg in (*args, *kwargs.values())):
            return None
        if func is F.cross_entropy:
            return self.source.cross_entropy(self.recipe, self.anchor, *args, **kwargs) if self.is_plain() else None
        if name == "argmax":
            return self.source.argmax(self.recipe, *args, **kwargs)
        if (recipe := self.recipe.after(name, args, kwargs)) is None:
            return None
        chain = (*self.chain, lambda logits: func(logits, *args, **kwargs))
        if name == "detach" or not torch.is_grad_enabled():
            return LazyLogits(recipe).adopt(self.source, self, chain)
        return _Record.apply(self, recipe, self.source, chain, self.claim()).adopt(self.source, self, chain)

    def is_plain(self) -> bool:
        """False if someone's own `autograd.Function` lies between the head and here: its backward has to run."""
        return not self.is_foreign() and (self.parent is None or not self.requires_grad or self.parent.is_plain())

    def is_foreign(self) -> bool:
        return self.grad_fn is not None and not _is_wrapper(getattr(self.grad_fn, "_forward_cls", self.grad_fn))

    def anchor(self) -> tuple[Tensor, Tensor | None] | None:
        """These logits, and the gradient that a fused loss sends them; None if they take no gradient."""
        return (self, self.claim()) if self.requires_grad else None

    def claim(self) -> Tensor | None:
        """The stride-0 zero, for the first consumer alone: autograd would add two of them into a dense tensor."""
        first, self.anchored = not self.anchored, True
        return self.source.zero_like(self.recipe) if first and self.device == self.source.zero.device else None

    def built(self, reason: str) -> Tensor:
        """See "Built once, and all together"."""
        if self.value is None:
            self.source.options.on_dense(f"{reason} needs the full logits")
            living = [logits for ref in self.source.living if (logits := ref()) is not None and logits.value is None]
            with torch.enable_grad():
                for logits in living:
                    logits.value = logits._build()
            for logits in living:
                logits.parent = None
        assert self.value is not None
        return self.value

    def _build(self) -> Tensor:
        if self.parent is None:
            return _Reveal.apply(self, lambda: self.source.dense(()))
        parent, operation = self.parent.value, self.chain[-1]
        assert parent is not None
        if self.requires_grad and (self.is_foreign() or not parent.requires_grad):
            return _Reveal.apply(self, lambda: operation(parent).clone())
        if not self.requires_grad:
            return operation(parent.detach())
        value = operation(parent)
        if not value.requires_grad:  # ZeRO-3's node detaches in its forward, yet passes the gradient on
            value = parent
        wrapped = self._backward_hooks or getattr(self.grad_fn, "_forward_cls", None) is not _Record
        return _Touch.apply(value, self, self.claim()) if wrapped else value


def _is_wrapper(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith(_WRAPPERS)


def _is_zero(gradient: Tensor | None, zero: Tensor) -> bool:
    return gradient is None or gradient.data_ptr() == zero.data_ptr()


class _Borrow(torch.autograd.Function):
    """The head's one call. ZeRO-3, FSDP and `device_map` take its weights away afterwards, so they are kept here."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, projection: Projection, zero: Tensor, copy: bool, *operands: Any) -> Any:
        ctx.set_materialize_grads(False)
        hidden, *weights = operands
        kept = [hidden.detach(), *(None if w is None else w.data.clone() if copy else w.data for w in weights)]
        ctx.projection, ctx.zero = projection, zero
        ctx.save_for_backward(*kept)
        lent = [None if tensor is None else tensor.detach() for tensor in kept]
        frozen = [x for x, need in zip(lent, ctx.needs_input_grad[4:], strict=True) if x is not None and not need]
        ctx.mark_non_differentiable(*frozen)
        return LazyLogits(recipe), *lent

    @staticmethod
    def backward(ctx: Any, dense: Tensor | None, *fused: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = list(fused)
        if dense is not None and not _is_zero(dense, ctx.zero):
            parts = ctx.projection.dense_backward(dense, ctx.saved_tensors, ctx.needs_input_grad[4:])
            gradients = [a if b is None else b if a is None else a + b for a, b in zip(fused, parts, strict=True)]
        return None, None, None, None, *gradients


class _Record(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parent: LazyLogits, recipe: Recipe, source: Source, chain: Any, zero: Any) -> LazyLogits:
        ctx.set_materialize_grads(False)
        ctx.source, ctx.chain = source, chain
        ctx.zero = zero
        return LazyLogits(recipe)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if _is_zero(gradient, ctx.source.zero):
            return ctx.zero, None, None, None, None
        before = ctx.source.dense(ctx.chain[:-1]).requires_grad_()
        with torch.enable_grad():
            return *torch.autograd.grad(ctx.chain[-1](before), before, gradient), None, None, None, None


class _Reveal(torch.autograd.Function):
    """Real values whose gradient flows into the lazy tensor, and so through whatever hangs on it."""

    @staticmethod
    def forward(ctx: Any, logits: LazyLogits, build: Callable[[], Tensor]) -> Tensor:
        return build().data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Touch(torch.autograd.Function):
    """Real values that also wake a wrapper's hook on their lazy twin."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, logits: LazyLogits, zero: Tensor | None) -> Tensor:
        ctx.zero = zero
        return value.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return gradient, ctx.zero, None
