"""A trunk: the prefixes that several calls of one step share, computed once and kept for all of them.

One forward computes the trunk, and keeps each attention's keys and values, each mixer's inputs and states, and the
outputs. A later call leaves out the tokens that the trunk has, and attends to the kept rows. A mixer goes on from the
deepest state that was kept on a sequence's path, or else runs on the whole sequence from its kept inputs.

The gradient
    A call's graph ends at the kept rows, whose gradients are summed in fp32. It is tied to one node, the root, whose
    inputs are the parameters that the trunk depends on. In a step's earlier backward passes the root gives them
    nothing. In the last it takes the sums through the trunk, so each parameter gets its whole gradient at once, before
    the ranks average it. Any other backward pass, such as an objective's `torch.autograd.grad`, goes through the trunk
    there and then.
"""

import weakref
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from enum import Enum, auto
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from .. import compat
from ..core import Branch, KeptState, Layout, Past
from ..ops.attention import take_rows
from ..ops.tensors import Context, first_order, leaves_of, upload, wide_dtype
from ..saving import Switch
from ..utils.patch import swap_item
from .layout import common_start, flatten, lay_out

Rows = dict[Hashable, Tensor]  # by their place in the model, each with the tokens first
Forward = Callable[[Layout, dict[str, np.ndarray]], ModelOutput]  # of the backbone, from token ids and positions
_NEVER_KEPT = 2  # tokens at the end of a sequence, since a model may take a single one for decoding


class Backward(Enum):
    """Whose backward pass is under way."""

    EARLIER = auto()  # the step's, and more follow
    LAST = auto()
    OTHER = auto()


class Tree:
    """Sequences of int64 token ids, which each begin at position 0, as a prefix tree."""

    def __init__(self, sequences: Sequence[np.ndarray]) -> None:
        self.sequences = sorted(sequences, key=np.ndarray.tobytes)
        depths = [0, *(common_start(*pair) for pair in pairwise(self.sequences))]
        self.layout = lay_out(list(map(len, self.sequences)), depths)

    def match(self, ids: np.ndarray) -> np.ndarray:
        """The flat indices of the tokens that a call of this sequence may leave out."""
        ids = ids[:-_NEVER_KEPT]
        if not len(ids):
            return ids
        place = bisect_left(self.sequences, ids.tobytes(), key=np.ndarray.tobytes)
        nearest = range(max(place - 1, 0), min(place + 1, len(self.sequences)))
        return max((self.layout.paths[at][: common_start(self.sequences[at], ids)] for at in nearest), key=len)


