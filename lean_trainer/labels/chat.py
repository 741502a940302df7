"""Labelling the assistant's turns of a conversation, on any chat template.

The template is the only source. The other messages get unique marks, which show where each lies in the rendered text
whatever it quotes. A turn begins where the generation prompt for it ends, and it ends after its stop token, which is
found by rendering the conversation up to that turn.
"""

import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ..loss.targets import IGNORE

Message = Mapping[str, Any]
_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,40}\]"
_ATOM = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)  # texts are compared by these, so that a match never ends inside a tag
_RESERVED = {"tokenize", "return_dict", "return_tensors", "padding", "truncation", "max_length"}
_NONCE = uuid.uuid4().hex[:12]
_MARK = re.compile(rf"Q{_NONCE}([SE])(\d+)Q")


def tokenize_chat(
    messages: Sequence[Message], tokenizer: Any, *, tools: Any = None, **template_kwargs: Any
) -> dict[str, list[int]]:
    """Tokenize a conversation for training on the assistant's turns alone.

    Args:
        messages: dicts with a `role` and a `content`, as `apply_chat_template` takes them.
        tokenizer: one with a chat template. The template needs no `{% generation %}` marks.
        tools: the tools that the conversation may call.
        template_kwargs: passed to `apply_chat_template`, such as `chat_template` or `enable_thinking`.

    Returns:
        `input_ids`, which are exactly `apply_chat_template`'s, and `labels`. A label is the token's id within an
        assistant's turn, from the end of its header through its stop token, and -100 everywhere else.

    Raises:
        ValueError: if there is no assistant turn, or the template's output does not show where one begins and ends.
    """
    if reserved := sorted(_RESERVED & template_kwargs.keys()):
        raise ValueError(
            f"tokenize_chat does not take `{reserved[0]}`. It returns two lists; cut or pad them afterwards."
        )
    if isinstance(messages, str | Mapping) or not all(
        isinstance(each, Mapping) and "role" in each for each in messages
    ):
        raise ValueError("messages must be one conversation: a list of dicts that each have a `role` and a `content`.")
    if not any(message["role"] == "assistant" for message in messages):
        roles = sorted({str(message["role"]) for message in messages})
        raise ValueError(f"The conversation has no message whose role is 'assistant'; its roles are {roles}.")
    ends_open = template_kwargs.pop("add_generation_prompt", False)
    render = partial(tokenizer.apply_chat_template, tools=tools, tokenize=False, **template_kwargs)
    text = render(list(messages), add_generation_prompt=ends_open)
    spans = _Turns(list(messages), render, text, ends_open).spans()
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    encoded = tokenizer(
        text, add_special_tokens=False, **({"return_offsets_mapping": True} if tokenizer.is_fast else {})
    )
    ids, labels = list(encoded["input_ids"]), [IGNORE] * len(encoded["input_ids"])
    for begin, end in spans:
        if tokenizer.is_fast:
            inside = [
                at for at, (a, b) in enumerate(encoded["offset_mapping"]) if a < end and (b > begin or a == begin)
            ]
        else:
            before, through = (tokenizer(text[:stop], add_special_tokens=False)["input_ids"] for stop in (begin, end))
            inside = list(range(_common(before, ids), min(len(through), len(ids))))
        for at in inside:
            labels[at] = ids[at]
    return {"input_ids": ids, "labels": labels}


def _common(one: Sequence[Any], other: Sequence[Any]) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _shared_start(one: str, other: str) -> str:
    atoms = _ATOM.findall(one)
    return "".join(atoms[: _common(atoms, _ATOM.findall(other))])


def _marked(message: Message, index: int) -> Message:
    """The message with a mark at each end of its text, inside any whitespace that a template might trim."""
    content = message.get("content")
    if isinstance(content, list):
        parts = [dict(part) if isinstance(part, Mapping) else part for part in content]
        for part in (part for part in parts if isinstance(part, dict) and part.get("text")):
            part["text"] = _marked({"content": part["text"]}, index)["content"]
        return {**message, "content": parts}
    if not isinstance(content, str) or not (core := content.strip()):
        return message
    # Some templates look at how a message begins and ends, as for <tool_response>, so outer tags stay outside.
    opening, inner, closing = re.fullmatch(rf"((?:{_TAG})?)(.*?)((?:{_TAG})?)", core, re.DOTALL).groups()  # type: ignore[union-attr]
    if closing != opening.replace("<", "</", 1):
        opening, inner, closing = "", core, ""
    return {
        **message,
        "content": content.replace(core, f"{opening}Q{_NONCE}S{index}Q{inner}Q{_NONCE}E{index}Q{closing}", 1),
    }


def _without_marks(marked: str) -> tuple[str, list[tuple[str, int, int]]]:
    """The text, and for each mark its side, its message and its offset in that text."""
    marks, removed = [], 0
    for match in _MARK.finditer(marked):
        marks.append((match[1], int(match[2]), match.start() - removed))
        removed += len(match[0])
    return _MARK.sub("", marked), marks


