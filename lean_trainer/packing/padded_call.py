"""One padded call of a backbone, taken apart into calls that compute no padding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import Layout, MicroBatch, RunContext
from ..utils.transfer import download, upload
from . import binning
from .answers import Answers
from .attention import padding_is_cheaper
from .layout import flatten, lay_out, most_sharing, sharing_order, upload_with
from .masks import LayoutMask, OwnMask

_IN_ROW_ORDER = ("deepstack_visual_embeds",)  # one row for each image position, in the order of the batch


class PassThrough(Exception):
    """This call has to run as it is. The message says why."""


@dataclass(frozen=True)
class Part:
    inputs: dict[str, Any]
    shape: tuple[int, int]
    layout: Layout | None


class PaddedCall:
    """`parts` are the calls to make, and `places` gives the row of their joined outputs for each padded position."""

    def __init__(self, inputs: dict[str, Any], probe: Answers, context: RunContext, pack: MicroBatch) -> None:
        record, found = pack.record, probe.found
        self.inputs, self.probe, self.record = inputs, probe, record
        if found.no_splitting:
            raise PassThrough(found.stateful or probe.failure or found.no_splitting)
        tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs.get("inputs_embeds")
        if not isinstance(tokens, Tensor) or tokens.ndim < 2 or not tokens.numel():
            raise PassThrough("the call has no batch of tokens")
        self.shape, self.device = (tokens.shape[0], tokens.shape[1]), tokens.device
        self.per_token = self._per_token_inputs()
        self._read_spans({id(tensor): array for tensor, array in pack.on_host})
        self.may_be_several = context.sharding is None  # sharded ranks must gather their weights equally often
        self.rows = np.zeros(self.shape, np.int64)
        self.parts: list[Part] = []
        self.computed = shared = 0
        if found.no_packing or found.first_position or self.keeps_left or (probe.attention.is_native and self.masks):
            record.note("no sharing", found.no_packing or "this model cannot be packed with its own positions")
            self._group()
        else:
            self._pack(pack.may_share)
            shared = int(self.real.sum()) - self.computed
        if self.computed == self.real.size and (self.device.type != "cuda" or self.parts[0].layout is None):
            raise PassThrough("the batches have no padding and share nothing")
        if self.parts[0].layout and self._is_cheaper_padded():
            raise PassThrough("the batches have too little padding to repay packing this model")
        self.shares = shared > 0
        moved = upload({"places": self.rows.ravel(), "padding": ~self.real.ravel()}, self.device)
        self.places, self.is_padding, self.has_padding = moved["places"], moved["padding"].bool(), not self.real.all()
        record.counts.update(dict.fromkeys(["stock positions", "padded positions"], self.real.size))
        record.counts.update(dict.fromkeys(["computed positions", "unpadded positions"], self.computed))
        record.counts.update({"unpadded calls": 1, "real positions": int(self.real.sum()), "shared positions": shared})

    def _is_cheaper_padded(self) -> bool:
        further_calls = binning.tokens_for_a_call(self.device) * (len(self.parts) - 1)
        if self.device.type != "cpu" and self.computed + further_calls > self.real.size:
            return True
        return self.probe.found.pads_attention and padding_is_cheaper([self.shape[1]] * self.shape[0], self.computed)

    def _per_token_inputs(self) -> list[str]:
        config = getattr(self.probe.model, "config", None)
        if self.inputs.get("output_attentions") or getattr(config, "output_attentions", False):
            raise PassThrough("the caller wants the attention weights")
        if self.inputs.get("return_dict") is False or not getattr(config, "return_dict", True):
            raise PassThrough("the caller wants a tuple")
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

    def _columns(self, row: int) -> np.ndarray:
        return np.arange(self.starts[row], self.starts[row] + self.lengths[row])

    def _pack(self, may_share: bool) -> None:
        order, depths = self._tree(may_share) or (list(range(self.shape[0])), [0] * self.shape[0])
        limit = self.probe.found.longest_pack or self.real.size
        members: list[tuple[int, int]] = []
        size = 0
        for row, depth in zip(order, depths, strict=True):
            if members and size + self.lengths[row] - depth > limit:
                self._add_packed(members)
                members, size, depth = [], 0, 0
            members.append((row, depth))
            size += self.lengths[row] - depth
        self._add_packed(members)

    def _tree(self, may_share: bool) -> tuple[list[int], list[int]] | None:
        """Equal ids mean equal inputs only if nothing else comes with them."""
        embedded = "embedded inputs, such as images, are never shared" if self.per_token != ["input_ids"] else None
        own_masks = "the model builds its masks outside the decoder" if self.masks else None
        if reason := self.probe.found.no_sharing or embedded or own_masks:
            self.record.note("no sharing", reason)
        if reason or not may_share:
            return None
        keys = np.dstack([self.host["ids"], *self.positions.reshape(-1, *self.shape)])
        return sharing_order([keys[row, self._columns(row)] for row in range(self.shape[0])])

    def _add_packed(self, members: list[tuple[int, int]]) -> None:
        rows = [row for row, _ in members]
        layout = lay_out([int(self.lengths[row]) for row in rows], [depth for _, depth in members])
        self.record.note("summed sequences", most_sharing(layout))
        sources = flatten(layout, [row * self.shape[1] + self._columns(row) for row in rows])[None]
        for row, path in zip(rows, layout.paths, strict=True):
            self.rows[row, self._columns(row)] = self.computed + path
        own = {"sources": sources, "attention_mask": None} | self.probe.attention.inputs(layout)
        own = upload_with(layout, own | {"position_ids": self._positions(sources)}, self.device)
        if self.masks is not None:
            own["attention_mask"] = {
                kind: LayoutMask(layout, self.record, own_mask=_own_mask(mask, own["sources"][0]))
                for kind, mask in self.masks.items()
            }
        self._add(own, layout)

    def _group(self) -> None:
        if self.masks is not None or any(self.inputs.get(name) is not None for name in _IN_ROW_ORDER):
            raise PassThrough("this multimodal model cannot be packed")
        overhead = binning.tokens_for_a_call(self.device) if self.may_be_several else self.real.size
        for rows in binning.group(self.lengths.tolist(), self.real.size, overhead):
            steps = np.arange(self.lengths[rows].max())
            columns = np.minimum(self.starts[rows, None] + steps, self.shape[1] - 1)
            sources, inside = np.array(rows)[:, None] * self.shape[1] + columns, steps < self.lengths[rows, None]
            self.rows.ravel()[sources[inside]] = self.computed + np.flatnonzero(inside)
            own = {"sources": sources, "attention_mask": None}
            if "mask" in self.host:
                own["attention_mask"] = self.host["mask"].ravel()[sources] * inside
            if "positions" in self.host or self.starts.any():
                own["position_ids"] = self._positions(sources)
            self._add(upload(own, self.device), None)

    def _positions(self, sources: np.ndarray) -> np.ndarray:
        return self.positions.reshape(*self.positions.shape[:-2], -1)[..., sources]

    def _add(self, own: dict[str, Any], layout: Layout | None) -> None:
        if self.parts and (not self.may_be_several or any(self.inputs.get(name) is not None for name in _IN_ROW_ORDER)):
            raise PassThrough("the batch has more tokens than this model can take in one sequence")
        sources = own.pop("sources")
        values = {name: self.inputs[name] for name in self.per_token}
        gathered = {name: value.flatten(0, 1)[sources.to(value.device)] for name, value in values.items()}
        self.parts.append(Part(self.inputs | gathered | own | {"use_cache": False}, tuple(sources.shape), layout))
        self.computed += sources.numel()


def _own_mask(built: Tensor | None, sources: Tensor) -> OwnMask | None:
    """The entries of a mask that was built for the padded batch. `sources` are the flat tokens' places in that."""
    if built is None:
        return None
    sources, width = sources.to(built.device), built.shape[-1]

    def select(queries: Tensor, keys: Tensor) -> Tensor:
        queries = sources[queries.to(built.device)][:, :, None]
        keys = sources[keys.to(built.device)][:, None]
        return built[queries // width, 0, queries % width, keys % width][:, None]

    return select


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
