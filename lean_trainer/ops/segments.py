"""Matrix products in which each row has its own expert's matrix.

A slot is one choice of one token. The slots are sorted by expert into rows, so that each expert's rows are one segment.
There are three ways to multiply them. A CPU loops over the experts. A card with torch's grouped matmul makes one call.
Any other card makes at most five batched calls, each on experts with about as many rows, which are padded to the most.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..utils import compat
from ..utils.transfer import upload
from .matmul import batched_weight_gradient, product, weight_gradient

Selection = int | slice | Tensor  # of experts
Matrices = Callable[[Selection], Tensor]  # gives them with the inputs along the last axis but one

_BINS = (1 / 16, 1 / 4, 1 / 2, 3 / 4, 1)  # where each ends among the experts, of which the busiest come first
LARGEST_BIN = 1 / 4
_SPARE_ROWS = 64  # for each expert, which cost less than a copy of its weights
_ALIGNMENT = 8  # elements


class Segments:
    """Takes the expert of each slot. `slots` gives the slot of each row, and `places` the row of each slot."""

    def __init__(self, choices: Tensor, count: int) -> None:
        self.count = count
        self.sorted_choices, self.slots = choices.sort(stable=True)
        self.steps = torch.arange(len(choices) + count + 1, device=choices.device)
        self.places = torch.empty_like(self.slots).scatter_(0, self.slots, self.steps[: len(choices)])
        self.bounds = torch.searchsorted(self.sorted_choices, self.steps[: count + 1].to(choices.dtype), out_int32=True)

    def product(self, rows: Tensor, matrices: Matrices, width: int, start: Tensor | None = None) -> Tensor:
        """Each row times its expert's matrix, which has `width` columns. It is added to `start`, perhaps in place."""
        raise NotImplementedError

    def outer(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        """`left.T @ right` over each expert's rows, as the gradient of a stack of `dtype`."""
        raise NotImplementedError

    def without_padding(self, rows: Tensor) -> Tensor:
        return rows

    def with_padding(self, kept: Tensor) -> Tensor:
        return kept


class Loop(Segments):
    def __init__(self, choices: Tensor, count: int) -> None:
        super().__init__(choices, count)
        spans = enumerate(pairwise(self.bounds.tolist()))
        self.spans = {expert: slice(start, stop) for expert, (start, stop) in spans if stop > start}

    def product(self, rows: Tensor, matrices: Matrices, width: int, start: Tensor | None = None) -> Tensor:
        total = rows.new_empty(len(rows), width) if start is None else start
        for expert, span in self.spans.items():
            room = total[span]
            result = product(rows[span], matrices(expert), 1.0, None if start is None else room, room)
            if result is not room:
                room.copy_(result)
        return total

    def outer(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        total = left.new_zeros((self.count, left.shape[1], right.shape[1]), dtype=dtype)
        for expert, span in self.spans.items():
            total[expert] = weight_gradient(left[span].T, right[span], dtype)
        return total


class Grouped(Segments):
    """The kernel wants every stride to be a multiple of 16 bytes, so a small rank is padded with zeros."""

    def product(self, rows: Tensor, matrices: Matrices, width: int, start: Tensor | None = None) -> Tensor:
        stack = matrices(slice(None))
        if any(size % _ALIGNMENT for size in stack.shape[1:]):
            stack = _aligned(_aligned(stack.mT).mT)
        result = compat.grouped_mm(_aligned(rows), stack, self.bounds[1:])[:, :width]
        return result if start is None else start.add_(result)

    def outer(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        total = compat.grouped_mm(_aligned(left).T, _aligned(right), self.bounds[1:])
        is_empty = self.bounds[1:] == self.bounds[:-1]  # some versions of the kernel leave such a result unwritten
        return total[:, : left.shape[1], : right.shape[1]].masked_fill(is_empty[:, None, None], 0).to(dtype)


def _aligned(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % _ALIGNMENT
    return (F.pad(tensor, (0, missing)) if missing else tensor).contiguous()


class Padded(Segments):
    """A padding row repeats slot 0, so its gradient has to be zero. With `in_parts`, no call takes a whole stack."""

    def __init__(self, choices: Tensor, count: int, in_parts: bool) -> None:
        super().__init__(choices, count)
        bounds = self.bounds.cpu().numpy().astype(np.int64)
        sizes = np.diff(bounds)
        is_even = not in_parts and count * sizes.max() <= 2 * len(choices) + _SPARE_ROWS * count
        is_whole = is_even and 2 * np.count_nonzero(sizes) > count
        bins = [np.arange(count)] if is_whole else _bins(sizes)
        self.shapes = [(len(experts), int(sizes[experts].max())) for experts in bins]
        heights = np.concatenate([np.full(*shape) for shape in self.shapes])
        shifts, used = np.zeros(count, np.int64), np.concatenate(bins)
        shifts[used] = heights.cumsum() - heights - bounds[used]
        moved = upload({"shifts": shifts, "used": used}, choices.device)
        self.used = moved["used"]
        self.bins: list[Selection] = [slice(None)] if is_whole else list(self.used.split(list(map(len, bins))))
        self.places += moved["shifts"][choices]
        self.slots = self.slots.new_zeros(int(heights.sum())).scatter_(0, self.places, self.steps[: len(choices)])

    def _batches(self, rows: Tensor) -> list[Tensor]:
        parts = rows.split([experts * height for experts, height in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def product(self, rows: Tensor, matrices: Matrices, width: int, start: Tensor | None = None) -> Tensor:
        total = rows.new_empty(len(rows), width) if start is None else start
        for experts, batch, room in zip(self.bins, self._batches(rows), self._batches(total), strict=True):
            room.baddbmm_(batch, matrices(experts), beta=int(start is not None))
        return total

    def outer(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        pairs = zip(self._batches(left), self._batches(right), strict=True)
        parts = [batched_weight_gradient(a.mT, b, dtype) for a, b in pairs]
        if isinstance(self.bins[0], slice):
            return parts[0]
        return parts[0].new_zeros(self.count, *parts[0].shape[1:]).index_copy_(0, self.used, torch.cat(parts))

    def without_padding(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.places)

    def with_padding(self, kept: Tensor) -> Tensor:
        return kept.index_select(0, self.slots)


def _bins(sizes: np.ndarray) -> list[np.ndarray]:
    busiest = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    ends = np.ceil(np.array(_BINS) * len(busiest)).astype(np.int64)
    return [experts for experts in np.split(busiest, ends) if len(experts)]


def segments_for(choices: Tensor, count: int, dtype: torch.dtype, is_dense: bool) -> Segments:
    """The way that suits the device. A stack that `is_dense` is stored in `dtype`, and can be used as it lies."""
    if compat.is_fake(choices):  # it has no values to read
        return Grouped(choices, count)
    if choices.is_cpu:
        return Loop(choices, count)
    if is_dense and has_grouped_matmul(choices.device, dtype):
        return Grouped(choices, count)
    return Padded(choices, count, in_parts=not is_dense)


def has_grouped_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Elsewhere torch's grouped matmul is a loop over the experts."""
    if device.type != "cuda" or dtype != torch.bfloat16 or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(device)[0] in (9, 10)
