"""Choosing, for each pack, the fastest way that fits.

The remedies come cheapest first: smaller packs, checkpointing as few layers as will do, offload, tiling.
The loss's chunk shrinks a little before each of them, and far only when all are in use.

The size of a pack
    How far a pack is worth growing. The host takes about the same time to launch a layer whatever the pack's size. Once
    the card needs longer than that for the layer's matmuls, more tokens buy no time and only cost memory. So a large
    model gets smaller packs than a small one.
"""

import copy
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from ..config import format_bytes
from ..core import MemoryPolicy, PackLimits, Shape
from ..loss.chunked import MIN_CHUNK_TOKENS
from ..memory.activations import SMALLEST_WORTH_MOVING
from ..memory.footprint import Footprint
from ..modules.parts import is_quantised
from ..modules.sharding import whole_shape
from ..utils.system import card_speed, has_own_allocator
from .cost import Cost

_ON_A_CPU = 768
_FEWEST, MOST_TOKENS, _STEP = 1024, 8192, 512
_FEWEST_WITH_WEIGHT_PASSES = 4096
# Tokens times a layer's parameters at which an A100 needs one and a half times as long for a layer as the host does.
_WORK_ON_AN_A100 = 3.3e11
HEADROOM = 1.1  # for what an allocator cannot reuse, and what a kernel allocates for itself
_AFTER_FAILURE = 0.6
LONG_ENOUGH_TO_KEEP_ATTENTION = 8192  # tokens
_SAFE_SHARE = 0.5  # of the room, which a pack may take where it would otherwise be no larger than a micro-batch


def pack_tokens(layers: Sequence[nn.Module], device: torch.device, quantised: bool = False) -> int:
    """The tokens at which a pass through these decoder layers is as efficient as it gets."""
    weights = [weight for layer in layers for weight in layer.parameters()]
    has_experts = any(weight.ndim == 3 and min(weight.shape) > 1 for weight in weights)  # each gets few of the tokens
    if device.type == "cpu":
        if not has_experts:
            return _ON_A_CPU
        return _FEWEST_WITH_WEIGHT_PASSES
    size = sum(whole_shape(weight).numel() for weight in weights) / max(len(layers), 1)
    if has_experts or not size:
        return MOST_TOKENS
    # Dequantising a weight, or adding to its gradient, costs the same for every pack.
    passes = sum(weight.numel() for weight in weights if weight.requires_grad or is_quantised(weight))
    fewest = _FEWEST_WITH_WEIGHT_PASSES if quantised or passes > size * len(layers) / 2 else _FEWEST
    tokens = _WORK_ON_AN_A100 * card_speed(device) / size
    return min(MOST_TOKENS, max(fewest, round(tokens / _STEP) * _STEP))


