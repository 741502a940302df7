"""Attention over a layout, through transformers' own extension points.

transformers finds a model's mask builder and attention function by the name in its config. While a layout runs, the
config names ours. They hold no state: the builder returns a `LayoutMask`, and any other call goes to the original.

`backends.py` computes it. Some of its ways run the model's own attention function, so softcaps and sinks need no code
here. Under flash-attn, a layout that shares nothing takes the model's own variable-length path.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import compat
from ..core import Layout, MixerWay, Shape
from ..modules.parts import configs, find_backbone, text_config
from ..plan import listed
from ..saving import Counts, Record, Sample
from ..utils.patch import swap, swap_shared
from .backends import LONGEST_WHOLE, AttentionCall, AttentionWay, attention, flash_arguments
from .layout import shape_of
from .masks import NAME_PREFIX, LayoutMask
from .mixers import Mixers

# What a layer hands to its attention function beside the tensors and the mask.
Arguments = tuple[object, ...]
Keywords = dict[str, Any]

_EXTRAS = ("softcap", "s_aux", "position_bias")


class Running(NamedTuple):
    """The layout of the forward that is under way."""

    layout: Layout
    record: Record
    attention: "LayoutAttention"

    def again(self) -> AbstractContextManager[None]:
        """For a layer that is recomputed in backward."""
        return self.attention.running(self.layout, self.record)


_running: ContextVar[Running | None] = ContextVar("layout", default=None)


def running() -> Running | None:
    return _running.get()


class LayoutAttention:
    """Everything in a model that looks along the sequence: its attention, and its mixers, which take these `ways`."""

    def __init__(self, model: nn.Module, ways: Mapping[type, MixerWay] | None = None) -> None:
        self.implementation = str(compat.attention_name(text_config(model))).removeprefix(NAME_PREFIX)
        backbone = find_backbone(model)
        names = self.implementation, NAME_PREFIX + self.implementation
        # A multimodal wrapper may build the masks from its own config.
        candidates = [*configs(model if backbone is None else backbone), *list(configs(model))[:1]]
        self.configs = [config for config in candidates if compat.attention_name(config) in names]
        self.mixers = Mixers(model if backbone is None else backbone, {} if ways is None else ways)
        self.slides = any(isinstance(getattr(config, "sliding_window", None), int) for config in self.configs)

    @property
    def is_native(self) -> bool:
        """Whether the model's attention has a variable-length path of its own."""
        return "flash" in self.implementation

    @property
    def is_available(self) -> bool:
        return self.is_native or self.implementation in ("sdpa", "eager")

    def longest_without_layout(self, device: torch.device) -> float:
        """Longer sequences would take quadratic memory without a layout, even with no padding."""
        if device.type == "cuda" and self.implementation == "sdpa":
            return 0  # torch's choice of kernel is quadratic on some cards
        if not self.is_native and (self.slides or self.implementation == "eager"):
            return LONGEST_WHOLE
        return math.inf

    def shape_of(self, layout: Layout, device: torch.device, logits: int = 0) -> Shape:
        shape = shape_of(layout, logits)
        if not self.mixers.all:
            return shape
        return self.mixers.priced(shape, layout.whole, device)

    def inputs(self, layout: Layout) -> dict[str, Any]:
        """What the model needs beside the token ids and their positions."""
        if _runs_natively(self.implementation, layout):
            return variable_lengths(layout)
        # Given a mask, the model does not search the positions for the starts of sequences.
        return {"attention_mask": np.ones((1, layout.tokens), np.int64)}

    @contextmanager
    def redirected(self, layout: Layout) -> Iterator[None]:
        """To stay entered until backward is over: a checkpointed layer attends again there."""
        if _runs_natively(self.implementation, layout):
            yield
            return
        name = NAME_PREFIX + self.implementation
        with ExitStack() as stack:
            for registry, function in (ALL_ATTENTION_FUNCTIONS, _attend), (ALL_MASK_ATTENTION_FUNCTIONS, _build_mask):
                ours = partial(function, self.implementation)
                stack.enter_context(swap_shared(compat.process_wide(registry), name, ours))
            for config in self.configs:
                stack.enter_context(swap_shared(vars(config), compat.ATTENTION_NAME, name))
            yield

    @contextmanager
    def running(self, layout: Layout, record: Record) -> Iterator[None]:
        """The forwards inside this context run on `layout`."""
        token = _running.set(Running(layout, record, self))
        try:
            with self.redirected(layout), ExitStack() as stack:
                if self.mixers.all:
                    stack.enter_context(self.mixers.installed(layout, record))
                yield
        finally:
            _running.reset(token)


def _runs_natively(implementation: str, layout: Layout) -> bool:
    return "flash" in implementation and not layout.shares


def variable_lengths(layout: Layout) -> dict[str, Any]:
    bounds = np.array([0, *(branch.stop for branch in layout.branches)], np.int32)
    return flash_arguments(bounds, bounds, layout.longest, layout.longest)


