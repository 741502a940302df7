"""The part of the audit that compares each replaced piece of the model by itself, on the same inputs.

In half precision a deep model amplifies rounding until it hides a wrong gradient. One piece does not, so its bound is
tight. The pieces are found by seeing whose forward a saving swaps, so a new saving gets this check too. Their inputs
are random, and so are trainable weights that are still zero, which would hide half of a fresh adapter's gradient.

The check of fused experts, against their own code and PEFT's, on a few of one layer's experts. The stock way holds a
dense copy of every adapted stack, which is the memory that the run does not have. So this check comes first, and the
probes and the audit then run the fused experts on both of their sides.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import compat
from ..core import RunContext
from ..layers.experts import FusedExperts, FusedStacks, why_stock, wrappers_of
from ..modules.forwards import own_forward
from ..modules.parts import find_backbone, find_head, holding_layer_of, precision_of, stack_names
from ..modules.sharding import sharding_of, unsharded, whole_shape
from ..modules.trial import trial
from ..ops.agree import Bounds, worst_of
from ..ops.tensors import autocast
from ..saving import Sample
from ..utils.nf4 import NF4Stack
from ..utils.patch import swap, swap_item
from ..utils.system import refusal

LARGEST_COMPARED = 1 << 22  # elements of a parameter
_HEAD_TOKENS = 8
Applied = Callable[[], AbstractContextManager[object]]
_FEWEST, _MOST, _MOST_WEIGHTS = 2, 6, 1 << 22  # experts, and the weights of one of their stacks
_TOKENS = 12


class Nodes:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        self.head = find_head(model)
        modules = list(model.modules())
        modules += [wrapper for module in modules for wrapper in compat.kernel_functions(module).values()]
        backbone = find_backbone(model)
        whole = {model, *_ancestors(model, backbone)}
        self.modules = [module for module in modules if module not in whole]
        self.inputs: dict[nn.Module, tuple[Tensor, ...]] = {}  # of each chosen module, without values
        self.dtypes: dict[nn.Module, dict[str, torch.dtype]] = {}  # of its weights, which FSDP may cast for a call

    def replaced(self, without: Applied, including: Applied) -> list[nn.Module]:
        """One of each kind among the modules whose forward a saving swaps."""
        with without():
            before = list(map(own_forward, self.modules))
        with including():
            after = list(map(own_forward, self.modules))
        changed = [module for module, a, b in zip(self.modules, before, after, strict=True) if a != b]
        return list({(type(each), *map(whole_shape, each.parameters())): each for each in changed}.values())

    @contextmanager
    def noting_inputs(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(self._note, with_kwargs=True))
            yield

    def _note(self, module: nn.Module, args: tuple[Tensor, ...], kwargs: Mapping[str, object]) -> None:
        if args and not kwargs and all(type(each) is Tensor and each.is_floating_point() for each in args):
            self.inputs[module] = tuple(
                each.new_empty(()).expand(each.shape).requires_grad_(each.requires_grad) for each in args
            )
            self.dtypes[module] = {name: weight.dtype for name, weight in module.named_parameters()}

    def error(self, modules: Sequence[nn.Module], without: Applied, including: Applied) -> float:
        """The worst relative error of an output or a gradient. Unsharded parameters have to be detached twins."""
        modules = [module for module in modules if module in self.inputs]
        with ExitStack() as stack:
            for module in filter(sharding_of, modules):
                stack.enter_context(unsharded(module))
                for name, weight in module.named_parameters():
                    if (dtype := self.dtypes[module].get(name, weight.dtype)) != weight.dtype:
                        weight.data = weight.data.to(dtype)
            return self._error(modules, without, including)

    def _error(self, modules: Sequence[nn.Module], without: Applied, including: Applied) -> float:
        for parameter in (each for module in modules for each in module.parameters() if each.requires_grad):
            if parameter.numel() > LARGEST_COMPARED:
                parameter.requires_grad_(False)
            elif not parameter.any():
                parameter.data = random_like(parameter, 0) / 8
        with without():
            expected = list(map(self._results, modules))
        with including():
            got = list(map(self._results, modules))
        return max(map(worst_of, got, expected), default=0.0)

    def _results(self, module: nn.Module) -> list[Tensor]:
        parameters = [each for each in module.parameters() if each.requires_grad]
        # An adapter may keep a store of random numbers, which the trial puts back.
        with holding_layer_of(module, self.model), trial(module, self.device, module.training):
            if module is self.head:
                hidden = self.inputs[module][0][..., :_HEAD_TOKENS, :]
                return results_of(partial(_scored, module.forward), [hidden], parameters)
            return results_of(module.forward, self.inputs[module], parameters)


def sample_error(samples: Iterable[Sample]) -> float:
    """The same for the calls that the savings have offered themselves, such as attention over a layout."""
    errors = [0.0]
    for sample in samples:
        inputs = [each.detach().requires_grad_() for each in sample.inputs]
        errors.append(worst_of(results_of(sample.lean, inputs), results_of(sample.stock, inputs)))
    return max(errors)


def _ancestors(module: nn.Module, target: nn.Module | None) -> list[nn.Module]:
    """The modules from this one down to the target."""
    if module is target:
        return [module]
    return next(([module, *path] for child in module.children() if (path := _ancestors(child, target))), [])


def _scored(head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    logits = head(hidden).float().flatten(0, -2)
    targets = torch.arange(len(logits), device=logits.device) % logits.shape[1]
    return F.cross_entropy(logits, targets, reduction="sum")


def random_like(like: Tensor, seed: int) -> Tensor:
    values = torch.randn(like.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(like.device, like.dtype)


def results_of(
    function: Callable[..., object], like: Sequence[Tensor], parameters: Sequence[Tensor] = ()
) -> list[Tensor]:
    inputs = [
        random_like(each, index).requires_grad_(each.requires_grad or not index) for index, each in enumerate(like)
    ]
    outputs = [each for each in compat.tree_leaves(function(*inputs)) if isinstance(each, Tensor)]
    upstream = {each: random_like(each, len(like) + index) for index, each in enumerate(outputs) if each.requires_grad}
    sources = [each for each in (*inputs, *parameters) if each.requires_grad]
    gradients = torch.autograd.grad(list(upstream), sources, list(upstream.values()), materialize_grads=True)
    return [each.detach() for each in (*outputs, *gradients)]


def why_experts_differ(saving: FusedExperts, model: nn.Module, context: RunContext) -> str | None:
    usable = [layer for layer in saving.layers if not why_stock(layer)]
    kinds = {(type(wrappers_of(each)[1]), *map(whole_shape, each.parameters())): each for each in usable}
    for layer in kinds.values():
        try:
            with holding_layer_of(layer, model):
                error = _experts_error(layer, context)
        except Exception as failure:
            return f"in a probe it raised {refusal(failure)}"
        if error > Bounds.PIECE.at(precision_of(layer, context), context.device):
            return f"in a probe it changed the result by {error:.1%}"
    return None


def _experts_error(layer: nn.Module, context: RunContext) -> float:
    wrappers, experts = wrappers_of(layer)
    stack = experts.down_proj
    count = min(len(stack), max(_FEWEST, min(_MOST, _MOST_WEIGHTS // stack.shape[1:].numel())))
    device = stack.device if stack.device.type == context.device.type else context.device
    x = torch.empty(_TOKENS, stack.shape[2 if experts.is_transposed else 1], dtype=stack.dtype, device=device)
    weights = torch.empty(_TOKENS, 2, dtype=stack.dtype, device=device, requires_grad=True)
    steps = torch.arange(_TOKENS, device=device)
    choices = torch.stack([steps**2 % count, (steps**2 + 1) % count], 1)

    def call(forward: Callable[..., Tensor], x: Tensor, weights: Tensor) -> Tensor:
        return forward(x, choices, weights)

    results = []
    with trial(layer, device, training=True), torch.enable_grad(), autocast(device, context.autocast):
        for is_stock in (False, True):
            with _few_experts(layer, count, device, is_stock) as trained:
                forward = own_forward(layer) if is_stock else FusedStacks(layer)
                results.append(results_of(partial(call, forward), [x, weights], trained))
    return worst_of(*results)


@contextmanager
def _few_experts(layer: nn.Module, count: int, device: torch.device, is_stock: bool) -> Iterator[list[Tensor]]:
    """Leave the layer `count` experts, with random adapters. Gives the tensors that train."""
    wrappers, experts = wrappers_of(layer)
    names, whole = stack_names(experts), len(experts.down_proj)
    places: list[tuple[nn.Module, str, Tensor]] = []
    for name, own in compat.own_parameters(experts).items():
        if name in names and isinstance(own, NF4Stack):
            places.append((experts, name, own.dequantised(slice(count)) if is_stock else own.first_experts(count)))
        elif own is not None:
            is_stacked = any(name in (stack, f"{stack}_bias") for stack in names)
            places.append((experts, name, own[:count] if is_stacked else own))
    for wrapper in wrappers:
        for adapter, down in wrapper.lora_A.items():
            up, ranks = wrapper.lora_B[adapter], len(down.weight) // whole * count
            places.append((down, "weight", random_like(down.weight[:ranks], 0) / down.weight.shape[1] ** 0.5))
            places.append((up, "weight", random_like(up.weight[:, :ranks], 1) / (8 * wrapper.scaling[adapter] or 1)))
    trained: list[Tensor] = []
    with ExitStack() as stack:
        for module in (*wrappers, experts):
            stack.enter_context(swap(module, "num_experts", count))
        for module, name, value in places:
            table = compat.own_parameters(module)
            twin = nn.Parameter(value.detach().to(device), table[name].requires_grad)
            stack.enter_context(swap_item(table, name, twin))
            if twin.requires_grad:
                trained.append(twin)
        if is_stock and compat.experts_name(experts.config) != "eager":
            stack.enter_context(swap(experts.config, compat.EXPERTS_NAME, "eager"))
        yield trained
