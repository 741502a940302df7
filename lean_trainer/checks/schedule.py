"""When each check runs: the probes, the measurement and the audit before a step, and foreign code at its real size."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..core import Counted, CountedMicroBatch, Pack, PackLimits, Regrouped, Shape
from ..memory.layer_scope import Layers
from ..modules.parts import find_head, precision_of
from ..modules.trial import trial_ids
from ..ops.matmul import passing_shapes
from ..ops.tensors import upload
from ..plan import counted
from ..planning.policy import Sizing, pack_tokens
from ..planning.sequences import Batch, HostBatch, TokenSequence, batch_shape, target_mask, to_host
from ..planning.trunks import Calls
from ..probes.unpadding import agree
from ..runner.balance import balanced
from ..runner.batcher import GlobalBatch
from ..runner.unpad import Opening
from ..saving import DIFFERS_AT_REAL_SIZE, Decision, switched_off
from ..sequence.trunk import Tree
from ..utils.distributed import all_agree, gather
from .audit import audit
from .knowledge import Knowledge

_BUCKETS = 251
ChooseTrunk = Callable[[Calls], Tree | None]  # for the sequences of these packs. It also sets the trunk's room aside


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
        known, config = self.known, self.context.config
        is_tight = not known.steps and (config.memory_budget is not None or bool(Layers(known.subject.model).enabled()))
        with (
            passing_shapes(self.context.device, self.dtype) if is_tight and not self.context.compiled else nullcontext()
        ):
            self._update(batches)

    def _update(self, batches: Sequence[Batch]) -> None:
        known = self.known
        hooks_acted = known.watcher.hooks_act
        self.probe()
        for savings in known.savings.each_model():
            wrapper, checks = savings.unpad.wrapper.module, savings.unpad.checks
            is_unprobed = wrapper is not None and checks.wrapper_is_plain is None
            if is_unprobed and savings.share_prefixes.is_on and not savings.capabilities.stateful:
                with savings.in_every_check():
                    checks.probe_wrapper(wrapper)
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
            pack = known.batcher().laid_out([TokenSequence(ids, ids)], [0])
        else:
            inputs = {"input_ids": torch.from_numpy(ids)[None].to(self.context.device)}
            pack = CountedMicroBatch(inputs=inputs, shape=Shape.of(1, count), targets=0)
        with policy.apply(pack, policy.for_inference()) as runner, runner.opened(Opening()):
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


def regrouped(
    known: Knowledge, batches: Sequence[Batch], training: bool, choose_trunk: ChooseTrunk | None = None
) -> GlobalBatch:
    """All ranks call this together."""
    hosts, origin, context = to_host(batches), known.watcher.origin, known.context
    global_batch = _planned(known, batches, hosts, training, None if origin.foreign else choose_trunk)
    if not (origin.foreign and context.config.audit):
        return global_batch
    wholes, packs = list(map(known.batcher().whole, batches, hosts)), global_batch.packs
    is_due = any(isinstance(pack, Regrouped) for pack in packs)
    is_due = is_due and known.real_size.is_due(origin, [*_sizes(wholes), *_sizes(packs)])
    if all_agree(not is_due, context.device):
        return global_batch
    stock, lean = (partial(_summary, known, each) for each in (wholes, packs))
    if all_agree(agree(known.subject.model, context, origin, stock, lean), context.device):
        return global_batch
    known.fall_back(DIFFERS_AT_REAL_SIZE)
    return _planned(known, batches, hosts, training)


def _planned(
    known: Knowledge,
    batches: Sequence[Batch],
    hosts: Sequence[HostBatch],
    training: bool,
    choose_trunk: ChooseTrunk | None = None,
) -> GlobalBatch:
    batcher, planner, context = known.batcher(), known.planner, known.context
    parts, stock = batcher.take_apart(batches, hosts), max(map(batch_shape, batches))
    if not training:
        sizing = Sizing(context.device, pack_tokens([], context.device), context.config.max_tokens_per_forward)
        return batcher.global_batch(parts, sizing.for_evaluation(stock))
    if context.batch_groups > 1:
        parts = balanced(parts, batcher, has_foreign_code=bool(known.watcher.origin.foreign))
    planner.stay_within_stock(stock)
    if parts.sequences:
        wanted = Shape.of_pack(planner.budget.sizing.wanted(stock), parts.longest)
        planner.make_room([Shape.of(1, parts.longest)], [wanted])

    def find_trunk(calls: Calls) -> tuple[Tree, PackLimits] | None:
        if choose_trunk is None or (tree := choose_trunk(calls)) is None:
            return None
        return tree, planner.budget.without(planner.kept_bytes).limits(parts.longest, stock)

    return replace(batcher, find_trunk=find_trunk).global_batch(parts, planner.budget.limits(parts.longest, stock))


def _sizes(packs: Sequence[Counted]) -> list[int]:
    return np.max([(pack.shape.tokens, pack.shape.longest) for pack in packs], 0).tolist()


def _summary(known: Knowledge, packs: Sequence[Counted]) -> Tensor:
    """The head's inputs at the targets, summed by label, which is the same however the sequences are arranged."""
    counting, sums = known.capabilities.counting, []
    for pack in packs:
        (host,) = to_host([pack.inputs])
        rows, columns = np.nonzero(target_mask(host, counting) & bool(pack.targets))
        labels = host.get("shift_labels", host["labels"])
        columns_before = columns - labels.shape[1] - ("shift_labels" not in host and not counting.first)
        inputs = _head_inputs(known, pack)
        own = upload({"rows": rows, "columns": columns_before, "labels": labels[rows, columns]}, inputs.device)
        picked = inputs[own["rows"], own["columns"]].float()
        sums.append(picked.new_zeros(_BUCKETS, picked.shape[-1]).index_add_(0, own["labels"] % _BUCKETS, picked))
    return torch.stack(sums).sum(0)


def _head_inputs(known: Knowledge, pack: Counted) -> Tensor:
    """One row for each place of the pack's labels, after those of any virtual tokens."""
    policy, head, seen = known.savings.policy, find_head(known.subject.model), []
    assert head is not None
    inputs = {key: value for key, value in pack.inputs.items() if key not in ("labels", "shift_labels")}
    with policy.apply(pack, policy.for_inference()), head.register_forward_pre_hook(lambda _, args: seen.extend(args)):
        known.subject.call(**upload(inputs, known.context.device))
    if isinstance(pack, Regrouped) and pack.sharing is not None:
        return seen[0][:, pack.sharing.scored.to(seen[0].device)]
    return seen[0]
