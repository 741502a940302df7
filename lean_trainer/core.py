"""The types that every part of the package shares, and the protocol that every saving implements."""

from collections import Counter
from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from .config import LeanConfig
from .evidence.origin import Origin
from .plan import Decision


@dataclass(frozen=True)
class RunContext:
    """The circumstances of a run that decide which savings are safe. A text field gives the reason, or is None."""

    config: LeanConfig
    device: torch.device
    autocast: torch.dtype | None = None
    optimizer: str = "adamw"
    users_objective: str | None = None  # why the batches, the count and the scaling must be exactly Trainer's
    masks_padding: bool = False  # the objective is a known one, which reads no padded position
    unsupported: str | None = None  # why nothing at all may be swapped
    sharding: str | None = None  # of the weights
    optimizer_shards: int = 1
    optimizer_has_state: bool = False
    compiled: bool = False
    noisy_embeddings: bool = False
    average_across_ranks: bool = True
    may_repeat_step: bool = True
    may_repeat_together: bool = True  # once the step has ended on every rank
    wants_offload: bool = False
    accumulates: bool = False  # a global batch has several micro-batches
    trainer_passes_count: bool = False  # Trainer would give the model `num_items_in_batch`
    trainer_counts_first_label: bool = False


@dataclass(frozen=True)
class Counting:
    """Which labels a loss uses."""

    first: bool = False  # that of position 0: the model does not shift, or it puts virtual tokens in front
    padding: bool = True  # those where the attention mask is 0


@dataclass(frozen=True)
class Capabilities:
    """What the config, the code's origin and the probes show about a model. Each `no_` field is a reason, or None."""

    origin: Origin = field(default_factory=Origin)
    stateful: str | None = None  # why the model must see exactly the forwards that Trainer would run
    no_splitting: str | None = "the model has not been probed"
    no_packing: str | None = "the model has not been probed"
    no_sharing: str | None = "the model has not been probed"
    dtype: torch.dtype = torch.float32  # the narrowest in which the model computes
    first_position: int = 0  # of a sequence, when the model is left to number the positions
    pad_id: int = 0
    takes_mask: bool = True
    pads_attention: bool = False  # on this device some layer attends in padded groups, for want of a kernel
    widest: int | None = None  # a wider batch gets other results from the model, so it stays whole
    longest_pack: int | None = None  # for tables and scalings that go by the index in the pack

    # The model's own loss, where it was probed.
    vocab: int = 0
    has_prefix: bool = False  # virtual tokens come before the input's
    counting: Counting = Counting()
    count_is_exact: bool = False
    extra_terms: str | None = None  # why the loss is more than a mean over tokens
    loss_reads_padding: bool = False
    honours_count: bool = True  # it divides by `num_items_in_batch` when it is given one


class Branch(NamedTuple):
    """The tokens of one sequence that no earlier sequence has. They lie at `start:stop` and follow `depth` others."""

    sequence: int
    start: int
    stop: int
    depth: int


@dataclass(frozen=True, eq=False)
class Layout:
    """How the sequences of one forward lie in its flat tokens: a prefix tree, in depth-first order."""

    branches: tuple[Branch, ...]
    paths: tuple[np.ndarray, ...]  # for each sequence, the flat index of each of its positions
    indices: dict[torch.device, dict[str, Tensor]] = field(default_factory=dict)  # what attention reads, once uploaded

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.paths))

    @cached_property
    def shares(self) -> bool:
        """Whether attention has to gather keys. Sequences that only repeat another's start add no branch."""
        return any(branch.depth for branch in self.branches)

    @cached_property
    def subtree_ends(self) -> np.ndarray:
        """Token k is an ancestor of token q, or q itself, exactly if `k <= q < subtree_ends[k]`."""
        ends = np.full(self.tokens, self.tokens)
        for before, branch in pairwise(self.branches):
            ends[self.paths[before.sequence][branch.depth :]] = branch.start
        return ends

    @property
    def tokens(self) -> int:
        return self.branches[-1].stop


