"""Logits that are not computed until an operation needs all of them at once.

The head returns a tensor with a shape and no storage. The model's own code shifts, scales and caps it, which is
recorded, and hands it to `F.cross_entropy`, where the chunked loss runs. Other functions of each row, such as
`log_softmax`, stay lazy by the rules of `rules.py`. Any other operation builds the real logits.

Lazy logits are real autograd outputs
    DDP, FSDP and ZeRO hang their backward hooks on a module's output. So the head's call is a node of the graph, as
    is each recorded operation, and the chunked loss sends a stride-0 zero down that chain while its real gradients
    go to the borrowed hidden states and weights. Any other gradient that arrives there takes the dense path.

Built once, and all together
    Real logits are made under `enable_grad` and kept, or an argmax under `no_grad` would cost the loss its gradient.
    Every living lazy tensor of the same head calls is built at the same moment, so that they alias as real ones would.

The gradient of the logits
    A fused loss never makes it. If someone asks for it afterwards, by `autograd.grad`, a hook or `retain_grad`, that
    loss's backward computes the real logits, and sends their whole gradient down the chain.

No strides
    TRL asks for `stride(-1)` to learn whether its own kernel can read a tensor. A lazy tensor answers 0, so that TRL
    takes its torch path, which stays lazy. Any other caller may be about to read the memory, and gets real logits.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import compat
from ..ops.tensors import Context
from ..saving import Fallback, Switch
from .chunked import Projection, Weights
from .head_call import (
    TOKEN_MEAN,
    CrossEntropy,
    HeadCall,
    LogitsView,
    LossOptions,
    Recipe,
    Reveal,
    Terms,
    Touch,
    applied,
    mark_token_mean,
)
from .rowwise import Apply, Logits, Node
from .rules import derive

_METADATA = compat.TENSOR_METADATA | (
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype", "device", "layout"}
    | {"is_floating_point", "is_complex", "element_size", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse"}
    | {"requires_grad", "grad_fn", "is_leaf", "output_nr", "__hash__", "get_device"}
)
_OWN_GRADIENT = ("register_hook", "retain_grad", "retains_grad", "grad")  # a tensor's methods and attributes
PASSED_BY = Fallback(
    (Switch.FUSED_LOSS,), "the loss asks for the gradient of a tensor that the fused loss has passed by"
)
# Their hooks and autograd nodes pass a gradient on unchanged.
_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.", "deepspeed.", "lean_trainer.loss.lazy")
_serials = itertools.count()


def is_wrapper(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith(_WRAPPERS)


def materialize(tree: object) -> Any:
    """`tree` with real tensors in place of any lazy ones."""
    return compat.tree_map_only(LazyTensor, lambda lazy: lazy.built("a caller that needs real logits"), tree)


def lazy_logits(
    hidden: Tensor, weights: Weights, projection: Projection, options: LossOptions, copy: bool
) -> "LazyTensor":
    """What a head returns in place of its logits. With `copy`, the weights' memory may be freed after this call."""
    rows = torch.arange(hidden.shape[:-1].numel(), device=hidden.device).view(*hidden.shape[:-1], 1)
    view = LogitsView(rows, range(projection.vocab), rows.ndim - 1, projection.dtype, hidden.device)
    zero = rows.new_zeros(1, dtype=torch.promote_types(projection.dtype, torch.float32))
    logits, *borrowed = _Borrow.apply(view, projection, zero, copy, hidden, *weights)
    call = HeadCall(projection, borrowed[0], borrowed[1:], options, zero)
    return logits.adopt(Recipe(call.dense, ()), (), [call], view)


