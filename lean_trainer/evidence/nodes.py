"""The part of the audit that compares each replaced piece of the model by itself, on the same inputs.

In half precision a deep model amplifies rounding until it hides a wrong gradient. One piece does not, so its bound is
tight. The pieces are found by seeing whose forward a saving swaps, so a new saving gets this check too. Their inputs
are random, and so are trainable weights that are still zero, which would hide half of a fresh adapter's gradient.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..core import Sample
from ..utils import compat
from ..utils.model import find_backbone, find_head
from ..utils.patch import own_forward
from ..utils.probing import trial
from ..utils.streamed import holding_layer_of
from ..utils.walk import all_modules
from .compare import compare

LARGEST_COMPARED = 1 << 22  # elements of a parameter
_HEAD_TOKENS = 8

Applied = Callable[[], AbstractContextManager[object]]


class Nodes:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        self.head = find_head(model)
        modules = all_modules(model)
        modules += [wrapper for module in modules for wrapper in compat.kernel_functions(module).values()]
        backbone = find_backbone(model)
        whole = {model, *_ancestors(model, backbone)}
        self.modules = [module for module in modules if module not in whole]
        self.inputs: dict[nn.Module, tuple[Tensor, ...]] = {}  # of each chosen module, without values

    def replaced(self, without: Applied, including: Applied) -> list[nn.Module]:
        """One of each kind among the modules whose forward a saving swaps."""
        with without():
            before = list(map(own_forward, self.modules))
        with including():
            after = list(map(own_forward, self.modules))
        changed = [module for module, a, b in zip(self.modules, before, after, strict=True) if a != b]
        return list({(type(each), *(p.shape for p in each.parameters())): each for each in changed}.values())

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

    def error(self, modules: Sequence[nn.Module], without: Applied, including: Applied) -> float:
        """The worst relative error of an output or a gradient. The model's parameters have to be detached twins."""
        modules = [module for module in modules if module in self.inputs]
        for parameter in (each for module in modules for each in module.parameters() if each.requires_grad):
            if parameter.numel() > LARGEST_COMPARED:
                parameter.requires_grad_(False)
            elif not parameter.any():
                parameter.data = random_like(parameter, 0) / 8
        with without():
            expected = list(map(self._results, modules))
        with including():
            got = list(map(self._results, modules))
        return max((compare(*pair, floor=0).worst for pair in zip(got, expected, strict=True)), default=0.0)

    def _results(self, module: nn.Module) -> dict[str, Tensor]:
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
        errors.append(compare(results_of(sample.lean, inputs), results_of(sample.stock, inputs), floor=0).worst)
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
) -> dict[str, Tensor]:
    inputs = [
        random_like(each, index).requires_grad_(each.requires_grad or not index) for index, each in enumerate(like)
    ]
    outputs = [each for each in compat.tree_leaves(function(*inputs)) if isinstance(each, Tensor)]
    upstream = {each: random_like(each, len(like) + index) for index, each in enumerate(outputs) if each.requires_grad}
    sources = [each for each in (*inputs, *parameters) if each.requires_grad]
    gradients = torch.autograd.grad(list(upstream), sources, list(upstream.values()), materialize_grads=True)
    return {str(index): each.detach() for index, each in enumerate((*outputs, *gradients))}
