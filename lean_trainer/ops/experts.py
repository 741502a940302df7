"""A layer's experts and their LoRA adapters as one autograd node.

Each expert computes `x @ W + (x @ A) @ B` on its own rows, so no dense update and no dense gradient of a frozen stack
ever exists. It saves the input and the first projection's output. The gate is computed again in backward, and a
quantised stack is dequantised a few experts at a time, in forward and again in backward.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..utils.autograd import Context
from ..utils.fallback import Switch, first_order
from ..utils.nf4 import NF4Stack
from ..utils.precision import autocast, wide_dtype
from .segments import Segments, Selection, segments_for


class Stack(NamedTuple):
    """The tensors of one projection of all the experts."""

    weight: Tensor
    bias: Tensor | None = None  # (experts, outputs)
    down: Tensor | None = None  # (experts, inputs, rank)
    up: Tensor | None = None  # (experts, rank, outputs)


class ExpertsCall(NamedTuple):
    gate: Callable[[Tensor], Tensor]
    dtype: torch.dtype
    inputs_first: bool  # a weight is (experts, inputs, outputs), and not the other way round
    scales: tuple[float, float]  # of the two adapters


def run_experts(call: ExpertsCall, x: Tensor, choices: Tensor, weights: Tensor, stacks: Sequence[Stack]) -> Tensor:
    """For each row of `x`, the sum of its chosen experts' outputs, times their `weights`."""
    with autocast(x.device, None):
        return _Experts.apply(call, x, choices, weights, *stacks[0], *stacks[1]).to(x.dtype)


