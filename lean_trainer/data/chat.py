"""Labelling the assistant's turns in one rendering of a conversation, on any chat template.

The template is the only source. The other messages get unique marks, which show where each lies in the rendered text
whatever it quotes. A turn begins where the generation prompt for it ends, and it ends after its stop token, which is
found by rendering the conversation up to that turn.
"""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..core import IGNORE
from .messages import Message, has_parts, read_messages
from .template import (
    TAG,
    Located,
    Processor,
    RenderingError,
    Template,
    common_length,
    last_atom,
    locate,
    marked,
    marked_inside_tags,
    remembered,
    shared_start,
)
from .tokenize import note_use
from .turns import holds, require_calls

Written = Mapping[str, Any]  # a message as a template reads it
Stretch = tuple[int, int]


def tokenize_chat(
    messages: Sequence[Written], tokenizer: Processor, *, tools: Any = None, **template_kwargs: Any
) -> dict[str, list[int]]:
    """Tokenize one rendering of a conversation for training on the assistant's turns alone.

    It refuses a conversation that one rendering would teach wrongly, as when the template cuts the reasoning from
    earlier turns. `tokenize_dataset` gets those cases right.

    Args:
        messages: dicts with a `role` and a `content`, as `apply_chat_template` takes them. OpenAI's forms of content
            and of tool calls are read too, and a turn with `"weight": 0` is not learnt.
        tokenizer: one with a chat template. The template needs no `{% generation %}` marks.
        tools: the tools that the conversation may call.
        template_kwargs: passed to `apply_chat_template`, such as `chat_template` or `enable_thinking`.

    Returns:
        `input_ids`, which are exactly `apply_chat_template`'s, and `labels`. A label is the token's id within an
        assistant's turn, from the end of its header through its stop token, and -100 everywhere else.

    Raises:
        ValueError: if there is no assistant turn, if a message holds an image, if the template cannot show tool calls,
            if its output does not show where a turn begins and ends, or if it loses some of the conversation.
    """
    ends_open = template_kwargs.pop("add_generation_prompt", False)
    template = remembered(Template(tokenizer, template_kwargs))
    if isinstance(messages, str | Mapping) or not all(
        isinstance(each, Mapping) and "role" in each for each in messages
    ):
        raise ValueError("messages must be one conversation: a list of dicts that each have a `role` and a `content`.")
    if not any(message["role"] == "assistant" for message in messages):
        roles = sorted({str(message["role"]) for message in messages})
        raise ValueError(
            f"The conversation has no message whose role is 'assistant'; its roles are {roles}. tokenize_dataset reads "
            "other names for the roles."
        )
    read = read_messages(list(messages))
    require_calls(template, read)
    written = [_plain(template, given, message) for given, message in zip(messages, read, strict=True)]
    if not _reads_parts(template, written, tools):
        written = [_without_parts(template, given, message) for given, message in zip(written, read, strict=True)]
    rendering = _Rendering(template, written, read, tools, ends_open)
    spans = rendering.spans()
    remedy = "Use tokenize_dataset, which learns each turn as it was written."
    if fault := next(rendering.faults(), None):
        raise ValueError(f"Under {template.name}, {fault}. {remedy}")
    if flaw := next(rendering.flaws(), None):
        warnings.warn(f"Under {template.name}, {flaw}. {remedy}", stacklevel=2)
    note_use(template)
    return _label(template, rendering.text, spans)


def _label(template: Template, text: str, spans: Sequence[Stretch]) -> dict[str, list[int]]:
    tokenizer = template.tokenizer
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
            inside = list(range(common_length(before, ids), min(len(through), len(ids))))
        for at in inside:
            labels[at] = ids[at]
    return {"input_ids": ids, "labels": labels}


