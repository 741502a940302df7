"""Whose code a model runs: libraries whose behaviour is tested here, or someone else's.

Known code is checked once, and includes the hub kernels that transformers installs. A user's subclass, a replaced
method or function, a kernel of the user's choice and remote code are checked at every step, and never fused or tiled.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.abc import InspectLoader
from operator import itemgetter
from typing import Any, cast

from torch import Tensor, nn

from .. import compat
from ..core import Origin
from ..modules.forwards import has_default_kernel, own_forward
from ..modules.parts import without_peft
from ..modules.sharding import sharding_of
from ..modules.snapshot import CodeOutline, defining_classes
from ..modules.trial import find_repeats

_KNOWN = frozenset(
    {"torch", "transformers", "peft", "trl", "accelerate", "deepspeed", "bitsandbytes", "torchao", "hqq", "kernels"}
    | {"builtins", "abc", "typing", "contextlib", "functools", "collections", __name__.partition(".")[0]}
)
# `tests/adapters/test_peft_methods.py` shows that each of these treats every position and every sequence alone.
POSITION_WISE_METHODS = frozenset(
    {"ADALORA", "ADAMSS", "BEFT", "BOFT", "C3A", "DEFT", "DELORA", "FOURIERFT", "FROD", "GLORA", "GRALORA", "HIRA"}
    | {"HRA", "IA3", "LN_TUNING", "LOHA", "LOKR", "LORA", "MISS", "OFT", "OSF", "PACA", "PEANUT", "PSOFT", "RANDLORA"}
    | {"ROAD", "SHIRA", "SUPERTUNING", "TINYLORA", "TRAINABLE_TOKENS", "UNILORA", "VBLORA", "VERA", "WAVEFT"}
    | {"CARTRIDGE", "PREFIX_TUNING", "PROMPT_TUNING", "P_TUNING"}
)
_POSITION_WISE_VARIANTS = ("Dora", "BdLora", "MiCA", "Kasa")


def read_origin(model: nn.Module, hooks_act: bool = False) -> Origin:
    """With `hooks_act`, a user's forward hook has been seen to change a tensor, so hooks count as foreign code."""
    modules = list(model.modules())
    classes = {kind: _is_known_class(kind) for kind in {type(each) for each in modules}}
    hooked = tuple(module for module in modules if any(compat.forward_hooks(module)) and foreign_hooks(module))
    causes = {}
    for module in modules:
        name = type(module).__name__
        if not classes[type(module)]:
            causes[module] = f"the class {name} has code from outside the known libraries"
        elif addition := _foreign_addition(module):
            causes[module] = f"{addition} of a {name} comes from outside the known libraries"
        elif hooks_act and module in hooked:
            causes[module] = f"a {name} has a forward hook, and hooks have changed tensors"
    foreign = tuple(causes)
    outermost = (model, without_peft(model))
    tables = [module.num_embeddings for module in modules if isinstance(module, nn.Embedding)]
    unknown_adapter = _unknown_adapter(model, modules)
    return Origin(
        foreign,
        _with_holders(model, foreign),
        hooked,
        cause=next(iter(causes.values()), None),
        owns_loss=any(module in foreign for module in outermost) or unknown_adapter is not None,
        needs_stock_batches=unknown_adapter or _keeps_statistics(modules),
        fingerprint=(*map(id, modules), *tables, *(id(type(module).forward) for module in modules)),
        repeats=() if sharding_of(model) else find_repeats(model, (*foreign, *hooked)),
    )


def is_known(function: object) -> bool:
    """Whether a callable, and everything that it wraps, was written in a known library."""
    function = getattr(function, "__func__", function)
    if isinstance(function, functools.partial):
        return is_known(function.func)
    if isinstance(function, types.FunctionType):
        home = function.__globals__.get("__name__", "")  # `functools.wraps` copies `__module__`, but not this
    else:
        home = function.__module__ if isinstance(function, type) else type(function).__module__
    inner = getattr(function, "__wrapped__", None)
    return home.partition(".")[0] in _KNOWN and (inner is None or is_known(inner))


