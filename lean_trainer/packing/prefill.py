"""Prefilling each distinct prompt once, when several completions are sampled for it.

The rows that repeat the one before are left out of the backbone's first call. Its cache and its output are then copied
to them, so each row samples from exactly the distribution that it would have had.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.utils import ModelOutput

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def empty_cache_of(named: Mapping[str, object]) -> DynamicCache | None:
    """The call's cache, if this is a prefill into one that can grow by rows."""
    cache: Any = next((named[name] for name in CACHE_NAMES if named.get(name) is not None), None)
    if type(cache) is not DynamicCache or cache.offloading or torch.is_grad_enabled():
        return None
    return None if any(map(_holds_something, cache.layers)) else cache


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
        return axis if value.shape[axis] == self.rows else None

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
