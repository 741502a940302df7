"""The protocol that every saving implements, what it records, and how it says that it cannot be used."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from torch import Tensor, nn

from .core import Capabilities, Pack, RunContext


class Idle(str):
    """A reason why a row is off that asks nothing of the user. The table lists such rows in one line."""


@dataclass(frozen=True)
class Decision:
    enabled: bool
    reason: str


@dataclass(slots=True)
class Counts:
    """What has run in training, on this rank. They are written for the plan alone, and no decision reads one."""

    runs: int = 0  # times that the savings were put into effect

    stock_positions: int = 0  # that Trainer would compute
    real_positions: int = 0  # those without the padding
    computed_positions: int = 0
    shared_positions: int = 0  # not computed, since another sequence begins alike
    prefills_saved: int = 0  # positions of repeated prompts that generation left out
    finished_positions: int = 0  # and those of rows that had finished
    positions_without_backward: int = 0  # whose gradient was known to be zero
    kept_positions: int = 0  # those that calls read from a trunk, less the ones that the trunk computed

    dealt_sequences: int = 0  # of all ranks
    packs: int = 0
    packed: int = 0  # of those, how many lay end to end
    grouped: int = 0  # and how many held several sequences, padded to one length
    pack_limits: set[int] = field(default_factory=set)
    unpadded_calls: int = 0
    watched_calls: int = 0  # that kept their padding, to watch the objective
    positions_before_unpadding: int = 0
    positions_after_unpadding: int = 0

    loss_calls: int = 0
    logit_rows: int = 0
    loss_chunks: set[int] = field(default_factory=set)
    head_calls: int = 0  # of the chunked head that TRL puts on the model
    head_targets: int = 0
    head_positions: int = 0

    # The ids of the modules that ran fused.
    lora_layers: set[int] = field(default_factory=set)
    norms: set[int] = field(default_factory=set)
    mlps: set[int] = field(default_factory=set)
    rotary_embeddings: set[int] = field(default_factory=set)
    experts: set[int] = field(default_factory=set)

    checkpointed_layers: set[int] = field(default_factory=set)
    layers_with_kept_attention: set[int] = field(default_factory=set)
    tiles: set[int] = field(default_factory=set)  # the tokens in a slice
    offloaded_bytes: int = 0
    streamed_bytes: int = 0

    # Phrases for the plan's text.
    attention: set[str] = field(default_factory=set)
    mixers: set[str] = field(default_factory=set)
    why_not_shared: set[str] = field(default_factory=set)
    why_not_dealt: set[str] = field(default_factory=set)
    why_not_kept: set[str] = field(default_factory=set)
    why_padded: set[str] = field(default_factory=set)
    why_left_to_peft: set[str] = field(default_factory=set)

    def add(self, other: "Counts") -> None:
        for name in self.__slots__:
            mine, theirs = getattr(self, name), getattr(other, name)
            setattr(self, name, mine | theirs if isinstance(mine, set) else mine + theirs)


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


class Sample(NamedTuple):
    """One call that a saving has made in its own way. Both functions take tensors like `inputs`."""

    lean: Callable[..., Tensor]
    stock: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


@dataclass(frozen=True)
class Sampling:
    """A generation, during which no weight changes."""

    most_rows: float  # in a call that decodes
    casts: dict[Tensor, Tensor] = field(default_factory=dict)  # of adapters' weights, to the compute dtype


@dataclass
class Record:
    """What happened while the savings were in effect. The plan is derived from the records of the work that trained."""

    counts: Counts = field(default_factory=Counts)
    samples: dict[Hashable, Sample] | None = None  # where the audit collects one call of each kind, while it runs
    sampling: Sampling | None = None  # while a trainer samples completions

    # What later decisions depend on.
    fallbacks: dict[str, str] = field(default_factory=dict)  # a saving's name, and why it could not be used
    has_regrouped: bool = False
    has_kept_padding: bool = False  # in a call that was to be unpadded
    has_padded_attention: bool = False  # for want of a kernel
    has_called_trainers_head: bool = False
    most_summed: int = 1  # the most sequences that had one token in common

    def add(self, other: "Record") -> None:
        self.counts.add(other.counts)
        self.fallbacks = other.fallbacks | self.fallbacks
        self.has_regrouped |= other.has_regrouped
        self.has_kept_padding |= other.has_kept_padding
        self.has_padded_attention |= other.has_padded_attention
        self.has_called_trainers_head |= other.has_called_trainers_head
        self.most_summed = max(self.most_summed, other.most_summed)

    def keep_padding(self, reason: str) -> None:
        self.has_kept_padding = True
        self.counts.why_padded.add(reason)


class Saving:
    """One way to do the same computation in less memory or time. `docs/contributing.md` shows how to add one."""

    name: str  # of its row in the plan, and of its field in LeanConfig if it has one
    obstacle: str | None = None  # why it does not apply to this model and run; `setup` decides
    failure: str | None = None  # why a check switched it off for the rest of the run

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        """Look at the model without running it. This is called after the probes, and again if the model changes."""

    def installed(self, record: Record) -> AbstractContextManager[object]:
        """Be in effect for a whole step, and count what ran in the record."""
        return nullcontext()

    def apply(self, pack: Pack, record: Record) -> AbstractContextManager[object]:
        """Add what depends on the pack, from its forward to the end of its backward."""
        return nullcontext()

    def status(self, counts: Counts) -> dict[str, Decision]:
        """Its rows of the plan."""
        return {}

    def report(self, record: Record) -> dict[str, Decision]:
        """`status`, with any obstacle, failure or fallback in place of its own row."""
        rows = self.status(record.counts)
        if why := self.why_off or record.fallbacks.get(self.name):
            rows[self.name] = Decision(False, why)
        return rows

    @property
    def why_off(self) -> str | None:
        return self.obstacle or self.failure

    @property
    def is_on(self) -> bool:
        return not self.why_off


def first_reason(*reasons: tuple[object, str | None]) -> str | None:
    """From pairs of a condition and a reason, the first reason whose condition holds."""
    return next((reason for holds, reason in reasons if holds), None)


def switched_off(name: str) -> str:
    """The plan's reason for a saving that the config turns off."""
    return f"{name}=False; set it to True to turn this on"
