"""Telling which embedded positions are the same token, when a multimodal wrapper calls its language model.

Equal values are not enough, as a shared token sends its whole gradient to one of its copies. That is right only if the
copies are one function of the parameters. So it takes the wrapper's own code, called with token ids.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..utils import compat
from ..utils.walk import all_modules


@dataclass(frozen=True)
class OuterCall:
    ids: Tensor
    has_media: bool  # such as pixels, whose features stand at some positions


class Wrapper:
    """Watches the innermost model of transformers that holds the backbone, and is not that itself."""

    def __init__(self, model: nn.Module, backbone: nn.Module | None) -> None:
        models = [each for each in all_modules(model) if isinstance(each, PreTrainedModel) and each is not backbone]
        holders = [each for each in models if any(inner is backbone for inner in each.modules())]
        self.module = holders[-1] if holders and getattr(holders[-1].config, "sub_configs", None) else None
        self.call: OuterCall | None = None  # while it runs

    @contextmanager
    def watched(self) -> Iterator[None]:
        if self.module is None:
            yield
            return
        entering = self.module.register_forward_pre_hook(self._enter, with_kwargs=True)
        with entering, self.module.register_forward_hook(self._leave, always_call=True):
            yield

    def _enter(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        ids = args[0] if args else kwargs.get("input_ids")
        tensors = [each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        is_plain = kwargs.get("inputs_embeds") is None and not any(each.requires_grad for each in tensors)
        has_media = any(each.is_floating_point() or each.dtype == torch.uint8 for each in tensors)
        self.call = OuterCall(ids, has_media) if is_plain and isinstance(ids, Tensor) else None

    def _leave(self, *_: object) -> None:
        self.call = None


def fingerprints(embeddings: Tensor) -> Tensor:
    """A hash of the bits of each position's embedding. Takes (batch, positions, width)."""
    bits = embeddings.detach().contiguous().view(torch.int16 if embeddings.itemsize == 2 else torch.int32)
    weights = torch.arange(bits.shape[-1], device=bits.device, dtype=torch.int32) * 1_640_531_526 + 1_013_904_223
    hashes = (bits * weights).sum(-1)
    # Features that do not differ from place to place, as behind a projection of zeros, say nothing of their image.
    is_flat = (hashes == hashes.roll(-1, 1)) & (hashes == hashes.roll(-2, 1))
    return hashes + is_flat * torch.arange(len(hashes), device=hashes.device)[:, None]
