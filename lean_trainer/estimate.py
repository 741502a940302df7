"""Will it fit? The planner's arithmetic on a model made of fake tensors, so no weight is loaded or allocated."""

import copy
import math
import os
import textwrap
from bisect import bisect_left
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from . import compat
from .config import check_choice, format_bytes, parse_bytes
from .core import MemoryPolicy, PackLimits, Shape
from .layers.experts import expert_forwards, outermost
from .layers.forwards import installed
from .layers.fused import find_norms, fused_norms
from .layers.gated_mlp import find_mlps, fused_mlps
from .layers.lora import fused_lora, is_dense
from .loss.chunked import default_chunk_tokens
from .memory.activations import room_for_offload
from .memory.footprint import DEVICE_RESERVE, Footprint, footprint, gathered_bytes, head_cost, whole_bytes
from .memory.layer_scope import Layers
from .memory.parking import is_movable, stepping_bytes
from .memory.tiling import Tiler
from .memory.traffic import Stored, Traffic
from .modules.parts import find_backbone, find_head, lora_layers, text_config, without_peft
from .modules.trial import find_repeats
from .plan import html_table
from .planning.cost import Cost, on_layout, price_experts, price_weight_copies, stacks_of
from .planning.leaving import Leaving, Streaming, leaving_of
from .planning.packs import Rules, Span, plan_packs
from .planning.policy import Choices, Sizing, pack_tokens, tile_tokens
from .probes.cost import measure, trial_length
from .utils.nf4 import BYTES_PER_WEIGHT

_LONGEST = 1 << 24
Size = int | str


@dataclass(frozen=True)
class Usage:
    """Bytes at the peak of a step. `host` is what offload has moved off the device, and is not in `total`."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    loss: int
    host: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.loss


@dataclass(frozen=True, repr=False)
class MemoryEstimate:
    """`lean` and `stock` are what `LeanTrainer` and `Trainer` would hold. It prints as a table."""

    lean: Usage
    stock: Usage
    title: str
    _sides: tuple["_Side", "_Side"] = field(compare=False)
    _note: str = field(default="", compare=False)

    def fits(self, memory: Size, *, host: Size | None = None, disk: Size | None = None) -> bool:
        """Whether `LeanTrainer` fits a device of this size, with room for its driver and allocator.

        What leaves the device needs room in the `host`'s free memory or on the `disk`. With neither given, both are
        this machine's.
        """
        return self._sides[0].fits(self.lean, parse_bytes(memory), sum(_room(host, disk)))

    def streaming(self, memory: Size, *, host: Size | None = None, disk: Size | None = None) -> Streaming:
        """What would have to leave a device of this size, and what that would cost a step."""
        side = self._sides[0]
        room = max(0, _room(host, disk)[0] - self.lean.host * side.leaving.ranks)
        moved, stored = side.moved(self.lean, parse_bytes(memory), math.inf)[0], {}
        for kind in ("frozen", "trained", "gradients", "state"):  # what is touched most gets the host's memory
            in_memory = min(moved[kind], room // side.leaving.copies(kind))
            stored[kind] = Stored(in_memory, moved[kind] - in_memory)
            room -= in_memory * side.leaving.copies(kind)
        return Streaming.of(Traffic(**stored, packs=1, on_a_cpu=side.on_a_cpu), side.parameters, side.device)

    def longest_row(
        self, memory: Size, *, stock: bool = False, host: Size | None = None, disk: Size | None = None
    ) -> int:
        """The most tokens in one sequence that fit in that way, whatever the model's own context length."""
        side, sizes = self._sides[stock], (parse_bytes(memory), sum(_room(host, disk)))
        return bisect_left(range(1, _LONGEST), True, key=lambda n: not side.fits(side.usage(Shape.of(1, n)), *sizes))

    def _rows(self) -> list[tuple[str, ...]]:
        names = ("weights", "gradients", "optimizer", "activations", "loss", "total", "host")
        rows = [(name, *(format_bytes(getattr(side, name)) for side in (self.lean, self.stock))) for name in names]
        return [("estimate", "LeanTrainer", "Trainer"), *rows]

    def __repr__(self) -> str:
        rows = [f"  {a:<12}{b:>12}{c:>12}" for a, b, c in self._rows()]
        return "\n".join([self.title, *rows, *textwrap.wrap(self._note, 100)])

    def _repr_html_(self) -> str:
        heading, *rows = self._rows()
        return html_table([(self.title, *heading[1:]), *rows]) + f"<p>{self._note}</p>"