def _inputs(layout: Layout, sequences: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    positions = [np.arange(len(each)) for each in sequences]
    return {"input_ids": flatten(layout, sequences)[None], "position_ids": flatten(layout, positions)[None]}


def _rows_of(tensor: Tensor, tokens: int) -> Tensor:
    """Hidden states are one sequence, and router logits are flat."""
    if tensor.shape[:2] == (1, tokens):
        return tensor[0]
    return tensor


class _Recorder:
    """A checkpointed layer calls it again in backward, when it holds nothing any more."""

    def __init__(self) -> None:
        self.rows: Rows | None = {}

    def __call__(self, place: Hashable, rows: Tensor) -> Tensor:
        if self.rows is not None and self.rows.setdefault(place, rows) is not rows:
            raise NotImplementedError("A layer that runs twice in one forward cannot keep a prefix.")
        return rows


class Trunk:
    """Making one runs the model."""

    def __init__(self, tree: Tree, forward: Forward, device: torch.device) -> None:
        self.tree, self.device, self.backward = tree, device, Backward.OTHER
        self.sums: Rows = {}  # of the step's backward passes
        self.passing: Rows = {}  # of another
        self.replaceable: list[tuple[dict[str, Any], str, Tensor]] = []  # weights that a recompute has to find again
        recorder, tokens = _Recorder(), tree.layout.tokens
        layout = replace(tree.layout, past=Past(recorder), indices={}, derived={})
        try:
            outputs = forward(layout, _inputs(layout, tree.sequences))
            self.rows: Rows = dict(recorder.rows or {})
        finally:
            recorder.rows = None
        for index, tensor in enumerate(_tensors_in(outputs)):
            self.rows[index] = _rows_of(tensor, tokens)
        if any(len(rows) != tokens and not isinstance(place, KeptState) for place, rows in self.rows.items()):
            raise NotImplementedError("A tensor without a row for each token cannot be kept.")
        self.leaves = list(leaves_of(self.rows.values()))
        self.root: Tensor | None = _Root.apply(weakref.ref(self), *self.leaves) if self.leaves else None

    def run(self, forward: Forward, whole: Layout, sequences: Sequence[np.ndarray]) -> tuple[ModelOutput, int]:
        """The outputs for all the tokens of the layout, and how many of them were kept ones."""
        sources = np.full(whole.tokens, -1)
        matched = [self.tree.match(sequences[branch.sequence]) for branch in whole.branches]
        for branch, path in zip(whole.branches, matched, strict=True):
            new = path[branch.depth :]
            sources[branch.start : branch.start + len(new)] = new
        own, kept = np.flatnonzero(sources < 0), np.flatnonzero(sources >= 0)
        places = np.argsort(np.concatenate([own, kept]))
        moved = upload({"sources": sources[kept], "places": places, "own": own}, self.device)
        taken = dict(zip(self.rows, _Take.apply(self, moved["sources"], self.root), strict=True))

        def extended(place: Hashable, rows: Tensor) -> Tensor:
            return torch.cat([rows, taken[place]])

        states = {place: rows for place, rows in taken.items() if isinstance(place, KeptState)}
        past = Past(extended, whole, moved["places"], moved["own"], self.tree.layout, matched, states)
        layout = Layout(_own_branches(whole, own), tuple(places[path] for path in whole.paths), past=past)
        outputs = forward(layout, _inputs(layout, sequences))
        joined = {}
        for index, tensor in enumerate(_tensors_in(outputs)):
            rows = _rows_of(tensor, len(own))
            all_rows = take_rows(extended(index, rows), moved["places"].to(rows.device))
            joined[id(tensor)] = all_rows if rows is tensor else all_rows[None]
        return compat.tree_map_only(Tensor, lambda each: joined[id(each)], outputs), len(kept)

    @property
    def is_frozen(self) -> bool:
        """Whether some weight has stopped taking a gradient since the forward, as when adapters are switched."""
        return not all(leaf.requires_grad for leaf in self.leaves)

    def gradients(self, sums: Rows) -> Sequence[Tensor | None]:
        """Those of the leaves, from the sums, which are emptied."""
        outputs = [self.rows[place] for place in sums]
        upstream = [sums.pop(place).to(self.rows[place].dtype) for place in list(sums)]
        if not outputs:
            return [None] * len(self.leaves)
        with ExitStack() as stack:
            for table, name, weight in self.replaceable:
                if table.get(name) is not weight:
                    stack.enter_context(swap_item(table, name, weight))
            for leaf in self.leaves:
                if not leaf.requires_grad:
                    stack.callback(leaf.requires_grad_().requires_grad_, False)
            return torch.autograd.grad(outputs, self.leaves, upstream, retain_graph=True, allow_unused=True)

    def catch_up(self) -> None:
        """Add to the parameters' gradients what the step's backward passes have left out so far."""
        for leaf, gradient in zip(self.leaves, self.gradients(self.sums), strict=True):
            if gradient is not None:
                leaf.grad = gradient.clone() if leaf.grad is None else leaf.grad.add_(gradient)

    def release(self) -> None:
        """A graph that the objective has kept must not hold the activations."""
        self.rows, self.sums, self.root = {}, {}, None


def _tensors_in(outputs: ModelOutput) -> list[Tensor]:
    return list({id(each): each for each in compat.tree_leaves(outputs) if isinstance(each, Tensor)}.values())


def _own_branches(whole: Layout, own: np.ndarray) -> tuple[Branch, ...]:
    """Each branch without its kept tokens, which are its first."""
    branches = []
    for branch in whole.branches:
        start, stop = np.searchsorted(own, [branch.start, branch.stop]).tolist()
        branches.append(Branch(branch.sequence, start, stop, len(whole.paths[branch.sequence]) - (stop - start)))
    return tuple(branches)


class _Take(torch.autograd.Function):
    """Some tokens' rows from each place, and all the states."""

    @staticmethod
    def forward(ctx: Context, trunk: Trunk, sources: Tensor, root: Tensor | None) -> tuple[Tensor, ...]:
        ctx.trunk, ctx.sources = trunk, sources
        taken = [
            rows.detach() if isinstance(place, KeptState) else rows.index_select(0, sources.to(rows.device))
            for place, rows in trunk.rows.items()
        ]
        pairs = zip(taken, trunk.rows.values(), strict=True)
        ctx.mark_non_differentiable(*(part for part, rows in pairs if not rows.requires_grad))
        ctx.set_materialize_grads(False)
        return tuple(taken)

    @staticmethod
    @first_order(Switch.UNPAD)
    def backward(ctx: Context, *gradients: Any) -> tuple[None, ...]:
        trunk = ctx.trunk
        sums = trunk.passing if trunk.backward is Backward.OTHER else trunk.sums
        for (place, rows), gradient in zip(trunk.rows.items(), gradients, strict=True):
            if gradient is None:
                continue
            if place not in sums:
                sums[place] = rows.new_zeros(rows.shape, dtype=wide_dtype(rows.dtype))
            if isinstance(place, KeptState):
                sums[place].add_(gradient)
            else:
                sums[place].index_add_(0, ctx.sources.to(rows.device), gradient.to(sums[place].dtype))
        return None, None, None


class _Root(torch.autograd.Function):
    """A zero that stands for the trunk. It saves no tensor, so every backward pass may go through it."""

    @staticmethod
    def forward(ctx: Context, trunk: "weakref.ref[Trunk]", *leaves: Tensor) -> Tensor:
        ctx.trunk = trunk
        return leaves[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        trunk = ctx.trunk()
        if trunk.backward is Backward.EARLIER:
            return (None,) * (1 + len(trunk.leaves))
        return None, *trunk.gradients(trunk.sums if trunk.backward is Backward.LAST else trunk.passing)
