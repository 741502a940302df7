"""Standing in for TRL's own losses: `SFTTrainer`'s objective on lazy logits, and the chunked head of the others."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel, Trainer
from transformers.utils import ModelOutput

from .. import compat
from ..core import IGNORE, Capabilities, Counted, MicroBatch, Pack, Routed, RouterLoss, RunContext
from ..loss.chunked import LossInputs, Projection, chunked_loss
from ..loss.functional import NOT_BALANCED_BY_THE_MODEL, router_loss_of
from ..loss.head_call import CrossEntropy, Terms
from ..loss.lazy import LazyTensor, materialize
from ..modules.forwards import own_forward, swap_forward
from ..modules.parts import find_backbone, text_config, without_peft
from ..ops.tensors import autocast, compute_dtype
from ..ops.torch_kernels import RowSpec
from ..plan import counted
from ..probes.backbone import ROUTER_LOSS
from ..saving import Counts, Decision, Record, Saving, Switch, switched_off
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


class TrlHead(Saving):
    """TRL's chunked head scores every position unless it has its Triton kernel. This scores only the targets."""

    name = Switch.FUSED_LOSS

    def __init__(self, policy: nn.Module) -> None:
        self.policy = without_peft(policy)

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        self.model, self.context = without_peft(model), context
        self.obstacle = context.unsupported or (None if context.config.fused_loss else switched_off(self.name))

    def apply(self, pack: Pack, record: Record) -> AbstractContextManager[None]:
        if not isinstance(pack, MicroBatch) or "forward" not in vars(self.model):  # TRL sets one on the instance
            return nullcontext()
        scoring = _Scoring(self.model, self.policy, own_forward(self.model), self.context, record)
        return swap_forward(self.model, scoring)

    def report(self, record: Record) -> dict[str, Decision]:
        if self.why_off or self.name in record.fallbacks:
            return {}
        return self.status(record.counts)

    def status(self, counts: Counts) -> dict[str, Decision]:
        calls, scored, given = counts.head_calls, counts.head_targets, counts.head_positions
        if not calls:
            return {}
        if not scored:
            return {self.name: Decision(False, "never used: TRL's own chunked head scores only the targets here")}
        head = "the fused loss" if counts.loss_calls else "TRL's chunked head"
        return {
            self.name: Decision(True, f"{counted(calls, 'call')} of {head} scored {scored:,} of {given:,} positions")
        }


class _Scoring:
    def __init__(
        self, model: PreTrainedModel, policy: nn.Module, stock: Callable[..., Any], context: RunContext, record: Record
    ) -> None:
        self.model, self.policy, self.stock, self.context, self.record = model, policy, stock, context, record
        self.__wrapped__ = stock  # `generate` reads the signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head"):
            return self.stock(*args, **kwargs)
        self.record.has_called_trainers_head = True
        self.record.counts.head_calls += 1
        labels: Any = kwargs.get("labels")
        is_simple = all(kwargs.get(name) is None for name in ("shift_labels", "support_ids", "score_ids"))
        if self.context.device.type in ("cuda", "xpu") or labels is None or not is_simple:
            return self.stock(*args, **kwargs)
        used, hidden = labels[:, 1:] != IGNORE, []
        if not len(targets := labels[:, 1:][used]):
            return self.stock(*args, **kwargs)
        self.record.counts.head_targets += len(targets)
        self.record.counts.head_positions += used.numel()
        scale = self._scale_if_ours_is_better()
        given = targets[None, : None if scale is None else 1]  # TRL still makes the outputs, and any router loss

        def keep_targets(module: nn.Module, args: Sequence[Any], outputs: ModelOutput) -> None:
            hidden.append(outputs.last_hidden_state[:, :-1][used.to(outputs.last_hidden_state.device)])
            outputs.last_hidden_state = hidden[0][None, : given.numel()]

        with self.model.base_model.register_forward_hook(keep_targets):
            outputs = self.stock(*args, **kwargs | {"shift_labels": given})
        values = {name: value for name, value in outputs.items() if value.shape == given.shape}
        if scale is not None:
            ours = self._score(hidden[0], targets, scale)
            values = {name: ours[name].to(value.dtype) for name, value in values.items()}
            outputs["loss"] = outputs.loss + outputs.log_probs.sum() - ours["log_probs"].mean()
        for name, value in values.items():
            outputs[name] = value.new_zeros(used.shape).masked_scatter(used.to(value.device), value)
        return outputs

    def _scale_if_ours_is_better(self) -> float | None:
        """The factor on the logits. A reference model takes the policy's way, so that both round alike."""
        is_usable = self.context.masks_padding and not self.context.sharding
        is_plain = _has_plain_head(self.policy) and _has_plain_head(self.model)
        if not (is_usable and is_plain and _only_logs_statistics(self.policy)):
            return None
        settings = compat.trl_head_settings(self.stock)
        return settings["logit_scale"] / settings["temperature"]

    def _score(self, hidden: Tensor, targets: Tensor, scale: float) -> dict[str, Any]:
        head, chunk = self.model.get_output_embeddings(), self.context.config.loss_chunk_tokens
        projection = Projection(len(head.weight), compute_dtype(hidden.device, head.weight.dtype))
        inputs = LossInputs(projection, torch.arange(len(targets)), targets, RowSpec(scale, statistics=True), chunk)
        losses, rows = chunked_loss(inputs, hidden, (head.weight, head.bias), per_token=True)
        self.record.counts.loss_calls += 1
        with torch.no_grad(), autocast(hidden.device, None):
            means = hidden.float() @ head.weight.mean(0).float() + (0 if head.bias is None else head.bias.mean())
        ones = torch.ones_like(targets)
        return {
            "log_probs": -losses,
            "entropy": rows.entropy,
            "mean_logits": means * scale,
            "is_top1": rows.argmax == targets,
            "label_mask": ones,
        }


def _only_logs_statistics(model: nn.Module) -> bool:
    """True under DPO and KTO, as only they ask for `mean_logits`, unless an option needs more of the head."""
    wanted = set(compat.trl_head_settings(own_forward(model)).get("outputs", ()))
    return "mean_logits" in wanted and wanted <= {"log_probs", "entropy", "mean_logits", "is_top1"}


def _has_plain_head(model: PreTrainedModel) -> bool:
    settings, head = compat.trl_head_settings(own_forward(model)), model.get_output_embeddings()
    if settings.get("final_logit_softcapping", 0) is not None or settings.get("cast_lm_head_to_fp32", True):
        return False
    return type(head) is nn.Linear and type(head.weight) is nn.Parameter and head.weight.is_cpu
