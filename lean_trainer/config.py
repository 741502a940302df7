"""The one extra argument of `LeanTrainer`."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

OFFLOAD_CHOICES = ("auto", "host", "disk", "off")
_LABEL_CHECKS = ("error", "warn", "off")
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgt])(i?)b?|b|)\s*", re.IGNORECASE)


def parse_bytes(size: object, name: str = "memory_budget") -> int:
    """Bytes from a number, or from text such as "14GB" or "14G" (powers of 1000) or "14 GiB" (powers of 1024)."""
    value = size
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        value = float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < math.inf:
        raise ValueError(f"{name} is {size!r}; use a size such as '14GB' or '14 GiB', or a number of bytes.")
    return int(value)


def format_bytes(size: float) -> str:
    if abs(size) >= 2**30:
        return f"{size / 2**30:.2f} GiB"
    return f"{size / 2**20:.{0 if size >= 2**23 else 1}f} MiB"


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}.")


def _option(default: object, text: str, **metadata: object) -> Any:
    return field(default=default, metadata={"help": text, **metadata})


@dataclass(frozen=True)
class LeanConfig:
    """Which savings `LeanTrainer` may use. None of them changes the gradient, so the defaults suit most runs."""

    fused_loss: bool = _option(True, "Never build the tokens x vocabulary logits.")
    loss_chunk_tokens: int | None = _option(None, "Rows of logits per chunk; by default derived from the shapes.")
    regroup: bool = _option(True, "Regroup each global batch into packs without padding.")
    max_tokens_per_forward: int | None = _option(None, "Most tokens in a pack; a longer sequence goes alone.")
    fused_lora: bool = _option(True, "Run a base layer and its LoRA adapter as one autograd node.")
    offload: str = _option("auto", "Where checkpointed activations wait.", choices=OFFLOAD_CHOICES)
    offload_dir: str | None = _option(None, "Folder for offload to disk; by default a temporary one.")
    tile_mlp: bool = _option(True, "Run position-wise blocks in slices of a long sequence.")
    # In this order HfArgumentParser reads the flag as text.
    memory_budget: str | None | int = _option(None, "All that the run may hold, such as 14GB; by default the device.")
    label_check: str = _option("error", "What to do about data with nothing to learn.", choices=_LABEL_CHECKS)
    embedding_learning_rate: float | None = _option(None, "Learning rate for trainable embeddings and head.")
    unpad: bool = _option(True, "Drop padding inside the model's call when batches cannot be regrouped.")
    share_prefixes: bool = _option(True, "Compute once the tokens with which several sequences begin.")
    fused_layers: bool | None = _option(None, "Fuse RMS norms, gated MLPs and RoPE; by default as fused_lora.")
    audit: bool = _option(True, "Compare with the stock way on real data during the run.")
    fused_experts: bool | None = _option(
        None, "Run LoRA on stacked experts in factored form; by default as fused_lora."
    )
    stream_weights: bool = _option(True, "May keep frozen weights off the device, when the budget needs it.")
    offload_optimizer: bool = _option(
        True, "May keep optimizer state, gradients and trained weights off the device, when the budget needs it."
    )
    balance_ranks: bool = _option(True, "May deal a global batch's sequences to the ranks anew.")

    def __post_init__(self) -> None:
        for name in ("fused_layers", "fused_experts"):
            self._require(name, isinstance(getattr(self, name), bool | None), "True, False or None")
        for name in (
            "fused_loss",
            "regroup",
            "fused_lora",
            "tile_mlp",
            "unpad",
            "share_prefixes",
            "audit",
            "stream_weights",
            "offload_optimizer",
            "balance_ranks",
        ):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        for name in ("loss_chunk_tokens", "max_tokens_per_forward"):
            value = getattr(self, name)
            self._require(name, value is None or (type(value) is int and value > 0), "a positive integer or None")
        check_choice("offload", self.offload, OFFLOAD_CHOICES)
        check_choice("label_check", self.label_check, _LABEL_CHECKS)
        self._require("offload_dir", isinstance(self.offload_dir, str | os.PathLike | None), "a folder's path")
        rate = self.embedding_learning_rate
        valid = rate is None or (isinstance(rate, int | float) and not isinstance(rate, bool) and 0 <= rate < math.inf)
        self._require("embedding_learning_rate", valid, "a number that is not negative, or None")
        if self.memory_budget is not None:
            parse_bytes(self.memory_budget)

    def _require(self, name: str, condition: bool, remedy: str) -> None:
        if not condition:
            raise ValueError(f"{name} is {getattr(self, name)!r}; use {remedy}.")


def as_config(lean: LeanConfig | Mapping[str, Any] | None) -> LeanConfig:
    if lean is None or isinstance(lean, LeanConfig):
        return lean or LeanConfig()
    if not isinstance(lean, Mapping):
        raise TypeError(f"lean is {lean!r}; pass a LeanConfig, or a dict of its fields.")
    names = [each.name for each in fields(LeanConfig)]
    if unknown := [key for key in lean if key not in names]:
        raise ValueError(f"lean has no setting {unknown[0]!r}; use any of {', '.join(names)}.")
    return LeanConfig(**lean)
