"""The savings of a run's models, and the runner that puts them into effect for a step.

The runner owns the only swap of the backbone's forward, and the layer scope. A call of the backbone goes through
unpadding, if the pack is a micro-batch; then through the planner, which prices what is left; then to the model's code.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from .. import compat
from ..core import Capabilities, Layout, MicroBatch, Pack, Regrouped, Routed, RunContext, Shape
from ..layers.experts import FusedExperts
from ..layers.forwards import installed
from ..layers.fused import FusedLayers
from ..layers.lora import FusedLora
from ..loss.functional import ASKING_FOR_ROUTER_LOGITS, with_router_logits
from ..loss.head import FusedLoss
from ..memory.layer_scope import Checkpointing, Offload, Remedies, Tiling
from ..modules.forwards import own_forward, swap_forward
from ..modules.parts import ends_in_slices, keep_4bit_trainable, without_peft
from ..modules.sharding import keep_zero3_trace_true
from ..ops.twins import Unwatched
from ..planning.sequences import PACKING_KEYS
from ..saving import FUSED_IN_LAYERS, Decision, Record, Saving
from ..sequence.layout import upload_with
from ..sequence.mixers import MixerLayers
from ..sequence.multimodal import on_ids_alone
from ..sequence.trunk import Tree, Trunk
from ..utils.patch import swap
from .batcher import Regroup, SharePrefixes
from .planner import Planner, PricedCall
from .prefixes import KeptPrefixes
from .unpad import Opening, Unpad, Unpadding

Kind = TypeVar("Kind", bound=type[Saving])
ADDED: list[type[Saving]] = []


def added(kind: Kind) -> Kind:
    """Decorates a `Saving` class, which every later run then applies after the package's own."""
    ADDED.append(kind)
    return kind


def added_names() -> list[str]:
    return [kind.name for kind in ADDED]


class ModelSavings:
    """`all` is the order in which they are applied, so each may build on those before it."""

    def __init__(self, model: nn.Module, context: RunContext, others: Sequence[Saving] = ()) -> None:
        self.model, self.context = model, context
        self.record = Record()  # of all the work that has trained
        self.runner: Runner | None = None  # while one is entered
        self.is_set_up = False
        self.fused_loss = FusedLoss()
        self.fused_lora = FusedLora()
        self.fused_layers = FusedLayers()
        self.fused_experts = FusedExperts()
        checkpointing = Checkpointing()
        self.remedies = Remedies(checkpointing, Offload(checkpointing, context), Tiling(checkpointing))
        self.regroup = Regroup()
        self.share_prefixes = SharePrefixes()
        self.unpad = Unpad()
        self.mixer_layers = MixerLayers()  # a repair, which the stock way gets too
        self.all: list[Saving] = [
            self.fused_loss,
            *others,
            self.fused_lora,
            self.fused_layers,
            self.fused_experts,
            *self.remedies,
            self.regroup,
            self.share_prefixes,
            self.unpad,
            *(kind() for kind in ADDED),
        ]
        for saving in self.all:
            saving.failure = compat.why_lost(saving.name)
        keep_4bit_trainable(model)
        keep_zero3_trace_true(model)
        self.fused_experts.setup(model, context, Capabilities())
        self._find_mixer_layers()

    def setup(self, context: RunContext, capabilities: Capabilities) -> None:
        for saving in self.all:
            saving.setup(self.model, context, capabilities)
        if self.is_set_up:
            self._find_mixer_layers()
        self.capabilities, self.is_set_up = capabilities, True

    def _find_mixer_layers(self) -> None:
        if self.context.is_trial or not self.context.unsupported:
            self.mixer_layers.setup(self.model)

    def set_up_without_probes(self) -> None:
        """For a plan that is read, or a loss that is computed, before the first step."""
        if not self.is_set_up:
            self.setup(self.context, Capabilities())

    def for_training(self) -> list[Saving]:
        self.set_up_without_probes()
        return [saving for saving in self.all if saving.is_on]

    def for_inference(self) -> list[Saving]:
        """The savings for a model whose backward, if it has one, is not the planner's to arrange."""
        return [saving for saving in self.for_training() if saving not in self.remedies]

    @contextmanager
    def in_every_check(self) -> Iterator[None]:
        """What even a check's stock side runs with. The experts' stock way would not fit, and they have a probe."""
        with installed(self.fused_experts.forwards if self.fused_experts.is_on else ()), self.mixer_layers.installed():
            yield

    def switch_off(self, names: Collection[str], reason: str) -> None:
        for saving in self.all:
            if saving.name in names:
                saving.failure = saving.failure or reason

    @contextmanager
    def apply(self, pack: Pack, chosen: Collection[Saving], record: Record | None = None) -> Iterator["Runner"]:
        """For one pack by itself, as in a check. The stock way is an empty `chosen`."""
        runner = Runner(self, chosen, record or Record())
        with runner.entered(), runner.running(pack):
            yield runner

    def status(self) -> dict[str, Decision]:
        self.set_up_without_probes()
        rows: dict[str, Decision] = {}
        for saving in self.all:
            rows |= saving.report(self.record)
        return rows