@dataclass(frozen=True)
class _Side:
    fixed: Footprint
    cost: Cost
    choices: Choices
    is_lean: bool
    device: torch.device
    parameters: int
    leaving: Leaving = Leaving()

    @property
    def on_a_cpu(self) -> bool:
        return self.device.type == "cpu"

    def usage(self, shape: Shape) -> Usage:
        """The least that a step needs, for which the planner sends each sequence alone."""
        policy = MemoryPolicy(self.choices.requested)
        if self.is_lean:
            spans = [Span(shape.longest)] * (shape.tokens // shape.longest)
            packs = plan_packs(spans, PackLimits(shape.longest, shape.longest), Rules())
            shape = Shape.of_pack(max(pack.tokens for pack in packs), shape.longest)
            policy = self.choices.usual(shape, self.cost)
        activations, loss = self.cost.parts(shape, policy)
        fixed, host = self.fixed, self.cost.offloaded(shape, policy)
        if fixed.stepping > activations + loss:  # the peak is in the optimizer's step
            activations, loss = fixed.stepping, 0
        return Usage(fixed.weights, fixed.gradients, fixed.optimizer, int(activations), int(loss), int(host))

    def moved(self, usage: Usage, device: int, elsewhere: float) -> tuple[Counter[str], float]:
        return self.leaving.moved(self.fixed, usage.activations + usage.loss, usage.host, device, elsewhere)

    def fits(self, usage: Usage, device: int, elsewhere: int) -> bool:
        return self.moved(usage, device, elsewhere)[1] <= 0


def _room(host: Size | None, disk: Size | None) -> tuple[int, int]:
    if host is None and disk is None:
        return room_for_offload()
    return 0 if host is None else parse_bytes(host, "host"), 0 if disk is None else parse_bytes(disk, "disk")


def estimate_memory(
    model_or_id: Any,
    *,
    seq_len: int,
    batch_size: int = 1,
    method: str = "lora",
    lora_rank: int = 16,
    dtype: torch.dtype = torch.bfloat16,
    optim: str = "adamw_torch",
    checkpointing: bool = True,
    device: str = "cuda",
    compute_capability: tuple[int, int] | None = None,
    stream_weights: bool = True,
    offload_optimizer: bool = True,
    devices: int = 1,
    sharding: str | None = None,
) -> MemoryEstimate:
    """Estimate a training step's peak memory under `LeanTrainer` and under `Trainer`, from a config alone.

    Args:
        model_or_id: a hub id, a folder, a config, or a model whose config is used.
        seq_len, batch_size: the shape of a micro-batch.
        method: "full", "lora" (on all linear layers, in fp32) or "qlora" (the same on a 4-bit base, which for
            `LeanTrainer` is `load_model`'s, with its experts quantised too).
        lora_rank: the adapters' rank.
        dtype: of the base weights and the activations.
        optim: as in `TrainingArguments`.
        checkpointing: whether every layer is checkpointed, and under `LeanTrainer` offloaded and tiled.
        device: the kind of device to plan for. It need not be present.
        compute_capability: of the card, such as (7, 5) for a T4. By default that of this machine's card, or (8, 0).
        stream_weights: whether `fits` and `longest_row` may count on streaming frozen weights. It needs checkpointing.
        offload_optimizer: whether they may count on moving the optimizer's state, gradients and trained weights.
        devices: the number of cards in the machine, each with a process. The figures are those of one.
        sharding: None for DDP, or "fsdp" for FSDP2 without gradient accumulation.
    """
    compat.require(compat.ESTIMATING)
    check_choice("method", method, ("full", "lora", "qlora"))
    if sharding not in (None, "fsdp"):
        raise ValueError(f'sharding is {sharding!r}; use None for DDP, or "fsdp".')
    for name, value in {
        "seq_len": seq_len,
        "batch_size": batch_size,
        "lora_rank": lora_rank,
        "devices": devices,
    }.items():
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} is {value!r}; use a positive integer.")
    target = torch.device(device)
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        model = _skeleton(_config(model_or_id), method, lora_rank, dtype)
    layers = Layers(model)
    count = 0 if layers.obstacle else len(layers.all)
    if compute_capability is None:
        is_present = target.type == "cuda" and torch.cuda.is_available()
        compute_capability = torch.cuda.get_device_capability(target) if is_present else (8, 0)
    lacks_flash = target.type == "cuda" and (compute_capability[0] < 8 or dtype.itemsize > 2)
    allowed = {"checkpointing": checkpointing and count, "stream_weights": stream_weights}
    allowed["offload_optimizer"] = offload_optimizer
    leaving = leaving_of(model, optim, target, method == "qlora", {name for name in allowed if allowed[name]})
    stepping = stepping_bytes(model, optim, target, is_parked=False)
    stock, lean = _costs(model, layers, lacks_flash and batch_size == 1)
    if not getattr(text_config(model), "attention_chunk_size", None):
        on_layout(lean, model, target)
    price_experts(stock.layers, layers.all, dtype, target, fused=False)
    price_experts(lean.layers, layers.all, dtype, target, fused=True, quantised=method == "qlora")
    for cost in (stock, lean):
        price_weight_copies(cost.layers, layers.all, dtype, quantised=method == "qlora")
    fixed = stock_fixed = replace(footprint(model, optim), other=0 if target.type == "cpu" else DEVICE_RESERVE)
    if method == "qlora":  # only `load_model` quantises stacked experts
        linear = [each.weight for layer in layers.all or [model] for each in layer.modules() if is_dense(each)]
        stock_fixed = _quantised(fixed, [weight for weight in linear if not weight.requires_grad])
        fixed = _quantised(stock_fixed, stacks_of(model))

    if sharding and devices > 1:
        stock_fixed = _sharded(stock_fixed, model, devices, heads=1)
        fixed = _sharded(fixed, model, devices, heads=2)
        leaving = Leaving(ranks=devices)
    elif devices > 1:  # DDP keeps a copy of the gradients
        fixed, stock_fixed = (replace(each, gradients=2 * each.gradients) for each in (fixed, stock_fixed))
        buckets = sum(each.nbytes for each in filter(is_movable, model.parameters()))
        leaving = leaving._replace(ranks=devices, buckets=buckets * bool(leaving.movable.gradients))

    chunk = default_chunk_tokens(lean.head.vocab, dtype, target)
    choices = Choices(count, tuple(range(count * checkpointing)), "auto", tile_tokens(target), chunk)
    fixed = replace(fixed, stepping=stepping)
    parameters = sum(each.numel() for each in model.parameters())
    sides = (
        _Side(fixed, lean, choices, True, target, parameters, leaving),
        _Side(stock_fixed, stock, choices, False, target, parameters),
    )
    shape = Shape.of(batch_size, seq_len)
    title = f"{method}, {batch_size} x {seq_len:,} tokens, checkpointing {'on' if count and checkpointing else 'off'}"
    if devices > 1:
        title += f", on each of {devices} cards under {'FSDP' if sharding else 'DDP'}"
    note = _note_on_packs(sides[0], shape, Sizing(target, pack_tokens(layers.all, target, method == "qlora")))
    if most := leaving.frozen + leaving.trained + leaving.movable.state + leaving.movable.gradients:
        note += f" Up to {format_bytes(most)} can leave the device; streaming(memory) gives the cost."
    return MemoryEstimate(sides[0].usage(shape), sides[1].usage(shape), title, sides, note.strip())


