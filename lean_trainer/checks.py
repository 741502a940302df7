"""Shared by the small trial runs that decide what is safe on a model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from .models import input_vocab
from .swap import fork_rng, swap, swap_item

_STATISTICS = 1 << 16  # a larger buffer is a table, which training does not update


@contextmanager
def trial(module: nn.Module, device: torch.device, training: bool = False) -> Iterator[None]:
    """Run `module` in the given mode, leaving its mode, its running statistics and the random state as they were."""
    with ExitStack() as stack:
        stack.enter_context(fork_rng(device))
        for inner in module.modules():
            if inner.training != training:
                stack.enter_context(swap(inner, "training", training))
            for name, buffer in inner._buffers.items() if training else ():
                if type(buffer) is Tensor and buffer.numel() <= _STATISTICS:
                    stack.enter_context(swap_item(inner._buffers, name, buffer.clone()))
        yield


class Rebuilds:
    """Notices and undoes a model's rebuilding itself for an input, as BigBird does for a short one."""

    def __init__(self, model: nn.Module) -> None:
        self.happened = False
        self._before = [
            (module, dict(module._modules), {name: value for name, value in vars(module).items() if type(value) is str})
            for module in model.modules()
            if module._modules
        ]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if any(module._modules != children for module, children, _ in self._before):
            self.happened = True
            for module, children, settings in self._before:
                module._modules.update(children)
                vars(module).update(settings)


def trial_ids(model: nn.Module, count: int) -> Tensor:
    """Ordinary token ids: special ones gather at the two ends of a vocabulary."""
    vocab = input_vocab(model) or 2
    return torch.randint(vocab // 4, vocab * 3 // 4 + 1, (count,), generator=torch.Generator().manual_seed(0))


def difference(got: Tensor, expected: Tensor) -> float:
    """The worst position's error, relative to how much the positions differ from each other. Takes (tokens, width)."""
    if got.shape != expected.shape:
        return float("inf")
    got, expected = got.float(), expected.float()
    spread = (expected - expected.mean(0)).norm(dim=1).mean()
    return ((got - expected).norm(dim=1).max() / spread).nan_to_num(float("inf")).item()


def tolerances(dtype: torch.dtype) -> tuple[float, float]:
    """Bounds on `difference` between runs of the same shape, and between runs whose shapes round differently."""
    if dtype.itemsize < 4 or torch.get_float32_matmul_precision() != "highest":
        return 4e-3, 0.15
    return 2e-4, 2e-4
