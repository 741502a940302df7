"""Bringing a window's labels to the host in one transfer, and counting the targets that the loss will use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..loss.targets import IGNORE

Batch = Mapping[str, Any]
_TOKEN_KEYS = ("input_ids", "labels", "shift_labels", "attention_mask", "position_ids")


def has_token_labels(batch: Any) -> bool:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return isinstance(labels, Tensor) and labels.ndim == 2 and labels.numel() > 0 and not labels.is_floating_point()


def to_host(batches: Sequence[Batch]) -> list[dict[str, Tensor]]:
    """The (rows, positions) tensors of each batch, as integers on the host."""
    wanted = [
        {key: value for key in _TOKEN_KEYS if isinstance(value := batch.get(key), Tensor) and value.ndim == 2}
        for batch in batches
    ]
    tensors = [tensor for batch in wanted for tensor in batch.values()]
    flat = torch.cat([tensor.to(tensors[0].device).flatten().long() for tensor in tensors]).cpu()
    parts = iter(flat.split([tensor.numel() for tensor in tensors]))
    return [{key: next(parts).view(tensor.shape) for key, tensor in batch.items()} for batch in wanted]


@dataclass(frozen=True)
class Counting:
    """Which labels a loss uses."""

    first: bool = False  # that of position 0: the model does not shift, or it puts virtual tokens in front
    padding: bool = True  # those where the attention mask is 0

    def targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        """True at each position whose label is used."""
        if "shift_labels" in batch:
            return batch["shift_labels"] != IGNORE
        used = batch["labels"] != IGNORE
        if not self.first:
            used[:, 0] = False
        if not self.padding and "attention_mask" in batch:
            used &= batch["attention_mask"] != 0
        return used

    def count(self, batch: Mapping[str, Tensor]) -> int:
        return int(self.targets(batch).sum())


def stock_count(batches: Sequence[Any], count: Any, ranks: int) -> int | None:
    """The supervised tokens of a window that is not ours to count: Trainer's figure if it has one, else about that."""
    if not batches or not all(map(has_token_labels, batches)):
        return None
    if count is None:
        count = sum((batch["labels"] != IGNORE).sum() for batch in batches) * ranks
    return int(torch.as_tensor(count).sum())


def real_tokens(batch: Mapping[str, Tensor]) -> int:
    """Positions that are not padding."""
    return int(batch["attention_mask"].count_nonzero()) if "attention_mask" in batch else batch["labels"].numel()