class Shape(NamedTuple):
    """What the memory of a forward depends on."""

    tokens: int
    attention_pairs: int
    longest: int
    gathered_keys: int = 0  # that a GPU's attention copies for one layer at a time, when prefixes are shared
    logits: int = 0  # rows of logits, where sharing makes them more than the tokens
    workspace_rows: int = 0  # of queries in fp32, for the backward of a GPU's memory-efficient attention

    @staticmethod
    def of(sequences: int, width: int) -> "Shape":
        return Shape(sequences * width, sequences * width * width, width)


class PackLimits(NamedTuple):
    """How many tokens a pack may have."""

    usual: int
    to_share: int  # it may grow to this, where a cut would compute a long prefix again
    key_weight: float = 0.0  # the memory of a gathered key, as a fraction of a token's


@dataclass(frozen=True)
class MemoryPolicy:
    layers: tuple[int, ...] = ()  # checkpointed
    offload: bool = False
    tile: int | None = None  # tokens in a slice
    chunk: int | None = None  # tokens in a chunk of the loss; None builds the full logits


@dataclass
class Record:
    """What the savings did. Each pack has its own, and the plan is derived from the sum of those that trained."""

    counts: Counter[Hashable] = field(default_factory=Counter)
    fallbacks: dict[str, str] = field(default_factory=dict)  # a saving's name, and why it could not be used

    def note(self, topic: str, value: Hashable) -> None:
        self.counts[topic, value] += 1

    def noted(self, topic: str) -> list[Any]:
        """The distinct values noted under a topic, in the order in which they first came."""
        return [key[1] for key in self.counts if isinstance(key, tuple) and key[0] == topic]

    def add(self, other: "Record") -> None:
        self.counts.update(other.counts)
        self.fallbacks = other.fallbacks | self.fallbacks


@dataclass(frozen=True, eq=False)
class Pack:
    """What goes through the model in one forward and backward."""

    inputs: Any
    shape: Shape
    targets: int = 0
    loss_weight: float | None = None  # None if the objective and its scaling are the user's
    policy: MemoryPolicy | None = None  # None in evaluation
    is_micro_batch: bool = True  # it is as the collator made it, padding included
    divisible: bool = False
    layout: Layout | None = None
    scored: Tensor | None = None  # with shared prefixes, the flat token whose logits stand at each place of `labels`
    repeats: Tensor | None = None  # how often each distinct pair of a token and a target occurs among those
    exact_targets: bool = False  # the loss is known to meet exactly `targets` labels, so it need not count them
    may_share: bool = True
    reads_padding: bool = False  # so the padded positions have to be computed
    on_host: tuple[tuple[Tensor, np.ndarray], ...] = ()  # inputs whose values have been read already
    needs_logits: bool = False  # an evaluation's metrics will read all of them
    record: Record = field(default_factory=Record)


class Saving(Protocol):
    """One way to do the same computation in less memory or time. A new one subclasses this and joins `SAVINGS`."""

    name: str  # of its field in LeanConfig and its row in the plan
    obstacle: str | None = None  # why it does not apply to this model and run; `setup` decides
    failure: str | None = None  # why a check switched it off for the rest of the run

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        """Look at the model without running it. This is called again after the probes, and if the model changes."""

    def apply(self, pack: Pack) -> AbstractContextManager[Any]:
        """Be in effect from the pack's forward to the end of its backward, and count what ran in `pack.record`."""

    def status(self, record: Record) -> dict[str, Decision]:
        """Its rows of the plan. The engine reports an obstacle, a failure or a fallback in place of its own row."""

    @property
    def is_on(self) -> bool:
        return not (self.obstacle or self.failure)


def switched_off(name: str) -> str:
    """The plan's reason for a saving that the config turns off."""
    return f"{name}=False; set it to True to turn this on"
