"""Attention over rows packed end to end, run one row at a time.

The model's own mask builder and attention function run on each row as if it were alone, so sliding windows, softcaps
and sinks need no code here, and the cost is the sum of the rows' squares rather than the square of their sum.

transformers finds both functions by the name in the model's config. Ours are entered in its two registries under a
private name for the length of one piece, and only this model's config points to them.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..models import configs, text_config
from ..swap import swap, swap_item
from .short_rows import causal_attention, is_short

_NAME = "lean_trainer_rows"


@dataclass
class _RowMasks:
    """Stands where the model expects its mask. A model that computes with its mask fails on this, in the probe."""

    by_length: dict[int, Tensor | None]


class RowAttention:
    def __init__(self, model: nn.Module) -> None:
        self.implementation = str(getattr(text_config(model), "_attn_implementation", None))
        self.configs = [config for config in configs(model) if config._attn_implementation == self.implementation]
        self.runs: list[tuple[int, int]] = []

    @property
    def is_native(self) -> bool:
        """Whether the model's attention has a variable-length path of its own."""
        return "flash" in self.implementation

    @property
    def is_available(self) -> bool:
        return self.is_native or self.implementation in ("sdpa", "eager")

    def inputs(self, lengths: Sequence[int]) -> dict[str, Any]:
        """What the model needs beside the token ids and their positions."""
        if self.is_native:
            return self.variable_lengths(lengths)
        # Given a mask, the model does not search the positions for row starts.
        return {"attention_mask": torch.ones(1, sum(lengths), dtype=torch.long)}

    @staticmethod
    def variable_lengths(lengths: Sequence[int]) -> dict[str, Any]:
        bounds, longest = torch.tensor([0, *lengths]).cumsum(0).int(), max(lengths)
        return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}

    @contextmanager
    def installed(self, lengths: Sequence[int]) -> Iterator[None]:
        """To stay entered until backward is over: a checkpointed layer attends again there."""
        self.runs = [(length, len(list(same))) for length, same in groupby(lengths)]
        with ExitStack() as stack:
            if not self.is_native:
                stack.enter_context(swap_item(ALL_ATTENTION_FUNCTIONS, _NAME, self._attend))
                stack.enter_context(swap_item(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, _NAME, self._mask))
                for config in self.configs:
                    stack.enter_context(swap(config, "_attn_implementation_internal", _NAME))
            yield

    def _mask(self, **kwargs: Any) -> _RowMasks:
        build = ALL_MASK_ATTENTION_FUNCTIONS[self.implementation]
        alone = kwargs | {"attention_mask": None}
        return _RowMasks({n: build(**alone | {"q_length": n, "kv_length": n}) for n, _ in self.runs})

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        attend = _eager_attention(module) if self.implementation == "eager" else _sdpa
        sizes = [length * rows for length, rows in self.runs]
        # Split in (1, tokens, heads, width) order, the projections' own, so that backward joins them in that layout.
        parts = zip(*(tensor.transpose(1, 2).split(sizes, dim=1) for tensor in (query, key, value)), strict=True)
        outputs = []
        for (length, rows), operands in zip(self.runs, parts, strict=True):
            batch = (tensor.reshape(rows, length, *tensor.shape[2:]).transpose(1, 2) for tensor in operands)
            output = attend(module, *batch, attention_mask.by_length[length], *args, **kwargs)[0]
            outputs.append(output.reshape(1, rows * length, *output.shape[2:]))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)), None


def _sdpa(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, *args: Any, **kwargs: Any) -> Any:
    causal = getattr(module, "is_causal", True) and kwargs.get("is_causal") is not False
    plain = mask is None and not args and not kwargs.get("dropout") and kwargs.get("position_bias") is None
    if causal and plain and is_short(query, key, value):
        return causal_attention(query, key, value, kwargs.get("scaling")), None
    return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, mask, *args, **kwargs)


def _eager_attention(module: nn.Module) -> Callable[..., Any]:
    """Each modelling file has its own, which it hands to the registry as the default."""
    return inspect.unwrap(type(module).forward).__globals__["eager_attention_forward"]
