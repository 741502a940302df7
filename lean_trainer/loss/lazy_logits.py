"""Logits that are not computed until an operation needs all of them at once.

The head returns a tensor with a shape and no storage. The model's own code shifts, scales and caps it, which is
recorded, and hands it to `F.cross_entropy`, where the chunked loss runs. Other functions of each row, such as
`log_softmax`, give the lazy tensors of `lazy_rows.py`. Any other operation builds the real logits.

Lazy logits are real autograd outputs
    DDP, FSDP and ZeRO hang their backward hooks on a module's output. So the head's call is a node of the graph, as
    is each recorded operation, and the chunked loss sends a stride-0 zero down that chain while its real gradients
    go to the borrowed hidden states and weights. Any other gradient that arrives there takes the dense path.

Built once, and all together
    Real logits are made under `enable_grad` and kept, or an argmax under `no_grad` would cost the loss its gradient.
    Every living lazy tensor of one head call is built at the same moment, so that they alias as real ones would.

The gradient of the logits
    A fused loss never makes it. If someone asks for it afterwards, by `autograd.grad`, a hook or `retain_grad`, that
    loss's backward computes the real logits, and sends their whole gradient down the chain.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import compat
from ..ops.tensors import Context, differentiated
from .chunked import Projection, Weights
from .head_call import TOKEN_MEAN, CrossEntropy, HeadCall, LogitsView, LossOptions, Terms, mark_token_mean
from .lazy import LONGEST_CHAIN, PASSED_BY, LazyTensor, Reveal, is_wrapper
from .lazy_rows import derive
from .rowwise import Logits

Operation = Callable[[Tensor], Tensor]


def lazy_logits(
    hidden: Tensor, weights: Weights, projection: Projection, options: LossOptions, copy: bool
) -> "LazyLogits":
    """What a head returns in place of its logits. With `copy`, the weights' memory may be freed after this call."""
    rows = torch.arange(hidden.shape[:-1].numel(), device=hidden.device).view(*hidden.shape[:-1], 1)
    view = LogitsView(rows, range(projection.vocab), rows.ndim - 1, projection.dtype, hidden.device)
    zero = rows.new_zeros(1, dtype=torch.promote_types(projection.dtype, torch.float32))
    logits, *borrowed = _Borrow.apply(view, projection, zero, copy, hidden, *weights)
    return logits.adopt(HeadCall(projection, borrowed[0], borrowed[1:], options, zero), None, ())


