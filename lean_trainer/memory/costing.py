"""Finding out what a run's real model holds and what its packs cost, for the planner."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace

import torch
from torch import nn

from ..core import RunContext
from ..ops.attention import has_flash
from ..utils import system
from ..utils.model import find_head, input_embeddings, text_config
from ..utils.probing import trial
from .checkpointing import Checkpointing
from .cost import Cost, guess, measure, on_layout, trial_length
from .experts import price_experts
from .footprint import DEVICE_RESERVE, Footprint, footprint, head_cost
from .tiling import Tiling
from .weight_copies import price_weight_copies
from .weights.tiers import Tiers

_GRAIN = 32 << 20  # what is held besides the model is rounded up to this, so that the same run gets the same plan


def run_footprint(models: Sequence[nn.Module], context: RunContext, tiers: Tiers, devices: int) -> Footprint:
    """What the run holds whatever its batches. The first of the models is the one that trains."""
    fixed = footprint(models[0], context.optimizer)
    fixed = replace(fixed, weights=footprint(nn.ModuleList(models), "sgd").weights - tiers.relief)
    if system.has_own_allocator(context.device):
        other = DEVICE_RESERVE * devices
    else:
        system.trim_heap()
        known = fixed.weights + (fixed.optimizer if context.optimizer_has_state else 0)
        known += tiers.kept_bytes - (0 if tiers.streamer is None else tiers.streamer.bytes_in_flight)
        other = (max(0, system.resident_bytes() - known) // _GRAIN + 2) * _GRAIN
    return replace(fixed, optimizer=fixed.optimizer // context.optimizer_shards, other=other)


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
        plain = nullcontext() if self.checkpointing.obstacle else layers.checkpointed(())
        with trial(self.model, device, training=True), plain, ExitStack() as stack:
            if device.type == "cpu":  # the graph's nodes stay, and pin the pages of the freed tensors between them
                heap = system.HeapWatch(ceiling=0)
                for layer in layers.all:
                    stack.enter_context(layer.register_forward_hook(heap))
            cost = measure(self.model, self.run_tokens, tokens, layers.all, self.tiling.tiler.blocks, self.head)
        for layer_cost in cost.layers:
            layer_cost.workspace = self._workspace_per_row()
        price_experts(cost.layers, layers.all, self.dtype, device, fused=fuses_experts)
        price_weight_copies(cost.layers, layers.all, self.dtype)
        if uses_layouts:
            on_layout(cost, self.model, device)
        return cost

    def _workspace_per_row(self) -> int:
        """Without the flash kernel, attention's backward on a GPU keeps the queries' gradient in fp32."""
        device, config = self.context.device, text_config(self.model)
        if device.type != "cuda" or has_flash(device, self.dtype):
            return 0
        heads, width = (getattr(config, name, None) for name in ("num_attention_heads", "head_dim"))
        return 4 * (heads * width if isinstance(heads, int) and isinstance(width, int) else self.head.width)
