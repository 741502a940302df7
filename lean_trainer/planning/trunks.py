"""Which prefixes are worth keeping from one call of the model to the next. It runs no model."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..core import Shape
from ..ops.tensors import download
from ..sequence.layout import common_start, shape_of
from ..sequence.trunk import Tree

Calls = Sequence[Sequence[np.ndarray]]  # for each call that is expected, the token ids with which its sequences begin
_IDS_AND_MASKS = {"input_ids": "attention_mask", "prompt_ids": "prompt_mask"}  # the ends of keys
_SMALLEST_FRACTION_SAVED = 0.02


def expected_calls(batches: Sequence[object]) -> Calls:
    """A guess from the batches' keys, as an objective may hand the model anything. This waits for the device once."""
    pairs = [(index, *pair) for index, batch in enumerate(batches) for pair in _ids_and_masks(batch)]
    calls: list[list[np.ndarray]] = [[] for _ in batches]
    if pairs:
        arrays = iter(download([tensor for _, *tensors in pairs for tensor in tensors]))
        for (index, *_), ids, mask in zip(pairs, arrays, arrays, strict=True):
            calls[index] += [row[real != 0] for row, real in zip(ids, mask, strict=True)]
    return calls


def _ids_and_masks(batch: object) -> list[tuple[Tensor, Tensor]]:
    if not isinstance(batch, Mapping):
        return []
    pairs = []
    for key, ids in batch.items():
        ending = next((each for each in _IDS_AND_MASKS if str(key).endswith(each)), None)
        if ending and isinstance(ids, Tensor) and ids.ndim == 2:
            mask = batch.get(key.removesuffix(ending) + _IDS_AND_MASKS[ending])
            if not isinstance(mask, Tensor) or mask.shape != ids.shape:
                mask = torch.ones_like(ids)
            pairs.append((ids, mask))
    return pairs


def plan_trunk(calls: Calls, overhead: int, fits: Callable[[Shape], bool]) -> Tree | None:
    """The tokens that several calls have in common, or the most useful part that `fits`.

    It has to save the `overhead`, which is the price in tokens of its own call.
    """
    rows = [(ids, index) for index, sequences in enumerate(calls) for ids in sequences if len(ids)]
    rows.sort(key=lambda row: row[0].tobytes())
    saved: Counter[bytes] = Counter()
    for (one, its_call), (other, others_call) in pairwise(rows):
        if its_call != others_call and (length := common_start(one, other)):
            saved[one[:length].tobytes()] += length
    least = max(overhead, _SMALLEST_FRACTION_SAVED * sum(len(ids) for ids, _ in rows))
    chosen = saved.most_common()
    while sum(count for _, count in chosen) >= least:
        tree = Tree([np.frombuffer(text, np.int64) for text, _ in chosen])
        if fits(shape_of(tree.layout)):
            return tree
        chosen = chosen[: len(chosen) * 3 // 4]
    return None
