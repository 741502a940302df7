"""The optimizer's step, a piece at a time: for weights in half precision, and for those whose state is off the device.

The optimizer's own `step` does the arithmetic. While it runs on one piece, the next arrives and the last one leaves.

Half precision
    Rounding to the nearest value drops any update below about 1/512 of a bf16 weight, which is most of them. So such a
    weight is stepped in fp32 and rounded back stochastically, which keeps each update on average and needs no master
    copy. Its state for each element is kept in bf16, as fp16 cannot hold a squared gradient.

Stand-ins
    A parameter cannot change its dtype or shape for a moment, since it would lose the node on which DDP has its hook. A
    stand-in takes its place in the group, by which some optimizers find a weight's settings. An unknown optimizer may
    read anything off a parameter, so it gets the parameter itself.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..memory.gradients import ParkedGradient, give_gradient
from ..memory.parking import Fetch, Parking, State, large_tensors, piece_elements
from ..ops.tensors import round_stochastically
from ..plan import counted
from ..saving import Decision, Idle
from ..utils.patch import swap, swap_item
from .separable import Traits, step_without_hooks, traits_of

ROW = "half_precision"
_HALVES = torch.bfloat16, torch.float16


def _local(tensor: Any) -> Tensor:
    """This rank's shard."""
    if hasattr(tensor, "to_local"):
        return tensor.to_local()
    return tensor


@dataclass(frozen=True)
class _Slice:
    """Some rows of the weight at a `place` in a group, or with `rows` None all of it.

    `state` is a copy of the table of the weight's state from before the step.
    """

    group: dict[str, Any]
    place: int
    weight: Tensor
    gradient: Tensor
    state: State
    rows: slice | None
    is_widened: bool

    def of(self, tensor: Tensor) -> Tensor:
        values = _local(tensor).detach()
        if not values.ndim or self.rows is None:
            return values
        return values[self.rows]

    @cached_property
    def tables(self) -> dict[tuple[str, str], State]:
        """Those of the state that has a value for each element, or for a whole weight those of the large tensors."""
        if self.rows is None:
            return large_tensors(self.state)
        return {(name, name): self.state for name, value in self.state.items() if _is_like(value, self.weight)}

    @cached_property
    def stored(self) -> dict[tuple[str, str], Tensor]:
        return {key: table[key[1]] for key, table in self.tables.items()}

    def reads(self) -> list[Tensor]:
        gradient = self.gradient.total.home.tensor if isinstance(self.gradient, ParkedGradient) else self.gradient
        return list(map(self.of, (self.weight, gradient, *self.stored.values())))


