"""Cutting a window into pieces.

The gradient is that of the whole window, so the micro-batch boundaries are free: padding goes, and rows are packed
end to end where the probe allows, else grouped by length. A batch that cannot be taken apart is a piece as it stands.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..loss.targets import IGNORE
from ..memory.cost import Shape
from . import cuts
from .count import Batch, Counting
from .limits import Limits
from .probe import Probe
from .rows import KeepWhole, Row, packed, padded, split_batch


@dataclass(frozen=True)
class Piece:
    """What goes through the model in one forward and backward."""

    inputs: dict[str, Any]
    tokens: int  # supervised; 0 for a stand-in, whose one label gets no share of the loss
    shape: Shape
    lengths: tuple[int, ...] = ()  # of the rows, if they are packed
    divisible: bool = False


class Cutter:
    def __init__(
        self, probe: Probe, counting: Counting, limits: Limits, keep_whole: str | None, may_pack: bool
    ) -> None:
        self.probe, self.counting, self.limits = probe, counting, limits
        self.keep_whole, self.may_pack = keep_whole, may_pack and limits.no_packing is None
        self.method = "rows trimmed"
        self.kept_because: str | None = None  # of the latest window

    def cut(
        self, batches: Sequence[Batch], hosts: Sequence[dict[str, Tensor]], limit: Callable[[int], int]
    ) -> list[Piece]:
        """The pieces that have labels, largest first. `limit` gives the most tokens, from the longest row's length."""
        rows: list[Row] = []
        pieces = []
        self.kept_because = None
        for batch, host in zip(batches, hosts, strict=True):
            try:
                rows += self._rows(batch, host, hosts)
            except KeepWhole as reason:
                self.kept_because = str(reason)
                if tokens := self.counting.count(host):
                    pieces.append(Piece(dict(batch), tokens, Shape.of(*host["labels"].shape)))
        if rows:
            pieces = sorted(pieces + self._join(rows, limit(max(map(len, rows)))), key=lambda p: -p.shape.tokens)
        return pieces

    def _rows(self, batch: Batch, host: dict[str, Tensor], hosts: Sequence[dict[str, Tensor]]) -> list[Row]:
        if self.keep_whole:
            raise KeepWhole(self.keep_whole)
        if self.limits.widest is not None and max(map(_reach, hosts)) > self.limits.widest:
            raise KeepWhole(f"this model's RoPE changes with the batch's width past {self.limits.widest} positions")
        return split_batch(batch, host, self.counting, lambda: self.probe.left_padding, self.probe.separates)

    def _join(self, rows: list[Row], limit: int) -> list[Piece]:
        lengths = [len(row) for row in rows]
        can_share = len(rows) > 1 and sum(sorted(lengths)[:2]) <= limit
        packing = can_share and self.may_pack and self.probe.can_pack(rows)
        if packing:
            self.method = "rows packed end to end"
            groups = cuts.pack(lengths, min(limit, self.limits.longest_pack or limit))
        else:
            self.method = "rows of like length grouped" if can_share else self.method
            groups = cuts.group(lengths, limit)
        return [self._piece([rows[index] for index in group], packing) for group in groups]

    def _piece(self, rows: list[Row], packing: bool) -> Piece:
        lengths, tokens = tuple(map(len, rows)), sum(row.tokens for row in rows)
        if packing and len(set(lengths)) > 1:
            inputs = packed(rows, self.counting, self.probe.first_position) | self.probe.attention.inputs(lengths)
            shape = Shape(sum(lengths), sum(length**2 for length in lengths), lengths[0])
            return Piece(inputs, tokens, shape, lengths, divisible=True)
        inputs = padded(rows, self.probe.pad_id)
        if not self.probe.takes_mask:
            del inputs["attention_mask"]
        return Piece(inputs, tokens, Shape.of(len(rows), lengths[0]), divisible=len(rows) > 1)

    def stand_in(self, batch: Batch, host: dict[str, Tensor]) -> Piece:
        """A piece with one label and no share, for a rank that must keep step with the others."""
        if not self.keep_whole and not self.kept_because:
            ids = self.probe.rows[2].ids
            labels = torch.full_like(ids, IGNORE).index_fill_(0, torch.tensor(len(ids) - 1), 0)
            return self._piece([Row(ids, labels)], packing=False)
        labels = torch.full_like(host["labels"], IGNORE)  # the batch itself, so that an image tower runs too
        mask = host.get("attention_mask", torch.ones_like(labels))
        row = int(mask.sum(1).argmax())
        labels[row, int(mask[row].cumsum(0).argmax())] = 0
        inputs = {**batch, **{key: labels for key in ("labels", "shift_labels") if key in batch}}
        return Piece(inputs, 0, Shape.of(*labels.shape))


def _reach(host: dict[str, Tensor]) -> int:
    return int(host["position_ids"].max()) + 1 if "position_ids" in host else host["labels"].shape[1]
