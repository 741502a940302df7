"""The objective of `SFTTrainer`, on lazy logits.

`SFTTrainer.compute_loss` reads the head's weight itself and gathers across ranks four times a call, so it cannot run on
packs. The other trainers keep their own losses.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Trainer
from transformers.utils import ModelOutput

from .. import compat
from ..core import IGNORE, Capabilities, Counted, Routed, RouterLoss, RunContext
from ..loss.head_call import CrossEntropy, Terms
from ..loss.lazy import LazyTensor, materialize
from ..loss.router import NOT_BALANCED_BY_THE_MODEL, router_loss_of
from ..modules.parts import find_backbone, text_config
from ..probes.backbone import ROUTER_LOSS
from ..step.contract import UNWEIGHTED, NextTokenLoss
from ..utils.distributed import gather

_STATE_KEY = "lean_trainer"


class SFTLoss(NextTokenLoss):
    """Its metrics come from the same pass as the loss, and are gathered once for each global batch."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.dft_weighting = trainer.args.loss_type == "dft"
        super().__init__(0.0 if self.dft_weighting else trainer.args.label_smoothing_factor)
        self.begin()

    def adjust(self, found: Capabilities, model: nn.Module, context: RunContext) -> Capabilities:
        found = super().adjust(found, model, context)
        if context.accumulates and not context.trainer_passes_count:
            found = replace(found, unlike_trainer=UNWEIGHTED)
        if found.has_prefix:
            found = replace(found, unlike_trainer="it would not learn a first token from the tuned prompt before it")
        if not self.trainer.aux_loss_enabled:
            return found
        backbone, chosen = find_backbone(model), getattr(text_config(model), "num_experts_per_tok", None)
        if backbone is None or not isinstance(chosen, int) or found.origin.owns_loss:
            return replace(found, extra_terms=ROUTER_LOSS)
        return replace(found, router_loss=RouterLoss(chosen, lambda: self.trainer.router_aux_loss_coef))

    def begin(self) -> None:
        self.sums: list[Tensor] = []

    def __call__(self, model: Callable[..., Any], inputs: dict[str, Any], pack: Counted) -> tuple[Tensor, Any]:
        logits, targets, outputs, router = self._forward_and_balance(model, inputs | {"use_cache": False}, pack)
        terms = Terms(smoothing=self.smoothing, dft_weighting=self.dft_weighting, statistics=True)
        fused = logits.fused_cross_entropy(targets, terms) if isinstance(logits, LazyTensor) else None
        loss, *statistics = fused or self._dense(materialize(logits), targets)
        router = loss.new_zeros(()) if router is None else router.to(loss.device)
        if pack.targets:
            parts: Any = (*statistics, router.detach() * pack.targets, loss.new_full((), pack.targets))
            self.sums.append(torch.stack([part.to(self.trainer.args.device, torch.float32) for part in parts]))
        return (loss if self.smoothing else loss + self.trainer.router_aux_loss_coef * router), outputs

    def _forward_and_balance(
        self, model: Callable[..., Any], inputs: dict[str, Any], pack: Counted
    ) -> tuple[Tensor, Tensor, Any, Tensor | None]:
        """`forward`, and then any router loss."""
        if not self.trainer.aux_loss_enabled:
            return *self.forward(model, inputs), None
        if not isinstance(pack, Routed):
            logits, targets, outputs = self.forward(model, inputs | {"output_router_logits": True})
            return logits, targets, outputs, self._router_loss(outputs, inputs)
        return *self.forward(model, inputs | NOT_BALANCED_BY_THE_MODEL), router_loss_of(pack)

    def _dense(self, logits: Tensor, targets: Tensor) -> CrossEntropy:
        used = targets != IGNORE
        logits, targets = logits[used], targets[used]
        losses = F.cross_entropy(logits, targets, label_smoothing=self.smoothing, reduction="none")
        entropy = torch.special.entr(logits.detach().softmax(1)).sum()
        weights = losses.detach().neg().exp() if self.dft_weighting else 1
        return CrossEntropy((losses * weights).mean(), entropy, (logits.argmax(1) == targets).sum())

    def _router_loss(self, outputs: ModelOutput, inputs: dict[str, Any]) -> Tensor:
        """TRL uses Mixtral's balancing loss for every model."""
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        gates = getattr(outputs, "router_logits", None)
        if not gates:
            return torch.zeros(())
        chosen = text_config(self.trainer.model).num_experts_per_tok
        return load_balancing_loss_func(gates, gates[0].shape[-1], chosen, inputs.get("attention_mask"))

    def finish(self, real_tokens: Sequence[int], training: bool) -> None:
        trainer = self.trainer
        mine = sum(self.sums, torch.zeros(4, device=trainer.args.device))
        entropy, hits, router, targets = map(sum, gather(mine, trainer.args.device))
        metrics = compat.trl_metrics(trainer)["train" if training else "eval"]
        total = vars(trainer).get(compat.TRL_TOKEN_COUNT, 0) + (sum(real_tokens) if training else 0)
        vars(trainer)[compat.TRL_TOKEN_COUNT], metrics["num_tokens"] = total, [total]
        if training:  # Trainer saves this table, and passes over a name that is none of its callbacks
            trainer.state.stateful_callbacks[_STATE_KEY] = {"args": {}, "attributes": {"num_tokens": total}}
        if targets:
            metrics["entropy"].append(entropy / targets)
            metrics["mean_token_accuracy"].append(hits / targets)
            if trainer.aux_loss_enabled:
                metrics["aux_loss"].append(router / targets)


def resume_token_count(trainer: Trainer) -> None:
    """Let `num_tokens` go on from a checkpoint: exactly from one of ours, and from its last log otherwise."""
    if trainer.state.global_step:
        saved = trainer.state.stateful_callbacks.get(_STATE_KEY, {}).get("attributes", {})
        counts = [entry["num_tokens"] for entry in (*trainer.state.log_history, saved) if "num_tokens" in entry]
        vars(trainer)[compat.TRL_TOKEN_COUNT] = int(max(counts, default=0))
