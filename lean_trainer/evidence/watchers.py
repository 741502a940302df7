"""The checks that cost nothing, and so run at every step: what made the loss, and whether the model has changed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

from torch import Tensor, nn

from ..core import Origin
from ..loss.head_call import TOKEN_MEAN
from ..loss.lazy import is_wrapper
from ..utils import compat
from ..utils.outline import CodeOutline
from ..utils.walk import all_modules
from .origin import foreign_hooks, read_origin

_PASS_THROUGH = ("ToCopyBackward", "ViewBackward", "CloneBackward", "AliasBackward", "SqueezeBackward")


def targets_of_token_mean(loss: Tensor) -> Tensor | int | None:
    """How many targets `loss` averages, if it is one unweighted cross-entropy and nothing else.

    This reads the autograd graph, so it waits for no device, and it sees a term even while that term's value is zero.
    """
    node: Any = loss.grad_fn
    while node is not None:
        if TOKEN_MEAN in node.metadata:
            return node.metadata[TOKEN_MEAN]
        if type(node).__name__.startswith("NllLoss"):
            return compat.targets_of_mean(node)
        sources = [source for source, _ in node.next_functions if source is not None]
        passes = type(node).__name__.startswith(_PASS_THROUGH) or is_wrapper(compat.function_of(node))
        if len(sources) != 1 or not passes:
            return None
        node = sources[0]
    return None


class ModelWatcher:
    """Notices when a callback has changed the model, and when a user's forward hook does more than look."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.origin, self.hooks_act = model, Origin(), False
        self.outline: CodeOutline | None = None
        self.count = 0  # of the model's own modules in the outline
        self.embeddings: list[nn.Module] = []
        self.facts: list[object] = []

    def has_changed(self) -> bool:
        """Bring `origin` up to date, and say whether it was not."""
        if self.outline is not None and not self.outline.has_changed() and self.facts == self._facts():
            return False
        modules = all_modules(self.model)
        kernels = [wrapper for module in modules for wrapper in compat.kernel_functions(module).values()]
        self.count = len(modules)
        self.outline = CodeOutline([*modules, *kernels])
        self.embeddings = [module for module in modules if "num_embeddings" in vars(module)]
        self.facts = self._facts()
        before, self.origin = self.origin, read_origin(self.model, self.hooks_act)
        return before != self.origin or before.hooked != self.origin.hooked

    def is_all_in_train_mode(self) -> bool:
        """`train()` walks every module in Python, which takes a tenth of a small model's step."""
        if self.outline is None or self.outline.has_changed():
            return False
        return all(map(itemgetter("training"), self.outline.attributes[: self.count]))

    def _facts(self) -> list[object]:
        return [self.hooks_act, *(module.num_embeddings for module in self.embeddings)]

    @contextmanager
    def noticing_hooks(self) -> Iterator[None]:
        hooks = [(table, key, table[key]) for module in self.origin.hooked for table, key in foreign_hooks(module)]
        for table, key, hook in hooks:
            table[key] = partial(self._call_hook, hook)
        try:
            yield
        finally:
            for table, key, hook in hooks:
                if key in table:  # or else it has removed itself
                    table[key] = hook

    def _call_hook(self, hook: Callable[..., Any], module: nn.Module, *args: object) -> Any:
        def state() -> list[tuple[int, int]]:
            tensors = [each for each in compat.tree_leaves(args) if type(each) is Tensor and not each.is_inference()]
            return [(id(tensor), compat.version(tensor)) for tensor in tensors]

        before, result = state(), hook(module, *args)
        self.hooks_act |= result is not None or state() != before
        return result