def _plain(template: Template, given: Written, message: Message) -> Written:
    """The message as it was given, except for forms that the template would refuse or encode twice."""
    plain = {key: value for key, value in given.items() if value is not None}
    content = plain.get("content")
    if content is None or (message.calls and not content):
        plain["content"] = template.form.empty_content if message.calls else ""
    if isinstance(plain.get("tool_calls"), list) and message.calls:
        calls = zip(plain["tool_calls"], template.form.write([message])[0]["tool_calls"], strict=True)
        plain["tool_calls"] = [_with_arguments(call, own["function"]["arguments"]) for call, own in calls]
    return plain


def _reads_parts(template: Template, written: Sequence[Written], tools: object) -> bool:
    """Many templates print a list of content parts as Python, and some leave it out."""
    parts = [part for each in written if has_parts(each["content"]) for part in each["content"]]
    try:
        text = template.render_written(written, tools) if parts else ""
    except RenderingError:
        return False
    is_printed = re.search(r"""['"]type['"]: ?['"]\w*text['"]""", text)
    return not is_printed and all(holds(text, part.get("text") or "") for part in parts)


def _without_parts(template: Template, given: Written, message: Message) -> Written:
    if not has_parts(given["content"]) or template.form.has_parts:
        return given
    return {**given, "content": message.think_block + message.text}


def _with_arguments(call: Written, arguments: object) -> Written:
    if call.get("function"):
        return {**call, "function": {**call["function"], "arguments": arguments}}
    return {**call, "arguments": arguments}


def _marked(message: Written, index: int, marks_empty: bool) -> Written:
    content = message.get("content")
    if isinstance(content, list):
        parts = [dict(part) if isinstance(part, Mapping) else part for part in content]
        for part in (part for part in parts if isinstance(part, dict) and part.get("text")):
            part["text"] = marked_inside_tags(part["text"], index)
        return {**message, "content": parts}
    if not isinstance(content, str) or not (content.strip() or (marks_empty and message["role"] != "assistant")):
        return message
    return {**message, "content": (marked if message["role"] == "assistant" else marked_inside_tags)(content, index)}


def _refuse(why: str) -> ValueError:
    return ValueError(
        f"The assistant's turns cannot be told apart under this chat template: {why}. Use tokenize_dataset, label this "
        "conversation yourself, or use a template with {% generation %} marks."
    )


