"""Tallying collated rows, and saying in words why they have no labels."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..loss.targets import IGNORE
from ..packing.sequences import has_token_labels

_SHOWN_TOKENS = 48


@dataclass
class Tally:
    shifts: bool
    rows: int = 0
    empty: int = 0
    first_only: int = 0  # empty rows that do have a label at position 0
    lengths: set[int] = field(default_factory=set)  # of the empty rows
    example: tuple[int, Tensor, Tensor] | None = None  # an empty row: its index, ids and labels

    def add(self, batch: Any, indices: list[int] | None = None) -> bool:
        """False if the batch has no labels per token."""
        if not has_token_labels(batch):
            return False
        labels = batch["labels"].cpu()
        ids, mask = (x.cpu() if _like(x := batch.get(key), labels) else None for key in ("input_ids", "attention_mask"))
        real = torch.ones_like(labels, dtype=torch.bool) if mask is None else mask != 0
        used = labels != IGNORE
        learns = (
            batch["shift_labels"].cpu() != IGNORE if "shift_labels" in batch else used[:, int(self.shifts) :]
        ).any(1)
        for row in (~learns).nonzero()[:, 0].tolist():
            index = indices[row] if indices and len(indices) == len(labels) else self.rows + row
            self.first_only += bool(used[row, 0])
            self.lengths.add(int(real[row].sum()))
            if ids is not None and (self.example is None or index < self.example[0]):
                self.example = index, ids[row][real[row]], labels[row][real[row]]
        self.rows, self.empty = self.rows + len(labels), self.empty + int((~learns).sum())
        return True

    def cause(self, labelled_before_collation: bool) -> str:
        if self.first_only * 2 > self.empty:
            return "Only position 0 has a label, and nothing predicts position 0. Label the answer's tokens, unshifted."
        if labelled_before_collation:
            return (
                "The rows have labels before collation, so the collator masks them. Check its response template, "
                "and any truncation that it does."
            )
        if len(self.lengths) == 1 and self.empty > 1:
            return (
                f"Every such row is exactly {min(self.lengths)} tokens long: truncation probably removed the answers. "
                "Raise max_length."
            )
        return (
            "Their labels are all -100: the preprocessing or the collator masks every token, as when a response "
            "template is not found or truncation removed the answers."
        )

    def show(self, tokenizer: PreTrainedTokenizerBase) -> str:
        if self.example is None:
            return ""
        index, ids, labels = self.example
        pairs = list(zip(ids.tolist(), labels.tolist(), strict=True))
        parts = [pairs] if len(pairs) <= 2 * _SHOWN_TOKENS else [pairs[:_SHOWN_TOKENS], pairs[-_SHOWN_TOKENS:]]
        text = printable(" ... ".join(_bracketed(part, tokenizer) for part in parts))
        return f"\nRow {index} (masked {'text' if hasattr(tokenizer, 'decode') else 'token ids'} in brackets): {text}"


def printable(text: str) -> str:
    """The text with its line breaks and control characters spelt out, so that it cannot steer a terminal or a log."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _like(tensor: Tensor, labels: Tensor) -> bool:
    return isinstance(tensor, Tensor) and tensor.shape == labels.shape


def _bracketed(pairs: list[tuple[int, int]], tokenizer: PreTrainedTokenizerBase) -> str:
    text = ""
    for masked, run in itertools.groupby(pairs, key=lambda pair: pair[1] == IGNORE):
        ids = [token for token, _ in run]
        words = tokenizer.decode(ids) if hasattr(tokenizer, "decode") else " ".join(map(str, ids))
        text += f"[{words}]" if masked else words
    return text