def _build_mask(implementation: str, /, **kwargs: Any) -> Any:
    build, now = ALL_MASK_ATTENTION_FUNCTIONS[implementation], running()
    if now is None or _runs_natively(implementation, now.layout):
        return build(**kwargs)
    mask = LayoutMask(now.layout, now.record)
    # flash-attn reads no mask. Each layer hands it the window.
    if "flash" in implementation or kwargs.get("mask_function") is causal_mask_function:
        return mask
    # Whatever is laid over a sliding window forbids the skip.
    window, is_chunked = kwargs.get("local_size"), getattr(kwargs.get("config"), "attention_chunk_size", None)
    if window and kwargs.get("allow_is_causal_skip") and not is_chunked:
        return mask.within(window)
    return replace(mask, own_mask=partial(_own_mask, build, kwargs))


def _own_mask(build: Callable[..., Tensor], given: dict[str, Any], queries: Tensor, keys: Tensor) -> Tensor:
    """The model's own rule for the flat sequence, built only for these runs of it."""
    queries, keys = queries.to(given["device"]), keys.to(given["device"])

    def rule(run: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return given["mask_function"](run * 0, head, queries[run, query], keys[run, key])

    sizes = {"batch_size": len(queries), "q_length": queries.shape[1], "kv_length": keys.shape[1]}
    whole = {"q_offset": 0, "kv_offset": 0, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return build(**given | sizes | whole | {"mask_function": rule, "attention_mask": None})


def _attend(
    implementation: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    /,
    *args: object,
    **kwargs: object,
) -> tuple[Tensor, Any]:
    mask = args[0] if args else kwargs.get("attention_mask")
    if not isinstance(mask, LayoutMask):
        return _stock_attention(implementation, module, query, key, value, *args, **kwargs)
    args, kwargs = args[1:], {name: each for name, each in kwargs.items() if name != "attention_mask"}
    if (past := mask.layout.past) is not None:
        key = past.tap((module, "key"), key[0].transpose(0, 1)).transpose(0, 1)[None]
        value = past.tap((module, "value"), value[0].transpose(0, 1)).transpose(0, 1)[None]
    attend = partial(_attend_on_layout, implementation, module, mask, args, kwargs)
    if mask.record.samples is not None and "flash" not in implementation:
        whole = partial(_attend_at_once, implementation, module, mask, args, kwargs)
        mask.record.samples[mask, key.shape] = Sample(attend, whole, (query.detach(), key.detach(), value.detach()))
    return attend(query, key, value), None


def _attend_at_once(
    implementation: str, module: nn.Module, mask: LayoutMask, args: Arguments, kwargs: Keywords, *operands: Tensor
) -> Tensor:
    """The reference for the audit: the model's own function on all the tokens, under one dense mask."""
    dense = mask.dense(operands[0].device, operands[0].dtype)
    return _stock_attention(implementation, module, *operands, dense, *args, **kwargs)[0]


def _attend_on_layout(
    implementation: str, module: nn.Module, mask: LayoutMask, args: Arguments, kwargs: Keywords, *operands: Tensor
) -> Tensor:
    query, key, value = operands
    is_flash, is_eager = "flash" in implementation, implementation == "eager"
    window = kwargs.get("sliding_window") if is_flash else None
    causal = getattr(module, "is_causal", True) and kwargs.get("is_causal") is not False
    plain = causal and not args and all(kwargs.get(name) is None for name in _EXTRAS)
    if plain and not is_eager and mask.own_mask is None and isinstance(window, int | None):
        scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
        return attention(
            AttentionCall(
                query, key, value, mask.within(window), AttentionWay(None, scale, kwargs.get("dropout") or 0.0)
            )
        )

    def own(*tensors: Tensor | None, **bounds: object) -> Tensor:
        return _stock_attention(implementation, module, *tensors, *args, **kwargs | bounds)[0]

    return attention(
        AttentionCall(query, key, value, mask, AttentionWay(own, holds_scores=is_eager, is_flash=is_flash))
    )


def _stock_attention(implementation: str, module: nn.Module, /, *args: object, **kwargs: object) -> tuple[Tensor, Any]:
    if implementation == "eager":
        return _eager_attention(type(module))(module, *args, **kwargs)
    with ExitStack() as stack:
        if "flash" in implementation:  # it loads the kernel that the config names
            stack.enter_context(swap(module.config, compat.ATTENTION_NAME, implementation))
        return ALL_ATTENTION_FUNCTIONS[implementation](module, *args, **kwargs)


def _eager_attention(module_type: type) -> Callable[..., Any]:
    """Each modelling file has its own, which it hands to the registry as the default."""
    forwards = (inspect.unwrap(vars(kind)["forward"]) for kind in module_type.__mro__ if "forward" in vars(kind))
    return next(filter(None, (forward.__globals__.get("eager_attention_forward") for forward in forwards)))


def describe_attention(counts: Counts) -> str:
    """How attention and the mixers ran, for the plan. Of plain attention on a CPU there is nothing to say."""
    text = ""
    if counts.attention:
        text += f"; attention is {', and for some layers '.join(sorted(counts.attention))}"
    if counts.mixers:
        text += f"; the mixers {listed(counts.mixers)}"
    return text
