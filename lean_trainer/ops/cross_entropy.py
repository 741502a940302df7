"""The row step: a chunk of logits becomes its losses and, in the same memory, its gradient.

This is the version in plain torch. It works in fp32 on a few rows at a time, which on a CPU stay in cache,
so the chunk is read once and written once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .tensors import wide_dtype

_CPU_BLOCK_ELEMENTS = 400_000  # 1.6 MB of fp32, shared by the threads' caches
_DEVICE_BLOCK_ELEMENTS = 1 << 25  # enough work per launch to keep an accelerator busy


@dataclass(frozen=True)
class RowSpec:
    """The loss is taken of `scale * z`, or of `cap * tanh(scale * z)`, where z is the head's output."""

    scale: float = 1.0
    cap: float | None = None
    smoothing: float = 0.0
    class_weight: Tensor | None = None
    statistics: bool = False

    @property
    def slope(self) -> float:
        """The constant part of the derivative of that transform. The row step leaves it to its caller."""
        return self.scale * (1.0 if self.cap is None else self.cap)

    def transform_(self, logits: Tensor) -> Tensor:
        if self.scale != 1.0:
            logits.mul_(self.scale)
        return logits if self.cap is None else logits.tanh_().mul_(self.cap)


class RowResult(NamedTuple):
    loss: Tensor
    entropy: Tensor | None = None
    argmax: Tensor | None = None


def block_rows(width: int, device: torch.device) -> int:
    if device.type == "cpu":
        return max(torch.get_num_threads(), _CPU_BLOCK_ELEMENTS * torch.get_num_threads() // 2 // width)
    return max(1, _DEVICE_BLOCK_ELEMENTS // width)


def torch_row_step(logits: Tensor, targets: Tensor, spec: RowSpec, gain: float | None) -> RowResult:
    """Unless `gain` is None, overwrite `logits` with `gain / spec.slope` times each row's gradient."""
    rows, vocab = logits.shape
    step = block_rows(vocab, logits.device)
    dtype = wide_dtype(logits.dtype)
    in_place = gain is not None and logits.dtype == dtype and logits.is_contiguous()
    scratch = None if in_place else logits.new_empty((min(step, rows), vocab), dtype=dtype)
    results = [
        _block(block, block if scratch is None else scratch[: len(block)], column, spec, gain)
        for block, column in zip(logits.split(step), targets[:, None].split(step), strict=True)
    ]
    losses, entropies, argmaxes = zip(*results, strict=True)
    if spec.statistics:
        return RowResult(torch.cat(losses)[:, 0], torch.cat(entropies), torch.cat(argmaxes))
    return RowResult(torch.cat(losses)[:, 0])


def _block(logits: Tensor, work: Tensor, targets: Tensor, spec: RowSpec, gain: float | None) -> RowResult:
    spec.transform_(work.copy_(logits))
    bend = None if spec.cap is None or gain is None else (work / spec.cap).square_().neg_().add_(1)
    argmax = work.argmax(1) if spec.statistics else None
    log_probs = torch.log_softmax(work, 1, out=work)

    # The loss is -(on_target * log p[target] + sum(on_all * log p)).
    on_target: Tensor | float = 1 - spec.smoothing
    on_all: Tensor | float = spec.smoothing / work.shape[1]
    total: Tensor | float = 1.0
    if spec.class_weight is not None:
        on_target, on_all = spec.class_weight[targets] * on_target, spec.class_weight * on_all
        total = on_target + on_all.sum()
    loss = log_probs.gather(1, targets).mul_(-on_target)
    if spec.smoothing:
        loss -= (log_probs * on_all).sum(1, keepdim=True)
    entropy = (log_probs.exp() * log_probs).nansum(1).neg_() if spec.statistics else None

    if gain is not None:
        gradient = log_probs.exp_()
        if spec.class_weight is not None:
            gradient.mul_(total)
        if spec.smoothing:
            gradient.sub_(on_all)
        gradient.scatter_(1, targets, gradient.gather(1, targets).sub_(on_target))
        if bend is not None:
            gradient.mul_(bend)
        logits.copy_(gradient if gain == 1 else gradient.mul_(gain))
    return RowResult(loss, entropy, argmax)
