"""Running mixers, the layers that carry a convolution or a recurrent state along the sequence, on a layout.

The rest of the model sees one flat sequence, so a mixer would leak from each sequence into the next. Its forward is
therefore called on batches of rows that `mixer_plan.py` cuts from the tree. A row starts from its parent's final state,
and the gradient flows back through that. The probe in `probes/caches.py` decides which way each class of mixer takes.

Whole attention
    Attention that goes by each token's index in its row, as a sparse indexer or a relative position bias does. It
    cannot run on flat tokens. In a hybrid it runs as a mixer without a state does: on whole sequences, padded on the
    right, while the rest of the model stays on the tree. Its memory is then quadratic, as it is under the stock
    trainer.

Keeping a mixer's fused kernel from going around the mixer's own layers. In train mode on a GPU, some mixers hand
`out_proj.weight` to one kernel for the whole block. That skips an adapter on the layer, and fails on quantised bytes.
Such a mixer is run as in evaluation, where it calls the layer. Its layers stay in train mode, and its convolution and
its scan keep their own kernels.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import compat
from ..core import KeptState, Layout, MixerWay, Past, Shape
from ..modules.forwards import own_forward, swap_forwards
from ..modules.trial import real_layer
from ..ops.attention import take_rows
from ..ops.tensors import borrowed_randomness, upload
from ..saving import Record
from ..utils.patch import swap
from ..utils.system import raise_machine_fault
from .layout import lay_out
from .masks import NAME_PREFIX, LayoutMask
from .mixer_plan import Costs, MixerPlan, States, plan_behind_trunk, plan_for_trunk, plan_mixer
from .prefill import CACHE_NAMES

_STATE_METHODS = {"update_conv_state", "update_recurrent_state"}
_OF_THE_PACK = ("mask", "cu_seq_lens", "max_length_", "seq_idx")  # parts of names
TOKENS_FOR_A_CALL = {"cpu": 32, "accelerator": 256}  # what one more call of a mixer costs
_SMALLEST_CHUNK, _SHORT_CHUNK = 16, 64  # on a CPU, and on a card
_FEWEST_PRICED = 32  # tokens of a row, as a scan pads them to its chunks
Forward = Callable[..., Any]
Arguments = dict[str, Any]
_TRIAL_TOKENS = 4


@dataclass(frozen=True)
class WholeAttention:
    """`mask` is what the model has made for one flat sequence of this many `tokens`."""

    module: nn.Module
    stock: Callable[..., tuple[Tensor, ...]]
    mask: object
    tokens: int

    def __call__(self, hidden_states: Tensor, **named: object) -> tuple[Tensor | None, ...]:
        config = self.module.config
        with swap(config, compat.ATTENTION_NAME, str(compat.attention_name(config)).removeprefix(NAME_PREFIX)):
            output, *others = self.stock(hidden_states, **named | {"attention_mask": self._mask_of(hidden_states)})
        return output, *(None for _ in others)

    def _mask_of(self, hidden: Tensor) -> Tensor:
        """Every row begins as the flat sequence does, so the start of that mask is theirs."""
        rows, width = hidden.shape[:2]
        if isinstance(self.mask, LayoutMask):
            mask = replace(self.mask, layout=lay_out([width]), cache={}).dense(hidden.device, hidden.dtype)
        elif isinstance(self.mask, Tensor) and self.mask.ndim == 2:
            mask = self.mask[:, : self.mask.shape[1] - self.tokens + width]
        else:
            raise TypeError("This attention mask cannot be cut to the length of one sequence.")
        return mask.expand(rows, *mask.shape[1:])


@cache
def _parameters(forward: Forward) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _cache_name(module: nn.Module) -> str | None:
    return next((name for name in _parameters(type(module).forward) if name in CACHE_NAMES), None)


def _names_used(module: nn.Module) -> set[str]:
    return set(inspect.unwrap(type(module).forward).__code__.co_names)


def find_mixers(module: nn.Module, also: Collection[type] = ()) -> list[nn.Module]:
    """The outermost modules that take a cache, and either have a convolution or write a state themselves."""
    module = real_layer(module)
    if not compat.own_children(module):
        return []
    if _cache_name(module):
        convolves = any(isinstance(getattr(each, "base_layer", each), nn.Conv1d) for each in module.children())
        if convolves or _STATE_METHODS & _names_used(module) or type(module) in also:
            return [module]
    return [mixer for child in module.children() for mixer in find_mixers(child, also)]


def attention_classes(model: nn.Module) -> list[type]:
    found = (each for each in model.modules() if next(each.children(), None) and _cache_name(each))
    return list(dict.fromkeys(type(each) for each in found if "ALL_ATTENTION_FUNCTIONS" in _names_used(each)))


def named_arguments(mixer: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Arguments:
    """One call's arguments by name, without what describes the pack as a whole."""
    named = dict(zip(_parameters(type(mixer).forward), args, strict=False)) | kwargs
    own = set(_parameters(type(mixer).forward))
    is_of_pack = {name for name in named if any(part in name for part in _OF_THE_PACK)}
    return {
        name: None if name in is_of_pack else value
        for name, value in named.items()
        if name in own or name not in is_of_pack
    }


