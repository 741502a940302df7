"""What is known about a run's models, and the one place that changes it. Each change reaches the savings at once."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ..core import Capabilities, Objective, Origin, RunContext
from ..layers.experts import LEFT_WHOLE
from ..modules.sharding import reshard, sharding_of
from ..ops.tensors import autocast
from ..plan import Notices
from ..planning.sequences import has_token_labels
from ..probes.loss import LossProbe
from ..probes.origin import ModelWatcher, read_origin
from ..probes.unpadding import RealSize
from ..runner.batcher import Batcher
from ..runner.planner import Planner
from ..runner.runner import ModelSavings, Savings
from ..saving import EXTRA_TERMS, Fallback, Record, Switch
from ..utils.distributed import all_agree, gather, world_size
from .pieces import why_experts_differ


@dataclass(frozen=True)
class Subject:
    """What the checks examine. `called` is the model as they have to call it, which under sharding is its wrapper."""

    model: nn.Module
    called: nn.Module
    objective: Objective
    context: RunContext

    def call(self, **inputs: object) -> Any:
        eagerly = torch.compiler.set_stance("force_eager") if self.context.compiled else nullcontext()
        try:
            with eagerly, autocast(self.context.device, self.context.autocast):
                return self.called(**inputs)
        finally:
            if self.context.sharding:
                reshard(self.model)


@dataclass
class Trust:
    """What the watch has seen of the user's objective."""

    has_run: bool = False
    ignores_padding: bool = False  # in a call that had some
    reads_padding: bool = False


