"""The cache that a mixer is handed on the prefix tree.

transformers' own cache copies states in place, so no gradient can pass through it. This one has the same methods,
and only keeps the tensors.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ..ops.padded_groups import take_rows

Key = tuple[str, int]  # the kind of state, and its index among a layer's states of that kind


class States:
    """For one call of one mixer, which starts from `before` and leaves `after`."""

    def __init__(self, before: dict[Key, Tensor] | None = None) -> None:
        self.before = before or {}
        self.after: dict[Key, Tensor] = {}

    @classmethod
    def following(cls, levels: Sequence["States"], parents: Tensor) -> Self:
        """Each row starts from the final state of its parent, a row of the levels' calls."""
        joined = {key: torch.cat([level.after[key] for level in levels]) for key in levels[0].after}
        return cls({key: take_rows(tensor, parents) for key, tensor in joined.items()})

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.before.get(("convolution", state_idx))

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **other: object
    ) -> Tensor:
        earlier = self.get_conv_state(layer_idx, state_idx)
        whole = conv_states if earlier is None else torch.cat([earlier, conv_states], -1)
        last = whole[..., -conv_kernel_size:]
        self.after["convolution", state_idx] = F.pad(last, (conv_kernel_size - last.shape[-1], 0))
        return whole

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.before.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0, **other: object) -> Tensor:
        self.after["recurrent", state_idx] = state
        return state

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return bool(self.before)

    def is_recording_past(self, layer_idx: int) -> bool:
        return True  # which keeps a mixer from changing the states in place

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    @property
    def layers(self) -> Mapping[int, SimpleNamespace]:
        """How the mixers of older transformers, such as 5.17, read the same things."""
        layer = SimpleNamespace(
            conv_states={index: state for (kind, index), state in self.before.items() if kind == "convolution"},
            recurrent_states={index: state for (kind, index), state in self.before.items() if kind == "recurrent"},
            record_past=True,
        )
        return defaultdict(lambda: layer)
