"""Weights that FSDP2, ZeRO-3 or tensor parallelism has split between the ranks: how to see them, and to read them.

The engines do the sharding and the gathering. A fused layer reads its weights during its own call, when they are there.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

FSDP, ZERO_3, TENSOR_PARALLELISM = "FSDP", "ZeRO-3", "tensor parallelism"


def is_shard(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"


def is_partitioned(tensor: object) -> bool:
    """Whether it is one of ZeRO-3's parameters, which is empty except while its module runs."""
    return hasattr(tensor, "ds_id")


def sharding_of(model: nn.Module) -> str | None:
    """What has split this model's weights between the ranks, if anything has."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    for parameter in model.parameters():
        if is_partitioned(parameter):
            return ZERO_3
        if is_shard(parameter):
            return FSDP
    return None


def reshard(model: nn.Module) -> None:
    """After a forward without a backward, such as a probe's, FSDP still holds some of the gathered parameters."""
    for module in model.modules():
        if callable(release := getattr(module, "reshard", None)):
            release()


def gathered(tensor: Any) -> Tensor:
    """All of a tensor that may be sharded. All ranks call this together."""
    if is_partitioned(tensor):
        with sys.modules["deepspeed"].zero.GatheredParameters([tensor]):
            return tensor.detach().clone()
    if is_shard(tensor):
        return tensor.full_tensor().detach()
    return tensor.detach()