class Knowledge:
    def __init__(self, subject: Subject, savings: Savings, planner: Planner, notices: Notices) -> None:
        self.subject, self.savings, self.planner, self.notices = subject, savings, planner, notices
        self.context = subject.context
        self.watcher = ModelWatcher(subject.model)
        self.capabilities = Capabilities(users_objective=self.context.users_objective)
        self.steps = 0  # that have trained
        self.trust_in_training, self.trust_in_evaluation = Trust(), Trust()
        self.real_size = RealSize()
        self._probe: LossProbe | None = None
        self._extra_terms: str | None = None  # found during the run, so no later probe takes it back
        self._stateful: str | None = None  # and so is this

    def counts_targets(self, batches: Sequence[object]) -> bool:
        """Whether the loss on these batches is a mean over tokens, which this package normalises."""
        return not self.capabilities.users_objective and all(map(has_token_labels, batches))

    def has_repeatable_model(self, is_token_mean: bool) -> bool:
        """Whether a forward may run again. Under the user's objective, a loss in the user's model is part of that."""
        origin = self.watcher.origin
        if self.capabilities.stateful or origin.needs_stock_batches:
            return False
        return is_token_mean or not origin.owns_loss

    def why_trainer_differs(self) -> str | None:
        reasons = self.capabilities.unlike_trainer, self.savings.policy.mixer_layers.why_trainer_differs()
        if self.context.splits_token_mean:
            reasons = "it weighs each micro-batch alike, whatever its number of targets", None
        return ", and ".join(filter(None, reasons)) or None

    def batcher(self) -> Batcher:
        assert self._probe is not None and not self.capabilities.users_objective
        policy = self.savings.policy
        no_sharing = policy.share_prefixes.why_off or self.capabilities.no_sharing
        return Batcher(self._probe, self.capabilities, self.context, policy.regroup.why_off, no_sharing)

    def hold(self, models: Mapping[str, nn.Module]) -> None:
        """Give the trainer's other models their own savings. One that runs foreign code is looked at afresh."""
        others = self.savings.others
        for name in [name for name, each in others.items() if models.get(name) is not each.model]:
            del others[name]
        for name, model in models.items():
            if name in others and not (others[name].unpad.origin.foreign and self.context.config.audit):
                continue
            context = replace(self.context, sharding=sharding_of(model), users_objective="it is not the policy")
            if name not in others:
                others[name] = self.savings.make(model, context)
                self._check_experts(others[name])
            origin = read_origin(model)
            others[name].setup(context, Capabilities(origin))
            self._warn_of_repeated_checks(name, origin)

    def probe(self) -> bool:
        """Probe the model if it is new, has changed or runs foreign code, and say whether it is new or has changed.

        All ranks call this together.
        """
        watcher = self.watcher
        differs = watcher.has_changed()
        # A new hook is taken to only look until it is seen to act, unless a step could not be repeated then.
        changed = differs and (watcher.origin != self.capabilities.origin or not self.context.may_discard_gradients)
        foreign = bool(watcher.origin.foreign) and self.context.config.audit
        changed, foreign = map(any, gather([changed, foreign], self.context.device))
        if changed or foreign:
            self._warn_of_repeated_checks("model", watcher.origin)
            self._check_experts(self.savings.policy)
            with watcher.noticing_hooks(), self.savings.policy.in_every_check():
                found = self._probed()
            self._spread(found)
        elif differs:
            self._spread(replace(self.capabilities, origin=watcher.origin))
        return changed

    def _check_experts(self, savings: ModelSavings) -> None:
        saving = savings.fused_experts
        if saving.is_left_whole:
            self.notices.warn("whole experts", LEFT_WHOLE)
        why = why_experts_differ(saving, savings.model, self.context) if saving.is_on else None
        if saving.is_on and not all_agree(why is None, self.context.device):
            saving.failure = why or "it failed a probe on another rank"
            self.warn_of(saving.name, saving.failure)

    def _probed(self) -> Capabilities:
        context, origin, subject = self.context, self.watcher.origin, self.subject
        unprobed = Capabilities(origin, self.capabilities.users_objective, stateful=origin.needs_stock_batches)
        if unprobed.users_objective:
            return unprobed
        self._probe = probe = LossProbe(subject.model, subject.call, context.device, origin, together=True)
        found = probe.run()
        if found is None:
            why = probe.failure or "no loss and logits came back"
            reason = f"the model cannot be probed on token ids ({why}), so Trainer counts the tokens"
            self.warn_of(Switch.REGROUP, reason)
            return replace(unprobed, users_objective=reason)
        if world_size() > 1:
            probe.settle()
        if context.compiled:  # the layout's attention would be compiled again for every pack
            why = "torch.compile needs sequences in padded groups"
            found = replace(found, no_packing=found.no_packing or why, no_sharing=why)
        return subject.objective.adjust(found, subject.model, context)

    def _spread(self, found: Capabilities) -> None:
        """Add what the run itself has shown, and bring the savings and the planner up to date."""
        found = replace(found, extra_terms=self._extra_terms or found.extra_terms)
        if self._stateful:
            found = replace(found, stateful=self._stateful, no_splitting=self._stateful)
        is_own_loss = self.subject.objective.is_the_models and found.origin.owns_loss
        if found.extra_terms and is_own_loss and not found.users_objective:
            reason = "this model's own loss is not a mean over tokens, so Trainer scales it"
            self.warn_of(Switch.REGROUP, reason)
            found = replace(found, users_objective=reason, unlike_trainer=None)
        self.capabilities = found
        self.savings.policy.setup(self.context, found)
        self._tell_planner()
        why_whole = found.stateful or found.extra_terms or found.no_splitting
        is_news = self.savings.policy.record.has_regrouped or found.origin.foreign  # or else the plan says it
        if why_whole and is_news and self.context.config.regroup and not found.users_objective:
            self.warn_of(Switch.REGROUP, why_whole)

    def _tell_planner(self) -> None:
        fused_loss, record = self.savings.policy.fused_loss, self.savings.policy.record
        calls_head = not (record.has_called_trainers_head or self.context.masks_padding)
        self.planner.reconsider(
            builds_logits=fused_loss.name in record.fallbacks or (calls_head and not fused_loss.is_on),
            is_users_objective=bool(self.capabilities.users_objective),
            uses_layouts=self._uses_layouts(),
            fuses_experts=self.savings.policy.fused_experts.is_on,
        )

    def _uses_layouts(self) -> bool:
        """Under the user's objective that is known only once the backbone has been called."""
        policy = self.savings.policy
        if any(way.is_attention for way in self.capabilities.mixers.values()):
            return False
        if policy.regroup.is_on:
            return not self.capabilities.no_packing
        return policy.unpad.is_on and not policy.record.has_kept_padding and policy.regroup.attention.is_available

    def note_state(self, reason: str) -> None:
        """A check has seen a forward move the model's own state."""
        if not self._stateful:
            self._stateful = reason
            self._spread(self.capabilities)

    def fall_back(self, fallback: Fallback) -> None:
        """Switch savings off for the rest of the run, with one warning."""
        if fallback is EXTRA_TERMS:
            self._extra_terms = fallback.reason
        else:
            for savings in self.savings.each_model():
                savings.switch_off(fallback.savings, fallback.reason)
        self.warn_of(" and ".join(fallback.savings), fallback.reason)
        self.notices.told.update(fallback.savings)
        self._spread(self.capabilities)

    def add_step(self, records: Sequence[Record]) -> None:
        """Add what has trained to the plan, and warn once about what could not be used."""
        total = self.savings.policy.record
        for record in records:
            for name, reason in record.fallbacks.items():
                if name != Switch.REGROUP or total.has_regrouped:  # from the start, the plan says it
                    self.warn_of(name, reason)
        for record in records:
            total.add(record)
        self.steps += 1
        self._tell_planner()

    def warn_of(self, name: str, reason: str) -> None:
        self.notices.warn(name, f"{name} fell back to the stock way: {reason}. The result is the same.")

    def _warn_of_repeated_checks(self, name: str, origin: Origin) -> None:
        if origin.foreign and self.context.config.audit:
            self.notices.warn(
                "repeated checks",
                f"`{name}` is probed again before every step, which takes a few short forwards, because "
                f"{origin.cause}. If that code behaves alike at every step, LeanConfig(audit=False) probes it once.",
            )
