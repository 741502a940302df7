"""The types that every part of the package shares."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from .config import LeanConfig

IGNORE = -100
SPLIT_SEQUENCES = "sequence parallelism gives each rank a part of every sequence, so the micro-batches stay as they are"


@dataclass(frozen=True)
class RunContext:
    """The circumstances of a run that decide which savings are safe. A text field gives the reason, or is None."""

    config: LeanConfig
    device: torch.device
    autocast: torch.dtype | None = None
    optimizer: str = "adamw"
    stock_trainer: str = "Trainer"  # the name of the class whose results are the reference
    most_stock_logits: float = math.inf  # that the stock trainer holds at a time
    is_trial: bool = False  # the run is `verify`'s, and trains nothing
    users_objective: str | None = None  # why the batches, the count and the scaling must be exactly Trainer's
    masks_padding: bool = False  # the objective is a known one, which reads no padded position
    unsupported: str | None = None  # why nothing at all may be swapped
    sharding: str | None = None  # of the weights
    engine: str | None = None  # DeepSpeed or FSDP, which places the weights and the optimizer itself
    ranks_per_batch: int = 1  # neighbouring ranks that get the same batch, as under tensor parallelism
    batch_groups: int = 1  # the number of such groups, which is that of the data-parallel ranks
    ranks_per_sequence: int = 1  # neighbouring ranks that each get a part of every sequence
    in_buckets: Sequence[Tensor] = ()  # the weights of whose gradients DDP keeps a copy
    holds_whole_gradients: bool = False  # FSDP does, from one micro-batch to the next
    idle_cards: int = 0  # that this process sees beside its own
    optimizer_shards: int = 1
    optimizer_has_state: bool = False
    compiled: bool = False
    noisy_embeddings: bool = False
    average_across_ranks: bool = True
    may_discard_gradients: bool = True  # no engine or optimizer has used them by the time that a step ends
    steps_in_backward: bool = False
    wants_offload: bool = False
    weights_stay: str | None = None  # why they cannot be streamed
    parking: Any = None  # the trainer's `Parking`, which knows what of the optimizer is off the device
    reserved_share: float = 0.0  # of the device, which an engine for generation holds
    accumulates: bool = False  # a global batch has several micro-batches
    trainer_passes_count: bool = False  # Trainer would give the model `num_items_in_batch`
    trainer_counts_first_label: bool = False

    @property
    def splits_token_mean(self) -> bool:
        """Whether the loss is the model's own, and only sequence parallelism keeps the micro-batches as they are."""
        return self.users_objective == SPLIT_SEQUENCES


class Repeat(NamedTuple):
    """A layer between the `first` and the `last` of its kind."""

    stack: nn.ModuleList
    place: int
    first: nn.Module
    last: nn.Module


@dataclass(frozen=True)
class Origin:
    """What is not known about a model's code. Two equal origins mean that the model has not been rebuilt."""

    foreign: tuple[nn.Module, ...] = ()  # modules that run code from outside the known libraries
    around_foreign: frozenset[nn.Module] = field(default=frozenset(), compare=False)  # those, and all that hold one
    hooked: tuple[nn.Module, ...] = field(default=(), compare=False)  # with such forward hooks, which may only look
    cause: str | None = field(default=None, compare=False)  # what makes the first foreign module so
    owns_loss: bool = False  # whether the code that makes the loss is among these, or is an unknown adapter's
    needs_stock_batches: str | None = None  # why the model must see exactly the batches that Trainer gives it
    fingerprint: tuple[int, ...] = ()
    repeats: tuple[Repeat, ...] = field(default=(), compare=False)  # the layers that a check may leave out


@dataclass(frozen=True)
class Counting:
    """Which labels a loss uses."""

    first: bool = False  # that of position 0: the model does not shift, or it puts virtual tokens in front
    padding: bool = True  # those where the attention mask is 0


class MixerWay(NamedTuple):
    """What a class of mixer can do on a layout. With neither, it runs each sequence whole."""

    carries_state: bool = False
    takes_boundaries: bool = False
    is_attention: bool = False  # that cannot run on a layout, and so runs as such a mixer does


