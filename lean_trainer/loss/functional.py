"""The losses as functions of tensors: the chunked loss for hand-written loops, and the routers' balancing loss.

The routers' load-balancing loss for each of the micro-batches in one pack. That loss is a product of two means over one
micro-batch's tokens, so it cannot be taken over the pack. The runner therefore takes the router logits from the
backbone before the model sees them, and each micro-batch's means come from those.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ..core import MicroBatches, Routed
from ..ops.tensors import autocast, compute_dtype
from ..ops.torch_kernels import RowSpec
from ..saving import Fallback, Switch
from .chunked import LossInputs, Projection, chunked_loss
from .head_call import supervised

ASKING_FOR_ROUTER_LOGITS = {"output_router_logits": True}
NOT_BALANCED_BY_THE_MODEL = {"output_router_logits": False}


def fused_linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    shift: bool = False,
    mask: Tensor | None = None,
    num_items: Tensor | float | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    chunk_tokens: int | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias), labels)` without the tokens x vocabulary logits.

    Args:
        hidden: (..., hidden size). The matmuls run in autocast's dtype, or else in the weight's.
        weight: (vocabulary, hidden size).
        labels: integers shaped like `hidden` without its last dimension.
        bias: (vocabulary,).
        shift: score position t against label t + 1, along the last dimension of `labels`.
        mask: shaped like `labels`; a label counts only where it is not zero. It shifts with the labels.
        num_items: the divisor of the mean, in place of the number of supervised tokens in this call.
        logit_scale: multiplies the logits, before the softcap.
        softcap: the logits become `softcap * tanh(logits / softcap)`.
        label_smoothing: as in `F.cross_entropy`.
        ignore_index: the label that marks an unsupervised position. Those cost nothing.
        reduction: "mean", "sum" or "none". "none" is shaped like `labels`, one position shorter with `shift`.
        chunk_tokens: rows of logits held at a time; None derives it from the shapes.

    Returns:
        The loss in fp32 (fp64 for fp64 inputs). A mean over no tokens is 0, not NaN.
    """
    _check_tensors(hidden, weight, labels, bias, mask, shift)
    _check_options(num_items, logit_scale, softcap, label_smoothing, reduction, chunk_tokens)
    labels = labels.to(hidden.device, torch.long, copy=True)
    if mask is not None:
        labels.masked_fill_(mask.to(hidden.device) == 0, ignore_index)
    if shift:
        labels[..., :1] = ignore_index
    positions, _ = supervised(labels, len(weight), ignore_index, None)
    inputs = LossInputs(
        Projection(len(weight), compute_dtype(hidden.device, weight.dtype)),
        rows=positions - 1 if shift else positions,
        targets=labels.flatten()[positions],
        spec=RowSpec(logit_scale / (softcap or 1.0), softcap, label_smoothing),
        chunk_tokens=chunk_tokens,
    )
    loss, _ = chunked_loss(inputs, hidden.reshape(-1, hidden.shape[-1]), (weight, bias), per_token=reduction == "none")
    if reduction == "none":
        losses = loss.new_zeros(labels.numel()).index_copy(0, positions, loss).view(labels.shape)
        if not shift:
            return losses
        return losses[..., 1:].contiguous()
    if reduction == "sum":
        return loss
    if isinstance(num_items, Tensor):
        divisor = num_items.to(loss.device).reshape(())
        return loss / torch.where(divisor == 0, 1, divisor)
    return loss / ((len(positions) if num_items is None else num_items) or 1)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(f"fused_linear_cross_entropy: {message}")


