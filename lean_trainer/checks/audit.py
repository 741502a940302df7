"""The audit: a few short real sequences, in train mode with dropout off, with the savings and without.

It compares each replaced piece by itself, and then the whole model's loss and a sample of its gradients. Where the run
may checkpoint, so does the audit, with offload and tiling. Since it runs on the user's own device, it also checks the
kernels there. A mismatch switches off the savings at fault, and no others.
"""

import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..core import Capabilities, Counted, CountedMicroBatch, MemoryPolicy, Shape
from ..modules.parts import find_backbone, input_vocab, precision_of
from ..modules.sharding import TENSOR_PARALLELISM
from ..modules.trial import detached_twins, dithered, switch_off_dropout, trial, trial_ids, without_repeats
from ..ops.agree import NOISE_MARGIN, Bounds, compare
from ..ops.tensors import RandomState, autocast, rounds_like_half, upload
from ..planning.sequences import Batch, TokenSequence, padded, to_host
from ..saving import EXTRA_TERMS, Fallback, Record, Sample, Saving
from ..utils.distributed import all_agree, gather
from ..utils.patch import swap
from ..utils.system import refusal
from .guard import Guard
from .knowledge import Knowledge
from .pieces import LARGEST_COMPARED, Nodes, sample_error

# The most tokens of each sequence. Foreign code gets more, since what it does may depend on the tokens or the length.
_LENGTHS = (13, 10, 7)
_FOREIGN_LENGTHS = (64, 48, 40, 32, 32, 24)
SHARED = 4  # tokens that the second sequence has in common with the first
_SAMPLED, _MOST_SAMPLED = 12, 2 * LARGEST_COMPARED  # parameters, and the elements of them all
_WHOLE_MODEL = Bounds.AUDIT_VALUE, Bounds.AUDIT_GRADIENT, Bounds.AUDIT_SCALE, Bounds.AUDIT_WORST
_TILE = 12  # tokens
_PLAIN_KEYS = {"input_ids", "attention_mask", "labels"}


def _real_sequences(model: nn.Module, batches: Sequence[Any]) -> Iterator[np.ndarray]:
    usable = [each for each in batches if isinstance(each, Mapping) and getattr(each.get("input_ids"), "ndim", 0) == 2]
    vocab, pad = input_vocab(model) or 0, getattr(getattr(model, "config", None), "pad_token_id", None)
    if usable:
        for host in to_host(usable[: len(_FOREIGN_LENGTHS)]):
            ids, mask = host["input_ids"], host.get("attention_mask", np.ones(()))
            real = (ids >= 0) & (ids < vocab) & (ids != pad) & (mask != 0 if mask.shape == ids.shape else True)
            yield from (row[kept] for row, kept in zip(ids, real, strict=True) if kept.any())


def audit_sequences(model: nn.Module, found: Capabilities, batches: Sequence[Any]) -> list[TokenSequence]:
    """The ends of real sequences, where the labels are. The second begins as the first does, so that they can share."""
    made_up = np.split(trial_ids(model, sum(_LENGTHS)).numpy(), np.cumsum(_LENGTHS[:-1]))
    has_room = min(found.longest_pack or np.inf, found.widest or np.inf) >= sum(_FOREIGN_LENGTHS)
    lengths = _FOREIGN_LENGTHS if found.origin.foreign and has_room else _LENGTHS
    rows = list(itertools.islice(_real_sequences(model, batches), len(lengths)))
    rows += made_up[len(rows) :]
    # A very short sequence is lengthened, each to another length, so that there is padding to remove.
    rows = [np.append(made_up[0][: max(0, SHARED + 2 + at - len(row))], row) for at, row in enumerate(rows)]
    ends = [row[-length:].copy() for row, length in zip(rows, lengths, strict=False)]
    ends[1][:SHARED] = ends[0][:SHARED]
    if len(set(map(len, ends))) == 1:
        ends[-1] = ends[-1][1:]
    return [TokenSequence(ids, ids, targets=len(ids) - (not found.counting.first)) for ids in ends]


class _Result(NamedTuple):
    value: Tensor
    gradients: Sequence[Tensor]


class _Mismatch(Fallback):
    """The whole model's results differ, which rounding can cause too."""


