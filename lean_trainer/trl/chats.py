"""Labelling TRL's conversations as `tokenize_dataset` does, where one rendering by TRL would lose some of the data.

That is so for rows with reasoning or tools, and under `assistant_only_loss` on a template without marks. Every other
row keeps the tokens that TRL gave it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

import torch

from ..core import IGNORE
from ..data.cells import UnusableRowError
from ..data.collators import CollatorWrapper
from ..data.formats import Chat
from ..data.labeller import chat_sequences
from ..data.messages import has_parts, is_conversation, read_messages, read_tools
from ..data.sources import without_filler
from ..data.template import Processor, Template, common_length, remembered
from ..data.tokens import Tokens

Row = Mapping[str, Any]
ANSWERS = "completion", "chosen", "rejected"
COLUMNS = "messages", "prompt", *ANSWERS, "tools", "chat_template_kwargs"
_CONTEXT = 4  # tokens, by which a place in one rendering is found in another


@dataclass(frozen=True)
class Labeller:
    processor: Processor
    features: object  # of the dataset, if it has any

    def is_needed(self, row: Row) -> bool:
        conversations = [row[name] for name in COLUMNS if is_conversation(row.get(name))]
        try:
            messages = [message for each in conversations for message in read_messages(each)]
        except ValueError:  # it has media or forms of its own, which only its template may know
            return False
        return bool(messages) and (bool(row.get("tools")) or any(each.reasoning or each.calls for each in messages))

    def sequences(self, row: Row, answer: str, learns_prompt: bool = False) -> list[Tokens]:
        """`answer` names the column that follows the prompt, if the row has one."""
        row = without_filler({name: row[name] for name in COLUMNS if name in row}, self.features)
        if is_conversation(row.get("prompt")) and answer in row:
            prompt = read_messages(row["prompt"])
            if not learns_prompt:
                prompt = [replace(each, is_learnt=False) for each in prompt]
            messages = prompt + read_messages(row[answer])
        elif is_conversation(row.get("messages")):
            messages = read_messages(row["messages"])
        else:
            raise ValueError("assistant_only_loss=True needs conversations, as `messages` or as `prompt`.")
        if not any(message.is_learnt for message in messages):
            return []
        template = remembered(Template(self.processor, row.get("chat_template_kwargs") or {}))
        return chat_sequences(Chat(messages, read_tools(row.get("tools"))), template)

    def supervised(self, row: Row, learns_prompt: bool, learns_all: bool) -> dict[str, list[list[int]]]:
        """`SFTTrainer`'s columns, with a list for each sequence."""
        sequences = self.sequences(row, "completion", learns_prompt)
        learnt = _with_every_role(sequences) if learns_all else [list(map(bool, each.is_learnt)) for each in sequences]
        labels = [
            [token if is_learnt else IGNORE for token, is_learnt in zip(each.ids, flags, strict=True)]
            for each, flags in zip(sequences, learnt, strict=True)
        ]
        return {"input_ids": [each.ids.tolist() for each in sequences], "labels": labels}

    def preferred(self, row: Row) -> dict[str, list[int]]:
        """The columns of `DPOTrainer` or `KTOTrainer`."""
        names = [name for name in ANSWERS if f"{name}_ids" in row]
        columns = {f"{name}_ids": row[f"{name}_ids"] for name in ("prompt", *names)}
        if self.is_needed(row):
            for name in names:
                sequences = self.sequences(row, name)
                if len(sequences) != 1:
                    raise UnusableRowError(
                        f"The chat template cannot show all the turns of a `{name}` answer in one sequence. "
                        "Move all but its last turn into `prompt`."
                    )
                start = sequences[0].is_learnt.index(True)
                ids = sequences[0].ids.tolist()
                columns |= {"prompt_ids": ids[:start], f"{name}_ids": ids[start:]}
        return columns


def _with_every_role(sequences: Sequence[Tokens]) -> list[list[bool]]:
    """Learn each message once. A later sequence repeats the earlier answers, and those have lost their reasoning."""
    learnt = [[True] * len(each.ids) for each in sequences[:1]]
    for before, own in pairwise(sequences):
        ending = before.ids[-_CONTEXT:]
        at = _find(ending, own.ids[: own.is_learnt.index(True)], common_length(before.ids, own.ids))
        start = own.is_learnt.index(True) if at is None else at + len(ending)
        learnt.append([place >= start for place in range(len(own.ids))])
    return learnt


def _find(part: Sequence[int], whole: Sequence[int], start: int) -> int | None:
    places = (at for at in range(start, len(whole)) if whole[at] == part[0])
    return next((at for at in places if whole[at : at + len(part)] == part), None)


class AnswersOnly(CollatorWrapper):
    """Masks all but the assistant's turns in the batches of TRL's collator for images.

    The turns are labelled in the conversation without its images, and then found among the batch's tokens.
    """

    def __init__(self, collator: Callable[[Any], Any], labeller: Labeller) -> None:
        super().__init__(collator)
        self.labeller = labeller

    def __call__(self, rows: list[Row]) -> Any:
        texts = [{name: _without_media(value) for name, value in row.items() if name in COLUMNS} for row in rows]
        batch = self.data_collator(rows)
        learnt = torch.zeros_like(batch["labels"], dtype=torch.bool)
        for index, row in enumerate(texts):
            ids = batch["input_ids"][index][batch["attention_mask"][index] != 0].tolist()
            for start, stop in self._spans(self.labeller.sequences(row, "completion", learns_prompt=True), ids):
                learnt[index, start:stop] = True
        batch["labels"] = batch["labels"].masked_fill(~learnt, IGNORE)
        return batch

    def _spans(self, sequences: Sequence[Tokens], ids: list[int]) -> list[tuple[int, int]]:
        spans, is_cut = [(0, 0)], len(ids) == self.data_collator.max_length
        for header, answer in (each for sequence in sequences for each in _turns(sequence)):
            at = _find(header + answer, ids, spans[-1][1])
            if at is None and is_cut:
                last = range(max(spans[-1][1], len(ids) - len(header + answer)), len(ids) - len(header))
                at = next((at for at in last if ids[at:] == (header + answer)[: len(ids) - at]), len(ids))
            if at is None:
                raise ValueError(
                    "With images, the chat template changes or leaves out some of an answer, such as its reasoning. "
                    "Give each answer a row of its own, or use a template with {% generation %} marks."
                )
            spans.append((at + len(header), at + len(header + answer)))
        return spans


def _turns(sequence: Tokens) -> list[tuple[list[int], list[int]]]:
    """The last token of each turn's header, and the turn's own tokens."""
    pairs = zip(sequence.ids, sequence.is_learnt, strict=True)
    runs = [[token for token, _ in run] for _, run in groupby(pairs, itemgetter(1))]
    return [(given[-1:], answer) for given, answer in zip(runs[::2], runs[1::2], strict=False)]


def _without_media(value: Any) -> Any:
    if not is_conversation(value):
        return value
    return [
        {**message, "content": [part for part in message["content"] if part.get("type") == "text"] or "."}
        if has_parts(message.get("content"))
        else message
        for message in value
    ]
