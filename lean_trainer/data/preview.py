"""What the model will learn from: collated sequences with the learnt tokens marked."""

import html
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, Trainer

from ..core import IGNORE
from ..modules.parts import is_causal_lm
from ..plan import counted
from ..planning.sequences import has_token_labels
from .collators import tokenizer_of
from .peek import collate, first_batches, is_indexed, loader_of, sample_batches

_SHOWN_TOKENS = 48
_COUNTED_ROWS, _COUNTED_STREAM_ROWS = 512, 64
Runs = tuple[tuple[str, bool], ...]  # stretches of text, and whether each is learnt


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


@dataclass(frozen=True, repr=False)
class Preview:
    """Some sequences, and counts over a sample of the training data. It prints as text and renders in a notebook."""

    shown: tuple[Runs, ...]
    sequences: int
    tokens: int
    targets: int
    padding: int
    at_limit: int
    limit: int
    limit_is_set: bool  # or else it is the longest length seen, where truncation shows as a pile

    def _summary(self) -> str:
        limit = "the length limit" if self.limit_is_set else "the greatest length"
        return (
            f"In {counted(self.sequences, 'sequence')}, {self.targets:,} of {self.tokens:,} tokens are targets, "
            f"{self.padding:,} more positions are padding, and {self.at_limit:,} reach {limit}, {self.limit:,}."
        )

    def __repr__(self) -> str:
        lines = [
            "".join(f"⟦{printable(text)}⟧" if learnt else printable(text) for text, learnt in runs)
            for runs in self.shown
        ]
        return "\n".join(
            ["Learnt tokens are ⟦marked⟧.", *(f"{at + 1}: {line}" for at, line in enumerate(lines)), self._summary()]
        )

    def _repr_html_(self) -> str:
        def stretch(text: str, learnt: bool) -> str:
            text = html.escape(printable(text)).replace("\\n", "\\n\n")
            if not learnt:
                return text
            return f"<mark>{text}</mark>"

        blocks = ("".join(stretch(*run) for run in runs) for runs in self.shown)
        body = "".join(f'<pre style="white-space: pre-wrap">{block}</pre><hr>' for block in blocks)
        return f"<p>Learnt tokens are <mark>marked</mark>.</p>{body}<p>{self._summary()}</p>"


def preview(trainer: Trainer, count: int, max_length: int | None) -> Preview:
    if type(count) is not int or count < 1:
        raise ValueError(f"count is {count!r}; use a positive integer.")
    size, shifts = max(trainer.args.train_batch_size, 1), is_causal_lm(trainer.model)
    with loader_of(trainer) as loader:
        if is_indexed(loader):
            batches = [batch for _, batch in sample_batches(loader, _COUNTED_ROWS, size)]
            rows = range(min(count, len(loader.dataset)))
            first = [collate(loader, rows[at : at + size]) for at in range(0, len(rows), size)]
        else:
            first = batches = first_batches(loader, -(-max(count, _COUNTED_STREAM_ROWS) // size))
    if not batches:
        raise ValueError("The training dataset is empty, so there is nothing to preview.")
    sequences = [each for batch in batches for each in _sequences(batch, shifts)]
    lengths = [len(ids) for ids, _ in sequences]
    tokenizer = tokenizer_of(trainer.processing_class, trainer.data_collator)
    limit = max_length or max(lengths)
    shown = itertools.islice((each for batch in first for each in _sequences(batch, shifts)), count)
    return Preview(
        tuple(_runs(ids, learnt, tokenizer) for ids, learnt in shown),
        len(sequences),
        sum(lengths),
        sum(int(learnt.sum()) for _, learnt in sequences),
        sum(batch["input_ids"].numel() for batch in batches) - sum(lengths),
        sum(length >= limit for length in lengths),
        limit,
        bool(max_length),
    )


def _sequences(batch: Any, shifts: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Each sequence's real tokens, and which of them are learnt."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        raise ValueError("This trainer's batches have no `input_ids`, so there are no labelled tokens to show.")
    if "shift_labels" in batch:
        learnt = (batch["shift_labels"] != IGNORE).roll(1, 1)
    elif has_token_labels(batch) and batch["labels"].shape == ids.shape:
        learnt = batch["labels"] != IGNORE
    else:
        learnt = batch.get("completion_mask", torch.zeros_like(ids)) != 0
    learnt[:, 0] &= not shifts  # nothing predicts the first position
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    real = mask != 0 if getattr(mask, "shape", None) == ids.shape else torch.ones_like(learnt)
    for row in range(len(ids)):
        kept = real[row] | learnt[row]
        is_flat = getattr(positions, "shape", None) == ids.shape
        cuts = ((positions[row][kept].diff() < 0).nonzero()[:, 0] + 1).tolist() if is_flat else []
        yield from zip(*(each[row][kept].cpu().tensor_split(cuts) for each in (ids, learnt)), strict=True)


def _runs(ids: Tensor, learnt: Tensor, tokenizer: PreTrainedTokenizerBase) -> Runs:
    runs = []
    for is_learnt, run in itertools.groupby(zip(ids.tolist(), learnt.tolist(), strict=True), key=lambda pair: pair[1]):
        tokens = [token for token, _ in run]
        runs.append(
            (tokenizer.decode(tokens) if hasattr(tokenizer, "decode") else " ".join(map(str, tokens)), is_learnt)
        )
    return tuple(runs)
