"""Stepping bf16 and fp16 weights in fp32, a piece at a time, and rounding the result back stochastically.

Rounding to the nearest value drops any update below about 1/512 of a bf16 weight, which is most of them. Stochastic
rounding keeps each on average, and needs no master copy. The optimizer's own `step` does the arithmetic, on fp32
stand-ins. Its state for each element is kept in bf16, as fp16 cannot hold a squared gradient.

Stand-ins
    A parameter cannot change its dtype for a moment, since it would lose the node on which DDP has its hook. A stand-in
    takes its place in the group, by which some optimizers find a weight's settings.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..ops.tensors import round_stochastically
from ..plan import counted
from ..saving import Decision, Idle
from ..utils.patch import swap, swap_item

ROW = "half_precision"
# The modules of the optimizers that treat each element alone, and of those that treat each parameter alone.
_BY_ELEMENT = {
    f"torch.optim.{name}" for name in ("adam", "sgd", "rmsprop", "adagrad", "adadelta", "adamax", "nadam", "radam")
}
_BY_PARAMETER = {torch.optim.Adafactor.step.__module__, "transformers.optimization", "bitsandbytes.optim.optimizer"}
_ON_A_CPU, _ON_A_CARD = 1 << 20, 1 << 23  # elements in a piece, each of which takes about 50 bytes for a moment
_HALVES = torch.bfloat16, torch.float16


def _home(optimizer: object) -> str | None:
    """The module of the code that steps."""
    if not isinstance(optimizer, Optimizer):
        return None
    return inspect.unwrap(type(optimizer).step).__module__


def is_steppable(optimizer: object) -> bool:
    return _home(optimizer) in _BY_ELEMENT | _BY_PARAMETER


def _local(tensor: Any) -> Tensor:
    """This rank's shard."""
    if hasattr(tensor, "to_local"):
        return tensor.to_local()
    return tensor


@dataclass(frozen=True)
class _Slice:
    """Some rows of the weight at a `place` in a group. `state` is the weight's from before the step."""

    group: dict[str, Any]
    place: int
    weight: Tensor
    gradient: Tensor
    state: dict[str, Any]
    rows: slice

    def of(self, tensor: Tensor) -> Tensor:
        values = _local(tensor).detach()
        if not values.ndim:
            return values
        return values[self.rows]