def _check_tensors(
    hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, mask: Tensor | None, shift: bool
) -> None:
    _require(
        weight.ndim == 2 and hidden.ndim >= 1 and hidden.shape[-1] == weight.shape[1],
        f"hidden has shape {tuple(hidden.shape)} and weight {tuple(weight.shape)}; "
        "pass (..., hidden size) and (vocabulary, hidden size).",
    )
    _require(
        labels.shape == hidden.shape[:-1],
        f"labels have shape {tuple(labels.shape)}, but hidden needs {tuple(hidden.shape[:-1])}. "
        "For next-token prediction pass both whole, with shift=True.",
    )
    _require(labels.ndim or not shift, "shift=True needs labels with a sequence dimension.")
    _require(
        not labels.is_floating_point() and labels.dtype != torch.bool,
        f"labels are {labels.dtype}; pass integer token ids.",
    )
    _require(
        hidden.is_floating_point() and weight.is_floating_point(),
        f"hidden is {hidden.dtype} and weight is {weight.dtype}; pass floats, and dequantise a quantised head.",
    )
    _require(hidden.device == weight.device, f"hidden is on {hidden.device} and weight on {weight.device}; move one.")
    if bias is not None:
        _require(bias.shape == weight.shape[:1], f"bias has shape {tuple(bias.shape)}; pass ({len(weight)},).")
    if mask is not None:
        _require(mask.shape == labels.shape, f"mask has shape {tuple(mask.shape)}; pass {tuple(labels.shape)}.")


def _check_options(
    num_items: Tensor | float | None, scale: float, cap: float | None, smoothing: float, reduction: str, chunk: object
) -> None:
    _require(reduction in ("mean", "sum", "none"), f"reduction is {reduction!r}; use 'mean', 'sum' or 'none'.")
    _require(num_items is None or reduction == "mean", "num_items is the divisor of a mean; use reduction='mean'.")
    _require(
        num_items is None or (num_items.numel() == 1 if isinstance(num_items, Tensor) else num_items >= 0),
        "num_items must be one count of tokens, not negative.",
    )
    _require(math.isfinite(scale), f"logit_scale is {scale}; use a finite number.")
    _require(cap is None or 0 < cap < math.inf, f"softcap is {cap}; use a positive number, or None for no cap.")
    _require(0 <= smoothing <= 1, f"label_smoothing is {smoothing}; use a number from 0 to 1.")
    _require(
        chunk is None or (type(chunk) is int and chunk > 0),
        f"chunk_tokens is {chunk!r}; use a positive integer, or None to derive it.",
    )


def router_loss_of(pack: Routed) -> Tensor:
    """The balancing loss, after a forward of the pack with `NOT_BALANCED_BY_THE_MODEL`."""
    logits = pack.router_logits.copy()
    pack.router_logits.clear()
    return balancing_loss(logits, pack.router.chosen, pack.micro_batches)


def with_router_logits(outputs: ModelOutput, logits: Sequence[Tensor] | None) -> ModelOutput:
    return type(outputs)(**dict(outputs) | {"router_logits": logits})


def balancing_loss(logits: Sequence[Tensor], chosen: int, parts: MicroBatches) -> Tensor:
    """The Switch Transformer's loss of each micro-batch, averaged by their targets. Each layer chooses `chosen`."""
    counts = parts.counts.float()
    if not logits:
        return counts.new_zeros(())
    if any(each.shape != (counts.shape[1], logits[0].shape[-1]) for each in logits):
        raise Fallback((Switch.REGROUP,), "the router logits do not have one row for each position")
    probabilities = torch.stack([each.to(counts.device) for each in logits]).softmax(-1)
    choices = probabilities.topk(chosen).indices.transpose(0, 1).flatten(1)
    routed = counts.new_zeros(probabilities.shape[1:]).scatter_add_(1, choices, counts.new_ones(()).expand_as(choices))
    with autocast(counts.device, None):
        means = counts / (counts.sum(1, keepdim=True) * len(logits))
        losses = ((means @ routed) * (means @ probabilities.sum(0, dtype=torch.float32))).sum(1) * routed.shape[1]
    return (losses * parts.targets).sum() / parts.targets.sum().clamp(min=1)
