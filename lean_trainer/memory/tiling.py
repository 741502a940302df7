"""Running position-wise blocks in slices of the sequence, so that their wide intermediates never exist whole.

Each slice is checkpointed. Blocks are found by their form, and tiled only once a trial has shown that it is safe.

No third forward
    Inside a checkpointed layer, slices that are checkpointed too would run three times. But torch stops a recompute
    at the last tensor that the layer saves. So a block saves its whole input first and its slices borrow from that:
    when the block ends its layer, the layer's recompute stops before the block begins.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..modules.forwards import has_hooks, own_forward, swap_forward
from ..modules.trial import switch_off_dropout, trial
from ..ops.agree import Bounds, by_position
from ..ops.tensors import Context
from ..saving import Counts

_MIXERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.SyncBatchNorm, nn.InstanceNorm1d)
_TRIAL_TOKENS = 12


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost parts of a layer that take one tensor and hold several weight matrices."""
    blocks = []
    for child in module.children():
        parameters = inspect.signature(type(child).forward).parameters.values()
        one_input = [p.kind for p in parameters][1:] == [inspect.Parameter.POSITIONAL_OR_KEYWORD]
        mixes = any(isinstance(m, _MIXERS) or any("capacity" in name for name in vars(m)) for m in child.modules())
        if one_input and not mixes and sum(p.ndim >= 2 for p in child.parameters()) >= 2:
            blocks.append(child)
        elif not hasattr(child, "base_layer"):  # an adapter's own matrices are narrow
            blocks += find_blocks(child)
    return blocks


class Tiler:
    def __init__(self, layers: Sequence[nn.Module], foreign: Collection[nn.Module] = ()) -> None:
        self.layers = list(layers)
        self.blocks = [[block for block in find_blocks(layer) if block not in foreign] for layer in layers]
        self.verdicts: dict[nn.Module, bool] = {}

    @contextmanager
    def installed(self, layers: Sequence[int], tokens: int, counts: Counts | None = None) -> Iterator[None]:
        """Tile the blocks of these layers. To stay entered until backward is over."""
        with ExitStack() as stack:
            for block in (block for index in layers for block in self.blocks[index]):
                if not any(has_hooks(inner) for inner in block.modules() if inner is not block):
                    forward = partial(self._call, block, own_forward(block), tokens, counts or Counts())
                    stack.enter_context(swap_forward(block, forward))
            yield

    def _call(self, block: nn.Module, forward: Any, tokens: int, counts: Counts, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        long = isinstance(x, Tensor) and x.ndim in (2, 3) and x.shape[:-1].numel() >= 2 * tokens
        if x is None or not long or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if block not in self.verdicts:
            self.verdicts[block] = _is_position_wise(block, forward, x)
        if not self.verdicts[block]:
            return forward(x)
        counts.tiles.add(tokens)
        return _tiled(forward, x, -(-x.shape[:-1].numel() // tokens))


@torch.no_grad()
def _is_position_wise(block: nn.Module, forward: Any, x: Tensor) -> bool:
    shape = (*[1] * (x.ndim - 2), _TRIAL_TOKENS, x.shape[-1])
    one, other = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0), device="cpu").to(x)
    half = _TRIAL_TOKENS // 2
    with trial(block, x.device, training=True):
        switch_off_dropout(block)
        whole = forward(one)
        if not isinstance(whole, Tensor) or whole.shape[:-1] != one.shape[:-1]:
            return False
        sliced = torch.cat([forward(part.contiguous()) for part in one.split([5, _TRIAL_TOKENS - 5], dim=-2)], dim=-2)
        # The second half comes first, and other tokens follow it.
        moved = forward(torch.cat([one[..., half:, :], other[..., half:, :]], dim=-2))
    dtype = min(whole.dtype, x.dtype, key=lambda dtype: dtype.itemsize)
    same_shape, any_shape = Bounds.SAME_SHAPE.at(dtype, x.device), Bounds.ANY_SHAPE.at(dtype, x.device)
    whole, sliced, moved = whole.flatten(0, -2), sliced.flatten(0, -2), moved.flatten(0, -2)
    return by_position(sliced, whole) <= any_shape and by_position(moved[:half], whole[half:]) <= same_shape


def _tiled(forward: Any, x: Tensor, count: int) -> Tensor:
    shape = x.shape
    if x.ndim == 3:
        x = x.reshape(1, -1, shape[-1])
    if x.requires_grad:
        cache: list[Tensor] = []
        x = _Keep.apply(x, cache)
        whole = partial(_kept, x.grad_fn, cache)
    outputs = []
    for index, tile in enumerate(x.chunk(count, dim=-2)):
        with ExitStack() as stack:
            if x.requires_grad:
                stack.enter_context(_borrowing(whole, count, index))
            outputs.append(checkpoint(forward, tile, use_reentrant=False))
    return torch.cat(outputs, dim=-2).view(*shape[:-1], -1)


def _borrowing(whole: Callable[[], Tensor], count: int, index: int) -> torch.autograd.graph.saved_tensors_hooks:
    """Some versions of torch save an empty tensor beside a checkpoint's inputs."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: None if tensor.numel() else tensor.detach(),
        lambda empty: whole().chunk(count, dim=-2)[index] if empty is None else empty,
    )


def _kept(node: Any, cache: list[Tensor]) -> Tensor:
    if not cache:  # a checkpointed layer hands out each saved tensor once
        cache.append(node.saved_tensors[0].detach())
    return cache[0]


class _Keep(torch.autograd.Function):
    """Saves a block's input; see "No third forward"."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, cache: list[Tensor]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.cache = cache
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.cache.clear()
        return gradient, None