@dataclass(frozen=True)
class Choices:
    """The remedies that the run may use, and what the user has asked for."""

    layers: int  # that can be checkpointed
    requested: tuple[int, ...]  # checkpointed whether or not memory is short
    offload: str  # "off", "auto" or "always"
    tile: int | None
    chunk: int | None
    chunk_is_fixed: bool = False
    streams: bool = False  # weights or gradients, so each pack moves them all
    gathers: bool = False  # the weights are sharded, so each pack gathers them all

    def usual(self, shape: Shape, cost: Cost) -> MemoryPolicy:
        """The way a pack runs when memory is not short."""
        moved = max((cost.layers[index].boundary for index in self.requested), default=0) * shape.tokens
        offload = self.offload == "always" or (self.offload == "auto" and moved >= SMALLEST_WORTH_MOVING)
        return MemoryPolicy(self.requested, offload, self._tile(shape) if self.requested else None, self.chunk)

    def _tile(self, shape: Shape) -> int | None:
        if self.tile and max(shape.tokens / 2, shape.longest) >= 2 * self.tile:
            return self.tile
        return None

    def first_layers(self, count: int) -> tuple[int, ...]:
        """The requested layers, then the earliest: their recompute comes last, when the others' memory is free."""
        others = sorted(set(range(self.layers)) - set(self.requested))
        return tuple(sorted((*self.requested, *others)[:count]))

    def ladder(self, shape: Shape, cost: Cost) -> Iterator[MemoryPolicy]:
        """Ways to run a pack, from the fastest to the leanest."""
        usual = self.usual(shape, cost)
        rungs = [replace(usual, layers=self.first_layers(n)) for n in range(len(self.requested), self.layers + 1)]
        rung = rungs[-1]
        if self.layers:
            rungs.append(rung := replace(rung, offload=self.offload != "off"))
            rungs.append(rung := replace(rung, tile=self.tile))
        chunks = [self.chunk]
        while not self.chunk_is_fixed and (last := chunks[-1]) and last // 2 >= MIN_CHUNK_TOKENS:
            chunks.append(last // 2)
        yield from (replace(each, chunk=chunk) for each in rungs for chunk in chunks[:3])
        yield replace(rung, chunk=chunks[-1])


@dataclass(frozen=True)
class Sizing:
    """How large a pack is worth making."""

    device: torch.device
    tokens: int  # at which a pass through the layers is as efficient as it gets
    asked: int | None = None  # the user's own limit
    allowance: float = 0  # the bytes that a pack may take on a CPU, where small ones cost time

    def wanted(self, stock: Shape) -> int:
        """On a card, the user's micro-batch is known to fit, and is not worth cutting up."""
        if self.asked or not has_own_allocator(self.device):
            return self.asked or self.tokens
        return max(self.tokens, min(stock.tokens, MOST_TOKENS))

    def for_evaluation(self, stock: Shape) -> PackLimits:
        """Evaluation's packs are no larger than its batches."""
        return PackLimits(self.asked or min(stock.tokens, self.tokens), self.asked or stock.tokens)


@dataclass
class Budget:
    """Arithmetic on the costs. It runs no model and moves no weight."""

    total: int
    fixed: Footprint
    choices: Choices
    cost: Cost
    sizing: Sizing
    stock_peak: float = 0  # within which the checkpointing that was asked for may be left out

    def __post_init__(self) -> None:
        self.room = (self.total - self.fixed.total) / HEADROOM

    def refix(self, fixed: Footprint) -> None:
        """The weights need other room than they did."""
        self.room += (self.fixed.total - fixed.total) / HEADROOM
        self.fixed = fixed

    def without(self, held: float) -> "Budget":
        """What is left while these bytes are held."""
        rest = copy.copy(self)
        rest.room -= held
        return rest

    def fits(self, shape: Shape, policy: MemoryPolicy, room: float | None = None) -> bool:
        if room is None:
            return max(self.cost.peak(shape, policy), self.fixed.stepping) <= self.room
        return self.cost.peak(shape, policy) <= room

    def usual(self, shape: Shape) -> MemoryPolicy:
        """As was asked for, or with as few of those layers checkpointed as keep the pack within the stock peak."""
        asked, room = self.choices.usual(shape, self.cost), min(self.stock_peak / HEADROOM, _SAFE_SHARE * self.room)
        if room <= 0 or asked.tile:  # a long pack is what checkpointing is asked for
            return asked
        fewer = [MemoryPolicy(asked.layers[:count], chunk=asked.chunk) for count in range(len(asked.layers) - 1)]
        return [*fewer, asked][bisect_left(fewer, True, key=lambda policy: self.fits(shape, policy, room))]

    def limits(self, longest: int, stock: Shape) -> PackLimits:
        """How large a step's packs may be. `stock` is its largest micro-batch."""
        sizing, most = self.sizing, self.sizing.wanted(stock)
        if sizing.asked:
            return PackLimits(*[self._pack_limit(most, longest, None)] * 2)
        key_weight = self._key_weight() if sizing.device.type == "cuda" else 0.0
        if self.choices.streams:
            largest = self._largest_pack(2 * MOST_TOKENS, longest, self.leanest, self.room)
            return PackLimits(largest, largest, key_weight)
        if self.choices.gathers:  # a remedy is worth it only to keep the packs as few as the micro-batches
            needed = self._largest_pack(stock.tokens, longest, self.leanest, self.room)
            free = self._largest_pack(2 * max(MOST_TOKENS, stock.tokens), longest, self.usual, _SAFE_SHARE * self.room)
            return PackLimits(max(needed, free), max(needed, free), key_weight)
        usual = self._pack_limit(most, longest, stock)
        to_share = max(usual, self._pack_limit(most + 8 * longest, longest, stock))
        if to_share < longest * 5 // 4 and self.shortfall(Shape.of(1, longest * 5 // 4)) is None:
            to_share = longest * 5 // 4  # one sequence needs a remedy anyway, and its branches may as well join it
        return PackLimits(usual, to_share, key_weight)

    def peak_of_stock(self, micro_batch: Shape, most_logits: float) -> float:
        """About the least that the stock trainer would take, with the checkpointing that was asked for."""
        cost, policy = self.cost, MemoryPolicy(self.choices.requested, chunk=self.choices.chunk)
        inputs = micro_batch.tokens * sum(cost.layers[index].boundary for index in policy.layers)
        share = min(1, most_logits / max(micro_batch.tokens * cost.head.vocab, 1))
        return max(cost.peak(micro_batch, policy), inputs + share * cost.loss(micro_batch, None))

    def leanest(self, shape: Shape) -> MemoryPolicy:
        return list(self.choices.ladder(shape, self.cost))[-1]

    def choose(self, shape: Shape, room: float | None = None) -> MemoryPolicy:
        if self.fits(shape, usual := self.usual(shape), room):
            return usual
        fitting = (each for each in self.choices.ladder(shape, self.cost) if self.fits(shape, each, room))
        return next(fitting, None) or self.leanest(shape)

    def choose_for_pack(self, shape: Shape, is_given: bool) -> MemoryPolicy:
        """On long sequences attention is much of a recompute, so its output is kept where there is room.

        That is the room of a budget that `is_given`, and otherwise the stock peak.
        """
        policy = self.choose(shape)
        if not policy.layers or shape.longest < LONG_ENOUGH_TO_KEEP_ATTENTION:
            return policy
        room = self.room if is_given else min(self.stock_peak / HEADROOM, _SAFE_SHARE * self.room)
        rungs = self.choices.ladder(shape, self.cost) if is_given else [policy]
        keeping = (replace(each, keeps_attention=True) for each in rungs)
        return next((each for each in keeping if self.fits(shape, each, room)), policy)

    def beside_a_trunk(self, shape: Shape) -> float:
        """Its keys and values with their sums, and two copies of the parameters' gradients in the last backward."""
        return 4 * shape.tokens * sum(layer.boundary for layer in self.cost.layers) + 2 * self.fixed.gradients

    def _pack_limit(self, most: int, longest: int, stock: Shape | None) -> int:
        """The largest pack up to `most` tokens that needs no remedy.

        It needs no more memory than the micro-batch `stock` would under Trainer or, where small packs cost time,
        than the allowance, as far as that is a safe share of the room.
        """
        ceiling = float("inf") if stock is None else self.cost.peak(stock, MemoryPolicy(self.choices.requested))
        allowance = math.inf if has_own_allocator(self.sizing.device) else self.sizing.allowance
        ceiling = max(ceiling, min(_SAFE_SHARE * self.room, allowance))

        def too_large(tokens: int) -> bool:
            shape = Shape.of_pack(tokens, longest)
            usual = self.usual(shape)
            is_past_stock = stock is not None and tokens > stock.tokens
            return (is_past_stock and self.cost.peak(shape, usual) * HEADROOM > ceiling) or not self.fits(shape, usual)

        if not too_large(most):
            return most
        return max(1, bisect_left(range(1, most + 1), True, key=too_large))

    def _largest_pack(self, most: int, longest: int, way: Callable[[Shape], MemoryPolicy], room: float) -> int:
        """The largest pack up to `most` tokens that fits the room in this way, for when each pack costs a fetch."""

        def too_large(tokens: int) -> bool:
            shape = Shape.of_pack(tokens, longest)
            return not self.fits(shape, way(shape), room)

        return max(1, bisect_left(range(1, most + 1), True, key=too_large))

    def _key_weight(self) -> float:
        """The memory of a gathered key, as a fraction of a token's."""
        shapes = Shape(4096, 0, 1), Shape(8192, 0, 1), Shape(4096, 0, 1, gathered_keys=1 << 30)
        base, doubled, gathered = (self.cost.peak(each, self.usual(shapes[0])) for each in shapes)
        return min(1.0, (gathered - base) / (1 << 30) / max((doubled - base) / 4096, 1))

    def tighten(self, shape: Shape, policy: MemoryPolicy, divisible: bool) -> bool:
        """Plan for less than this pack was thought to need. False if it already ran in the leanest way."""
        if not divisible and policy == self.leanest(shape):
            return False
        self.room = min(self.room, self.cost.peak(shape, policy) * _AFTER_FAILURE)
        return True

    def shortfall(self, shape: Shape, is_given: bool = True) -> str | None:
        """What to tell the user if the pack cannot fit in any way."""
        if self.fits(shape, self.leanest(shape)):
            return None
        activations, loss = (part * HEADROOM for part in self.cost.parts(shape, self.leanest(shape)))
        limit, remedy = ("memory_budget is", "Raise the budget") if is_given else ("The device has", "Use a larger one")
        needed = self.fixed.total + max(activations + loss, self.fixed.stepping * HEADROOM)
        stepping = f", and then the optimizer's step {format_bytes(self.fixed.stepping)}" * bool(self.fixed.stepping)
        return (
            f"{limit} {format_bytes(self.total)}, but a sequence of {shape.longest:,} tokens needs at least "
            f"{format_bytes(needed)}: {self.fixed}, activations "
            f"{format_bytes(activations)}, loss {format_bytes(loss)}{stepping}. {remedy}, or {self.remedies(shape)}."
        )

    def remedies(self, shape: Shape) -> str:
        choices, fixed = self.choices, self.fixed
        trains_much = fixed.gradients + fixed.optimizer > fixed.weights / 2
        advice = {
            "shorten the sequences": True,
            "lower the batch size": shape.tokens > shape.longest,
            "allow offload": bool(choices.layers) and choices.offload == "off",
            "allow tile_mlp": bool(choices.layers) and choices.tile is None,
            "allow fused_loss, with a loss that needs no full logits": choices.chunk is None,
            "train LoRA adapters or use an 8-bit optimizer": trains_much and not fixed.trains_adapters,
            "lower the adapters' rank": trains_much and fixed.trains_adapters,
            "load the model in 4 bits": not fixed.is_quantised,
            "choose a smaller model": True,
        }
        return "; or ".join(text for text, helps in advice.items() if helps)


def tile_tokens(device: torch.device) -> int:
    """Enough for the matmuls to run at full rate."""
    if device.type == "cpu":
        return 512
    return 4096
