"""A chat template, and what rendering a few made-up conversations shows about it.

Templates differ in the form of message that they read, and a wrong form is often dropped or printed as Python without
an error. So each choice of form is made by trying the usual ones.

Unique marks around a text, which show where a template puts it, whatever the text quotes.
"""

import difflib
import json
import re
import uuid
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from .cells import UnusableRowError
from .messages import REASONING_KEYS, Call, Message

TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,40}\]"
ATOM = re.compile(rf"{TAG}|\w+|.", re.DOTALL)  # texts are compared by these, so that a match never ends inside a tag
_NONCE = uuid.uuid4().hex[:12]
_MARK = re.compile(rf"Q{_NONCE}([SE])(\d+)Q")
_WRAPPED = re.compile(rf"({TAG})(.*)({TAG})", re.DOTALL)
Processor: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin
_RESERVED = {"tokenize", "return_dict", "return_tensors", "padding", "truncation", "max_length"}
_PARAMETERS = {
    *_RESERVED,
    "chat_template",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "tokenizer_kwargs",
}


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
    """A search by halves, so that long sequences are compared by slices and not item by item."""
    return bisect_left(range(1, min(len(one), len(other)) + 1), True, key=lambda size: one[:size] != other[:size])


def shared_start(one: str, other: str) -> str:
    atoms = ATOM.findall(one)
    return "".join(atoms[: common_length(atoms, ATOM.findall(other))])


def last_atom(text: str) -> str:
    return "".join(ATOM.findall(text[-64:])[-1:])


_ASK, _ANSWER, _AGAIN, _WHY, _NAME, _VALUE = map(word, ("ask", "answer", "again", "why", "name", "value"))
_CALL = Call(_NAME, {"key": _VALUE})
_PLAIN = [Message("user", _ASK), Message("assistant", _ANSWER), Message("user", _AGAIN)]
_CALLING = [_PLAIN[0], Message("assistant", calls=(_CALL,)), Message("tool", _AGAIN)]
_THINKING = [_PLAIN[0], Message("assistant", _ANSWER, _WHY)]
_THINKING_AND_CALLING = [_PLAIN[0], Message("assistant", reasoning=_WHY, calls=(_CALL,))]


class TemplateLossError(ValueError):
    """The chat template would leave out some of the data."""


class RenderingError(UnusableRowError):
    """The chat template raised an error."""


@dataclass(frozen=True)
class Form:
    """How messages are written for a template."""

    has_parts: bool = False  # content is a list of parts
    empty_content: str | None = ""  # beside a tool call
    has_json_arguments: bool = False
    reasoning_key: str | None = None  # None puts it in a <think> block, and "part" in a content part

    def write(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        written, unanswered = [], []
        for message in messages:
            fields: dict[str, Any] = {"role": message.role, **self._content(message), **message.other}
            if message.calls:
                unanswered = list(map(self._call, message.calls))
                fields["tool_calls"] = list(unanswered)
            elif message.role == "tool" and unanswered:  # some templates need the call's id, and some its name
                call = next((each for each in unanswered if each["id"] == fields.get("tool_call_id")), unanswered[0])
                unanswered.remove(call)
                fields = {"tool_call_id": call["id"], "name": call["function"]["name"]} | fields
            written.append(fields)
        return written

    def _content(self, message: Message) -> dict[str, object]:
        text = message.text if self.reasoning_key else think_block(message) + message.text
        content: object = [{"type": "text", "text": text}] if self.has_parts else text
        if message.calls and not text:
            content = self.empty_content
        if not message.reasoning or self.reasoning_key is None:
            return {"content": content}
        if self.reasoning_key == "part":
            return {"content": [{"type": "thinking", "thinking": message.reasoning}, {"type": "text", "text": text}]}
        return {"content": content, self.reasoning_key: message.reasoning}

    def _call(self, call: Call) -> dict[str, Any]:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.has_json_arguments else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"type": "function", "id": call.id or "call00000", "function": function}


