"""The rotary embedding of queries and keys as one autograd node, which saves only the angles' cosines and sines.

A head's first `half` values are rotated with its next `half`, and any others pass through. Outputs lie in memory with
the tokens before the heads, as attention over a layout reads them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..utils.autograd import Context
from ..utils.fallback import Switch, first_order


class Rotation(NamedTuple):
    half: int
    second: int  # where the angles of the second half begin: at `half`, or at 0 if each angle is given once
    is_reversed: bool = False  # the transpose, for backward


# From queries and keys as (batch, heads, tokens, width) and the cosines and sines as (batch or 1, tokens, angles),
# into outputs of the queries' and keys' shapes.
Rotate = Callable[[Sequence[Tensor], Tensor, Tensor, Sequence[Tensor], Rotation], None]


def torch_rotate(
    inputs: Sequence[Tensor], cos: Tensor, sin: Tensor, outputs: Sequence[Tensor], rotation: Rotation
) -> None:
    half, second, is_reversed = rotation
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    if second:
        first_sin, second_sin = sin.chunk(2, -1)
    else:
        cos = torch.cat([cos, cos], -1)
        first_sin = second_sin = sin
    for x, output in zip(inputs, outputs, strict=True):
        if x.shape[-1] > 2 * half:
            output[..., 2 * half :] = x[..., 2 * half :]
            x, output = x[..., : 2 * half], output[..., : 2 * half]
        front, back = x.chunk(2, -1)
        new_front, new_back = torch.mul(x, cos, out=output).chunk(2, -1)
        if is_reversed:
            new_front.addcmul_(back, second_sin)
            new_back.addcmul_(front, first_sin, value=-1)
        else:
            new_front.addcmul_(back, first_sin, value=-1)
            new_back.addcmul_(front, second_sin)


def rope(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation, dtype: torch.dtype, rotate: Rotate
) -> tuple[Tensor, Tensor]:
    """The rotated queries and keys in `dtype`. The angles get no gradient."""
    return _Rope.apply(query, key, cos, sin, rotation, dtype, rotate)


def _rotated(
    inputs: Sequence[Tensor], cos: Tensor, sin: Tensor, rotation: Rotation, dtype: torch.dtype, rotate: Rotate
) -> list[Tensor]:
    outputs = []
    for x in inputs:
        _, heads, tokens, width = x.shape
        strides = tokens * heads * width, width, heads * width, 1
        outputs.append(x.new_empty_strided(x.shape, strides, dtype=dtype))
    rotate(inputs, cos, sin, outputs, rotation)
    return outputs


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        query: Tensor,
        key: Tensor,
        cos: Tensor,
        sin: Tensor,
        rotation: Rotation,
        dtype: torch.dtype,
        rotate: Rotate,
    ) -> tuple[Tensor, ...]:
        ctx.backwards = rotation._replace(is_reversed=True), torch.promote_types(query.dtype, dtype), rotate
        ctx.save_for_backward(cos, sin)
        return tuple(_rotated((query, key), cos, sin, rotation, dtype, rotate))

    @staticmethod
    @first_order(Switch.FUSED_LAYERS)
    def backward(ctx: Context, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *_rotated(gradients, *ctx.saved_tensors, *ctx.backwards), None, None, None, None, None
