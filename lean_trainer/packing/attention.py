"""Attention over a layout, through transformers' own extension points.

transformers finds a model's mask builder and attention function by the name in its config. While a layout runs, the
config names ours. They hold no state: the builder returns a `LayoutMask`, and any other call goes to the original.

On a GPU attention is one variable-length call a layer. The reference is a loop over blocks that calls the model's own
attention function, so softcaps and sinks need no code here.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..core import Branch, Layout, Record
from ..ops.attention import Block, cpu_attention, dense_attention
from ..ops.varlen import choose_kernel, varlen_attention
from ..utils import compat
from ..utils.model import configs, find_backbone, text_config
from ..utils.patch import swap_shared
from ..utils.precision import autocast, compute_dtype
from .layout import shape_of
from .masks import LayoutMask

_PREFIX = "lean_trainer_"
_running: ContextVar[tuple[Layout, Record] | None] = ContextVar("layout", default=None)
_BLOCK_QUERIES = {"cpu": 192}  # elsewhere, enough work for one launch
_EXTRAS = ("softcap", "s_aux", "position_bias")


def running_layout() -> Layout | None:
    return (_running.get() or (None,))[0]


class LayoutAttention:
    def __init__(self, model: nn.Module) -> None:
        self.implementation = str(compat.attention_name(text_config(model))).removeprefix(_PREFIX)
        backbone = find_backbone(model)
        names = self.implementation, _PREFIX + self.implementation
        # A multimodal wrapper may build the masks from its own config.
        candidates = [*configs(model if backbone is None else backbone), *list(configs(model))[:1]]
        self.configs = [config for config in candidates if compat.attention_name(config) in names]

    @property
    def is_native(self) -> bool:
        """Whether the model's attention has a variable-length path of its own."""
        return "flash" in self.implementation

    @property
    def is_available(self) -> bool:
        return self.is_native or self.implementation in ("sdpa", "eager")

    def inputs(self, layout: Layout) -> dict[str, Any]:
        """What the model needs beside the token ids and their positions."""
        if self.is_native:
            return variable_lengths(layout)
        # Given a mask, the model does not search the positions for the starts of sequences.
        return {"attention_mask": np.ones((1, layout.tokens), np.int64)}

    @contextmanager
    def redirected(self) -> Iterator[None]:
        """To stay entered until backward is over: a checkpointed layer attends again there."""
        name = _PREFIX + self.implementation
        functions = (ALL_ATTENTION_FUNCTIONS, _attend), (ALL_MASK_ATTENTION_FUNCTIONS, _build_mask)
        with ExitStack() as stack:
            for registry, function in () if self.is_native else functions:
                ours = partial(function, self.implementation)
                stack.enter_context(swap_shared(compat.process_wide(registry), name, ours))
            for config in () if self.is_native else self.configs:
                stack.enter_context(swap_shared(vars(config), compat.ATTENTION_NAME, name))
            yield

    @contextmanager
    def running(self, layout: Layout, record: Record) -> Iterator[None]:
        """The forwards inside this context run on `layout`."""
        token = _running.set((layout, record))
        try:
            with self.redirected():
                yield
        finally:
            _running.reset(token)


def variable_lengths(layout: Layout) -> dict[str, Any]:
    bounds, longest = np.array([0, *(branch.stop for branch in layout.branches)], np.int32), shape_of(layout).longest
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def _build_mask(implementation: str, /, **kwargs: Any) -> Any:
    build, running = ALL_MASK_ATTENTION_FUNCTIONS[implementation], _running.get()
    if running is None:
        return build(**kwargs)
    if kwargs.get("mask_function") is causal_mask_function:
        return LayoutMask(*running)
    # Whatever is laid over a sliding window forbids the skip.
    window, is_chunked = kwargs.get("local_size"), getattr(kwargs.get("config"), "attention_chunk_size", None)
    if window and kwargs.get("allow_is_causal_skip") and not is_chunked:
        return LayoutMask(*running, window if window < shape_of(running[0]).longest else None)

    def own_mask(branch: Branch) -> Tensor | None:
        sizes = dict.fromkeys(("q_length", "kv_length"), branch.stop - branch.start)
        offsets = dict.fromkeys(("q_offset", "kv_offset"), branch.start)
        return build(**kwargs | sizes | offsets | {"attention_mask": None})

    return LayoutMask(*running, own_masks=own_mask)