class Runner:
    """Runs packs through one model with the `chosen` savings, and through the `others` that the objective may call."""

    def __init__(
        self,
        savings: ModelSavings,
        chosen: Collection[Saving],
        record: Record,
        planner: Planner | None = None,
        others: Sequence["Runner"] = (),
    ) -> None:
        self.savings, self.record, self.planner, self.others = savings, record, planner, others
        self.chosen = [saving for saving in savings.all if saving in chosen]
        self.scope = savings.remedies.scope(chosen, record.counts)
        self.has_stock_layers = False  # the objective has yet to show whether it needs their second derivative
        self.pack: Pack | None = None
        self.opening: Opening | None = None
        self.prefixes: KeptPrefixes | None = None

    def keep_stock_layers(self) -> None:
        """Call this before entering."""
        self.chosen = [saving for saving in self.chosen if saving.name not in FUSED_IN_LAYERS]
        self.has_stock_layers = True

    @contextmanager
    def entered(self) -> Iterator[None]:
        savings, context, base = self.savings, self.savings.context, without_peft(self.savings.model)
        self.record.counts.runs += 1
        with ExitStack() as stack:
            stack.enter_context(swap(savings, "runner", self))
            if savings.mixer_layers.layers:
                stack.enter_context(savings.mixer_layers.installed())
            stack.enter_context(ends_in_slices(savings.model))
            if getattr(base, "use_kernels", False):  # or `eval()` in an objective would reset forwards in mid-step
                stack.enter_context(swap(base, compat.KERNELS_SWITCH, False))
            for saving in self.chosen:
                stack.enter_context(saving.installed(self.record))
            # torch.compile would compile a swapped forward again, which only a router loss is worth.
            if not context.unsupported and (not context.compiled or savings.capabilities.router_loss):
                backbone = savings.model if savings.unpad.backbone is None else savings.unpad.backbone
                self.__wrapped__ = own_forward(backbone)  # `generate` reads the signature
                stack.enter_context(swap_forward(backbone, self))
            for other in self.others:
                stack.enter_context(other.entered())
            yield

    @contextmanager
    def running(self, pack: Pack) -> Iterator[None]:
        """From the pack's forward to the end of its backward."""
        with ExitStack() as stack:
            stack.enter_context(swap(self, "pack", pack))
            if self.planner is not None:
                stack.enter_context(self.planner.pricing(pack, self.record.counts))
            for saving in self.chosen:
                stack.enter_context(saving.apply(pack, self.record))
            if self.scope is not None:
                stack.enter_context(self.scope.following(pack.policy))
            if isinstance(pack, MicroBatch) and self.savings.unpad in self.chosen:
                stack.enter_context(self.savings.unpad.wrapper.watched())
                if pack.reads_padding:
                    self.record.keep_padding("the loss reads padded positions")
            if isinstance(pack, MicroBatch):
                plain = MicroBatch(
                    inputs=pack.inputs,
                    shape=pack.shape,
                    reads_padding=pack.reads_padding,
                    needs_logits=pack.needs_logits,
                )
                for other in self.others:
                    stack.enter_context(other.running(plain))
            self.until_backward_ends = stack.enter_context(ExitStack())
            yield

    @contextmanager
    def keeping(self, prefixes: KeptPrefixes | None) -> Iterator[None]:
        """Unpadded calls of any of the models may use these prefixes."""
        with ExitStack() as stack:
            for runner in (self, *self.others):
                stack.enter_context(swap(runner, "prefixes", prefixes))
            yield

    @contextmanager
    def opened(self, opening: Opening) -> Iterator[None]:
        """Calls are unpadded only with an opening, which the guard gives to an objective that it checks."""
        fused_loss = self.savings.fused_loss
        with ExitStack() as stack:
            stack.enter_context(swap(self, "opening", opening))
            if opening.watch is not None and fused_loss.is_on and not fused_loss.context.sharding:
                opening.watch.listeners.append(fused_loss.lazy.before_write)  # sharding gathers weights in place
            if opening.watch is not None and self._unpads():
                stack.enter_context(self.savings.unpad.checks.noticing_new_code())
                if self.prefixes is not None:
                    self.prefixes.listen(opening.watch, self.savings.unpad.backbone)
            for other in self.others:
                stack.enter_context(other.opened(opening))
            yield

    def _unpads(self) -> bool:
        return isinstance(self.pack, MicroBatch) and not self.pack.reads_padding and self.savings.unpad in self.chosen

    def __call__(self, /, *args: object, **kwargs: Any) -> Any:
        """The backbone's forward. A watch stays out of its layers, where it would only cost time."""
        pack, forward, savings = self.pack, self.__wrapped__, self.savings
        if pack is None or savings.runner is not self:  # an objective may evaluate in the middle of a step
            return forward(*args, **kwargs)
        if isinstance(pack, Routed):
            outputs = forward(*args, **kwargs | ASKING_FOR_ROUTER_LOGITS)
            pack.router_logits[:] = outputs.get("router_logits") or ()
            return with_router_logits(outputs, None)
        takes_ids = kwargs.get("input_ids") is not None or savings.unpad.checks.wrapper_is_plain
        if isinstance(pack, Regrouped) and pack.ids is not None and takes_ids and not args:
            return self._behind_trunk(pack, kwargs)
        if self.planner is not None and self.scope is not None and self.planner.is_priced_late(pack):
            forward = partial(self.planner.priced_forward, PricedCall(forward, pack, self.scope, self.has_stock_layers))
        if not isinstance(pack, MicroBatch) or self.opening is None:
            return forward(*args, **kwargs)
        if pack.may_cache and savings.share_prefixes in self.chosen and not args:
            forward = partial(savings.unpad.with_its_padding, forward)
        if not self._unpads():
            return Unwatched(forward)(*args, **kwargs)
        may_share = savings.share_prefixes in self.chosen
        call = Unpadding(savings.unpad, forward, pack, self.opening, self.record, may_share, self.until_backward_ends)
        if self.prefixes is not None and self.opening.may_change_calls:
            call.prefixes, call.for_trunk = self.prefixes, self._trunk_forward
        return call(*args, **kwargs)

    def may_drop_rows(self) -> bool:
        """Whether a generation's rows go on alike when others leave its cache."""
        unpad = self.savings.unpad
        if unpad.origin.foreign or unpad.context.sharding or unpad.dropout.is_active():
            return False
        probe = unpad.checks.probed(partial(self.__wrapped__, use_cache=False))
        return not (probe.found.no_splitting or probe.found.widest) and probe.prefills_once()

    def _trunk_forward(self, shape: Shape, /, **inputs: object) -> object:
        if self.planner is None or self.scope is None or not torch.is_grad_enabled():
            return self.__wrapped__(**inputs)
        planned = None if self.prefixes is None else self.prefixes.policy
        with self.scope.following(planned or self.planner.keep(shape)):
            return self.__wrapped__(**inputs)

    def _behind_trunk(self, pack: Regrouped, named: dict[str, Any]) -> object:
        """The first pack that needs the trunk computes it."""
        prefixes, record, device = self.prefixes, self.record, self.savings.context.device
        assert prefixes is not None and pack.layout is not None and pack.ids is not None
        attention = self.savings.regroup.attention
        others = {name: value for name, value in on_ids_alone(named).items() if name not in PACKING_KEYS}

        def on_layout(forward: Callable[..., Any], layout: Layout, ids: dict[str, np.ndarray]) -> Any:
            with attention.running(layout, record):
                return forward(**others | upload_with(layout, ids | attention.inputs(layout), device))

        def build(tree: Tree) -> Trunk:
            record.counts.computed_positions += tree.layout.tokens
            return Trunk(tree, partial(on_layout, partial(self._trunk_forward, pack.shape)), device)

        if (trunk := prefixes.trunk_for(None, build)) is None:
            return self.__wrapped__(**named)
        outputs, kept = trunk.run(partial(on_layout, self.__wrapped__), pack.layout, pack.ids)
        record.counts.kept_positions += kept
        prefixes.sequences += pack.sequences
        record.most_summed = max(record.most_summed, prefixes.sequences)
        return outputs


