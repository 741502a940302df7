"""A layer's experts and their LoRA adapters as one autograd node.

Each expert computes `x @ W + (x @ A) @ B` on its own rows, so no dense update and no dense gradient of a frozen stack
ever exists. It saves the input and the first projection's output. The gate is computed again in backward, and a
quantised stack is dequantised a few experts at a time, in forward and again in backward.

Segments
    Matrix products in which each row has its own expert's matrix. A slot is one choice of one token. The slots are
    sorted by expert into rows, so that each expert's rows are one segment. There are three ways to multiply them. A CPU
    loops over the experts. A card with torch's grouped matmul makes one call. Any other card makes a few batched
    calls, each on experts with about as many rows, which are padded to the most.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .. import compat
from ..saving import Switch
from ..utils.nf4 import NF4Stack
from .matmul import batched_weight_gradient, product, weight_gradient
from .tensors import Context, autocast, first_order, upload, wide_dtype

Selection = int | slice | Tensor  # of experts
Matrices = Callable[[Selection], Tensor]  # gives them with the inputs along the last axis but one
_FEWEST_BINS, _MOST_BINS = 5, 12
LARGEST_BIN = 1 / 4  # of the experts
_BEARABLE_PADDING, _ROWS_FOR_A_CALL = 0.25, 256  # a further bin is used while the padding exceeds both
_SPARE_ROWS = 64  # for each expert, which cost less than a copy of its weights
_ALIGNMENT = 8  # elements


class Segments:
    """Takes the expert of each slot. `slots` gives the slot of each row, and `places` the row of each slot."""

    def __init__(self, choices: Tensor, count: int) -> None:
        self.count = count
        self.sorted_choices, self.slots = choices.sort(stable=True)
        self.steps = torch.arange(len(choices) + count + 1, device=choices.device)
        self.places = torch.empty_like(self.slots).scatter_(0, self.slots, self.steps[: len(choices)])
        self.bounds = torch.searchsorted(self.sorted_choices, self.steps[: count + 1].to(choices.dtype), out_int32=True)

    def product(self, rows: Tensor, matrices: Matrices, width: int, start: Tensor | None = None) -> Tensor:
        """Each row times its expert's matrix, which has `width` columns. It is added to `start`, perhaps in place."""
        raise NotImplementedError

    def outer(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        """`left.T @ right` over each expert's rows, as the gradient of a stack of `dtype`."""
        raise NotImplementedError

    def without_padding(self, rows: Tensor) -> Tensor:
        return rows

    def with_padding(self, kept: Tensor) -> Tensor:
        return kept


class Loop(Segments):
    def __init__(self, choices: Tensor, count: int) -> None:
        super().__init__(choices, count)
        spans = enumerate(pairwise(self.bounds.tolist()))
        self.spans = {expert: slice(start, stop) for expert, (start, stop) in spans if stop > start}

    def product(self, rows: Tensor, matrices: Matrices, width: int, start: Tensor | None = None) -> Tensor:
        total = rows.new_empty(len(rows), width) if start is None else start
        for expert, span in self.spans.items():
            room = total[span]
            result = product(rows[span], matrices(expert), 1.0, None if start is None else room, room)
            if result is not room:
                room.copy_(result)
        return total

    def outer(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        total = left.new_zeros((self.count, left.shape[1], right.shape[1]), dtype=dtype)
        for expert, span in self.spans.items():
            total[expert] = weight_gradient(left[span].T, right[span], dtype)
        return total


class Grouped(Segments):
    """The kernel wants every stride to be a multiple of 16 bytes, so a small rank is padded with zeros."""

    def product(self, rows: Tensor, matrices: Matrices, width: int, start: Tensor | None = None) -> Tensor:
        stack = matrices(slice(None))
        if any(size % _ALIGNMENT for size in stack.shape[1:]):
            stack = _aligned(_aligned(stack.mT).mT)
        result = F.grouped_mm(_aligned(rows), stack, offs=self.bounds[1:])[:, :width]
        if start is None:
            return result
        return start.add_(result)

    def outer(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        total = F.grouped_mm(_aligned(left).T, _aligned(right), offs=self.bounds[1:])
        is_empty = self.bounds[1:] == self.bounds[:-1]  # some versions of the kernel leave such a result unwritten
        return total[:, : left.shape[1], : right.shape[1]].masked_fill(is_empty[:, None, None], 0).to(dtype)


def _aligned(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % _ALIGNMENT
    return (F.pad(tensor, (0, missing)) if missing else tensor).contiguous()


class Padded(Segments):
    """A padding row repeats slot 0, so its gradient has to be zero. With `in_parts`, no call takes a whole stack."""

    def __init__(self, choices: Tensor, count: int, in_parts: bool) -> None:
        super().__init__(choices, count)
        bounds = self.bounds.cpu().numpy().astype(np.int64)
        sizes = np.diff(bounds)
        is_even = not in_parts and count * sizes.max() <= 2 * len(choices) + _SPARE_ROWS * count
        is_whole = is_even and 2 * np.count_nonzero(sizes) > count
        bins = [np.arange(count)] if is_whole else _bins(sizes)
        self.shapes = [(len(experts), int(sizes[experts].max())) for experts in bins]
        heights = np.concatenate([np.full(*shape) for shape in self.shapes])
        shifts, used = np.zeros(count, np.int64), np.concatenate(bins)
        shifts[used] = heights.cumsum() - heights - bounds[used]
        moved = upload({"shifts": shifts, "used": used}, choices.device)
        self.used = moved["used"]
        self.bins: list[Selection] = [slice(None)] if is_whole else list(self.used.split(list(map(len, bins))))
        self.places += moved["shifts"][choices]
        self.slots = self.slots.new_zeros(int(heights.sum())).scatter_(0, self.places, self.steps[: len(choices)])

    def _batches(self, rows: Tensor) -> list[Tensor]:
        parts = rows.split([experts * height for experts, height in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def product(self, rows: Tensor, matrices: Matrices, width: int, start: Tensor | None = None) -> Tensor:
        total = rows.new_empty(len(rows), width) if start is None else start
        for experts, batch, room in zip(self.bins, self._batches(rows), self._batches(total), strict=True):
            room.baddbmm_(batch, matrices(experts), beta=int(start is not None))
        return total

    def outer(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        pairs = zip(self._batches(left), self._batches(right), strict=True)
        parts = [batched_weight_gradient(a.mT, b, dtype) for a, b in pairs]
        if isinstance(self.bins[0], slice):
            return parts[0]
        return parts[0].new_zeros(self.count, *parts[0].shape[1:]).index_copy_(0, self.used, torch.cat(parts))

    def without_padding(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.places)

    def with_padding(self, kept: Tensor) -> Tensor:
        return kept.index_select(0, self.slots)


def _bins(sizes: np.ndarray) -> list[np.ndarray]:
    """The experts that have rows, from the busiest down, cut where that leaves the least padding."""
    busiest = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    count, total = len(busiest), sizes.sum()
    ends = np.arange(count + 1)
    starts = np.maximum(ends[:, None] - np.arange(1, math.ceil(LARGEST_BIN * count) + 1), 0)  # of a bin, by its end
    rows = (ends[:, None] - starts) * sizes[busiest][starts]
    least = np.where(ends == 0, 0, np.inf)  # the rows of the best bins so far, by their end
    choices: list[np.ndarray] = []
    while len(choices) < _MOST_BINS:
        options = least[starts] + rows
        least = options.min(1)
        choices.append(starts[ends, options.argmin(1)])
        if len(choices) >= _FEWEST_BINS and least[-1] - total <= max(_BEARABLE_PADDING * total, _ROWS_FOR_A_CALL):
            break
    cuts = [count]
    for choice in reversed(choices):
        cuts.append(choice[cuts[-1]])
    return [experts for experts in np.split(busiest, cuts[::-1]) if len(experts)]


def segments_for(choices: Tensor, count: int, dtype: torch.dtype, is_dense: bool) -> Segments:
    """The way that suits the device. A stack that `is_dense` is stored in `dtype`, and can be used as it lies."""
    if compat.is_fake(choices):  # it has no values to read
        return Grouped(choices, count)
    if choices.is_cpu:
        return Loop(choices, count)
    if is_dense and has_grouped_matmul(choices.device, dtype):
        return Grouped(choices, count)
    return Padded(choices, count, in_parts=not is_dense)


def has_grouped_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Elsewhere torch's grouped matmul is a loop over the experts."""
    if device.type != "cuda" or dtype != torch.bfloat16 or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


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
        if self.biases is None:
            return None
        return self.biases[self.experts]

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
            if weights is None:
                return tensor
            return tensor * weights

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
    """The dot product of each pair of rows. In fp16 the products themselves could overflow."""
    if left.dtype == torch.float16:
        left = left.float()
    return (left * right).sum(1, dtype=wide_dtype(left.dtype))
