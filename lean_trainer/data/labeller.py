"""One row as labelled token sequences, with all that there is to say about it."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..core import IGNORE
from .cells import UnusableRowError, is_filled, usual_name
from .files import Row
from .formats import Chat, Choice, Pair, RowReader, UnwantedRowError, as_columns
from .messages import USUAL_ROLES, read_tools
from .template import Processor, Template, check_options, check_options_of_row, remembered, think_block, unknown_option
from .tokens import TextPart, Tokens, encode, encode_pair, encode_part, join_turns, text_parts
from .turns import read_turns

PIECE = 2048  # tokens in a piece of plain text, where no length is given
Labelled = tuple[np.ndarray, np.ndarray]  # one sequence's input_ids and labels


@dataclass
class Outcome:
    """A plain text may give several of the dataset's `rows`, and a conversation one with several sequences."""

    place: str
    rows: list[list[Labelled]] = field(default_factory=list)
    kind: str = ""  # "text", "exchange" without a template, "chat" or "pair"
    fault: str = ""
    is_unwanted: bool = False  # the fault is the data's own mark
    is_cut: bool = False
    columns: Sequence[str] = ()
    unused: Sequence[str] = ()
    system: str = ""


def chat_sequences(chat: Chat, template: Template, limit: int | None = None) -> list[Tokens]:
    return join_turns(template.tokenizer, read_turns(template, chat.messages, chat.tools), limit)


class RowLabeller:
    """A conversation is cut at `max_length`, and a plain text is split at `text_length`."""

    def __init__(
        self,
        processor: Processor,
        options: Mapping[str, Any],
        choice: Choice,
        max_length: int | None,
        text_length: int | None,
        takes_pairs: bool = False,
    ) -> None:
        for length in (max_length, text_length):
            if length is not None and (type(length) is not int or length < 2):
                raise ValueError(f"max_length is {length!r}; use an integer of 2 or more, or None.")
        check_options(processor, options)
        self.processor, self.tokenizer = processor, getattr(processor, "tokenizer", processor)
        self.options, self.choice, self.max_length, self.takes_pairs = dict(options), choice, max_length, takes_pairs
        self.text_length = text_length or min(PIECE, self.tokenizer.model_max_length)
        self.tools = read_tools(self.options.pop("tools", None))
        self.has_template = bool(options.get("chat_template") or processor.chat_template)
        self.start, self.end = _framing(self.tokenizer)

    def label(self, rows: Sequence[tuple[str, Row]]) -> list[Outcome]:
        outcomes = []
        for place, row in rows:
            outcomes.append(outcome := Outcome(place, fault=row.fault))
            try:
                if not row.fault:
                    self._fill(outcome, row.value)
            except UnusableRowError as error:
                outcome.fault, outcome.is_unwanted = str(error), isinstance(error, UnwantedRowError)
            except ValueError as error:
                raise ValueError(f"{error} This is {place}.") from None
        return outcomes

    def _fill(self, outcome: Outcome, value: object) -> None:
        if isinstance(value, TextPart):
            outcome.kind, outcome.rows = "text", self._pieces(value)
            return
        row = as_columns(value)
        outcome.columns = list(map(usual_name, row))
        if not any(map(is_filled, row.values())):
            return
        reader = RowReader(row, self.choice)
        content = reader.read(self.takes_pairs)
        outcome.unused = list(reader.columns.unread)
        if isinstance(content, str):
            parts = text_parts(io.StringIO(content, newline=""))
            outcome.kind, outcome.rows = "text", [piece for part in parts for piece in self._pieces(part)]
            return
        if isinstance(content, Pair):
            outcome.kind, sequences, chat = "pair", self._pair(content), content.chosen
        else:
            outcome.kind = "chat" if self._needs_template(content) else "exchange"
            sequences, chat = self._sequences(content), content
        if chat.messages[0].role in ("system", "developer"):
            outcome.system = chat.messages[0].text
        kept = [self._cut(each) for each in sequences if True in each.is_learnt[1 : self.max_length]]
        if not kept:
            raise UnusableRowError(f"its prompt alone fills max_length={self.max_length}")
        outcome.rows = [kept]
        outcome.is_cut = any(len(each.ids) > (self.max_length or len(each.ids)) for each in sequences)

    def _cut(self, tokens: Tokens) -> Labelled:
        ids = np.array(tokens.ids[: self.max_length], np.int32)
        return ids, np.where(np.frombuffer(tokens.is_learnt, bool)[: len(ids)], ids, IGNORE).astype(np.int32)

    def _needs_template(self, chat: Chat) -> bool:
        return self.has_template or not chat.is_exchange or bool(chat.tools)

    def _sequences(self, chat: Chat) -> list[Tokens]:
        if not self._needs_template(chat):
            return [self._without_template(chat)]
        check_options_of_row(chat.options)
        if chat.options and (name := unknown_option(self.processor, self.options, chat.options)):
            raise UnusableRowError(f"its `chat_template_kwargs` holds `{name}`, which the template does not read")
        template = remembered(Template(self.processor, self.options | dict(chat.options)))
        for role in sorted({message.role for message in chat.messages}):
            if role not in USUAL_ROLES and not template.names(role):
                raise UnusableRowError(
                    f"it has the role {role!r}, which {template.name} does not know; use system, user, "
                    "assistant or tool"
                )
        return chat_sequences(replace(chat, tools=chat.tools or self.tools), template, self.max_length)

    def _pair(self, pair: Pair) -> list[Tokens]:
        sequences = [sequence for chat in pair for sequence in self._sequences(chat)]
        prompts = [each.ids[: each.is_learnt.index(True)] for each in sequences]
        if len(prompts) != 2 or prompts[0] != prompts[1]:
            raise UnusableRowError("the template cannot show each answer as one sequence; give each only one turn")
        return sequences

    def _without_template(self, chat: Chat) -> Tokens:
        """A base model's completion follows its prompt directly."""
        *given, answer = chat.messages
        prompt = "\n\n".join(think_block(message) + message.text for message in given)
        prompt_ids, answer_ids = encode_pair(self.tokenizer, prompt, think_block(answer) + answer.text)
        tokens = Tokens()
        tokens.extend(self._started(prompt_ids), False)
        tokens.extend(self._ended(answer_ids), True)
        return tokens

    def _started(self, ids: list[int]) -> list[int]:
        if ids[: len(self.start)] == self.start:
            return ids
        return self.start + ids

    def _ended(self, ids: list[int]) -> list[int]:
        if ids[-1:] == self.end:
            return ids
        return ids + self.end

    def _pieces(self, part: TextPart) -> list[list[Labelled]]:
        """Nothing predicts a sequence's first token, so each piece starts with BOS or else repeats the one before."""
        if not (part.before or part.text.strip()):
            return []
        if part.before:
            ids = (self.start or encode(self.tokenizer, part.before)[-1:]) + encode_part(self.tokenizer, part)
        else:
            ids = self._started(encode(self.tokenizer, part.text))
        if part.is_last:
            ids = self._ended(ids)
        given = max(len(self.start), 1)
        step = max(self.text_length - given, 1)
        pieces = [(self.start or [ids[at - 1]]) + ids[at : at + step] for at in range(given, len(ids), step)]
        return [[(piece, piece)] for piece in (np.array(each, np.int32) for each in pieces)]


def _framing(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before a text, such as BOS, and the one that we put after it."""
    plain, framed = encode(tokenizer, "a"), list(tokenizer("a")["input_ids"])
    start = framed[: framed.index(plain[0])] if plain and plain[0] in framed else []
    return start, [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
