"""Telling which embedded positions are the same token, when a multimodal wrapper calls its language model.

Equal values are not enough, as a shared token sends its whole gradient to one of its copies. That is right only if the
copies are one function of the parameters. So it takes the wrapper's own code, called with token ids, and features
that tell the images apart, which those behind a projector of zeros do not.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..utils import compat
from ..utils.model import placeholder_tokens
from ..utils.walk import all_modules


@dataclass(frozen=True)
class OuterCall:
    ids: Tensor
    media: list[Tensor]  # such as pixels, with one row for each image or patch
    placeholders: set[int]  # the ids at which their features stand


class Wrapper:
    """Watches the innermost model of transformers that holds the backbone, and is not that itself."""

    def __init__(self, model: nn.Module, backbone: nn.Module | None) -> None:
        models = [each for each in all_modules(model) if isinstance(each, PreTrainedModel) and each is not backbone]
        holders = [each for each in models if any(inner is backbone for inner in each.modules())]
        self.module = holders[-1] if holders and getattr(holders[-1].config, "sub_configs", None) else None
        self.placeholders = set() if self.module is None else placeholder_tokens(self.module)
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
        media = [each for each in tensors if (each.is_floating_point() or each.dtype == torch.uint8) and each.numel()]
        self.call = OuterCall(ids, media, self.placeholders) if is_plain and isinstance(ids, Tensor) else None

    def _leave(self, *_: object) -> None:
        self.call = None


def fingerprints(values: Tensor) -> Tensor:
    """A hash of the bits along the last dimension."""
    bits = values.detach().contiguous().view({1: torch.uint8, 2: torch.int16}.get(values.itemsize, torch.int32))
    weights = torch.arange(bits.shape[-1], device=bits.device, dtype=torch.int32) * 1_640_531_526 + 1_013_904_223
    return (bits * weights).sum(-1)


def told_apart(features: np.ndarray, is_placeholder: np.ndarray, media: Sequence[np.ndarray]) -> np.ndarray:
    """The fingerprints of the embeddings, made to differ between rows where they repeat more than the media do."""
    if not is_placeholder.any():  # so the features may stand anywhere
        is_placeholder = np.ones_like(is_placeholder)
    elif _distinct_share(features[is_placeholder]) >= max(map(_distinct_share, media)):
        return features
    return features + is_placeholder * np.arange(len(features))[:, None]


def _distinct_share(hashes: np.ndarray) -> float:
    return len(np.unique(hashes)) / hashes.size
