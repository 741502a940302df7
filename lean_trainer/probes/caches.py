"""The probes of what a model carries along a sequence: a mixer's state, and a generation's cache.

The probe of one mixer by itself: can it pass its state down a tree, and does it take sequence boundaries? Some mixers
ignore the state or the boundaries that they are given, in silence, and in half precision rounding could hide that. So
the probe also looks for gradients that must exist, and for ones that must be exactly zero. It runs in train mode, where
a GPU takes other kernels.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.utils import ModelOutput

from .. import compat
from ..core import Layout, MixerWay
from ..modules.forwards import own_forward, swap_forwards
from ..modules.parts import narrowest_dtype
from ..modules.trial import detached_twins, switch_off_dropout, trial
from ..ops.agree import Bounds, compare, worst_of
from ..planning.sequences import TokenSequence
from ..sequence.layout import lay_out
from ..sequence.mixer_plan import Costs, States, plan_mixer
from ..sequence.mixers import Arguments, DevicePlan, Forward, accepted_by, boundaries, named_arguments, run_in_rows
from ..sequence.prefill import CommonStart, Prefill, cache_name_of
from ..utils.system import raise_machine_fault

_TREE = (9, 8, 7, 4), (0, 5, 3, 0)  # lengths, and what each shares with the one before
_PAIR = (6, 5)
Call = Callable[..., ModelOutput]
Way = Callable[[Call, dict[str, Any], DynamicCache], object]


@contextmanager
def probing_mixers(mixers: list[nn.Module], ways: dict[type, MixerWay]) -> Iterator[None]:
    """Fill in `ways` during a forward of the model, in which each mixer has its weights and its arguments."""
    first_of_each = {type(mixer): mixer for mixer in reversed(mixers)}

    def forward(mixer: nn.Module, stock: Forward, /, *args: object, **kwargs: object) -> object:
        keep = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        trained = [parameter for parameter in mixer.parameters() if parameter.requires_grad]
        in_train_mode = trial(mixer, next(mixer.parameters()).device, training=True)
        with torch.enable_grad(), keep, in_train_mode, detached_twins(mixer, trained) as twins:
            switch_off_dropout(mixer)
            probe = _MixerProbe(mixer, stock, named_arguments(mixer, args, kwargs), twins)
            ways[type(mixer)] = MixerWay(_passes(probe.carries_state), _passes(probe.takes_boundaries))
        return stock(*args, **kwargs)

    with swap_forwards({mixer: partial(forward, mixer, own_forward(mixer)) for mixer in first_of_each.values()}):
        yield


def _passes(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except Exception as error:
        raise_machine_fault(error)
        return False


class _MixerProbe:
    def __init__(self, mixer: nn.Module, forward: Forward, named: Arguments, trained: list[nn.Parameter]) -> None:
        self.mixer, self.forward, self.named, self.trained = mixer, forward, named, trained
        self.first = next(name for name, value in named.items() if isinstance(value, Tensor))
        hidden = named[self.first]
        self.shape, self.device = hidden.shape[:2], hidden.device
        self.bound = Bounds.MIXER.at(narrowest_dtype(mixer, self.device, hidden), self.device)

    def carries_state(self) -> bool:
        layout = lay_out(*_TREE)
        named = self._flat(layout)
        output, handed = self._in_rows(named, layout, with_states=True)
        states = [state for each in handed for state in each.before.values() if state.is_floating_point()]
        slopes = torch.autograd.grad(_projected(output), states, retain_graph=True, materialize_grads=True)
        return all(slope.any() for slope in slopes) and self._agrees(named, output, layout)

    def takes_boundaries(self) -> bool:
        layout = lay_out(_PAIR)
        named = self._flat(layout)
        output = self.forward(**named | accepted_by(self.mixer, boundaries(layout, self.device)))
        second = [each[:, _PAIR[0] :] for each in _tensors(output)]
        (slope,) = torch.autograd.grad(_projected(second), named[self.first], retain_graph=True)
        return not slope[:, : _PAIR[0]].any() and self._agrees(named, output, layout)

    def _flat(self, layout: Layout) -> Arguments:
        """The model's own call, cut to the layout's tokens, with random hidden states."""
        named = dict(self.named)
        for name, value in named.items():
            if isinstance(value, Tensor) and value.shape[:2] == self.shape:
                named[name] = value.detach().flatten(0, 1)[None, : layout.tokens]
        hidden = named[self.first]
        values = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return named | {self.first: values.to(hidden).requires_grad_()}

    def _in_rows(self, named: Arguments, layout: Layout, with_states: bool) -> tuple[object, list[States]]:
        return run_in_rows(
            self.mixer, self.forward, named, DevicePlan.of(plan_mixer(layout, Costs(0), with_states), self.device)
        )

    def _agrees(self, named: Arguments, output: object, layout: Layout) -> bool:
        """With every sequence run whole, in the output and in the gradients of the input and the parameters."""
        flows, weights, inputs = [], [], [named[self.first], *self.trained]
        for each in (output, self._in_rows(named, layout, with_states=False)[0]):
            slope, *parts = torch.autograd.grad(_projected(each), inputs, materialize_grads=True)
            flows.append([*_tensors(each), slope])
            weights.append(parts)
        if self.trained and compare(weights[0], weights[1], floor=0.1).worst > self.bound:
            return False
        return worst_of(*flows) <= self.bound


def _tensors(output: object) -> list[Tensor]:
    return [each for each in compat.tree_leaves(output) if isinstance(each, Tensor)]


def _projected(output: object) -> Tensor:
    flat = torch.cat([each.flatten().float() for each in _tensors(output)])
    return flat @ torch.arange(len(flat), device=flat.device).sin()


def stock_way(call: Call, named: dict[str, Any], cache: DynamicCache) -> object:
    return call(**named)


def each_prompt_once(call: Call, named: dict[str, Any], cache: DynamicCache) -> object:
    prefill = Prefill(named)
    return prefill.repeated(call(**prefill.distinct_rows()), cache)


def common_start_once(call: Call, named: dict[str, Any], cache: DynamicCache) -> object:
    return CommonStart(named, cache, None).run(call)


def repeated_prompts(sequences: Sequence[TokenSequence]) -> dict[str, np.ndarray]:
    return {"input_ids": np.stack([sequences[index].ids[:4] for index in (0, 0, 1)])}


def left_padded_prompts(sequences: Sequence[TokenSequence], filler: int) -> dict[str, np.ndarray]:
    """The first and the last of the probe's sequences begin alike."""
    ids = np.stack([sequences[0].ids, np.append([filler] * 3, sequences[-1].ids[:-3])])
    mask = (np.arange(ids.shape[1]) >= np.array([[0], [3]])).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": np.maximum(mask.cumsum(1) - 1, 0)}


def then_one_token(model: nn.Module, call: Call, way: Way, /, **inputs: Tensor) -> ModelOutput:
    """Prefill in this way, and return the output for a token that follows."""
    cache = DynamicCache(config=model.config)
    named = {cache_name_of(model): cache, "use_cache": True}
    way(call, inputs | named, cache)
    later = {"input_ids": inputs["input_ids"][:1, :1].expand(len(inputs["input_ids"]), 1)}
    if "attention_mask" in inputs:
        later["attention_mask"] = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        later["position_ids"] = inputs["position_ids"][:, -1:] + 1
    return call(**later | named)