class LazyLogits(LazyTensor):
    logits_view: LogitsView
    call: HeadCall
    parent: "LazyLogits | None"
    chain: tuple[Operation, ...]
    value: Tensor | None = None
    anchored = is_operand = is_asked_for = False

    @staticmethod
    def __new__(cls, view: LogitsView) -> "LazyLogits":
        self = cls.empty_like(view)
        self.logits_view = view
        return self

    def adopt(self, call: HeadCall, parent: "LazyLogits | None", chain: tuple[Operation, ...]) -> "LazyLogits":
        self.call, self.parent, self.chain = call, parent, chain
        call.living.append(weakref.ref(self))
        compat.run_first_in_backward(self)  # or each call of the head would hold its weight's gradient meanwhile
        return self

    def is_built(self) -> bool:
        return self.value is not None

    def detached(self) -> "LazyLogits":
        alias = LazyLogits(self.logits_view).adopt(self.call, self, (*self.chain, Tensor.detach))
        alias.value = None if self.value is None else self.value.detach()
        return alias

    def as_node(self) -> Logits | None:
        usable = self.logits_view.vocab_is_last and self.call.projection.replay is None and self.is_plain()
        self.is_operand |= usable
        return Logits(self) if usable else None

    def lazily(self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "view_as" and args[0] is self:
            func, name, args = Tensor.view, "view", (self, args[1].shape)
        result = None
        if args[0] is self and not any(isinstance(arg, LazyTensor) for arg in (*args[1:], *kwargs.values())):
            if func is F.cross_entropy:
                result = self._functional_cross_entropy(*args[1:], **kwargs)
            elif name == "argmax":
                result = self.call.argmax(self.logits_view, *args[1:], **kwargs)
            else:
                result = self._recorded(func, name, args[1:], kwargs)
        return derive(self, func, name, args, kwargs) if result is None else result

    def _recorded(
        self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor | None:
        if len(self.chain) >= LONGEST_CHAIN or (view := self.logits_view.after(name, args, kwargs)) is None:
            return None
        chain = (*self.chain, lambda logits: func(logits, *args, **kwargs))
        if name == "detach" or not torch.is_grad_enabled():
            return LazyLogits(view).adopt(self.call, self, chain)
        return _Record.apply(self, view, self.call, chain, self.claim()).adopt(self.call, self, chain)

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
        if self.is_built() or not self.is_plain() or not self.call.understands(self.logits_view, target, terms):
            return None
        anchor = self.anchor() if torch.is_grad_enabled() else None
        return self.call.cross_entropy(self.logits_view, anchor, target, terms)

    def is_plain(self) -> bool:
        """False if someone's own `autograd.Function` lies between the head and here: its backward has to run."""
        return not self.is_foreign() and (self.parent is None or not self.requires_grad or self.parent.is_plain())

    def is_foreign(self) -> bool:
        return self.grad_fn is not None and not is_wrapper(compat.function_of(self.grad_fn))

    def anchor(self) -> tuple[Tensor, Tensor | None] | None:
        """These logits, and the gradient that a fused loss sends them; None if they take no gradient."""
        self.call.has_fused_loss |= self.requires_grad
        return (self, self.claim()) if self.requires_grad else None

    def as_place(self) -> Tensor:
        """See "The gradient of the logits"."""
        if not self.call.has_fused_loss:
            return self.built("their gradient")
        if self.is_built() and self.chain and not self.is_asked_for:
            raise PASSED_BY
        self.call.options.note_dense("their gradient needs the full logits")
        self.call.wants_dense_gradient = self.is_asked_for = True
        return self

    def claim(self) -> Tensor | None:
        """The stride-0 zero, for the first consumer alone: autograd would add two of them into a dense tensor."""
        first, self.anchored = not self.anchored, True
        return self.call.zero_like(self.logits_view) if first and self.device == self.call.zero.device else None

    def built(self, reason: str) -> Tensor:
        """See "Built once, and all together"."""
        if self.value is None:
            self.call.options.note_dense(f"{reason} needs the full logits")
            living = [logits for ref in self.call.living if (logits := ref()) is not None and logits.value is None]
            with torch.enable_grad():
                for logits in living:
                    logits.value = logits._build()
            for logits in living:
                logits.parent = None
        assert self.value is not None
        return self.value

    def _build(self) -> Tensor:
        if self.parent is None:
            return Reveal.apply(self, lambda: self.call.dense(()))
        parent, operation = self.parent.value, self.chain[-1]
        assert parent is not None
        if self.requires_grad and (self.is_foreign() or self.is_asked_for or not parent.requires_grad):
            return Reveal.apply(self, lambda: operation(parent).clone())
        if not self.requires_grad:
            return operation(parent.detach())
        value = operation(parent)
        if not value.requires_grad:  # ZeRO-3's node detaches in its forward, yet passes the gradient on
            value = parent
        wrapped = compat.tensor_hooks(self) or compat.function_of(self.grad_fn) is not _Record
        return _Touch.apply(value, self, self.claim()) if wrapped else value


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
        return LazyLogits(view), *lent

    @staticmethod
    def backward(ctx: Context, dense: Tensor | None, *fused: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = list(fused)
        if dense is not None and not _is_zero(dense, ctx.zero):
            parts = _dense_backward(ctx, dense)
            gradients = [a if b is None else b if a is None else a + b for a, b in zip(fused, parts, strict=True)]
        return None, None, None, None, *gradients


def _dense_backward(ctx: Context, gradient: Tensor) -> list[Tensor | None]:
    projection = ctx.projection
    if torch.is_grad_enabled():
        return differentiated(lambda hidden, *weights: projection.dense(hidden, weights), ctx.saved_tensors, gradient)
    return projection.dense_backward(gradient, ctx.saved_tensors, ctx.needs_input_grad[4:])


class _Record(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, parent: LazyLogits, view: LogitsView, call: HeadCall, chain: Any, zero: Any
    ) -> LazyLogits:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.chain = call, chain
        ctx.zero = zero
        return LazyLogits(view)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if _is_zero(gradient, ctx.call.zero):
            return ctx.zero, None, None, None, None
        return _through_real_logits(ctx.call, ctx.chain[:-1], ctx.chain[-1], gradient), None, None, None, None


def _through_real_logits(call: HeadCall, chain: Sequence[Operation], function: Operation, gradient: Any) -> Any:
    """The gradient of the logits that `chain` makes, given that of `function` of them."""
    return differentiated(function, [call.dense(chain).requires_grad_()], gradient)[0]


class _Fork(torch.autograd.Function):
    """Sends a loss's gradient the fused way, or else through the logits: see "The gradient of the logits"."""

    @staticmethod
    def forward(ctx: Context, loss: Tensor, logits: LazyLogits, stock: Operation) -> Tensor:
        ctx.call, ctx.chain, ctx.stock = logits.call, logits.chain, stock
        return loss.clone()

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.call.wants_dense_gradient:
            return gradient, None, None
        return None, _through_real_logits(ctx.call, ctx.chain, ctx.stock, gradient), None


class _Touch(torch.autograd.Function):
    """Real values that also wake a wrapper's hook on their lazy twin."""

    @staticmethod
    def forward(ctx: Context, value: Tensor, logits: LazyLogits, zero: Tensor | None) -> Tensor:
        ctx.zero = zero
        return value.data

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return gradient, ctx.zero, None
