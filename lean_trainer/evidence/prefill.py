"""The prompts and the calls with which a probe tries the two savings of a generation's prefill."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.utils import ModelOutput

from ..packing.common_start import CommonStart
from ..packing.prefill import CACHE_NAMES, Prefill
from ..packing.sequences import TokenSequence

Call = Callable[..., ModelOutput]
Way = Callable[[Call, dict[str, Any], DynamicCache], object]


def stock_way(call: Call, named: dict[str, Any], cache: DynamicCache) -> object:
    return call(**named)


def each_prompt_once(call: Call, named: dict[str, Any], cache: DynamicCache) -> object:
    prefill = Prefill(named)
    return prefill.repeated(call(**prefill.distinct_rows()), cache)


def common_start_once(call: Call, named: dict[str, Any], cache: DynamicCache) -> object:
    return CommonStart(named, cache, None).run(call)


def repeated_prompts(sequences: Sequence[TokenSequence]) -> dict[str, np.ndarray]:
    return {"input_ids": np.stack([sequences[index].ids[:4] for index in (0, 0, 1)])}


def left_padded_prompts(sequences: Sequence[TokenSequence], filler: int) -> dict[str, np.ndarray]:
    """The first and the last of the probe's sequences begin alike."""
    ids = np.stack([sequences[0].ids, np.append([filler] * 3, sequences[-1].ids[:-3])])
    mask = (np.arange(ids.shape[1]) >= np.array([[0], [3]])).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": np.maximum(mask.cumsum(1) - 1, 0)}


def then_one_token(model: nn.Module, call: Call, way: Way, /, **inputs: Tensor) -> ModelOutput:
    """Prefill in this way, and return the output for a token that follows."""
    parameters = inspect.signature(type(model).forward).parameters
    cache = DynamicCache(config=model.config)
    named = {next((each for each in CACHE_NAMES if each in parameters), CACHE_NAMES[0]): cache, "use_cache": True}
    way(call, inputs | named, cache)
    later = {"input_ids": inputs["input_ids"][:1, :1].expand(len(inputs["input_ids"]), 1)}
    if "attention_mask" in inputs:
        later["attention_mask"] = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        later["position_ids"] = inputs["position_ids"][:, -1:] + 1
    return call(**later | named)