class Savings:
    """`make` gives a model its savings."""

    def __init__(
        self, model: nn.Module, context: RunContext, make: Callable[[nn.Module, RunContext], ModelSavings]
    ) -> None:
        self.make = make
        self.policy = make(model, context)
        self.others: dict[str, ModelSavings] = {}  # by the name of the trainer's attribute

    def each_model(self) -> list[ModelSavings]:
        return [self.policy, *self.others.values()]

    def runner(self, record: Record | None, planner: Planner | None = None) -> Runner:
        """With a planner it trains. Without a record it evaluates, and then no model's work counts in the plan."""
        others = [
            Runner(each, each.for_inference(), Record() if record is None else each.record)
            for each in self.others.values()
        ]
        chosen = self.policy.for_inference() if planner is None else self.policy.for_training()
        return Runner(self.policy, chosen, record or Record(), planner, others)

    def status(self) -> dict[str, Decision]:
        rows = self.policy.status()
        for name, other in self.others.items():
            theirs = other.status() if other.record.counts.runs else {}
            for saving in (other.unpad, other.fused_layers, other.fused_loss):
                if saving.name in theirs and theirs[saving.name].enabled:
                    reason = f"{rows[saving.name].reason}; for {name}, {theirs[saving.name].reason}"
                    rows[saving.name] = replace(rows[saving.name], reason=reason)
        return rows
