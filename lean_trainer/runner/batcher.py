"""From the micro-batches of one optimizer step to packs, each with its weight in the loss.

The gradient is that of the whole global batch, so the boundaries of the micro-batches are free. Padding is dropped, and
the sequences are laid out as a prefix tree where the probes allow it, or else grouped by length. A micro-batch that
cannot be taken apart is a pack as it stands.

This is the one place that decides normalisation: a pack's mean x its targets / the global batch's targets x the ranks.
It holds whether or not the model honours `num_items_in_batch`, which is never passed. The factor of the ranks undoes
their averaging.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..core import (
    IGNORE,
    Capabilities,
    Counted,
    CountedMicroBatch,
    Layout,
    MicroBatches,
    Pack,
    PackLimits,
    Record,
    Regrouped,
    Routed,
    RunContext,
    Shape,
    Sharing,
)
from ..loss.functional import check_labels
from ..loss.head import scoring
from ..modules.parts import find_head
from ..ops.tensors import upload
from ..plan import Decision, counted
from ..planning.packs import (
    fill_packs,
    flat_size,
    group_by_length,
    membership,
    pack_tree,
    padded_size,
    shared_size,
    sharing_order,
    tokens_for_a_call,
    whole_micro_batches,
)
from ..planning.sequences import (
    Batch,
    HostBatch,
    KeepWhole,
    TokenSequence,
    packed,
    padded,
    real_tokens,
    split_batch,
    target_mask,
)
from ..saving import Saving, Switch, switched_off
from ..sequence.attention import LayoutAttention, describe_attention, padding_is_cheaper
from ..sequence.layout import lay_out, most_sharing, upload_with
from ..utils.distributed import gather
from .answers import Answers

Limits = Callable[[int], PackLimits]  # from the length of the longest sequence
NEFTUNE = "NEFTune's noise depends on the batch's width; unset neftune_noise_alpha to turn this on"


@dataclass(frozen=True)
class GlobalBatch:
    packs: list[Counted]
    targets: int  # on all ranks
    real_tokens: list[int]  # not padding, on each rank
    has_gap: bool  # some micro-batch on some rank has no labels
    record: Record


@dataclass(frozen=True)
class Batcher:
    """`keep_whole` and `no_sharing` give the reason for what may not be done at this step."""

    probe: Answers
    capabilities: Capabilities
    context: RunContext
    keep_whole: str | None = None
    no_sharing: str | None = None

    def split(self, batches: Sequence[Batch], hosts: Sequence[HostBatch], limits: Limits) -> GlobalBatch:
        """All ranks get as many packs, and at least one: none may skip a collective."""
        error, record = None, Record()
        try:
            self.check_labels(hosts)
        except ValueError as bad_label:
            error = bad_label
        packs = [] if error else self.cut(batches, hosts, limits, record)
        mine, gap = sum(pack.targets for pack in packs), not all(map(self.count, hosts))
        errors, targets, counts, real, gaps = gather(
            [error is not None, mine, len(packs), sum(map(real_tokens, hosts)), gap], self.context.device
        )
        if any(errors):
            raise error or ValueError(f"Rank {errors.index(1)} has a label outside the vocabulary; see its error.")
        is_whole = bool(self.keep_whole or record.fallbacks)
        packs += [self._stand_in(batches[0], hosts[0], is_whole) for _ in range(max(1, int(max(counts))) - len(packs))]
        divisor = sum(targets) / len(targets) if self.context.average_across_ranks else mine
        packs = [replace(pack, loss_weight=pack.targets / divisor if divisor else 0.0) for pack in packs]
        return GlobalBatch(packs, int(sum(targets)), list(map(int, real)), any(gaps), record)

    def count(self, host: HostBatch) -> int:
        return int(target_mask(host, self.capabilities.counting).sum())

    def check_labels(self, hosts: Sequence[HostBatch]) -> None:
        for host in hosts:
            used = host.get("shift_labels", host["labels"]) * target_mask(host, self.capabilities.counting)
            if used.min() < 0 or used.max() >= self.capabilities.vocab:
                check_labels(torch.from_numpy(used), self.capabilities.vocab)

    def cut(
        self, batches: Sequence[Batch], hosts: Sequence[HostBatch], limits: Limits, record: Record
    ) -> list[Counted]:
        """This rank's packs that have labels: the whole micro-batches in their order, and the others largest first."""
        sequences: list[TokenSequence] = []
        packs: list[Counted] = []
        widest = self.capabilities.widest
        keep_whole = self.keep_whole
        if not keep_whole and widest is not None and max(map(_reach, hosts)) > widest:
            keep_whole = f"this model's RoPE changes with the batch's width past {widest} positions"
        for index, (batch, host) in enumerate(zip(batches, hosts, strict=True)):
            try:
                if keep_whole:
                    raise KeepWhole(keep_whole)
                own = self._sequences(batch, host, index)
            except KeepWhole as reason:
                record.fallbacks |= {} if self.keep_whole else {Switch.REGROUP: str(reason)}
                packs += [self.whole(batch, host)] if self.count(host) else []
            else:
                sequences += own
                record.counts.update({"stock positions": host["labels"].size, "real positions": real_tokens(host)})
        if sequences:
            limit = limits(max(map(len, sequences)))
            record.note("pack limit", limit.usual)
            record.note("no sharing", self.no_sharing)
            join = self._join_whole if self.capabilities.router_loss else self._join
            packs += sorted(join(sequences, limit), key=lambda pack: -pack.shape.tokens)
        return packs

    def _sequences(self, batch: Batch, host: HostBatch, index: int) -> list[TokenSequence]:
        """A router loss also counts the tokens that have no label."""
        probe, is_routed = self.probe, self.capabilities.router_loss is not None
        own = split_batch(batch, host, self.capabilities.counting, probe.left_padding, probe.separates, is_routed)
        return [replace(each, micro_batch=index) for each in own] if is_routed else own

    def whole(self, batch: Batch, host: HostBatch) -> CountedMicroBatch:
        exact = self.capabilities.count_is_exact and "shift_labels" not in batch
        used, mask = target_mask(host, self.capabilities.counting), host.get("attention_mask")
        shift = int("shift_labels" not in host and not self.capabilities.counting.first)
        reads = mask is not None and (mask.shape != used.shape or (used & (np.roll(mask, shift, 1) == 0)).any())
        shape, reads = Shape.of(*host["labels"].shape), bool(reads) or self.capabilities.loss_reads_padding
        on_host = tuple((batch[key], array) for key, array in host.items())
        return CountedMicroBatch(
            inputs=dict(batch),
            shape=shape,
            targets=int(used.sum()),
            exact_targets=exact,
            reads_padding=reads,
            on_host=on_host,
        )

    def _join(self, sequences: list[TokenSequence], limits: PackLimits) -> list[Regrouped]:
        lengths = [len(each) for each in sequences]
        packs = self._members(sequences, limits) if self._may_pack(sequences) else []
        if not packs or self._padding_is_cheaper(packs, lengths, limits):
            return [self.padded_pack([sequences[i] for i in group]) for group in group_by_length(lengths, limits.usual)]
        return [self.laid_out([sequences[i] for i, _ in pack], [depth for _, depth in pack]) for pack in packs]

    def _may_pack(self, sequences: list[TokenSequence]) -> bool:
        found = self.capabilities
        # A model that counts its positions from the pad token's id also skips that token when it counts.
        skips_pads = found.first_position and any(found.pad_id in each.ids for each in sequences)
        return not found.no_packing and not skips_pads

    def _join_whole(self, sequences: list[TokenSequence], limits: PackLimits) -> list[Regrouped]:
        """Packs of whole micro-batches, as many in each as the limit allows."""
        found, may_pack = self.capabilities, self._may_pack(sequences)
        most = found.longest_pack or np.inf
        size: Callable[[list[TokenSequence]], float]
        if not may_pack:
            size = padded_size
        elif self.no_sharing or not all(way.carries_state for way in found.mixers.values()):
            size = flat_size
        else:
            size = partial(shared_size, first_position=found.first_position, key_weight=limits.key_weight)
        packs = []
        for group in whole_micro_batches(sequences, size, min(limits.usual, most)):
            tree = None if self.no_sharing else sharing_order([each.key(found.first_position) for each in group])
            order, depths = tree or (list(range(len(group))), [0])
            if may_pack and flat_size(group) - sum(depths) <= most:
                packs.append(self.laid_out([group[index] for index in order], depths if tree else None))
            else:
                packs.append(self.padded_pack(group))
        return packs

    def _members(self, sequences: list[TokenSequence], limits: PackLimits) -> list[list[tuple[int, int]]]:
        """For each pack, the index of each of its sequences and how many tokens that shares with the one before."""
        found, lengths = self.capabilities, [len(each) for each in sequences]
        most = found.longest_pack or limits.to_share
        limits = limits._replace(usual=min(limits.usual, most), to_share=min(limits.to_share, most))
        if not all(way.carries_state for way in found.mixers.values()):  # such a mixer holds every path whole
            limits = limits._replace(key_weight=max(limits.key_weight, 0.5))
        keys = [] if self.no_sharing else [each.key(found.first_position) for each in sequences]
        if not keys or (tree := sharing_order(keys)) is None:
            return [[(index, 0) for index in pack] for pack in fill_packs(lengths, limits.usual)]
        order, depths = tree
        packs = pack_tree([lengths[index] for index in order], depths, limits)
        return [[(order[place], depth) for place, depth in pack] for pack in packs]

    def _padding_is_cheaper(self, packs: list[list[tuple[int, int]]], lengths: list[int], limits: PackLimits) -> bool:
        """A model with a short table of positions needs many small packs, and on a GPU each has a price."""
        longest = self.capabilities.longest_pack
        if self.context.device.type == "cpu" or len(packs) == 1 or longest is None or longest >= limits.usual:
            return False
        tokens = sum(lengths[index] - depth for pack in packs for index, depth in pack)
        groups = group_by_length(lengths, limits.usual)
        padded_tokens = sum(len(group) * lengths[group[0]] for group in groups)
        return padded_tokens - tokens < tokens_for_a_call(self.context.device) * (len(packs) - len(groups))

    def laid_out(self, sequences: list[TokenSequence], depths: list[int] | None = None) -> Regrouped:
        found, device, attention = self.capabilities, self.context.device, self.probe.attention
        lengths = [len(each) for each in sequences]
        is_rectangle = len(set(lengths)) == 1 and not any(depths or ())
        if found.no_packing or (is_rectangle and not attention.needs_layout(lengths[0], device)):
            return self.padded_pack(sequences)
        layout = lay_out(lengths, depths)
        if found.pads_attention and padding_is_cheaper(lengths, layout.tokens):
            return self.padded_pack(sequences)
        inputs = packed(sequences, layout, found.counting, found.first_position) | attention.inputs(layout)
        inputs = upload_with(layout, inputs, device)
        sharing = Sharing(inputs.pop("scored"), inputs.pop("repeats")) if "scored" in inputs else None
        shape = attention.shape_of(layout, device, len(sharing.scored) if sharing else 0)
        return replace(self._pack(inputs, shape, sequences, layout), sharing=sharing)

    def padded_pack(self, sequences: list[TokenSequence]) -> Regrouped:
        inputs = padded(sequences, self.capabilities.pad_id)
        if not self.capabilities.takes_mask:
            del inputs["attention_mask"]
        return self._pack(upload(inputs, self.context.device), Shape.of(*inputs["input_ids"].shape), sequences, None)

    def _pack(
        self, inputs: dict[str, Any], shape: Shape, sequences: list[TokenSequence], layout: Layout | None
    ) -> Regrouped:
        targets, exact = sum(each.targets for each in sequences), self.capabilities.count_is_exact
        kind: Callable[..., Regrouped] = Regrouped
        if (router := self.capabilities.router_loss) is not None:
            parts = MicroBatches(**upload(membership(sequences, layout), self.context.device))
            kind = partial(Routed, router=router, micro_batches=parts)
        return kind(
            inputs=inputs, shape=shape, targets=targets, sequences=len(sequences), exact_targets=exact, layout=layout
        )

    def _stand_in(self, batch: Batch, host: HostBatch, is_whole: bool) -> Counted:
        """A pack with one label and no weight, for a rank that must keep step with the others."""
        if not is_whole:
            ids = self.probe.sequences[2].ids
            return self.padded_pack([TokenSequence(ids, np.append(np.full(len(ids) - 1, IGNORE), 0))])
        labels = np.full_like(host["labels"], IGNORE)  # on the batch itself, so that an image tower runs too
        mask = host.get("attention_mask", np.ones_like(labels))
        row = mask.sum(1).argmax()
        labels[row, mask[row].cumsum().argmax()] = 0
        replaced = {key: torch.from_numpy(labels) for key in ("labels", "shift_labels") if key in batch}
        return replace(self.whole({**batch, **replaced}, host), targets=0)


