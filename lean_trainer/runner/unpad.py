"""Removing padding and repeated prefixes inside the backbone's call, where the objective cannot tell.

The wrapper takes the caller's padded batch, runs its layout, and returns hidden states and router logits in the
caller's shape. A model that cannot be packed runs in groups of like length. Calls with a cache pass through.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

from .. import compat
from ..core import Capabilities, Counted, MicroBatch, Origin, Pack, Record, RunContext
from ..modules.forwards import own_forward, swap_forward
from ..modules.parts import find_backbone
from ..modules.trial import DropoutRates
from ..ops.tensors import RandomState
from ..ops.twins import Watch, is_watched, unwatched
from ..plan import Decision, counted
from ..saving import (
    ACTING_HOOK,
    DIFFERS_AT_REAL_SIZE,
    ODD_OUTPUT,
    SHARES_RANDOMNESS,
    Fallback,
    Saving,
    Switch,
    switched_off,
)
from ..sequence.attention import describe_attention
from ..sequence.multimodal import Wrapper
from ..sequence.prefill import CACHE_NAMES, CommonStart, Prefill, empty_cache_of
from ..utils.patch import swap
from .answers import Answers, BackboneChecks
from .batcher import NEFTUNE
from .outputs import has_a_row_for_each_position, joined, marked
from .padded_call import PaddedCall, Part, PassThrough

_SHORTEST_START = 16  # tokens, for which a further call of the model is worth it


@dataclass
class Opening:
    """What the guard allows during one call of an objective, and what the backbones' calls then did."""

    watch: Watch | None = None  # a known objective needs none
    may_change_calls: bool = True
    may_drop_padding: bool = True
    has_unseen_hook: Callable[[], bool] = bool  # whether one has begun to act since the model was probed
    has_changed_calls: bool = False
    has_dropped_padding: bool = False
    has_marked_padding: bool = False  # that was computed, for the watch to follow
    avoided: list[Fallback] = field(default_factory=list)  # found in time, so the result is right
    problems: list[Fallback] = field(default_factory=list)  # found too late

    def allows(self, call: PaddedCall) -> bool:
        if call.has_padding:
            return self.may_change_calls and self.may_drop_padding
        return self.may_change_calls or call.keeps_shape


class Unpad(Saving):
    name = Switch.UNPAD

    def __init__(self, checks: BackboneChecks) -> None:
        self.checks = checks
        self.origin = Origin()
        self.opening: Opening | None = None
        self.is_installed = False

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        self.context, self.origin = context, capabilities.origin
        self.backbone: Any = find_backbone(model)
        self.checks.setup(model, context, capabilities.origin)
        self.wrapper = Wrapper(model, self.backbone)
        self.dropout = DropoutRates(model)
        reasons = (
            None if context.config.unpad else switched_off(self.name),
            context.unsupported or capabilities.stateful or self.origin.needs_stock_batches,
            "torch.compile would compile again for every shape" if context.compiled else None,
            "this optimizer steps during backward, before any check" if context.steps_in_backward else None,
            NEFTUNE if context.noisy_embeddings else None,
            "no decoder that takes token ids was found" if self.backbone is None else None,
        )
        self.obstacle = next(filter(None, reasons), None)

    @contextmanager
    def apply(self, pack: Pack) -> Iterator[None]:
        if isinstance(pack, MicroBatch) and pack.reads_padding:
            pack.record.note("passed through", "the loss reads padded positions")
        if not isinstance(pack, MicroBatch) or pack.reads_padding:
            yield
            return
        with ExitStack() as until_backward_ends:
            forward = _Forward(self, own_forward(self.backbone), pack, until_backward_ends)
            with swap_forward(self.backbone, forward), swap(self, "is_installed", True), self.wrapper.watched():
                yield

    def opened(self, opening: Opening | None) -> AbstractContextManager[None]:
        """Calls are unpadded only with an opening, which the guard gives to an objective that it checks."""
        return swap(self, "opening", opening)

    def status(self, record: Record) -> dict[str, Decision]:
        calls, passed = record.counts["unpadded calls"], record.noted("passed through")
        if not record.counts:
            return {self.name: Decision(True, "if a batch cannot be regrouped")}
        watched = record.counts["watched calls"]
        if watched and not calls:
            return {self.name: Decision(True, "from now on; so far the padding was kept, to watch the objective")}
        if not calls:
            why = "not needed, as the batches are regrouped" if record.counts["packs"] else "the backbone is not called"
            return {self.name: Decision(False, passed[0] if passed else why)}
        before, after = record.counts["padded positions"], record.counts["unpadded positions"]
        text = f"{counted(calls, 'call')} computed {after:,} of {before:,} positions{describe_attention(record)}"
        if watched:
            text += f"; {counted(watched, 'call')} kept the padding at first, to watch the objective"
        return {self.name: Decision(True, text + (f"; others kept their padding, as {passed[0]}" if passed else ""))}