class _Projection:
    """One stack on the rows of one call."""

    def __init__(self, call: ExpertsCall, segments: Segments, choices: Tensor, stack: Stack, scale: float) -> None:
        self.call, self.segments, self.stack, self.scale = call, segments, stack, scale
        self.inputs, self.outputs = stack.weight.shape[1:][:: 1 if call.inputs_first else -1]
        self.biases = None if stack.bias is None else stack.bias.to(call.dtype)
        self.experts = None if stack.bias is None else choices.flatten()[segments.slots]
        self.factors = None
        if stack.down is not None and stack.up is not None:
            self.factors = stack.down.to(call.dtype), (stack.up * scale).to(call.dtype).contiguous()

    def _matrices(self, experts: Selection) -> Tensor:
        weight = self.stack.weight
        chosen = weight.dequantised(experts) if isinstance(weight, NF4Stack) else weight[experts]
        return (chosen if self.call.inputs_first else chosen.mT).to(self.call.dtype)

    def bias_of_rows(self) -> Tensor | None:
        return None if self.biases is None else self.biases[self.experts]

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the adapter's narrow one. The small terms go in first, so that the sum is rounded once."""
        product, total, narrow = self.segments.product, self.bias_of_rows(), None
        if self.factors is not None:
            down, up = self.factors
            narrow = product(rows, down.__getitem__, down.shape[2])
            total = product(narrow, up.__getitem__, self.outputs, total)
        elif total is None:  # a pass without adapters then rounds as one with fresh adapters does
            total = rows.new_zeros(len(rows), self.outputs)
        return product(rows, self._matrices, self.outputs, total), narrow

    def backward(
        self, gradient: Tensor, rows: Tensor, narrow: Tensor | None, needs: Sequence[bool], weights: Tensor | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The gradients of the rows and of the stack's tensors. Only the latter are multiplied by any `weights`."""
        product, outer, stack = self.segments.product, self.segments.outer, self.stack

        def weighted(tensor: Tensor) -> Tensor:
            return tensor if weights is None else tensor * weights

        d_rows = d_weight = d_bias = d_down = d_up = None
        if needs[0]:
            pair = (weighted(rows), gradient) if self.call.inputs_first else (gradient, weighted(rows))
            d_weight = outer(*pair, stack.weight.dtype)
        if needs[1] and stack.bias is not None and self.experts is not None:
            d_bias = torch.zeros_like(stack.bias, dtype=wide_dtype(stack.bias.dtype))
            d_bias.index_add_(0, self.experts, weighted(gradient).to(d_bias.dtype))
        if self.factors is not None and narrow is not None and stack.down is not None:
            down, up = self.factors
            d_narrow = product(gradient, up.mT.__getitem__, down.shape[2])
            d_rows = product(d_narrow, down.mT.__getitem__, self.inputs)
            d_down = outer(weighted(d_narrow), rows, stack.down.dtype).mT if needs[2] else None
            d_up = outer(weighted(narrow), gradient, stack.down.dtype).mul_(self.scale) if needs[3] else None
        d_rows = product(gradient, lambda experts: self._matrices(experts).mT, self.inputs, d_rows)
        return d_rows, [d_weight, d_bias, d_down, d_up]


def _prepare(call: ExpertsCall, choices: Tensor, flat: Sequence[Tensor]) -> tuple[Segments, _Projection, _Projection]:
    stacks = Stack(*flat[:4]), Stack(*flat[4:])
    is_dense = all(type(each.weight) is not NF4Stack and each.weight.dtype == call.dtype for each in stacks)
    segments = segments_for(choices.flatten(), len(stacks[0].weight), call.dtype, is_dense)
    first, second = (_Projection(call, segments, choices, *each) for each in zip(stacks, call.scales, strict=True))
    return segments, first, second


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, call: ExpertsCall, x: Tensor, choices: Tensor, weights: Tensor, *flat: Tensor) -> Tensor:
        segments, first, second = _prepare(call, choices, flat)
        wide, first_narrow = first.forward(x.to(call.dtype).index_select(0, segments.slots // choices.shape[1]))
        output, second_narrow = second.forward(call.gate(wide).to(call.dtype))
        if any(ctx.needs_input_grad):
            kept = [
                each if each is None else segments.without_padding(each) for each in (wide, first_narrow, second_narrow)
            ]
            ctx.call = call
            ctx.save_for_backward(x, choices, weights, *kept, *flat)
        del wide
        output = output.index_select(0, segments.places).unflatten(0, choices.shape)
        return torch.bmm(weights.to(call.dtype)[:, None], output).squeeze(1).detach()

    @staticmethod
    @first_order(Switch.FUSED_EXPERTS)
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, choices, weights, *saved = ctx.saved_tensors
        call, needs = ctx.call, ctx.needs_input_grad[4:]
        segments, first, second = _prepare(call, choices, saved[3:])
        wide = segments.with_padding(saved[0])
        first_narrow, second_narrow = (None if each is None else segments.with_padding(each) for each in saved[1:3])
        tokens = segments.slots // choices.shape[1]
        row_weights = wide.new_zeros(len(wide)).index_copy_(0, segments.places, weights.flatten().to(wide))[:, None]
        with torch.enable_grad():
            gated = call.gate(wide := wide.detach().requires_grad_()).to(call.dtype)

        # The output is linear in the routing weights, so their gradient needs no saved output.
        upstream = gradient.index_select(0, tokens)
        d_gated, second_parts = second.backward(upstream, gated.detach(), second_narrow, needs[4:], row_weights)
        d_weights = _dot(d_gated, gated)
        if (bias := second.bias_of_rows()) is not None:
            d_weights += _dot(upstream, bias)
        del upstream, bias

        (d_wide,) = torch.autograd.grad(gated, wide, d_gated.mul_(row_weights))
        del gated, d_gated, wide
        rows = x.to(call.dtype).index_select(0, tokens)
        d_rows, first_parts = first.backward(d_wide, rows, first_narrow, needs[:4], None)
        del rows, d_wide
        d_x = d_rows.index_select(0, segments.places).unflatten(0, choices.shape).sum(1)
        return None, d_x, None, d_weights[segments.places].view(choices.shape), *first_parts, *second_parts


def _dot(left: Tensor, right: Tensor) -> Tensor:
    """Of each pair of rows. In fp16 the products themselves could overflow."""
    if left.dtype == torch.float16:
        left = left.float()
    return (left * right).sum(1, dtype=wide_dtype(left.dtype))
