"""Scoring only the targets where a trainer calls the chunked head that TRL puts on the model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from .. import compat
from ..core import IGNORE, Capabilities, MicroBatch, Pack, RunContext
from ..loss.chunked import LossInputs, Projection, chunked_loss
from ..modules.forwards import own_forward, swap_forward
from ..modules.parts import without_peft
from ..ops.cross_entropy import RowSpec
from ..ops.tensors import autocast, compute_dtype
from ..plan import Counts, Decision, counted
from ..saving import Record, Saving, Switch, switched_off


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
        return {} if self.why_off or self.name in record.fallbacks else self.status(record.counts)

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