@dataclass
class _Forward:
    saving: Unpad
    stock: Callable[..., Any]
    pack: MicroBatch
    until_backward_ends: ExitStack

    def __call__(self, *args: object, **kwargs: object) -> object:
        opening = self.saving.opening
        if opening is None or (opening.watch is not None and opening.watch.is_paused):
            return self.stock(*args, **kwargs)
        names = list(inspect.signature(type(self.saving.backbone).forward).parameters)[1:]
        named = dict(zip(names, args, strict=False)) | kwargs
        if (prefilled := self._prefilled(named)) is not None:
            return prefilled
        as_it_is = partial(self.stock, *args, **kwargs)
        has_cache = any(named.get(name) is not None for name in CACHE_NAMES)
        with unwatched() as watch:
            if watch is not None:
                watch.require_equal(named)
            if has_cache or named.get("use_cache") or torch.is_inference_mode_enabled():
                return as_it_is()
            call = self._take_apart(named, opening)
        is_first_look = not opening.may_change_calls if call is None else not opening.allows(call)
        if is_first_look:
            return self._first_look(as_it_is, call, opening)
        if call is not None and self.saving.checks.is_foreign() and not self._agrees(as_it_is, call):
            opening.avoided.append(DIFFERS_AT_REAL_SIZE)
        elif call is not None and (outputs := self._unpadded(call, opening, named)) is not None:
            return outputs
        with unwatched():
            return as_it_is()

    def _agrees(self, as_it_is: Callable[[], Any], call: PaddedCall) -> bool:
        def stock() -> Tensor:
            hidden = as_it_is()[0].flatten(0, 1)
            return hidden[~call.is_padding.to(hidden.device)]

        def lean() -> Tensor:
            hidden = torch.cat([self._run(part, call.probe)[0].flatten(0, 1) for part in call.parts])
            return hidden[call.places[~call.is_padding].to(hidden.device)]

        with unwatched(), self.saving.opened(None):
            return self.saving.checks.agrees((*call.shape, call.computed), stock, lean)

    def _hiding_the_layers(self) -> AbstractContextManager[object]:
        """A hook may hand the objective a tensor from inside the model, which unpadding gives another shape."""
        return unwatched(private=bool(self.saving.origin.foreign or self.saving.origin.hooked))

    def _first_look(self, as_it_is: Callable[[], Any], call: PaddedCall | None, opening: Opening) -> object:
        """Run the stock call, and let the watch find out whether the objective could tell it from an unpadded one."""
        assert opening.watch is not None
        randomness = RandomState(self.saving.context.device)
        with self._hiding_the_layers():
            outputs = as_it_is()
        with unwatched():
            if call is not None and not has_a_row_for_each_position(outputs, call.shape):
                opening.avoided.append(ODD_OUTPUT)
                return outputs
            may_share = self.pack.may_share and not self.saving.dropout.is_active()
            if self.saving.context.sharding and may_share and randomness.torch_has_moved():
                opening.avoided.append(SHARES_RANDOMNESS)  # later, one rank could not repeat a call by itself
            if call is not None:
                self.pack.record.counts["watched calls"] += 1
                opening.has_marked_padding |= call.has_padding
            return marked(outputs, call, opening.watch, self.until_backward_ends)

    def _unpadded(self, call: PaddedCall, opening: Opening, named: dict[str, object]) -> ModelOutput | None:
        """None if the parts have shown that the call has to run as it is."""
        saving = self.saving
        needs_own_draws = call.shared and opening.watch is not None and not isinstance(self.pack, Counted)
        randomness = RandomState(call.device) if needs_own_draws else None
        with self._hiding_the_layers():
            results = [self._run(part, call.probe) for part in call.parts]
        with unwatched():
            if not all(map(has_a_row_for_each_position, results, (part.shape for part in call.parts))):
                if saving.context.sharding:
                    raise ODD_OUTPUT
                opening.avoided.append(ODD_OUTPUT)
                return None
            found = [ACTING_HOOK] if opening.has_unseen_hook() else []
            found += [SHARES_RANDOMNESS] if randomness is not None and randomness.torch_has_moved() else []
            if found and not saving.context.sharding:  # sharded ranks must gather their weights equally often
                opening.avoided += found
                return None
            opening.problems += found
            opening.has_changed_calls = True
            opening.has_dropped_padding |= call.has_padding
            call.count()
            wants_cache = named.get("use_cache") is None and getattr(saving.backbone.config, "use_cache", False)
            return joined(results, call, opening.watch, wants_cache)

    def _prefilled(self, named: dict[str, Any]) -> ModelOutput | None:
        """The first call of a generation, in which each distinct prompt is computed once."""
        saving, cache = self.saving, empty_cache_of(named)
        if cache is None or not self.pack.may_share or saving.dropout.is_active():
            return None
        if is_watched() or saving.origin.foreign or saving.context.sharding or named.get("return_dict") is False:
            return None
        prefill = Prefill(named)
        distinct = prefill.distinct_rows()
        start = CommonStart(distinct, cache, saving.backbone.config)
        if not prefill.repeats and start.length < _SHORTEST_START:
            return None
        probe, counts = self._probe(), self.pack.record.counts
        if probe.found.no_splitting or not probe.prefills_once():
            return None
        counts["positions not prefilled"] += prefill.repeats * prefill.width
        if start.length < _SHORTEST_START or not probe.prefills_a_common_start():
            return prefill.repeated(self.stock(**distinct), cache)
        counts["positions not prefilled"] += (start.rows - 1) * start.length
        return prefill.repeated(start.run(self.stock), cache)

    def _probe(self) -> Answers:
        with self.saving.opened(None):
            return self.saving.checks.probed(partial(self.stock, use_cache=False))

    def _take_apart(self, named: dict[str, object], opening: Opening) -> PaddedCall | None:
        try:
            return self._padded_call(named, opening)
        except PassThrough as reason:
            self.pack.record.note("passed through", str(reason))
            return None

    def _padded_call(self, named: dict[str, object], opening: Opening) -> PaddedCall:
        saving, pack = self.saving, self.pack
        if saving.checks.has_new_code():
            raise PassThrough("the objective adds a hook or a forward of its own for the call")
        if saving.context.sharding and saving.checks.is_foreign():
            raise PassThrough("one sharded rank cannot compare foreign code with the stock way by itself")
        if not isinstance(pack, Counted) and saving.dropout.is_active():  # the loss may compare two draws
            pack.record.note("no sharing", "dropout is active, and each sequence gets its own masks")
            pack = replace(pack, may_share=False)
        probe = self._probe()
        if opening.has_unseen_hook():
            raise PassThrough(ACTING_HOOK.reason)
        if probe.attention.mixers.all and torch.is_grad_enabled() and _recomputes_by_itself(saving.backbone):
            raise PassThrough("a recompute that is not ours would run the mixers without their layout")
        outer = None if saving.origin.foreign else saving.wrapper.call
        return PaddedCall(named, probe, saving.context, pack, outer)

    def _run(self, part: Part, probe: Answers) -> ModelOutput:
        if part.layout is None:
            return self.stock(**part.inputs)
        if torch.is_grad_enabled():  # for a recompute that is the model's own
            self.until_backward_ends.enter_context(probe.attention.redirected(part.layout))
        with probe.attention.running(part.layout, self.pack.record):
            return self.stock(**part.inputs)


def _recomputes_by_itself(backbone: nn.Module) -> bool:
    layers = [each for each in backbone.modules() if isinstance(each, GradientCheckpointingLayer)]
    functions = [getattr(each, compat.CHECKPOINT_FUNCTION) for each in layers if each.gradient_checkpointing]
    return not all(getattr(function, "carries_layout", False) for function in functions)
