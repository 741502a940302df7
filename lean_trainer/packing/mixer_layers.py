"""Keeping a mixer's fused kernel from going around the mixer's own layers.

In train mode on a GPU, some mixers hand `out_proj.weight` to one kernel for the whole block. That skips an adapter on
the layer, and fails on quantised bytes. Such a mixer is run as in evaluation, where it calls the layer. Its layers stay
in train mode, and its convolution and its scan keep their own kernels.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.patch import own_forward, swap, swap_forwards
from ..utils.state import borrowed_randomness
from ..utils.system import is_machine_fault
from .mixers import Forward, find_mixers, named_arguments
from .prefill import CACHE_NAMES

_TRIAL_TOKENS = 4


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
        return f"its kernel reads the weight of the mixers' {names} and skips any adapter there" if names else None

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
            if is_machine_fault(error):
                raise
    return called
