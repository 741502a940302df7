"""Removing padding and repeated prefixes inside the backbone's call, where the objective cannot tell.

The wrapper takes the caller's padded batch, runs its layout, and returns hidden states and router logits in the
caller's shape. A model that cannot be packed runs in groups of like length. Calls with a cache pass through.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

from .. import compat
from ..core import SPLIT_SEQUENCES, Capabilities, Counted, Layout, MicroBatch, Origin, RunContext
from ..modules.parts import find_backbone
from ..modules.trial import DropoutRates
from ..ops.tensors import RandomState
from ..ops.twins import Watch, is_watched, unwatched
from ..plan import counted, listed
from ..probes.backbone import Probe
from ..probes.unpadding import BackboneChecks
from ..saving import (
    ACTING_HOOK,
    DIFFERS_AT_REAL_SIZE,
    ODD_OUTPUT,
    SHARES_RANDOMNESS,
    Counts,
    Decision,
    Fallback,
    Idle,
    Record,
    Saving,
    Switch,
    first_reason,
    switched_off,
)
from ..sequence.attention import describe_attention
from ..sequence.layout import upload_with
from ..sequence.multimodal import Wrapper, as_text
from ..sequence.prefill import CACHE_NAMES, CommonStart, Prefill, empty_cache_of, shared_length, with_start_once
from ..sequence.trunk import Tree, Trunk
from .batcher import NEFTUNE
from .outputs import has_a_row_for_each_position, joined, marked
from .padded_call import Allowed, PaddedCall, Part, PassThrough
from .prefixes import KeptPrefixes, state_of, weights_of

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
    """The runner hands a backbone's calls to `Unpadding` while this is on."""

    name = Switch.UNPAD

    def __init__(self) -> None:
        self.checks = BackboneChecks()
        self.origin = Origin()

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        self.context, self.origin = context, capabilities.origin
        self.backbone: Any = find_backbone(model)
        self.checks.setup(model, context, capabilities.origin)
        self.wrapper = Wrapper(model, self.backbone)
        self.dropout = DropoutRates(model)
        why_stock = context.unsupported or capabilities.stateful or self.origin.needs_stock_batches
        self.obstacle = first_reason(
            (not context.config.unpad, switched_off(self.name)),
            (why_stock, why_stock),
            (context.ranks_per_sequence > 1, SPLIT_SEQUENCES),
            (context.compiled, "torch.compile would compile again for every shape"),
            (context.steps_in_backward, "this optimizer steps during backward, before any check"),
            (context.noisy_embeddings, NEFTUNE),
            (self.backbone is None, "no decoder that takes token ids was found"),
        )

    def with_its_padding(self, stock: Callable[..., Any], /, **named: Any) -> Any:
        """A call whose every position is read. Only the tokens with which all its rows begin are computed once."""
        is_plain = not (self.origin.foreign or self.context.sharding or self.dropout.is_active())
        if self.is_on and is_plain and not torch.is_grad_enabled():
            length = shared_length(named, self.backbone.config)
            if (
                length >= _SHORTEST_START
                and self.checks.probed(partial(stock, use_cache=False)).continues_a_common_start()
            ):
                return with_start_once(self.backbone, stock, named, length)
        return stock(**named)

    def status(self, counts: Counts) -> dict[str, Decision]:
        calls, watched, why_padded = counts.unpadded_calls, counts.watched_calls, listed(counts.why_padded)
        if not counts.runs:
            return {self.name: Decision(True, "if a batch cannot be regrouped")}
        if watched and not calls:
            return {self.name: Decision(True, "from now on; so far the padding was kept, to watch the objective")}
        if not calls:
            why = Idle("not needed, as the batches are regrouped") if counts.packs else "the backbone is not called"
            return {self.name: Decision(False, why_padded or why)}
        before, after = counts.positions_before_unpadding, counts.positions_after_unpadding
        text = f"{counted(calls, 'call')} computed {after:,} of {before:,} positions{describe_attention(counts)}"
        if watched:
            text += f"; {counted(watched, 'call')} kept the padding at first, to watch the objective"
        if why_padded:
            text += f"; others kept their padding, as {why_padded}"
        return {self.name: Decision(True, text)}


