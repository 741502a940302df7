"""The savings of one model, and those of a whole run: the policy's, and a reference, teacher or reward model's."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TypeVar

from torch import nn

from .. import compat
from ..core import Capabilities, MicroBatch, Pack, Record, RunContext
from ..layers.experts import FusedExperts
from ..layers.forwards import installed
from ..layers.fused import FusedLayers
from ..layers.lora import FusedLora
from ..loss.head import FusedLoss
from ..memory.checkpointing import Checkpointing, Offload
from ..memory.tiling import Tiling
from ..modules.parts import ends_in_slices, keep_4bit_trainable, without_peft
from ..plan import Decision
from ..saving import FUSED_IN_LAYERS, Saving
from ..sequence.mixers import MixerLayers
from ..utils.patch import swap
from .answers import BackboneChecks
from .batcher import Regroup, SharePrefixes
from .planner import Remedies
from .unpad import Unpad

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

    def __init__(
        self, model: nn.Module, context: RunContext, checks: BackboneChecks, others: Sequence[Saving] = ()
    ) -> None:
        self.model = model
        self.record = Record()  # of all the packs that have trained
        self.is_applied = False
        self.fused_loss = FusedLoss()
        self.fused_lora = FusedLora()
        self.fused_layers = FusedLayers()
        self.fused_experts = FusedExperts()
        checkpointing = Checkpointing()
        self.remedies = Remedies(checkpointing, Offload(checkpointing, context), Tiling(checkpointing))
        self.regroup = Regroup()
        self.share_prefixes = SharePrefixes()
        self.unpad = Unpad(checks)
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
        self.setup(context, Capabilities())

    def setup(self, context: RunContext, capabilities: Capabilities) -> None:
        for saving in self.all:
            saving.setup(self.model, context, capabilities)
        if context.is_trial or not context.unsupported:
            self.mixer_layers.setup(self.model)

    def for_training(self) -> list[Saving]:
        return [saving for saving in self.all if saving.is_on]

    def for_inference(self) -> list[Saving]:
        """Those for a model whose backward, if it has one, is not the planner's to arrange."""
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
    def apply(self, pack: Pack, chosen: Collection[Saving]) -> Iterator[None]:
        """The stock way is an empty `chosen`."""
        if isinstance(pack, MicroBatch) and self.share_prefixes not in chosen:
            pack = replace(pack, may_share=False)
        if isinstance(pack, MicroBatch) and pack.has_stock_layers:
            chosen = [saving for saving in chosen if saving.name not in FUSED_IN_LAYERS]
        base = without_peft(self.model)
        with ExitStack() as stack:
            stack.enter_context(swap(self, "is_applied", True))
            stack.enter_context(self.mixer_layers.installed())
            stack.enter_context(ends_in_slices(self.model))
            if getattr(base, "use_kernels", False):  # or `eval()` in an objective would reset forwards in mid-step
                stack.enter_context(swap(base, compat.KERNELS_SWITCH, False))
            for saving in self.all:
                if saving in chosen:
                    stack.enter_context(saving.apply(pack))
            yield

    def status(self) -> dict[str, Decision]:
        rows: dict[str, Decision] = {}
        for saving in self.all:
            rows |= saving.report(self.record)
        return rows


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

    @contextmanager
    def apply(self, pack: Pack, training: bool) -> Iterator[None]:
        """From the pack's forward to the end of its backward. The other models' work is added to the plan at once."""
        with ExitStack() as stack:
            chosen = self.policy.for_training() if training else self.policy.for_inference()
            stack.enter_context(self.policy.apply(pack, chosen))
            if isinstance(pack, MicroBatch):
                plain = MicroBatch(
                    inputs=pack.inputs,
                    shape=pack.shape,
                    reads_padding=pack.reads_padding,
                    needs_logits=pack.needs_logits,
                )
                for other in self.others.values():
                    own = replace(plain, record=other.record if pack.is_reported else Record())
                    stack.enter_context(other.apply(own, other.for_inference()))
            yield

    def status(self) -> dict[str, Decision]:
        rows = self.policy.status()
        for name, other in self.others.items():
            theirs = other.status() if other.record.counts else {}
            for saving in (other.unpad, other.fused_layers, other.fused_loss):
                if saving.name in theirs and theirs[saving.name].enabled:
                    reason = f"{rows[saving.name].reason}; for {name}, {theirs[saving.name].reason}"
                    rows[saving.name] = replace(rows[saving.name], reason=reason)
        return rows
