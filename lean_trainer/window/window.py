"""From the micro-batches of one optimizer step to pieces, each with its share of the loss.

This is the one place that decides normalisation: piece mean x piece tokens / window tokens x ranks. It holds whether
or not the model honours `num_items_in_batch`, which is never passed. The factor of ranks undoes their averaging.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from ..config import LeanConfig
from ..loss.targets import check_labels
from ..plan import Plan
from ..setting import Setting
from .count import Batch, has_token_labels, real_tokens, to_host
from .limits import read_limits
from .probe import Probe
from .ranks import gather, world_size
from .regroup import Cutter, Piece

Limit = Callable[[int], int]


@dataclass(frozen=True)
class Window:
    pieces: list[Piece]
    tokens: int  # supervised, on all ranks
    real_tokens: list[int]  # not padding, on each rank
    per_token: float  # the share of one supervised token
    has_gap: bool  # some micro-batch on some rank has no labels

    def share(self, piece: Piece) -> float:
        return piece.tokens * self.per_token


class Windows:
    def __init__(
        self,
        model: nn.Module,
        call: Callable[..., Any],
        objective: Any,
        config: LeanConfig,
        setting: Setting,
        plan: Plan,
    ) -> None:
        self.model, self.call, self.objective = model, call, objective
        self.config, self.setting, self.plan = config, setting, plan
        self.seen = self.run = 0  # positions in the micro-batches, and in the pieces
        if reason := setting.stock_objective or (None if config.regroup else "regroup=False"):
            plan.off("regroup", reason)
            plan.off("max_tokens_per_forward", reason)
        else:
            plan.on("regroup", "if a probe at the first step shows it to be safe")

    @cached_property
    def cutter(self) -> Cutter | None:
        """None if the objective has to be left to the stock trainer. First used on all ranks together."""
        if self.setting.stock_objective:
            return None
        probe, limits = Probe(self.model, self.call, self.setting.device), read_limits(self.model)
        if not probe.start():
            why = probe.failure or "no loss and logits came back"
            self.plan.fall_back(
                "regroup", f"the model cannot be probed on token ids ({why}), so counting is stock's too"
            )
            return None
        keep_whole = (None if self.config.regroup else "regroup=False") or limits.keep_whole
        keep_whole = keep_whole or self.objective.keep_whole(probe)
        if not keep_whole and self.setting.noisy_embeddings:
            keep_whole = "NEFTune's noise depends on the batch's width"
        if not keep_whole and not probe.splits:
            keep_whole = "padding, later tokens or other rows change this model's output"
        if not keep_whole and world_size() > 1:
            probe.settle()
        return Cutter(probe, self.objective.counting(probe), limits, keep_whole, may_pack=not self.setting.compiled)

    def understands(self, batches: Sequence[Batch]) -> bool:
        return all(map(has_token_labels, batches)) and self.cutter is not None

    def cut(self, batches: Sequence[Batch], limit: Limit) -> Window:
        """All ranks get as many pieces, and at least one: none may skip a collective."""
        cutter = self.cutter
        assert cutter is not None
        hosts, error = to_host(batches), None
        try:
            self.check(hosts)
        except ValueError as bad_label:
            error = bad_label
        pieces = [] if error else cutter.cut(batches, hosts, limit)
        mine = sum(piece.tokens for piece in pieces)
        gap = not all(cutter.counting.count(host) for host in hosts)
        errors, tokens, counts, real, gaps = gather(
            [error is not None, mine, len(pieces), sum(map(real_tokens, hosts)), gap], self.setting.device
        )
        if any(errors):
            raise error or ValueError(f"Rank {errors.index(1)} has a label outside the vocabulary; see its error.")
        if missing := max(1, int(max(counts))) - len(pieces):
            pieces += [cutter.stand_in(batches[0], hosts[0])] * missing
        divisor = sum(tokens) / len(tokens) if self.setting.average_across_ranks else mine
        return Window(pieces, int(sum(tokens)), list(map(int, real)), 1 / divisor if divisor else 0.0, any(gaps))

    def check(self, hosts: Sequence[dict[str, Tensor]]) -> None:
        assert self.cutter is not None
        for host in hosts:
            labels = host.get("shift_labels", host["labels"])
            check_labels(labels * self.cutter.counting.targets(host), self.cutter.probe.vocab)

    def known_targets(self, piece: Piece) -> int | None:
        """The number of targets that the loss will meet, where the probe has shown the count to be the model's."""
        assert self.cutter is not None
        exact = self.objective.count_is_exact(self.cutter.probe) and "shift_labels" not in piece.inputs
        return max(piece.tokens, 1) if exact else None

    def report(self, batches: Sequence[Batch], window: Window) -> None:
        cutter = self.cutter
        assert cutter is not None
        self.seen += sum(batch["labels"].numel() for batch in batches)
        self.run += sum(piece.shape.tokens for piece in window.pieces)
        if cutter.kept_because is None:
            self.plan.on("regroup", f"{cutter.method}; {max(0, 1 - self.run / self.seen):.0%} of the tokens removed")
        elif self.plan["regroup"].enabled and self.plan.is_shown:
            self.plan.fall_back("regroup", cutter.kept_because)
        else:
            self.plan.off("regroup", cutter.kept_because)
        if cutter.keep_whole:
            self.plan.off("max_tokens_per_forward", cutter.keep_whole)
