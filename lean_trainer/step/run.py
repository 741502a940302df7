"""The engine: the savings of each model, what is known about the policy, the batcher, the planner and the objective."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core import Capabilities, Pack, PackLimits, Record, RunContext, Shape, switched_off
from ..evidence.loss_probe import LossProbe
from ..evidence.origin import Origin, read_origin
from ..evidence.watchers import ModelWatcher
from ..memory.pack_size import pack_tokens
from ..memory.planner import Planner
from ..packing.batcher import Batcher, GlobalBatch
from ..packing.sequences import Batch, TokenSequence, has_token_labels, to_host
from ..plan import Decision, Notices, counted
from ..savings import ModelSavings
from ..utils.distributed import gather, reshard, sharding_of, world_size
from ..utils.fallback import Fallback
from ..utils.precision import autocast
from ..utils.probing import trial_ids
from ..utils.twins import Watch
from .objectives import ModelLoss

NOT_A_TOKEN_MEAN = ("token mean",)  # in a `Fallback`, in place of the names of savings


class Engine:
    """`wrapped` is the model as the trainer calls it. Making an engine runs nothing; `setup` does."""

    def __init__(self, model: nn.Module, wrapped: nn.Module, objective: ModelLoss, context: RunContext) -> None:
        self.model, self.objective, self.context = model, objective, context
        self.called = wrapped if context.sharding else model
        self.savings, self.watcher, self.notices = ModelSavings(model, context), ModelWatcher(model), Notices()
        self.others: dict[str, ModelSavings] = {}
        self.capabilities = Capabilities()
        self.probe: LossProbe | None = None  # None while the objective is the user's
        self.planner: Planner | None = None
        self.extra_terms: str | None = None  # found during the run, and so is the next
        self.stateful: str | None = None
        self.unlike_trainer: str | None = None
        self.watches: list[Watch] = []  # of the forwards whose backward is still to be checked
        self.steps = self.audits = 0
        self.is_unaudited = self.is_trial = False

    def call(self, **inputs: Any) -> Any:
        """Run the model for a check."""
        eagerly = torch.compiler.set_stance("force_eager") if self.context.compiled else nullcontext()
        with eagerly, autocast(self.context.device, self.context.autocast):
            outputs = self.called(**inputs)
        if self.context.sharding == "FSDP":
            reshard(self.model)
        return outputs

    def hold(self, models: Mapping[str, nn.Module]) -> None:
        """Give the trainer's other models their own savings. One that runs foreign code is looked at afresh."""
        self.others = {name: each for name, each in self.others.items() if models.get(name) is each.model}
        for name, model in models.items():
            if name not in self.others or (self.others[name]["unpad"].origin.foreign and self.context.config.audit):
                context = replace(self.context, sharding=sharding_of(model), users_objective="it is not the policy")
                self.others.setdefault(name, ModelSavings(model, context)).setup(
                    context, Capabilities(read_origin(model))
                )
                self._warn_of_repeated_checks(name, self.others[name]["unpad"].origin)

    def _warn_of_repeated_checks(self, name: str, origin: Origin) -> None:
        if origin.foreign and self.context.config.audit:
            self.notices.warn(
                "repeated checks",
                f"`{name}` is probed again before every step, which takes a few short forwards, because "
                f"{origin.cause}. If that code behaves alike at every step, LeanConfig(audit=False) probes it once.",
            )

    def setup(self) -> None:
        """Probe the model if it is new, has changed or runs foreign code. All ranks call this together."""
        watcher = self.watcher
        differs = watcher.has_changed()
        # A new hook is taken to only look until it is seen to act, unless a step could not be repeated then.
        changed = differs and (watcher.origin != self.capabilities.origin or not self.context.may_repeat_step)
        foreign = bool(watcher.origin.foreign) and self.context.config.audit
        changed, foreign = map(any, gather([changed, foreign], self.context.device))
        if changed or foreign:
            self._warn_of_repeated_checks("model", watcher.origin)
            with watcher.noticing_hooks():
                self._probe()
        if changed or foreign or differs:
            self.capabilities = replace(self.capabilities, origin=watcher.origin)
            self._refresh()
        self.is_unaudited |= changed

    def _probe(self) -> None:
        context, origin = self.context, self.watcher.origin
        self.probe, self.capabilities = None, Capabilities(origin, stateful=origin.needs_stock_batches)
        if context.users_objective:
            return
        probe = LossProbe(self.model, self.call, context.device, origin, together=True)
        if (found := probe.run()) is None:
            why = probe.failure or "no loss and logits came back"
            self._leave_objective(f"the model cannot be probed on token ids ({why}), so Trainer counts the tokens")
            return
        if world_size() > 1:
            probe.settle()
        if context.compiled:  # the layout's attention would be compiled again for every pack
            why = "torch.compile needs sequences in padded groups"
            found = replace(found, no_packing=found.no_packing or why, no_sharing=why)
        self.probe, self.capabilities = probe, self.objective.adjust(found, self.model)
        if self.objective.is_the_models and context.accumulates:
            if context.trainer_passes_count and found.extra_terms:
                self.unlike_trainer = "it would add the loss's extra term once for each micro-batch"
            elif not (context.trainer_passes_count and found.honours_count):
                self.unlike_trainer = "it would not weight this model's micro-batches by their targets"
        if self.objective.is_the_models and context.trainer_passes_count and not self.unlike_trainer:
            differs = context.trainer_counts_first_label != found.counting.first
            self.unlike_trainer = "it would miscount a label at position 0" if differs else None

    def _refresh(self) -> None:
        """Bring the savings up to date with what is known."""
        found = replace(self.capabilities, extra_terms=self.extra_terms or self.capabilities.extra_terms)
        if self.stateful:
            found = replace(found, stateful=self.stateful, no_splitting=self.stateful)
        self.capabilities = found
        if self.probe and self.objective.is_the_models and found.extra_terms and self.watcher.origin.owns_loss:
            self._leave_objective("this model's own loss is not a mean over tokens, so Trainer scales it")
        self.savings.setup(self.context, self.capabilities)
        reason = found.stateful or found.extra_terms or found.no_splitting
        is_news = self.savings.record.counts["packs"] or self.watcher.origin.foreign  # or else the plan says it
        if self.probe and self.context.config.regroup and reason and is_news:
            self.warn_of("regroup", reason)

    def note_state(self, reason: str) -> None:
        """A check has seen a forward move the model's own state."""
        if not self.stateful:
            self.stateful = reason
            self._refresh()

    def _leave_objective(self, reason: str) -> None:
        self.context = replace(self.context, users_objective=reason)
        self.probe = self.unlike_trainer = None
        self.warn_of("regroup", reason)

    def warn_of(self, name: str, reason: str) -> None:
        self.notices.warn(name, f"{name} fell back to the stock way: {reason}. The result is the same.")

    def fall_back(self, fallback: Fallback, affected_step: int | None = None) -> None:
        """Switch savings off for the rest of the run, with one warning."""
        if fallback.savings == NOT_A_TOKEN_MEAN:
            self.extra_terms = fallback.reason
            names = "regroup"
        else:
            for savings in (self.savings, *self.others.values()):
                savings.switch_off(fallback.savings, fallback.reason)
            names = " and ".join(fallback.savings)
        if affected_step is not None:
            self.notices.warn(
                names,
                f"{names} fell back to the stock way: {fallback.reason}. Step {affected_step} could not be repeated, "
                "so its gradient was not exact. Later steps are.",
            )
        self.warn_of(names, fallback.reason)
        self.notices.told.update(fallback.savings)
        self._refresh()

    def plan_memory(self) -> Planner:
        """Measure the model the first time, and tell the planner what is on now. All ranks call this together."""
        if self.planner is None:
            models = [self.model, *(each.model for each in self.others.values())]
            self.planner = Planner(models, self.savings["checkpointing"], self._run_tokens, self.context, self.notices)
        record = self.savings.record
        never_calls_head = record.counts["TRL head calls"] or self.context.masks_padding
        builds_logits = "fused_loss" in record.fallbacks or bool(
            self.savings.why_off("fused_loss") and not never_calls_head
        )
        self.planner.refresh(self.context, builds_logits)
        return self.planner

    def _run_tokens(self, count: int) -> None:
        ids = trial_ids(self.model, count).numpy()
        if self.probe is not None and not self.savings.why_off("regroup"):
            pack = self.batcher().laid_out([TokenSequence(ids, ids)])
        else:
            pack = Pack({"input_ids": torch.from_numpy(ids)[None].to(self.context.device)}, Shape.of(1, count))
        with self.savings.apply(replace(pack, loss_weight=1.0)), self.savings["unpad"].opened():
            self.call(**{key: value for key, value in pack.inputs.items() if key != "labels"})

    def counts_targets(self, batches: Sequence[Any]) -> bool:
        """Whether the loss on these batches is a mean over tokens, which this package normalises."""
        return self.probe is not None and all(map(has_token_labels, batches))

    def batcher(self) -> Batcher:
        assert self.probe is not None
        no_sharing = self.savings.why_off("share_prefixes") or self.capabilities.no_sharing
        return Batcher(self.probe, self.capabilities, self.context, self.savings.why_off("regroup"), no_sharing)

    def split(self, batches: Sequence[Batch], training: bool = True) -> GlobalBatch:
        stock = max(map(batch_shape, batches))
        limits: Callable[[int], PackLimits]
        if training:
            limits = partial(self.plan_memory().limits, stock=stock)
        else:
            most = self.context.config.max_tokens_per_forward
            usual = PackLimits(most or min(stock.tokens, pack_tokens([], self.context.device)), most or stock.tokens)
            limits = lambda longest: usual  # noqa: E731
        return self.batcher().split(batches, to_host(batches), limits)

    @contextmanager
    def apply(self, pack: Pack) -> Iterator[None]:
        """Everything that one pack needs, from its forward to the end of its backward."""
        if self.watcher.origin.owns_loss:
            pack = replace(pack, exact_targets=False)
        plain = Pack(pack.inputs, pack.shape, needs_logits=pack.needs_logits, reads_padding=pack.reads_padding)
        with ExitStack() as stack:
            if self.planner is not None:
                stack.enter_context(self.planner.pricing(pack))
            stack.enter_context(self.savings.apply(pack))
            stack.enter_context(self.watcher.noticing_hooks())
            for savings in self.others.values() if pack.is_micro_batch else ():
                record = Record() if pack.policy is None else savings.record
                stack.enter_context(savings.apply(replace(plain, record=record)))
            yield

    def unpadders(self) -> list[Any]:
        return [savings["unpad"] for savings in (self.savings, *self.others.values()) if savings["unpad"].is_on]

    def padding_was_read(self) -> bool:
        """After backward: whether an objective has used its padding in a way that its forward did not show."""
        watches, self.watches = self.watches, []
        return any(watch.found_later() for watch in watches)

    def keep(self, records: Sequence[Record]) -> None:
        """Add what has trained to the plan, and warn once about what could not be used."""
        for record in records:
            for name, reason in record.fallbacks.items():
                if name != "regroup" or self.savings.record.counts["packs"]:  # from the start, the plan says it
                    self.warn_of(name, reason)
        for record in records:
            self.savings.record.add(record)

    def status(self) -> dict[str, Decision]:
        rows = self.savings.status() | (self.planner.status(self.savings.record) if self.planner else {})
        for name, savings in self.others.items():
            for row, decision in savings.status().items() if savings.record.counts else ():
                if decision.enabled and row in ("unpad", "fused_layers", "fused_loss"):
                    rows[row] = replace(rows[row], reason=f"{rows[row].reason}; for {name}, {decision.reason}")
        if self.unlike_trainer:
            note = f". Trainer's gradient differs from this one, as {self.unlike_trainer}"
            rows["regroup"] = replace(rows["regroup"], reason=rows["regroup"].reason + note)
        cause = self.watcher.origin.cause
        again = f"; foreign code is probed at every step, because {cause}" if cause else ""
        done = f"{counted(self.audits, 'comparison')} with the stock way on real sequences{again}"
        if not self.context.config.audit:
            rows["audit"] = Decision(False, switched_off("audit"))
        elif self.steps:
            rows["audit"] = Decision(bool(self.audits), done if self.audits else "the model cannot run on token ids")
        return rows


def batch_shape(batch: Any) -> Shape:
    keys = ("input_ids", "labels", "attention_mask", "inputs_embeds")
    tensors = (batch.get(key) for key in keys) if isinstance(batch, Mapping) else ()
    tensor = next((each for each in tensors if isinstance(each, Tensor) and each.ndim >= 2), None)
    return Shape.of(1, 1) if tensor is None else Shape.of(*tensor.shape[:2])