class RouterLoss(NamedTuple):
    """A loss is a mean over tokens plus `coefficient()` times the usual balancing loss of the routers."""

    chosen: int  # experts for each token
    coefficient: Callable[[], float]


@dataclass(frozen=True)
class Capabilities:
    """What the config, the code's origin and the probes show about a model. Each `no_` field is a reason, or None."""

    origin: Origin = field(default_factory=Origin)
    users_objective: str | None = None  # why the loss is not a mean over tokens that this package normalises
    unlike_trainer: str | None = None  # why the stock trainer's gradient is not the right one
    stateful: str | None = None  # why the model must see exactly the forwards that Trainer would run
    no_splitting: str | None = "the model has not been probed"
    no_packing: str | None = "the model has not been probed"
    no_sharing: str | None = "the model has not been probed"
    dtype: torch.dtype = torch.float32  # the narrowest in which the model computes
    first_position: int = 0  # of a sequence, when the model is left to number the positions
    pad_id: int = 0
    takes_mask: bool = True
    mixers: Mapping[type, MixerWay] = field(default_factory=dict)
    pads_attention: bool = False  # on this device some layer attends in padded groups, for want of a kernel
    widest: int | None = None  # a wider batch gets other results from the model, so it stays whole
    longest_pack: int | None = None  # for tables and scalings that go by the index in the pack

    # The model's own loss, where it was probed.
    vocab: int = 0
    has_prefix: bool = False  # virtual tokens come before the input's
    counting: Counting = Counting()
    count_is_exact: bool = False
    extra_terms: str | None = None  # why the loss is more than a mean over tokens
    router_loss: RouterLoss | None = None  # a further term that packs of whole micro-batches can have
    loss_reads_padding: bool = False
    honours_count: bool = True  # it divides by `num_items_in_batch` when it is given one


class Branch(NamedTuple):
    """The tokens of one sequence that no earlier sequence has. They lie at `start:stop` and follow `depth` others."""

    sequence: int
    start: int
    stop: int
    depth: int


class KeptState(NamedTuple):
    """The place of a mixer's states in a trunk. They have a row for each cut of the tree, and not for each token."""

    mixer: nn.Module
    key: tuple[str, int]


class Past(NamedTuple):
    """How a forward meets the tokens that are kept from one call to the next. The first field alone only records.

    The flat indices of the kept tokens follow those of the layout's own.
    """

    tap: Callable[[Hashable, Tensor], Tensor]  # from a place in the model and its rows, to those and the kept ones
    whole: "Layout | None" = None  # the same sequences with nothing left out
    places: Tensor | None = None  # for each of its tokens, the flat index here
    own: Tensor | None = None  # those of its tokens that are computed
    trunk: "Layout | None" = None
    matched: Sequence[np.ndarray] = ()  # for each branch of `whole`, the trunk's tokens with which its path begins
    states: Mapping[KeptState, Tensor] = {}


@dataclass(frozen=True, eq=False)
class Layout:
    """How the sequences of one forward lie in its flat tokens: a prefix tree, in depth-first order."""

    branches: tuple[Branch, ...]
    paths: tuple[np.ndarray, ...]  # for each sequence, the flat index of each of its positions
    indices: dict[torch.device, dict[str, Tensor]] = field(default_factory=dict)  # what attention reads, once uploaded
    derived: dict[Hashable, Any] = field(default_factory=dict)
    past: Past | None = None

    def cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What the first layer makes from the layout, the others find here."""
        if key not in self.derived:
            self.derived[key] = make()
        return self.derived[key]

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.paths))

    @cached_property
    def shares(self) -> bool:
        """Whether attention has to gather keys. Sequences that only repeat another's start add no branch."""
        return self.past is not None or any(branch.depth for branch in self.branches)

    @property
    def whole(self) -> "Layout":
        """The same sequences with no token kept from an earlier call."""
        if self.past is None or self.past.whole is None:
            return self
        return self.past.whole

    @cached_property
    def subtree_ends(self) -> np.ndarray:
        """Token k is an ancestor of token q, or q itself, exactly if `k <= q < subtree_ends[k]`.

        A kept token has only the second bound.
        """
        ends = np.full(self.whole.tokens, self.tokens)
        for (before, branch), whole in zip(pairwise(self.branches), self.whole.branches[1:], strict=True):
            ends[self.paths[before.sequence][whole.depth :]] = branch.start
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
    mixer_rows: int = 0  # that go through a mixer, with padding and repeats; 0 if they are the tokens
    workspace_rows: int = 0  # of queries in fp32, for the backward of a GPU's memory-efficient attention

    @staticmethod
    def of(sequences: int, width: int) -> "Shape":
        return Shape(sequences * width, sequences * width * width, width)

    @staticmethod
    def of_pack(tokens: int, longest: int) -> "Shape":
        """A pack of this many tokens, whose sequences are all as long as they may be."""
        longest = min(tokens, longest)
        return Shape(tokens, tokens * longest, longest)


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
    keeps_attention: bool = False  # a checkpointed layer also keeps the output of its attention