class HalfPrecision:
    """Hooks that step an optimizer's half-precision weights first. Its own step then finds them without a gradient."""

    def __init__(self) -> None:
        self.hooks = ExitStack()
        self.step = 0
        self.generators: dict[torch.device, torch.Generator] = {}
        self.hidden: dict[Tensor, Tensor] = {}  # the gradients of the weights that have been stepped
        self.loading: dict[str, Any] = {}
        self.count = 0  # of those weights

    def attach(self, optimizer: Any, step: int) -> None:
        """Call this before each step, so that the user's own hooks come first. The step's number seeds the rounding."""
        self.hooks.close()
        if step != self.step:
            self.step, self.generators = step, {}
        optimizer = getattr(optimizer, "optimizer", optimizer)  # inside accelerate's wrapper
        if is_steppable(optimizer):
            self.hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
            self.hooks.enter_context(optimizer.register_step_post_hook(self._after_step))
            self.hooks.enter_context(optimizer.register_load_state_dict_pre_hook(self._before_loading))
            self.hooks.enter_context(optimizer.register_load_state_dict_post_hook(self._after_loading))

    def status(self) -> Decision:
        if not self.count:
            return Decision(False, Idle("no weight in half precision has been stepped"))
        return Decision(True, f"{counted(self.count, 'weight')} stepped in fp32, and rounded back stochastically")

    @torch.no_grad()
    def _before_step(self, optimizer: Optimizer, args: Sequence[object], kwargs: dict[str, object]) -> None:
        if any(closure is not None for closure in (*args[1:], *kwargs.values())):  # it makes the gradients anew
            return
        if not (pieces := list(_pieces(optimizer))):
            return
        self.hidden = {each.weight: each.gradient for piece in pieces for each in piece}
        self.count = len(self.hidden)
        gradients = {weight: weight.grad for group in optimizer.param_groups for weight in group["params"]}
        try:
            for weight in gradients:
                weight.grad = None
            _step_without_hooks(optimizer)  # in its first step, bitsandbytes looks for the real embeddings
            for piece in pieces:
                self._step_piece(optimizer, piece)
        finally:
            for weight in gradients.keys() - self.hidden.keys():
                weight.grad = gradients[weight]

    def _after_step(self, *_: object) -> None:
        for weight, gradient in self.hidden.items():
            weight.grad = gradient
        self.hidden = {}

    def _step_piece(self, optimizer: Optimizer, piece: Sequence[_Slice]) -> None:
        stand_ins = _widened([each.of(each.weight) for each in piece])
        gradients = _widened([each.of(each.gradient) for each in piece])
        states = _widened_states(optimizer, piece)
        overrides = getattr(getattr(optimizer, "mng", None), "pid2config", {})  # bitsandbytes', by the weight's id
        with ExitStack() as stack:
            stack.enter_context(swap(optimizer, "state", defaultdict(dict, zip(stand_ins, states, strict=True))))
            for each, stand_in, gradient in zip(piece, stand_ins, gradients, strict=True):
                stand_in.grad = gradient
                each.group["params"][each.place] = stand_in
                stack.callback(each.group["params"].__setitem__, each.place, each.weight)
                if id(each.weight) in overrides:
                    stack.enter_context(swap_item(overrides, id(stand_in), overrides[id(each.weight)]))
            _step_without_hooks(optimizer)
            states = [optimizer.state[each] for each in stand_ins]

        results = [(each.of(each.weight), stand_in) for each, stand_in in zip(piece, stand_ins, strict=True)]
        for each, stand_in, state in zip(piece, stand_ins, states, strict=True):
            for name, value in state.items():
                kept = optimizer.state[each.weight]
                if not _is_by_element(optimizer, value, stand_in):
                    kept[name] = value
                    continue
                if kept.get(name) is None:
                    kept[name] = torch.empty_like(each.weight, dtype=torch.bfloat16)
                results.append((each.of(kept[name]), value))
        self._round_back(results)

    def _round_back(self, results: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each pair is a place, and its new values in fp32. All ranks draw alike, so their copies stay equal."""
        device = results[0][0].device
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self.step)
        for dtype in dict.fromkeys(place.dtype for place, _ in results):
            places, values = zip(*(pair for pair in results if pair[0].dtype == dtype), strict=True)
            rounded = round_stochastically(_joined(values), dtype, self.generators[device])
            for place, part in zip(places, _parted(rounded, places), strict=True):
                place.copy_(part)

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


def _step_without_hooks(optimizer: Optimizer) -> None:
    step: Any = type(optimizer).step
    step.__wrapped__(optimizer)


def _is_by_element(optimizer: Optimizer, value: object, weight: Tensor) -> bool:
    """Whether this state has a value for each element, and would be in half precision under Trainer."""
    is_like_weight = isinstance(value, Tensor) and value.ndim > 0 and value.shape == weight.shape
    return is_like_weight and _home(optimizer) in _BY_ELEMENT


def _pieces(optimizer: Optimizer) -> Iterator[list[_Slice]]:
    """A piece has small weights of one device, or a part of a large one."""
    piece: list[_Slice] = []
    size = 0
    for each in _slices(optimizer):
        values = each.of(each.weight)
        is_apart = piece and (each.weight is piece[-1].weight or values.device != piece[-1].weight.device)
        if piece and (is_apart or size + values.numel() > _piece_size(values)):
            yield piece
            piece, size = [], 0
        piece.append(each)
        size += values.numel()
    if piece:
        yield piece


def _piece_size(weight: Tensor) -> int:
    return _ON_A_CPU if weight.is_cpu else _ON_A_CARD


def _slices(optimizer: Optimizer) -> Iterator[_Slice]:
    is_by_element = _home(optimizer) in _BY_ELEMENT
    for group in optimizer.param_groups:
        for place, weight in enumerate(group["params"]):
            gradient = weight.grad
            if weight.dtype not in _HALVES or gradient is None or gradient.is_sparse:
                continue
            is_shard = hasattr(weight, "placements") and weight.placements == gradient.placements
            if type(weight) is not nn.Parameter and not (is_shard and is_by_element):
                continue
            values, state = torch.atleast_1d(_local(weight)), optimizer.state.get(weight, {})
            for name, value in state.items():
                if _is_by_element(optimizer, value, weight) and value.dtype == torch.float16:
                    state[name] = value.bfloat16()
            count = max(len(values), 1)
            rows = max(1, _piece_size(values) * count // max(values.numel(), 1)) if is_by_element else count
            before = dict(state)
            for start in range(0, count, rows):
                yield _Slice(group, place, weight, gradient, before, slice(start, start + rows))


def _widened_states(optimizer: Optimizer, piece: Sequence[_Slice]) -> list[dict[str, Any]]:
    """A count of steps is copied, as each slice of a weight advances it."""
    states, places, tensors = [dict(each.state) for each in piece], [], []
    for each, state in zip(piece, states, strict=True):
        for name, value in each.state.items():
            if _is_by_element(optimizer, value, each.weight):
                places.append((state, name))
                tensors.append(each.of(value))
            elif isinstance(value, Tensor) and value.dtype in _HALVES:
                state[name] = value.float()
            elif isinstance(value, Tensor) and each.rows.stop < len(torch.atleast_1d(_local(each.weight))):
                state[name] = value.clone()
    for (state, name), value in zip(places, _widened(tensors), strict=True):
        state[name] = value
    return states


def _widened(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies in fp32, made together, as a card pays for each call."""
    if not tensors:
        return []
    return _parted(_joined(tensors).float(), tensors)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten() for each in tensors])


def _parted(flat: Tensor, likes: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([each.numel() for each in likes])
    return [part.view(like.shape) for part, like in zip(parts, likes, strict=True)]
