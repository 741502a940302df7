"""The rows of a run: reading them, holding some out, and the questions that the model answers before and after."""

import hashlib
import json
import os
import random
import statistics
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from transformers import Trainer

from ..core import IGNORE
from ..data.collators import flatten
from ..data.files import kind_of
from ..data.formats import Choice
from ..data.labeller import PIECE, RowLabeller
from ..data.tokenize import Account, tokenize
from .options import Options

if TYPE_CHECKING:
    from datasets import Dataset

_MOST_HELD_OUT = 500
_SHORT_ANSWER = 32  # tokens, at the median
_SCORED, SHOWN = 100, 3  # questions
_LONGEST_SHOWN = 64  # tokens of an answer
_TOKENS_IN_A_BATCH = 4096


def shop_orders(count: int = 480) -> Iterator[dict[str, str]]:
    choose = random.Random(0).choice
    things = ["lamps", "chairs", "kettles", "notebooks", "blankets", "mugs", "umbrellas", "baskets"]
    colours, towns = ["red", "green", "blue", "white", "black"], ["Lyon", "Osaka", "Porto", "Leeds", "Quito", "Accra"]
    forms = [
        "Please send {count} {colour} {item} to {town}.",
        "Our shop in {town} has run out of {item}. We need {count} more, in {colour}.",
        "Could I have {count} {item}? They should be {colour}, and go to our {town} office.",
    ]
    for _ in range(count):
        order = {"item": choose(things), "colour": choose(colours), "count": choose(range(2, 40))}
        order["town"] = choose(towns)
        yield {"prompt": choose(forms).format(**order), "completion": json.dumps(order)}


class Tally:
    """Counts over a tokenized dataset. Equal rows have equal `keys`, and so do pairs with one chosen answer."""

    def __init__(self, dataset: "Dataset", has_pairs: bool) -> None:
        self.keys: list[bytes] = []
        self.tokens = self.targets = self.longest = 0
        self.digest = hashlib.sha256()
        for row in dataset.with_format("numpy"):
            sequences = flatten([row])
            self.keys.append(hashlib.sha256(sequences[0 if has_pairs else -1]["input_ids"].tobytes()).digest()[:8])
            for sequence in sequences:
                self.tokens += len(sequence["labels"])
                self.targets += int((sequence["labels"][1:] != IGNORE).sum())
                self.longest = max(self.longest, len(sequence["labels"]))
                self.digest.update(sequence["input_ids"].tobytes() + sequence["labels"].tobytes())