class DevicePlan(NamedTuple):
    plan: MixerPlan
    tokens: Tensor  # of all the calls, joined
    parents: list[Tensor | None]
    places: Tensor

    @staticmethod
    def of(plan: MixerPlan, device: torch.device) -> "DevicePlan":
        arrays = {str(index): call.parents for index, call in enumerate(plan.calls)}
        arrays |= {"tokens": np.concatenate([call.tokens.ravel() for call in plan.calls]), "places": plan.places}
        moved = upload(arrays, device)
        return DevicePlan(plan, moved["tokens"], [moved[str(at)] for at in range(len(plan.calls))], moved["places"])


def run_in_rows(
    mixer: nn.Module, forward: Forward, named: Arguments, on: DevicePlan, kept: Sequence[States] = ()
) -> tuple[Any, list[States]]:
    """The mixer's output for the flat tokens, and the states of each call. `kept` are those of a trunk."""
    calls, flat_shape = on.plan.calls, (1, len(on.plan.places))
    sizes = [call.tokens.size for call in calls]
    values, structure = compat.tree_flatten(named)
    per_token = {
        at: take_rows(value[0], on.tokens.to(value.device)).split(sizes)
        for at, value in enumerate(values)
        if isinstance(value, Tensor) and value.shape[:2] == flat_shape
    }
    levels = list(kept)
    outputs, handed = [], []
    for index, (call, parents) in enumerate(zip(calls, on.parents, strict=True)):
        states = States() if parents is None else States.following(levels, parents)
        rows = {at: parts[index].unflatten(0, call.tokens.shape) for at, parts in per_token.items()}
        arguments = structure.unflatten([rows.get(at, value) for at, value in enumerate(values)])
        cached = {str(_cache_name(mixer)): states if call.is_level or parents is not None else None}
        with _short_chunks(mixer, call.tokens.shape[1], on.tokens.device):
            outputs.append(forward(**arguments | cached))
        handed.append(states)
        if call.is_level:
            levels.append(states)
    if isinstance(outputs[0], Tensor):
        return _flattened(outputs, on.places), handed
    return tuple(
        each[0] if each[0] is None else _flattened(each, on.places) for each in zip(*outputs, strict=True)
    ), handed


def _flattened(outputs: Sequence[Tensor], places: Tensor) -> Tensor:
    return torch.cat([each.flatten(0, 1) for each in outputs]).index_select(0, places)[None]


def _short_chunks(mixer: nn.Module, width: int, device: torch.device) -> AbstractContextManager[None]:
    """A scan pads each row to a whole chunk, whose size does not change its result. A card tunes for each size."""
    size = vars(mixer).get("chunk_size")
    if not isinstance(size, int):
        return nullcontext()
    if device.type != "cpu":
        return swap(mixer, "chunk_size", min(size, _SHORT_CHUNK) if width <= _SHORT_CHUNK else size)
    return swap(mixer, "chunk_size", min(size, max(_SMALLEST_CHUNK, 1 << (width - 1).bit_length())))


def boundaries(layout: Layout, device: torch.device) -> Arguments:
    """What the fast kernels take to keep the sequences of one flat row apart."""
    lengths = [branch.stop - branch.start for branch in layout.branches]
    bounds = np.cumsum([0, *lengths], dtype=np.int32)
    return upload(
        {"seq_idx": np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[None], "cu_seq_lens_q": bounds}, device
    )


def accepted_by(mixer: nn.Module, arguments: Arguments) -> Arguments:
    names = _parameters(type(mixer).forward)
    return {name: value for name, value in arguments.items() if name in names or "kwargs" in names}


