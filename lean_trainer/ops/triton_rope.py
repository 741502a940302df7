"""The rotary embedding of queries and keys as one Triton kernel, with arithmetic in fp32.

One program reads a token's angles once and rotates several of its heads. Imported only when the tensors are on a GPU.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..utils.system import on_device_of
from .rope import Rotation

_HEADS_IN_A_BLOCK = 8


@triton.jit
def rope_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    new_queries: tl.tensor,
    new_keys: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_batch_stride: int,
    query_head_stride: int,
    query_token_stride: int,
    key_batch_stride: int,
    key_head_stride: int,
    key_token_stride: int,
    angle_batch_stride: int,
    tokens: int,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    SECOND: tl.constexpr,
    REVERSED: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    batch, token = row // tokens, row % tokens
    lanes = tl.arange(0, BLOCK)[None, :]
    angles = batch * angle_batch_stride + token * (HALF + SECOND) + lanes
    first_cos = tl.load(cosines + angles, mask=lanes < HALF, other=0.0).to(tl.float32)
    first_sin = tl.load(sines + angles, mask=lanes < HALF, other=0.0).to(tl.float32)
    second_cos = tl.load(cosines + angles + SECOND, mask=lanes < HALF, other=0.0).to(tl.float32)
    second_sin = tl.load(sines + angles + SECOND, mask=lanes < HALF, other=0.0).to(tl.float32)
    if REVERSED:
        first_sin, second_sin = -second_sin, -first_sin

    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    for which in tl.static_range(2):
        if which == 0:
            is_head = heads < QUERY_HEADS
            source = queries + batch * query_batch_stride + token * query_token_stride + heads * query_head_stride
            target = new_queries + (row * QUERY_HEADS + heads) * WIDTH
        else:
            is_head = heads < KEY_HEADS
            source = keys + batch * key_batch_stride + token * key_token_stride + heads * key_head_stride
            target = new_keys + (row * KEY_HEADS + heads) * WIDTH
        inside = is_head & (lanes < HALF)
        front = tl.load(source + lanes, mask=inside, other=0.0).to(tl.float32)
        back = tl.load(source + HALF + lanes, mask=inside, other=0.0).to(tl.float32)
        tl.store(target + lanes, (front * first_cos - back * first_sin).to(target.dtype.element_ty), mask=inside)
        tl.store(
            target + HALF + lanes, (back * second_cos + front * second_sin).to(target.dtype.element_ty), mask=inside
        )
        for start in tl.static_range(2 * HALF, WIDTH, BLOCK):
            passes = is_head & (start + lanes < WIDTH)
            rest = tl.load(source + start + lanes, mask=passes, other=0.0)
            tl.store(target + start + lanes, rest.to(target.dtype.element_ty), mask=passes)


def triton_rotate(
    inputs: Sequence[Tensor], cos: Tensor, sin: Tensor, outputs: Sequence[Tensor], rotation: Rotation
) -> None:
    """`torch_rotate`, for outputs that lie in memory as (batch, tokens, heads, width)."""
    query, key = (x if x.stride(-1) == 1 else x.contiguous() for x in inputs)
    cos, sin = cos.contiguous(), sin.contiguous()
    batch, heads, tokens, width = query.shape
    grid = batch * tokens, triton.cdiv(max(heads, key.shape[1]), _HEADS_IN_A_BLOCK)
    with on_device_of(query):
        rope_kernel[grid](
            query,
            key,
            *outputs,
            cos,
            sin,
            *query.stride()[:3],
            *key.stride()[:3],
            cos.stride(0) if cos.shape[0] > 1 else 0,
            tokens,
            QUERY_HEADS=heads,
            KEY_HEADS=key.shape[1],
            WIDTH=width,
            HALF=rotation.half,
            SECOND=rotation.second,
            REVERSED=rotation.is_reversed,
            HEADS=_HEADS_IN_A_BLOCK,
            BLOCK=triton.next_power_of_2(rotation.half),
        )
