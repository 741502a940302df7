"""Removing padding and repeated prefixes inside the backbone's call, where the objective cannot tell.

The wrapper takes the caller's padded batch, runs its layout, and returns hidden states and router logits in the
caller's shape. A model that cannot be packed runs in groups of like length. Calls with a cache pass through.

What stands at a padded position
    A real token's output does, as a placeholder. A loss that masks its padding never notices. One that reads it is
    caught by value, through the twins of `utils/twins.py`, and by gradient, and the step is then run the stock way.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

from ..core import Capabilities, Counted, MicroBatch, Origin, Pack, Record, RunContext, Saving, switched_off
from ..plan import Decision, counted
from ..utils import compat
from ..utils.autograd import Context
from ..utils.fallback import Fallback, Switch
from ..utils.model import find_backbone
from ..utils.patch import own_forward, swap, swap_forward
from ..utils.probing import DropoutRates
from ..utils.state import RandomState
from ..utils.twins import Watch, is_watched, unwatched
from ..utils.walk import all_modules
from .answers import Answers, BackboneChecks
from .attention import describe_attention
from .common_start import CommonStart
from .embedded import Wrapper
from .padded_call import PaddedCall, Part, PassThrough
from .prefill import CACHE_NAMES, Prefill, empty_cache_of
from .savings import NEFTUNE

_SHORTEST_START = 16  # tokens, for which a further call of the model is worth it


class Unpad(Saving):
    name = Switch.UNPAD

    def __init__(self, checks: BackboneChecks) -> None:
        self.checks = checks
        self.origin = Origin()
        self.calls = 0  # that it has changed
        self.random_calls = 0  # in which sequences shared tokens, and so random numbers
        self.is_open = False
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

    def opened(self) -> AbstractContextManager[None]:
        """Calls are unpadded only inside this context, which the guard opens around an objective that it checks."""
        return swap(self, "is_open", True)

    def status(self, record: Record) -> dict[str, Decision]:
        calls, passed = record.counts["unpadded calls"], record.noted("passed through")
        if not record.counts:
            return {self.name: Decision(True, "if a batch cannot be regrouped")}
        if not calls:
            why = "not needed, as the batches are regrouped" if record.counts["packs"] else "the backbone is not called"
            return {self.name: Decision(False, passed[0] if passed else why)}
        before, after = record.counts["padded positions"], record.counts["unpadded positions"]
        text = f"{counted(calls, 'call')} computed {after:,} of {before:,} positions{describe_attention(record)}"
        return {self.name: Decision(True, text + (f"; others kept their padding, as {passed[0]}" if passed else ""))}


class _NoCache:
    """Stands for the key-value cache that the config asked for and the caller did not. Any use of it raises."""

    __slots__ = ()


@dataclass
class _Forward:
    saving: Unpad
    stock: Callable[..., Any]
    pack: MicroBatch
    until_backward_ends: ExitStack

    def __call__(self, *args: object, **kwargs: object) -> object:
        saving = self.saving
        names = list(inspect.signature(type(saving.backbone).forward).parameters)[1:]
        named = dict(zip(names, args, strict=False)) | kwargs
        if saving.is_open and (prefilled := self._prefilled(named)) is not None:
            return prefilled
        has_cache = any(named.get(name) is not None for name in CACHE_NAMES)
        if not saving.is_open or has_cache or named.get("use_cache") or torch.is_inference_mode_enabled():
            return self.stock(*args, **kwargs)
        with unwatched() as watch:
            if watch is not None:
                watch.require_equal(named)
            try:
                call = self._take_apart(named)
            except PassThrough as reason:
                self.pack.record.note("passed through", str(reason))
                return self.stock(*args, **kwargs)
        saving.calls += 1
        randomness = RandomState(call.device) if call.shares and watch is not None else None
        is_foreign = bool(saving.origin.foreign or saving.origin.hooked)
        with unwatched(private=is_foreign):  # a hook may hand the objective a tensor in our layout
            results = [self._run(part, call.probe) for part in call.parts]
        with unwatched() as watch:
            if randomness is not None and not isinstance(self.pack, Counted) and randomness.torch_has_moved():
                saving.random_calls += 1
            return self._restore(results, call, watch, named)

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
        with swap(self.saving, "is_open", False):
            return self.saving.checks.probed(partial(self.stock, use_cache=False))

    def _take_apart(self, named: dict[str, object]) -> PaddedCall:
        saving, pack = self.saving, self.pack
        if saving.checks.has_new_code():
            raise PassThrough("the objective adds a hook or a forward of its own for the call")
        if not isinstance(pack, Counted) and saving.dropout.is_active():  # the loss may compare two draws
            pack.record.note("no sharing", "dropout is active, and each sequence gets its own masks")
            pack = replace(pack, may_share=False)
        probe = self._probe()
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

    def _restore(
        self, results: list[ModelOutput], call: PaddedCall, watch: Watch | None, named: dict[str, object]
    ) -> ModelOutput:
        """The parts' outputs as one, in the caller's shape."""
        joiner = _Joiner(call, watch)
        outputs = type(results[0])(**{name: joiner.join([each[name] for each in results]) for name in results[0]})
        wants_cache = named.get("use_cache") is None and getattr(self.saving.backbone.config, "use_cache", False)
        for name in ("cache", "past_key_values") if wants_cache and watch is not None else ():
            if name in getattr(outputs, "__dataclass_fields__", ()):
                setattr(outputs, name, _NoCache())
        return outputs


def _recomputes_by_itself(backbone: nn.Module) -> bool:
    layers = [each for each in all_modules(backbone) if isinstance(each, GradientCheckpointingLayer)]
    functions = [getattr(each, compat.CHECKPOINT_FUNCTION) for each in layers if each.gradient_checkpointing]
    return not all(getattr(function, "carries_layout", False) for function in functions)


@dataclass
class _Joiner:
    """The first tensor that it joins is the last hidden state. The others are copies that lie off the path to that."""

    call: PaddedCall
    watch: Watch | None
    joined: dict[int, Tensor] = field(default_factory=dict)  # by the id of the first part's tensor

    def join(self, values: Sequence[Any]) -> object:
        if isinstance(values[0], tuple | list):
            return type(values[0])(self.join(each) for each in zip(*values, strict=True))
        if not isinstance(values[0], Tensor):
            return values[0]
        if id(values[0]) not in self.joined:
            tensor = self._scattered(values)
            if self.watch is not None and self.joined:
                self.watch.off_path.add(tensor.untyped_storage())
            self.joined[id(values[0])] = tensor
        return self.joined[id(values[0])]

    def _scattered(self, values: Sequence[Tensor]) -> Tensor:
        call, watch = self.call, self.watch
        is_flat = values[0].shape[:2] != call.parts[0].shape  # as router logits are
        if not is_flat:
            values = [value.flatten(0, 1) for value in values]
        if [value.shape[:1] for value in values] != [(math.prod(part.shape),) for part in call.parts]:
            raise Fallback((Switch.UNPAD,), "an output of the backbone does not have one row for each position")
        rows = values[0] if len(values) == 1 else torch.cat(list(values))
        flags = None if watch is None else watch.gradients  # a known objective needs no check
        tensor = _Scatter.apply(rows, call.places.to(rows.device), call.is_padding.to(rows.device), flags)
        if watch is not None and call.has_padding:
            padding = call.is_padding.to(rows.device).view(-1, *[1] * (rows.ndim - 1))
            watch.set_twin(tensor, torch.where(padding, _other_values(tensor.detach()), tensor.detach()))
        return tensor if is_flat else tensor.view(*call.shape, *rows.shape[1:])


def _other_values(tensor: Tensor) -> Tensor:
    """Unlike the placeholders in direction and in size, so that a maximum or a comparison notices them too."""
    return tensor.roll(1, -1) * -3 + 1


class _Scatter(torch.autograd.Function):
    """Flat rows to the caller's positions. A shared token gets the sum of its positions' gradients, taken in fp32."""

    @staticmethod
    def forward(ctx: Context, rows: Tensor, places: Tensor, is_padding: Tensor, flags: list[Tensor] | None) -> Tensor:
        ctx.places, ctx.is_padding, ctx.flags, ctx.shape = places, is_padding, flags, rows.shape
        return rows.index_select(0, places)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.flags is not None:
            ctx.flags.append((gradient.flatten(1).any(1) & ctx.is_padding).any())
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add(0, ctx.places, wide), None, None, None
