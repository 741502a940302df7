"""Leaving the rows that have finished out of a generation's later calls.

`generate` goes on feeding a row that has stopped, and discards what it samples for it. Here such rows leave the call
and the cache, and get logits of zero. The sampler sees the same shapes and draws the same random numbers as it would
have.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ..ops.tensors import download, upload
from ..saving import Counts
from .prefill import CACHE_NAMES

_BY_ROW = {"input_ids": 0, "attention_mask": 0, "position_ids": -2}  # and the axis along which their rows lie
# A GPU is asked what has finished only every few tokens, and gets a new shape only if that drops enough of the rows.
_TOKENS_BETWEEN_LOOKS, _LEAST_DROPPED = 16, 1 / 8


class UnfinishedRows:
    """Stands for a causal LM's forward during one generation. A row has finished once it is fed one of the `stops`.

    `is_safe` is asked before the first row is dropped.
    """

    def __init__(
        self, stock: Callable[..., Any], stops: Sequence[int], is_safe: Callable[[], bool], counts: Counts
    ) -> None:
        self.__wrapped__ = stock  # `generate` reads the signature
        self.stops, self.is_safe, self.counts = list(stops), is_safe, counts
        self.cache: Any = None
        self.fed: list[Tensor] = []  # since the last look
        self.is_finished = np.zeros(0, bool)
        self.in_cache = np.zeros(0, np.int64)  # the rows that are still computed
        self.live: Tensor | None = None  # the same on the device, once any has been dropped

    def __call__(self, *args: object, **named: Any) -> Any:
        cache = next((named[name] for name in CACHE_NAMES if named.get(name) is not None), None)
        if args or not _is_plain(named, cache):
            return self.__wrapped__(*args, **named)
        ids = named["input_ids"]
        if cache is not self.cache:  # the prefill, whose prompts may hold stop tokens
            self.cache, self.fed, self.live = cache, [], None
            self.is_finished, self.in_cache = np.zeros(len(ids), bool), np.arange(len(ids))
            return self.__wrapped__(**named)
        self.fed.append(ids)
        if ids.is_cpu or len(self.fed) == _TOKENS_BETWEEN_LOOKS:
            self._drop_finished(ids.device)
        if self.live is None:
            return self.__wrapped__(**named)
        chosen = {
            name: named[name].index_select(axis, self.live)
            for name, axis in _BY_ROW.items()
            if named.get(name) is not None
        }
        outputs = self.__wrapped__(**named | chosen)
        logits = outputs.logits.new_zeros(len(ids), *outputs.logits.shape[1:])
        outputs["logits"] = logits.index_copy_(0, self.live.to(logits.device), outputs.logits)
        self.counts.finished_positions += len(ids) - len(self.live)
        return outputs

    def _drop_finished(self, device: torch.device) -> None:
        (fed,), self.fed = download([torch.cat(self.fed, 1)]), []
        self.is_finished |= np.isin(fed, self.stops).any(1)
        staying = np.flatnonzero(~self.is_finished[self.in_cache])
        least = 1 if device.type == "cpu" else _LEAST_DROPPED * len(self.in_cache)
        if not len(staying) or len(self.in_cache) - len(staying) < least or not self.is_safe():
            return
        self.in_cache = self.in_cache[staying]
        moved = upload({"staying": staying, "live": self.in_cache}, device)
        self.cache.reorder_cache(moved["staying"])
        self.live = moved["live"]


def _is_plain(named: dict[str, Any], cache: Any) -> bool:
    """Whether the rows are all that the call and its cache have for each sequence, and the cache can shrink."""
    tensors = {name for name, value in named.items() if isinstance(value, Tensor | dict | list)}
    is_by_row = {"input_ids", "position_ids"} <= tensors <= _BY_ROW.keys()
    return is_by_row and type(cache) is DynamicCache and not cache.offloading
