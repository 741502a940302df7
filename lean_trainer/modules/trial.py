"""Trial runs, which decide what is safe on a model and leave no trace on it.

One of each kind
    A deep model repeats a few kinds of layer, and a repeat of known code shows a check nothing new. So a check runs the
    first and the last layer of each kind. The others give way to stand-ins that hold no weights and hand their input
    on, which makes a check's cost follow the kinds of layer, and not their number.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from .. import compat
from ..core import Repeat
from ..ops.tensors import borrowed_randomness
from ..utils.patch import swap_item
from .forwards import has_class_forward
from .parts import configs, input_embeddings, input_vocab, streamer_of
from .sharding import is_deepspeeds
from .snapshot import Snapshot

_STATISTICS = 1 << 16  # a larger buffer of a known module is a table, which a forward does not update
_STANDS_FOR = "lean_trainer_layer"
_RATE = re.compile(r"dropout|pdrop|layerdrop|jitter|drop_(path|prob|rate)")


@dataclass
class Traces:
    """What a trial run did to the model. It is filled in, and undone, when the trial ends."""

    rebuilt: bool = False  # the model replaced some of its modules, as BigBird does for a short input
    stateful: str | None = None  # the class of a foreign module whose buffers or counters moved


@contextmanager
def trial(
    model: nn.Module, device: torch.device, training: bool = False, foreign: Collection[nn.Module] = ()
) -> Iterator[Traces]:
    """Run `model` in the given mode. Its attributes, hooks and buffers, and the random state, are put back after."""
    modules, traces = list(model.modules()), Traces()
    owners = (*foreign, *filter(_is_pefts_helper, modules))
    helpers = [vars(value) for owner in owners for value in vars(owner).values() if _is_plain_object(value)]
    snapshot = Snapshot(modules, [*helpers, *map(compat.own_buffers, modules)])
    reading = snapshot.read()
    children = _children(modules)
    before = {module: _state(module) for module in foreign}
    for module in modules:
        vars(module)["training"] = training
        buffers = compat.own_buffers(module)
        for name, buffer in buffers.items():
            if type(buffer) is Tensor and (buffer.numel() <= _STATISTICS or module in before):
                buffers[name] = buffer.clone()
    try:
        with borrowed_randomness(device), _attending_alone():
            yield traces
    finally:
        traces.rebuilt = children != _children(modules)
        traces.stateful = next((type(each).__name__ for each in before if _has_moved(each, before[each])), None)
        snapshot.restore(reading)


@contextmanager
def _attending_alone() -> Iterator[None]:
    """DeepSpeed's sequence parallelism takes the place of an attention function. A trial's sequences are whole."""
    own = AttentionInterface()
    with ExitStack() as stack:
        for name in own.valid_keys() if "deepspeed" in sys.modules else ():
            if is_deepspeeds(ALL_ATTENTION_FUNCTIONS[name]):
                stack.enter_context(swap_item(ALL_ATTENTION_FUNCTIONS, name, own[name]))
        yield


def _children(modules: list[nn.Module]) -> list[nn.Module]:
    return [child for module in modules for child in compat.own_children(module).values()]


def _is_plain_object(value: object) -> bool:
    """Whether it is one in which a module may keep state, such as a sampler."""
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor)


def _is_pefts_helper(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.") and "base_layer" not in compat.own_children(module)


def _state(module: nn.Module) -> dict[str, Tensor | float]:
    numbers = {
        name: value for name, value in vars(module).items() if type(value) in (int, float) and not _is_rate(name)
    }
    tensors = {name: value for name, value in compat.own_buffers(module).items() if type(value) is Tensor}
    return numbers | {name: value for name, value in tensors.items() if not value.is_meta}


def _has_moved(module: nn.Module, before: dict[str, Tensor | float]) -> bool:
    pairs = [(before[name], value) for name, value in _state(module).items() if name in before]
    return any(not a.equal(b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a != b for a, b in pairs)


def _is_rate(name: str) -> bool:
    return name == "p" or bool(_RATE.search(name))


class DropoutRates:
    """The places where a model keeps a rate of dropout or of noise."""

    def __init__(self, model: nn.Module) -> None:
        self.places = [
            (vars(module), name)
            for module in model.modules()
            for name, value in vars(module).items()
            if type(value) is float and _is_rate(name) and (name != "p" or "Drop" in type(module).__name__)
        ]

    def is_active(self) -> bool:
        return any(attributes["training"] and attributes[name] for attributes, name in self.places)


def switch_off_dropout(model: nn.Module) -> None:
    """Set every dropout rate to zero. Call it inside a `trial`, which puts the rates back."""
    for attributes, name in DropoutRates(model).places:
        attributes[name] = 0.0


def plain_settings(module: nn.Module) -> list[tuple[str, object]]:
    """The plain attributes that can change what a module computes."""
    plain = (bool, int, float, str, tuple, type(None))
    return [(k, v) for k, v in vars(module).items() if isinstance(v, plain) and k not in ("training", "layer_idx")]


def settings_of(module: nn.Module) -> str:
    """Modules that agree in this share one trial."""
    return repr(plain_settings(module))


def trial_ids(model: nn.Module, count: int) -> Tensor:
    """Ordinary token ids: special ones gather at the two ends of a vocabulary."""
    vocab = input_vocab(model) or 2
    return torch.randint(vocab // 4, vocab * 3 // 4 + 1, (count,), generator=torch.Generator().manual_seed(0))


@contextmanager
def detached_twins(
    model: nn.Module, parameters: list[nn.Parameter], resident: Collection[int] = ()
) -> Iterator[list[nn.Parameter]]:
    """Put parameters with the same storage in their places, so that no hook on the real ones fires.

    `torch.autograd.grad` cannot find a weight that has changed its device. The streamed weights with the `resident` ids
    therefore get twins that stay on the device.
    """
    streamer = streamer_of(model)
    if streamer is not None:
        streamer.rest()
    twins = {id(parameter): nn.Parameter(parameter.detach()) for parameter in parameters}
    with ExitStack() as stack:
        if streamer is not None:
            for key in resident:
                twins[key].data = twins[key].data.to(streamer.device)
            stack.enter_context(streamer.serving(twins))
        for table in map(compat.own_parameters, model.modules()):
            for name in [name for name, parameter in table.items() if id(parameter) in twins]:
                stack.enter_context(swap_item(table, name, twins[id(table[name])]))
        yield list(twins.values())


def dithered(model: nn.Module, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Move the embeddings by about one rounding step, after which every later operation rounds differently."""
    size = 2.0**-8 if dtype == torch.bfloat16 else 2.0**-10

    def dither(module: nn.Module, args: object, output: Tensor) -> Tensor:
        pattern = torch.arange(output.shape[-1], device=output.device).sin() * size
        return output + output.detach() * pattern.to(output.dtype)

    embeddings = input_embeddings(model)
    if embeddings is None:
        return nullcontext()
    return embeddings.register_forward_hook(dither)