class Mixers:
    """A model's mixers. A class that is not among the `ways` runs each sequence whole."""

    def __init__(self, model: nn.Module, ways: Mapping[type, MixerWay]) -> None:
        self.model, self.ways = model, ways
        self.all = find_mixers(model, ways)

    def way_of(self, mixer: nn.Module) -> MixerWay:
        return self.ways.get(type(mixer), MixerWay())

    def installed(self, layout: Layout, record: Record) -> AbstractContextManager[None]:
        forwards = {each: getattr(own_forward(each), "stock", own_forward(each)) for each in self.all}  # in a recompute
        return swap_forwards(
            {each: _OnLayout(each, forwards[each], self.way_of(each), layout, record) for each in self.all}
        )

    def priced(self, shape: Shape, layout: Layout, device: torch.device) -> Shape:
        """The shape with the most tokens that any one mixer gets, and the pairs of attention on whole sequences."""
        plans = [_plan(layout, device, carries) for carries in {self.way_of(each).carries_state for each in self.all}]
        sizes = [[call.tokens.shape for call in plan.calls] for plan in plans]
        shape = shape._replace(
            mixer_rows=max(sum(rows * max(width, _FEWEST_PRICED) for rows, width in each) for each in sizes)
        )
        if not any(way.is_attention for way in self.ways.values()):
            return shape
        pairs = sum(call.tokens.size * call.tokens.shape[1] for call in _plan(layout, device, False).calls)
        return shape._replace(attention_pairs=pairs, gathered_keys=0, workspace_rows=0)


@dataclass(frozen=True)
class _OnLayout:
    mixer: nn.Module
    stock: Forward
    way: MixerWay
    layout: Layout
    record: Record

    def __call__(self, *args: object, **kwargs: object) -> object:
        way, layout, record = self.way, self.layout, self.record
        named = named_arguments(self.mixer, args, kwargs)
        if layout.past is not None:
            return self._with_kept_inputs(named, layout.past)
        device = _device_of(named)
        forward = self.stock
        if way.is_attention:
            record.counts.attention.add("run on whole sequences, as it goes by each token's index")
            given = dict(zip(_parameters(type(self.mixer).forward), args, strict=False)) | kwargs
            forward = WholeAttention(self.mixer, self.stock, given.get("attention_mask"), layout.tokens)
        if len(layout.branches) == 1:
            return forward(**named)
        if way.takes_boundaries and not layout.shares:
            record.counts.mixers.add("take the sequences' boundaries")
            bounds = layout.cached(("boundaries", device), partial(boundaries, layout, device))
            return self.stock(**named | accepted_by(self.mixer, bounds))
        if not way.is_attention:
            record.counts.mixers.add(
                "pass their states down the tree" if way.carries_state else "run each sequence whole"
            )
        plan = _plan(layout, device, way.carries_state)
        on = layout.cached(("mixer rows", device, way.carries_state), partial(DevicePlan.of, plan, device))
        return run_in_rows(self.mixer, forward, named, on)[0]

    def _with_kept_inputs(self, named: Arguments, past: Past) -> object:
        if self.way.is_attention:
            raise NotImplementedError("Attention on whole sequences cannot keep a prefix.")
        for name, value in named.items():
            if isinstance(value, Tensor) and value.shape[:2] == (1, self.layout.tokens):
                rows = past.tap((self.mixer, name), value[0])
                named[name] = value if past.places is None else take_rows(rows, past.places.to(rows.device))[None]
        whole = replace(self.layout.whole, past=None)  # it shares what the layout has cached
        if not self.way.carries_state:
            output = replace(self, layout=whole)(**named)
        elif past.trunk is None:
            output = self._leaving_states(named, past, whole)
        else:
            output = self._from_kept_states(named, past, past.trunk, whole)
        if (own := past.own) is None:
            return output
        return compat.tree_map_only(Tensor, lambda each: each.index_select(1, own.to(each.device)), output)

    def _leaving_states(self, named: Arguments, past: Past, trunk: Layout) -> object:
        device = _device_of(named)
        plan = _trunk_plan(trunk, device)
        on = trunk.cached(("trunk rows", device), partial(DevicePlan.of, plan, device))
        output, handed = run_in_rows(self.mixer, self.stock, named, on)
        levels = [states for states, call in zip(handed, plan.calls, strict=True) if call.is_level]
        for key in levels[0].after if levels else ():
            past.tap(KeptState(self.mixer, key), torch.cat([level.after[key] for level in levels]))
        return output

    def _from_kept_states(self, named: Arguments, past: Past, trunk: Layout, whole: Layout) -> object:
        device, kept = _device_of(named), States()
        kept.after = {place.key: rows for place, rows in past.states.items() if place.mixer is self.mixer}

        def planned() -> DevicePlan:
            ends = _trunk_plan(trunk, device).ends
            return DevicePlan.of(plan_behind_trunk(whole, _costs(device), ends, past.matched), device)

        self.record.counts.mixers.add("pass their states down the tree")
        on = self.layout.cached(("rows behind a trunk", device), planned)
        return run_in_rows(self.mixer, self.stock, named, on, [kept] if kept.after else [])[0]


