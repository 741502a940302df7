"""Finding out whether a result depends on some placeholder values, without running the user's code twice.

A tensor that holds placeholders is given a twin with other values in their place. While the watch is on, every operator
that reads a tensor with a twin also runs on the twin. A result that equals its twin did not depend on the placeholders.
Twins take no gradient and end with the watch.
"""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from .. import compat
from ..utils.patch import swap
from ..utils.system import raise_machine_fault
from .tensors import borrowed_randomness

_BACKWARDS = torch.autograd.grad, torch.autograd.backward, Tensor.backward
_USES_OF_GRAD = [getattr(Tensor.grad, name) for name in ("__get__", "__set__", "__delete__")]
_current: ContextVar["Watch | None"] = ContextVar("watch", default=None)


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _differs(one: Tensor, other: Tensor) -> Tensor:
    return (one != other) & ((one == one) | (other == other))  # NaN in both is no difference


def _any(flags: list[Tensor]) -> bool:
    return bool(flags) and bool(torch.stack([flag.to(flags[0].device) for flag in flags]).any())


class _Twin(NamedTuple):
    storage: UntypedStorage
    dtype: torch.dtype


class Watch:
    """Follows placeholders through one call of an objective. `listeners` hear of each storage before it is written."""

    def __init__(self) -> None:
        self.mode: Any = None  # while it is on
        self.listeners: list[Callable[[UntypedStorage], None]] = []
        self.gradient_listeners: list[Callable[[], None]] = []  # called before the watched code uses a `grad`
        self.twins: weakref.WeakKeyDictionary[UntypedStorage, _Twin] = weakref.WeakKeyDictionary()
        self.private: weakref.WeakSet[Any] = weakref.WeakSet()  # storages that the watched code may not read at all
        self.off_path: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()  # it may read these, but not hook or write
        self.suspects: list[Tensor] = []  # flags on the device, read together at the end
        self.scalars: list[Tensor] = []  # whether each single number that was computed differs from its twin
        self.has_escaped = False  # a placeholder is known to matter
        self.reads_inside = False  # the rule of `private` or of `off_path` has been broken
        self.differentiates_twice = False
        self.is_paused = self.is_collecting = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with swap(self, "mode", compat.dispatch_mode(self._dispatch)), self.mode, _Exports(self):
                yield
        finally:
            _current.reset(token)

    def twin(self, value: Any) -> Any:
        """The tensor's twin, or the value itself if it has none."""
        twin = self.twins.get(value.untyped_storage()) if _is_plain(value) else None
        if twin is None:
            return value
        return value.new_empty(0).set_(twin.storage, value.storage_offset(), value.shape, value.stride())

    def set_twin(self, tensor: Tensor, twin: Tensor) -> None:
        """`tensor` must have a new storage. What else that holds, as a mean's leftovers on a CPU, is no difference."""
        if twin.shape != tensor.shape:
            self.has_escaped = True
        elif tensor.untyped_storage().nbytes() > tensor.nbytes:
            self.set_twin_within(tensor, twin)
        else:
            if twin.stride() != tensor.stride():
                twin = torch.empty_like(tensor).copy_(twin)
            self.twins[tensor.untyped_storage()] = _Twin(twin.untyped_storage(), tensor.dtype)

    def set_twin_within(self, tensor: Tensor, twin: Tensor) -> None:
        """`tensor` may be any view of its storage."""
        storage = tensor.untyped_storage()
        self.twins.setdefault(storage, _Twin(storage.clone(), tensor.dtype))
        self.twin(tensor).copy_(twin)

    def moved(self, tensor: Tensor) -> Tensor:
        """True where a tensor differs from its twin."""
        return _differs(tensor.detach(), self.twin(tensor))

    def require_equal(self, values: object) -> None:
        """These values leave the watch, so they must equal their twins."""
        with swap(self, "is_paused", True):
            for value in filter(_is_plain, compat.tree_leaves(values)):
                self.reads_inside |= value.untyped_storage() in self.private
                if value.untyped_storage() in self.twins:
                    self.suspects.append(self.moved(value).any())

    def has_leaked(self) -> bool:
        """Whether a placeholder has taken a gradient, or changed anything that has left the watch."""
        with swap(self, "is_paused", True):
            return self.has_escaped or _any(self.suspects)

    def has_moved_a_number(self) -> bool:
        """Whether some single number depends on a placeholder, such as a term of the loss whose weight is still 0."""
        return _any(self.scalars)

    def is_outlived(self) -> bool:
        """After backward: whether a tensor that depends on a placeholder has been kept."""
        if not self._has_moved_tensors():
            return False
        gc.collect()
        return self._has_moved_tensors()

    def _has_moved_tensors(self) -> bool:
        kept = [(storage, twin.dtype) for storage, twin in list(self.twins.items())]
        wholes = [torch.empty(0, dtype=dtype, device=storage.device).set_(storage) for storage, dtype in kept]
        return _any([self.moved(whole).any() for whole in wholes])

    def _dispatch(self, func: Any, types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not (self.is_paused or func.is_view):
            for tensor in filter(_is_plain, compat.tree_leaves(compat.written_arguments(func, args, kwargs))):
                self.reads_inside |= tensor.untyped_storage() in self.off_path
                self.announce_write(tensor)
        return self._run(func, types, args, kwargs)

    def announce_write(self, tensor: Tensor) -> None:
        for listener in self.listeners:
            listener(tensor.untyped_storage())

    def _run(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if self.is_paused or func.is_view or not (self.twins or self.private):
            result = func(*args, **kwargs)
            if self.is_collecting and not func.is_view and not compat.written_arguments(func, args, kwargs):
                self.private.update(each.untyped_storage() for each in compat.tree_leaves(result) if _is_plain(each))
            return result
        storages = [each.untyped_storage() for each in compat.tree_leaves((args, kwargs)) if _is_plain(each)]
        self.reads_inside |= any(storage in self.private for storage in storages)
        if self.has_escaped or not any(storage in self.twins for storage in storages):
            return func(*args, **kwargs)
        if func.namespace != "aten" or types:  # a collective or a tensor subclass, which must run only once
            self.require_equal((args, kwargs))
            return func(*args, **kwargs)
        return self._run_both(func, args, kwargs, storages[0].device)

    def _run_both(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device) -> Any:
        for written in filter(_is_plain, compat.tree_leaves(compat.written_arguments(func, args, kwargs))):
            if (storage := written.untyped_storage()) not in self.twins:
                self.twins[storage] = _Twin(storage.clone(), written.dtype)
        other_args, other_kwargs = compat.tree_map_only(Tensor, self.twin, (args, kwargs))
        try:
            with borrowed_randomness(device) if torch.Tag.nondeterministic_seeded in func.tags else nullcontext():
                other = func(*other_args, **other_kwargs)
        except (RuntimeError, IndexError) as error:  # the operator accepts only some values at the placeholders
            raise_machine_fault(error)
            self.has_escaped = True
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        for one, twin in zip(compat.tree_leaves(result), compat.tree_leaves(other), strict=True):
            if not isinstance(one, Tensor):
                self.has_escaped |= one != twin and one == one
            elif _is_plain(one) and one.untyped_storage() not in self.twins:
                self.set_twin(one, twin)
                if not one.ndim and one.is_floating_point():
                    self.scalars.append(_differs(one, twin))
        return result


class _Exports(TorchFunctionMode):
    """Sees what no operator shows: values that leave torch, and tensors that are used as places in the graph."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.watch = watch

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        watch, kwargs = self.watch, kwargs or {}
        if watch.is_paused:
            return func(*args, **kwargs)
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            watch.require_equal(args[0])
        if func in _USES_OF_GRAD:
            for listener in watch.gradient_listeners:
                listener()
        if func == Tensor.data.__set__ and _is_plain(args[0]):  # type: ignore[attr-defined]
            watch.announce_write(args[0])
        if watch.off_path:
            places = filter(_is_plain, compat.tree_leaves(_places_in_graph(func, args, kwargs)))
            watch.reads_inside |= any(each.untyped_storage() in watch.off_path for each in places)
        if func not in _BACKWARDS:
            return func(*args, **kwargs)
        watch.require_equal(args[0])
        watch.differentiates_twice |= bool(kwargs.get("create_graph"))
        with unwatched():  # its gradients at the placeholders are checked instead
            return func(*args, **kwargs)


def _places_in_graph(func: object, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """The tensors whose own gradient a call hooks or asks for."""
    if func in (Tensor.register_hook, Tensor.retain_grad):
        return args[0]
    return inputs_of_backward(func, args, kwargs)


def inputs_of_backward(func: object, args: Sequence[object], kwargs: dict[str, object]) -> object:
    if func in _BACKWARDS:
        if func is torch.autograd.grad:
            return args[1:2]
        return kwargs.get("inputs")
    return ()


def is_watched() -> bool:
    return _current.get() is not None


@contextmanager
def unwatched(private: bool = False) -> Iterator[Watch | None]:
    """Run code of ours that answers for its own twins. It gets the watch, if one is on.

    With `private`, the watched code may not read any tensor that is made in here.
    """
    watch = _current.get()
    if watch is None or watch.is_paused:
        yield None
        return
    with swap(watch, "is_paused", True), swap(watch, "is_collecting", private):  # noqa: SIM117
        with nullcontext() if private else compat.suspended(watch.mode):
            yield watch


class Unwatched:
    """A function that the watch stays out of. What it is given leaves the watch."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function  # `generate` reads the signature

    def __call__(self, *args: object, **kwargs: object) -> Any:
        with unwatched() as watch:
            if watch is not None:
                watch.require_equal((args, kwargs))
                watch.differentiates_twice |= bool(kwargs.get("create_graph"))
            return self.__wrapped__(*args, **kwargs)
