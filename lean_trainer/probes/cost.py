"""Measuring what a model saves for backward, from which `planning/cost.py` prices every pack.

One forward pass runs under saved-tensor hooks that count each storage and keep none. Its length is a prime, so a
tensor's size shows whether it grows with the tokens, with their square, or not at all.
"""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from .. import compat
from ..core import Repeat, RunContext
from ..memory.footprint import DEVICE_RESERVE, Footprint, Head, footprint, gathered_bytes, head_cost, whole_bytes
from ..memory.layer_scope import Checkpointing, Layers, Tiling
from ..memory.tiers import Tiers
from ..modules.parts import find_head, input_embeddings, lora_layers, text_config
from ..modules.sharding import FSDP, ZERO_3, whole_shape
from ..modules.trial import trial, without_repeats
from ..ops.attention import has_flash
from ..planning.cost import Bytes, Cost, LayerCost, guess, on_layout, price_experts, price_weight_copies
from ..sequence.mixers import find_mixers
from ..utils import system

_PRIMES = (17, 19, 23, 29, 31, 37, 61, 67, 113, 127, 239, 241, 251, 257)
_GRAIN = 32 << 20  # what is held besides the model is rounded up to this, so that the same run gets the same plan


def trial_length(model: nn.Module, about: int) -> int:
    """A prime near `about` that divides none of the model's own sizes."""
    sizes = {size for parameter in model.parameters() for size in whole_shape(parameter)}
    return min(_PRIMES, key=lambda prime: (any(size and size % prime == 0 for size in sizes), abs(prime - about)))


def measure(
    model: nn.Module,
    forward: Callable[[int], Any],
    tokens: int,
    device: torch.device,
    layers: Sequence[nn.Module],
    blocks: Sequence[Sequence[nn.Module]],
    head: Head,
    repeats: Collection[Repeat],
) -> Cost:
    """Count what `forward(tokens)`, a pass over one sequence with no layer checkpointed, saves for backward."""
    like = {each.stack[each.place]: each.last for each in repeats}
    costs = {layer: LayerCost(window=_sliding_window(layer, tokens)) for layer in layers if layer not in like}
    with without_repeats(repeats), trial(model, device, training=True), ExitStack() as stack:
        meter = _Meter(model, tokens, Cost([costs[like.get(layer, layer)] for layer in layers], Bytes(), head))
        for layer, own in zip(layers, blocks, strict=True):
            if layer in costs:
                meter.watch(layer, costs[layer], own, stack)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(meter.pack, lambda nothing: nothing):
            forward(tokens)
    return meter.cost


def _sliding_window(layer: nn.Module, tokens: int) -> float:
    """The attention module holds it where only some layers slide, and the config where all do."""
    modules = [vars(module) for module in layer.modules()]
    windows = [each["sliding_window"] for each in modules if "sliding_window" in each]
    windows = windows or [getattr(each.get("config"), "sliding_window", None) for each in modules]
    return min((window for window in windows if isinstance(window, int) and window > tokens), default=math.inf)


def _factor_shapes(layer: Any) -> list[tuple[int, ...]]:
    """The shapes in which PEFT casts an adapter on stacked experts."""
    count = getattr(layer, "num_experts", 1)
    sides = (layer.in_features, layer.out_features) if count > 1 else ()
    return [tuple(sorted((count, rank, side))) for side in sides for rank in layer.r.values()]


