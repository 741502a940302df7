"""`tokenize_chat`: the learnt turns of a conversation, placed in one rendering of it.

`turns.py` says what each turn is. Where the rendering begins with a turn's prompt and answer, that is its place.
Otherwise the template renders the turn differently once others follow, and marks around the other messages show the
region in which it lies.
"""

import re
import warnings
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from ..core import IGNORE
from .cells import Cleaner
from .messages import Message, has_parts, is_in_transformers_form, read_messages
from .template import (
    TAG,
    Processor,
    RenderingError,
    Template,
    check_options,
    common_length,
    last_atom,
    locate,
    marked,
    marked_inside_tags,
    remembered,
    shared_start,
)
from .tokenize import note_use
from .tokens import encode
from .turns import Turn, holds, read_turns

Written = Mapping[str, Any]  # a message as a template reads it
Stretch = tuple[int, int]
_REMEDY = "Use tokenize_dataset, which learns each turn as it was written."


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
    check_options(tokenizer, template_kwargs, allows_unused=True)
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
    messages = Cleaner().copy(messages)
    read = read_messages(messages)
    rendering = _Rendering(template, _written(template, messages, read, tools), read, tools, ends_open)
    for turn in read_turns(template, read, tools):
        rendering.place(turn)
    if fault := next(rendering.faults(), None):
        raise ValueError(f"Under {template.name}, {fault}. {_REMEDY}")
    if flaw := next(rendering.flaws(), None):
        warnings.warn(f"Under {template.name}, {flaw}. {_REMEDY}", stacklevel=2)
    note_use(template)
    return _label(template, rendering.text, rendering.spans)


def _label(template: Template, text: str, spans: Sequence[Stretch]) -> dict[str, list[int]]:
    tokenizer = template.tokenizer
    encoded = tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=tokenizer.is_fast)
    ids, labels = list(encoded["input_ids"]), [IGNORE] * len(encoded["input_ids"])
    for begin, end in spans:
        if tokenizer.is_fast:
            offsets = encoded["offset_mapping"]
            first = bisect_left(offsets, True, key=lambda token: token[1] > begin or token[0] == begin)
            stop = bisect_left(offsets, end, key=itemgetter(0))
        else:
            first = common_length(encode(tokenizer, text[:begin]), ids)
            stop = len(encode(tokenizer, text[:end]))
        labels[first:stop] = ids[first:stop]
    return {"input_ids": ids, "labels": labels}


def _written(template: Template, given: Sequence[Written], read: Sequence[Message], tools: object) -> list[Written]:
    """The messages for the template. Those in another provider's form are rewritten, and the others stay as given."""
    if not all(map(is_in_transformers_form, given)):
        return list(template.form.write(read))
    written = [_plain(template, own, message) for own, message in zip(given, read, strict=True)]
    if _reads_parts(template, written, tools):
        return written
    return [_without_parts(template, own, message) for own, message in zip(written, read, strict=True)]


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
        self.template, self.read = template, read
        self.text = template.render_written(written, tools, ends_open)
        for marks_empty in (True, False):  # a template may leave out an empty message, but not its marks
            messages = [
                each if each["role"] == "assistant" else _marked(each, at, marks_empty)
                for at, each in enumerate(written)
            ]
            self.located = locate(template.render_written(messages, tools, ends_open))
            if self.located.text == self.text:
                break
        else:
            raise _refuse("it rewrites the other messages in a way that depends on their text")
        if not template.shows_every_answer:
            raise _refuse("it does not show the assistant's text in every turn")
        self.shown = sorted(self.located.ends)
        self.starts = sorted(self.located.starts.values())
        self.spans: list[Stretch] = []
        self.learnt: dict[int, str] = {}
        self.has_other_prompt = False

    def place(self, turn: Turn) -> None:
        message, last_end = self.read[turn.index], self.spans[-1][1] if self.spans else 0
        if self.text.startswith(turn.prompt) and self.text.startswith(turn.answer, len(turn.prompt)):
            own = [(len(turn.prompt), len(turn.prompt) + len(turn.answer))]
        else:
            own = [self._span_in_history(turn)]
        begin, end = own[0]
        if message.calls and not holds(self.text[begin:end], message.text):
            own += self._text_after_results(turn.index)
        if begin < last_end or end <= begin:
            raise _refuse(f"it renders the turns up to message {turn.index} differently once others follow")
        self.learnt[turn.index] = "".join(self.text[begin:end] for begin, end in own)
        self.spans += own

    def _text_after_results(self, index: int) -> list[Stretch]:
        """Some templates show the text beside a call after the call's result, with the closer."""
        start = self.located.ends[max((at for at in self.shown if at < index), default=self.shown[0])]
        found = self._with_closer(self.read[index]).search(self.text, start)
        return [found.span()] if found else []

    def _span_in_history(self, turn: Turn) -> Stretch:
        """A turn lies in the region between the text of an earlier message, its anchor, and that of a later one."""
        anchor = max((at for at in turn.ends if at in self.located.ends), default=-1)
        start, place = self.located.ends.get(anchor, 0), bisect_left(self.shown, turn.index)
        previous = self.located.ends[self.shown[place - 1]] if place else 0
        later = bisect_right(self.starts, previous)
        region = self.text[start : min(self.starts[later : later + 1], default=len(self.text))]
        header = turn.prompt[turn.ends.get(anchor, 0) :]
        begin = len(shared_start(header, region))
        self.has_other_prompt |= bool(header[begin:].strip())
        if start + begin < previous:  # an empty message before it, which the prompt lacks
            begin = region.find(turn.answer, previous - start)
        if begin < 0:
            raise _refuse(f"nothing shows where message {turn.index} begins")
        if turn.index == len(self.read) - 1:
            return start + begin, start + len(region.removesuffix(self.template.trailer).rstrip())
        following = self.read[turn.index + 1 : min(self.shown[place : place + 1], default=None)]
        end = self._end(turn, region, begin, is_alone=all(each.role != "assistant" for each in following))
        if not self.template.closer and (next_header := re.match(rf"\s*(?:{TAG})", region[end:])):
            end += next_header.end()
        return start + begin, start + end

    def _end(self, turn: Turn, region: str, begin: int, is_alone: bool) -> int:
        """Where a turn ends in a region, which may hold later turns too. One that has no closer ends with its text."""
        template, message = self.template, self.read[turn.index]
        answer = turn.answer.removesuffix(template.added_to_calls if message.calls else template.added_to_answer)
        if region.startswith(answer, begin):
            return begin + len(answer)
        last, closer = last_atom(answer), last_atom(template.closer)
        closers = [closer, last if not closer or re.fullmatch(TAG, last) else ""]
        ends = [region.rfind(each, begin) + len(each) for each in closers if each and each in region[begin:]]
        if ends and is_alone:
            return max(ends)
        if not message.calls and (found := self._with_closer(message).search(region, begin)):
            return found.end()
        raise _refuse(f"nothing shows where message {turn.index} ends")

    def _with_closer(self, message: Message) -> re.Pattern[str]:
        text, closer = re.escape(message.text.strip()), re.escape(self.template.closer.strip())
        return re.compile(rf"{text}(\s*{closer})?" if closer else text)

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
            if any(text.count(name) < count for name, count in Counter(call.name for call in message.calls).items()):
                yield f"a tool call of message {index} is left out"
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