def _device_of(named: Arguments) -> torch.device:
    return next(each.device for each in named.values() if isinstance(each, Tensor))


def _costs(device: torch.device) -> Costs:
    is_card = device.type != "cpu"
    return Costs(TOKENS_FOR_A_CALL["accelerator" if is_card else "cpu"], has_few_shapes=is_card)


def _plan(layout: Layout, device: torch.device, with_states: bool) -> MixerPlan:
    costs = _costs(device)
    return layout.cached(("mixer plan", costs, with_states), partial(plan_mixer, layout, costs, with_states))


def _trunk_plan(layout: Layout, device: torch.device) -> MixerPlan:
    return layout.cached(("trunk plan", _costs(device)), partial(plan_for_trunk, layout, _costs(device)))


class MixerLayers:
    """`skipped` has, for each kind of mixer that has run, the names of the layers that its kernel would go around."""

    def __init__(self) -> None:
        self.layers: dict[nn.Module, tuple[str, ...]] = {}
        self.skipped: dict[tuple[type, tuple[str, ...]], set[str]] = {}

    def setup(self, model: nn.Module) -> None:
        layers = {mixer: _more_than_their_weights(mixer) for mixer in find_mixers(model)}
        self.layers = {mixer: names for mixer, names in layers.items() if names}

    def installed(self) -> AbstractContextManager[None]:
        return swap_forwards({mixer: partial(self._call, mixer, own_forward(mixer)) for mixer in self.layers})

    def why_trainer_differs(self) -> str | None:
        names = " and ".join(f"`{name}`" for name in sorted(set().union(*self.skipped.values())))
        if not names:
            return None
        return f"its kernel reads the weight of the mixers' {names} and skips any adapter there"

    def _call(self, mixer: nn.Module, stock: Forward, /, *args: object, **kwargs: object) -> object:
        kind = type(mixer), self.layers[mixer]
        if mixer.training and kind not in self.skipped:
            trial = partial(stock, **_shortened(named_arguments(mixer, args, kwargs)))
            self.skipped[kind] = _called(mixer, kind[1], trial, False) - _called(mixer, kind[1], trial, True)
        with swap(mixer, "training", False) if self.skipped.get(kind) else nullcontext():
            return stock(*args, **kwargs)


def _more_than_their_weights(mixer: nn.Module) -> tuple[str, ...]:
    """The names of its adapted and its quantised layers."""
    layers = {name: child for name, child in mixer.named_children() if hasattr(child, "in_features")}
    adapted = [name for name, child in mixer.named_children() if hasattr(child, "base_layer")]
    return tuple(dict.fromkeys([*adapted, *(name for name, child in layers.items() if type(child) is not nn.Linear)]))


def _shortened(named: dict[str, Any]) -> dict[str, Any]:
    """The same call on a few tokens, without a cache."""
    shape = next(value.shape[:2] for value in named.values() if isinstance(value, Tensor))
    per_token = {name for name, value in named.items() if isinstance(value, Tensor) and value.shape[:2] == shape}
    short = {name: named[name][:1, :_TRIAL_TOKENS].detach() for name in per_token}
    return named | short | {name: None for name in CACHE_NAMES if name in named}


def _called(mixer: nn.Module, names: tuple[str, ...], trial: Callable[[], object], training: bool) -> set[str]:
    """Which of these layers the mixer calls in this mode."""
    called: set[str] = set()

    def noting(name: str) -> Forward:
        forward = own_forward(mixer.get_submodule(name))

        def noted(*args: object, **kwargs: object) -> object:
            called.add(name)
            return forward(*args, **kwargs)

        return noted

    noted = swap_forwards({mixer.get_submodule(name): noting(name) for name in names})
    device = next(mixer.parameters()).device
    with noted, swap(mixer, "training", training), torch.no_grad(), borrowed_randomness(device):
        try:
            trial()
        except (RuntimeError, AssertionError, ValueError) as error:  # a kernel refuses quantised bytes
            raise_machine_fault(error)
    return called
