"""A model's outputs on a few made-up tokens, by which a rebuilt or an exported model is shown to be the trained one."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers.experts import expert_forwards, outermost
from ..layers.install import installed
from ..utils import compat
from ..utils.distributed import reshard, sharding_of
from ..utils.model import input_embeddings
from ..utils.precision import autocast, narrowest_dtype, rounds_like_half
from ..utils.probing import dithered, trial, trial_ids
from ..utils.quantised import is_quantised, keep_4bit_trainable
from ..utils.streamed import streamer_of
from ..utils.system import is_machine_fault
from ..utils.walk import all_parameters

_TOKENS, _COLUMNS = 24, 8
_BOUND_IN_FP32, _BOUND_IN_HALF, _NOISE_MARGIN = 2e-3, 0.1, 10


class Outputs(NamedTuple):
    values: Tensor  # a few columns at each position
    is_rough: bool  # they were computed in half precision or on quantised weights


@torch.no_grad()
def outputs_of(model: nn.Module) -> Outputs | None:
    """None if the model does not run on token ids alone. With sharded weights, all ranks call this together."""
    embeddings, streamer, is_sharded = input_embeddings(model), streamer_of(model), bool(sharding_of(model))
    if embeddings is None:
        return None
    device = streamer.device if streamer is not None else next(embeddings.parameters()).device
    device = torch.device("cpu") if device.type == "meta" else device  # accelerate's hooks then move the inputs
    ids = trial_ids(model, _TOKENS).to(device)[None]
    # Without the instance's own forward, in which accelerate has turned autocast on.
    call: Callable[..., Any] = model if is_sharded else type(model).forward.__get__(model)
    experts = installed([] if is_sharded else expert_forwards(outermost(model)))  # PEFT's way would copy them all
    with trial(model, device), autocast(device, None), experts:
        keep_4bit_trainable(model)
        torch.default_generator.manual_seed(0)
        try:
            outputs = call(input_ids=ids, attention_mask=torch.ones_like(ids))
        except Exception as error:  # a model refuses what it does not support in any way it likes
            if is_machine_fault(error):
                raise
            return None
    if is_sharded:
        reshard(model)
    tensors = [each for each in compat.tree_leaves(outputs) if isinstance(each, Tensor)]
    result = next((each for each in tensors if each.ndim > 1), None)  # a router loss may come first
    if result is None or not result.isfinite().any():
        return None
    rows = result.reshape(-1, result.shape[-1])
    values = rows[:, :: max(1, rows.shape[-1] // _COLUMNS)].float().cpu().nan_to_num(0, 0, 0)
    is_rough = is_sharded or rounds_like_half(narrowest_dtype(model, device), device)
    return Outputs(values, is_rough or any(map(is_quantised, all_parameters(model))))


def difference_from(expected: Outputs, model: nn.Module) -> float | None:
    """How far the model's outputs are from the expected ones, or None if that is no more than rounding."""
    got = outputs_of(model)
    if got is None or got.values.shape != expected.values.shape:
        return float("inf")
    is_rough = got.is_rough or expected.is_rough
    error = _error(got.values, expected.values)
    if error <= (_BOUND_IN_HALF if is_rough else _BOUND_IN_FP32):
        return None
    with dithered(model, torch.bfloat16) if is_rough else nullcontext():
        noisy = outputs_of(model)
    return None if noisy is not None and error <= _NOISE_MARGIN * _error(noisy.values, got.values) else error


def _error(got: Tensor, expected: Tensor) -> float:
    """At the median position, since rounding may flip a choice of expert at a few."""
    size = expected.norm(dim=1).mean().clamp(min=1e-6)
    return float((got - expected).norm(dim=1).median() / size)
