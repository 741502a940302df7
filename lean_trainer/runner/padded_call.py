"""One padded call of a backbone, taken apart into calls that compute no padding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core import IGNORE, Layout, MicroBatch, PackLimits
from ..ops.tensors import download, upload
from ..planning.packs import Planned, Rules, Span, padded_together, plan_packs, with_idle_apart
from ..probes.backbone import Probe
from ..saving import Record, first_reason
from ..sequence.layout import flatten, lay_out, most_sharing, upload_with
from ..sequence.masks import LayoutMask
from ..sequence.multimodal import BuiltMask, OuterCall, fingerprints, spans_of, told_apart

_IN_ROW_ORDER = ("deepstack_visual_embeds",)  # one row for each image position, in the order of the batch
_VISUAL_MASK = "visual_pos_masks"  # those positions


class PassThrough(Exception):
    """This call has to run as it is. The message says why."""


@dataclass(frozen=True)
class Part:
    inputs: dict[str, Any]
    shape: tuple[int, int]
    layout: Layout | None
    sequences: list[np.ndarray] | None = None  # their token ids, if a trunk may have some of them
    is_idle: bool = False  # its gradient is known to be zero


class Allowed(NamedTuple):
    """What may be done with one call."""

    shares: bool
    may_be_several: bool  # not under sharding, where the ranks must gather their weights equally often
    outer: OuterCall | None  # the multimodal wrapper's call, if its embeddings may be taken for its tokens
    kept_lengths: Callable[[Sequence[np.ndarray]], list[int]]  # how many tokens of each sequence a trunk has


class PaddedCall:
    """`parts` are the calls to make, and `places` gives the row of their joined outputs for each padded position."""

    def __init__(self, inputs: dict[str, Any], probe: Probe, pack: MicroBatch, record: Record, may: Allowed) -> None:
        found, outer = probe.found, may.outer
        self.inputs, self.probe, self.record = inputs, probe, record
        self.outer = outer if inputs.get("input_ids") is None else None
        if found.no_splitting:
            raise PassThrough(found.stateful or probe.failure or found.no_splitting)
        tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs.get("inputs_embeds")
        if not isinstance(tokens, Tensor) or tokens.ndim < 2 or not tokens.numel():
            raise PassThrough("the call has no batch of tokens")
        self.shape, self.device = (tokens.shape[0], tokens.shape[1]), tokens.device
        self.per_token = self._per_token_inputs()
        self.pack = pack
        self._read_spans({id(tensor): array for tensor, array in pack.on_host})
        if self.starts.any() and _labels_a_first_token(pack.inputs, self.real):
            raise PassThrough("a label follows the left padding, so the loss may read the padded position before it")
        self.rows = np.zeros(self.shape, np.int64)
        self.parts: list[Part] = []
        self.computed = self.shared = 0
        self.kept = 0  # of the computed positions, those that a trunk has supplied, less its own if this call made it
        self.sequences: list[np.ndarray] | None = None
        self.idle: set[int] = set()  # rows
        for planned in self._plan(may):
            if planned.depths is None:
                self._add_padded(planned.members)
            else:
                self._add_packed(planned.members, planned.depths)
        moved = upload({"places": self.rows.ravel(), "padding": ~self.real.ravel()}, self.device)
        self.places, self.is_padding, self.has_padding = moved["places"], moved["padding"].bool(), not self.real.all()

    @property
    def keeps_shape(self) -> bool:
        """Whether it is one sequence, which is taken apart only so that attention runs in blocks."""
        return self.shape[0] == 1 and not self.has_padding

    def count(self) -> None:
        """The parts have run in place of the call."""
        counts = self.record.counts
        counts.unpadded_calls += 1
        counts.stock_positions += self.real.size
        counts.positions_before_unpadding += self.real.size
        counts.computed_positions += self.computed - self.kept
        counts.positions_after_unpadding += self.computed - self.kept
        counts.real_positions += int(self.real.sum())
        counts.shared_positions += self.shared + self.kept
        counts.kept_positions += self.kept

    def _plan(self, may: Allowed) -> list[Planned]:
        """All the parts are held until backward, so cutting them smaller would save nothing."""
        found, size = self.probe.found, self.real.size
        has_own_positions = found.first_position or self.keeps_left or (self.probe.attention.is_native and self.masks)
        rules = Rules.of(found, self.probe.attention, self.device, may_pack=not has_own_positions)
        if not rules.may_pack:
            why = found.no_packing or "this model cannot be packed with its own positions"
            self.record.counts.why_not_shared.add(why)
        spans = self._spans(rules.may_pack and may.shares)
        kept = [0] * len(spans)
        if spans[0].key is not None and (sequences := self._plain_sequences()):
            kept = may.kept_lengths(sequences)
            self.sequences = sequences if any(kept) else None
        if self.sequences:
            rules = replace(rules, pads_attention=False, longest_without_layout=0)  # so each part is on a layout
        plan = plan_packs(spans, PackLimits(2 * size, 2 * size), rules)
        if may.may_be_several and "idle" in self.host and self.per_token == ["input_ids"] and self.masks is None:
            self.idle, plan = with_idle_apart(spans, plan, self._idle_rows(), kept, rules)
        if self.idle:
            return plan
        is_padded = all(each.depths is None for each in plan)
        if is_padded and not may.may_be_several:
            plan = [padded_together(spans, list(range(len(spans))))]
        price = sum(each.tokens for each in plan)
        if not rules.on_a_cpu:
            price += rules.tokens_for_a_call * (len(plan) - 1)
        if price > size or (price == size and is_padded):
            raise PassThrough("the batches have too little padding, and share too little, to repay taking them apart")
        has_rows_of_images = any(self.inputs.get(name) is not None for name in _IN_ROW_ORDER)
        if any(each.depths is None for each in plan) and (self.masks is not None or has_rows_of_images):
            raise PassThrough("this multimodal model cannot be packed")
        if len(plan) > 1 and (has_rows_of_images or not may.may_be_several):
            raise PassThrough("the batch has more tokens than this model can take in one sequence")
        return plan

    def _idle_rows(self) -> set[int]:
        rows = set(np.flatnonzero(self.host["idle"]).tolist())
        if len(rows) == self.shape[0] and self.pack.must_reach_weights:
            rows.remove(int(self.lengths.argmin()))
        return rows

    def _plain_sequences(self) -> list[np.ndarray] | None:
        """The token ids, if they are all that the call has and each sequence's positions count from 0."""
        if self.per_token != ["input_ids"] or self.masks is not None or self.positions.ndim != 2:
            return None
        if (self.positions != np.arange(self.shape[1]) - self.starts[:, None])[self.real].any():
            return None
        return [ids[real] for ids, real in zip(self.host["ids"], self.real, strict=True)]

    def _per_token_inputs(self) -> list[str]:
        config = getattr(self.probe.model, "config", None)
        if self.inputs.get("output_attentions") or getattr(config, "output_attentions", False):
            raise PassThrough("the caller wants the attention weights")
        if self.inputs.get("return_dict") is False or not getattr(config, "return_dict", True):
            raise PassThrough("the caller wants a tuple")
        if isinstance(kept := self.inputs.get("logits_to_keep"), int) and kept:
            raise PassThrough("the caller wants only the last positions")
        names = []
        for name, value in self.inputs.items():
            if name in ("attention_mask", "position_ids", *_IN_ROW_ORDER) or not isinstance(value, Tensor | list):
                continue
            if isinstance(value, Tensor) and value.shape[:2] == self.shape:
                names.append(name)
            elif isinstance(value, list) or value.numel() > 1:
                raise PassThrough(f"the call has `{name}`, which does not go by position")
        return names

    def _read_spans(self, known: dict[int, np.ndarray]) -> None:
        """Find each sequence's real tokens. Unless the values are `known`, this waits for the device once."""
        mask, positions = self.inputs.get("attention_mask"), self.inputs.get("position_ids")
        self.masks = mask if isinstance(mask, dict) else None  # a multimodal wrapper has built them already
        wanted = {"mask": _real_tokens(mask, self.shape), "ids": self.inputs.get("input_ids")}
        wanted |= self._multimodal_values()
        if torch.is_grad_enabled() and (idle := self.pack.idle_rows) is not None and len(idle) == self.shape[0]:
            wanted["idle"] = idle
        if positions is not None:
            if positions.shape[-1] != self.shape[1] or positions.is_floating_point():
                raise PassThrough("the position ids have an unknown form")
            wanted["positions"] = positions.expand(*positions.shape[:-2], *self.shape)
        tensors = {name: tensor for name, tensor in wanted.items() if tensor is not None}
        self.host = {name: known[id(tensor)] for name, tensor in tensors.items() if id(tensor) in known}
        if unread := [name for name in tensors if name not in self.host]:
            self.host |= zip(unread, download([tensors[name] for name in unread]), strict=True)
        given = self.host.get("mask", np.ones(self.shape, np.int64))
        self.real = given != 0
        self.starts, self.lengths = self.real.argmax(1), self.real.sum(1)
        columns, widest = np.arange(self.shape[1]), self.probe.found.widest
        inside = (columns >= self.starts[:, None]) & (columns < (self.starts + self.lengths)[:, None])
        if (given != inside).any() or not self.lengths.all():
            raise PassThrough("the attention mask has gaps, empty sequences or values other than 0 and 1")
        self.positions = self.host.get("positions", np.broadcast_to(columns, self.shape))
        if "mask" not in self.host and (np.diff(self.positions) != 1).any():
            raise PassThrough("the batch is flattened already")
        if widest is not None and self.positions.max() >= widest:
            raise PassThrough(f"this model's RoPE changes with the batch's width past {widest} positions")
        self.keeps_left = bool(self.starts.any()) and not self.probe.left_padding().keeping_positions
        if self.keeps_left:
            self.real = columns < (self.starts + self.lengths)[:, None]  # left padding stays, and is computed
            self.starts, self.lengths = self.starts * 0, self.real.sum(1)
        built = {kind: mask for kind, mask in (self.masks or {}).items() if mask is not None}
        self.built = {kind: BuiltMask.read(mask, self.host[kind], self.real) for kind, mask in built.items()}
        if self._may_restart():
            self.positions = np.maximum(self.positions - self.starts[:, None], 0)

    def _multimodal_values(self) -> dict[str, Tensor | None]:
        """What else has to be read, where a wrapper has embedded the tokens and built the masks."""
        values = {kind: None if mask is None else spans_of(mask) for kind, mask in (self.masks or {}).items()}
        values["visual"] = self.inputs.get(_VISUAL_MASK)
        if self.outer is not None and self.outer.ids.shape == self.shape:
            values["outer ids"] = self.outer.ids
            if self.outer.media:
                values["features"] = fingerprints(self.inputs["inputs_embeds"])
            for index, each in enumerate(self.outer.media):
                values[f"media {index}"] = fingerprints(torch.atleast_2d(each).flatten(1))
        return values

    def _may_restart(self) -> bool:
        """Whether left padding has moved the positions, to which this model is blind. Prefixes then line up again."""
        is_default = self.starts.any() and (self.positions == np.arange(self.shape[1])).all()
        is_short = self.shape[1] <= (self.probe.found.longest_pack or self.shape[1])
        return bool(is_default and is_short and self.probe.left_padding().restarting_positions)

    def _columns(self, row: int) -> np.ndarray:
        return np.arange(self.starts[row], self.starts[row] + self.lengths[row])

    def _spans(self, may_share: bool) -> list[Span]:
        """Equal ids mean equal inputs only if nothing else comes with them, or only what a wrapper made of them."""
        has_ids = self.per_token == ["input_ids"] or "outer ids" in self.host
        reason = self.probe.found.no_sharing or first_reason(
            (not has_ids, "embedded inputs are shared only where the model itself has made them"),
            (any(each.has_holes for each in self.built.values()), "the model's masks have gaps"),
        )
        if reason:
            self.record.counts.why_not_shared.add(reason)
        if reason or not may_share:
            return list(map(Span, self.lengths.tolist()))
        parts = [self.host[name] for name in ("ids", "outer ids") if name in self.host]
        if self.outer is not None and "features" in self.host:
            is_placeholder = np.isin(self.host["outer ids"], list(self.outer.placeholders))
            media = [self.host[f"media {index}"] for index in range(len(self.outer.media))]
            parts.append(told_apart(self.host["features"], is_placeholder, media))
        own_rules = [each.reach for each in self.built.values() if not each.is_causal]
        keys = np.dstack([*parts, *self.positions.reshape(-1, *self.shape), *(x for reach in own_rules for x in reach)])
        ahead = np.max([np.zeros(self.shape, np.int64), *(reach[1] for reach in own_rules)], 0)
        places = [(row, self._columns(row)) for row in range(self.shape[0])]
        return [Span(len(place[1]), keys[place], ahead[place]) for place in places]

    def _add_packed(self, rows: list[int], depths: list[int]) -> None:
        layout = lay_out(self.lengths[rows].tolist(), depths)
        self.shared += sum(depths)
        self.record.most_summed = max(self.record.most_summed, most_sharing(layout))
        sources = flatten(layout, [row * self.shape[1] + self._columns(row) for row in rows])[None]
        for row, path in zip(rows, layout.paths, strict=True):
            self.rows[row, self._columns(row)] = self.computed + path
        own = {"sources": sources, "attention_mask": None} | self.probe.attention.inputs(layout)
        if "visual" in self.host:
            is_visual = self.host["visual"].ravel() != 0
            own["visual rows"] = (is_visual.cumsum() - 1)[sources[is_visual[sources]]]
        own = upload_with(layout, own | {"position_ids": self._positions(sources)}, self.device)
        rows_of_images = own.pop("visual rows", slice(None))
        for name in _IN_ROW_ORDER:
            if self.inputs.get(name) is not None:
                own[name] = [each[rows_of_images] for each in self.inputs[name]]
        if self.masks is not None:
            built = {kind: each.on(layout, self.record, own["sources"][0]) for kind, each in self.built.items()}
            own["attention_mask"] = dict.fromkeys(self.masks, LayoutMask(layout, self.record)) | built
        self._add(own, layout, rows)

    def _add_padded(self, rows: list[int]) -> None:
        steps = np.arange(self.lengths[rows].max())
        columns = np.minimum(self.starts[rows, None] + steps, self.shape[1] - 1)
        sources, inside = np.array(rows)[:, None] * self.shape[1] + columns, steps < self.lengths[rows, None]
        self.rows.ravel()[sources[inside]] = self.computed + np.flatnonzero(inside)
        own = {"sources": sources, "attention_mask": None}
        if "mask" in self.host:
            own["attention_mask"] = self.host["mask"].ravel()[sources] * inside
        if "positions" in self.host or self.starts.any():
            own["position_ids"] = self._positions(sources)
        self._add(upload(own, self.device), None, rows)

    def _positions(self, sources: np.ndarray) -> np.ndarray:
        return self.positions.reshape(*self.positions.shape[:-2], -1)[..., sources]

    def _add(self, own: dict[str, Any], layout: Layout | None, rows: list[int]) -> None:
        sources = own.pop("sources")
        values = {name: self.inputs[name] for name in self.per_token}
        gathered = {name: value.flatten(0, 1)[sources.to(value.device)] for name, value in values.items()}
        inputs = self.inputs | gathered | own | {"use_cache": False}
        sequences = self.sequences and [self.sequences[row] for row in rows]
        self.parts.append(Part(inputs, tuple(sources.shape), layout, sequences, rows[0] in self.idle))
        self.computed += sources.numel()


def _labels_a_first_token(batch: object, real: np.ndarray) -> bool:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, Tensor) or labels.shape != real.shape:
        return False
    return bool((download([labels])[0][:, 1:] != IGNORE)[real[:, 1:] & ~real[:, :-1]].any())


def _real_tokens(mask: Any, shape: tuple[int, int]) -> Tensor | None:
    """The 2-D mask. In masks that are built already, a padded position is one that no query may see."""
    if mask is None or (isinstance(mask, Tensor) and mask.shape == shape and not mask.is_floating_point()):
        return mask
    if isinstance(mask, Tensor) and mask.shape == shape:
        return torch.where((mask == 0) | (mask == 1), mask, 2)
    built = list(mask.values()) if isinstance(mask, dict) else [mask]
    if isinstance(mask, dict) and all(each is None for each in built):
        return None
    square = all(isinstance(each, Tensor) and each.shape == (shape[0], 1, shape[1], shape[1]) for each in built)
    if not isinstance(mask, dict) or not square:
        raise PassThrough("the attention mask has an unknown form")
    return torch.stack([(each if each.dtype == torch.bool else each == 0).any(2)[:, 0] for each in built]).any(0)
