"""Any function of each row of the logits, such as a log-probability or a divergence, computed a chunk at a time.

An expression is a small tree of recorded operations over one or more heads. It runs on a few rows at a time, and again
in backward on the rows that receive a gradient, so only (chunk, vocab) tensors exist.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..ops.matmul import linear
from ..ops.tensors import Context, autocast, differentiated, wide_dtype
from ..ops.twins import Watch, unwatched
from .chunked import MIN_CHUNK_TOKENS, default_chunk_tokens
from .head_call import HeadCall

_TEMPORARIES = 4  # an expression holds about this many tensors for each one that the fused cross-entropy holds


class _Chunk:
    """Hands the tree its real tensors, as leaves that can take a gradient, and remembers which rows each leaf holds."""

    def __init__(self, tensors: dict[int, Tensor], casts: dict[Any, Tensor]) -> None:
        self.tensors, self.casts = tensors, casts
        self.leaves: list[tuple[int, Tensor | None, Tensor]] = []
        self.values: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def take(self, original: Tensor, rows: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.tensors[id(original)]
        if rows is not None:
            leaf = tensor.reshape(-1, tensor.shape[-1])[rows.to(tensor.device)]
        else:
            if (id(original), dtype) not in self.casts:
                self.casts[id(original), dtype] = tensor.to(dtype or tensor.dtype)
            leaf = self.casts[id(original), dtype].detach()
        if original.requires_grad and torch.is_grad_enabled():
            self.leaves.append((id(original), rows, leaf.requires_grad_()))
        return leaf

    def value(self, root: "Node", rows: Tensor) -> Tensor:
        """Each node is computed once for each set of rows. An expression may be deeper than Python's stack."""
        pending: list[tuple[Node, Tensor, Needs | None]] = [(root, rows, None)]
        while pending:
            node, own_rows, needs = pending.pop()
            if (id(node), id(own_rows)) in self.values:
                continue
            if needs is None:
                needs = node.needs(own_rows)
                pending.append((node, own_rows, needs))
                pending += [(child, child_rows, None) for child, child_rows in needs]
            else:
                given = [self.values[id(child), id(child_rows)][0] for child, child_rows in needs]
                self.values[id(node), id(own_rows)] = node.compute(self, own_rows, given), own_rows
        return self.values[id(root), id(rows)][0]


class _Whole(_Chunk):
    """Hands the tree whole tensors that are in the graph, real logits among them."""

    def take(self, original: Tensor, rows: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.tensors[id(original)]
        if rows is None:
            return tensor
        return tensor.reshape(-1, tensor.shape[-1])[rows.to(tensor.device)]


Needs = list[tuple["Node", Tensor]]  # the children, and the rows of each
Moved = Tensor | bool
_serials = itertools.count()


class Node:
    """What lies below a node is summed up when it is made, so that recording an operation never walks the tree."""

    def __init__(self, children: Sequence["Node"] = (), tracks_gradient: bool = True) -> None:
        self.children = children
        self.serial = next(_serials)
        self.has_readers = False  # which take their gradients around the tensor that it stands for
        self.inputs: dict[int, Tensor] = {}  # real tensors, by their ids
        self.heads: dict[int, Any] = {}  # lazy logits
        self.tracked: set[int] = set()  # the ids of those of both that a gradient can reach
        self.routes: set[int] = set() if children else {0}  # one for each way in which rows are selected below it
        for child in children:
            self.inputs |= child.inputs
            self.heads |= child.heads
            self.routes |= child.routes
            if tracks_gradient:
                self.tracked |= child.tracked
                child.has_readers = True

    def needs(self, rows: Tensor) -> Needs:
        return [(child, rows) for child in self.children]

    def compute(self, chunk: _Chunk, rows: Tensor, given: list[Tensor]) -> Tensor:
        """The (len(rows), width) values of these rows, from those of what it `needs`."""
        raise NotImplementedError

    def moved(self, watch: Watch, below: list[Moved]) -> Moved:
        """The rows that are made from values which differ from their twins."""
        return functools.reduce(operator.or_, below, False)


class Logits(Node):
    """`lazy` are the logits of a linear head, with the vocabulary last."""

    def __init__(self, lazy: Any) -> None:
        super().__init__()
        self.lazy = lazy
        self.inputs = {id(each): each for each in (lazy.call.hidden, *lazy.call.weights) if each is not None}
        self.heads = {id(lazy): lazy}
        if lazy.requires_grad:
            self.tracked = {*self.inputs, id(lazy)}

    def compute(self, chunk: _Chunk, rows: Tensor, given: list[Tensor]) -> Tensor:
        if isinstance(chunk, _Whole):
            return chunk.take(self.lazy, rows)
        call, view = self.lazy.call, self.lazy.logits_view
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.lazy.requires_grad):
            dtype = call.projection.dtype
            hidden = chunk.take(call.hidden, view.rows.flatten()[rows.to(view.rows.device)]).to(dtype)
            weight, bias = (None if each is None else chunk.take(each, None, dtype) for each in call.weights)
            logits = linear(hidden, weight, bias)
            if len(view.columns) < logits.shape[1]:
                logits = logits[:, view.columns.start : view.columns.stop]
            logits = logits.to(view.device, view.dtype)
            if view.scale != 1:
                logits = logits * view.scale
            if view.cap is None:
                return logits
            return logits.tanh() * view.cap

    def moved(self, watch: Watch, below: list[Moved]) -> Moved:
        view = self.lazy.logits_view
        watch.require_equal(view.rows)
        return watch.moved(self.lazy.call.hidden).any(-1).flatten()[view.rows.flatten()].to(view.device)