def _quantised(fixed: Footprint, weights: list[Tensor]) -> Footprint:
    saved = sum(weight.numel() * (weight.itemsize - BYTES_PER_WEIGHT) for weight in weights)
    return replace(fixed, weights=int(fixed.weights - saved), is_quantised=True)


def _sharded(fixed: Footprint, model: nn.Module, devices: int, heads: int) -> Footprint:
    """A rank's part, and what it gathers. The layers are as much smaller as quantising has made the model."""
    layers = Layers(model).all
    dense = whole_bytes(weight for layer in layers for weight in layer.parameters())
    share = 1 - (footprint(model, "sgd").weights - fixed.weights) / max(dense, 1)
    gathered = gathered_bytes(model, layers, share, heads)
    parts = {name: getattr(fixed, name) // devices for name in ("gradients", "optimizer")}
    return replace(fixed, weights=fixed.weights // devices + gathered, **parts)


def _note_on_packs(side: _Side, micro_batch: Shape, sizing: Sizing) -> str:
    """The table gives the least that a step needs. On an accelerator it takes more where that is free and buys time."""
    tokens = sizing.wanted(micro_batch)
    if side.on_a_cpu or tokens <= micro_batch.longest:
        return ""
    shape = Shape.of_pack(tokens, micro_batch.longest)
    held = side.cost.peak(shape, side.choices.usual(shape, side.cost))
    return (
        f"Where memory is free, LeanTrainer saves time by joining sequences into packs of up to {tokens:,} tokens, "
        f"whose activations and loss take {format_bytes(int(held))}. Set max_tokens_per_forward to keep them smaller."
    )


def _config(source: object) -> Any:
    if isinstance(source, str | os.PathLike):
        return AutoConfig.from_pretrained(source)
    config = source if isinstance(source, PreTrainedConfig) else getattr(source, "config", None)
    if not isinstance(config, PreTrainedConfig):
        raise TypeError(f"model_or_id is a {type(source).__name__}; pass a hub id, a folder, a config or a model.")
    return copy.deepcopy(config)


def _skeleton(config: PreTrainedConfig, method: str, rank: int, dtype: torch.dtype) -> nn.Module:
    with torch.device("meta"):
        is_causal_lm = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        model = (AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText).from_config(config, dtype=dtype)
        if method != "full":
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear"))
    return model.train()


def _costs(model: nn.Module, layers: Layers, lacks_kernel: bool) -> tuple[Cost, Cost]:
    """Trainer's and ours. Fake CPU tensors, unlike meta ones, choose an attention kernel that is linear in memory.

    With `lacks_kernel`, Trainer gives SDPA grouped keys and no mask where only the quadratic kernel takes them.
    """
    config, dtype = text_config(model), without_peft(model).dtype
    # A multimodal wrapper looks for images among the ids, which fake tensors do not allow.
    backbone = find_backbone(model) or without_peft(model)
    whole = without_peft(model) if config is without_peft(model).config else backbone
    is_grouped = (getattr(config, "num_key_value_heads", None) or math.inf) < getattr(config, "num_attention_heads", 0)
    norms, mlps, head = find_norms(model), find_mlps(model), head_cost(find_head(model), dtype)
    tokens, blocks = trial_length(model, 251), Tiler(layers.all).blocks
    repeats, costs = find_repeats(model), []
    with compat.fake_tensors():
        _make_fake(model)
        for fused in (False, True):
            with ExitStack() as stack:
                stack.enter_context(torch.autocast("cpu", dtype, enabled=dtype.itemsize == 2))
                if fused:
                    stack.enter_context(fused_lora(lora_layers(model)))
                    stack.enter_context(fused_norms(norms))
                    stack.enter_context(fused_mlps(mlps))
                    stack.enter_context(installed(expert_forwards(outermost(model))))
                elif lacks_kernel and is_grouped:
                    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                forward = partial(_call_with_cache, backbone if fused else whole)  # the fused loss saves no logits
                costs.append(measure(model, forward, tokens, torch.device("cpu"), layers.all, blocks, head, repeats))
    return costs[0], costs[1]


def _call_with_cache(model: nn.Module, tokens: int) -> object:
    """With a cache, the model does not search fake positions for packed rows and build a mask for them."""
    return model(input_ids=torch.zeros(1, tokens, dtype=torch.long), use_cache=True)


def _make_fake(model: nn.Module) -> None:
    twins: dict[int, Any] = {}
    originals = [*model.parameters(), *model.buffers()]  # kept alive, so that their ids stay theirs
    for tensor in originals:
        fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        twins[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
    for table in (
        table for module in model.modules() for table in (compat.own_parameters(module), compat.own_buffers(module))
    ):
        table.update({name: twins.get(id(tensor), tensor) for name, tensor in table.items()})
