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
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..core import (
    IGNORE,
    SPLIT_SEQUENCES,
    Capabilities,
    Counted,
    CountedMicroBatch,
    Layout,
    MicroBatches,
    Pack,
    PackLimits,
    Regrouped,
    Routed,
    RunContext,
    Shape,
    Sharing,
)
from ..loss.head import scoring
from ..loss.head_call import check_labels
from ..modules.parts import find_head
from ..ops.tensors import upload
from ..plan import counted, listed
from ..planning.packs import Planned, Rules, Span, arranged, distinct_tokens, plan_packs
from ..planning.sequences import (
    Batch,
    HostBatch,
    KeepWhole,
    TokenSequence,
    membership,
    packed,
    padded,
    real_tokens,
    split_batch,
    target_mask,
)
from ..planning.trunks import Calls
from ..probes.backbone import Probe
from ..saving import Counts, Decision, Idle, Record, Saving, Switch, first_reason, switched_off
from ..sequence.attention import LayoutAttention, describe_attention
from ..sequence.layout import lay_out, most_sharing, upload_with
from ..sequence.trunk import Tree
from ..utils.distributed import gather, raise_together

NEFTUNE = "NEFTune's noise depends on the batch's width; unset neftune_noise_alpha to turn this on"


# From the sequences of each pack, to the trunk that they are worth and the limits of the packs behind it.
FindTrunk = Callable[[Calls], tuple[Tree, PackLimits] | None]
_BEARABLE_REPEATS = 0.1  # of the packs' tokens


@dataclass(frozen=True)
class GlobalBatch:
    packs: list[Counted]
    targets: int  # on all ranks
    real_tokens: list[int]  # not padding, on each rank
    has_gap: bool  # some micro-batch on some rank has no labels
    record: Record


@dataclass
class TakenApart:
    """This rank's micro-batches, as sequences where that is possible, and otherwise whole."""

    batches: Sequence[Batch]
    hosts: Sequence[HostBatch]
    sequences: list[TokenSequence] = field(default_factory=list)
    wholes: list[Counted] = field(default_factory=list)  # that have labels, in their order
    record: Record = field(default_factory=Record)
    error: ValueError | None = None  # which is raised once the other ranks know of it

    @property
    def longest(self) -> int:
        return max(map(len, self.sequences), default=1)


