"""When each check runs. Before a step the model is probed, measured and audited, as far as that is still needed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import nn

from ..core import CountedMicroBatch, Pack, Shape, switched_off
from ..ops.matmul import passing_shapes
from ..packing.sequences import Batch, TokenSequence, batch_shape
from ..packing.unpad import Opening
from ..plan import Decision, counted
from ..utils.distributed import gather
from ..utils.probing import trial_ids
from .audit import audit
from .compare import precision_of
from .knowledge import Knowledge


class Evidence:
    """`other_models` finds the trainer's reference, teacher and reward models. All ranks call the methods together."""

    def __init__(self, known: Knowledge, other_models: Callable[[], Mapping[str, nn.Module]]) -> None:
        self.known, self.other_models = known, other_models
        self.context = known.context
        self.dtype = precision_of(known.subject.model, known.context)
        self.audits = 0
        self.is_audited = False
        self.is_recompute_audited = False

    def probe(self) -> None:
        """All that evaluation needs."""
        self.known.hold(self.other_models())
        if self.known.probe():
            self.is_audited = False

    def update(self, batches: Sequence[Batch]) -> None:
        layers, config = self.known.savings.policy.remedies.checkpointing.layers, self.context.config
        is_tight = not self.known.steps and (config.memory_budget is not None or bool(layers.enabled()))
        with (
            passing_shapes(self.context.device, self.dtype) if is_tight and not self.context.compiled else nullcontext()
        ):
            self._update(batches)

    def _update(self, batches: Sequence[Batch]) -> None:
        known = self.known
        hooks_acted = known.watcher.hooks_act
        self.probe()
        if not known.planner.is_measured:
            known.planner.measure([each.model for each in known.savings.each_model()], self._run_tokens)
        if not self.context.config.audit or self.context.unsupported:
            return
        step = known.steps + 1
        is_scheduled = bool(known.watcher.origin.foreign) and step & (step - 1) == 0  # steps 1, 2, 4, 8 and so on
        may_checkpoint = known.planner.may_checkpoint(max(map(batch_shape, batches)))
        is_scheduled, may_checkpoint = map(any, gather([is_scheduled, may_checkpoint], self.context.device))
        if is_scheduled or not self.is_audited or (may_checkpoint and not self.is_recompute_audited):
            self.audits += audit(known, batches, with_recompute=may_checkpoint)
            if any(gather([known.watcher.hooks_act != hooks_acted], self.context.device)[0]):
                known.probe()
            self.is_audited = True
            self.is_recompute_audited = may_checkpoint

    def _run_tokens(self, count: int) -> None:
        known, policy = self.known, self.known.savings.policy
        ids = trial_ids(known.subject.model, count).numpy()
        pack: Pack
        if policy.regroup.is_on:
            pack = known.batcher().laid_out([TokenSequence(ids, ids)])
        else:
            inputs = {"input_ids": torch.from_numpy(ids)[None].to(self.context.device)}
            pack = CountedMicroBatch(inputs=inputs, shape=Shape.of(1, count), targets=0)
        with policy.apply(pack, policy.for_inference()), policy.unpad.opened(Opening()):
            known.subject.call(**{key: value for key, value in pack.inputs.items() if key != "labels"})

    def status(self) -> dict[str, Decision]:
        if not self.context.config.audit:
            return {"audit": Decision(False, switched_off("audit"))}
        if not self.known.steps:
            return {}
        if not self.audits:
            return {"audit": Decision(False, "the model cannot run on token ids")}
        cause = self.known.watcher.origin.cause
        again = f"; foreign code is probed at every step, because {cause}" if cause else ""
        return {
            "audit": Decision(True, f"{counted(self.audits, 'comparison')} with the stock way on real sequences{again}")
        }
