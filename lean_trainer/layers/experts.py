"""Running stacked experts, and PEFT's LoRA on them, through the node of `ops/experts.py`.

A module takes part if it uses transformers' experts interface, whose flags say all that differs between families.
PEFT wraps it once for each adapted stack, and the outermost wrapper's forward is the one that is replaced.
"""

from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .. import compat
from ..core import Capabilities, RunContext
from ..modules.forwards import is_offloaded, must_be_called
from ..modules.parts import expert_modules, is_4bit, is_experts, stack_names, stack_of
from ..modules.sharding import is_partitioned, is_plain_parameter
from ..ops.experts import ExpertsCall, Stack, run_experts
from ..ops.tensors import compute_dtype
from ..saving import Counts, Decision, Idle, Record, Saving, Switch, switched_off
from ..utils.nf4 import EXPERTS_IMPLEMENTATION, NF4Stack
from ..utils.patch import swap_item
from .forwards import FusedForward, installed
from .lora import is_untouched, why_layers_stay

_KNOWN_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm", "batched_mm", EXPERTS_IMPLEMENTATION)
LEFT_WHOLE = (
    "The model is quantised, but its experts are not, and they hold most of its weights. "
    "Load it with lean_trainer.load_model(name, load_in_4bit=True), which quantises them too."
)


def is_wrapper(module: nn.Module) -> bool:
    """Whether it is PEFT's LoRA on one parameter of another module."""
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "ParamWrapper")


def outermost(module: nn.Module) -> list[nn.Module]:
    """Each experts module, or the outermost wrapper around it, and each wrapper around any other parameter."""
    if is_wrapper(module) or is_experts(module):
        return [module]
    return [found for child in module.children() for found in outermost(child)]


def wrappers_of(module: Any) -> tuple[list[Any], Any]:
    """From the outside in, and the module that they wrap."""
    wrappers = []
    while is_wrapper(module):
        wrappers.append(module)
        module = module.base_layer
    return wrappers, module


class FusedExperts(Saving):
    name = Switch.FUSED_EXPERTS

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        config, modules = context.config, outermost(model)
        self.layers = [module for module in modules if is_experts(wrappers_of(module)[1])]
        self.is_left_whole = has_whole_experts(model)
        if not self.layers:
            self.obstacle = Idle("the model has no stacked experts")
        elif config.fused_experts is None and not config.fused_lora:
            self.obstacle = "it follows fused_lora=False; set fused_experts=True to turn it on"
        else:
            self.obstacle = switched_off(self.name) if config.fused_experts is False else why_layers_stay(context)
        known = [module for module in modules if module not in capabilities.origin.around_foreign]
        self.forwards = [] if self.obstacle else expert_forwards(known)

    def installed(self, record: Record) -> AbstractContextManager[None]:
        return installed(self.forwards, record)

    def report(self, record: Record) -> dict[str, Decision]:
        row = super().report(record)[self.name]
        return {self.name: Decision(row.enabled, f"{row.reason}. {LEFT_WHOLE}") if self.is_left_whole else row}

    def status(self, counts: Counts) -> dict[str, Decision]:
        problems = Counter(map(why_stock, self.layers))
        fused = len(counts.experts) if counts.runs else problems[None]
        notes = [f"the experts of {fused} of {len(self.layers)} layers {'fused' if counts.runs else 'can be fused'}"]
        notes += [f"{count} run the stock way because {why}" for why, count in problems.items() if why]
        return {self.name: Decision(bool(fused), "; ".join(notes))}


def has_whole_experts(model: nn.Module) -> bool:
    """Whether the linear layers are in 4 or 8 bits, and some experts are not."""
    stacks = [stack_of(each, "down_proj") for each in expert_modules(model)]
    is_dense = any(is_plain_parameter(each) and each.itemsize > 1 for each in stacks)
    return is_dense and (getattr(model, "is_loaded_in_8bit", False) or any(map(is_4bit, model.modules())))


def expert_forwards(modules: list[nn.Module]) -> list[FusedForward]:
    return [(FusedStacks if is_experts(wrappers_of(each)[1]) else FoldedAdapter)(each) for each in modules]


def why_stock(module: nn.Module) -> str | None:
    """Why these experts have to run through their own code and PEFT's, if they do."""
    wrappers, experts = wrappers_of(module)
    if type(experts).forward.__globals__["__name__"] != "transformers.integrations.moe":
        return "their class has a forward of its own"
    if compat.experts_name(experts.config) not in _KNOWN_IMPLEMENTATIONS or compat.is_expert_parallel(experts):
        return f"they use the implementation {compat.experts_name(experts.config)!r}, or are spread over several ranks"
    if not all(map(is_untouched, [*wrappers, experts][1:])) or any(map(must_be_called, experts.children())):
        return "an inner layer has hooks"
    if any(wrapper.parameter_name not in stack_names(experts) for wrapper in wrappers):
        return "an adapter is on something other than their weights"
    if any(wrapper.merged and wrapper.disable_adapters for wrapper in wrappers):
        return "a merged adapter is disabled"
    return _why_not_plain(experts)


