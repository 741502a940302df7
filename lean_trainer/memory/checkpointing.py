"""Checkpointing chosen layers with torch's non-reentrant `checkpoint`, optionally offloading what it saves.

With offload, a layer leaves nothing on the device between its forward and its backward, so activation memory does
not grow with depth. The price is a second forward pass of each layer.
"""

import math
import os
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ..config import OFFLOAD_CHOICES, check_choice
from ..utils import compat
from ..utils.model import feeds_prefix_through_cache, without_peft
from ..utils.patch import swap
from ..utils.system import HeapWatch
from .offload.hooks import SMALLEST_WORTH_MOVING, Offloader, choose_store


def refuses_checkpointing(model: nn.Module) -> bool:
    return not getattr(without_peft(model), "supports_gradient_checkpointing", True) or feeds_prefix_through_cache(
        model
    )


class Layers:
    """A model's checkpointable layers, in order."""

    def __init__(self, model: nn.Module) -> None:
        self.flagged: list[Any] = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
        self.all = [module for module in self.flagged if isinstance(module, GradientCheckpointingLayer)]
        self.obstacle = None
        if feeds_prefix_through_cache(model):
            self.obstacle = "checkpointing would drop the tuned prefix"
        elif not self.all or not getattr(without_peft(model), "supports_gradient_checkpointing", True):
            self.obstacle = f"{type(without_peft(model)).__name__} cannot checkpoint layer by layer"

    def enabled(self) -> tuple[int, ...]:
        """The layers on which checkpointing has been switched on."""
        return tuple(index for index, layer in enumerate(self.all) if layer.gradient_checkpointing)

    def options(self) -> dict[str, Any]:
        """The arguments for `checkpoint` that it was switched on with."""
        functions = (getattr(layer, compat.CHECKPOINT_FUNCTION, None) for layer in self.all)
        return dict(getattr(next(functions, None), "keywords", {}))

    @contextmanager
    def checkpointed(
        self,
        indices: Collection[int],
        offloader: Offloader | None = None,
        ceiling: float = math.inf,
        around: Callable[[int], Any] = nullcontext,
    ) -> Iterator[None]:
        """Checkpoint exactly these layers, each of whose runs is inside the context `around(index)`.

        `ceiling` is the most resident memory that a run on a CPU may hold.
        """
        options = self.options() | {"use_reentrant": False}
        watch = HeapWatch(ceiling) if indices else None
        with ExitStack() as stack:
            if offloader is not None:
                stack.callback(offloader.store.settle)
            for index, layer in enumerate(self.all):
                last = index == len(self.all) - 1  # its backward comes at once
                stack.enter_context(swap(layer, "gradient_checkpointing", index in indices))
                function = _Checkpoint(options, None if last else offloader, watch, partial(around, index))
                stack.enter_context(swap(layer, compat.CHECKPOINT_FUNCTION, function))
                if watch is not None and ceiling < math.inf and index not in indices:
                    stack.enter_context(layer.register_forward_hook(watch))
            for module in self.flagged if indices else ():
                if not isinstance(module, GradientCheckpointingLayer):  # they turn the key-value cache off
                    stack.enter_context(swap(module, "gradient_checkpointing", True))
                    stack.enter_context(swap(module, compat.CHECKPOINT_FUNCTION, _Checkpoint(options, None, watch)))
            yield


@dataclass
class _Checkpoint:
    keywords: dict[str, Any]
    offloader: Offloader | None
    watch: HeapWatch | None
    around: Callable[[], Any] = nullcontext

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        versions = [compat.version(tensor) for tensor in tensors] if self.offloader else None
        watch = self.watch if tensors and tensors[0].is_cpu else None

        def run(*args: Any, **kwargs: Any) -> Any:
            if watch is not None:
                watch()
            with self.around():
                return function(*args, **kwargs)

        offloading = self.offloader is not None and torch.is_grad_enabled()
        with self.offloader.hooks(args) if self.offloader and offloading else nullcontext():
            output = checkpoint(run, *args, **self.keywords, **kwargs)
        if offloading and versions != [
            compat.version(tensor) for tensor in tensors
        ]:  # hooks bypass autograd's own check
            raise RuntimeError("A checkpointed layer changed its input in place. Train it without checkpointing.")
        return output


@contextmanager
def offloaded_checkpointing(
    model: nn.Module, *, offload: str = "auto", offload_dir: str | os.PathLike[str] | None = None
) -> Iterator[None]:
    """Checkpoint the model's layers and move what that saves off the device, for a hand-written loop.

    Run forward and backward inside the context, with the model in train mode. If checkpointing is already switched
    on for some layers, those are the ones used; otherwise all are. The model is as it was afterwards.

    Args:
        offload: "host", "disk", "off", or "auto" for the store that suits the device, used for large tensors only.
        offload_dir: the folder for "disk".
    """
    check_choice("offload", offload, OFFLOAD_CHOICES)
    layers = Layers(model)
    if layers.obstacle:
        warnings.warn(f"{layers.obstacle}, so it runs without checkpointing or offload.", stacklevel=3)
        yield
        return

    def warn(reason: str) -> None:
        warnings.warn(f"offload: {reason}. The result is the same.", stacklevel=2)

    device = next((p.device for layer in layers.all for p in layer.parameters() if not p.is_meta), torch.device("cpu"))
    destination = choose_store(offload, offload_dir, device, warn, warn)
    offloader = None
    if destination.store is not None:
        offloader = (
            Offloader(destination.store, SMALLEST_WORTH_MOVING) if offload == "auto" else Offloader(destination.store)
        )
    elif offload != "off":
        warn(destination.text)
    with layers.checkpointed(layers.enabled() or range(len(layers.all)), offloader):
        yield