@dataclass
class Unpadding:
    """A call of the backbone on a micro-batch. `stock` is its own forward."""

    saving: Unpad
    stock: Callable[..., Any]
    pack: MicroBatch
    opening: Opening
    record: Record
    may_share: bool
    until_backward_ends: ExitStack
    prefixes: KeptPrefixes | None = None
    for_trunk: Callable[..., Any] | None = None  # the forward for a trunk of the shape that it is given first

    def __call__(self, *args: object, **kwargs: object) -> object:
        if self.opening.watch is not None and self.opening.watch.is_paused:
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
            call = self._take_apart(named)
        is_first_look = not self.opening.may_change_calls if call is None else not self.opening.allows(call)
        if is_first_look:
            return self._first_look(as_it_is, call)
        if call is not None and self.saving.checks.is_foreign() and not self._agrees(as_it_is, call):
            self.opening.avoided.append(DIFFERS_AT_REAL_SIZE)
        elif call is not None and (outputs := self._unpadded(call, named)) is not None:
            return outputs
        with unwatched():
            return as_it_is()

    def _agrees(self, as_it_is: Callable[[], Any], call: PaddedCall) -> bool:
        def stock() -> Tensor:
            hidden = as_it_is()[0].flatten(0, 1)
            return hidden[~call.is_padding.to(hidden.device)]

        def lean() -> Tensor:
            hidden = torch.cat([self._run(part, call)[0].flatten(0, 1) for part in call.parts])
            return hidden[call.places[~call.is_padding].to(hidden.device)]

        with unwatched():
            return self.saving.checks.agrees((*call.shape, call.computed), stock, lean)

    def _hiding_the_layers(self) -> AbstractContextManager[object]:
        """A hook may hand the objective a tensor from inside the model, which unpadding gives another shape."""
        return unwatched(private=bool(self.saving.origin.foreign or self.saving.origin.hooked))

    def _first_look(self, as_it_is: Callable[[], Any], call: PaddedCall | None) -> object:
        """Run the stock call, and let the watch find out whether the objective could tell it from an unpadded one."""
        assert self.opening.watch is not None
        randomness = RandomState(self.saving.context.device)
        with self._hiding_the_layers():
            outputs = as_it_is()
        with unwatched():
            if call is not None and not has_a_row_for_each_position(outputs, call.shape):
                self.opening.avoided.append(ODD_OUTPUT)
                return outputs
            may_share = self.may_share and not self.saving.dropout.is_active()
            if self.saving.context.sharding and may_share and randomness.torch_has_moved():
                self.opening.avoided.append(SHARES_RANDOMNESS)  # later, one rank could not repeat a call by itself
            if call is not None:
                self.record.counts.watched_calls += 1
                self.opening.has_marked_padding |= call.has_padding
            return marked(outputs, call, self.opening.watch, self.until_backward_ends)

    def _unpadded(self, call: PaddedCall, named: dict[str, object]) -> ModelOutput | None:
        """None if the parts have shown that the call has to run as it is."""
        saving = self.saving
        shares = call.shared or call.sequences
        needs_own_draws = shares and self.opening.watch is not None and not isinstance(self.pack, Counted)
        randomness = RandomState(call.device) if needs_own_draws else None
        with self._hiding_the_layers():
            results = [self._run(part, call) for part in call.parts]
        with unwatched():
            if not all(map(has_a_row_for_each_position, results, (part.shape for part in call.parts))):
                if saving.context.sharding:
                    raise ODD_OUTPUT
                self.opening.avoided.append(ODD_OUTPUT)
                return None
            found = [ACTING_HOOK] if self.opening.has_unseen_hook() else []
            if randomness is not None and randomness.torch_has_moved():
                found.append(SHARES_RANDOMNESS)
            if found and not saving.context.sharding:  # sharded ranks must gather their weights equally often
                self.opening.avoided += found
                return None
            self.opening.problems += found
            self.opening.has_changed_calls = True
            self.opening.has_dropped_padding |= call.has_padding
            call.count()
            wants_cache = named.get("use_cache") is None and getattr(saving.backbone.config, "use_cache", False)
            return joined(results, call, self.opening.watch, wants_cache)

    def _prefilled(self, named: dict[str, Any]) -> ModelOutput | None:
        """The first call of a generation, in which each distinct prompt is computed once."""
        saving, cache = self.saving, empty_cache_of(named)
        if cache is None or not self.may_share or saving.dropout.is_active():
            return None
        if is_watched() or saving.origin.foreign or saving.context.sharding or named.get("return_dict") is False:
            return None
        prefill = Prefill(named)
        distinct = prefill.distinct_rows()
        start = CommonStart(distinct, cache, saving.backbone.config)
        if not prefill.repeats and start.length < _SHORTEST_START:
            return None
        probe, counts = self._probe(), self.record.counts
        if probe.found.no_splitting or not probe.prefills_once():
            return None
        counts.prefills_saved += prefill.repeats * prefill.width
        if start.length < _SHORTEST_START or not probe.prefills_a_common_start():
            return prefill.repeated(self.stock(**distinct), cache)
        counts.prefills_saved += (start.rows - 1) * start.length
        return prefill.repeated(start.run(self.stock), cache)

    def _probe(self) -> Probe:
        return self.saving.checks.probed(partial(self.stock, use_cache=False))

    def _take_apart(self, named: dict[str, object]) -> PaddedCall | None:
        try:
            return self._padded_call(named)
        except PassThrough as reason:
            self.record.keep_padding(str(reason))
            return None

    def _padded_call(self, named: dict[str, object]) -> PaddedCall:
        saving, pack, may_share = self.saving, self.pack, self.may_share
        if saving.checks.has_new_code():
            raise PassThrough("the objective adds a hook or a forward of its own for the call")
        if saving.context.sharding and saving.checks.is_foreign():
            raise PassThrough("one sharded rank cannot compare foreign code with the stock way by itself")
        if not isinstance(pack, Counted) and saving.dropout.is_active():  # the loss may compare two draws
            self.record.counts.why_not_shared.add("dropout is active, and each sequence gets its own masks")
            may_share = False
        probe = self._probe()
        if self.opening.has_unseen_hook():
            raise PassThrough(ACTING_HOOK.reason)
        if probe.attention.mixers.all and torch.is_grad_enabled() and _recomputes_by_itself(saving.backbone):
            raise PassThrough("a recompute that is not ours would run the mixers without their layout")
        outer = None if saving.origin.foreign else saving.wrapper.call
        if outer is not None and saving.checks.wrapper_is_plain and self.prefixes and self.prefixes.tree is not None:
            named = as_text(outer, named) or named
        may = Allowed(may_share, not saving.context.sharding, outer, partial(self._kept_lengths, probe))
        return PaddedCall(named, probe, pack, self.record, may)

    def _kept_lengths(self, probe: Probe, sequences: Sequence[np.ndarray]) -> list[int]:
        if self.prefixes is not None and not (self.saving.origin.foreign or self.saving.context.sharding):
            lengths = self.prefixes.kept_lengths(sequences)
            if any(lengths) and probe.keeps_prefixes():
                return lengths
        return [0] * len(sequences)

    def _run(self, part: Part, call: PaddedCall) -> ModelOutput:
        trunk = self._trunk(call) if part.sequences else None
        if not part.is_idle:
            return self._run_with(trunk, part, call)
        kept = call.kept
        with torch.no_grad():
            outputs = self._run_with(trunk, part, call)
        self.record.counts.positions_without_backward += math.prod(part.shape) - (call.kept - kept)
        outputs[0].requires_grad_()  # so that a loss of such rows alone still has a backward
        return outputs

    def _run_with(self, trunk: Trunk | None, part: Part, call: PaddedCall) -> ModelOutput:
        if part.layout is None:
            return self.stock(**part.inputs)
        if trunk is None or part.sequences is None or self.prefixes is None:
            return self._on_layout(self.stock, call.probe, part.layout, part.inputs)
        outputs, kept = trunk.run(partial(self._from_ids, self.stock, call), part.layout, part.sequences)
        call.kept += kept
        self.prefixes.sequences += len(part.sequences) * torch.is_grad_enabled()
        self.record.most_summed = max(self.record.most_summed, self.prefixes.sequences)
        return outputs

    def _trunk(self, call: PaddedCall) -> Trunk | None:
        prefixes, for_trunk = self.prefixes, self.for_trunk
        assert prefixes is not None and for_trunk is not None

        def build(tree: Tree) -> Trunk:
            forward = partial(for_trunk, call.probe.attention.shape_of(tree.layout, call.device))
            trunk = Trunk(tree, partial(self._from_ids, forward, call), call.device)
            if self.opening.watch is not None:
                trunk.replaceable = weights_of(self.saving.backbone)
            call.kept -= tree.layout.tokens
            return trunk

        options = {name: value for name, value in call.inputs.items() if isinstance(value, bool) and value}
        return prefixes.trunk_for([options, *state_of(self.saving.backbone, self.opening.watch is None)], build)

    def _from_ids(
        self, forward: Callable[..., Any], call: PaddedCall, layout: Layout, ids: dict[str, np.ndarray]
    ) -> ModelOutput:
        inputs = upload_with(layout, ids | call.probe.attention.inputs(layout), call.device)
        return self._on_layout(forward, call.probe, layout, call.inputs | inputs | {"use_cache": False})

    def _on_layout(self, forward: Callable[..., Any], probe: Probe, layout: Layout, inputs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():  # for a recompute that is the model's own
            self.until_backward_ends.enter_context(probe.attention.redirected(layout))
        with probe.attention.running(layout, self.record):
            return forward(**inputs)


def _recomputes_by_itself(backbone: nn.Module) -> bool:
    layers = [each for each in backbone.modules() if isinstance(each, GradientCheckpointingLayer)]
    functions = [getattr(each, compat.CHECKPOINT_FUNCTION) for each in layers if each.gradient_checkpointing]
    return not all(getattr(function, "carries_layout", False) for function in functions)
