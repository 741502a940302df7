"""The Python state that a user's objective can change: what hangs on the trainer, and what its functions close over."""

import functools
import io
import random
import sys
import sysconfig
import types
from collections import UserDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..utils.state import LONGEST_COPIED, Snapshot

_DEEPEST = 5
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (bool, int, float, str, bytes, type(None), type, types.ModuleType, Tensor)


class Reachable:
    """Remembers the state that is reachable from `roots`. Objects whose ids are in `skip` are not entered."""

    def __init__(self, roots: Iterable[object], skip: Collection[int]) -> None:
        self.containers = Snapshot()
        self.restorers: list[Callable[[], object]] = []
        self.iterator: str | None = None  # the class of one that was found, as nothing can wind it back
        self.seen = set(skip)
        self._visit_all(roots, _DEEPEST)

    def _visit_all(self, values: Iterable[object], depth: int) -> None:
        for value in list(values) if depth else ():
            if not isinstance(value, _PLAIN) and id(value) not in self.seen:
                self.seen.add(id(value))
                self._visit_all(self._remember(value), depth - 1)

    def _remember(self, value: object) -> Iterable[object]:
        """Note the value's own state, and return what it holds."""
        if isinstance(value, UserDict):
            return [value.data]
        if isinstance(value, dict | list | set | deque):
            self.containers.add(value, 0)
        if isinstance(value, dict | list | set | deque | tuple):
            return () if len(value) > LONGEST_COPIED else value.values() if isinstance(value, dict) else value
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if isinstance(value, types.FunctionType):
            return self._variables(value) if _is_users(value.__globals__.get("__name__", "")) else ()
        if self._remember_numbers(value):
            return ()
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterator = type(value).__name__
        is_users = hasattr(value, "__dict__") and _is_users(type(value).__module__)
        return [vars(value)] if is_users or isinstance(value, types.SimpleNamespace) else ()

    def _variables(self, function: types.FunctionType) -> list[object]:
        values = []
        for cell in function.__closure__ or ():
            if cell != types.CellType():  # it is not empty
                self.restorers.append(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
                values.append(cell.cell_contents)
        used = {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}
        self.restorers.append(functools.partial(function.__globals__.update, used))
        return [*values, *used.values()]

    def _remember_numbers(self, value: object) -> bool:
        """Generators of random numbers, and small arrays."""
        if isinstance(value, torch.Generator | np.random.RandomState):
            self.restorers.append(functools.partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif type(value) is random.Random:
            self.restorers.append(functools.partial(value.setstate, value.getstate()))
        elif isinstance(value, np.random.Generator):
            self.restorers.append(functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif type(value) is np.ndarray and value.flags.writeable and value.size <= LONGEST_COPIED:
            self.restorers.append(functools.partial(np.copyto, value, value.copy()))
        else:
            return False
        return True


@functools.cache
def _is_users(module_name: str) -> bool:
    """Whether a module is the user's own rather than an installed library, whose loggers and caches are left alone."""
    path = getattr(sys.modules.get(module_name), "__file__", None) or ""
    is_builtin = module_name in sys.builtin_module_names or module_name.partition(".")[0] == "lean_trainer"
    return not is_builtin and not path.startswith(_LIBRARIES)
