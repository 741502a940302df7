"""The head as the chunked loss sees it: hidden states to logits, and a chunk's gradient back again.

`LinearPass` does the three matmuls by hand in one reused buffer. `ReplayPass` runs any other head's own forward
on each chunk and asks autograd. Both sum the head's gradients in fp32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops.matmul import add_product, product
from ..utils.precision import autocast, wide_dtype

Weights = Sequence[Tensor | None]
Replay = Callable[[Tensor, Weights], Tensor]


@dataclass(frozen=True)
class Projection:
    """A head. Without `replay` its weights are (weight, bias); with it, whatever `replay` takes."""

    vocab: int
    dtype: torch.dtype
    replay: Replay | None = None
    replays_in_fp16: bool = False  # so it sums the gradients of a chunk's rows in fp16, whatever its output is

    def dense(self, hidden: Tensor, weights: Weights) -> Tensor:
        """All the logits, by ordinary differentiable operations."""
        if self.replay is not None:
            return self.replay(hidden, weights)
        operands = [None if tensor is None else tensor.to(self.dtype) for tensor in (hidden, *weights)]
        with autocast(hidden.device, None):
            return torch.nn.functional.linear(*operands)  # type: ignore[arg-type]

    def dense_backward(self, gradient: Tensor, operands: Weights, needs: Sequence[bool]) -> list[Tensor | None]:
        """The gradients of (hidden, *weights), given that of all the logits."""
        hidden, *weights = operands
        assert hidden is not None
        gradient = gradient.reshape(-1, self.vocab)
        if self.replay is None:
            head: LinearPass | ReplayPass = LinearPass(weights, _sums(weights, needs[1:]), self.dtype, 0)
            head.hidden = hidden.flatten(0, -2).to(self.dtype)
        else:
            head = ReplayPass(weights, _sums(weights, needs[1:]), self.replay)
            head.logits(hidden.flatten(0, -2), True)
        with autocast(hidden.device, None):
            part = head.backward(gradient, None, needs[0])
        return [None if part is None else part.view(hidden.shape), *head.sums]

    def start(self, weights: Weights, needs: Sequence[bool], rows: int) -> "LinearPass | ReplayPass":
        """Begin a pass over chunks of at most `rows`. `needs` says which weights want a gradient."""
        if self.replay is None:
            return LinearPass(weights, _sums(weights, needs), self.dtype, rows)
        return ReplayPass(weights, _sums(weights, needs), self.replay)


def _sums(weights: Weights, needs: Sequence[bool]) -> list[Tensor | None]:
    return [
        torch.zeros_like(weight, dtype=wide_dtype(weight.dtype)) if need and weight is not None else None
        for weight, need in zip(weights, needs, strict=True)
    ]


class LinearPass:
    def __init__(self, weights: Weights, sums: list[Tensor | None], dtype: torch.dtype, rows: int) -> None:
        weight, bias = weights
        assert weight is not None
        self.weight = weight.detach().to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self.sums = sums
        self.buffer = self.weight.new_empty(rows, len(weight))

    def logits(self, hidden: Tensor, differentiable: bool) -> Tensor:
        self.hidden = hidden.to(self.weight.dtype)
        return product(self.hidden, self.weight.T, start=self.bias, room=self.buffer[: len(hidden)])

    def backward(self, gradient: Tensor, row_weights: Tensor | None, want_hidden: bool) -> Tensor | None:
        """Add the chunk to `sums` and return its hidden states' gradient, with each row times its weight."""
        weight_sum, bias_sum = self.sums
        if weight_sum is not None:
            hidden = self.hidden if row_weights is None else (self.hidden * row_weights).to(gradient.dtype)
            add_product(weight_sum, gradient.T, hidden)
        if bias_sum is not None:
            ones = torch.ones_like(gradient[:, :1]) if row_weights is None else row_weights.to(gradient.dtype)
            add_product(bias_sum[:, None], gradient.T, ones)
        if not want_hidden:
            return None
        part = product(gradient, self.weight)
        return part if row_weights is None else part * row_weights


class ReplayPass:
    def __init__(self, weights: Weights, sums: list[Tensor | None], replay: Replay) -> None:
        self.weights = [
            None if weight is None else weight.detach().requires_grad_(total is not None)
            for weight, total in zip(weights, sums, strict=True)
        ]
        self.sums = sums
        self.replay = replay

    def logits(self, hidden: Tensor, differentiable: bool) -> Tensor:
        self.hidden = hidden.detach().requires_grad_(differentiable)
        with torch.set_grad_enabled(differentiable):
            self.output = self.replay(self.hidden, self.weights)
        return self.output.detach().clone(memory_format=torch.contiguous_format)  # the head may have saved its output

    def backward(self, gradient: Tensor, row_weights: Tensor | None, want_hidden: bool) -> Tensor | None:
        trained = [index for index, weight in enumerate(self.weights) if weight is not None and weight.requires_grad]
        if row_weights is not None:
            gradient.mul_(row_weights)
        inputs: list[Any] = [self.hidden, *(self.weights[index] for index in trained)]
        hidden, *parts = torch.autograd.grad(self.output, inputs, gradient, allow_unused=True)
        del self.output
        for index, part in zip(trained, parts, strict=True):
            total = self.sums[index]
            # A weight that the head does not use gets no gradient. With zeros, an optimizer would still move it.
            self.sums[index] = None if total is None or part is None else total.add_(part)
        return hidden if want_hidden else None