class _Rendering:
    def __init__(
        self, template: Template, written: Sequence[Written], read: Sequence[Message], tools: object, ends_open: bool
    ) -> None:
        self.template, self.written, self.read, self.tools, self.ends_open = template, written, read, tools, ends_open
        self.text = template.render_written(written, tools, ends_open)
        for marks_empty in (True, False):  # a template may leave out an empty message, but not its marks
            self.messages = [
                each if each["role"] == "assistant" else _marked(each, at, marks_empty)
                for at, each in enumerate(written)
            ]
            self.located = self._render(self.messages, ends_open)
            if self.located.text == self.text:
                break
        else:
            raise _refuse("it rewrites the other messages in a way that depends on their text")
        if not template.shows_every_answer:
            raise _refuse("it does not show the assistant's text in every turn")
        self.learnt: dict[int, str] = {}
        self.has_other_prompt = False

    def _render(self, messages: Sequence[Written], prompts: bool = False) -> Located:
        return locate(self.template.render_written(messages, self.tools, prompts))

    def spans(self) -> list[Stretch]:
        spans: list[Stretch] = []
        last_end = 0
        for index in (index for index, each in enumerate(self.written) if each["role"] == "assistant"):
            own = self._spans_of(index)
            begin, end = own[0]
            if begin < last_end:
                raise _refuse(f"it renders the turns before message {index} differently once that message follows")
            if end <= begin:
                raise _refuse(f"message {index} leaves nothing in the rendered text")
            last_end = end
            if self.read[index].is_learnt:
                self.learnt[index] = "".join(self.text[begin:end] for begin, end in own)
                spans += own
        return spans

    def _spans_of(self, index: int) -> list[Stretch]:
        try:
            begin, end = self._span(index)
        except RenderingError:  # it has no prompt for a greeting, which comes before any question
            if (text := self._text_span(index)) is None:
                raise
            return [text]
        message = self.read[index]
        if message.calls and not holds(self.text[begin:end], message.text) and (text := self._text_span(index)):
            return [(begin, end), text]  # some show it after the results of the calls
        return [(begin, end)]

    def _text_span(self, index: int) -> Stretch | None:
        """A turn's own text, and the closer if that follows it."""
        messages = [_marked(each, at, False) if at == index else each for at, each in enumerate(self.written)]
        located = self._render(messages, self.ends_open)
        if located.text != self.text or not located.shows(index):
            return None
        closer = re.match(rf"\s*{re.escape(self.template.closer.strip())}", self.text[located.ends[index] :])
        return located.starts[index], located.ends[index] + (closer.end() if closer else 0)

    def _tail(self, count: int, anchor: int, prompts: bool = False) -> str:
        """What the first `count` messages render after the end of message `anchor`."""
        located = self._render(self.messages[:count], prompts)
        return located.text[located.ends.get(anchor, 0) :]

    def _span(self, index: int) -> Stretch:
        """A turn lies in the region between the text of an earlier message, its anchor, and that of a later one."""
        trailer = self.template.trailer
        anchor = max((own for own in self.located.ends if own < index), default=-1)
        start = self.located.ends.get(anchor, 0)
        later = (at for own, at in self.located.starts.items() if at >= start and own != anchor)
        region = self.text[start : min(later, default=len(self.text))]
        prompt = self._tail(index, anchor, prompts=True)
        begin = len(shared_start(prompt, region))
        self.has_other_prompt |= self.read[index].is_learnt and bool(prompt[begin:].strip())
        if index == len(self.messages) - 1:
            return start + begin, start + len(region.removesuffix(trailer).rstrip())
        own = self._tail(index + 1, anchor).removesuffix(trailer).rstrip()
        end = len(own) if region.startswith(own) and len(own) > begin else self._last_closer(index, own, region, begin)
        if not self.template.closer and (header := re.match(rf"\s*(?:{TAG})", region[end:])):
            end += header.end()
        return start + begin, start + end

    def _last_closer(self, index: int, own: str, region: str, begin: int) -> int:
        """Where a turn ends that renders differently once another follows, as when its reasoning is dropped."""
        following = min((each for each in self.located.starts if each > index), default=len(self.messages))
        if any(each["role"] == "assistant" for each in self.messages[index + 1 : following]):
            raise _refuse(f"it renders message {index} differently when another follows, and no text marks its end")
        last, closer = last_atom(own), last_atom(self.template.closer)
        closers = [closer, last if not closer or re.fullmatch(TAG, last) else ""]
        ends = [region.rfind(each, begin) + len(each) for each in closers if each and each in region[begin:]]
        if not ends:
            raise _refuse(f"nothing shows where message {index} ends")
        return max(ends)

    def faults(self) -> Iterator[str]:
        """What the labelled text loses of the conversation."""
        for index, message in enumerate(self.read):
            if message.role != "assistant" and message.text.strip() and not self.located.shows(index):
                yield f"a message whose role is {message.role!r} is left out"
        for index, text in self.learnt.items():
            message = self.read[index]
            if not holds(text, message.reasoning):
                yield "the reasoning of a turn is left out"
            if not holds(text, message.text):
                yield "some of the text of a turn is left out"
            if any(_has_null(call.arguments) for call in message.calls):
                yield "a tool call learns a null argument, which a Dataset adds for each key of its other rows"
        if list(self.learnt) == [len(self.read) - 1] and self.template.added_to_answer:
            yield "the answer has no stop token"

    def flaws(self) -> Iterator[str]:
        """How it differs from inference in lesser ways. They name no message, so that each is warned of once."""
        if self.has_other_prompt:
            yield "a turn is learnt after another prompt than inference gives"
        if len(self.read) - 1 in self.learnt and self.template.added_to_answer:
            yield "the last turn has no stop token"


def _has_null(arguments: object) -> bool:
    return isinstance(arguments, Mapping) and any(each is None or _has_null(each) for each in arguments.values())