def audit(known: Knowledge, batches: Sequence[Batch], with_recompute: bool) -> bool:
    """False if the model cannot run on token ids alone. All ranks call this together, and reach the same verdict."""
    policy, device = known.savings.policy, known.context.device
    comparison = _Audit(known, audit_sequences(known.subject.model, known.capabilities, batches), with_recompute)
    left_out = [policy.regroup, policy.share_prefixes, policy.unpad, policy.fused_experts]
    if not with_recompute:
        left_out += policy.remedies
    common = [saving for saving in policy.all if saving not in left_out]
    if not comparison.start(common):
        return False
    regroups = all_agree(known.counts_targets(batches) and policy.regroup.is_on, device)
    if regroups:
        comparison.blame([*common, policy.regroup, policy.share_prefixes])
    if comparison.is_token_mean and known.capabilities.users_objective:  # as it has turned out to be
        return audit(known, batches, with_recompute)
    if not all_agree(regroups and policy.regroup.is_on and all(set(each) <= _PLAIN_KEYS for each in batches), device):
        comparison.blame([*common, policy.unpad, policy.share_prefixes])
    if policy.remedies.offload.failure:
        known.warn_of(policy.remedies.offload.name, policy.remedies.offload.failure)
    return True


class _Audit:
    def __init__(self, known: Knowledge, sequences: list[TokenSequence], with_recompute: bool) -> None:
        self.known, self.sequences = known, sequences
        self.model, self.savings, self.device = known.subject.model, known.savings.policy, known.context.device
        self.backbone = find_backbone(self.model)
        self.is_token_mean = not known.capabilities.users_objective
        self.training = True
        self.layers = tuple(range(len(self.savings.remedies.checkpointing.layers.all))) if with_recompute else ()
        with without_repeats(known.watcher.origin.repeats):
            self.sampled = _sampled_parameters(self.model, known.watcher.origin.foreign)
        self.dtype = precision_of(self.model, known.context)
        self.is_rough = rounds_like_half(self.dtype, self.device)
        self.checked_alone = [self.savings.regroup, self.savings.unpad, self.savings.share_prefixes]

    def start(self, savings: list[Saving]) -> bool:
        """Run the stock way, and compare the pieces that these savings replace."""
        if not self.is_token_mean and self.backbone is None:
            return False
        with without_repeats(self.known.watcher.origin.repeats):
            nodes = Nodes(self.model, self.device)
        pieces: dict[Saving, list[nn.Module]] = {}
        if self.known.context.sharding != TENSOR_PARALLELISM:  # under which a piece computes only its part
            for saving in filter(lambda each: each.is_on, savings):
                pieces[saving] = nodes.replaced(
                    partial(self._only, list(pieces)), partial(self._only, [*pieces, saving])
                )
        with nodes.noting_inputs([module for modules in pieces.values() for module in modules]):
            expected = self._run(())
        if not all_agree(not self.was_random or bool(self.known.watcher.origin.foreign), self.device):
            self.training = False  # known code with randomness that is not a dropout rate
            expected = self._run(())
        values = [] if isinstance(expected, Fallback) else [expected.value, *expected.gradients]
        has_run = all_agree(bool(values) and all(each.isfinite().all() for each in values), self.device)
        if not has_run or isinstance(expected, Fallback):
            return False
        self.expected = expected
        self._compare_pieces(nodes, pieces)
        return True

    def _compare_pieces(self, nodes: Nodes, pieces: dict[Saving, list[nn.Module]]) -> None:
        sound: list[Saving] = []
        errors: dict[Saving, float] = {}
        with self._without_trace(), autocast(self.device, self.known.context.autocast):
            for saving in filter(pieces.get, pieces):
                error = nodes.error(pieces[saving], partial(self._only, sound), partial(self._only, [*sound, saving]))
                if all_agree(error <= Bounds.PIECE.where(self.is_rough), self.device):
                    sound.append(saving)
                else:
                    errors[saving] = error
        for saving, error in errors.items():
            self.known.fall_back(Fallback((saving.name,), self._reason(error)))
        self.checked_alone += sound

    def blame(self, savings: list[Saving]) -> None:
        """If these savings together give another result, add them one by one, and switch off each that changes it."""
        savings = [saving for saving in savings if all_agree(saving.is_on, self.device)]
        problem = self._problem(savings) if savings else None
        if problem is EXTRA_TERMS:
            self.known.fall_back(EXTRA_TERMS)
        if problem is None or problem is EXTRA_TERMS:
            return
        excused = self.checked_alone if self._amplifies_rounding() else []
        sound: list[Saving] = []
        guilty: list[Saving] = []
        for saving in savings:
            found = problem if [*sound, saving] == savings else self._problem([*sound, saving])
            if found is None:
                sound.append(saving)
            elif not (isinstance(found, _Mismatch) and saving in excused):
                guilty.append(saving)
        unpad = self.savings.unpad
        if self.savings.regroup in guilty and unpad.is_on and self._problem([*sound, unpad]):
            guilty.append(unpad)
        if guilty:
            self.known.fall_back(Fallback(tuple(dict.fromkeys(each.name for each in guilty)), problem.reason))

    def _amplifies_rounding(self) -> bool:
        """Whether rounding alone comes so near the bounds that the whole model's results say little."""
        if not self.is_rough:
            return False
        with dithered(self.model, self.dtype):
            moved = self._run(())
        return not all_agree(isinstance(moved, Fallback) or not self._mismatch(moved, NOISE_MARGIN), self.device)

    def _problem(self, chosen: Collection[Saving]) -> Fallback | None:
        """What is wrong with these savings on, on any rank."""
        got = self._run(chosen)
        problem = got if isinstance(got, Fallback) else self._mismatch(got)
        kinds = [
            problem is EXTRA_TERMS,
            problem is not None and not isinstance(problem, _Mismatch),
            problem is not None,
        ]
        has_extra_terms, has_failed, differs = map(any, gather(kinds, self.device))
        if has_extra_terms or not differs:
            if not has_extra_terms:
                return None
            return EXTRA_TERMS
        reason = problem.reason if problem else "the audit found a difference on another rank"
        if has_failed:
            return Fallback((), reason)
        return _Mismatch((), reason)

    def _mismatch(self, got: _Result, margin: float = 1.0) -> _Mismatch | None:
        errors = [compare(got.value, self.expected.value).total]
        if self.expected.gradients:
            errors += compare(got.gradients, self.expected.gradients)[:3]
        if all(
            margin * error <= bound.where(self.is_rough) for error, bound in zip(errors, _WHOLE_MODEL, strict=False)
        ):
            return None
        return _Mismatch((), self._reason(max(errors[:2])))

    def _reason(self, error: float) -> str:
        return f"in the audit at step {self.known.steps + 1} it changed the result by {error:.1%}"

    @contextmanager
    def _only(self, chosen: Collection[Saving]) -> Iterator[None]:
        """For a module that is called by itself. Tiling is otherwise applied inside a layer."""
        tiling = self.savings.remedies.tiling
        pack = CountedMicroBatch(inputs={}, shape=Shape.of(1, 1), targets=0)
        with ExitStack() as stack:
            stack.enter_context(self.savings.apply(pack, chosen))
            if tiling in chosen:
                stack.enter_context(tiling.tiler.installed(self.layers[-1:], _TILE))
            yield

    def _run(self, chosen: Collection[Saving]) -> _Result | Fallback:
        """The loss or the hidden states, and the sampled gradients, with exactly these savings on."""
        pack = self._pack(chosen)
        guard = Guard(self.known) if chosen else None
        record, samples = Record(), dict[Hashable, Sample]()
        with (
            self._without_trace() as sampled,
            swap(record, "samples", samples),
            self.savings.apply(pack, chosen, record),
        ):
            try:
                value, total = self._loss(pack, guard) if self.is_token_mean else self._hidden_states(pack, guard)
                parts: Sequence[Tensor] = ()
                if sampled and total.requires_grad:
                    parts = torch.autograd.grad(total, sampled, allow_unused=True, materialize_grads=True)
                with autocast(self.device, self.known.context.autocast):
                    error = sample_error(samples.values())
            except Fallback as fallback:
                return fallback.with_traceback(None)
            except Exception as failure:
                return Fallback((), f"in the audit it raised {refusal(failure)}")
        if guard is not None and (finding := guard.first_finding()):
            return finding
        if error > Bounds.PIECE.where(self.is_rough):
            return Fallback((), self._reason(error))
        return _Result(value.detach(), parts)

    @contextmanager
    def _without_trace(self) -> Iterator[list[nn.Parameter]]:
        """Gives the parameters whose gradients are compared. The stock way recomputes with torch's own function."""
        known, model = self.known, self.model
        checkpointing = self.savings.remedies.checkpointing
        before = RandomState(self.device)
        with ExitStack() as stack:
            stack.enter_context(without_repeats(known.watcher.origin.repeats))
            traces = stack.enter_context(trial(model, self.device, self.training, known.watcher.origin.foreign))
            switch_off_dropout(model)
            if not checkpointing.obstacle:
                stack.enter_context(checkpointing.layers.checkpointed(self.layers))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(self.savings.in_every_check())
            stack.enter_context(known.watcher.noticing_hooks())
            trained = [p for p in model.parameters() if p.requires_grad and not known.context.sharding]
            resident = self.sampled.intersection(map(id, trained))
            # All get twins, as a reversible layer calls backward itself.
            twins = stack.enter_context(detached_twins(model, trained, resident))
            yield [twin for twin, own in zip(twins, trained, strict=True) if id(own) in self.sampled]
            self.was_random = before.torch_has_moved()
        known.subject.objective.begin()
        if traces.stateful:
            known.note_state(f"{traces.stateful} keeps state from one forward to the next")

    def _pack(self, chosen: Collection[Saving]) -> Counted:
        known, sequences = self.known, self.sequences
        pack: Counted
        if not self.is_token_mean:
            inputs = {key: value for key, value in padded(sequences, 0).items() if key != "labels"}
            shape = Shape.of(*inputs["input_ids"].shape)
            pack = CountedMicroBatch(inputs=upload(inputs | {"use_cache": False}, self.device), shape=shape, targets=0)
        elif self.savings.regroup in chosen:
            shares = self.savings.share_prefixes in chosen and not known.capabilities.no_sharing
            pack = known.batcher().laid_out(sequences, [SHARED * shares * (at == 1) for at in range(len(sequences))])
        else:
            whole = known.batcher().padded_pack(sequences)
            pack = CountedMicroBatch(
                inputs=whole.inputs, shape=whole.shape, targets=whole.targets, exact_targets=whole.exact_targets
            )
            pack = replace(pack, reads_padding=known.capabilities.loss_reads_padding)
        is_exact = pack.exact_targets and not known.watcher.origin.owns_loss
        policy = MemoryPolicy(self.layers, offload=True, tile=_TILE)
        return replace(pack, exact_targets=is_exact, policy=policy)

    def _loss(self, pack: Counted, guard: Guard | None) -> tuple[Tensor, Tensor]:
        """The mean, which is compared, and the sum, whose gradient does not vanish in fp16."""
        subject = self.known.subject
        if guard is not None:
            loss = guard.token_mean(subject.call, pack, is_watched=True)[0]
        else:
            loss = subject.objective(subject.call, dict(pack.inputs), pack)[0]
        return loss, loss * pack.targets

    def _hidden_states(self, pack: Counted, guard: Guard | None) -> tuple[Tensor, Tensor]:
        """The backbone's output at the real positions, and a fixed projection of it."""
        assert self.backbone is not None
        outputs: list[Tensor] = []
        hook = self.backbone.register_forward_hook(lambda module, args, output: outputs.append(output[0]))
        with hook, nullcontext() if guard is None else guard.unpadding():
            self.known.subject.call(**pack.inputs)
        hidden = outputs[0][:, -pack.shape.longest :]
        hidden = hidden[pack.inputs["attention_mask"].to(hidden.device) != 0].float()
        return hidden, (hidden * torch.arange(hidden.numel(), device=hidden.device).view_as(hidden).sin()).sum() / 100


def _sampled_parameters(model: nn.Module, foreign: Sequence[nn.Module]) -> set[int]:
    """The ids of some from every depth, and of the foreign modules' own, such as a gate that starts at zero."""
    plain = [p for p in model.parameters() if p.requires_grad and type(p) is nn.Parameter and not p.is_meta]
    plain = [parameter for parameter in plain if parameter.numel() <= LARGEST_COMPARED]
    own = {id(p) for module in foreign for p in module.parameters(recurse=False)}
    step = max(1, len(plain) // _SAMPLED) | 1  # odd, so that it meets both halves of the adapters
    chosen = [parameter for index, parameter in enumerate(plain) if index % step == 0 or id(parameter) in own]
    chosen.sort(key=Tensor.numel)
    totals = itertools.accumulate(map(Tensor.numel, chosen))
    return {id(parameter) for parameter, total in zip(chosen, totals, strict=True) if total <= _MOST_SAMPLED}
