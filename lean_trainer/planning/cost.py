"""What a pack costs in memory, scaled from what `probes/cost.py` has measured. Nothing here runs the model.

What stacked experts add to a layer's cost beside the tensors that they save.

Copies of a weight
    The tensors of a weight's size that a linear layer holds for a moment, which no count of saved tensors shows. A
    quantised weight is dequantised, a weight in another dtype is cast, and a trained weight's gradient is made before
    it is added to the one that is there. In a large model on a short pack they exceed the layer's activations.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import compat
from ..core import MemoryPolicy, Shape
from ..layers.experts import outermost, why_stock, wrappers_of
from ..memory.footprint import Head, local_bytes
from ..modules.parts import expert_modules, is_experts, is_hqq, is_quantised, stack_names, stack_of, text_config
from ..modules.sharding import whole_shape
from ..ops.experts import LARGEST_BIN, has_grouped_matmul
from ..sequence.backends import LONGEST_WHOLE, pairs_at_once
from ..utils.nf4 import NF4Stack

_MASK_BYTES = 3  # a pair: the shared boolean mask, and its copy in half precision
_SCORE_BYTES = 18  # a head's score of a pair, its probability and their gradients, in fp32
_ROW_STEP_BYTES = 2 << 20
_PADDING = 1.5  # rows in padded calls, for each real one
_WITH_ITS_CODES = 1.3  # a dequantised weight, and the gathered codes from which it is made
_SMALLEST_ALLOWANCE = 64 << 20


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
    gradient_sums: int = 0  # of a block's weights, which autograd holds while its tiles add to them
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
        copies = self.weight_copies + self.gradient_sums * (whole < shape.tokens)
        largest = max(wide + copies, 4 * self.boundary * shape.tokens + keys)
        return held, largest + 2 * self.boundary * shape.tokens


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
        if policy.keeps_attention:  # the heads together may be twice as wide as the layer's input
            kept += 2 * sum(waiting)
        below = in_backward = 0.0
        for (layer, is_chosen), alike in groupby((layer, index in chosen) for index, layer in enumerate(self.layers)):
            held, temporary = layer.working(shape, policy.tile if is_chosen else None)
            if not is_chosen:
                below += held * len(list(alike))
            in_backward = max(in_backward, below + temporary + (held if is_chosen else 0))
        loss = self.loss(shape, policy.chunk)
        if below + loss >= in_backward:
            return (kept + below, loss)
        return (kept + in_backward, 0)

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


def stacks_of(module: nn.Module) -> list[Tensor]:
    found = (stack_of(each, name) for each in expert_modules(module) for name in stack_names(each))
    return [stack for stack in found if stack is not None and len(whole_shape(stack)) == 3]


def dense_copies(layer: nn.Module) -> int:
    """The bytes of PEFT's copies of the adapted stacks, which the stock way keeps for backward."""
    wrappers = [wrapper for each in outermost(layer) for wrapper in wrappers_of(each)[0]]
    return sum(whole_shape(each.get_param()).numel() * each.get_param().itemsize for each in wrappers)


def pack_allowance(model: nn.Module) -> float:
    """What a pack may take on a CPU. Each pack reads all the experts, so many of them repay a large one."""
    size = sum(map(local_bytes, stacks_of(model)))
    if not size:
        return 0
    return max(size / 4, _SMALLEST_ALLOWANCE)


def price_experts(
    costs: Sequence[LayerCost],
    layers: Sequence[nn.Module],
    dtype: torch.dtype,
    device: torch.device,
    *,
    fused: bool,
    quantised: bool = False,
) -> None:
    for cost, layer in _one_of_each(costs, layers):
        for module in outermost(layer):
            experts = wrappers_of(module)[1]
            if is_experts(experts) and len(stacks := stacks_of(experts)) == 2:
                is_fused = fused and not why_stock(module)
                cost.in_experts = _working_set(module, stacks[0], dtype, device, is_fused, quantised)


def _working_set(
    module: nn.Module, stack: Tensor, dtype: torch.dtype, device: torch.device, is_fused: bool, quantised: bool
) -> Bytes:
    """`stack` is the first, and the larger."""
    wrappers, experts = wrappers_of(module)
    chosen = getattr(experts.config.get_text_config(), "num_experts_per_tok", None) or 2
    shape = whole_shape(stack)
    rows = 2 * chosen * sum(shape[1:]) * dtype.itemsize  # the input's and the output's gradients, twice each
    whole = shape.numel() * dtype.itemsize
    gradient = whole if stack.requires_grad or (wrappers and not is_fused) else 0
    if not is_fused:
        return Bytes(gradient, rows / 2)
    is_dense = not (quantised or isinstance(stack, NF4Stack)) and stack.dtype == dtype
    factors = sum(each.numel() for wrapper in wrappers[:1] for each in wrapper.parameters() if each.requires_grad)
    fixed = gradient + factors * (dtype.itemsize + 4)  # their casts and their gradients
    if device.type == "cpu":
        return Bytes(fixed + (0 if is_dense else whole / shape[0]), rows)
    if is_dense and torch.cuda.is_available() and has_grouped_matmul(device, dtype):
        return Bytes(fixed, rows)
    return Bytes(fixed + LARGEST_BIN * whole * (1 if is_dense else _WITH_ITS_CODES), rows * _PADDING)


def price_weight_copies(
    costs: Sequence[LayerCost], layers: Sequence[nn.Module], dtype: torch.dtype, quantised: bool = False
) -> None:
    """With `quantised`, frozen weights count as such although they are not, as in an estimate."""
    for cost, layer in _one_of_each(costs, layers):
        for block in layer.modules():
            children = [getattr(each, "base_layer", each) for each in compat.own_children(block).values()]
            linears = list(filter(_is_linear, children))
            copy = max((_copy_bytes(each, dtype, quantised) for each in linears), default=0)
            gradients = sum(map(_gradient_bytes, linears))  # a fused MLP returns all of its own together
            cost.weight_copies = max(cost.weight_copies, copy + gradients)
            cost.gradient_sums = max(cost.gradient_sums, gradients)


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_hqq(module)


def _copy_bytes(linear: Any, dtype: torch.dtype, quantised: bool) -> int:
    size = linear.in_features * linear.out_features
    weight = compat.own_parameters(linear).get("weight")
    if weight is None:  # HQQ's or a parametrised one, which is made for each call
        return size * dtype.itemsize
    is_packed = is_quantised(weight) or (quantised and not weight.requires_grad)
    dense_dtype = getattr(getattr(weight, "quant_state", None), "dtype", weight.dtype)
    dequantised = size * max(dense_dtype.itemsize, 2) if is_packed else 0
    return dequantised + (0 if dense_dtype == dtype else size * dtype.itemsize)


def _gradient_bytes(linear: Any) -> int:
    weight = compat.own_parameters(linear).get("weight")
    if weight is None or not weight.requires_grad:
        return 0
    return linear.in_features * linear.out_features * weight.itemsize


def _one_of_each(costs: Sequence[LayerCost], layers: Sequence[nn.Module]) -> Iterable[tuple[LayerCost, nn.Module]]:
    """The layers of one kind share their cost."""
    return {id(cost): (cost, layer) for cost, layer in zip(costs, layers, strict=True)}.values()
