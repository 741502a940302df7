"""What a pack costs in memory: measured on a few tokens, then scaled. The planner and the estimate share this.

One forward pass runs under saved-tensor hooks that count each storage and keep none. Its length is a prime, so a
tensor's size shows whether it grows with the tokens, with their square, or not at all.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ..core import MemoryPolicy, Shape
from ..packing.attention_calls import LONGEST_WHOLE, pairs_at_once
from ..packing.mixers import find_mixers
from ..utils import compat
from ..utils.model import lora_layers, text_config
from ..utils.walk import all_buffers, all_modules, all_parameters

_MASK_BYTES = 3  # a pair: the shared boolean mask, and its copy in half precision
_SCORE_BYTES = 18  # a head's score of a pair, its probability and their gradients, in fp32
_ROW_STEP_BYTES = 2 << 20
_PRIMES = (17, 19, 23, 29, 31, 37, 61, 67, 113, 127, 239, 241, 251, 257)


@dataclass
class Bytes:
    fixed: float = 0
    per_token: float = 0
    per_pair: float = 0

    def at(self, shape: Shape) -> float:
        return self.fixed + self.per_token * shape.tokens + self.per_pair * shape.attention_pairs


class Blocks(NamedTuple):
    device: torch.device
    scoring_heads: int  # whose scores are built, as eager attention does; 0 under SDPA


@dataclass
class LayerCost:
    saved: Bytes = field(default_factory=Bytes)
    boundary: float = 0  # per token: the input, which is all that a checkpoint saves
    in_blocks: float = 0  # per token: the part of `saved` that tiling removes
    widest: Bytes = field(default_factory=Bytes)  # the largest tensor of each kind
    in_mixers: float = 0  # per token: the part of `saved` that grows with a mixer's rows
    in_experts: Bytes = field(default_factory=Bytes)  # what their backward holds for a while
    weight_copies: int = 0  # what its linear layers hold for a moment
    blocks: Blocks | None = None  # where attention runs on a layout
    workspace: float = 0  # per row of `Shape.workspace_rows`
    window: float = math.inf  # past a sliding window, attention saves a mask that a short trial does not show

    def held(self, shape: Shape) -> float:
        held = self.saved.at(shape._replace(attention_pairs=self._kept_pairs(shape)))
        held += self.in_mixers * max(shape.mixer_rows - shape.tokens, 0)
        has_mask = self.blocks is None and shape.longest > self.window
        return held + (_MASK_BYTES * shape.attention_pairs if has_mask else 0)

    def _kept_pairs(self, shape: Shape) -> int:
        """On a layout, a long sequence's scores are made again in backward."""
        if self.blocks is None or shape.longest <= LONGEST_WHOLE:
            return shape.attention_pairs
        return (shape.tokens - shape.longest) * LONGEST_WHOLE // 2

    def working(self, shape: Shape, tile: int | None) -> tuple[float, float]:
        """What it holds once recomputed, and the gradients and temporaries that its backward adds."""
        whole = shape.tokens if tile is None or shape.tokens < 2 * tile or not self.in_blocks else tile
        held = self.held(shape) - self.in_blocks * (shape.tokens - whole)
        wide = max(3 * self.widest.per_token * whole, 2 * self.widest.per_pair * self._kept_pairs(shape))
        wide = max(wide, self.in_experts.at(shape._replace(tokens=whole)))
        if self.blocks is not None and self.blocks.scoring_heads:
            pairs = pairs_at_once(shape, self.blocks.scoring_heads, self.window, self.blocks.device)
            wide = max(wide, _SCORE_BYTES * self.blocks.scoring_heads * pairs + 4 * self.boundary * shape.tokens)
        keys = 4 * self.boundary * shape.gathered_keys  # keys, values and their gradients
        keys += self.workspace * shape.workspace_rows
        largest = max(wide + self.weight_copies, 4 * self.boundary * shape.tokens + keys)
        return held, largest + 2 * self.boundary * shape.tokens


@dataclass
class Head:
    vocab: int = 0
    width: int = 0
    itemsize: int = 4  # of the compute dtype
    extra: int = 0  # bytes that the loss holds whatever the chunk: a cast or dequantised weight, a gradient's sum


@dataclass
class Cost:
    layers: list[LayerCost]
    outside: Bytes
    head: Head

    def loss(self, shape: Shape, chunk: int | None) -> float:
        head = self.head
        if chunk is None:  # the logits in fp32, their log-softmax and its gradient
            return 12 * head.vocab * max(shape.tokens, shape.logits)
        logits = min(chunk, shape.tokens) * head.vocab
        return head.extra + min(4 * logits, _ROW_STEP_BYTES) + head.itemsize * (logits + 2 * shape.tokens * head.width)

    def parts(self, shape: Shape, policy: MemoryPolicy) -> tuple[float, float]:
        """Activations and loss, at whichever moment their sum is highest."""
        chosen = set(policy.layers)
        waiting = [self.layers[index].boundary * shape.tokens for index in chosen]
        kept = self.outside.at(shape) + sum(sorted(waiting)[-2:] if policy.offload else waiting)
        below = in_backward = 0.0
        for (layer, is_chosen), alike in groupby((layer, index in chosen) for index, layer in enumerate(self.layers)):
            held, temporary = layer.working(shape, policy.tile if is_chosen else None)
            below += 0 if is_chosen else held * len(list(alike))
            in_backward = max(in_backward, below + temporary + (held if is_chosen else 0))
        loss = self.loss(shape, policy.chunk)
        return (kept + below, loss) if below + loss >= in_backward else (kept + in_backward, 0)

    def peak(self, shape: Shape, policy: MemoryPolicy) -> float:
        return sum(self.parts(shape, policy))

    def offloaded(self, shape: Shape, policy: MemoryPolicy) -> float:
        return sum(self.layers[index].boundary for index in policy.layers) * shape.tokens * policy.offload