class Rows:
    """`positions` is the most tokens that the model can hold, if it has a limit."""

    def __init__(self, options: Options, tokenizer: Any, positions: int | None, seed: int) -> None:
        limit = options.max_length or positions
        if positions and limit and limit > positions:
            raise ValueError(f"--max_length is {limit:,}, but the model holds only {positions:,} tokens.")
        choice, text_length = Choice(options.chosen_columns()), options.max_length or min(PIECE, positions or PIECE)
        labeller = RowLabeller(tokenizer, options.template_options(), choice, limit, text_length, takes_pairs=True)
        self.train, account = _read(options.dataset, options, labeller)
        self.has_pairs, self.is_text = "pair" in account.kinds, account.kinds == {"text"}
        self.system, self.positions = account.system or None, positions
        self.stops = [] if account.template is None else account.template.stop_tokens()
        self.tally = Tally(self.train, self.has_pairs)
        if options.eval_dataset:
            self.held_out, other = _read(options.eval_dataset, options, labeller)
            if ("pair" in other.kinds) != self.has_pairs:
                raise ValueError("Only one of --dataset and --eval_dataset holds preference pairs.")
            self.tally.digest.update(Tally(self.held_out, self.has_pairs).digest.digest())
        else:
            self._hold_out(options.eval_fraction, seed)

    def _hold_out(self, fraction: float | None, seed: int) -> None:
        """A row's copies stay on its side, or the evaluation would be on rows that were trained."""
        keys = self.tally.keys
        distinct = sorted(set(keys))
        count = min(len(distinct) // 10, _MOST_HELD_OUT) if fraction is None else int(fraction * len(distinct))
        chosen = set(random.Random(seed).sample(distinct, count))
        is_held = np.array([key in chosen for key in keys])
        self.held_out = self.train.select(np.flatnonzero(is_held)) if count else None
        self.train = self.train.select(np.flatnonzero(~is_held))


def _read(names: Sequence[str] | None, options: Options, labeller: RowLabeller) -> tuple["Dataset", Account]:
    source: Any = list(map(Path, names)) if names else list(shop_orders())
    if names and len(names) == 1 and not os.path.exists(source[0].expanduser()) and kind_of(source[0]) is None:
        source = _from_the_hub(names[0], options.split)
    dataset, account = tokenize(source, labeller, options.skip_bad_rows)
    for message in account.findings():
        warnings.warn(message, stacklevel=1)
    return dataset, account


def _from_the_hub(name: str, split: str) -> "Dataset":
    from datasets import load_dataset

    try:
        return load_dataset(name, split=split)
    except OSError as error:
        raise ValueError(f"{name} is no file or folder here, and the Hub did not give it: {error}") from None


class Question(NamedTuple):
    prompt: list[int]
    answer: list[int]  # through its stop token


@dataclass(frozen=True)
class Quiz:
    """The last answers of held-out rows. Short ones are scored, and of long ones only a few are shown."""

    questions: list[Question]
    is_scored: bool
    stops: list[int]
    positions: int | None

    @staticmethod
    def of(rows: Rows) -> "Quiz":
        chosen = () if rows.held_out is None else rows.held_out.take(min(_SCORED, len(rows.held_out)))
        questions = [_question(flatten([row])[0 if rows.has_pairs else -1]) for row in chosen]
        is_short = bool(questions) and statistics.median(len(each.answer) for each in questions) <= _SHORT_ANSWER
        is_scored = is_short and not rows.is_text
        return Quiz(questions if is_scored else questions[:SHOWN], is_scored, rows.stops, rows.positions)

    def answers(self, trainer: Trainer) -> list[str]:
        """By greedy decoding, in batches that are padded on the left. Near the model's limit, each row goes alone."""
        longest = max((len(each.prompt) for each in self.questions), default=1)
        size = max(1, _TOKENS_IN_A_BATCH // longest)
        if self.positions and longest + self._room(self.questions) > self.positions:
            size = 1
        batches = [self.questions[start : start + size] for start in range(0, len(self.questions), size)]
        return [text.strip() for batch in batches for text in self._generate(trainer, batch)]

    def _room(self, batch: Sequence[Question]) -> int:
        if not self.is_scored:
            return _LONGEST_SHOWN
        return max(len(each.answer) for each in batch) + 8

    def _generate(self, trainer: Trainer, batch: Sequence[Question]) -> list[str]:
        tokenizer = trainer.processing_class
        inputs = tokenizer.pad({"input_ids": [each.prompt for each in batch]}, padding_side="left", return_tensors="pt")
        width, room = inputs["input_ids"].shape[1], self._room(batch)
        with torch.no_grad(), trainer.accelerator.autocast():
            output = trainer.model.eval().generate(
                **inputs.to(trainer.args.device),
                max_new_tokens=min(room, self.positions - width) if self.positions else room,
                do_sample=False,
                repetition_penalty=1.0,
                eos_token_id=[each for each in (*self.stops, tokenizer.eos_token_id) if each is not None],
                pad_token_id=tokenizer.pad_token_id,
            )
        return tokenizer.batch_decode(output[:, width:], skip_special_tokens=True)

    def expected(self, tokenizer: Any) -> list[str]:
        return [tokenizer.decode(each.answer, skip_special_tokens=True).strip() for each in self.questions]


def _question(sequence: dict[str, list[int]]) -> Question:
    """A plain text is to be continued from its first tokens."""
    ids, is_given = sequence["input_ids"], np.array(sequence["labels"]) == IGNORE
    stop = int(np.flatnonzero(~is_given)[-1]) + 1
    start = int(np.flatnonzero(is_given[:stop]).max(initial=-1)) + 1 or min(_SHORT_ANSWER, stop // 2)
    return Question(ids[:start], ids[start:stop])