def _reach(host: HostBatch) -> int:
    return int(host["position_ids"].max()) + 1 if "position_ids" in host else host["labels"].shape[1]


class Regroup(Saving):
    name = Switch.REGROUP

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        self.attention = LayoutAttention(model, capabilities.mixers)
        self.obstacle = context.users_objective or capabilities.users_objective
        self.obstacle = self.obstacle or (None if context.config.regroup else switched_off(self.name))
        self.obstacle = self.obstacle or (NEFTUNE if context.noisy_embeddings else None)
        self.capabilities = capabilities
        if capabilities.vocab:  # the model has been probed
            self.obstacle = self.obstacle or capabilities.extra_terms or capabilities.no_splitting

    def apply(self, pack: Pack) -> AbstractContextManager[None]:
        if not isinstance(pack, Regrouped):
            return nullcontext()
        pack.record.counts.update({"packs": 1, "computed positions": pack.shape.tokens})
        if pack.layout is None:
            pack.record.note("regrouping", "grouped by length" if pack.sequences > 1 else "")
            return nullcontext()
        pack.record.note("regrouping", "packed end to end")
        return self.attention.running(pack.layout, pack.record)

    def report(self, record: Record) -> dict[str, Decision]:
        rows = super().report(record)
        why_whole = record.fallbacks.get(self.name)
        if self.is_on and why_whole and record.counts["packs"]:
            done = self.status(record)[self.name].reason
            rows[self.name] = Decision(True, f"{done}; some micro-batches stayed whole, as {why_whole}")
        if not rows[self.name].enabled or "max_tokens_per_forward" not in rows:
            rows["max_tokens_per_forward"] = Decision(False, "no micro-batch has been regrouped")
        return rows

    def status(self, record: Record) -> dict[str, Decision]:
        counts = record.counts
        if not counts["packs"]:
            return {self.name: Decision(not counts, "never used" if counts else "if the probes show it to be safe")}
        ways = " or ".join(sorted(filter(None, record.noted("regrouping")), reverse=True)) or "trimmed"
        removed = max(0, 1 - counts["computed positions"] / max(counts["stock positions"], 1))
        text = f"sequences {ways} in {counted(counts['packs'], 'pack')}; {removed:.0%} of the tokens removed"
        text += "; each micro-batch stays whole and keeps its router loss" if self.capabilities.router_loss else ""
        text += f"; {self.capabilities.no_packing}" if self.capabilities.no_packing else describe_attention(record)
        limit = (
            f"{[0, *record.noted('pack limit')][-1]:,}; a longer sequence, or a tree with a long prefix, may take more"
        )
        return {self.name: Decision(True, text), "max_tokens_per_forward": Decision(True, limit)}


