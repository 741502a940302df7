"""Prefilling once the tokens with which all the prompts of a generation begin, such as a system prompt.

They go through the model first, as one row. The rest of each prompt follows with its left padding in front of it, so
that the padding lies in the middle. The cache and the output are then put into the order that the caller expects.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.utils import ModelOutput

from ..utils.transfer import download, upload

_KEYS = ("input_ids", "attention_mask", "position_ids")
_OTHER_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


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