class Operand(Node):
    """`rows` gives the row of `tensor` that goes with each row of the expression, or is None if all share it."""

    def __init__(self, tensor: Tensor, rows: Tensor | None) -> None:
        super().__init__()
        self.tensor, self.rows = tensor, rows
        self.inputs = {id(tensor): tensor}
        self.tracked = {id(tensor)}

    def compute(self, chunk: _Chunk, rows: Tensor, given: list[Tensor]) -> Tensor:
        return chunk.take(self.tensor, None if self.rows is None else self.rows[rows])

    def moved(self, watch: Watch, below: list[Moved]) -> Moved:
        moved = watch.moved(self.tensor)
        if self.rows is None:
            return moved.any()
        return moved.any(-1).flatten()[self.rows]


class Select(Node):
    def __init__(self, source: Node, rows: Tensor) -> None:
        super().__init__([source])
        self.rows = rows
        self.routes = {hash((self.serial, route)) for route in source.routes}

    def needs(self, rows: Tensor) -> Needs:
        return [(self.children[0], self.rows[rows])]

    def compute(self, chunk: _Chunk, rows: Tensor, given: list[Tensor]) -> Tensor:
        return given[0]

    def moved(self, watch: Watch, below: list[Moved]) -> Moved:
        watch.require_equal(self.rows)
        (moved,) = below
        if isinstance(moved, Tensor) and moved.ndim:
            return moved[self.rows]
        return moved