class LazyTensor(Tensor):
    """A shape and no storage. With a `logits_view` it is a head's own logits, and with a `node` a function of rows."""

    recipe: Recipe
    operands: Sequence[Tensor]  # of the call that made it, until it is built
    calls: list[HeadCall]
    logits_view: Any
    node: Node | None
    has_plain_operands: bool
    value: Tensor | None = None
    stacked: tuple[Tensor, ...] = ()  # the parts, if `torch.stack` made it
    anchored = is_operand = is_asked_for = False

    @classmethod
    def empty_like(cls, like: Any) -> Self:
        return compat.storageless(cls, like.shape, dtype=like.dtype, device=like.device)

    def adopt(
        self,
        recipe: Recipe,
        operands: Sequence[Tensor],
        calls: list[HeadCall],
        view: LogitsView | None,
        node: Node | None = None,
    ) -> Self:
        self.recipe, self.operands, self.calls, self.logits_view, self.node = recipe, operands, calls, view, node
        self.has_plain_operands = all(each.is_plain() for each in operands if isinstance(each, LazyTensor))
        for call in calls:
            call.living[next(_serials)] = self
        compat.run_first_in_backward(self)  # or each call of the head would hold its weight's gradient meanwhile
        return self

    @staticmethod
    def recorded(
        function: Callable[..., Tensor], operands: Sequence[Tensor], form: Any, node: Node | None = None
    ) -> Any:
        """`function(*operands)`, lazily. `form` is its `LogitsView`, or else anything with its shape and dtype."""
        lazies = [each for each in operands if isinstance(each, LazyTensor)]
        calls = list(dict.fromkeys(call for each in lazies for call in each.calls))
        recipe = Recipe(
            function, tuple(each.as_recipe() if isinstance(each, LazyTensor) else each for each in operands)
        )
        view = form if isinstance(form, LogitsView) else None
        if function is Tensor.detach or not torch.is_grad_enabled() or not form.dtype.is_floating_point:
            return LazyTensor.empty_like(form).adopt(recipe, operands, calls, view, node)
        zero = None if view is None else lazies[0].claim()
        return _Record.apply(form, recipe, calls[0].zero, zero, *operands).adopt(recipe, operands, calls, view, node)

    @property
    def call(self) -> HeadCall:
        return self.calls[0]

    def is_built(self) -> bool:
        return self.value is not None

    def as_recipe(self) -> Recipe:
        if self.requires_grad:
            return self.recipe
        return Recipe(Tensor.detach, (self.recipe,))

    def detached(self) -> "LazyTensor":
        node = None if self.node is None else Apply(Tensor.detach, ((self.node,), {}), False, None)
        alias = LazyTensor.recorded(Tensor.detach, [self], self.logits_view or self, node)
        alias.value = None if self.value is None else self.value.detach()
        return alias

    def as_node(self) -> Node | None:
        """This tensor as part of a row-wise expression, or None if it cannot be one."""
        if self.is_built() or not self.is_plain():
            return None
        if self.logits_view is None:
            return self.node
        if not self.logits_view.vocab_is_last or self.call.projection.replay is not None:
            return None
        self.is_operand = True
        return Logits(self)

    def lazily(self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a call that has this tensor among its arguments, or None if it needs the real values."""
        if name == "view_as" and args[0] is self:
            func, name, args = Tensor.view, "view", (self, args[1].shape)
        rest, result = args[1:], None
        is_alone = args[0] is self and not any(isinstance(each, LazyTensor) for each in (*rest, *kwargs.values()))
        if is_alone and self.logits_view is not None:
            if func is F.cross_entropy:
                result = self._functional_cross_entropy(*rest, **kwargs)
            elif name == "argmax":
                result = self.call.argmax(self.logits_view, *rest, **kwargs)
            elif (view := self.logits_view.after(name, rest, kwargs)) is not None:
                result = self.recorded(func if name == "detach" else applied(func, rest, kwargs), [self], view)
        if result is not None:
            return result
        return derive(self, func, name, args, kwargs)

    def _functional_cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        terms = Terms(weight, ignore_index, reduction, label_smoothing)
        result = self.fused_cross_entropy(target, terms) if size_average is None and reduce is None else None
        if result is None:
            return None
        if not result.loss.requires_grad or self.call.options.repeats is not None:
            return result.loss
        options: dict[str, Any] = {
            "ignore_index": ignore_index,
            "reduction": reduction,
            "label_smoothing": label_smoothing,
        }
        loss = _Fork.apply(result.loss, self, partial(F.cross_entropy, target=target, weight=weight, **options))
        fused_node: Any = result.loss.grad_fn
        if TOKEN_MEAN in fused_node.metadata:
            mark_token_mean(loss, fused_node.metadata[TOKEN_MEAN])
        return loss

    def fused_cross_entropy(self, target: Tensor, terms: Terms) -> CrossEntropy | None:
        """The chunked loss, or None for a form of it that needs real logits."""
        if self.is_built() or not self.is_plain() or self.logits_view is None:
            return None
        if not self.call.understands(self.logits_view, target, terms):
            return None
        anchor = self.anchor() if torch.is_grad_enabled() else None
        return self.call.cross_entropy(self.logits_view, anchor, target, terms)

    def anchor(self) -> tuple[Tensor, Tensor | None] | None:
        """These logits, and the gradient that a fused loss sends them; None if they take no gradient."""
        self.call.has_fused_loss |= self.requires_grad
        if not self.requires_grad:
            return None
        return (self, self.claim())

    def claim(self) -> Tensor | None:
        """The stride-0 zero, for the first consumer alone: autograd would add two of them into a dense tensor."""
        is_first, self.anchored = not self.anchored, True
        if is_first and self.logits_view is not None and self.device == self.call.zero.device:
            return self.call.zero_like(self.logits_view)
        return None

    def is_plain(self) -> bool:
        """False if someone's own `autograd.Function` lies between the head and here: its backward has to run."""
        return not self.is_foreign() and (self.has_plain_operands or not self.requires_grad)

    def is_foreign(self) -> bool:
        """A wrapper's function gets the zero only on the logits themselves."""
        if self.grad_fn is None:
            return False
        function = compat.function_of(self.grad_fn)
        return function is not _Record and not (self.logits_view is not None and is_wrapper(function))

    def as_place(self) -> Tensor:
        """The tensor at which this one's gradient arrives: see "The gradient of the logits"."""
        is_passed_by = self.call.has_fused_loss if self.node is None else self.node.has_readers
        if not is_passed_by:
            return self.built("their gradient")
        if self.node is not None or (self.is_built() and self.recipe.operands and not self.is_asked_for):
            raise PASSED_BY
        self.call.options.note_dense("their gradient needs the full logits")
        self.call.wants_dense_gradient = self.is_asked_for = True
        return self

    def built(self, reason: str) -> Tensor:
        """The real tensor, with a gradient if the lazy one has one. See "Built once, and all together"."""
        if self.value is None:
            self.call.options.note_dense(f"{reason} needs the full logits")
            calls = list(self.calls)
            for call in calls:
                calls += {other for each in call.living.values() for other in each.calls} - set(calls)
            with torch.enable_grad():
                for serial, owner in sorted((serial, call) for call in calls for serial in call.living):
                    if (each := owner.living.get(serial)) is not None and each.value is None:
                        each.value, each.operands = each._build(), ()
        assert self.value is not None
        return self.value

    def _build(self) -> Tensor:
        function = self.recipe.function
        if not self.operands:
            return Reveal.apply(self, function)
        values: Any = [each.value if isinstance(each, LazyTensor) else each for each in self.operands]
        if not self.requires_grad:
            return function(*map(Tensor.detach, values))
        if self.is_foreign() or self.is_asked_for or not any(each.requires_grad for each in values):
            return Reveal.apply(self, lambda: function(*values).clone())
        value = function(*values)
        if not value.requires_grad:  # ZeRO-3's node detaches in its forward, yet passes the gradient on
            value = values[0]
        if compat.tensor_hooks(self) or compat.function_of(self.grad_fn) is not _Record:
            return Touch.apply(value, self, self.claim())
        return value

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__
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


def _is_zero(gradient: Tensor | None, zero: Tensor) -> bool:
    return gradient is None or gradient.data_ptr() == zero.data_ptr()


class _Borrow(torch.autograd.Function):
    """The head's one call. ZeRO-3, FSDP and `device_map` take its weights away afterwards, so they are kept here."""

    @staticmethod
    def forward(
        ctx: Context, view: LogitsView, projection: Projection, zero: Tensor, copy: bool, *operands: Any
    ) -> Any:
        ctx.set_materialize_grads(False)
        hidden, *weights = operands
        lent = [hidden.detach(), *(None if w is None else w.data.clone() if copy else w.data for w in weights)]
        ctx.projection, ctx.zero = projection, zero
        ctx.save_for_backward(*lent)
        frozen = [x for x, need in zip(lent, ctx.needs_input_grad[4:], strict=True) if x is not None and not need]
        ctx.mark_non_differentiable(*frozen)
        return LazyTensor.empty_like(view), *lent

    @staticmethod
    def backward(ctx: Context, dense: Tensor | None, *fused: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = list(fused)
        if dense is not None and not _is_zero(dense, ctx.zero):
            parts = ctx.projection.dense_backward(dense, ctx.saved_tensors, ctx.needs_input_grad[4:])
            gradients = [a if b is None else b if a is None else a + b for a, b in zip(fused, parts, strict=True)]
        return None, None, None, None, *gradients


class _Record(torch.autograd.Function):
    """One recorded operation. It hands the zero on, and a real gradient goes through the real values."""

    @staticmethod
    def forward(
        ctx: Context, form: object, recipe: Recipe, call_zero: Tensor, zero: Tensor | None, *operands: Tensor
    ) -> LazyTensor:
        ctx.set_materialize_grads(False)
        ctx.recipe, ctx.call_zero, ctx.zero = recipe, call_zero, zero
        return LazyTensor.empty_like(form)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[4:]
        if _is_zero(gradient, ctx.call_zero):
            return None, None, None, None, ctx.zero, *[None] * len(needs[1:])
        return None, None, None, None, *ctx.recipe.gradients(gradient, needs)


class _Fork(torch.autograd.Function):
    """Sends a loss's gradient the fused way, or else through the logits: see "The gradient of the logits"."""

    @staticmethod
    def forward(ctx: Context, loss: Tensor, logits: LazyTensor, stock: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.call, ctx.recipe = logits.call, Recipe(stock, (logits.recipe,))
        return loss.clone()

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.call.wants_dense_gradient:
            return gradient, None, None
        return None, *ctx.recipe.gradients(gradient, [True]), None
