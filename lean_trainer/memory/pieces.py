"""The tensors that can be streamed: those of a layer, and frozen embeddings and a frozen head.

Sliced weights
    Frozen embeddings or a frozen head that look as if they were on the device, and are read from the host in parts. An
    embedding gathers its rows where they lie. A matmul takes a slice of the vocabulary at a time. Views and casts stay
    lazy, and any other operation gets a copy of what it reads.

The ends
    The embeddings and the head of a streamed model: ordinary parameters on the host, except while the model runs. For
    each call, a `SlicedWeight` takes the parameter's place in its modules. The parameter itself stays the object that
    the user's optimizer and callbacks know. Once it trains or its data is replaced, it goes to the device for good.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import compat
from ..adapters.prepare import adapter_weights
from ..modules.parts import ENDS, is_4bit, is_quantised
from ..ops.tensors import wide_dtype
from ..utils.nf4 import NF4Stack
from ..utils.patch import swap_item
from .movers import slice_bytes
from .parking import is_movable
from .store import Home, Tier

aten = torch.ops.aten


@dataclass(eq=False)
class Piece:
    """A dense weight is one piece. A 4-bit weight is two: its codes and its scales."""

    owner: Any
    name: str
    home: Home
    trains: bool = False  # so its home is one that may be written to

    def read(self) -> Tensor:
        return getattr(self.owner, self.name)

    def put(self, tensor: Tensor) -> None:
        setattr(self.owner, self.name, tensor)

    def is_at_home(self) -> bool:
        """False if the user has moved or replaced the weight, or has made a frozen one trainable."""
        is_unfrozen = getattr(self.owner, "requires_grad", False) and not self.trains
        return self.read().data_ptr() == self.home.tensor.data_ptr() and not is_unfrozen


def streamable(model: nn.Module, layers: Sequence[nn.Module], trained: bool) -> list[list[tuple[nn.Module, str]]]:
    """For each layer, the module and name of each frozen matrix, or each trained one, that no other layer uses."""
    users = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    adapters = set(map(id, adapter_weights(model)))

    def is_chosen(module: nn.Module, weight: Any) -> bool:
        if trained:
            return is_movable(weight) and weight.ndim > 1 and not weight.is_meta
        return _is_frozen_matrix(module, weight) and id(weight) not in adapters

    return [
        [
            (module, name)
            for module in layer.modules()
            for name, weight in compat.own_parameters(module).items()
            if is_chosen(module, weight) and users[id(weight)] == 1
        ]
        for layer in layers
    ]


def _is_frozen_matrix(module: nn.Module, weight: Any) -> bool:
    if weight is None or weight.requires_grad or weight.ndim < 2 or weight.is_meta or not weight.is_contiguous():
        return False
    is_plain = type(weight) is nn.Parameter and not is_quantised(weight) and weight.numel() > 0
    return is_plain or isinstance(weight, NF4Stack) or (is_4bit(module) and bool(getattr(weight, "quant_state", None)))


def attributes_of(module: nn.Module, name: str, device: torch.device) -> list[tuple[object, str]]:
    """The attributes that hold this weight's data. Its small parts go to the device for good."""
    weight = compat.own_parameters(module)[name]
    if isinstance(weight, NF4Stack):
        if weight.device != device:
            torch.utils.swap_tensors(weight, nn.Parameter(weight.shown_on(device), False))
        return [(weight, "codes"), (weight, "scales")]
    if not is_4bit(module):
        return [(weight, "data")]
    state = weight.quant_state
    scales = state.absmax
    state.to(device)
    state.absmax = scales
    return [(weight, "data"), (state, "absmax")]