class Apply(Node):
    """A recorded call, with the grad mode and the autocast under which it was made."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        arguments: tuple[tuple[object, ...], dict[str, object]],
        tracks_gradient: bool,
        autocast: torch.dtype | None,
    ) -> None:
        children = [each for each in compat.tree_leaves(arguments) if isinstance(each, Node)]
        super().__init__(children, tracks_gradient and function is not Tensor.detach)
        self.function, self.arguments = function, arguments
        self.tracks_gradient, self.autocast = tracks_gradient, autocast

    def compute(self, chunk: _Chunk, rows: Tensor, given: list[Tensor]) -> Tensor:
        values = iter(given)
        args, kwargs = compat.tree_map_only(Node, lambda node: next(values), self.arguments)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.tracks_gradient):  # noqa: SIM117
            with autocast(rows.device, self.autocast):
                return self.function(*args, **kwargs)


def inputs_of(node: Node) -> list[Tensor]:
    """The node's real tensors. Any that takes no gradient is detached, as its graph may be an earlier step's."""
    return [tensor if key in node.tracked else tensor.detach() for key, tensor in node.inputs.items()]


def first_call(node: Node) -> HeadCall:
    return next(iter(node.heads.values())).call


def _moved_rows(root: Node, watch: Watch) -> Moved:
    nodes, pending = {root}, [root]
    while pending:
        children = set(pending.pop().children) - nodes
        nodes |= children
        pending += children
    moved: dict[Node, Moved] = {}
    for node in sorted(nodes, key=lambda each: each.serial):
        moved[node] = node.moved(watch, [moved[child] for child in node.children])
    return moved[root]


def evaluate(node: Node, count: int, device: torch.device) -> Tensor:
    """All `count` rows of an expression, as a differentiable (count, width) tensor."""
    heads = [head for key, head in node.heads.items() if key in node.tracked]
    counts = first_call(node).options.record.counts
    counts.loss_calls += 1
    counts.logit_rows += count
    anchors = [anchor for head in heads if torch.is_grad_enabled() and (anchor := head.anchor())]
    with unwatched() as watch:
        inputs = inputs_of(node)
        sweep, rows = Sweep(node, device), torch.arange(count, device=device)
        result = _Rowwise.apply(sweep, rows, [zero for _, zero in anchors], *(lazy for lazy, _ in anchors), *inputs)
        if watch is not None and len(
            moved := rows[torch.zeros_like(rows, dtype=torch.bool) | _moved_rows(node, watch)]
        ):
            others = sweep.forward(moved, [watch.twin(tensor) for tensor in inputs])
            # Rounding follows a chunk's shape, so only a row whose two values differ in one shape has really moved.
            others = torch.where(others == sweep.forward(moved, inputs), result.detach()[moved], others)
            watch.set_twin(result, result.detach().index_copy(0, moved, others))
    return result


class Sweep:
    """A pass over an expression's rows. Its methods take the values of `inputs_of(node)`."""

    def __init__(self, node: Node, device: torch.device) -> None:
        self.node, self.ids = node, list(node.inputs)
        call = first_call(node)
        usual = default_chunk_tokens(call.projection.vocab, torch.float32, device)
        self.size = min(call.options.chunk_tokens or usual, max(usual // _TEMPORARIES, 2 * MIN_CHUNK_TOKENS))

    @torch.no_grad()
    def forward(self, rows: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        given = dict(zip(self.ids, tensors, strict=True))
        casts: dict[Any, Tensor] = {}
        result: Any = None
        with autocast(rows.device, None):
            for start in range(0, len(rows), self.size):
                part = _Chunk(given, casts).value(self.node, rows[start : start + self.size])
                if result is None:
                    result = part.new_empty(len(rows), part.shape[1])
                result[start : start + self.size] = part
        return result

    def backward(self, gradient: Tensor, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        given = dict(zip(self.ids, (each.detach() for each in tensors), strict=True))
        casts: dict[Any, Tensor] = {}
        sums: dict[int, Tensor] = {}
        wanted = gradient.any(1).nonzero()[:, 0]
        for rows in (wanted if len(wanted) else wanted.new_zeros(1)).split(self.size):  # every rank needs a gradient
            chunk = _Chunk(given, casts)
            with torch.enable_grad(), autocast(rows.device, None):
                value = chunk.value(self.node, rows)
            leaves = [leaf for *_, leaf in chunk.leaves]
            chunk.values.clear()
            parts = torch.autograd.grad(value, leaves, gradient[rows], allow_unused=True) if value.requires_grad else ()
            for (key, own_rows, _), part in zip(chunk.leaves, parts, strict=False):
                if part is None:
                    continue
                if key not in sums:
                    sums[key] = part.new_zeros(given[key].shape, dtype=wide_dtype(part.dtype))
                if own_rows is None:
                    sums[key] += part
                else:
                    sums[key].view(-1, part.shape[1]).index_add_(0, own_rows.to(part.device), part.to(sums[key].dtype))
        return [sums.get(key) for key in self.ids]

    def dense_backward(self, gradient: Tensor, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        """The gradients of the logits that take one, and then of the tensors, by way of the real logits."""
        heads = self.node.heads
        real = [head.recipe.dense() for head in heads.values()]
        tracks = [key in self.node.tracked for key in heads]
        real = [each.requires_grad_() if tracked else each.detach() for each, tracked in zip(real, tracks, strict=True)]

        def value(*operands: Tensor) -> Tensor:
            whole = _Whole(dict(zip((*heads, *self.ids), operands, strict=True)), {})
            with autocast(gradient.device, None):
                return whole.value(self.node, torch.arange(len(gradient), device=gradient.device))

        parts = differentiated(value, [*real, *tensors], gradient)
        return [*itertools.compress(parts, tracks), *parts[len(heads) :]]


class _Rowwise(torch.autograd.Function):
    """Takes the lazy logits too, and sends them their zeros: see "Lazy logits are real autograd outputs"."""

    @staticmethod
    def forward(ctx: Context, sweep: Sweep, rows: Tensor, zeros: list[Any], *tensors: Tensor) -> Tensor:
        ctx.sweep, ctx.zeros = sweep, zeros
        ctx.save_for_backward(*tensors[len(zeros) :])
        result = sweep.forward(rows, tensors[len(zeros) :])
        if not any(ctx.needs_input_grad) or not result.is_floating_point():
            ctx.mark_non_differentiable(result)
        return result

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        heads = ctx.sweep.node.heads.values()
        if torch.is_grad_enabled() or any(head.call.wants_dense_gradient for head in heads):
            return None, None, None, *ctx.sweep.dense_backward(gradient, ctx.saved_tensors)
        return None, None, None, *ctx.zeros, *ctx.sweep.backward(gradient, ctx.saved_tensors)
