"""Reading the dense masks that a multimodal wrapper has built before it calls the language model."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..core import Layout, Record
from .layout import indices_on
from .masks import LayoutMask


def spans_of(mask: Tensor) -> Tensor:
    """For each query, the first and the last key that it sees, and how many. Takes (batch, 1, width, width)."""
    visible = (mask if mask.dtype == torch.bool else mask == 0)[:, 0].view(torch.uint8)
    last = mask.shape[-1] - 1 - visible.flip(-1).argmax(-1)
    return torch.stack([visible.argmax(-1), last, visible.sum(-1)])


@dataclass(frozen=True)
class BuiltMask:
    """`reach` says, for each position, how far back and how far ahead it sees, and how many keys in all."""

    mask: Tensor
    reach: np.ndarray
    is_causal: bool  # on the real positions it is plainly causal, perhaps within a `window`
    window: int | None
    has_holes: bool  # some query skips a key between two that it sees

    @staticmethod
    def read(mask: Tensor, spans: np.ndarray, real: np.ndarray) -> "BuiltMask":
        columns = np.arange(real.shape[1])
        back, ahead, count = columns - spans[0], spans[1] - columns, spans[2]
        depths = columns - real.argmax(1)[:, None]
        has_holes = bool((count != back + ahead + 1)[real].any())
        farthest = int(back[real].max())
        is_causal = not has_holes and not ahead[real].any() and (back == np.minimum(depths, farthest))[real].all()
        window = farthest + 1 if farthest < depths[real].max() else None
        return BuiltMask(mask, np.stack([back, ahead]), bool(is_causal), window, has_holes)

    def on(self, layout: Layout, record: Record, sources: Tensor) -> LayoutMask:
        """`sources` are the flat tokens' places in the padded batch."""
        if self.is_causal:
            return LayoutMask(layout, record).within(self.window)
        built, width = self.mask, self.mask.shape[-1]
        sources, depths = sources.to(built.device), indices_on(layout, built.device)["depths"]

        def select(queries: Tensor, keys: Tensor) -> Tensor:
            queries, keys = queries.to(built.device)[:, :, None], keys.to(built.device)[:, None]
            rows, columns = sources[queries] // width, sources[queries] % width
            return built[rows, 0, columns, (columns + depths[keys] - depths[queries]).clamp(0, width - 1)][:, None]

        return LayoutMask(layout, record, own_mask=select, follows_paths=True)


def shareable_depth(ahead: np.ndarray, depth: int) -> int:
    """The longest start of a sequence, up to `depth`, of which no token looks further. So an image is shared whole."""
    closed = np.maximum.accumulate(np.arange(depth) + ahead[:depth]) <= np.arange(depth)
    return int(np.flatnonzero(closed)[-1]) + 1 if closed.any() else 0