class SharePrefixes(Saving):
    name = Switch.SHARE_PREFIXES

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        self.head = find_head(model)
        self.obstacle = context.unsupported if context.config.share_prefixes else switched_off(self.name)
        self.obstacle = self.obstacle or (NEFTUNE if context.noisy_embeddings else None)

    def apply(self, pack: Pack) -> AbstractContextManager[Any]:
        if not isinstance(pack, Regrouped) or pack.layout is None:
            return nullcontext()
        pack.record.note("summed sequences", most_sharing(pack.layout))
        pack.record.counts["shared positions"] += sum(map(len, pack.layout.paths)) - pack.layout.tokens
        return nullcontext() if pack.sharing is None or self.head is None else scoring(self.head, pack.sharing.scored)

    def status(self, record: Record) -> dict[str, Decision]:
        counts = record.counts
        if not counts:
            return {self.name: Decision(True, "if sequences begin with the same tokens")}
        stock, real, computed = (counts[f"{kind} positions"] for kind in ("stock", "real", "computed"))
        positions = f"Trainer would run {stock:,} positions, {real:,} without padding; {computed:,} were computed"
        if skipped := counts["positions not prefilled"]:
            positions += f"; generation left out {skipped:,} positions of repeated prompts"
        if counts["shared positions"] or skipped:
            return {self.name: Decision(True, positions)}
        why = next(filter(None, record.noted("no sharing")), None)
        why = why or (
            "never used: too few sequences in a batch begin alike" if computed else "it needs regroup or unpad"
        )
        return {self.name: Decision(False, f"{why}. {positions}" if computed else why)}