class _Meter:
    def __init__(self, model: nn.Module, tokens: int, cost: Cost) -> None:
        self.tokens, self.cost = tokens, cost
        weights = [p for p in (*model.parameters(), *model.buffers()) if not hasattr(p, "__tensor_flatten__")]
        self.seen = {StorageWeakRef(weight.untyped_storage()) for weight in weights}
        self.weight_shapes = {tuple(sorted(whole_shape(p))) for p in model.parameters()}
        self.weight_shapes |= {shape for module in lora_layers(model) for shape in _factor_shapes(module)}
        self.layer: LayerCost | None = None
        self.in_block = False
        self.in_mixer = False

    def watch(self, layer: nn.Module, cost: LayerCost, blocks: Sequence[nn.Module], stack: ExitStack) -> None:
        stack.enter_context(layer.register_forward_pre_hook(partial(self.enter_layer, cost), with_kwargs=True))
        stack.enter_context(layer.register_forward_hook(self.leave_layer))
        for note, modules in (self.note_mixer, find_mixers(layer)), (self.note_block, blocks):
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(partial(note, True)))
                stack.enter_context(module.register_forward_hook(partial(note, False)))

    def enter_layer(self, cost: LayerCost, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.layer = cost
        hidden = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if hidden is not None:
            cost.boundary += hidden.nbytes / self.tokens

    def leave_layer(self, *_: object) -> None:
        self.layer = None

    def note_block(self, inside: bool, *_: object) -> None:
        self.in_block = inside

    def note_mixer(self, inside: bool, *_: object) -> None:
        self.in_mixer = inside

    def pack(self, tensor: Tensor) -> Any:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(compat.view_base(tensor), nn.Parameter)
        if is_weight or hasattr(tensor, "__tensor_flatten__"):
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
            if self.in_mixer and kind == "per_token":
                self.layer.in_mixers += size
            if self.in_block and kind == "per_token":
                self.layer.in_blocks += size
        return None


def run_footprint(models: Sequence[nn.Module], context: RunContext, tiers: Tiers, devices: int) -> Footprint:
    """What the run holds whatever its batches. The first of the models is the one that trains."""
    all_models = nn.ModuleList(models)
    fixed = footprint(models[0], context.optimizer)
    fixed = replace(fixed, weights=footprint(all_models, "sgd").weights).less(tiers.relief())
    if system.has_own_allocator(context.device):
        other = DEVICE_RESERVE * devices
    else:
        system.trim_heap()
        known = fixed.weights + (fixed.optimizer if context.optimizer_has_state else 0)
        known += tiers.kept_bytes - (0 if tiers.streamer is None else tiers.streamer.bytes_in_flight)
        known -= tiers.unread_bytes(all_models)
        other = (max(0, system.resident_bytes() - known) // _GRAIN + 2) * _GRAIN
    if context.config.memory_budget is None:  # a budget that is given is for training alone
        other += int(context.reserved_share * system.capacity(context.device))
    gradients = fixed.gradients + sum(weight.nbytes for weight in context.in_buckets)
    if context.holds_whole_gradients:
        gradients += whole_bytes(each for each in models[0].parameters() if each.requires_grad)
    if context.sharding in (FSDP, ZERO_3):
        fixed = replace(fixed, weights=fixed.weights + gathered_bytes(models[0], Layers(models[0]).all))
    return replace(fixed, gradients=gradients, optimizer=fixed.optimizer // context.optimizer_shards, other=other)


class Costing:
    """`run_tokens(n)` makes a training forward over one sequence of n tokens."""

    def __init__(
        self,
        model: nn.Module,
        context: RunContext,
        checkpointing: Checkpointing,
        tiling: Tiling,
        run_tokens: Callable[[int], object],
    ) -> None:
        self.model, self.context, self.run_tokens = model, context, run_tokens
        self.checkpointing, self.tiling = checkpointing, tiling
        weight = getattr(input_embeddings(model), "weight", None)
        self.dtype = context.autocast or (torch.float32 if weight is None else weight.dtype)
        self.head = head_cost(find_head(model), self.dtype)
        self.guessed: str | None = None  # why the cost could not be measured

    def cost(self, about: int, *, uses_layouts: bool, fuses_experts: bool) -> Cost:
        """From a sequence of about this many tokens, or else a guess. All ranks call this together."""
        takes_ids = getattr(self.model, "main_input_name", "input_ids") == "input_ids"
        self.guessed = self.context.unsupported or (None if takes_ids else "it does not take token ids")
        if not self.guessed:
            try:
                return self._measured(about, uses_layouts, fuses_experts)
            except Exception as error:  # it needs more than token ids, or there is no room even for this
                self.guessed = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:80]}"
        return guess(len(self.checkpointing.layers.all), self.head)

    def _measured(self, about: int, uses_layouts: bool, fuses_experts: bool) -> Cost:
        layers, device = self.checkpointing.layers, self.context.device
        tokens = trial_length(self.model, about if self.context.sharding is None else 0)
        blocks = self.tiling.tiler.blocks
        plain = nullcontext() if self.checkpointing.obstacle else layers.checkpointed(())
        with plain, ExitStack() as stack:
            if device.type == "cpu":  # the graph's nodes stay, and pin the pages of the freed tensors between them
                heap = system.HeapWatch(ceiling=0)
                for layer in layers.all:
                    stack.enter_context(layer.register_forward_hook(heap))
            cost = measure(
                self.model, self.run_tokens, tokens, device, layers.all, blocks, self.head, self.checkpointing.repeats
            )
        for layer_cost in cost.layers:
            layer_cost.workspace = self._workspace_per_row()
        price_experts(cost.layers, layers.all, self.dtype, device, fused=fuses_experts)
        price_weight_copies(cost.layers, layers.all, self.dtype)
        if uses_layouts:
            on_layout(cost, self.model, device)
        cost.layers = [cost.layers[cost.layers.index(each)] for each in cost.layers]  # equal ones are priced once
        return cost

    def _workspace_per_row(self) -> int:
        """Without the flash kernel, attention's backward on a GPU keeps the queries' gradient in fp32."""
        device, config = self.context.device, text_config(self.model)
        if device.type != "cuda" or has_flash(device, self.dtype):
            return 0
        heads, width = (getattr(config, name, None) for name in ("num_attention_heads", "head_dim"))
        return 4 * (heads * width if isinstance(heads, int) and isinstance(width, int) else self.head.width)
