"""The audit: a few short real sequences, in train mode with dropout off, with the savings and without.

It compares the losses and a sample of the gradients. Since it runs on the user's own device, it also checks the fused
layers and kernels there. A mismatch switches off the savings at fault, and no others.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core import Pack, Shape
from ..packing.sequences import TokenSequence, padded, to_host
from ..utils.distributed import all_agree, gather
from ..utils.fallback import Fallback
from ..utils.model import find_backbone, input_vocab
from ..utils.precision import narrowest_dtype, rounds_like_half
from ..utils.probing import detached_twins, switch_off_dropout, trial, trial_ids
from ..utils.state import RandomState
from ..utils.system import is_out_of_memory
from ..utils.transfer import upload
from .engine import Engine
from .guard import TokenMean, unpadded

_LENGTHS, _SHARED = (13, 10, 7), 4
_SAMPLED, _LARGEST_SAMPLED = 12, 1 << 22  # parameters, and the elements of one
_NOT_OF_LAYERS = ("checkpointing", "regroup", "unpad", "share_prefixes")


def is_due(engine: Engine) -> bool:
    """Known code is audited once. Foreign code is audited again at steps 2, 4, 8 and so on. All ranks agree."""
    step = engine.steps + 1
    again = step & (step - 1) == 0 and any(gather([bool(engine.watcher.origin.foreign)], engine.context.device)[0])
    return engine.context.config.audit and not engine.context.unsupported and (engine.is_unaudited or again)


def audit(engine: Engine, batches: Sequence[Any]) -> None:
    """All ranks call this together, and reach the same verdict."""
    comparison, engine.is_unaudited = _Comparison(engine, _sample(engine.model, batches)), False
    if not comparison.start():
        return
    engine.audits += 1
    on = list(dict.fromkeys(each.name for each in engine.savings.all if each.name not in _NOT_OF_LAYERS))
    regroups = engine.counts_targets(batches) and not engine.savings.why_off("regroup")
    if all_agree(regroups, engine.context.device):
        comparison.blame([*on, "regroup", "share_prefixes"])
    if comparison.is_token_mean and engine.probe is None:  # the objective has turned out to be the user's
        audit(engine, batches)
        return
    stays_whole = not regroups or any(set(batch) - {"input_ids", "attention_mask", "labels"} for batch in batches)
    if not all_agree(not stays_whole and not engine.savings.why_off("regroup"), engine.context.device):
        comparison.blame([*on, "unpad", "share_prefixes"])


def _sample(model: nn.Module, batches: Sequence[Any]) -> list[TokenSequence]:
    """The ends of real sequences, where the labels are, in fixed lengths. The second begins as the first does."""
    rows: list[np.ndarray] = []
    usable = [
        batch for batch in batches if isinstance(batch, Mapping) and getattr(batch.get("input_ids"), "ndim", 0) == 2
    ]
    for host in to_host(usable[: len(_LENGTHS)]) if usable else ():
        ids, mask = host["input_ids"], host.get("attention_mask")
        rows += (
            list(ids)
            if mask is None or mask.shape != ids.shape
            else [row[real != 0] for row, real in zip(ids, mask, strict=True)]
        )
    vocab, made_up = input_vocab(model) or 0, trial_ids(model, sum(_LENGTHS)).numpy()
    pad = getattr(getattr(model, "config", None), "pad_token_id", None)
    rows = [kept for row in rows if len(kept := row[(row >= 0) & (row < vocab) & (row != pad)])]
    rows += np.split(made_up, np.cumsum(_LENGTHS[:-1]))
    ends = [np.append(made_up, row)[-length:] for row, length in zip(rows, _LENGTHS, strict=False)]
    ends[1][:_SHARED] = ends[0][:_SHARED]
    return [TokenSequence(ids, ids) for ids in ends]


class _Comparison:
    def __init__(self, engine: Engine, sequences: list[TokenSequence]) -> None:
        self.engine, self.sequences, self.device = engine, sequences, engine.context.device
        self.backbone, self.training = find_backbone(engine.model), True
        self.is_token_mean = engine.probe is not None
        self.sampled = set(map(id, _sampled_parameters(engine)))

    def start(self) -> bool:
        """Run the stock way. False if the model cannot run on token ids alone."""
        engine, before = self.engine, RandomState(self.device)
        if not self.is_token_mean and self.backbone is None:
            return False
        self.expected = self._run(())
        if not all_agree(not self.is_random or bool(engine.watcher.origin.foreign), self.device):
            self.training = False  # known code with randomness that is not a dropout rate
            self.expected = self._run(())
        before.restore()
        dtype = engine.context.autocast or narrowest_dtype(engine.model, self.device)
        is_half = rounds_like_half(min(dtype, engine.capabilities.dtype, key=lambda each: each.itemsize), self.device)
        # In half precision a flipped choice of expert is ordinary rounding, so only a gross error shows.
        self.bounds = (0.1, 0.5) if is_half else (1e-4, 2e-3)
        return all_agree(
            isinstance(self.expected, list) and all(each.isfinite().all() for each in self.expected), self.device
        )

    def blame(self, names: list[str]) -> None:
        """If these savings together give another result, switch off each one that does so alone."""
        names = [name for name in names if not self.engine.savings.why_off(name)]
        if not names or (problem := self._problem(names)) is None:
            return
        if problem.savings == ("token mean",):
            self.engine.fall_back(problem)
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

    def _problem(self, names: Collection[str]) -> Fallback | None:
        got = self._run(names)
        if isinstance(got, list):
            pairs = zip(got, self.expected, strict=True)  # type: ignore[arg-type]
            errors = [float(((a - b).norm() / b.norm().clamp(min=1e-20)).nan_to_num(torch.inf)) for a, b in pairs]
            is_close = all(error <= bound for error, bound in zip(errors, self.bounds, strict=False))
            text = f"in the audit at step {self.engine.steps + 1} it changed the result by {max(errors):.1%}"
            got = None if is_close else Fallback((), text)  # type: ignore[assignment]
        extra_terms, others = gather([getattr(got, "savings", ()) == ("token mean",), got is not None], self.device)
        if any(extra_terms):
            return Fallback(("token mean",), "the model's loss is more than a mean over tokens")
        return got or (Fallback((), "the audit found a difference on another rank") if any(others) else None)  # type: ignore[return-value]

    def _run(self, names: Collection[str]) -> list[Tensor] | Fallback:
        """The loss or the hidden states, and the sampled gradients, with exactly these savings on."""
        engine, model, layers = self.engine, self.engine.model, self.engine.savings["checkpointing"]
        before = RandomState(self.device)
        with trial(model, self.device, self.training, engine.watcher.origin.foreign) as traces, ExitStack() as stack:
            switch_off_dropout(model)
            stack.enter_context(nullcontext() if layers.obstacle else layers.layers.checkpointed(()))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(engine.watcher.noticing_hooks())
            trained = [p for p in model.parameters() if p.requires_grad and not engine.context.sharding]
            everyone = stack.enter_context(detached_twins(model, trained))  # a reversible layer calls backward itself
            twins = [twin for twin, own in zip(everyone, trained, strict=True) if id(own) in self.sampled]
            pack = self._pack(names)
            stack.enter_context(engine.savings.apply(pack, only=names))
            try:
                value, total = self._measure(pack, bool(names))
                gradients = (
                    torch.autograd.grad(total, twins, allow_unused=True, materialize_grads=True)
                    if twins and total.requires_grad
                    else ()
                )
                result: Any = [
                    value.detach().float(),
                    *([torch.cat([each.flatten().float().to(self.device) for each in gradients])] if gradients else []),
                ]
            except Fallback as fallback:
                result = fallback
            except Exception as error:  # a model refuses what it does not support in any way it likes
                if is_out_of_memory(error):
                    raise
                result = Fallback((), f"in the audit it raised {type(error).__name__}: {error}")
            self.is_random = before.torch_has_moved()
            engine.objective.begin()
            for unpad in engine.unpadders():
                unpad.gradients_at_padding.clear()
        if traces.stateful and not engine.capabilities.stateful:
            engine.capabilities = replace(
                engine.capabilities, stateful=f"{traces.stateful} keeps state from one forward to the next"
            )
            engine.savings.setup(engine.context, engine.capabilities)
        return result

    def _pack(self, names: Collection[str]) -> Pack:
        found, sequences = self.engine.capabilities, self.sequences
        if self.is_token_mean:
            sequences = [replace(each, targets=len(each) - (not found.counting.first)) for each in sequences]
            batcher = self.engine.batcher()
            if "regroup" not in names:
                pack = replace(batcher.padded_pack(sequences), is_micro_batch=True)
            else:
                pack = batcher.laid_out(
                    sequences, [0, _SHARED, 0] if "share_prefixes" in names and not found.no_sharing else None
                )
            return replace(
                pack,
                loss_weight=1.0,
                exact_targets=False if self.engine.watcher.origin.owns_loss else pack.exact_targets,
            )
        inputs = padded(sequences, 0)
        inputs = {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"], "use_cache": False}
        return Pack(upload(inputs, self.device), Shape.of(len(sequences), _LENGTHS[0]), loss_weight=1.0)

    def _measure(self, pack: Pack, is_lean: bool) -> tuple[Tensor, Tensor]:
        """What is compared, and the number whose gradient is."""
        engine = self.engine
        if self.is_token_mean:
            objective = TokenMean(engine, pack, always_watched=is_lean)
            loss = (
                objective(engine.call, dict(pack.inputs))
                if is_lean
                else engine.objective(engine.call, dict(pack.inputs), pack)[0]
            )
            if objective.problem:
                raise objective.problem
            return loss, loss * pack.targets  # the sum, whose gradient does not vanish in fp16
        assert self.backbone is not None
        outputs: list[Tensor] = []
        with self.backbone.register_forward_hook(lambda module, args, output: outputs.append(output[0])):
            unpadded(engine, lambda: engine.call(**pack.inputs), watched=False)
        hidden = outputs[0][:, -_LENGTHS[0] :]
        hidden = hidden[pack.inputs["attention_mask"].to(hidden.device) != 0].float()
        return hidden, (hidden * torch.arange(hidden.numel(), device=hidden.device).view_as(hidden).sin()).sum() / 100


def _sampled_parameters(engine: Engine) -> list[nn.Parameter]:
    """Some from every depth, and some of the foreign modules' own, such as a gate that starts at zero."""
    plain = [p for p in engine.model.parameters() if p.requires_grad and type(p) is nn.Parameter and not p.is_meta]
    plain = [parameter for parameter in plain if parameter.numel() <= _LARGEST_SAMPLED]
    own = {id(p) for module in engine.watcher.origin.foreign for p in module.parameters(recurse=False)}
    step = max(1, len(plain) // _SAMPLED) | 1  # odd, so that it meets both halves of the adapters
    return [parameter for index, parameter in enumerate(plain) if index % step == 0 or id(parameter) in own]
