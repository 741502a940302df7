"""Running an attention layer's rotary embedding through the fused one.

transformers gives each attention layer its own wrapper of `apply_rotary_pos_emb`, so that a kernel can take its place.
The function is recognised by what it computes, for each shape of head and of angles that it is called with.
"""

from collections.abc import Collection
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.kernel_choice import rotate_for
from ..ops.rope import Rotation, rope, torch_rotate
from ..utils import compat
from ..utils.hub_kernels import computes_as_its_class
from ..utils.patch import has_class_forward
from ..utils.walk import all_modules
from .install import FusedForward


class _Form(NamedTuple):
    rotation: Rotation
    dtype: torch.dtype  # of the output


def rope_forwards(model: nn.Module, foreign: Collection[nn.Module] = ()) -> list["FusedRope"]:
    forms: dict[object, _Form | None] = {}
    modules = [module for module in all_modules(model) if module not in foreign]
    wrappers = [compat.kernel_functions(module).get("rotary_pos_emb") for module in modules]
    return [FusedRope(each, forms) for each in wrappers if each is not None and computes_as_its_class(each)]


class FusedRope(FusedForward):
    """`forms` is shared by a model's layers, and holds what the trials have found."""

    def __init__(self, wrapper: nn.Module, forms: dict[object, _Form | None]) -> None:
        super().__init__(wrapper)
        self.forms = forms
        self.has_hub_kernel = not has_class_forward(wrapper)
        self.replacement = MethodType(self, wrapper)  # the `kernels` library expects a bound method

    def __call__(self, wrapper: nn.Module, *args: Any, **kwargs: object) -> Any:
        if kwargs or len(args) != 4 or not _are_usual(*args):
            return self.run_stock(*args, **kwargs)
        query, key, cos, sin = args
        kind = type(wrapper), query.shape[-1], cos.shape[-1], query.dtype, cos.dtype
        if kind not in self.forms:
            self.forms[kind] = _form(wrapper, *kind[1:])
        form, rotate = self.forms[kind], rotate_for(query)
        if form is None or (rotate is torch_rotate and self.has_hub_kernel):
            return self.run_stock(*args)
        self.record.note("fused rotary embedding", id(wrapper))
        return rope(query, key, cos, sin, *form, rotate)


def _are_usual(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not all(type(x) is Tensor for x in (query, key, cos, sin)) or (query.ndim, key.ndim, cos.ndim) != (4, 4, 3):
        return False
    batch, _, tokens, width = query.shape
    fit = key.shape == (batch, key.shape[1], tokens, width) and cos.shape[:2] in ((1, tokens), (batch, tokens))
    alike = (
        key.dtype == query.dtype and sin.dtype == cos.dtype and sin.shape == cos.shape and cos.device == query.device
    )
    return fit and alike and query.itemsize <= 4 and query.numel() > 0 and not (cos.requires_grad or sin.requires_grad)


def _form(wrapper: nn.Module, width: int, angles: int, dtype: torch.dtype, angle_dtype: torch.dtype) -> _Form | None:
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 3, 5, width), (2, 1, 5, width), (2, 5, angles), (2, 5, angles)
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        operands = [torch.randn(shape, generator=generator) for shape in shapes]
        narrowed = [x.to(each) for x, each in zip(operands, (dtype, dtype, angle_dtype, angle_dtype), strict=True)]
        try:
            expected = type(wrapper).forward(wrapper, *operands)
            output_dtype = type(wrapper).forward(wrapper, *narrowed)[0].dtype
        except (RuntimeError, TypeError, ValueError, IndexError):  # it is something else
            return None
        for rotation in (Rotation(angles // 2, angles // 2), Rotation(angles, 0)):
            if rotation.half + rotation.second != angles or 2 * rotation.half > width:
                continue
            got = rope(operands[0], operands[1], operands[2], operands[3], rotation, torch.float32, torch_rotate)
            if all(a.shape == b.shape and a.allclose(b, atol=1e-5) for a, b in zip(got, expected, strict=True)):
                return _Form(rotation, output_dtype)
    return None
