"""A backbone's outputs, as the objective gets them.

What stands at a padded position
    After unpadding, a real token's output does, as a placeholder. A loss that masks its padding never notices. One that
    reads it is caught by value, through the twins of `ops/twins.py`, and by gradient.

The first look
    Until an objective has been seen not to read them, the padded positions are computed. The stock outputs are then
    marked as the unpadded ones would be, so the watch reaches the same verdict while the result is right either way.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from .. import compat
from ..ops.tensors import Context
from ..ops.twins import Watch
from ..saving import READS_INSIDE, Fallback
from .padded_call import PaddedCall

_CACHE_FIELDS = "cache", "past_key_values"


def has_a_row_for_each_position(outputs: ModelOutput, shape: tuple[int, int]) -> bool:
    tensors = _tensors_of(outputs)
    return all(each.shape[:2] == shape or each.shape[:1] == (math.prod(shape),) for each in tensors)


def _tensors_of(outputs: object) -> list[Tensor]:
    values = list(outputs.values()) if isinstance(outputs, ModelOutput) else outputs
    return [each for each in compat.tree_leaves(values) if isinstance(each, Tensor)]


def joined(results: list[ModelOutput], call: PaddedCall, watch: Watch | None, wants_cache: bool) -> ModelOutput:
    """The parts' outputs as one, in the caller's shape."""
    joiner = _Joiner(call, watch)
    outputs = type(results[0])(**{name: joiner.join([each[name] for each in results]) for name in results[0]})
    if wants_cache and watch is not None:
        for name in _CACHE_FIELDS:
            if name in getattr(outputs, "__dataclass_fields__", ()):
                setattr(outputs, name, _NoCache())
    return outputs


def marked(outputs: Any, call: PaddedCall | None, watch: Watch, until_backward_ends: ExitStack) -> object:
    """The stock call's outputs, for the first look. `call` is how it would have been taken apart, if at all."""
    if not isinstance(outputs, ModelOutput) or not (tensors := _tensors_of(outputs)):
        return outputs
    last = tensors[0].clone()  # a hook may have captured the original, which stays private
    for name, value in list(outputs.items()):
        if name in _CACHE_FIELDS:
            _notice_use(value, watch, until_backward_ends)
        else:
            outputs[name] = compat.tree_map_only(Tensor, lambda each: last if each is tensors[0] else each, value)
    for tensor in {id(each): each for each in _tensors_of(outputs)}.values():
        watch.private.discard(tensor.untyped_storage())
        if tensor is not last:
            watch.off_path.add(tensor.untyped_storage())
        if call is not None and call.has_padding:
            _mark_padding(tensor, call, watch, until_backward_ends)
    return outputs


def _mark_padding(tensor: Tensor, call: PaddedCall, watch: Watch, until_backward_ends: ExitStack) -> None:
    leading = call.shape if tensor.shape[:2] == call.shape else (-1,)
    padding = call.is_padding.to(tensor.device).view(*leading, *[1] * (tensor.ndim - len(leading)))
    watch.set_twin_within(tensor, torch.where(padding, _other_values(tensor.detach()), tensor.detach()))
    if tensor.requires_grad:
        hook = tensor.register_hook(lambda gradient: watch.suspects.append(((gradient != 0) & padding).any()))
        until_backward_ends.callback(hook.remove)


def _notice_use(cache: object, watch: Watch, until_backward_ends: ExitStack) -> None:
    """Unpadding makes no cache, so any use of this one rules it out."""
    kind = type(cache)

    def get(instance: object, name: str) -> object:
        value = kind.__getattribute__(instance, name)
        watch.reads_inside |= not name.startswith("__")
        return value

    cache.__class__ = type(kind.__name__, (kind,), {"__getattribute__": get, "__slots__": ()})
    until_backward_ends.callback(setattr, cache, "__class__", kind)


class _MissingCache(Fallback, AttributeError):
    """`hasattr` takes it for a missing attribute, and a step for a reason to stop."""


class _NoCache:
    """Stands for the key-value cache that the config asked for and the caller did not. Any use of it raises."""

    def __getattr__(self, name: str) -> object:
        raise _MissingCache(READS_INSIDE.savings, READS_INSIDE.reason)


@dataclass
class _Joiner:
    """The first tensor that it joins is the last hidden state. The others are copies that lie off the path to that."""

    call: PaddedCall
    watch: Watch | None
    joined: dict[int, Tensor] = field(default_factory=dict)  # by the id of the first part's tensor

    def join(self, values: Sequence[Any]) -> object:
        if isinstance(values[0], tuple | list):
            return type(values[0])(self.join(each) for each in zip(*values, strict=True))
        if not isinstance(values[0], Tensor):
            return values[0]
        if id(values[0]) not in self.joined:
            tensor = self._scattered(values)
            if self.watch is not None and self.joined:
                self.watch.off_path.add(tensor.untyped_storage())
            self.joined[id(values[0])] = tensor
        return self.joined[id(values[0])]

    def _scattered(self, values: Sequence[Tensor]) -> Tensor:
        call, watch = self.call, self.watch
        is_flat = values[0].shape[:2] != call.parts[0].shape  # as router logits are
        if not is_flat:
            values = [value.flatten(0, 1) for value in values]
        rows = values[0] if len(values) == 1 else torch.cat(list(values))
        flags = None if watch is None else watch.suspects  # a known objective needs no check
        tensor = _Scatter.apply(rows, call.places.to(rows.device), call.is_padding.to(rows.device), flags)
        if watch is not None and call.has_padding:
            padding = call.is_padding.to(rows.device).view(-1, *[1] * (rows.ndim - 1))
            watch.set_twin(tensor, torch.where(padding, _other_values(tensor.detach()), tensor.detach()))
        if is_flat:
            return tensor
        return tensor.view(*call.shape, *rows.shape[1:])


def _other_values(tensor: Tensor) -> Tensor:
    """Unlike the placeholders in direction and in size, so that a maximum or a comparison notices them too."""
    return tensor.roll(1, -1) * -3 + 1


class _Scatter(torch.autograd.Function):
    """Flat rows to the caller's positions. A shared token gets the sum of its positions' gradients, taken in fp32."""

    @staticmethod
    def forward(ctx: Context, rows: Tensor, places: Tensor, is_padding: Tensor, flags: list[Tensor] | None) -> Tensor:
        ctx.places, ctx.is_padding, ctx.flags, ctx.shape = places, is_padding, flags, rows.shape
        return rows.index_select(0, places)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.flags is not None:
            ctx.flags.append((gradient.flatten(1).any(1) & ctx.is_padding).any())
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add(0, ctx.places, wide), None, None, None