@dataclass(frozen=True, eq=False, kw_only=True)
class Pack:
    """What goes through the model in one forward and backward. It is a `MicroBatch` or `Regrouped`."""

    inputs: Any
    shape: Shape
    policy: MemoryPolicy = MemoryPolicy()


@dataclass(frozen=True, eq=False, kw_only=True)
class MicroBatch(Pack):
    """A batch as the collator made it, padding included."""

    reads_padding: bool = False  # so the padded positions have to be computed
    needs_logits: bool = False  # an evaluation's metrics will read all of them
    may_cache: bool = False  # there is room for the keys and values of all its layers
    idle_rows: Tensor | None = None  # true for the sequences that are known to get a gradient of zero
    must_reach_weights: bool = True  # even then, so that each has a gradient for the optimizer and the other ranks
    on_host: tuple[tuple[Tensor, np.ndarray], ...] = ()  # inputs whose values have been read already


@dataclass(frozen=True, eq=False, kw_only=True)
class Counted(Pack):
    """A pack whose loss is a mean over tokens, which this package weighs."""

    targets: int
    exact_targets: bool = False  # the loss is known to meet exactly `targets` labels, so it need not count them
    loss_weight: float = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class CountedMicroBatch(Counted, MicroBatch):
    """A micro-batch that cannot be taken apart, under a mean over tokens."""


class Sharing(NamedTuple):
    """With shared prefixes, a flat token may have several targets."""

    scored: Tensor  # the flat token whose logits stand at each place of the labels
    repeats: Tensor  # how often each distinct pair of a token and a target occurs among those


class MicroBatches(NamedTuple):
    """The micro-batches in a pack, each of which keeps its own router loss."""

    counts: Tensor  # for each, how many of its tokens each of the pack's positions stands for
    targets: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Regrouped(Counted):
    """Sequences from anywhere in a global batch: on a layout, or else padded to the longest of them."""

    sequences: int
    layout: Layout | None = None
    sharing: Sharing | None = None
    ids: list[np.ndarray] | None = None  # of each sequence, if a trunk supplies some. `shape` then leaves those out


@dataclass(frozen=True, eq=False, kw_only=True)
class Routed(Regrouped):
    """Whole micro-batches, each of which has its own router loss."""

    router: RouterLoss
    micro_batches: MicroBatches
    router_logits: list[Tensor] = field(default_factory=list)  # the runner puts the backbone's here, for the objective


class Objective(Protocol):
    """A loss that is a mean over tokens."""

    is_the_models: bool  # it is what the model returns when it is given labels

    def __call__(self, model: Callable[..., Any], inputs: dict[str, Any], pack: Counted) -> tuple[Tensor, Any]:
        """The mean over the pack's targets, and the model's outputs."""

    def adjust(self, found: Capabilities, model: nn.Module, context: RunContext) -> Capabilities:
        """What the probe found about the model's own loss, changed to describe this objective."""

    def begin(self) -> None:
        """A global batch is about to run, perhaps for the second time."""

    def finish(self, real_tokens: Sequence[int], training: bool) -> None:
        """A global batch has run. Called on all ranks together."""
