"""The two savings that the batcher prepares: running a pack without padding, and computing shared tokens once."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from ..core import Capabilities, Pack, Record, RunContext, Saving, switched_off
from ..evidence.probes import scoring
from ..plan import Decision, counted
from ..utils.model import find_head
from .attention import LayoutAttention, describe_attention
from .layout import most_sharing

NEFTUNE = "NEFTune's noise depends on the batch's width; unset neftune_noise_alpha to turn this on"


class Regroup(Saving):
    name = "regroup"

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        self.attention = LayoutAttention(model)
        self.obstacle = context.users_objective or (None if context.config.regroup else switched_off(self.name))
        self.obstacle = self.obstacle or (NEFTUNE if context.noisy_embeddings else None)
        self.capabilities = capabilities
        if capabilities.vocab:  # the model has been probed
            self.obstacle = self.obstacle or capabilities.extra_terms or capabilities.no_splitting

    def apply(self, pack: Pack) -> AbstractContextManager[None]:
        if not pack.is_micro_batch:
            pack.record.counts.update({"packs": 1, "computed positions": pack.shape.tokens})
            pack.record.note(
                "regrouping", "packed end to end" if pack.layout else "grouped by length" if pack.divisible else ""
            )
        return nullcontext() if pack.layout is None else self.attention.running(pack.layout, pack.record)

    def status(self, record: Record) -> dict[str, Decision]:
        counts = record.counts
        if not counts["packs"]:
            return {self.name: Decision(not counts, "never used" if counts else "if the probes show it to be safe")}
        ways = " or ".join(sorted(filter(None, record.noted("regrouping")), reverse=True)) or "trimmed"
        removed = max(0, 1 - counts["computed positions"] / max(counts["stock positions"], 1))
        text = f"sequences {ways} in {counted(counts['packs'], 'pack')}; {removed:.0%} of the tokens removed"
        text += f"; {self.capabilities.no_packing}" if self.capabilities.no_packing else describe_attention(record)
        limit = (
            f"{[0, *record.noted('pack limit')][-1]:,}; a longer sequence, or a tree with a long prefix, may take more"
        )
        return {self.name: Decision(True, text), "max_tokens_per_forward": Decision(True, limit)}


class SharePrefixes(Saving):
    name = "share_prefixes"

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        self.head = find_head(model)
        self.obstacle = context.unsupported if context.config.share_prefixes else switched_off(self.name)
        self.obstacle = self.obstacle or (NEFTUNE if context.noisy_embeddings else None)

    def apply(self, pack: Pack) -> AbstractContextManager[Any]:
        if pack.layout is not None:
            pack.record.note("summed sequences", most_sharing(pack.layout))
            pack.record.counts["shared positions"] += sum(map(len, pack.layout.paths)) - pack.layout.tokens
        return nullcontext() if pack.scored is None or self.head is None else scoring(self.head, pack.scored)

    def status(self, record: Record) -> dict[str, Decision]:
        counts = record.counts
        if not counts:
            return {self.name: Decision(True, "if sequences begin with the same tokens")}
        stock, real, computed = (counts[f"{kind} positions"] for kind in ("stock", "real", "computed"))
        positions = f"Trainer would run {stock:,} positions, {real:,} without padding; {computed:,} were computed"
        if counts["shared positions"]:
            return {self.name: Decision(True, positions)}
        why = next(filter(None, record.noted("no sharing")), None)
        why = why or (
            "never used: too few sequences in a batch begin alike" if computed else "it needs regroup or unpad"
        )
        return {self.name: Decision(False, f"{why}. {positions}" if computed else why)}
