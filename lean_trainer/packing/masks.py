"""What stands where the model expects its attention mask: the layout, and the rule for one kind of layer.

The layout travels in the mask argument, so a checkpointed layer finds its own when it runs again in backward.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core import Branch, Layout, Record
from ..ops.attention import Block
from ..ops.varlen import Spans
from .layout import indices_on, shape_of, shares

_MOST_CACHED_PAIRS = 1 << 22  # a larger layout makes each block's mask anew, so that its memory stays linear


@dataclass(eq=False)
class LayoutMask:
    """A model that computes with its mask fails on this object, in the probe, and is then not packed."""

    layout: Layout
    record: Record
    window: int | None = None  # a query sees this many of the latest positions of its sequence
    own_masks: Callable[[Branch], Tensor | None] | None = None  # for any rule but causality and a sliding window
    cache: dict[Any, Any] = field(default_factory=dict)

    def to(self, *args: Any, **kwargs: Any) -> "LayoutMask":
        """`device_map` calls this. The tensors are made on whichever device asks for them."""
        return self

    def spans(self, device: torch.device) -> Spans:
        if device not in self.cache:
            layout, indices = self.layout, indices_on(self.layout, device)
            most = max(branch.stop - branch.start for branch in layout.branches), shape_of(layout).longest
            gather = indices["keys"] if shares(layout) else None
            self.cache[device] = Spans(indices["query_offsets"], indices["key_offsets"], *most, gather)
        return self.cache[device]

    def blocks(self, device: torch.device, size: int, longest_whole: float) -> list[Block]:
        """Runs of up to `size` queries. A sequence that shares nothing stays whole up to `longest_whole` tokens."""
        key = device, size, longest_whole
        if key not in self.cache:
            self.cache[key] = self._blocks(device, size, min(longest_whole, self.window or longest_whole))
        return self.cache[key]

    def _blocks(self, device: torch.device, size: int, longest_whole: float) -> list[Block]:
        runs: list[list[int]] = []  # start, stop, the first query's depth, the least depth, where its path begins
        path = 0
        for _, start, stop, depth in self.layout.branches:
            if depth and runs[-1][2] and stop - runs[-1][0] <= size:
                runs[-1][1], runs[-1][3] = stop, min(runs[-1][3], depth)
            else:
                count = 1 if not depth and stop - start <= longest_whole else -(-(stop - start) // size)
                step = -(-(stop - start) // count)
                for first in range(start, stop, step):
                    runs.append([first, min(first + step, stop), *[depth + first - start] * 2, path])
            path += depth + stop - start
        indices, blocks = indices_on(self.layout, device), []
        keeps = shape_of(self.layout).attention_pairs <= _MOST_CACHED_PAIRS
        for start, stop, depth, least, path in runs:
            if not depth and stop - start <= (self.window or stop):
                blocks.append(Block(slice(start, stop), None, None))
                continue
            ancestors = indices["keys"][path + max(0, least - (self.window or least + 1) + 1) : path + depth]
            keys = torch.cat([ancestors, torch.arange(start, stop, device=device)])
            rule = _Rule(indices, slice(start, stop), keys, self.window, {} if keeps else None)
            blocks.append(Block(slice(start, stop), keys, rule))
        return blocks

    def sequence_blocks(self, device: torch.device) -> list[Block]:
        """One block for each sequence, under the mask that the model's own code gives it."""
        if shares(self.layout):
            raise NotImplementedError("Prefixes can be shared only under a causal mask or a sliding window.")
        assert self.own_masks is not None
        if "own" not in self.cache:
            self.cache["own"] = [self.own_masks(branch) for branch in self.layout.branches]
        return [
            Block(slice(branch.start, branch.stop), None, None if mask is None else partial(_moved, mask, device))
            for branch, mask in zip(self.layout.branches, self.cache["own"], strict=True)
        ]


def _moved(mask: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return mask.to(device)


@dataclass
class _Rule:
    """Makes the additive mask of one block."""

    indices: dict[str, Tensor]
    queries: slice
    keys: Tensor
    window: int | None
    kept: dict[torch.dtype, Tensor] | None

    def __call__(self, dtype: torch.dtype) -> Tensor:
        if self.kept and dtype in self.kept:
            return self.kept[dtype]
        keys, depths = self.keys, self.indices["depths"]
        queries = keys[len(keys) - (self.queries.stop - self.queries.start) :, None]
        hidden = (keys > queries) | (queries >= self.indices["subtree_ends"][keys])
        if self.window is not None:
            hidden |= depths[self.queries, None] - depths[keys] >= self.window
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)[None, None]
        if self.kept is not None:
            self.kept[dtype] = mask
        return mask
