"""The list of savings, and the savings of one model: the policy, or a reference, teacher or reward model."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from .core import Capabilities, Pack, Record, RunContext, Saving
from .layers.fused import FusedLayers
from .layers.lora import FusedLora
from .loss.head import FusedLoss
from .memory.policy import Checkpointing
from .packing.savings import Regroup, SharePrefixes
from .packing.unpad import Unpad
from .plan import Decision
from .trl.sft import TrlHead
from .utils import compat
from .utils.model import without_peft
from .utils.patch import swap
from .utils.quantised import keep_4bit_trainable

# They are applied in this order, so each may build on those before it.
SAVINGS: list[type[Saving]] = [FusedLoss, TrlHead, FusedLora, FusedLayers, Checkpointing, Regroup, SharePrefixes, Unpad]


class ModelSavings:
    def __init__(self, model: nn.Module, context: RunContext) -> None:
        self.model, self.record = model, Record()
        self.all = [kind() for kind in SAVINGS]
        keep_4bit_trainable(model)
        self.setup(context, Capabilities())

    def setup(self, context: RunContext, capabilities: Capabilities) -> None:
        for saving in self.all:
            saving.setup(self.model, context, capabilities)

    def __getitem__(self, name: str) -> Any:
        return next(saving for saving in self.all if saving.name == name)

    def why_off(self, name: str) -> str | None:
        return self[name].obstacle or self[name].failure

    def switch_off(self, names: Collection[str], reason: str) -> None:
        for saving in self.all:
            if saving.name in names:
                saving.failure = saving.failure or reason

    @contextmanager
    def apply(self, pack: Pack, only: Collection[str] | None = None) -> Iterator[None]:
        chosen = [saving for saving in self.all if saving.is_on and (only is None or saving.name in only)]
        pack = replace(pack, may_share=any(saving.name == "share_prefixes" for saving in chosen))
        base = without_peft(self.model)
        with ExitStack() as stack:
            if getattr(base, "use_kernels", False):  # or `eval()` in an objective would reset forwards in mid-step
                stack.enter_context(swap(base, compat.KERNELS_SWITCH, False))
            for saving in chosen:
                stack.enter_context(saving.apply(pack))
            yield

    def status(self) -> dict[str, Decision]:
        rows: dict[str, Decision] = {}
        for saving in self.all:
            rows |= saving.status(self.record)
        for name, reason in self.record.fallbacks.items():
            if name != "regroup" or not self.record.counts["packs"]:
                rows[name] = Decision(False, reason)
            else:
                rows[name] = Decision(True, f"{rows[name].reason}; some micro-batches stayed whole, as {reason}")
        rows |= {saving.name: Decision(False, why) for saving in self.all if (why := self.why_off(saving.name))}
        if not rows["regroup"].enabled or "max_tokens_per_forward" not in rows:
            rows["max_tokens_per_forward"] = Decision(False, "no micro-batch has been regrouped")
        return rows