class Piecewise:
    """Hooks that step some of an optimizer's weights first. Its own step then finds those without a gradient."""

    def __init__(self, parking: Parking) -> None:
        self.parking = parking
        self.traits = Traits()  # of the optimizer
        self.hooks = ExitStack()
        self.step = 0
        self.generators: dict[torch.device, torch.Generator] = {}
        self.hidden: dict[Tensor, Tensor] = {}  # the gradients of the weights that have been stepped
        self.loading: dict[str, Any] = {}
        self.widened = 0  # of those weights

    def attach(self, optimizer: Any, step: int) -> None:
        """Call this before each step, so that the user's own hooks come first. The step's number seeds the rounding."""
        self.hooks.close()
        if step != self.step:
            self.step, self.generators = step, {}
        optimizer = getattr(optimizer, "optimizer", optimizer)  # inside accelerate's wrapper
        if optimizer is not self.parking.optimizer:
            self.parking.optimizer, self.traits = optimizer, traits_of(optimizer)
        if self.traits.runs_hooks:
            self.hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
            self.hooks.enter_context(optimizer.register_step_post_hook(self._after_step))
        if self.traits.is_known:
            self.hooks.enter_context(optimizer.register_load_state_dict_pre_hook(self._before_loading))
            self.hooks.enter_context(optimizer.register_load_state_dict_post_hook(self._after_loading))

    def status(self) -> Decision:
        if not self.widened:
            return Decision(False, Idle("no weight in half precision has been stepped"))
        return Decision(True, f"{counted(self.widened, 'weight')} stepped in fp32, and rounded back stochastically")

    @torch.no_grad()
    def _before_step(self, optimizer: Optimizer, args: Sequence[object], kwargs: dict[str, object]) -> None:
        if any(closure is not None for closure in (*args[1:], *kwargs.values())):  # it makes the gradients anew
            return
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if self.parking.holds_state:
            self.parking.gather_state()
        elif not any(weight.dtype in _HALVES for weight in weights):
            return
        slices = list(self._slices(optimizer))
        if not slices:
            return
        self.hidden = {each.weight: each.gradient for each in slices}
        self.widened = len({each.weight for each in slices if each.is_widened})
        gradients = {weight: weight.grad for weight in weights}
        try:
            for weight in gradients:
                weight.grad = None
            with swap(optimizer, "state", defaultdict(dict)):  # which bitsandbytes would move to the device
                step_without_hooks(optimizer)  # in its first step, bitsandbytes looks for the real embeddings
            for is_widened in (True, False):
                self._step_pieces(optimizer, self._pieces(each for each in slices if each.is_widened == is_widened))
        finally:
            self.parking.settle()
            for weight in gradients.keys() - self.hidden.keys():
                weight.grad = gradients[weight]

    def _after_step(self, *_: object) -> None:
        for weight, gradient in self.hidden.items():
            give_gradient(weight, gradient)
        self.hidden = {}

    def _slices(self, optimizer: Optimizer) -> Iterator[_Slice]:
        by_element, may_widen = self.traits.is_by_element, self.traits.is_known
        for group in optimizer.param_groups:
            for place, weight in enumerate(group["params"]):
                gradient, is_widened = weight.grad, may_widen and weight.dtype in _HALVES
                if gradient is None or gradient.is_sparse or not (is_widened or self.parking.takes(weight)):
                    continue
                is_shard = hasattr(weight, "placements") and weight.placements == gradient.placements
                if type(weight) is not nn.Parameter and not (is_shard and by_element):
                    continue
                if isinstance(gradient, ParkedGradient) and not gradient.is_whole:
                    gradient = gradient.plain()
                state = optimizer.state.get(weight, {})
                for name, value in state.items():
                    if by_element and _is_like(value, weight) and value.dtype == torch.float16:
                        state[name] = value.bfloat16()
                for rows in self._rows(weight) if by_element else [None]:
                    yield _Slice(group, place, weight, gradient, dict(state), rows, is_widened)

    def _device_of(self, weight: Tensor) -> torch.device:
        if self.parking.takes(weight):
            return self.parking.device
        return weight.device

    def _rows(self, weight: Tensor) -> list[slice]:
        values = torch.atleast_1d(_local(weight))
        count = max(len(values), 1)
        rows = max(1, piece_elements(self._device_of(weight)) * count // max(values.numel(), 1))
        return [slice(start, start + rows) for start in range(0, count, rows)]

    def _pieces(self, slices: Iterable[_Slice]) -> Iterator[list[_Slice]]:
        """A piece has small weights of one device, or a part of a large one."""
        piece: list[_Slice] = []
        size = 0
        for each in slices:
            elements, device = each.of(each.weight).numel(), self._device_of(each.weight)
            is_apart = piece and (each.weight is piece[-1].weight or device != self._device_of(piece[-1].weight))
            if piece and (is_apart or size + elements > piece_elements(device)):
                yield piece
                piece, size = [], 0
            piece.append(each)
            size += elements
        if piece:
            yield piece

    def _step_pieces(self, optimizer: Optimizer, pieces: Iterator[list[_Slice]]) -> None:
        with ExitStack() as stack:
            fetches = ((piece, stack.enter_context(closing(self._fetch(piece)))) for piece in pieces)
            following = next(fetches, None)
            while following is not None:
                (piece, fetch), following = following, next(fetches, None)
                self._step_piece(optimizer, piece, fetch.get())
                fetch.close()

    def _fetch(self, piece: Sequence[_Slice]) -> Fetch:
        return Fetch(self.parking, [tensor for each in piece for tensor in each.reads()])

    def _step_piece(self, optimizer: Optimizer, piece: Sequence[_Slice], tensors: list[Tensor]) -> None:
        stand_ins, gradients = self._prepare(piece, tensors)
        overrides = getattr(getattr(optimizer, "mng", None), "pid2config", {})  # bitsandbytes', by the weight's id
        states: dict[Tensor, State] = defaultdict(dict)
        with ExitStack() as stack:
            stack.enter_context(swap(optimizer, "state", states))
            for each, stand_in, gradient in zip(piece, stand_ins, gradients, strict=True):
                if not self.traits.is_known:
                    stack.callback(setattr, each.weight, "data", each.weight.data)
                    each.weight.data, stand_in = stand_in, each.weight
                stand_in.grad, states[stand_in] = gradient.to(stand_in.dtype), each.state
                stack.callback(setattr, stand_in, "grad", None)
                each.group["params"][each.place] = stand_in
                stack.callback(each.group["params"].__setitem__, each.place, each.weight)
                if id(each.weight) in overrides:
                    stack.enter_context(swap_item(overrides, id(stand_in), overrides[id(each.weight)]))
            step_without_hooks(optimizer)
            stepped = [(each.group["params"][each.place], each) for each in piece]
            results = [(each, stand_in.detach(), states[stand_in]) for stand_in, each in stepped]
        places = [pair for result in results for pair in self._keep_state(optimizer, *result)]
        self._put_back([*((each.of(each.weight), values) for each, values, _ in results), *places])
        for each in piece:
            each.state.clear()

    def _prepare(self, piece: Sequence[_Slice], tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The stand-ins and their gradients, from what the slices read. Each slice's state is made to match."""
        weights, gradients, tables, values = [], [], [], []
        for each in piece:
            weight, gradient, *stored = (tensors.pop(0) for _ in range(2 + len(each.stored)))
            if isinstance(each.gradient, ParkedGradient) and each.gradient.total.factor is not None:
                gradient = gradient * each.gradient.total.factor
            weights.append(weight)
            gradients.append(gradient)
            tables += [(table, key[1]) for key, table in each.tables.items()]
            values += stored
            _adapt_other_state(each, weight.device)
        if piece[0].is_widened:
            weights, gradients = _widened(weights), _widened(gradients)
            values = [*map(_at_least_fp32, values)] if piece[0].rows is None else _widened(values)
        for (table, name), value in zip(tables, values, strict=True):
            table[name] = value
        return weights, gradients

    def _keep_state(
        self, optimizer: Optimizer, each: _Slice, stand_in: Tensor, state: State
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Take over a stand-in's state. Gives each part that has a value for each element, beside its place."""
        kept, is_parked = optimizer.state[each.weight], self.parking.takes(each.weight)
        for name, value in state.items():
            if each.rows is None or not _is_like(value, stand_in):
                kept[name] = value
                continue
            dtype = torch.bfloat16 if each.is_widened else value.dtype
            if kept.get(name) is None and is_parked:
                kept[name] = self.parking.new_home(each.weight.shape, dtype).tensor
            elif kept.get(name) is None:
                kept[name] = torch.empty_like(each.weight, dtype=dtype)
            yield each.of(kept[name]), value
        if each.rows is None and is_parked:
            self.parking.put_state(kept, each.stored)

    def _put_back(self, results: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each pair is a place and its new values. All ranks draw alike when they round, so their copies stay equal."""
        device = results[0][1].device
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self.step)
        for dtypes in dict.fromkeys((place.dtype, values.dtype) for place, values in results):
            places, values = zip(*(pair for pair in results if (pair[0].dtype, pair[1].dtype) == dtypes), strict=True)
            if dtypes[0] != dtypes[1]:
                values = _parted(round_stochastically(_joined(values), dtypes[0], self.generators[device]), places)
            for place, part in zip(places, values, strict=True):
                self.parking.put(place, part)

    def _before_loading(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        self.loading = saved

    def _after_loading(self, optimizer: Optimizer) -> None:
        """Loading casts the state to its weight's dtype, which would change it."""
        saved, self.loading = self.loading, {}
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for weight, index in zip(group["params"], saved_group["params"], strict=True):
                for name, value in saved["state"].get(index, {}).items():
                    loaded = optimizer.state[weight][name]
                    if isinstance(value, Tensor) and loaded.dtype in _HALVES and loaded.dtype != value.dtype:
                        optimizer.state[weight][name] = value.to(loaded.device)


def _is_like(value: object, weight: Tensor) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape == weight.shape


def _adapt_other_state(each: _Slice, device: torch.device) -> None:
    """The state that is not fetched. A count of steps is copied, as each slice of a weight advances it.

    Loading puts a streamed weight's state on the host, where only the count of an optimizer that is not fused belongs.
    """
    fetched = {name for name, _ in each.tables}
    is_last = each.rows is None or each.rows.stop >= len(torch.atleast_1d(_local(each.weight)))
    for name, value in each.state.items():
        if name in fetched or not isinstance(value, Tensor) or getattr(value, "is_paged", False):
            continue
        if value.ndim or each.group.get("fused") or each.group.get("capturable"):
            value = value.to(device)
        if each.is_widened:
            value = _at_least_fp32(value)
        each.state[name] = value if is_last else value.clone()


def _at_least_fp32(value: Tensor) -> Tensor:
    if value.dtype in _HALVES:
        return value.float()
    return value


def _widened(tensors: Sequence[Tensor]) -> list[Tensor]:
    """In fp32. They are cast together, as a card pays for each call."""
    if not tensors:
        return []
    return list(_parted(_joined(tensors).float(), tensors))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0].flatten()
    return torch.cat([each.flatten() for each in tensors])


def _parted(flat: Tensor, likes: Sequence[Tensor]) -> tuple[Tensor, ...]:
    parts = flat.split([each.numel() for each in likes])
    return tuple(part.view(like.shape) for part, like in zip(parts, likes, strict=True))
