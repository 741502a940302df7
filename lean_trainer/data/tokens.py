"""Turns as token sequences. A turn continues the sequence before it wherever its prompt begins with that sequence."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from .template import common_length
from .turns import Turn


@dataclass
class Tokens:
    ids: list[int] = field(default_factory=list)
    is_learnt: list[bool] = field(default_factory=list)

    def extend(self, ids: list[int], is_learnt: bool) -> None:
        self.ids += ids
        self.is_learnt += [is_learnt] * len(ids)


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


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


def join_turns(tokenizer: PreTrainedTokenizerBase, turns: Iterable[Turn]) -> list[Tokens]:
    sequences = [Tokens()]
    for turn in turns:
        prompt, answer = encode_pair(tokenizer, turn.prompt, turn.answer)
        if prompt[: len(sequences[-1].ids)] != sequences[-1].ids:
            sequences.append(Tokens())
        sequences[-1].extend(prompt[len(sequences[-1].ids) :], False)
        sequences[-1].extend(answer, True)
    if turn.trailing:
        sequences[-1].extend(encode_pair(tokenizer, turn.answer[-64:], turn.trailing)[1], False)
    return sequences
