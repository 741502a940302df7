"""Unique marks around a text, which show where a template puts it, whatever the text quotes."""

import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,40}\]"
ATOM = re.compile(rf"{TAG}|\w+|.", re.DOTALL)  # texts are compared by these, so that a match never ends inside a tag
_NONCE = uuid.uuid4().hex[:12]
_MARK = re.compile(rf"Q{_NONCE}([SE])(\d+)Q")
_WRAPPED = re.compile(rf"({TAG})(.*)({TAG})", re.DOTALL)


@dataclass(frozen=True)
class Located:
    """A rendering without its marks, and where each numbered text starts and ends in it."""

    text: str
    starts: dict[int, int]
    ends: dict[int, int]

    def shows(self, number: int) -> bool:
        return number in self.starts and number in self.ends


def word(name: str) -> str:
    """One that no template or data holds."""
    return f"Q{_NONCE}{name}Q"


def marked(text: str, number: int) -> str:
    """The marks go inside any whitespace that a template might trim."""
    return text.replace(text.strip(), word(f"S{number}") + text.strip() + word(f"E{number}"), 1)


def marked_inside_tags(text: str, number: int) -> str:
    """Some templates look at how a question begins and ends, as for <tool_response>, so outer tags stay outside."""
    match = _WRAPPED.fullmatch(text.strip())
    if match is None or match[3] != match[1].replace("<", "</", 1):
        return marked(text, number)
    return text.replace(match[0], match[1] + marked(match[2], number) + match[3], 1)


def locate(rendering: str) -> Located:
    places: dict[str, dict[int, int]] = {"S": {}, "E": {}}
    removed = 0
    for match in _MARK.finditer(rendering):
        if match[1] == "E" or int(match[2]) not in places["S"]:  # a text in several parts has several marks
            places[match[1]][int(match[2])] = match.start() - removed
        removed += len(match[0])
    return Located(_MARK.sub("", rendering), places["S"], places["E"])


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def shared_start(one: str, other: str) -> str:
    atoms = ATOM.findall(one)
    return "".join(atoms[: common_length(atoms, ATOM.findall(other))])


def last_atom(text: str) -> str:
    return "".join(ATOM.findall(text[-64:])[-1:])