def release_from_graph(output: Tensor, since: int, layer: nn.Module) -> None:
    """bitsandbytes keeps a view of each weight for backward, which no checkpoint drops. Give it the weight itself.

    That is on the device again when the layer's backward runs. `since` is the number of the layer's first node.
    """
    quantised: list[Any] = list(filter(is_4bit, layer.modules()))
    weights = {id(each.weight.quant_state): each.weight for each in quantised}
    waiting, seen = [output.grad_fn] if weights else [], set()
    while waiting:
        node: Any = waiting.pop()
        if node is None or node in seen or compat.number_of(node) < since:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        if id(getattr(node, "state", None)) in weights and node.tensors[1] is not None:
            node.tensors = None, weights[id(node.state)]


class SlicedWeight(Tensor):
    """`source` is the home's tensor, or a view of it. `meter` has one entry, the bytes read, and views share it."""

    source: Tensor
    home: Home
    meter: list[int]
    is_cast: bool  # so it stands for a copy, and a change to it must not reach the weight

    def __new__(cls, source: Tensor, home: Home, device: torch.device, dtype: torch.dtype | None = None) -> Self:
        form = {"strides": source.stride(), "storage_offset": source.storage_offset()}
        weight = compat.storageless(cls, source.shape, **form, dtype=dtype or source.dtype, device=device)
        weight.source, weight.home, weight.meter, weight.is_cast = source, home, [0], False
        return weight

    def __init__(self, *args: object) -> None:
        """`__new__` has done it all."""

    @property
    def slice_bytes(self) -> int:
        return min(self.source.nbytes, slice_bytes(self.device))

    def on_host(self) -> Tensor:
        return self.source.to(self.dtype)

    def _like(self, source: Tensor, dtype: torch.dtype | None = None) -> "SlicedWeight":
        other = SlicedWeight(source, self.home, self.device, dtype or self.dtype)
        other.meter, other.is_cast = self.meter, self.is_cast or dtype is not None
        return other

    def _read(self, part: Tensor | None = None) -> Tensor:
        if part is None:
            part = self.source
        self.meter[0] += part.nbytes
        return part.to(self.device).to(self.dtype)

    def _slices(self, axis: int) -> Iterator[tuple[slice, Tensor]]:
        size = self.shape[axis]
        step = math.ceil(size / math.ceil(self.source.nbytes / self.slice_bytes))
        for start in range(0, size, step):
            part = self.source.narrow(axis, start, min(step, size - start))
            self.home.within(part).load()
            yield slice(start, start + step), self._read(part)
            self.home.within(part).drop()

    def _product(self, left: Tensor, out: Tensor | None) -> Tensor:
        """`left @ self`, in slices along the axis that is the vocabulary's."""
        if self.stride(0) < self.stride(1):
            if out is None:
                out = left.new_empty(len(left), self.shape[1])
            for columns, part in self._slices(1):
                out[:, columns] = left @ part
            return out
        total = left.new_zeros(len(left), self.shape[1], dtype=wide_dtype(left.dtype))
        for rows, part in self._slices(0):
            total += left[:, rows] @ part
        if out is None:
            return total.to(left.dtype)
        return out.copy_(total)

    def _rows(self, ids: Tensor) -> Tensor:
        self.home.within(self.source[-1:]).load()  # which raises if the file has been cut short
        distinct, places = ids.cpu().unique(return_inverse=True)
        parts = []
        for some in distinct.split(max(1, self.slice_bytes >> 21)):  # a read maps up to 2 MiB around its row
            parts.append(self.source[some])
            self.home.within(self.source[int(some[0]) : int(some[-1]) + 1]).drop()
        return self._read(torch.cat(parts)[places])

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if getattr(other, "source", None) is not self.source:
            self.source = other.on_host().clone() if isinstance(other, SlicedWeight) else other.detach().cpu()
            self.home = Home(self.source, Tier.HOST)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SlicedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self._plain().__deepcopy__(memo)

    def _plain(self) -> Tensor:
        if not isinstance(self, torch.nn.Parameter):
            return self.on_host()
        return torch.nn.Parameter(self.on_host(), False)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["source"], None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:  # type: ignore[override]
        kwargs, weight = kwargs or {}, args[0]
        if func.overloadpacket in (aten.mm, aten.addmm) and isinstance(args[-1], cls) and args[-1].numel():
            return _matmul(*args, **kwargs)
        if isinstance(weight, cls):
            if func in (aten.detach.default, aten.alias.default):
                return weight._like(weight.source)
            if func.is_view:
                return compat.tree_map_only(Tensor, weight._like, func(weight.source, *args[1:], **kwargs))
            if func is aten.embedding.default and args[1].numel():
                return weight._rows(args[1])
            if func is compat.to_copy and kwargs.get("device", weight.device) != weight.device:
                return func(weight.on_host(), **kwargs)
            if func is compat.to_copy and kwargs.get("dtype", weight.dtype) != weight.dtype:
                return weight._like(weight.source, kwargs["dtype"])
            if func is compat.to_copy:
                return weight._read().clone()
        read_args, read_kwargs = compat.tree_map_only(cls, cls._read, (args, kwargs))
        if not any(each is weight for each in compat.written_arguments(func, args, kwargs)) or not isinstance(
            weight, cls
        ):
            return func(*read_args, **read_kwargs)
        if weight.is_cast:
            weight.source = weight.source.to(weight.dtype, copy=True)
        weight.source.copy_(func(read_args[0].clone(), *read_args[1:], **read_kwargs))
        return weight


