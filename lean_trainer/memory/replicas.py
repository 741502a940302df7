"""DDP beside weights and gradients that are off the device.

DDP begins by writing the first rank's weights over the others', which would end the sharing of a mapped file, and it
keeps a copy of every gradient on the device. So it is told to ignore whatever any rank has moved off its device. Those
weights are made equal here, and their gradients are averaged one at a time, right after DDP has averaged the rest.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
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


class _Trained(str):
    """The name of a trained weight that this module, and not the user, has told DDP to ignore."""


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
    names = [name for name, each in model.named_parameters(remove_duplicate=False) if id(each) in ids]
    averaged = {name for name, each in model.named_parameters() if each.requires_grad}  # a tied weight only once
    names = [_Trained(name) if name in averaged else name for name in names]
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


def _ddp_of(model: object) -> DistributedDataParallel | None:
    outermost = islice(model.modules(), 2) if isinstance(model, nn.Module) else ()  # torch.compile may wrap it
    return next((each for each in outermost if isinstance(each, DistributedDataParallel)), None)


def in_buckets(model: object) -> list[Tensor]:
    """The trained weights of whose gradients DDP keeps a copy."""
    if (ddp := _ddp_of(model)) is None:
        return []
    named = ddp.module.named_parameters()
    return [each for name, each in named if each.requires_grad and name not in ddp.parameters_to_ignore]


@contextmanager
def averaging_hidden_gradients(model: nn.Module, accelerator: Accelerator) -> Iterator[None]:
    """Around a pack: average them at the end of each backward in which DDP averages the others."""
    ddp = _ddp_of(model)
    names = [] if ddp is None else sorted(name for name in ddp.parameters_to_ignore if isinstance(name, _Trained))
    if ddp is None or not names:
        yield
        return
    backward = _AveragingBackward(ddp, names, accelerator)
    with ExitStack() as stack:
        for weight in in_buckets(ddp):
            stack.enter_context(weight.register_post_accumulate_grad_hook(backward.require_to_be_running))
        stack.enter_context(swap(accelerator, "backward", backward))
        yield


class _AveragingBackward:
    def __init__(self, ddp: DistributedDataParallel, names: Sequence[str], accelerator: Accelerator) -> None:
        self.ddp, self.stock, self.device = ddp, accelerator.backward, accelerator.device
        self.weights = [ddp.module.get_parameter(name) for name in names]
        self.is_running = False

    def __call__(self, loss: Tensor, **options: object) -> None:
        with swap(self, "is_running", True):
            self.stock(loss, **options)
        if self.ddp.require_backward_grad_sync:
            _average_gradients(self.weights, self.device)

    def require_to_be_running(self, weight: Tensor) -> None:
        if not self.is_running:
            raise RuntimeError(
                "The gradients are off the device, where the ranks average them only after accelerator.backward. "
                "Call self.accelerator.backward(loss) in place of loss.backward(), or raise memory_budget."
            )


@torch.no_grad()
def _average_gradients(weights: Sequence[Any], device: torch.device) -> None:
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
