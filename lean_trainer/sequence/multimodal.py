"""What a multimodal wrapper hands to its language model: dense masks, and embeddings in place of token ids.

The same token
    Telling which embedded positions are the same token, when a multimodal wrapper calls its language model. Equal
    values are not enough, as a shared token sends its whole gradient to one of its copies. That is right only if the
    copies are one function of the parameters. So it takes the wrapper's own code, called with token ids, and features
    that tell the images apart, which those behind a projector of zeros do not.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import compat
from ..core import Layout
from ..modules.parts import placeholder_tokens
from ..saving import Record
from .layout import indices_on
from .masks import LayoutMask

_OF_TEXT = ("input_ids", "attention_mask", "position_ids", "labels", "num_items_in_batch")


def spans_of(mask: Tensor) -> Tensor:
    """For each query, the first and the last key that it sees, and how many. Takes (batch, 1, width, width)."""
    visible = (mask if mask.dtype == torch.bool else mask == 0)[:, 0].view(torch.uint8)
    last = mask.shape[-1] - 1 - visible.flip(-1).argmax(-1)
    return torch.stack([visible.argmax(-1), last, visible.sum(-1)])


@dataclass(frozen=True)
class BuiltMask:
    """`reach` says, for each position, how far back and how far ahead it sees, and how many keys in all."""

    mask: Tensor
    reach: np.ndarray
    is_causal: bool  # on the real positions it is plainly causal, perhaps within a `window`
    window: int | None
    has_holes: bool  # some query skips a key between two that it sees

    @staticmethod
    def read(mask: Tensor, spans: np.ndarray, real: np.ndarray) -> "BuiltMask":
        columns = np.arange(real.shape[1])
        back, ahead, count = columns - spans[0], spans[1] - columns, spans[2]
        depths = columns - real.argmax(1)[:, None]
        has_holes = bool((count != back + ahead + 1)[real].any())
        farthest = int(back[real].max())
        is_causal = not has_holes and not ahead[real].any() and (back == np.minimum(depths, farthest))[real].all()
        window = farthest + 1 if farthest < depths[real].max() else None
        return BuiltMask(mask, np.stack([back, ahead]), bool(is_causal), window, has_holes)

    def on(self, layout: Layout, record: Record, sources: Tensor) -> LayoutMask:
        """`sources` are the flat tokens' places in the padded batch."""
        if self.is_causal:
            return LayoutMask(layout, record).within(self.window)
        built, width = self.mask, self.mask.shape[-1]
        sources, depths = sources.to(built.device), indices_on(layout, built.device)["depths"]

        def select(queries: Tensor, keys: Tensor) -> Tensor:
            queries, keys = queries.to(built.device)[:, :, None], keys.to(built.device)[:, None]
            rows, columns = sources[queries] // width, sources[queries] % width
            return built[rows, 0, columns, (columns + depths[keys] - depths[queries]).clamp(0, width - 1)][:, None]

        return LayoutMask(layout, record, own_mask=select, follows_paths=True)


@dataclass(frozen=True)
class OuterCall:
    ids: Tensor
    media: list[Tensor]  # such as pixels, with one row for each image or patch
    placeholders: set[int]  # the ids at which their features stand
    named: dict[str, Any]  # all of its arguments


def on_ids_alone(named: dict[str, Any]) -> dict[str, Any]:
    """A call of the language model without the tensors that the wrapper has made for it."""
    return {name: None if isinstance(value, Tensor | dict | list) else value for name, value in named.items()}


def as_text(outer: OuterCall, named: dict[str, Any]) -> dict[str, Any] | None:
    """The language model's call on the wrapper's token ids, if they are only text. This waits for the device."""
    mask, positions = outer.named.get("attention_mask"), named.get("position_ids")
    if outer.media or (mask is not None and getattr(mask, "shape", None) != outer.ids.shape):
        return None
    others = [each for name, each in outer.named.items() if isinstance(each, Tensor) and name not in _OF_TEXT]
    signs = [each.any() for each in others]  # of an image, as in the types of the tokens
    signs += [(outer.ids == each).any() for each in outer.placeholders]
    if positions is not None and positions.ndim == 3:  # text has the same positions along every axis
        signs.append((positions != positions[:1]).any())
        positions = positions[0]
    if signs and torch.stack([each.to(outer.ids.device) for each in signs]).any():
        return None
    return on_ids_alone(named) | {"input_ids": outer.ids, "attention_mask": mask, "position_ids": positions}


class Wrapper:
    """Watches the innermost model of transformers that holds the backbone, and is not that itself."""

    def __init__(self, model: nn.Module, backbone: nn.Module | None) -> None:
        models = [each for each in model.modules() if isinstance(each, PreTrainedModel) and each is not backbone]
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
        self.call = OuterCall(ids, media, self.placeholders, kwargs) if is_plain and isinstance(ids, Tensor) else None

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
