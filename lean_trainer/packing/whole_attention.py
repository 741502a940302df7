"""Attention that goes by each token's index in its row, as a sparse indexer or a relative position bias does.

It cannot run on flat tokens. In a hybrid it runs as a mixer without a state does: on whole sequences, padded on the
right, while the rest of the model stays on the tree. Its memory is then quadratic, as it is under the stock trainer.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor, nn

from ..utils import compat
from ..utils.patch import swap
from .layout import lay_out
from .masks import NAME_PREFIX, LayoutMask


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
