"""The gated activation as one Triton kernel in each direction, with arithmetic in fp32.

Forward and backward together move 11 tensors of the wide size, where torch's operators move 19.
Imported only when the tensors are on a GPU.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..utils.system import on_device_of
from .gate import Gate

_MAX_BLOCK = 2048


@triton.jit
def _activation(x: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope. Each activation is x times a distribution function."""
    if KIND == "silu":
        share = tl.sigmoid(x)
        density = share * (1 - share)
    elif KIND == "gelu_tanh":
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        density = share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return x * share, share + x * density


@triton.jit
def forward_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    outputs: tl.tensor,
    stride: int,
    width: int,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)  # a long pack may hold more than 2**31 values
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(gates + row * stride + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups + row * stride + columns, mask=inside, other=0.0).to(tl.float32)
    active, _ = _activation(gate, KIND)
    tl.store(outputs + row * width + columns, (active * up).to(outputs.dtype.element_ty), mask=inside)


@triton.jit
def backward_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    upstreams: tl.tensor,
    d_gates: tl.tensor,
    d_ups: tl.tensor,
    stride: int,
    d_stride: int,
    width: int,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(gates + row * stride + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups + row * stride + columns, mask=inside, other=0.0).to(tl.float32)
    upstream = tl.load(upstreams + row * width + columns, mask=inside, other=0.0).to(tl.float32)
    active, slope = _activation(gate, KIND)
    tl.store(d_gates + row * d_stride + columns, (upstream * up * slope).to(d_gates.dtype.element_ty), mask=inside)
    tl.store(d_ups + row * d_stride + columns, (upstream * active).to(d_ups.dtype.element_ty), mask=inside)


class TritonGate(Gate):
    """Gate and up must have the same strides."""

    def _launch(self, kernel: triton.JITFunction, *arguments: Tensor | int) -> None:
        rows, width = self.gate.shape
        block = min(_MAX_BLOCK, triton.next_power_of_2(width))
        grid = rows, triton.cdiv(width, block)
        with on_device_of(self.gate):
            kernel[grid](self.gate, self.up, *arguments, width, KIND=self.activation.name, BLOCK=block)

    def output(self) -> Tensor:
        output = self.gate.new_empty(self.gate.shape)
        self._launch(forward_kernel, output, self.gate.stride(0))
        return output

    def recomputed(self) -> Tensor:
        return self.output()

    def gradients(self, upstream: Tensor, joined: bool) -> list[Tensor]:
        upstream = upstream.contiguous()
        if joined:
            results = [upstream.new_empty(upstream.shape[0], 2 * upstream.shape[1])]
            d_gate, d_up = results[0].chunk(2, -1)
        else:
            d_gate, d_up = results = [upstream, upstream.new_empty(upstream.shape)]
        self._launch(backward_kernel, upstream, d_gate, d_up, self.gate.stride(0), d_gate.stride(0))
        return results