def find_repeats(model: nn.Module, special: Collection[nn.Module] = ()) -> tuple[Repeat, ...]:
    """A layer with a `special` module is like no other. Such a module outside the layers may read any of them."""
    stacks = [each for each in model.modules() if isinstance(each, nn.ModuleList) and _holds_layers(each)]
    settings = [value for config in configs(model) for value in vars(config).values() if isinstance(value, list)]
    repeats, outside = [], set(special)
    for stack in stacks:
        per_layer = [values for values in settings if len(values) == len(stack)]
        kinds: dict[Hashable, list[int]] = defaultdict(list)
        for place, layer in enumerate(stack):
            modules = list(layer.modules())
            if set(special).isdisjoint(modules):
                kinds[tuple(map(_build_of, modules)), repr([values[place] for values in per_layer])].append(place)
            outside.difference_update(modules)
        for places in kinds.values():
            repeats += [Repeat(stack, place, stack[places[0]], stack[places[-1]]) for place in places[1:-1]]
    if outside:
        return ()
    return tuple(repeats)


def _holds_layers(stack: nn.ModuleList) -> bool:
    return len(set(stack)) == len(stack) > 2 and all(isinstance(each, GradientCheckpointingLayer) for each in stack)


def _build_of(module: nn.Module) -> tuple[object, ...]:
    weights = [each for each in compat.own_parameters(module).values() if each is not None]
    forms = tuple((type(each), each.shape, each.dtype, each.requires_grad) for each in weights)
    return type(module), settings_of(module), id(vars(module).get("config")), forms, has_class_forward(module)


@contextmanager
def without_repeats(repeats: Collection[Repeat]) -> Iterator[None]:
    """See "One of each kind". Enter it before the `trial`. A walk whose result is kept has to use `real_layer`."""
    outputs: dict[nn.Module, object] = {}
    with ExitStack() as stack:
        stack.callback(outputs.clear)
        for first in {each.first for each in repeats}:
            stack.enter_context(first.register_forward_hook(partial(_note_output, outputs)))
        for layers, place, first, _ in repeats:
            stand_in = _stand_in(layers[place], partial(_hand_on, outputs, first))
            stack.enter_context(swap_item(compat.own_children(layers), str(place), stand_in))
        yield


def real_layer(module: nn.Module) -> nn.Module:
    """The layer that a stand-in stands for, or else the module itself."""
    return vars(module).get(_STANDS_FOR, module)


def _note_output(outputs: dict[nn.Module, object], layer: nn.Module, args: object, output: object) -> None:
    outputs[layer] = output if isinstance(output, tuple | list) else None


def _hand_on(outputs: dict[nn.Module, Any], first: nn.Module, /, *args: object, **kwargs: object) -> object:
    """The hidden states, beside whatever else the first layer of the kind has returned."""
    hidden = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    if outputs.get(first) is None:
        return hidden
    return hidden, *outputs[first][1:]


def _stand_in(layer: nn.Module, forward: Callable[..., object]) -> nn.Module:
    """It has the layer's class, and its parts as plain attributes, since the model's own loop may read those."""
    stand_in = object.__new__(type(layer))
    nn.Module.__init__(stand_in)
    parts = compat.own_children(layer) | compat.own_parameters(layer) | compat.own_buffers(layer)
    own = (
        {_STANDS_FOR: layer}
        | vars(layer)
        | parts
        | vars(stand_in)
        | {"forward": forward, "gradient_checkpointing": False}
    )
    vars(stand_in).update(own)
    return stand_in
