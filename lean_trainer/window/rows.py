"""Taking a batch apart into rows without padding, and putting rows together again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..loss.targets import IGNORE
from .count import Counting

PACKING_KEYS = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"})
LeftPadding = Literal["keep positions", "restart positions"] | None


class KeepWhole(Exception):
    """This batch has to go through the model as it is. The message says why."""


@dataclass(frozen=True)
class Row:
    ids: Tensor
    labels: Tensor
    start: int | None = None  # the first position id; None leaves the positions to the model
    tokens: int = 0  # supervised

    def __len__(self) -> int:
        return len(self.ids)

    def positions(self, default: int = 0) -> Tensor:
        return torch.arange(len(self)) + (default if self.start is None else self.start)


def split_batch(
    batch: Mapping[str, Any],
    host: Mapping[str, Tensor],
    counting: Counting,
    left_padding: Callable[[], LeftPadding],
    separates: Callable[[frozenset[str]], bool],
) -> list[Row]:
    """The rows that have labels, each cut after its last one. The two callables ask the probe, only if need be."""
    keys = {key for key, value in batch.items() if value is not None}
    if unknown := sorted(keys - PACKING_KEYS - (set(host) - {"shift_labels"})):
        raise KeepWhole(f"the batch holds `{unknown[0]}` in a form that cannot be re-cut")
    if "input_ids" not in host or any(tensor.shape != host["labels"].shape for tensor in host.values()):
        raise KeepWhole("the batch's tensors differ in shape")
    if keys & PACKING_KEYS and ("position_ids" not in host or "attention_mask" in host):
        raise KeepWhole("the batch is packed in an unknown way")
    mask = host.get("attention_mask", torch.ones_like(host["labels"]))
    used = counting.targets(host)
    if ((mask != 0) & (mask != 1)).any() or (used & (mask == 0)).any():
        raise KeepWhole("padding has labels, or the attention mask is not all 0 and 1")

    rows = []
    for index in used.any(1).nonzero()[:, 0].tolist():
        positions = host["position_ids"][index] if "position_ids" in host else None
        bounds = _bounds(mask[index], used[index], positions)
        if len(bounds) > 2 and ("attention_mask" in host or not separates(frozenset(keys & PACKING_KEYS))):
            raise KeepWhole("the batch is packed, and the model's own attention does not keep its rows apart")
        for begin, end in zip(bounds, bounds[1:], strict=False):
            if begin and used[index, begin] and not counting.first:
                raise KeepWhole("a row's first token has a label, which the position before it predicts")
            targets = used[index, begin:end].nonzero()
            if len(targets):
                span = slice(begin, begin + int(targets[-1]) + 1)
                start = _start(bounds[0], begin, positions, left_padding)
                rows.append(Row(host["input_ids"][index, span], host["labels"][index, span], start, len(targets)))
    return rows


def _bounds(mask: Tensor, used: Tensor, positions: Tensor | None) -> list[int]:
    """Where the real tokens begin, where packed rows follow each other, and where the labels end."""
    begin, end = int(mask.argmax()), int(used.nonzero()[-1]) + 1
    if not mask[begin:end].all():
        raise KeepWhole("the attention mask has a gap inside a row")
    restarts = [] if positions is None else (positions[begin:end].diff() != 1).nonzero()[:, 0].add(begin + 1).tolist()
    return [begin, *restarts, end]


def _start(padding: int, begin: int, positions: Tensor | None, left_padding: Callable[[], LeftPadding]) -> int | None:
    if padding and left_padding() is None:
        raise KeepWhole("left padding changes this model's output")
    if positions is not None:
        return int(positions[begin])
    return padding if padding and left_padding() == "keep positions" else None


def padded(rows: Sequence[Row], pad_id: int) -> dict[str, Any]:
    inputs = {
        "input_ids": pad_sequence([row.ids for row in rows], True, pad_id),
        "attention_mask": pad_sequence([torch.ones_like(row.ids) for row in rows], True, 0),
        "labels": pad_sequence([row.labels for row in rows], True, IGNORE),
    }
    if any(row.start is not None for row in rows):
        inputs["position_ids"] = pad_sequence([row.positions() for row in rows], True, 0)
    return inputs


def packed(rows: Sequence[Row], counting: Counting, first_position: int = 0) -> dict[str, Any]:
    labels = torch.cat([row.labels for row in rows])
    if not counting.first:  # or the end of one row would predict the start of the next
        labels[torch.tensor([0, *map(len, rows[:-1])]).cumsum(0)] = IGNORE
    return {
        "input_ids": torch.cat([row.ids for row in rows])[None],
        "position_ids": torch.cat([row.positions(first_position) for row in rows])[None],
        "labels": labels[None],
        "use_cache": False,
    }
