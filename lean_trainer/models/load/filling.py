"""Filling an empty model from a checkpoint, one weight at a time.

transformers does the converting: it stacks experts, renames, casts and dequantises. Each weight is caught as it is put
into its module. There it is quantised, and if it is to stay on the host it is exchanged for a mapped copy.
"""

import importlib.metadata
import io
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_layers import GradientCheckpointingLayer

from ...utils import compat, system
from ...utils.model import is_experts, stack_names
from ...utils.nf4 import NF4Stack
from ...utils.patch import swap
from ...utils.quantised import is_4bit
from .cache import Entry, parts_of, weight_of
from .files import ONE_AT_A_TIME, Checkpoint

MOST_OF_A_CARD = 0.75  # a larger model would leave no room to train
_LAYOUT_OF_ENTRIES = 2
_SMALL = 1 << 30  # bytes of a model that is not worth caching on a machine without a GPU


@dataclass(frozen=True)
class Treatment:
    quantises: bool = False
    quantises_experts: bool = False
    worker: torch.device | None = None  # quantises weights that stay on the host


class Filling:
    """`settings` is transformers' own description of the load."""

    def __init__(self, model: PreTrainedModel, files: Sequence[str], settings: Any, treatment: Treatment) -> None:
        self.model, self.settings, self.treatment = model, settings, treatment
        self.checkpoint = Checkpoint(files)
        self.unconverted: list[str] = []
        self.entry = Entry(files, self._description()) if self._is_worth_caching() else None

    def _is_worth_caching(self) -> bool:
        """A dense model that the trainer will move to the card waits in memory, if the host has the room."""
        if set(map(str, (self.settings.device_map or {"": "cpu"}).values())) != {"cpu"}:
            return False
        size = sum(each.nbytes for each in self.model.parameters())
        room = MOST_OF_A_CARD * system.capacity(torch.device("cuda")) if torch.cuda.is_available() else _SMALL
        return self.treatment.quantises or size > min(room, system.host_available() / 2)

    def _description(self) -> tuple[object, ...]:
        """All that decides the converted weights beside the source."""
        libraries = ["transformers", *["bitsandbytes"] * self.treatment.quantises]
        weights = [
            (name, each.shape, each.dtype, type(each)) for name, each in self.model.state_dict(keep_vars=True).items()
        ]
        conversions = [(each.source_patterns, each.target_patterns) for each in self.settings.weight_mapping]
        quantisation = getattr(self.model.config, "quantization_config", None), self.treatment.quantises_experts
        versions = _LAYOUT_OF_ENTRIES, list(map(importlib.metadata.version, libraries))
        return versions, weights, conversions, quantisation, self.settings.dtype_plan

    def run(self) -> object:
        """Returns transformers' account of the missing and unexpected weights."""
        if self.entry is not None and (cached := self.entry.read()) is not None:
            return self._from_cache(*cached)
        try:
            with self._catching():
                account = self._convert(list(self.checkpoint.tensors))
            if (
                self.entry is not None
                and self.entry.names
                and not (account.conversion_errors or account.mismatched_keys)
            ):
                self._finish(self.entry, account.missing_keys)
            return account
        finally:
            if self.entry is not None:
                self.entry.discard_unfinished()

    def _convert(self, names: Sequence[str]) -> Any:
        places = self.settings.device_map or {"": "cpu"}
        places = places if self.treatment.worker is None else {"": self.treatment.worker}
        settings = replace(self.settings, device_map=places | ONE_AT_A_TIME)
        return convert_and_load_state_dict_in_model(self.model, self.checkpoint.lazily(names), settings)[0]

    def _finish(self, entry: Entry, missing: set[str]) -> None:
        stored = self.model.state_dict().keys() - missing
        for name, buffer in self.model.named_buffers():
            if name in stored:
                entry.add(name, parts_of(buffer))
        used = compat.weight_conversions(self.model)
        conversions = [at for at, each in enumerate(self.settings.weight_mapping) if any(each is x for x in used)]
        entry.finish({"unconverted": self.unconverted, "conversions": conversions})

    def _from_cache(self, notes: dict[str, Any], weights: dict[str, dict[str, Tensor]]) -> object:
        account = self._convert(notes["unconverted"])
        for path, parts in weights.items():
            owner, _, name = path.rpartition(".")
            module = self.model.get_submodule(owner)
            weight = weight_of(parts, module, name, getattr(module, name).dtype)
            setattr(module, name, compat.marked_as_loaded(weight))
            account.missing_keys.discard(path)
        used = [self.settings.weight_mapping[index] for index in notes["conversions"]]
        setattr(self.model, compat.WEIGHT_CONVERSIONS, used)
        return account

    def _catching(self) -> ExitStack:
        stack = ExitStack()
        for path, module in self.model.named_modules():
            if compat.own_parameters(module):
                stack.enter_context(swap(module, "register_parameter", partial(self._place, path, module)))
        return stack

    def _place(self, path: str, module: nn.Module, name: str, weight: Tensor) -> None:
        given, dtype = weight, getattr(module, name).dtype
        if type(weight) is nn.Parameter and weight.is_floating_point() and self._is_stack(module, name):
            weight = nn.Parameter(weight.detach().to(dtype))  # as dequantising it may have chosen another
        if self.treatment.quantises:
            weight = self._quantised(module, name, weight)
        stored_as = self.checkpoint.name_of(weight)
        if stored_as is not None:
            self.unconverted.append(stored_as)
        elif self.entry is not None:
            weight = weight_of(self.entry.add(f"{path}.{name}".lstrip("."), parts_of(weight)), module, name, dtype)
        nn.Module.register_parameter(module, name, compat.marked_as_loaded(weight))
        self.checkpoint.release()
        if stored_as is None and given.is_cpu:
            system.trim_heap()

    def _is_stack(self, module: nn.Module, name: str) -> bool:
        return is_experts(module) and name in stack_names(module)

    def _quantised(self, module: nn.Module, name: str, weight: Tensor) -> Tensor:
        if self._is_stack(module, name) and self.treatment.quantises_experts:
            return nn.Parameter(NF4Stack.quantise(weight), False)
        if is_4bit(module) and name == "weight" and type(weight) is nn.Parameter:  # it was stored in another format
            settings = vars(module.weight) | {"requires_grad": False}
            return sys.modules["bitsandbytes.nn"].Params4bit(weight.detach(), **settings).to(weight.device)
        return weight


