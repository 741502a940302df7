"""DDP beside weights and gradients that are off the device.

DDP begins by writing the first rank's weights over the others', which would end the sharing of a mapped file, and it
keeps a copy of every gradient on the device. So it is told to ignore whatever any rank has moved off its device. Those
weights are made equal here, and their gradients are averaged one at a time when the step's last backward has ended.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import compat
from ..core import RunContext
from ..modules.parts import streamer_of
from ..ops.tensors import wide_dtype
from ..utils.distributed import gather, is_first_rank, raise_together, world_size
from ..utils.nf4 import NF4Stack
from ..utils.patch import swap
from .gradients import ParkedGradient
from .handover import parts_of
from .movers import slice_bytes
from .parking import is_movable
from .store import Home, Tier, as_bytes, own_home


class _Hidden(str):
    """The name of a weight that this module, and not the user, has told DDP to ignore."""


@contextmanager
def hidden_from_ddp(model: nn.Module, context: RunContext) -> Iterator[None]:
    """Around the wrapping of the model. All ranks call this together."""
    keeps_frozen = parks = False
    if world_size() > 1 and not (context.engine or context.sharding):
        has_stacks = any(isinstance(each, NF4Stack) for each in model.parameters())  # DDP would dequantise them
        mine = [has_stacks or streamer_of(model) is not None, context.parking.holds_gradients]
        keeps_frozen, parks = map(any, gather(mine, context.device))
    if not (keeps_frozen or parks):
        yield
        return
    trained = sorted((each for each in model.parameters() if each.requires_grad), key=Tensor.numel)
    hidden = [each for each in trained[1:] if parks and is_movable(each)]  # DDP refuses to have none
    frozen = [each for each in model.parameters() if keeps_frozen and not each.requires_grad]
    if frozen:
        _require_equal(model, frozen, context.device)
    for weight in hidden:
        _take_first_ranks(weight, context.device)
    ids = set(map(id, (*hidden, *frozen)))
    names = [_Hidden(name) for name, each in model.named_parameters(remove_duplicate=False) if id(each) in ids]
    with swap(model, compat.DDP_IGNORES, [*getattr(model, compat.DDP_IGNORES, ()), *names]):
        yield


def _slices(home: Home, device: torch.device) -> Iterator[Home]:
    for part in as_bytes(home.tensor).split(slice_bytes(device)):
        yield home.within(part)


def _require_equal(model: nn.Module, frozen: Sequence[Tensor], device: torch.device) -> None:
    streamer, sums = streamer_of(model), []
    homes = {} if streamer is None else {home.tensor.data_ptr(): home for home in streamer.homes}
    for weight in frozen:
        checksum = 0
        for part in parts_of(weight):
            for piece in _slices(homes.get(part.data_ptr()) or Home(part, Tier.HOST), device):
                checksum = zlib.crc32(piece.tensor.cpu().numpy().data, checksum)
                piece.drop()
        sums.append(checksum)
    different = {id(weight) for weight, own in zip(frozen, gather(sums, device), strict=True) if len(set(own)) > 1}
    if name := next((name for name, each in model.named_parameters() if id(each) in different), None):
        error = ValueError(
            f"The frozen weight {name} differs between the ranks, and this model's are not copied from one to "
            "another. Load the same checkpoint on all, and call set_seed before you build or resize the model."
        )
        raise_together(error, device)


def _take_first_ranks(weight: Tensor, device: torch.device) -> None:
    for piece in _slices(own_home(weight.data) or Home(weight.data, Tier.HOST), device):
        values = piece.tensor.to(device, copy=True)
        dist.broadcast(values, 0)
        if not is_first_rank() and not values.equal(piece.tensor.to(device)):
            piece.tensor.copy_(values)
        piece.drop()


def ddp_weights(model: object) -> tuple[list[Tensor], list[Tensor]]:
    """The trained weights whose gradients DDP keeps in its buckets, and those that are hidden from it."""
    outermost = islice(model.modules(), 2) if isinstance(model, nn.Module) else ()  # torch.compile may wrap it
    wrapped = next((each for each in outermost if isinstance(each, DistributedDataParallel)), None)
    if wrapped is None:
        return [], []
    trained = {name: each for name, each in wrapped.module.named_parameters() if each.requires_grad}
    hidden = sorted(name for name in wrapped.parameters_to_ignore if isinstance(name, _Hidden))
    in_buckets: list[Tensor] = [each for name, each in trained.items() if name not in wrapped.parameters_to_ignore]
    return in_buckets, [trained[name] for name in hidden if name in trained]


@torch.no_grad()
def average_gradients(weights: Sequence[Any], device: torch.device) -> None:
    """A weight that some rank has not used counts as zeros there. All ranks call this together."""
    is_used = map(any, gather([each.grad is not None for each in weights], device))
    for weight in (each for each, used in zip(weights, is_used, strict=True) if used):
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        average(weight.grad, device)


def average(gradient: Tensor, device: torch.device) -> None:
    """In place, and in fp32 at least. All ranks call this together."""
    if isinstance(gradient, ParkedGradient):
        values = gradient.total.read(device)
    else:
        values = gradient.to(device, wide_dtype(gradient.dtype)).contiguous()
    dist.all_reduce(values.div_(world_size()))
    if isinstance(gradient, ParkedGradient):
        gradient.total.replace(values)
        gradient.total.mover.settle()
    else:
        gradient.copy_(values)