def _matmul(*operands: Any, beta: float = 1, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    """`mm` or `addmm`, whose last operand is sliced."""
    *starts, left = compat.tree_map_only(SlicedWeight, SlicedWeight._read, operands[:-1])
    start = starts[0] * beta if starts and beta else None  # a copy, as `out` may be the same tensor
    result = operands[-1]._product(left, out)
    if alpha != 1:
        result.mul_(alpha)
    if start is None:
        return result
    return result.add_(start)


class End:
    def __init__(self, model: nn.Module, weight: nn.Parameter, home: Home, device: torch.device) -> None:
        self.piece = Piece(weight, "data", home)
        self.piece.put(home.tensor)
        self.sliced: Any = nn.Parameter(SlicedWeight(home.tensor, home, device), False)
        tables = {module: compat.own_parameters(module) for module in model.modules()}
        self.places = [(module, name) for module, own in tables.items() for name in own if own[name] is weight]


class Ends:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.all: list[End] = []
        self.calls: list[ExitStack] = []  # one for each call that is under way

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the model holds its own weights, and streams nothing."""
        return type(None), ()

    def holds(self, weight: object) -> bool:
        return any(weight is end.piece.owner or weight is end.sliced for end in self.all)

    def add(self, model: nn.Module, weight: nn.Parameter, home: Home) -> None:
        self.all.append(end := End(model, weight, home, self.device))
        wholes = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        for module in (model, *wholes, *(module for module, _ in end.places)):
            if vars(module).get(ENDS) is None:
                vars(module)[ENDS] = self
                module.register_forward_pre_hook(_before_call, prepend=True, with_kwargs=True)
                module.register_forward_hook(_after_call, always_call=True)
        home.drop()

    @contextmanager
    def sliced(self) -> Iterator[None]:
        for end in [end for end in self.all if not end.piece.is_at_home()]:
            end.piece.put(end.piece.read().to(self.device))
            self.all.remove(end)
        with ExitStack() as stack:
            for end in self.all:
                for module, name in end.places:
                    if compat.own_parameters(module).get(name) is end.piece.owner:
                        stack.enter_context(swap_item(compat.own_parameters(module), name, end.sliced))
            yield


def _before_call(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """`model.device` is that of the embeddings, which is the host, so a caller may have left its inputs there."""
    ends = vars(module)[ENDS]
    if ends is None:
        return None
    ends.calls.append(ExitStack())
    ends.calls[-1].enter_context(ends.sliced())

    def moved(value: object) -> object:
        if type(value) is Tensor and value.ndim:
            return value.to(ends.device)
        return value

    return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}


def _after_call(module: nn.Module, args: object, output: object) -> None:
    ends = vars(module)[ENDS]
    if ends is not None and ends.calls:
        ends.calls.pop().close()
