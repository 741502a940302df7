"""The gated activation of an MLP, `activation(gate) * up`, and its gradients, in plain torch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Activation(NamedTuple):
    name: str
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # from the output's gradient and the input


ACTIVATIONS = (
    Activation("silu", F.silu, torch.ops.aten.silu_backward),
    Activation(
        "gelu_tanh", partial(F.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")
    ),
    Activation("gelu", F.gelu, torch.ops.aten.gelu_backward),
)


class Gate:
    """One use of the gated activation, on matrices whose columns are adjacent. Nothing here is differentiable."""

    def __init__(self, activation: Activation, gate: Tensor, up: Tensor) -> None:
        self.activation, self.gate, self.up = activation, gate, up
        self.active: Tensor | None = None

    def output(self) -> Tensor:
        return self.activation.forward(self.gate).mul_(self.up)

    def recomputed(self) -> Tensor:
        """The output, when `gradients` is to follow."""
        self.active = self.activation.forward(self.gate)
        return self.active * self.up

    def gradients(self, upstream: Tensor, joined: bool) -> list[Tensor]:
        """Those of gate and up, as two tensors or `joined` side by side. This overwrites `upstream`."""
        active = self.activation.forward(self.gate) if self.active is None else self.active
        self.active = None
        d_up = active.mul_(upstream)
        d_gate = self.activation.backward(upstream.mul_(self.up), self.gate)
        return [torch.cat([d_gate, d_up], -1)] if joined else [d_gate, d_up]
