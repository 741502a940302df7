"""Prefilling each distinct prompt once, when several completions are sampled for it.

The rows that repeat the one before are left out of the backbone's first call. Its cache and its output are then copied
to them, so each row samples from exactly the distribution that it would have had.

A common start
    Prefilling once the tokens with which all the prompts of a generation begin, such as a system prompt. They go
    through the model first, as one row. The rest of each prompt follows with its left padding in front of it, so that
    the padding lies in the middle. The cache and the output are then put into the order that the caller expects.

A batch whose padding counts
    Metrics get a prediction for every position, so evaluation cannot drop the padding. The tokens with which all the
    rows begin go through the model once, and the rest of the padded batch follows from their cache.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.utils import ModelOutput

from ..ops.tensors import download, upload

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_KEYS = ("input_ids", "attention_mask", "position_ids")
_OTHER_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


def empty_cache_of(named: Mapping[str, object]) -> DynamicCache | None:
    """The call's cache, if this is a prefill into one that can grow by rows."""
    cache: Any = next((named[name] for name in CACHE_NAMES if named.get(name) is not None), None)
    if type(cache) is not DynamicCache or cache.offloading or torch.is_grad_enabled():
        return None
    if any(map(_holds_something, cache.layers)):
        return None
    return cache


def _holds_something(layer: object) -> bool:
    return bool(getattr(layer, "is_initialized", False)) or any(getattr(layer, "has_previous_state", {}).values())


class Prefill:
    """`repeats` counts the rows that equal the one before. Reading it waits for the device."""

    def __init__(self, named: dict[str, Any]) -> None:
        self.named = named
        tokens = named["input_ids"] if named.get("input_ids") is not None else named["inputs_embeds"]
        self.rows, self.width = tokens.shape[:2]
        is_new = torch.zeros(self.rows, dtype=torch.bool, device=tokens.device)
        is_new[0] = True
        for name, value in named.items():
            for part in value.values() if isinstance(value, dict) else [value]:
                if isinstance(part, list) or (isinstance(part, Tensor) and part.ndim == 1 and len(part) != self.width):
                    is_new[:] = True  # it does not go by row
                elif (axis := self._axis(name, part)) is not None:
                    by_row = part.movedim(axis, 0).flatten(1)
                    is_new[1:] |= (by_row[1:] != by_row[:-1]).any(1).to(tokens.device)
        self.distinct = is_new.nonzero()[:, 0]
        self.sources = is_new.cumsum(0) - 1
        self.repeats = self.rows - len(self.distinct)

    def _axis(self, name: str, value: object) -> int | None:
        """The one along which the rows lie. Positions may have several axes of their own in front."""
        if not isinstance(value, Tensor) or value.ndim < 2:
            return None
        axis = value.ndim - 2 if name == "position_ids" else 0
        if value.shape[axis] == self.rows:
            return axis
        return None

    def _select(self, name: str, value: object) -> object:
        if isinstance(value, dict):
            return {key: self._select(name, part) for key, part in value.items()}
        axis = self._axis(name, value)
        if axis is None or not isinstance(value, Tensor):
            return value
        return value.index_select(axis, self.distinct.to(value.device))

    def distinct_rows(self) -> dict[str, Any]:
        return {name: self._select(name, value) for name, value in self.named.items()}

    def repeated(self, outputs: ModelOutput, cache: DynamicCache) -> ModelOutput:
        """The cache and the outputs of the distinct rows, for all the rows."""
        cache.reorder_cache(self.sources)
        for name, value in list(outputs.items()):
            if isinstance(value, Tensor):
                outputs[name] = value[self.sources.to(value.device)]
            elif isinstance(value, tuple):
                outputs[name] = tuple(each[self.sources.to(each.device)] for each in value)
        return outputs


