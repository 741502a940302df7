"""One run's memory: makes the planner from the real model, applies its strategies, and tells the plan."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..checks import Rebuilds, trial, trial_ids
from ..config import LeanConfig, format_bytes, parse_bytes
from ..loss.chunked import default_chunk_tokens
from ..loss.heads import find_head
from ..models import input_embeddings
from ..plan import Plan
from ..setting import Setting
from . import system
from .budget import Choices, Planner
from .checkpointing import Layers
from .cost import Cost, Shape, Strategy, guess, measure, trial_length
from .footprint import DEVICE_RESERVE, Footprint, footprint, head_cost
from .offload import Offloader, choose_store
from .tiling import Tiler, tile_tokens

_GRAIN = 32 << 20  # what is held besides the model is rounded up to this, so that the same run gets the same plan


def piece_tokens(device: torch.device) -> int:
    """Tokens at which a forward pass is as efficient as it gets."""
    return 768 if device.type == "cpu" else 8192


class Memory:
    """`call` runs the model as the trainer would, and `savings` are those to measure it with."""

    def __init__(
        self,
        model: nn.Module,
        call: Callable[..., Any],
        savings: Callable[[], AbstractContextManager[Any]],
        config: LeanConfig,
        setting: Setting,
        plan: Plan,
    ) -> None:
        self.model, self.call, self.savings = model, call, savings
        self.config, self.setting, self.plan = config, setting, plan
        self.layers = Layers(model)
        compiled = "torch.compile manages checkpointing itself" if setting.compiled else None
        self.obstacle = setting.unsupported or self.layers.obstacle or compiled
        self.tiler = Tiler(self.layers.all)
        self.destination = choose_store(config.offload, config.offload_dir, setting.device, self._failed, self._slowed)
        self.offloader = None if self.destination.store is None else Offloader(self.destination.store)
        self.head = head_cost(find_head(model), self._dtype())
        self.most = Strategy()  # the most of each remedy that any piece has used
        self.choices = self._choices()

    def _dtype(self) -> torch.dtype:
        weight = getattr(input_embeddings(self.model), "weight", None)
        return self.setting.autocast or (torch.float32 if weight is None else weight.dtype)

    def _failed(self, reason: str) -> None:
        self.offloader = None
        self.destination = replace(self.destination, store=None, text=reason)
        self.plan.fall_back("offload", reason)

    def _slowed(self, reason: str) -> None:
        self.destination = replace(self.destination, text=f"to host memory; {reason}")
        self.plan.warn_once("pinning", f"offload: {reason}. The result is the same.")

    def _why_no_tiling(self) -> str | None:
        if not self.config.tile_mlp:
            return "tile_mlp=False"
        if self.setting.sharding == "ZeRO-3":
            return "ZeRO-3 would gather the weights for every slice"
        if "context_fn" in self.layers.options():
            return "selective checkpointing decides what is kept"
        return self.obstacle or (None if any(self.tiler.blocks) else "no position-wise block was found")

    def _choices(self) -> Choices:
        config, setting = self.config, self.setting
        count = 0 if self.obstacle else len(self.layers.all)
        requested = self.layers.enabled() or (tuple(range(count)) if setting.wants_offload else ())
        offload = "always" if config.offload != "auto" or setting.wants_offload else "auto"
        chunk = config.loss_chunk_tokens or default_chunk_tokens(self.head.vocab or 1, self._dtype(), setting.device)
        return Choices(
            layers=count,
            requested=requested if count and config.memory_budget is None else (),
            offload=offload if self.offloader else "off",
            tile=None if self._why_no_tiling() else tile_tokens(setting.device),
            chunk=chunk if self.plan["fused_loss"].enabled else None,
            chunk_is_fixed=config.loss_chunk_tokens is not None,
        )

    @cached_property
    def planner(self) -> Planner:
        """Made at the first step, when the model is wrapped and in place."""
        if (
            not self.offloader
            and self.config.offload != "off"
            and (self.choices.requested or self.config.offload != "auto")
        ):
            self.plan.warn_once("offload", f"Activations are not offloaded: {self.destination.text}.")
        cost = self._measure(0)
        devices = {p.device for p in self.model.parameters() if p.device.type == self.setting.device.type}
        total = sum(map(system.capacity, devices or {self.setting.device}))
        budget = total if self.config.memory_budget is None else parse_bytes(self.config.memory_budget)
        return Planner(budget, self._footprint(devices), self.choices, cost, self._measure)

    def _footprint(self, devices: set[torch.device]) -> Footprint:
        fixed = footprint(self.model, self.setting.optimizer)
        if system.has_own_allocator(self.setting.device):
            other = DEVICE_RESERVE * len(devices)
        else:
            system.trim_heap()
            known = fixed.weights + (fixed.optimizer if self.setting.optimizer_has_state else 0)
            other = (max(0, system.resident_bytes() - known) // _GRAIN + 2) * _GRAIN
        return replace(fixed, optimizer=fixed.optimizer // self.setting.optimizer_shards, other=other)

    def _measure(self, about: int) -> Cost:
        device = self.setting.device
        if self.setting.unsupported or getattr(self.model, "main_input_name", "input_ids") != "input_ids":
            return guess(len(self.layers.all), self.head)
        tokens = trial_length(self.model, about if self.setting.sharding is None else 0)
        ids = trial_ids(self.model, tokens)[None].to(device)
        plain = nullcontext() if self.obstacle else self.layers.checkpointed(())
        try:
            with Rebuilds(self.model), trial(self.model, device, training=True), plain, self.savings():
                forward = lambda: self.call(input_ids=ids)  # noqa: E731
                return measure(self.model, forward, tokens, self.layers.all, self.tiler.blocks, self.head)
        except Exception:  # it needs more than token ids, or there is no room even for this
            return guess(len(self.layers.all), self.head)

    def piece_limit(self, longest: int, stock: Shape) -> int:
        asked = self.config.max_tokens_per_forward
        limit = self.planner.piece_limit(asked or piece_tokens(self.setting.device), longest, None if asked else stock)
        self.plan.on("max_tokens_per_forward", f"{limit:,}; a longer row goes alone")
        return limit

    @contextmanager
    def applied(self, strategy: Strategy) -> Iterator[None]:
        """To stay entered until backward is over."""
        with ExitStack() as stack:
            if not self.obstacle:
                offloader = self.offloader if strategy.offload else None
                ceiling = self.planner.budget if self.setting.device.type == "cpu" else math.inf
                stack.enter_context(self.layers.checkpointed(strategy.layers, offloader, ceiling))
            if strategy.tile:
                stack.enter_context(self.tiler.installed(strategy.layers, strategy.tile))
            yield

    def report(self, strategies: list[Strategy]) -> None:
        """Bring the plan up to date with the most that any piece has needed."""
        plan, used = self.plan, [self.most, *strategies]
        most = self.most = Strategy(
            layers=max((each.layers for each in used), key=len),
            offload=any(each.offload and each.layers for each in used),
            tile=max(each.tile or 0 for each in used) or None,
            chunk=min((each.chunk for each in used if each.chunk), default=None),
        )
        layers = f"{len(most.layers)} of {len(self.layers.all)} layers checkpointed"
        layers += " (use_reentrant=True was replaced)" if self.layers.options().get("use_reentrant") else ""
        idle = self.obstacle or (None if most.layers else "no layer is checkpointed")
        unneeded = None if self.choices.requested else "the pieces fit without it"
        if most.offload and self.offloader:
            plan.on("offload", f"{self.destination.text}; {layers}")
        else:
            small = unneeded or "the activations are too small to be worth moving"
            plan.off("offload", idle or f"{small if self.offloader else self.destination.text}; {layers}")
        on_disk = plan["offload"].enabled and self.destination.folder
        (plan.on if on_disk else plan.off)("offload_dir", on_disk or "nothing goes to disk")
        refused = self.tiler.verdicts and not any(self.tiler.verdicts.values())
        if most.tile and not refused:
            plan.on("tile_mlp", f"long pieces run in slices of {most.tile:,} tokens")
        else:
            rows = "slicing would change the blocks' output" if refused else unneeded or "the rows are short"
            plan.off("tile_mlp", self._why_no_tiling() or idle or rows)
        if most.chunk and plan["fused_loss"].enabled:
            plan.on("loss_chunk_tokens", f"{most.chunk:,}")
        else:
            plan.off("loss_chunk_tokens", "the loss is not fused")
        planner = self.planner
        source = "the device's memory" if self.config.memory_budget is None else "as given"
        plan.on(
            "memory_budget", f"{format_bytes(planner.budget)}, {source}; {format_bytes(planner.fixed.total)} is fixed"
        )
