"""Weights that FSDP2, ZeRO-3 or tensor parallelism has split between the ranks: how to see them, and to read them.

The engines do the sharding and the gathering. A fused layer reads its weights during its own call, when they are there.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..utils.patch import swap_item

FSDP, ZERO_3, TENSOR_PARALLELISM = "FSDP", "ZeRO-3", "tensor parallelism"
PACKED = "lean_trainer_packed"  # of a module whose 4-bit weights lie in a form that an engine can shard


def is_shard(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"


def is_partitioned(tensor: object) -> bool:
    """Whether it is one of ZeRO-3's parameters, which is empty except while its module runs."""
    return hasattr(tensor, "ds_id")


def is_under_zero3(module: nn.Module) -> bool:
    return hasattr(module, "ds_external_parameters")


def sharding_of(model: nn.Module) -> str | None:
    """What has split this model's weights between the ranks, if anything has."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    for parameter in model.parameters():
        if is_partitioned(parameter):
            return ZERO_3
        if is_shard(parameter):
            return TENSOR_PARALLELISM if (getattr(model, "tp_size", None) or 1) > 1 else FSDP
    return None


def has_packed_weights(model: nn.Module) -> bool:
    return any(PACKED in vars(module) for module in model.modules())


def reshard(model: nn.Module) -> None:
    """After a forward without a backward, such as a probe's, FSDP still holds some of the gathered parameters.

    After one that has failed, ZeRO-3 would gather every weight at which anyone looks.
    """
    for module in model.modules():
        if callable(release := getattr(module, "reshard", None)):
            release()
        if getattr(table := compat.own_parameters(module), compat.ZERO_IN_FORWARD, False):
            setattr(table, compat.ZERO_IN_FORWARD, False)


def is_plain_parameter(weight: object) -> bool:
    """Whether it is a dense `nn.Parameter` while its module runs."""
    return type(weight) is nn.Parameter or is_shard(weight)


def whole_shape(tensor: Tensor) -> torch.Size:
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))


def local_part(tensor: Any) -> Tensor:
    """This rank's part of a tensor that FSDP or tensor parallelism may have split."""
    if is_shard(tensor):
        return tensor.to_local()
    return tensor


def write_own_part(tensor: Any, values: Tensor) -> None:
    """Every rank has all the `values`, so nothing is sent."""
    if is_shard(tensor):
        distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
        values = distribute(values, tensor.device_mesh, tensor.placements, src_data_rank=None)
    tensor.copy_(values.to(tensor.device))


def gathered(tensor: Any) -> Tensor:
    """All of a tensor that may be sharded. All ranks call this together."""
    if is_partitioned(tensor):
        with sys.modules["deepspeed"].zero.GatheredParameters([tensor]):
            return tensor.detach().clone()
    if is_shard(tensor):  # FSDP may have offloaded it to the host
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return tensor.detach()


def _library_of(hook: Callable[..., object]) -> str:
    return getattr(hook, "__module__", None) or ""


def is_deepspeeds(function: Callable[..., object]) -> bool:
    return _library_of(function).startswith("deepspeed.")


def is_of_tensor_parallelism(function: Callable[..., object]) -> bool:
    return _library_of(function).endswith(".tensor_parallel")


def loading_option(model: nn.Module, name: str) -> Any:
    """A field of the `DistributedConfig` with which the model was loaded, or None."""
    return getattr(getattr(getattr(model, "config", None), "distributed_config", None), name, None)


@contextmanager
def unsharded(part: nn.Module) -> Iterator[None]:
    """Give a part of a model whole copies of its weights, and hide it from the engine. All ranks call this together."""
    with ExitStack() as stack:
        for module in part.modules():
            table = compat.own_parameters(module)
            for name, weight in list(table.items()):
                if is_shard(weight) or is_partitioned(weight):
                    stack.enter_context(swap_item(table, name, nn.Parameter(gathered(weight), weight.requires_grad)))
            for hooks in compat.forward_hooks(module):
                for key, hook in list(hooks.items()):
                    if _library_of(hook).startswith(("deepspeed.", "torch.distributed.fsdp.")):
                        stack.enter_context(swap_item(hooks, key, _no_hook))
            if (packed := vars(module).pop(PACKED, None)) is not None:
                stack.callback(vars(module).__setitem__, PACKED, packed)
                stack.enter_context(packed.unpacked())
        yield


def _no_hook(*_: object) -> None:
    pass


def is_skippable(hook: Callable[..., object]) -> bool:
    """Whether a hook only gathers its module's weights for ZeRO-3, as `gathering_inner_weights` can do instead."""
    return hook is _no_hook or is_deepspeeds(hook)


@contextmanager
def gathering_inner_weights(modules: Iterable[Any]) -> Iterator[None]:
    """Have ZeRO-3 gather all the weights inside each module for its call, since a fused module calls no child."""
    zero: Any = sys.modules["deepspeed.runtime.zero.partition_parameters"]
    with ExitStack() as stack:
        for module in modules:
            known = {id(weight) for _, weight in module.ds_external_parameters()}
            known.update(map(id, module.parameters(recurse=False)))
            for weight in module.parameters():
                if is_partitioned(weight) and id(weight) not in known:
                    zero.register_external_parameter(module, weight)
                    stack.callback(zero.unregister_external_parameter, module, weight)
        yield


class _TraceKeeper:
    """A hook before the model's forward, which has ZeRO-3 record its trace again when that no longer holds.

    ZeRO-3 prefetches by a trace of the weights that each module has gathered, and raises if one then asks for others.
    Fusing a module changes those, and so does a trial, which undoes what ZeRO-3 has discovered in it.
    """

    def __init__(self) -> None:
        self.gathered: list[tuple[int, int]] = []

    def __call__(self, model: Any, args: object) -> None:
        modules: Iterable[Any] = filter(is_under_zero3, model.modules())
        gathered = [(id(module), id(weight)) for module in modules for _, weight in module.ds_external_parameters()]
        if gathered != self.gathered:
            for hook in filter(is_deepspeeds, compat.pre_hooks(model).values()):
                compat.forget_zero3_trace(hook)
        self.gathered = gathered


def keep_zero3_trace_true(model: nn.Module) -> None:
    """The hook stays as long as ZeRO-3's own, since the trace outlives the step that has recorded it."""
    has_one = any(isinstance(hook, _TraceKeeper) for hook in compat.pre_hooks(model).values())
    if not has_one and sharding_of(model) == ZERO_3:
        model.register_forward_pre_hook(_TraceKeeper(), prepend=True)