class BriefFilling(Filling):
    """Leaves nothing in memory or on disk. Experts that have to be stacked are read again for each of their calls."""

    def __init__(self, model: PreTrainedModel, files: Sequence[str], settings: Any) -> None:
        super().__init__(model, files, settings, Treatment())
        self.stacked_from: dict[nn.Module, dict[str, list[str]]] = defaultdict(dict)
        for layer in (each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)):
            layer.register_forward_hook(lambda *_: self.checkpoint.release_all())

    def _is_worth_caching(self) -> bool:
        return False

    def _place(self, path: str, module: nn.Module, name: str, weight: Tensor) -> None:
        if self._is_stack(module, name) and self.checkpoint.name_of(weight) is None:
            if module not in self.stacked_from:
                module.register_forward_pre_hook(self._stack)
                module.register_forward_hook(self._forget)
            self.stacked_from[module][name] = list(self.checkpoint.in_use)
            weight = nn.Parameter(weight.new_zeros(()).expand(weight.shape), False)
        nn.Module.register_parameter(module, name, compat.marked_as_loaded(weight))
        self.checkpoint.release()

    def _stack(self, module: nn.Module, args: object) -> None:
        with redirect_stderr(io.StringIO()):  # its progress bar
            self._convert([stored for names in self.stacked_from[module].values() for stored in names])

    def _forget(self, module: nn.Module, args: object, output: object) -> None:
        for name in self.stacked_from[module]:
            weight = getattr(module, name)
            weight.data = weight.new_zeros(()).expand(weight.shape)