def _why_not_plain(experts: Any) -> str | None:
    for name in stack_names(experts):
        stack = stack_of(experts, name)
        if not isinstance(stack, NF4Stack) and not (
            _is_plain(stack) and stack.is_floating_point() and stack.itemsize > 1
        ):
            return "their weights are in another format; load_model can convert MXFP4 and FP8"
    if is_offloaded(experts):
        return "device_map offloads them"
    activation = getattr(experts, "act_fn", None)
    if isinstance(activation, nn.Module) and any(each.requires_grad for each in activation.parameters()):
        return "their activation has weights that train"
    return None


def _is_plain(weight: object) -> bool:
    return is_plain_parameter(weight) or compat.is_fake(weight)


def _active(wrapper: Any) -> list[str]:
    is_idle = wrapper.disable_adapters or wrapper.merged
    if is_idle:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


class FusedStacks(FusedForward):
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        names = ("hidden_states", "top_k_index", "top_k_weights")[len(args) :]
        if kwargs.keys() != set(names) or self.is_outdated() or why_stock(self.module):
            return self.run_stock(*args, **kwargs)
        wrappers, experts = wrappers_of(self.module)
        x, choices, weights = *args, *(kwargs[name] for name in names)
        if x.ndim != 2 or not len(x) or choices.shape != weights.shape or x.device != experts.down_proj.device:
            return self.run_stock(*args, **kwargs)
        if self._is_plain_decoding(x, experts, wrappers):
            return self.run_stock(*args, **kwargs)
        self.record.counts.experts.add(id(experts))
        return _run(experts, wrappers, x, choices, weights)

    def _is_plain_decoding(self, x: Tensor, experts: Any, wrappers: list[Any]) -> bool:
        """For a few tokens on a card, transformers has a way that never waits for the device."""
        sampling = self.record.sampling
        if sampling is None or x.is_cpu or len(x) > sampling.most_rows:
            return False
        return not isinstance(experts.down_proj, NF4Stack) and not any(map(_active, wrappers))


def _run(experts: Any, wrappers: list[Any], x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    stacks, scales = zip(*(_stack(experts, name, wrappers) for name in stack_names(experts)), strict=True)
    gate = compat.gate_of(experts) if experts.has_gate else experts.act_fn
    call = ExpertsCall(gate, compute_dtype(x.device, stacks[0].weight.dtype), experts.is_transposed, scales)
    if not getattr(experts, "has_post_expert_norm", False):
        return run_experts(call, x, choices, weights, stacks)
    # The norm comes before the weights, so each choice runs as a token of its own.
    singles = choices.reshape(-1, 1)
    rows = run_experts(call, x.repeat_interleave(choices.shape[1], 0), singles, x.new_ones(singles.shape), stacks)
    rows = compat.post_expert_norm_of(experts)(rows, choices.flatten())
    return (rows.unflatten(0, choices.shape) * weights[..., None]).sum(1).to(x.dtype)


def _stack(experts: Any, name: str, wrappers: list[Any]) -> tuple[Stack, float]:
    """With its adapter's scale. Several active adapters are one of their joined ranks."""
    weight = stack_of(experts, name)
    stack = Stack(weight, getattr(experts, f"{name}_bias") if experts.has_bias else None)
    downs, ups, scales = [], [], []
    for wrapper in (each for each in wrappers if each.parameter_name == name):
        for adapter in _active(wrapper):
            downs.append(wrapper.lora_A[adapter].weight.unflatten(0, (len(weight), -1)).mT)
            ups.append(wrapper.lora_B[adapter].weight.unflatten(1, (-1, len(weight))).permute(2, 1, 0))
            scales.append(wrapper.scaling[adapter])
    if len(scales) == 1:
        return stack._replace(down=downs[0], up=ups[0]), scales[0]
    if scales:
        scaled = [up * scale for up, scale in zip(ups, scales, strict=True)]
        stack = stack._replace(down=torch.cat(downs, 2), up=torch.cat(scaled, 1))
    return stack, 1.0


class FoldedAdapter(FusedForward):
    """LoRA on a router's small matrix is added to it as PEFT adds it, so that the same experts are chosen.

    That spares the host torch's parametrisations, for which PEFT makes a new class at every call.
    """

    module: Any

    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        wrapper, base = self.module, self.module.base_layer
        parameters, names = compat.own_parameters(base), _active(wrapper)
        weight: Any = parameters.get(wrapper.parameter_name)
        if not _is_plain(weight) or weight.ndim != 2 or weight.itemsize < 2 or is_offloaded(base):
            return self.run_stock(*args, **kwargs)
        if len(names) != 1 or "adapter_names" in kwargs or is_partitioned(weight):
            return self.run_stock(*args, **kwargs)
        with swap_item(parameters, wrapper.parameter_name, weight + wrapper.get_delta_weight(names[0])):
            return base(*args, **kwargs)


def experts_forward(experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """An entry for transformers' registry, with which 4-bit experts run a few at a time under any trainer."""
    if _why_not_plain(experts) or not len(hidden_states):  # as when PEFT has put an adapted copy in a stack's place
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](experts, hidden_states, top_k_index, top_k_weights)
    return _run(experts, [], hidden_states, top_k_index, top_k_weights)


ALL_EXPERTS_FUNCTIONS.register(EXPERTS_IMPLEMENTATION, experts_forward)