def _refuse(why: str) -> ValueError:
    return ValueError(
        f"The assistant's turns cannot be told apart under this chat template: {why}. Label this conversation "
        "yourself, or use a template with {% generation %} marks."
    )


class _Turns:
    def __init__(self, messages: list[Message], render: Callable[..., Any], text: str, ends_open: bool) -> None:
        self.render, self.text = render, text
        self.messages = [each if each["role"] == "assistant" else _marked(each, at) for at, each in enumerate(messages)]
        clean, self.marks = _without_marks(render(self.messages, add_generation_prompt=ends_open))
        if clean != text:
            raise _refuse("it rewrites the other messages in a way that depends on their text")
        self._read_closer()

    def _read_closer(self) -> None:
        """Render a plain conversation, to see what ends a turn in the middle and at the end."""
        has_parts = any(isinstance(each.get("content"), list) for each in self.messages)
        ask, answer, again = (f"Q{_NONCE}{word}Q" for word in ("ask", "answer", "again"))
        plain = [
            {"role": role, "content": [{"type": "text", "text": word}] if has_parts else word}
            for role, word in (("user", ask), ("assistant", answer), ("user", again))
        ]
        middle, last = self.render(plain), self.render(plain[:2])
        if answer not in middle or answer not in last:
            raise _refuse("it does not show the assistant's text in every turn")
        between, after = middle.partition(answer)[2].partition(again)[0], last.partition(answer)[2]
        self.trailer = ""  # a few templates add the generation prompt whether or not it is asked for
        if (question := self.render(plain[:1])) == self.render(plain[:1], add_generation_prompt=True):
            tail = _ATOM.findall(question.partition(ask)[2])
            shared = "".join(tail[len(tail) - _common(tail[::-1], _ATOM.findall(after)[::-1]) :])
            rest = re.split(_TAG, shared, maxsplit=1)[-1]  # after the tag that closes a turn
            self.trailer = rest if re.search(_TAG, rest) else ""
        after = after.removesuffix(self.trailer)
        self.stops_at_next_header = not after.strip()  # as GLM does
        closer = _shared_start(after, between).strip() or "".join(_ATOM.findall(between.strip())[:1])
        self.closer = "" if self.stops_at_next_header else _last_atom(closer)

    def spans(self) -> list[tuple[int, int]]:
        spans = [(0, 0)]
        for index in (index for index, each in enumerate(self.messages) if each["role"] == "assistant"):
            begin, end = self._span(index)
            if begin < spans[-1][1]:
                raise _refuse(f"it renders the turns before message {index} differently once that message follows")
            if end <= begin:
                raise _refuse(f"message {index} leaves nothing in the rendered text")
            spans.append((begin, end))
        return spans[1:]

    def _tail(self, count: int, anchor: int, **options: object) -> str:
        """What the first `count` messages render after the end of message `anchor`."""
        text, marks = _without_marks(self.render(self.messages[:count], **options))
        return text[max((at for side, index, at in marks if (side, index) == ("E", anchor)), default=0) :]

    def _span(self, index: int) -> tuple[int, int]:
        """A turn lies in the region between the text of an earlier message, its anchor, and that of a later one."""
        if not index:
            raise _refuse("the conversation begins with the assistant, so there is no prompt for that turn")
        anchor, start = max(((own, at) for side, own, at in self.marks if side == "E" and own < index), default=(-1, 0))
        later = (at for side, own, at in self.marks if side == "S" and at >= start and own != anchor)
        region = self.text[start : min(later, default=len(self.text))]
        begin = len(_shared_start(self._tail(index, anchor, add_generation_prompt=True), region))
        if index == len(self.messages) - 1:
            return start + begin, start + len(region.removesuffix(self.trailer).rstrip())
        own = self._tail(index + 1, anchor).removesuffix(self.trailer).rstrip()
        end = len(own) if region.startswith(own) and len(own) > begin else self._last_closer(index, own, region, begin)
        if self.stops_at_next_header and (header := re.match(rf"\s*(?:{_TAG})", region[end:])):
            end += header.end()
        return start + begin, start + end

    def _last_closer(self, index: int, own: str, region: str, begin: int) -> int:
        """Where a turn ends that renders differently once another follows, as when its reasoning is dropped."""
        following = min((each for _, each, _ in self.marks if each > index), default=len(self.messages))
        if any(each["role"] == "assistant" for each in self.messages[index + 1 : following]):
            raise _refuse(f"it renders message {index} differently when another follows, and no text marks its end")
        last = _last_atom(own)
        closers = [self.closer, last if self.stops_at_next_header or re.fullmatch(_TAG, last) else ""]
        ends = [region.rfind(each, begin) + len(each) for each in closers if each and each in region[begin:]]
        if not ends:
            raise _refuse(f"nothing shows where message {index} ends")
        return max(ends)


def _last_atom(text: str) -> str:
    return "".join(_ATOM.findall(text[-64:])[-1:])
