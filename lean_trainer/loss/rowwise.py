"""Any function of each row of the logits, such as a log-probability or a divergence, computed a chunk at a time.

An expression is a small tree of recorded operations over one or more heads. It runs on a few rows at a time, and again
in backward on the rows that receive a gradient, so only (chunk, vocab) tensors exist.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops.matmul import linear
from ..utils import compat
from ..utils.fallback import first_order
from ..utils.precision import autocast, wide_dtype
from ..utils.twins import Watch, unwatched
from .chunked import MIN_CHUNK_TOKENS, default_chunk_tokens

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

    def value(self, node: "Node", rows: Tensor) -> Tensor:
        if (id(node), id(rows)) not in self.values:
            self.values[id(node), id(rows)] = node.compute(self, rows), rows
        return self.values[id(node), id(rows)][0]


class Node:
    def compute(self, chunk: _Chunk, rows: Tensor) -> Tensor:
        """The (len(rows), width) values of these rows."""
        raise NotImplementedError

    def children(self) -> list["Node"]:
        return []

    def tensors(self) -> list[Tensor]:
        return []

    def moved(self, watch: Watch) -> Tensor | bool:
        """The rows that are made from values which differ from their twins."""
        result: Any = False
        for child in self.children():
            result = child.moved(watch) | result
        return result

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children():
            yield from child.walk()


@dataclass(eq=False)
class Logits(Node):
    lazy: Any  # LazyLogits of a linear head, with the vocabulary last

    def compute(self, chunk: _Chunk, rows: Tensor) -> Tensor:
        call, view = self.lazy.call, self.lazy.logits_view
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.lazy.requires_grad):
            dtype = call.projection.dtype
            hidden = chunk.take(call.hidden, view.rows.flatten()[rows.to(view.rows.device)]).to(dtype)
            weight, bias = (None if each is None else chunk.take(each, None, dtype) for each in call.weights)
            logits = linear(hidden, weight, bias)
            if len(view.columns) < logits.shape[1]:
                logits = logits[:, view.columns.start : view.columns.stop]
            logits = logits.to(view.device, view.dtype)
            logits = logits if view.scale == 1 else logits * view.scale
            return logits if view.cap is None else logits.tanh() * view.cap

    def tensors(self) -> list[Tensor]:
        return [each for each in (self.lazy.call.hidden, *self.lazy.call.weights) if each is not None]

    def moved(self, watch: Watch) -> Tensor:
        view = self.lazy.logits_view
        watch.require_equal(view.rows)
        return watch.moved(self.lazy.call.hidden).any(-1).flatten()[view.rows.flatten()].to(view.device)


@dataclass(eq=False)
class Operand(Node):
    tensor: Tensor
    rows: Tensor | None  # the row of `tensor` that goes with each row of the expression; None if all share it

    def compute(self, chunk: _Chunk, rows: Tensor) -> Tensor:
        return chunk.take(self.tensor, None if self.rows is None else self.rows[rows])

    def tensors(self) -> list[Tensor]:
        return [self.tensor]

    def moved(self, watch: Watch) -> Tensor:
        moved = watch.moved(self.tensor)
        return moved.any() if self.rows is None else moved.any(-1).flatten()[self.rows]


@dataclass(eq=False)
class Select(Node):
    source: Node
    rows: Tensor

    def compute(self, chunk: _Chunk, rows: Tensor) -> Tensor:
        return chunk.value(self.source, self.rows[rows])

    def children(self) -> list[Node]:
        return [self.source]

    def moved(self, watch: Watch) -> Tensor | bool:
        watch.require_equal(self.rows)
        moved = self.source.moved(watch)
        return moved[self.rows] if isinstance(moved, Tensor) and moved.ndim else moved


@dataclass(eq=False)
class Apply(Node):
    """A recorded call, with the grad mode and the autocast under which it was made."""

    function: Callable[..., Tensor]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    tracks_gradient: bool
    autocast: torch.dtype | None

    def compute(self, chunk: _Chunk, rows: Tensor) -> Tensor:
        args, kwargs = compat.tree_map_only(Node, lambda node: chunk.value(node, rows), self.arguments)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.tracks_gradient):  # noqa: SIM117
            with autocast(rows.device, self.autocast):
                return self.function(*args, **kwargs)

    def children(self) -> list[Node]:
        return [each for each in compat.tree_leaves(self.arguments) if isinstance(each, Node)]


def inputs_of(node: Node) -> list[Tensor]:
    return list({id(tensor): tensor for each in node.walk() for tensor in each.tensors()}.values())


def heads_of(node: Node) -> list[Any]:
    return list({id(each.lazy): each.lazy for each in node.walk() if isinstance(each, Logits)}.values())


def evaluate(node: Node, count: int, device: torch.device) -> Tensor:
    """All `count` rows of an expression, as a differentiable (count, width) tensor."""
    heads, inputs = heads_of(node), inputs_of(node)
    heads[0].call.options.record.counts.update({"fused loss calls": 1, "rows of logits": count})
    anchors = [anchor for head in heads if torch.is_grad_enabled() and (anchor := head.anchor())]
    with unwatched() as watch:
        sweep, rows = Sweep(node, device), torch.arange(count, device=device)
        result = _Rowwise.apply(sweep, rows, [zero for _, zero in anchors], *(lazy for lazy, _ in anchors), *inputs)
        if watch is not None and len(moved := rows[torch.zeros_like(rows, dtype=torch.bool) | node.moved(watch)]):
            others = sweep.forward(moved, [watch.twin(tensor) for tensor in inputs])
            # Rounding follows a chunk's shape, so only a row whose two values differ in one shape has really moved.
            others = torch.where(others == sweep.forward(moved, inputs), result.detach()[moved], others)
            watch.set_twin(result, result.detach().index_copy(0, moved, others))
    return result


class Sweep:
    """A pass over an expression's rows. Its methods take the values of `inputs_of(node)`."""

    def __init__(self, node: Node, device: torch.device) -> None:
        self.node, self.ids, call = node, list(map(id, inputs_of(node))), heads_of(node)[0].call
        usual = default_chunk_tokens(call.projection.vocab, torch.float32, device)
        self.size = min(call.options.chunk_tokens or usual, max(usual // _TEMPORARIES, 2 * MIN_CHUNK_TOKENS))

    @torch.no_grad()
    def forward(self, rows: Tensor, tensors: Any) -> Tensor:
        given = dict(zip(self.ids, tensors, strict=True))
        casts: dict[Any, Tensor] = {}
        result: Any = None
        with autocast(rows.device, None):
            for start in range(0, len(rows), self.size):
                part = _Chunk(given, casts).value(self.node, rows[start : start + self.size])
                result = part.new_empty(len(rows), part.shape[1]) if result is None else result
                result[start : start + self.size] = part
        return result

    def backward(self, gradient: Tensor, tensors: Any) -> list[Tensor | None]:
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


class _Rowwise(torch.autograd.Function):
    """Takes the lazy logits too, and sends them their zeros: see "Lazy logits are real autograd outputs"."""

    @staticmethod
    def forward(ctx: Any, sweep: Sweep, rows: Tensor, zeros: list[Any], *tensors: Tensor) -> Tensor:
        ctx.sweep, ctx.zeros = sweep, zeros
        ctx.save_for_backward(*tensors[len(zeros) :])
        result = sweep.forward(rows, tensors[len(zeros) :])
        if not any(ctx.needs_input_grad) or not result.is_floating_point():
            ctx.mark_non_differentiable(result)
        return result

    @staticmethod
    @first_order("fused_loss")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.zeros, *ctx.sweep.backward(gradient, ctx.saved_tensors)