@dataclass(frozen=True)
class Batcher:
    """`keep_whole` and `no_sharing` give the reason for what may not be done at this step."""

    probe: Probe
    capabilities: Capabilities
    context: RunContext
    keep_whole: str | None = None
    no_sharing: str | None = None
    find_trunk: FindTrunk | None = None

    def global_batch(self, parts: TakenApart, limits: PackLimits) -> GlobalBatch:
        """All ranks get as many packs, and at least one: none may skip a collective."""
        batches, hosts, record, error = parts.batches, parts.hosts, parts.record, parts.error
        packs = parts.wholes + self._regrouped(parts.sequences, limits, record.counts)
        mine, gap = sum(pack.targets for pack in packs), not all(map(self.count, hosts))
        errors, targets, counts, real, gaps = gather(
            [error is not None, mine, len(packs), sum(map(real_tokens, hosts)), gap], self.context.device
        )
        if any(errors):
            raise_together(error, self.context.device)
        is_whole = bool(self.keep_whole or record.fallbacks)
        packs += [self._stand_in(batches[0], hosts[0], is_whole) for _ in range(max(1, int(max(counts))) - len(packs))]
        divisor = sum(targets) / len(targets) if self.context.average_across_ranks else mine
        packs = [replace(pack, loss_weight=pack.targets / divisor if divisor else 0.0) for pack in packs]
        return GlobalBatch(
            packs, int(sum(targets[:: self.context.ranks_per_batch])), list(map(int, real)), any(gaps), record
        )

    def count(self, host: HostBatch) -> int:
        return int(target_mask(host, self.capabilities.counting).sum())

    def check_labels(self, hosts: Sequence[HostBatch]) -> None:
        for host in hosts:
            used = host.get("shift_labels", host["labels"]) * target_mask(host, self.capabilities.counting)
            if used.min() < 0 or used.max() >= self.capabilities.vocab:
                check_labels(torch.from_numpy(used), self.capabilities.vocab)

    def take_apart(self, batches: Sequence[Batch], hosts: Sequence[HostBatch]) -> TakenApart:
        parts = TakenApart(batches, hosts)
        try:
            self.check_labels(hosts)
        except ValueError as bad_label:
            return replace(parts, error=bad_label)
        widest, keep_whole = self.capabilities.widest, self.keep_whole
        if not keep_whole and widest is not None and max(map(_reach, hosts)) > widest:
            keep_whole = f"this model's RoPE changes with the batch's width past {widest} positions"
        for index, (batch, host) in enumerate(zip(batches, hosts, strict=True)):
            try:
                if keep_whole:
                    raise KeepWhole(keep_whole)
                parts.sequences += self._sequences(batch, host, index)
            except KeepWhole as reason:
                if not self.keep_whole:
                    parts.record.fallbacks[Switch.REGROUP] = str(reason)
                if self.count(host):
                    parts.wholes.append(self.whole(batch, host))
            else:
                parts.record.counts.stock_positions += host["labels"].size
                parts.record.counts.real_positions += real_tokens(host)
        return parts

    def _sequences(self, batch: Batch, host: HostBatch, index: int) -> list[TokenSequence]:
        """A router loss also counts the tokens that have no label."""
        probe, is_routed = self.probe, self.capabilities.router_loss is not None
        own = split_batch(batch, host, self.capabilities.counting, probe.left_padding, probe.separates, is_routed)
        if not is_routed:
            return own
        return [replace(each, micro_batch=index) for each in own]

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

    def _regrouped(self, sequences: list[TokenSequence], limits: PackLimits, counts: Counts) -> list[Regrouped]:
        """The largest come first."""
        if not sequences:
            return []
        counts.pack_limits.add(limits.usual)
        if self.no_sharing:
            counts.why_not_shared.add(self.no_sharing)
        found = self.capabilities
        # A model that counts its positions from the pad token's id also skips that token when it counts.
        skips_pads = found.first_position and any(found.pad_id in each.ids for each in sequences)
        spans, rules = list(map(self._span, sequences)), self._rules(not skips_pads)
        plan = plan_packs(spans, limits, rules)
        if rules.may_pack and (trunk := self._trunk(sequences, spans, plan)):
            tree, limits = trunk
            spans = [replace(span, kept=len(tree.match(each.ids))) for span, each in zip(spans, sequences, strict=True)]
            plan = plan_packs(spans, limits, rules)
        return [self._built(sequences, each) for each in sorted(plan, key=lambda each: -each.tokens)]

    def _trunk(
        self, sequences: list[TokenSequence], spans: list[Span], plan: list[Planned]
    ) -> tuple[Tree, PackLimits] | None:
        """For a tree that does not fit in one pack, if the packs would compute much of it again."""
        found = self.capabilities
        is_plain = not (found.router_loss or found.first_position or any(each.start for each in sequences))
        if self.find_trunk is None or self.no_sharing or not is_plain or len(plan) < 2:
            return None
        tokens = sum(each.tokens for each in plan)
        if tokens - distinct_tokens(spans) <= _BEARABLE_REPEATS * tokens:
            return None
        return self.find_trunk([[sequences[index].ids for index in each.members] for each in plan])

    def _rules(self, may_pack: bool) -> Rules:
        return Rules.of(self.capabilities, self.probe.attention, self.context.device, may_pack)

    def _span(self, sequence: TokenSequence) -> Span:
        key = None if self.no_sharing else sequence.key(self.capabilities.first_position)
        return Span(len(sequence), key, micro_batch=sequence.micro_batch)

    def laid_out(self, sequences: list[TokenSequence], depths: list[int]) -> Regrouped:
        """For a check: one pack of these sequences, in their order."""
        spans, members = [Span(len(each)) for each in sequences], list(range(len(sequences)))
        return self._built(sequences, arranged(spans, members, depths, self._rules(True)))

    def _built(self, all_sequences: list[TokenSequence], planned: Planned) -> Regrouped:
        found, device, attention = self.capabilities, self.context.device, self.probe.attention
        sequences = [all_sequences[index] for index in planned.members]
        if planned.depths is None:
            return self.padded_pack(sequences)
        layout = lay_out(list(map(len, sequences)), planned.depths)
        inputs = packed(sequences, layout, found.counting, found.first_position) | attention.inputs(layout)
        inputs = upload_with(layout, inputs, device)
        sharing = Sharing(inputs.pop("scored"), inputs.pop("repeats")) if "scored" in inputs else None
        shape = attention.shape_of(layout, device, len(sharing.scored) if sharing else 0)
        ids = [each.ids for each in sequences] if planned.tokens < layout.tokens else None
        pack = self._pack(inputs, shape._replace(tokens=planned.tokens), sequences, layout)
        return replace(pack, sharing=sharing, ids=ids)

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
    if "position_ids" in host:
        return int(host["position_ids"].max()) + 1
    return host["labels"].shape[1]


