"""A fingerprint of a model's frozen weights that survives another device's rounding, and says which weights differ.

Each weight is reduced to its norm and to one product `u @ weight @ v` with fixed vectors. Those are summed over the
layers, so there are two numbers for each kind of weight.
"""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from ..utils import compat
from ..utils.nf4 import NF4Stack
from ..utils.patch import is_offloaded
from ..utils.quantised import dense_weight, is_quantised
from ..utils.streamed import holding, streamer_of
from .merge import is_adapted, whole, without_wrapper

_BLOCK = 1 << 20  # elements that are widened at a time
_BOUND, _BOUND_IF_QUANTISED = 2e-5, 1e-3
Fingerprint = dict[str, str]  # for each kind of weight, its product and its norm


@torch.no_grad()
def fingerprint(base: nn.Module, dtype: torch.dtype) -> Fingerprint:
    """Of the values in `dtype`. It leaves out the kinds of which any trains. Sharded ranks call this together."""
    sums: dict[str, list[Tensor]] = defaultdict(list)
    trained, streamer = set(), streamer_of(base)
    for name, weight, trains in _weights(base, ""):
        if trains:
            trained.add(_kind(name))
            continue
        for block in _sketches(name, weight, dtype):
            sums[_kind(name)].append(block)
            if streamer is not None and not re.search(r"\.\d+\.", name):  # the embeddings or the head
                streamer.drop_pages()
    return {kind: _text(blocks) for kind, blocks in sums.items() if kind not in trained}


@torch.no_grad()
def digest(tensors: Mapping[str, Tensor]) -> str:
    """The same two numbers for a whole adapter. Its names do not count, as PEFT converts some."""
    return _text([block for tensor in tensors.values() for block in _sketches("", tensor, torch.float32)])


def differs(got: str | None, expected: str, is_quantised: bool = False) -> bool:
    if got is None:
        return True
    (product, norm), (other_product, other_norm) = (map(float, text.split()) for text in (got, expected))
    gap = max(abs(product - other_product), abs(norm - other_norm))
    return gap > (_BOUND_IF_QUANTISED if is_quantised else _BOUND) * other_norm


def _kind(name: str) -> str:
    return re.sub(r"\.\d+(?=\.)", ".*", name)


def _text(blocks: Iterable[Tensor]) -> str:
    pairs = [block.tolist() for block in blocks]
    product, squares = sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)
    return f"{product:.9g} {math.sqrt(squares):.9g}"


def _sketches(name: str, weight: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """For each block of rows, the product and the sum of squares."""
    if not weight.numel() or not weight.is_floating_point():
        return
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    width = weight.shape[-1] if weight.ndim else 1
    right = torch.randn(width, generator=generator, device="cpu")
    for matrix in map(weight.__getitem__, range(len(weight))) if weight.ndim > 2 else [weight]:  # expert by expert
        rows = matrix.reshape(-1, width)
        left = torch.randn(len(rows), generator=generator, device="cpu").to(rows.device)
        step = max(1, _BLOCK // width)
        for part, block in zip(left.split(step), rows.split(step), strict=True):
            block = block.to(dtype).float().nan_to_num(0, 0, 0)
            products = (block * right.to(block.device)).sum(1)  # a matmul could round to TF32
            yield torch.stack([(products * part).sum(), block.square().sum()])


def _weights(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor, bool]]:
    """Each dense or dequantised weight without its adapter, under its plain name, and whether it trains."""
    while is_adapted(module := without_wrapper(module)):
        module = module.get_submodule("base_layer")
    dequantised = dense_weight(module)
    with align_module_device(module, "cpu") if is_offloaded(module) else nullcontext():
        for name, weight in compat.own_parameters(module).items():
            if isinstance(weight, NF4Stack):
                yield prefix + name, weight, False
            elif weight is not None and not is_quantised(weight):
                yield prefix + name, whole(weight), weight.requires_grad
            elif weight is not None and dequantised is not None:
                yield prefix + name, dequantised(), False
    for name, child in compat.own_children(module).items():
        if child is not None:
            with holding(child):
                yield from _weights(child, f"{prefix}{name}.")