def on_layout(cost: Cost, model: nn.Module, device: torch.device) -> None:
    """Price attention as it runs on a layout, where it builds no mask or scores of a whole long sequence."""
    config = text_config(model)
    heads = getattr(config, "num_attention_heads", 0) if compat.attention_name(config) == "eager" else 0
    for layer in cost.layers:
        layer.blocks = Blocks(device, heads if not layer.in_mixers or layer.saved.per_pair else 0)


def guess(layers: int, head: Head) -> Cost:
    """For a model that cannot be run on token ids alone: the proportions of a usual transformer."""
    unit = max(head.width, 1) * head.itemsize
    return Cost(
        [LayerCost(Bytes(0, 20 * unit), unit, 0, Bytes(0, 4 * unit)) for _ in range(layers)], Bytes(0, unit), head
    )


def trial_length(model: nn.Module, about: int) -> int:
    """A prime near `about` that divides none of the model's own sizes."""
    sizes = {size for parameter in all_parameters(model) for size in parameter.shape}
    return min(_PRIMES, key=lambda prime: (any(size and size % prime == 0 for size in sizes), abs(prime - about)))


def measure(
    model: nn.Module,
    forward: Callable[[int], Any],
    tokens: int,
    layers: Sequence[nn.Module],
    blocks: Sequence[Sequence[nn.Module]],
    head: Head,
) -> Cost:
    """Count what `forward(tokens)`, a pass over one sequence with no layer checkpointed, saves for backward."""
    meter = _Meter(model, tokens, Cost([LayerCost() for _ in layers], Bytes(), head))
    with ExitStack() as stack:
        for layer, cost, own in zip(layers, meter.cost.layers, blocks, strict=True):
            stack.enter_context(layer.register_forward_pre_hook(partial(meter.enter_layer, cost), with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(meter.leave_layer))
            cost.window = _sliding_window(layer, tokens)
            for mixer in find_mixers(layer):
                stack.enter_context(mixer.register_forward_pre_hook(partial(meter.note_mixer, True)))
                stack.enter_context(mixer.register_forward_hook(partial(meter.note_mixer, False)))
            for block in own:
                stack.enter_context(block.register_forward_pre_hook(partial(meter.note_block, True)))
                stack.enter_context(block.register_forward_hook(partial(meter.note_block, False)))
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(meter.pack, lambda nothing: nothing):
            forward(tokens)
    layer_costs = meter.cost.layers
    meter.cost.layers = [layer_costs[layer_costs.index(each)] for each in layer_costs]  # equal ones are priced once
    return meter.cost


def _sliding_window(layer: nn.Module, tokens: int) -> float:
    """The attention module holds it where only some layers slide, and the config where all do."""
    modules = [vars(module) for module in all_modules(layer)]
    windows = [each["sliding_window"] for each in modules if "sliding_window" in each]
    windows = windows or [getattr(each.get("config"), "sliding_window", None) for each in modules]
    return min((window for window in windows if isinstance(window, int) and window > tokens), default=math.inf)


def _factor_shapes(layer: Any) -> list[tuple[int, ...]]:
    """Those in which PEFT casts an adapter on stacked experts."""
    count = getattr(layer, "num_experts", 1)
    sides = (layer.in_features, layer.out_features) if count > 1 else ()
    return [tuple(sorted((count, rank, side))) for side in sides for rank in layer.r.values()]


class _Meter:
    def __init__(self, model: nn.Module, tokens: int, cost: Cost) -> None:
        self.tokens, self.cost = tokens, cost
        weights = [p for p in (*all_parameters(model), *all_buffers(model)) if not hasattr(p, "__tensor_flatten__")]
        self.seen = {StorageWeakRef(weight.untyped_storage()) for weight in weights}
        self.weight_shapes = {tuple(sorted(p.shape)) for p in all_parameters(model)}
        self.weight_shapes |= {shape for module in lora_layers(model) for shape in _factor_shapes(module)}
        self.layer: LayerCost | None = None
        self.in_block = False
        self.in_mixer = False

    def enter_layer(self, cost: LayerCost, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.layer = cost
        hidden = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        cost.boundary += 0 if hidden is None else hidden.nbytes / self.tokens

    def leave_layer(self, *_: object) -> None:
        self.layer = None

    def note_block(self, inside: bool, *_: object) -> None:
        self.in_block = inside

    def note_mixer(self, inside: bool, *_: object) -> None:
        self.in_mixer = inside

    def pack(self, tensor: Tensor) -> Any:
        if isinstance(compat.base_of(tensor), nn.Parameter) or hasattr(tensor, "__tensor_flatten__"):
            return None
        storage = tensor.untyped_storage()
        if (reference := StorageWeakRef(storage)) in self.seen:
            return None
        self.seen.add(reference)
        if tuple(sorted(tensor.shape)) in self.weight_shapes:  # autocast's copy of a weight
            kind, size = "fixed", float(storage.nbytes())
        elif tensor.numel() % self.tokens**2 == 0:
            kind, size = "per_pair", storage.nbytes() / self.tokens**2
        else:
            kind, size = "per_token", storage.nbytes() / self.tokens
        total = self.cost.outside if self.layer is None else self.layer.saved
        setattr(total, kind, getattr(total, kind) + size)
        if self.layer is not None:
            setattr(self.layer.widest, kind, max(getattr(self.layer.widest, kind), size))
            self.layer.in_mixers += size if self.in_mixer and kind == "per_token" else 0
            self.layer.in_blocks += size if self.in_block and kind == "per_token" else 0
        return None
