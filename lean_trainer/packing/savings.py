"""The two savings that the batcher prepares: running a pack without padding, and computing shared tokens once."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from ..core import Capabilities, Pack, Record, Regrouped, RunContext, Saving, switched_off
from ..plan import Decision, counted
from ..utils.fallback import Switch
from ..utils.model import find_head
from ..utils.precision import wide_dtype
from .attention import LayoutAttention, describe_attention
from .layout import most_sharing

NEFTUNE = "NEFTune's noise depends on the batch's width; unset neftune_noise_alpha to turn this on"


def scoring(head: nn.Module, scored: Tensor) -> AbstractContextManager[Any]:
    """Make the head return the logits of these flat tokens. Lazy logits record that, and copy nothing."""

    def select(module: nn.Module, args: Sequence[Any], logits: Tensor) -> Tensor:
        if type(logits) is Tensor and logits.requires_grad:  # a shared token's gradient is a sum over its sequences
            logits = logits.to(wide_dtype(logits.dtype))
        return logits[:, scored.to(logits.device)]

    return head.register_forward_hook(select)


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