def unknown_option(processor: Processor, options: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """The first of the `names` that the chat template does not read. Any template may be told whether to think."""
    words = set(re.findall(r"\w+", f"{options.get('chat_template')} {processor.chat_template} enable_thinking"))
    return next((name for name in names if name not in words), None)


def check_options(processor: Processor, options: Mapping[str, Any], allows_unused: bool = False) -> None:
    """With `allows_unused`, only a name that looks mistyped is refused."""
    for name in sorted(options.keys() - _PARAMETERS):
        if unknown_option(processor, options, [name]) is None:
            continue
        own = () if allows_unused else ("max_length", "columns", "skip_bad_rows")
        close = difflib.get_close_matches(name, [*own, "enable_thinking", "chat_template", "tools"], 1, cutoff=0.75)
        if close or not allows_unused:
            remedy = f"Did you mean `{close[0]}`?" if close else "Remove it."
            raise ValueError(f"`{name}` is not an argument, and the chat template does not read it. {remedy}")


def check_options_of_row(options: Mapping[str, Any]) -> None:
    """A row may set a template's variables. It may not choose the template, as its text would then be run."""
    if name := min(options.keys() & _PARAMETERS, default=None):
        raise UnusableRowError(f"its `chat_template_kwargs` holds `{name}`, which only the caller may set; remove it")


def think_block(message: Message) -> str:
    return message.think_block or (f"<think>\n{message.reasoning}\n</think>\n\n" if message.reasoning else "")


class Template:
    """`options` are those of `apply_chat_template`."""

    def __init__(self, processor: Processor, options: Mapping[str, Any]) -> None:
        if reserved := sorted(_RESERVED & options.keys()):
            raise ValueError(f"Labelling a chat does not take `{reserved[0]}`. Cut or pad the sequences afterwards.")
        self.processor, self.options = processor, dict(options)
        self.tokenizer: PreTrainedTokenizerBase = getattr(processor, "tokenizer", processor)
        self.source = str(options.get("chat_template") or processor.chat_template or "")
        owner = self.tokenizer.name_or_path or "the tokenizer"
        self.name = "the given chat template" if options.get("chat_template") else f"the chat template of {owner}"
        if not self.source:
            raise ValueError(
                f"Conversations need a chat template, and {owner} has none. Set tokenizer.chat_template, for example "
                "to that of the model's instruction-tuned version."
            )
        self._identity = id(processor), self.source, repr(self.options), self.tokenizer.eos_token

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Template) and other._identity == self._identity

    def render(self, messages: Sequence[Message], tools: object = None, prompts: bool = False) -> str:
        return self.render_written(self.form.write(messages), tools, prompts)

    def render_written(self, messages: Sequence[Mapping[str, Any]], tools: object = None, prompts: bool = False) -> str:
        options = self.options | {"tools": tools, "add_generation_prompt": prompts, "tokenize": False}
        try:
            return self.processor.apply_chat_template(list(messages), **options)
        except Exception as error:  # a template is the user's code, and can raise anything
            raise RenderingError(f"{self.name} refuses it: {error}") from error

    def names(self, role: str) -> bool:
        return f"'{role}'" in self.source or f'"{role}"' in self.source

    def loses(self, what: str, remedy: str = "Use a template that shows it, or remove it from the data") -> ValueError:
        return TemplateLossError(f"{self.name[0].upper()}{self.name[1:]} would leave out {what}. {remedy}.")

    def _tried(self, form: Form, messages: Sequence[Message], prompts: bool = False) -> str:
        try:
            return self.render_written(form.write(messages), prompts=prompts)
        except RenderingError:
            return ""

    @cached_property
    def form(self) -> Form:
        form = Form()
        form = replace(form, has_parts=_ANSWER not in self._tried(form, _PLAIN))
        for_calls = [
            replace(form, empty_content=empty, has_json_arguments=as_json)
            for as_json in (False, True)
            for empty in ("", None)
        ]
        form = next(filter(self._shows_calls, for_calls), form)
        for_reasoning = [replace(form, reasoning_key=key) for key in (*REASONING_KEYS, "part")]
        for messages in (_THINKING, _THINKING_AND_CALLING):  # some show reasoning only beside a tool call
            for candidate in for_reasoning:
                if self._shows_reasoning(candidate, messages):
                    return candidate
        return form

    def _shows_calls(self, form: Form) -> bool:
        text = self._tried(form, _CALLING[:2])
        return _VALUE in text and not any(each in text for each in (f"'{_VALUE}'", f'\\"{_VALUE}', "None"))

    def _shows_reasoning(self, form: Form, messages: Sequence[Message]) -> bool:
        text = self._tried(form, messages)
        return _WHY in text and not any(each in text for each in (f"'{_WHY}'", f'"{_WHY}"'))

    @cached_property
    def shows_calls(self) -> bool:
        return _VALUE in self._tried(self.form, _CALLING[:2])

    @cached_property
    def _reasoning_beside_calls(self) -> str:
        """What reasoning adds to the rendering of a tool call, if that is a block of its own."""
        without = ATOM.findall(self._tried(self.form, _CALLING[:2]))
        whole = ATOM.findall(self._tried(self.form, _THINKING_AND_CALLING))
        start = common_length(whole, without)
        added = "".join(whole[start : start + len(whole) - len(without)])
        if not re.fullmatch(rf"({TAG}).*{_WHY}\s*({TAG})\s*", added, re.DOTALL):
            return ""
        return added

    def reasoning_block(self, message: Message) -> str:
        """The reasoning between its tags, for a turn from which the template cuts it."""
        if self.form.reasoning_key and self._reasoning_beside_calls:
            return self._reasoning_beside_calls.replace(_WHY, message.reasoning)
        return think_block(message)

    @cached_property
    def trailer(self) -> str:
        """The generation prompt, where the template adds it whether or not it is asked for."""
        question = self._tried(self.form, _PLAIN[:1])
        if question != self._tried(self.form, _PLAIN[:1], prompts=True):
            return ""
        tail = ATOM.findall(question.partition(_ASK)[2])
        after = ATOM.findall(self._tried(self.form, _PLAIN[:2]).partition(_ANSWER)[2])
        shared = "".join(tail[len(tail) - common_length(tail[::-1], after[::-1]) :])
        rest = re.split(TAG, shared, maxsplit=1)[-1]  # after the tag that closes a turn
        if re.search(TAG, rest):
            return rest
        return ""

    @cached_property
    def header(self) -> str:
        """What opens an assistant's turn, both in the generation prompt and in a rendered conversation."""
        question, prompt = (self._tried(self.form, _PLAIN[:1], prompts) for prompts in (False, True))
        shared = shared_start(prompt, self._tried(self.form, _PLAIN[:2]))
        return shared[len(shared_start(question, prompt)) :].strip()

    @cached_property
    def shows_every_answer(self) -> bool:
        return all(_ANSWER in self._tried(self.form, _PLAIN[:count]) for count in (2, 3))

    @cached_property
    def after_last_answer(self) -> str:
        return self._tried(self.form, _PLAIN[:2]).partition(_ANSWER)[2].removesuffix(self.trailer).rstrip()

    @cached_property
    def after_earlier_answer(self) -> str:
        """Up to the next question."""
        return self._tried(self.form, _PLAIN).partition(_ANSWER)[2].partition(_AGAIN)[0]

    @cached_property
    def closer(self) -> str:
        """What closes an answer in the middle of a conversation. It is empty where only the next header does."""
        if not self.after_last_answer:
            return ""
        between = self.after_earlier_answer
        return shared_start(self.after_last_answer, between).rstrip() or "".join(ATOM.findall(between.strip())[:1])

    @cached_property
    def final_eos(self) -> str:
        """The EOS token that follows the closer of a conversation's last answer alone, as in Phi."""
        if not self.is_tag(last_atom(self.closer)) or not self.after_last_answer.startswith(self.closer):
            return ""
        rest = self.after_last_answer.removeprefix(self.closer)
        if rest.strip() == self.tokenizer.eos_token:
            return rest
        return ""

    @cached_property
    def added_to_answer(self) -> str:
        """The stop token that the template leaves out after an answer: the next header, as in GLM, or else EOS."""
        if self.is_tag(last_atom(self.after_last_answer)):
            return ""
        return self._next_header(self.after_earlier_answer.removeprefix(self.after_last_answer))

    @cached_property
    def added_to_calls(self) -> str:
        """The same after tool calls. A tag that follows each of two calls closes a call, and is no stop token."""
        one, two = (
            self._tried(self.form, [_PLAIN[0], Message("assistant", calls=(_CALL,) * count)]) for count in (1, 2)
        )
        one = one.removesuffix(self.trailer).rstrip()
        last = last_atom(one)
        if self.added_to_answer:
            return self._next_header(self._tried(self.form, _CALLING).removeprefix(one))
        if last in self.after_last_answer or (self.is_tag(last) and two.count(last) <= one.count(last)):
            if self.is_tag(last):
                return ""
            return self.after_last_answer
        return self.after_last_answer

    def _next_header(self, following: str) -> str:
        header = re.match(rf"\s*({TAG})", following)
        if header and header[1] in self.tokenizer.get_added_vocab():
            return header[0]
        return self.tokenizer.eos_token or ""

    def is_tag(self, text: str) -> bool:
        return text == self.tokenizer.eos_token or re.fullmatch(TAG, text) is not None

    def stop_tokens(self) -> list[int]:
        """The tokens that end an answer or a tool call, as far as each is one token."""
        endings = [self.after_last_answer + self.added_to_answer]
        if self.final_eos:
            endings.append(self.closer)
        if self.shows_calls:
            endings.append(
                self._tried(self.form, _CALLING[:2]).removesuffix(self.trailer).rstrip() + self.added_to_calls
            )
        vocabulary = self.tokenizer.get_vocab()
        tags = dict.fromkeys(filter(self.is_tag, map(last_atom, endings)))
        return [vocabulary[tag] for tag in tags if tag in vocabulary]


@lru_cache(maxsize=8)
def remembered(template: Template) -> Template:
    """An equal template that has been studied already, if there is one."""
    return template
