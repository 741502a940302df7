"""Turns as token sequences. A turn continues the sequence before it wherever its prompt begins with that sequence.

A tokenizer takes over 100 bytes for each character of a text, so a long text is encoded in parts. It also splits every
text at its added tokens, so the history that a prompt shares with the one before it is not encoded again.
"""

import io
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TextIO

from transformers import PreTrainedTokenizerBase

from .cells import UnusableRowError
from .template import common_length
from .turns import Turn

MOST_TOKENS = 32_000_000  # in all the sequences of one row
_PART = 1 << 17  # characters
_WORTH_KEEPING = 2048  # characters of history
_CONTEXT = 64  # characters before a text, which decide how it begins
# Where to end a part, from the best place to the worst: before a word, after a line, and away from any tag.
_CUTS = [re.compile(each, re.DOTALL) for each in (r".*\w(?= \w)", r".*\n(?=\w)", r".*[^<\[]{64}", r".*")]


@dataclass
class Tokens:
    ids: "array[int]" = field(default_factory=lambda: array("i"))
    is_learnt: bytearray = field(default_factory=bytearray)

    def extend(self, ids: Sequence[int], is_learnt: bool) -> None:
        self.ids.extend(ids)
        self.is_learnt += bytes([is_learnt]) * len(ids)


@dataclass(frozen=True)
class TextPart:
    """Some of a long text, with the end of what comes before it."""

    before: str
    text: str
    is_last: bool


def text_parts(file: TextIO) -> Iterator[TextPart]:
    before, text = "", file.read(_PART)
    while more := file.read(_PART):
        end = next(filter(None, (cut.match(text, len(text) // 2) for cut in _CUTS))).end()
        yield TextPart(before, text[:end], is_last=False)
        before, text = text[max(0, end - _CONTEXT) : end], text[end:] + more
    yield TextPart(before, text, is_last=True)


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    if len(text) <= 4 * _PART:
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    ids = []
    for part in text_parts(io.StringIO(text, newline="")):
        ids += encode_part(tokenizer, part)
    return ids


def encode_part(tokenizer: PreTrainedTokenizerBase, part: TextPart) -> list[int]:
    """SentencePiece puts a space before a text, unless something else comes first."""
    for lead in (part.before, "\n"):
        given, together = encode(tokenizer, lead), encode(tokenizer, lead + part.text)
        if together[: len(given)] == given:
            return together[len(given) :]
    return encode(tokenizer, part.text)


def encode_pair(tokenizer: PreTrainedTokenizerBase, prompt: str, answer: str) -> tuple[list[int], list[int]]:
    """The prompt's own tokens, which inference gives, and then the answer's, even if a token would span both."""
    given, together = encode(tokenizer, prompt), encode(tokenizer, prompt + answer)
    if together[: len(given)] == given:
        return given, together[len(given) :]
    text = tokenizer.decode(together)
    for lead in ("", "\n"):  # SentencePiece puts a space before a text, unless something else comes first
        rest = encode(tokenizer, lead + answer)[len(encode(tokenizer, lead)) :]
        if tokenizer.decode(given + rest) == text:
            return given, rest
    shared = common_length(given, together)
    return together[:shared], together[shared:]


class _History:
    """The start that successive prompts share, up to an added token, with its `ids`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.prompt = tokenizer, ""
        self.length, self.tag, self.ids = 0, "", array("i")

    def rest_of(self, prompt: str) -> str:
        """The part of the next prompt that `ids` do not cover."""
        before, self.prompt = self.prompt, prompt
        if not prompt.startswith(before[: self.length + len(self.tag)]):
            self.length, self.tag, self.ids = 0, "", array("i")
        rest = prompt[self.length :]
        if len(rest) > _WORTH_KEEPING:
            self._keep(rest[: common_length(before[self.length :], rest)])
        return prompt[self.length :]

    def _keep(self, shared: str) -> None:
        ids, added = encode(self.tokenizer, shared), self.tokenizer.added_tokens_decoder
        # The last added token is passed over, as the shared text may end within a longer one.
        places = [at for at, token in enumerate(ids) if token in added][:-1]
        if not places:
            return
        tag = added[ids[places[-1]]].content
        pieces = shared.split(tag)
        if len(pieces) - 1 != ids.count(ids[places[-1]]):  # it is written in other ways too, or inside other tokens
            return
        self.length += len(tag.join(pieces[: ids[: places[-1] + 1].count(ids[places[-1]])]))
        self.tag = tag
        self.ids.extend(ids[: places[-1]])


def join_turns(tokenizer: PreTrainedTokenizerBase, turns: Iterable[Turn], limit: int | None = None) -> list[Tokens]:
    """Of the sequences whose prompt alone fills the `limit`, which the caller drops, only the first is made."""
    sequences, history, closed = [Tokens()], _History(tokenizer), 0
    for turn in turns:
        rest, answer = encode_pair(tokenizer, history.rest_of(turn.prompt), turn.answer)
        prompt, last = history.ids + array("i", rest), sequences[-1]
        if prompt[: len(last.ids)] != last.ids:
            if limit and last.is_learnt.find(True) >= limit <= len(prompt):
                continue
            closed += len(last.ids)
            sequences.append(last := Tokens())
        if closed + len(prompt) > MOST_TOKENS:
            raise UnusableRowError(
                f"the template needs a sequence for each turn, and they hold over {MOST_TOKENS:,} tokens; split the "
                "conversation, or set max_length"
            )
        last.extend(prompt[len(last.ids) :], False)
        last.extend(answer, True)
    if turn.trailing:
        sequences[-1].extend(encode_pair(tokenizer, turn.answer[-_CONTEXT:], turn.trailing)[1], False)
    return sequences