class CommonStart:
    """`length` is the number of those tokens, and 0 if this call cannot be split. Reading it waits for the device."""

    def __init__(self, named: dict[str, Any], cache: DynamicCache, config: object) -> None:
        self.named, self.cache, self.length = named, cache, 0
        tensors = {name: value for name, value in named.items() if isinstance(value, Tensor | dict | list)}
        ids = tensors.get("input_ids")
        is_plain = all(name in _KEYS and isinstance(each, Tensor) and each.ndim == 2 for name, each in tensors.items())
        is_plain = is_plain and not any(named.get(name) or getattr(config, name, False) for name in _OTHER_OUTPUTS)
        if not isinstance(ids, Tensor) or not is_plain or {type(layer) for layer in cache.layers} != {DynamicLayer}:
            return
        self.rows, self.device = len(ids), ids.device
        columns = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        given = dict(zip(tensors, download([named[name].expand_as(ids) for name in tensors]), strict=True))
        self.host = {"attention_mask": np.ones_like(columns), "position_ids": columns} | given
        self.starts = self.host["attention_mask"].argmax(1)[:, None]
        if self.rows > 1 and (self.host["attention_mask"] == (columns >= self.starts)).all():
            first = self.starts + columns[:, : ids.shape[1] - self.starts.max() - 1]
            heads = np.stack([np.take_along_axis(self.host[name], first, 1) for name in _KEYS])
            self.length = int((heads == heads[:, :1]).all((0, 1)).cumprod().sum())

    def run(self, forward: Callable[..., ModelOutput]) -> ModelOutput:
        length, columns = self.length, np.arange(self.host["input_ids"].shape[1])
        after_padding = np.where(columns < self.starts + length, columns - length, columns)
        order = np.where(columns < length, self.starts + columns, after_padding)
        arrays = {name: np.take_along_axis(self.host[name], order, 1) for name in _KEYS}
        moved = upload(arrays | {"back": order.argsort(1)}, self.device)
        first = forward(**self.named | {name: moved[name][:1, :length] for name in _KEYS})
        self.cache.reorder_cache(torch.zeros(self.rows, dtype=torch.long, device=self.device))
        rest = {name: moved[name][:, length:] for name in _KEYS} | {"attention_mask": moved["attention_mask"]}
        outputs = forward(**self.named | rest)
        hidden = torch.cat([first.last_hidden_state.expand(self.rows, -1, -1), outputs.last_hidden_state], 1)
        outputs["last_hidden_state"] = hidden.take_along_dim(moved["back"].to(hidden.device)[:, :, None], 1)
        for layer in (each for each in self.cache.layers if each.is_initialized):
            back = moved["back"].to(layer.keys.device)[:, None, :, None]
            layer.keys, layer.values = layer.keys.take_along_dim(back, 2), layer.values.take_along_dim(back, 2)
        return outputs


def shared_length(named: Mapping[str, Any], config: object) -> int:
    """How many real tokens all the rows begin with, or 0 if the call cannot be split. This waits for the device."""
    given = {name for name, value in named.items() if value is not None and value is not False}
    if given & {*CACHE_NAMES, *_OTHER_OUTPUTS} or any(getattr(config, name, False) for name in _OTHER_OUTPUTS):
        return 0
    tokens = named["input_ids"] if "input_ids" in given else named.get("inputs_embeds")
    if not isinstance(tokens, Tensor) or len(tokens) < 2 or named.get("return_dict") is False:
        return 0
    is_shared = torch.ones(tokens.shape[1], dtype=torch.bool, device=tokens.device)
    for name in given:
        value = named[name]
        if not isinstance(value, Tensor | dict | list) or (isinstance(value, Tensor) and not value.ndim):
            continue
        if name not in (*_KEYS, "inputs_embeds") or not isinstance(value, Tensor) or value.ndim not in (2, 3):
            return 0
        rows = _rows_first(name, value).to(tokens.device)
        if rows.shape[1] != tokens.shape[1] or (name == "attention_mask" and rows.ndim != 2):
            return 0
        is_shared &= (rows == rows[:1]).transpose(0, 1).flatten(1).all(1)
        if name == "attention_mask":
            is_shared &= rows[0] == 1
    return int(is_shared[:-2].cumprod(0).sum())  # a model may take a single token for decoding


def _rows_first(name: str, value: Tensor) -> Tensor:
    """Positions may have an axis of their own in front."""
    if name == "position_ids" and value.ndim == 3:
        return value.movedim(0, -1)
    return value


def with_start_once(
    backbone: Any, forward: Callable[..., ModelOutput], named: Mapping[str, Any], length: int
) -> ModelOutput:
    """The result of `forward(**named)`, whose rows share this many tokens."""
    cache, name = DynamicCache(config=backbone.config), cache_name_of(backbone)
    first = {**named, name: cache, "use_cache": True}
    rest = dict(first)
    for key in (*_KEYS, "inputs_embeds"):
        if (value := named.get(key)) is None:
            continue
        lead = (slice(None),) * (value.ndim - 2 if key == "position_ids" else 0)
        first[key] = value[(*lead, slice(1), slice(length))]
        if key != "attention_mask":
            rest[key] = value[(*lead, slice(None), slice(length, None))]
    tokens = rest["input_ids"] if rest.get("input_ids") is not None else rest["inputs_embeds"]
    start = forward(**first).last_hidden_state
    cache.reorder_cache(torch.zeros(len(tokens), dtype=torch.long, device=tokens.device))
    outputs = forward(**rest)
    fields = {**outputs, "last_hidden_state": torch.cat([start.expand(len(tokens), -1, -1), outputs[0]], 1)}
    wants_cache = getattr(backbone.config, "use_cache", False) if named.get("use_cache") is None else named["use_cache"]
    return type(outputs)(**{key: value for key, value in fields.items() if wants_cache or key not in CACHE_NAMES})


def cache_name_of(model: torch.nn.Module) -> str:
    parameters = inspect.signature(type(model).forward).parameters
    return next((each for each in CACHE_NAMES if each in parameters), CACHE_NAMES[0])
