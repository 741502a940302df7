"""Saved-tensor hooks that send a checkpointed layer's inputs to a store, and fetch them one layer ahead in backward."""

import os
import shutil
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..utils.system import has_own_allocator, host_available
from .files import default_folder, is_ram_backed
from .store import LEDGER, SHARE_OF_HOST, Parcel, Store, Streams

SMALLEST_WORTH_MOVING = 2 << 20  # "auto" leaves smaller tensors alone
_SMALLEST = 1 << 10


@dataclass(frozen=True)
class Destination:
    """A store and what to tell the user about it; without a store, why there is none."""

    store: Store | None
    text: str
    folder: str | None = None


def choose_store(
    offload: str,
    folder: str | os.PathLike[str] | None,
    device: torch.device,
    on_failure: Callable[[str], None],
    on_slowdown: Callable[[str], None],
) -> Destination:
    if offload == "off":
        return Destination(None, "offload='off'")
    folder = os.fspath(folder or default_folder())
    separate = has_own_allocator(device)
    if separate and getattr(torch.get_device_module(device).get_device_properties(device), "is_integrated", False):
        separate = False
    if offload != "disk" and separate:
        return Destination(Store(LEDGER.limit(), folder, Streams, on_slowdown, on_failure), "to pinned host memory")
    if offload == "host":
        return Destination(None, f"the {device.type} already uses the host's memory; use offload='disk'")
    if is_ram_backed(folder):
        return Destination(None, f"{folder} is kept in RAM, so it would save nothing; set offload_dir to a real disk")
    return Destination(Store(0, folder, None, on_slowdown, on_failure), "to disk", folder)


def room_for_offload() -> tuple[int, int]:
    """The bytes that this machine's host memory and temporary folder could each take."""
    folder = default_folder()
    return int(host_available() * SHARE_OF_HOST), 0 if is_ram_backed(folder) else shutil.disk_usage(folder).free


class Offloader:
    def __init__(self, store: Store, smallest: int = _SMALLEST) -> None:
        self.store, self.smallest = store, smallest
        self.bytes_moved = 0
        self._latest: list[weakref.ref[_Saved]] = []

    def hooks(self, inputs: Sequence[Any]) -> torch.autograd.graph.saved_tensors_hooks:
        """For one layer's call. Inputs that take no gradient, such as a mask, are shared by all layers and stay."""
        earlier, own = self._latest, []
        wanted = {id(x) for index, x in enumerate(inputs) if type(x) is Tensor and (x.requires_grad or index == 0)}

        def pack(tensor: Tensor) -> Any:
            parcel = self._put(tensor) if id(tensor) in wanted else None
            if parcel is None:
                return tensor.detach()
            saved = _Saved(parcel, tensor, earlier)
            own.append(weakref.ref(saved))
            self._latest = own
            return saved

        return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)

    def _put(self, tensor: Tensor) -> Parcel | None:
        if tensor.layout != torch.strided or tensor.nbytes < self.smallest:
            return None
        # The stretch of storage that the tensor covers, so that any strides come back as they were.
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        data = tensor.detach().as_strided((span,), (1,)).view(torch.uint8)
        parcel = self.store.put(data)
        if parcel is not None:
            self.bytes_moved += len(data)
        return parcel


class _Saved:
    def __init__(self, parcel: Parcel, tensor: Tensor, earlier: "list[weakref.ref[_Saved]]") -> None:
        self.parcel, self.earlier = parcel, earlier
        self.dtype, self.shape, self.stride = tensor.dtype, tensor.shape, tensor.stride()


def _unpack(saved: Tensor | _Saved) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    saved.parcel.prefetch()
    for reference in saved.earlier:
        if (earlier := reference()) is not None:
            earlier.parcel.prefetch()
    return saved.parcel.get().view(saved.dtype).as_strided(saved.shape, saved.stride)
