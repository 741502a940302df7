"""The protocol that every saving implements, and how code deep inside a step says that one cannot be used."""

from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum

from torch import nn

from .core import Capabilities, Pack, Record, RunContext
from .plan import Decision


class Switch(StrEnum):
    """The savings that come with the package. A value names its field in LeanConfig and its row in the plan."""

    FUSED_LOSS = "fused_loss"
    FUSED_LORA = "fused_lora"
    FUSED_LAYERS = "fused_layers"
    FUSED_EXPERTS = "fused_experts"
    CHECKPOINTING = "checkpointing"
    OFFLOAD = "offload"
    TILE_MLP = "tile_mlp"
    REGROUP = "regroup"
    SHARE_PREFIXES = "share_prefixes"
    UNPAD = "unpad"


class Fallback(RuntimeError):
    """The named savings would give a wrong result here. The step is repeated without them, or else the run stops."""

    def __init__(self, savings: tuple[str, ...], reason: str) -> None:
        settings = ", ".join("offload='off'" if name == Switch.OFFLOAD else f"{name}=False" for name in savings)
        self.savings, self.reason, self.remedy = savings, reason, f"LeanConfig({settings})"
        super().__init__(f"This step cannot use {' or '.join(savings)}, because {reason}. Use {self.remedy}.")


EXTRA_TERMS = Fallback((Switch.REGROUP,), "the model's loss is more than a mean over tokens")
ACTING_HOOK = Fallback((Switch.REGROUP, Switch.UNPAD), "a forward hook has begun to change tensors")
READS_PADDING = Fallback((Switch.UNPAD,), "the objective reads padded positions")
READS_INSIDE = Fallback((Switch.UNPAD,), "the objective uses the layers' own tensors or their key-value cache")
ODD_OUTPUT = Fallback((Switch.UNPAD,), "an output of the backbone does not have one row for each position")
SHARES_RANDOMNESS = Fallback((Switch.SHARE_PREFIXES,), "the model draws random numbers, which each sequence needs anew")
DIFFERS_AT_REAL_SIZE = Fallback(
    (Switch.REGROUP, Switch.UNPAD), "code from outside the known libraries changes its result at the real length"
)
FUSED_IN_LAYERS = Switch.FUSED_LORA, Switch.FUSED_LAYERS, Switch.FUSED_EXPERTS
SECOND_ORDER = Fallback((*FUSED_IN_LAYERS, Switch.UNPAD), "the loss differentiates a gradient (create_graph=True)")
# A step's checks report only these, so that ranks can tell each other which they have found.
FINDINGS = (
    EXTRA_TERMS,
    ACTING_HOOK,
    READS_PADDING,
    READS_INSIDE,
    ODD_OUTPUT,
    SHARES_RANDOMNESS,
    SECOND_ORDER,
    DIFFERS_AT_REAL_SIZE,
)


class Saving:
    """One way to do the same computation in less memory or time. `docs/contributing.md` shows how to add one."""

    name: str  # of its row in the plan, and of its field in LeanConfig if it has one
    obstacle: str | None = None  # why it does not apply to this model and run; `setup` decides
    failure: str | None = None  # why a check switched it off for the rest of the run

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        """Look at the model without running it. This is called again after the probes, and if the model changes."""

    def apply(self, pack: Pack) -> AbstractContextManager[object]:
        """Be in effect from the pack's forward to the end of its backward, and count what ran in `pack.record`."""
        return nullcontext()

    def status(self, record: Record) -> dict[str, Decision]:
        """Its rows of the plan."""
        return {}

    def report(self, record: Record) -> dict[str, Decision]:
        """`status`, with any obstacle, failure or fallback in place of its own row."""
        why = self.why_off or record.fallbacks.get(self.name)
        return self.status(record) | ({self.name: Decision(False, why)} if why else {})

    @property
    def why_off(self) -> str | None:
        return self.obstacle or self.failure

    @property
    def is_on(self) -> bool:
        return not self.why_off


def switched_off(name: str) -> str:
    """The plan's reason for a saving that the config turns off."""
    return f"{name}=False; set it to True to turn this on"