def _attend(
    implementation: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, /, *args: Any, **kwargs: Any
) -> tuple[Tensor, Any]:
    own = _eager_attention(module) if implementation == "eager" else ALL_ATTENTION_FUNCTIONS[implementation]
    mask = args[0] if args else kwargs.get("attention_mask")
    if not isinstance(mask, LayoutMask):
        return own(module, query, key, value, *args, **kwargs)
    args, kwargs = args[1:], {name: each for name, each in kwargs.items() if name != "attention_mask"}
    causal = getattr(module, "is_causal", True) and kwargs.get("is_causal") is not False
    plain = causal and not args and all(kwargs.get(name) is None for name in _EXTRAS)
    if implementation == "sdpa" and plain and mask.own_masks is None:
        scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
        return _plain_attention(query, key, value, mask, scale, kwargs.get("dropout") or 0.0), None

    def attend(query: Tensor, key: Tensor, value: Tensor, block_mask: Tensor | None) -> Tensor:
        if block_mask is None and implementation == "eager" and mask.own_masks is None:
            block_mask = query.new_full((1, 1, query.shape[2], key.shape[2]), torch.finfo(query.dtype).min).triu_(1)
        return own(module, query, key, value, block_mask, *args, **kwargs)[0]

    mask.record.note("attention", "a loop, as this model's attention has code or masks of its own")
    device, size = query.device, _BLOCK_QUERIES.get(query.device.type, 2048)
    whole = 2 * size if implementation == "eager" else math.inf
    blocks = mask.blocks(device, size, whole) if mask.own_masks is None else mask.sequence_blocks(device)
    return _loop(attend, query, key, value, blocks), None


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, mask: LayoutMask, scale: float, p: float) -> Tensor:
    """Softmax attention and nothing else. Takes (1, heads, tokens, width), and returns the heads third."""
    device, dtype = query.device, compute_dtype(query.device, query.dtype)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    with autocast(device, None):
        if query.is_cuda:
            queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
            is_uneven = "keys and values differ in size" if key.shape != value.shape else None
            kernel = is_uneven or choose_kernel(queries, keys, scale, mask.window, p)
            if not isinstance(kernel, str):
                mask.record.note("attention", f"one {kernel.name} call a layer")
                return varlen_attention(queries, keys, values, mask.spans(device), kernel)[None]
            mask.record.note("attention", f"a loop, as {kernel}")
        blocks = mask.blocks(device, _BLOCK_QUERIES.get(device.type, 2048), math.inf)
        if query.is_cpu and not p and key.shape == value.shape:
            return cpu_attention(query, key, value, blocks, scale)
        return _loop(
            lambda q, k, v, m: dense_attention(q, k, v, m, scale, p).transpose(1, 2), query, key, value, blocks
        )


def _loop(attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, blocks: list[Block]) -> Tensor:
    """A block that gathers its keys is checkpointed, so that neither their copy nor its mask is kept."""

    def gathering(block: Block, rows: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend(rows, block.select(key), block.select(value), block.mask and block.mask(rows.dtype))

    sizes = [block.queries.stop - block.queries.start for block in blocks]
    # Split in (1, tokens, heads, width) order, the projections' own, so that backward joins them in that layout.
    parts = zip(*(tensor.transpose(1, 2).split(sizes, dim=1) for tensor in (query, key, value)), strict=True)
    outputs = []
    for block, part in zip(blocks, parts, strict=True):
        rows, own_key, own_value = (tensor.transpose(1, 2) for tensor in part)
        if block.keys is None:
            outputs.append(attend(rows, own_key, own_value, block.mask and block.mask(rows.dtype)))
        elif torch.is_grad_enabled():
            outputs.append(checkpoint(gathering, block, rows, key, value, use_reentrant=False))
        else:
            outputs.append(gathering(block, rows, key, value))
    return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs, dim=1)


def _eager_attention(module: nn.Module) -> Callable[..., Any]:
    """Each modelling file has its own, which it hands to the registry as the default."""
    forwards = (inspect.unwrap(vars(kind)["forward"]) for kind in type(module).__mro__ if "forward" in vars(kind))
    return next(filter(None, (forward.__globals__.get("eager_attention_forward") for forward in forwards)))


def describe_attention(record: Record) -> str:
    """How attention ran, for the plan. On a CPU there is nothing to choose, and so nothing to say."""
    ways = record.noted("attention")
    return f"; attention is {', and for some layers '.join(ways)}" if ways else ""