def foreign_hooks(module: nn.Module) -> list[tuple[dict[int, Any], int]]:
    """The table and the key of each forward hook on this module that is not a known library's."""
    return [(table, key) for table in compat.forward_hooks(module) for key, hook in table.items() if not is_known(hook)]


def _with_holders(model: nn.Module, foreign: tuple[nn.Module, ...]) -> frozenset[nn.Module]:
    if not foreign:
        return frozenset()
    chosen = set(foreign)
    return frozenset(module for module in model.modules() if not chosen.isdisjoint(module.modules()))


def _is_known_class(kind: type) -> bool:
    """A subclass that defines no method or property behaves as its parent does."""
    members = (value for parent in kind.__mro__ if not is_known(parent) for value in vars(parent).values())
    if any(isinstance(value, types.FunctionType | property | staticmethod | classmethod) for value in members):
        return False
    return not any(map(_is_patched, defining_classes(kind)))


def _is_patched(kind: type[nn.Module]) -> bool:
    """Whether a method of a library's class, or a function that its file defines, has been replaced."""
    functions = [kind.forward, *(value for value in vars(kind).values() if isinstance(value, types.FunctionType))]
    if (file := sys.modules.get(kind.__module__)) is not None:
        unknown = [name for name, value in vars(file).items() if inspect.isfunction(value) and not is_known(value)]
        functions += [vars(file)[name] for name in unknown if name in _defined_in(file)]
    return not all(map(is_known, functions))


@functools.cache
def _defined_in(file: types.ModuleType) -> frozenset[str]:
    """The names of its own functions and classes, without those that it imports."""
    code = cast(InspectLoader, file.__loader__).get_code(file.__name__)
    return frozenset(each.co_name for each in getattr(code, "co_consts", ()) if inspect.iscode(each))


def _foreign_addition(module: nn.Module) -> str | None:
    """The first unknown function on this instance, such as a forward, a loss, a kernel or a backward hook."""
    for name, function in vars(module).items():
        if callable(function) and not is_known(function) and not _is_default_kernel(module, function):
            return f"the `{name}`"
    for name, wrapper in compat.kernel_functions(module).items():
        if not (is_known(wrapper.forward) or has_default_kernel(wrapper)):
            return f"the kernel for `{name}`"
    if not all(is_known(hook) for table in compat.backward_hooks(module) for hook in table.values()):
        return "a backward hook"
    return None


def _is_default_kernel(module: nn.Module, function: object) -> bool:
    """Whether it is such a kernel, or accelerate's device hook around one."""
    is_hook = isinstance(function, functools.partial) and is_known(function.func)
    return (is_hook or function is own_forward(module)) and has_default_kernel(module)


def _unknown_adapter(model: nn.Module, modules: list[nn.Module]) -> str | None:
    if "peft" not in sys.modules:
        return None
    configs = [config for owner in modules for config in (vars(owner).get("peft_config") or {}).values()]
    configs += (getattr(model, "peft_config", None) or {}).values()
    methods = {getattr(config.peft_type, "value", config.peft_type) for config in configs} - POSITION_WISE_METHODS
    variants = {type(each).__name__ for module in modules for each in vars(module).get("lora_variant", {}).values()}
    unknown = sorted(methods | {name for name in variants if not name.startswith(_POSITION_WISE_VARIANTS)})
    if not unknown:
        return None
    return f"PEFT's {unknown[0]} is not known to treat each position alone"


def _keeps_statistics(modules: list[nn.Module]) -> str | None:
    for kind in dict.fromkeys(map(type, modules)):
        if any(parent.__module__.startswith("torch.ao.") for parent in kind.__mro__):
            return f"{kind.__name__} keeps statistics of the batches that it sees"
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
        modules = list(self.model.modules())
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
