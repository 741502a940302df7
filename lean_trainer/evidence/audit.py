"""The audit: a few short real sequences, in train mode with dropout off, with the savings and without.

It compares the losses and a sample of the gradients. Since it runs on the user's own device, it also checks the fused
layers and kernels there. A mismatch switches off the savings at fault, and no others.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core import Pack, Shape
from ..packing.sequences import TokenSequence, padded, to_host
from ..step.run import NOT_A_TOKEN_MEAN, Engine
from ..utils.distributed import all_agree, gather
from ..utils.fallback import Fallback
from ..utils.model import find_backbone, input_vocab
from ..utils.precision import narrowest_dtype, rounds_like_half
from ..utils.probing import detached_twins, dithered, switch_off_dropout, trial, trial_ids
from ..utils.state import RandomState
from ..utils.system import is_out_of_memory
from ..utils.transfer import upload
from .padding import EXTRA_TERMS, TokenMean, unpadded

# The most tokens of each sequence. Foreign code gets more, since what it does may depend on the tokens or the length.
_LENGTHS, _FOREIGN_LENGTHS, _SHARED = (13, 10, 7), (64, 48, 40, 32, 32, 24), 4
_SAMPLED, _LARGEST_SAMPLED = 12, 1 << 22  # parameters, and the elements of one
_NOISE_MARGIN = 3
_NOT_OF_LAYERS = ("checkpointing", "regroup", "unpad", "share_prefixes")
_PLAIN_KEYS = {"input_ids", "attention_mask", "labels"}


def is_due(engine: Engine) -> bool:
    """Known code is audited once. Foreign code is audited again at steps 2, 4, 8 and so on. All ranks agree."""
    step = engine.steps + 1
    again = step & (step - 1) == 0 and any(gather([bool(engine.watcher.origin.foreign)], engine.context.device)[0])
    return engine.context.config.audit and not engine.context.unsupported and (engine.is_unaudited or again)


def audit(engine: Engine, batches: Sequence[Any]) -> None:
    """All ranks call this together, and reach the same verdict."""
    comparison, engine.is_unaudited = _Comparison(engine, _sample(engine, batches)), False
    if not comparison.start():
        return
    of_layers = list(dict.fromkeys(each.name for each in engine.savings.all if each.name not in _NOT_OF_LAYERS))
    regroups = all_agree(engine.counts_targets(batches) and not engine.savings.why_off("regroup"), comparison.device)
    if regroups:
        comparison.blame([*of_layers, "regroup", "share_prefixes"])
    if comparison.is_token_mean and engine.probe is None:  # the objective has turned out to be the user's
        audit(engine, batches)
        return
    regroups = regroups and not engine.savings.why_off("regroup") and all(set(each) <= _PLAIN_KEYS for each in batches)
    if not all_agree(regroups, comparison.device):
        comparison.blame([*of_layers, "unpad", "share_prefixes"])
    engine.audits += 1


def _real_sequences(model: nn.Module, batches: Sequence[Any]) -> Iterator[np.ndarray]:
    usable = [each for each in batches if isinstance(each, Mapping) and getattr(each.get("input_ids"), "ndim", 0) == 2]
    vocab, pad = input_vocab(model) or 0, getattr(getattr(model, "config", None), "pad_token_id", None)
    for host in to_host(usable[: len(_FOREIGN_LENGTHS)]) if usable else ():
        ids, mask = host["input_ids"], host.get("attention_mask", np.ones(()))
        real = (ids >= 0) & (ids < vocab) & (ids != pad) & (mask != 0 if mask.shape == ids.shape else True)
        yield from (row[kept] for row, kept in zip(ids, real, strict=True) if kept.any())


def _sample(engine: Engine, batches: Sequence[Any]) -> list[TokenSequence]:
    """The ends of real sequences, where the labels are. The second begins as the first does, so that they can share."""
    found, made_up = (
        engine.capabilities,
        np.split(trial_ids(engine.model, sum(_LENGTHS)).numpy(), np.cumsum(_LENGTHS[:-1])),
    )
    has_room = min(found.longest_pack or np.inf, found.widest or np.inf) >= sum(_FOREIGN_LENGTHS)
    lengths = _FOREIGN_LENGTHS if engine.watcher.origin.foreign and has_room else _LENGTHS
    rows = list(itertools.islice(_real_sequences(engine.model, batches), len(lengths)))
    rows += made_up[len(rows) :]
    # A very short sequence is lengthened, each to another length, so that there is padding to remove.
    rows = [np.append(made_up[0][: max(0, _SHARED + 2 + at - len(row))], row) for at, row in enumerate(rows)]
    ends = [row[-length:].copy() for row, length in zip(rows, lengths, strict=False)]
    ends[1][:_SHARED] = ends[0][:_SHARED]
    if len(set(map(len, ends))) == 1:
        ends[-1] = ends[-1][1:]
    return [TokenSequence(ids, ids, targets=len(ids) - (not found.counting.first)) for ids in ends]


class _Comparison:
    def __init__(self, engine: Engine, sequences: list[TokenSequence]) -> None:
        self.engine, self.sequences, self.device = engine, sequences, engine.context.device
        self.backbone, self.training = find_backbone(engine.model), True
        self.is_token_mean = engine.probe is not None
        self.sampled = set(map(id, _sampled_parameters(engine)))
        self.expected: list[Tensor] = []
        self.dtype = min(
            engine.context.autocast or torch.float32,
            narrowest_dtype(engine.model, self.device),
            key=lambda each: each.itemsize,
        )
        # For the loss and the gradients. In half precision a flipped choice of expert is ordinary rounding.
        self.is_half = rounds_like_half(self.dtype, self.device)
        self.bounds = [0.1, 0.5] if self.is_half else [1e-4, 2e-3]

    def start(self) -> bool:
        """Run the stock way. False if the model cannot run on token ids alone."""
        if not self.is_token_mean and self.backbone is None:
            return False
        expected = self._run(())
        if not all_agree(not self.was_random or bool(self.engine.watcher.origin.foreign), self.device):
            self.training = False  # known code with randomness that is not a dropout rate
            expected = self._run(())
        self.expected = [] if isinstance(expected, Fallback) else expected
        return all_agree(bool(self.expected) and all(each.isfinite().all() for each in self.expected), self.device)

    def blame(self, names: list[str]) -> None:
        """If these savings together give another result, switch off each one that does so alone."""
        names = [name for name in names if not self.engine.savings.why_off(name)]
        if not names or (problem := self._problem(names)) is None:
            return
        if problem is EXTRA_TERMS:
            self.engine.fall_back(problem)
            return
        if self.is_half:
            self._allow_for_rounding()
            if (problem := self._problem(names)) is None:
                return
        layout = [name for name in names if name in ("regroup", "unpad")]
        guilty = [name for name in names if name != "share_prefixes" and self._problem([name])]
        if "share_prefixes" in names and layout and not set(layout) & set(guilty):
            guilty += ["share_prefixes"] if self._problem([*layout, "share_prefixes"]) else []
        if not guilty:  # a fault of several together, which the last of them adds
            fixes = (name for name in reversed(names) if not self._problem([each for each in names if each != name]))
            guilty = list(itertools.islice(fixes, 1))
        if "regroup" in guilty and not self.engine.savings.why_off("unpad") and self._problem(["unpad"]):
            guilty.append("unpad")
        self.engine.fall_back(Fallback(tuple(guilty or names), problem.reason))

    def _allow_for_rounding(self) -> None:
        """Some models amplify rounding past the usual bounds, so measure what it does to the stock way."""
        with dithered(self.engine.model, self.dtype):
            moved = self._run(())
        if not isinstance(moved, Fallback):
            for index, noise in enumerate(self._errors(moved)):
                self.bounds[index] = max(self.bounds[index], _NOISE_MARGIN * noise if noise < np.inf else 0)

    def _problem(self, names: Collection[str]) -> Fallback | None:
        """What is wrong with these savings on, on any rank."""
        got = self._run(names)
        problem = got if isinstance(got, Fallback) else self._mismatch(got)
        has_extra_terms = problem is not None and problem.savings == NOT_A_TOKEN_MEAN
        extra_terms, others = map(any, gather([has_extra_terms, problem is not None], self.device))
        if extra_terms or not others:
            return EXTRA_TERMS if extra_terms else None
        return problem or Fallback((), "the audit found a difference on another rank")

    def _errors(self, got: list[Tensor]) -> list[float]:
        pairs = zip(got, self.expected, strict=True)
        errors = ((a - b).norm() / b.norm().clamp(min=1e-20) for a, b in pairs)
        return [float(error.nan_to_num(torch.inf, torch.inf)) for error in errors]

    def _mismatch(self, got: list[Tensor]) -> Fallback | None:
        errors = self._errors(got)
        if all(error <= bound for error, bound in zip(errors, self.bounds, strict=False)):
            return None
        return Fallback((), f"in the audit at step {self.engine.steps + 1} it changed the result by {max(errors):.1%}")

    def _run(self, names: Collection[str]) -> list[Tensor] | Fallback:
        """The loss or the hidden states, and the sampled gradients, with exactly these savings on."""
        pack = self._pack(names)
        with self._without_trace() as sampled, self.engine.savings.apply(pack, only=names):
            try:
                value, total = self._loss(pack, bool(names)) if self.is_token_mean else self._hidden_states(pack)
                if not sampled or not total.requires_grad:
                    return [value.detach().float()]
                parts = torch.autograd.grad(total, sampled, allow_unused=True, materialize_grads=True)
                return [value.detach().float(), torch.cat([part.flatten().float().to(self.device) for part in parts])]
            except Fallback as fallback:
                return fallback.with_traceback(None)
            except Exception as error:  # a model refuses what it does not support in any way it likes
                if is_out_of_memory(error):
                    raise
                return Fallback((), f"in the audit it raised {type(error).__name__}: {error}")

    @contextmanager
    def _without_trace(self) -> Iterator[list[nn.Parameter]]:
        """Gives the parameters whose gradients are compared."""
        engine, model, saving = self.engine, self.engine.model, self.engine.savings["checkpointing"]
        before = RandomState(self.device)
        with trial(model, self.device, self.training, engine.watcher.origin.foreign) as traces, ExitStack() as stack:
            switch_off_dropout(model)
            stack.enter_context(nullcontext() if saving.obstacle else saving.layers.checkpointed(()))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(engine.watcher.noticing_hooks())
            trained = [p for p in model.parameters() if p.requires_grad and not engine.context.sharding]
            twins = stack.enter_context(detached_twins(model, trained))  # all: a reversible layer calls backward itself
            yield [twin for twin, own in zip(twins, trained, strict=True) if id(own) in self.sampled]
            self.was_random = before.torch_has_moved()
        engine.objective.begin()
        if traces.stateful:
            engine.note_state(f"{traces.stateful} keeps state from one forward to the next")

    def _pack(self, names: Collection[str]) -> Pack:
        engine, sequences = self.engine, self.sequences
        if not self.is_token_mean:
            inputs = {key: value for key, value in padded(sequences, 0).items() if key != "labels"}
            shape = Shape.of(*inputs["input_ids"].shape)
            return Pack(upload(inputs | {"use_cache": False}, self.device), shape, loss_weight=1.0)
        if "regroup" not in names:
            pack = replace(engine.batcher().padded_pack(sequences), is_micro_batch=True)
        else:
            shares = "share_prefixes" in names and not engine.capabilities.no_sharing
            pack = engine.batcher().laid_out(sequences, [_SHARED * shares * (at == 1) for at in range(len(sequences))])
        return replace(pack, loss_weight=1.0, exact_targets=pack.exact_targets and not engine.watcher.origin.owns_loss)

    def _loss(self, pack: Pack, is_lean: bool) -> tuple[Tensor, Tensor]:
        """The mean, which is compared, and the sum, whose gradient does not vanish in fp16."""
        engine = self.engine
        checked = TokenMean(engine, pack, always_watched=True)
        inputs = dict(pack.inputs)
        loss = checked(engine.call, inputs) if is_lean else engine.objective(engine.call, inputs, pack)[0]
        if checked.problem:
            raise checked.problem
        return loss, loss * pack.targets

    def _hidden_states(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """The backbone's output at the real positions, and a fixed projection of it."""
        assert self.backbone is not None
        outputs: list[Tensor] = []
        with self.backbone.register_forward_hook(lambda module, args, output: outputs.append(output[0])):
            unpadded(self.engine, lambda: self.engine.call(**pack.inputs), watched=False)
        hidden = outputs[0][:, -pack.shape.longest :]
        hidden = hidden[pack.inputs["attention_mask"].to(hidden.device) != 0].float()
        return hidden, (hidden * torch.arange(hidden.numel(), device=hidden.device).view_as(hidden).sin()).sum() / 100


def _sampled_parameters(engine: Engine) -> list[nn.Parameter]:
    """Some from every depth, and some of the foreign modules' own, such as a gate that starts at zero."""
    plain = [p for p in engine.model.parameters() if p.requires_grad and type(p) is nn.Parameter and not p.is_meta]
    plain = [parameter for parameter in plain if parameter.numel() <= _LARGEST_SAMPLED]
    own = {id(p) for module in engine.watcher.origin.foreign for p in module.parameters(recurse=False)}
    step = max(1, len(plain) // _SAMPLED) | 1  # odd, so that it meets both halves of the adapters
    return [parameter for index, parameter in enumerate(plain) if index % step == 0 or id(parameter) in own]