class Regroup(Saving):
    name = Switch.REGROUP

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        self.attention = LayoutAttention(model, capabilities.mixers)
        self.capabilities = capabilities
        why_users = context.users_objective or capabilities.users_objective
        self.obstacle = first_reason(
            (why_users, why_users),
            (not context.config.regroup, switched_off(self.name)),
            (context.noisy_embeddings, NEFTUNE),
            (capabilities.vocab, capabilities.extra_terms or capabilities.no_splitting),  # once it has been probed
        )

    def apply(self, pack: Pack, record: Record) -> AbstractContextManager[None]:
        if not isinstance(pack, Regrouped):
            return nullcontext()
        record.has_regrouped = True
        record.counts.packs += 1
        record.counts.computed_positions += pack.shape.tokens
        if pack.layout is None:
            record.counts.grouped += pack.sequences > 1
            return nullcontext()
        record.counts.packed += 1
        return self.attention.running(pack.layout, record)

    def report(self, record: Record) -> dict[str, Decision]:
        rows = super().report(record)
        why_whole = record.fallbacks.get(self.name)
        if self.is_on and why_whole and record.has_regrouped:
            done = self.status(record.counts)[self.name].reason
            rows[self.name] = Decision(True, f"{done}; some micro-batches stayed whole, as {why_whole}")
        if not rows[self.name].enabled or "max_tokens_per_forward" not in rows:
            rows["max_tokens_per_forward"] = Decision(False, Idle("no micro-batch has been regrouped"))
        return rows

    def status(self, counts: Counts) -> dict[str, Decision]:
        if not counts.runs:
            return {self.name: Decision(True, "if the probes show it to be safe")}
        if not counts.packs:
            return {self.name: Decision(False, "never used")}
        ways = {"packed end to end": counts.packed, "grouped by length": counts.grouped}
        way = " or ".join(filter(ways.get, ways)) or "trimmed"
        removed = max(0, 1 - counts.computed_positions / max(counts.stock_positions, 1))
        text = f"sequences {way} in {counted(counts.packs, 'pack')}; {removed:.0%} of the tokens removed"
        if self.capabilities.router_loss:
            text += "; each micro-batch stays whole and keeps its router loss"
        if self.capabilities.no_packing:
            text += f"; {self.capabilities.no_packing}"
        most = max(counts.pack_limits, default=0)
        limit = Decision(True, f"{most:,}; a longer sequence, or a tree with a long prefix, may take more")
        return {self.name: Decision(True, text + describe_attention(counts)), "max_tokens_per_forward": limit}


class SharePrefixes(Saving):
    name = Switch.SHARE_PREFIXES

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        self.head = find_head(model)
        self.obstacle = first_reason(
            (not context.config.share_prefixes, switched_off(self.name)),
            (context.unsupported, context.unsupported),
            (context.ranks_per_sequence > 1, SPLIT_SEQUENCES),
            (context.noisy_embeddings, NEFTUNE),
        )

    def apply(self, pack: Pack, record: Record) -> AbstractContextManager[Any]:
        if not isinstance(pack, Regrouped) or pack.layout is None:
            return nullcontext()
        record.most_summed = max(record.most_summed, most_sharing(pack.layout))
        record.counts.shared_positions += sum(map(len, pack.layout.paths)) - pack.shape.tokens
        if pack.sharing is None or self.head is None:
            return nullcontext()
        return scoring(self.head, pack.sharing.scored)

    def status(self, counts: Counts) -> dict[str, Decision]:
        if not counts.runs:
            return {self.name: Decision(True, "if sequences begin with the same tokens")}
        stock, real, computed = counts.stock_positions, counts.real_positions, counts.computed_positions
        positions = f"Trainer would run {stock:,} positions, {real:,} without padding; {computed:,} were computed"
        if counts.prefills_saved:
            positions += f"; generation left out {counts.prefills_saved:,} positions of repeated prompts"
        if counts.finished_positions:
            positions += f"; it decoded none of the {counts.finished_positions:,} positions after a row's end"
        if counts.positions_without_backward:
            positions += f"; {counts.positions_without_backward:,} had no advantage, and so no backward"
        if counts.kept_positions > 0:
            positions += f"; {counts.kept_positions:,} were kept from one call to the next"
        if counts.shared_positions or counts.prefills_saved:
            if counts.why_not_kept:
                positions += f"; nothing is kept between micro-batches, as {listed(counts.why_not_kept)}"
            return {self.name: Decision(True, positions)}
        why = listed(counts.why_not_shared)
        if not computed:
            return {self.name: Decision(False, why or "it needs regroup or unpad")}
        if why:
            return {self.name: Decision(False, f"{why}. {positions}")}
        return {self.name: Decision(False, Idle(f"never used: too few sequences in a batch begin alike. {positions}"))}
