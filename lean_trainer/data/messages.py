"""Messages, as transformers, OpenAI, Anthropic, Gemini, Bedrock, ShareGPT and ms-swift write them.

Every key and every part of a content is read, or is known to be metadata, or makes the row an error that names it. Only
a message's own other keys go on to the chat template, which `turns.py` requires to use them.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .cells import Fields, UnusableRowError, as_text, decoded, is_filled, usual_name

MOST_MESSAGES = 10_000  # in a conversation
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_CALLING_ROLES = ("function_call", "tool_call")  # of a message whose content is a call
ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", *_CALLING_ROLES), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
GIVEN_TO_TEMPLATES = {"name", "tool_call_id"}  # which a template may show or not
_CONTENTS = ("content", "value", "text", "parts", "refusal")
_MARKS = ("weight", "loss", "loss_mask", "loss_scale", "train", "training")  # of whether a turn is learnt
_METADATA = re.compile(
    r"(\w+_)?(id|uuid|timestamp|signature)|index|created(_at)?|metadata|model|status|is_error|cache_control|usage"
    r"|annotations|citations|logprobs|(finish|stop)_reason"
)
_TEXTS = ("text", "input_text", "output_text", "summary_text", "refusal", "json")
_CALLS = ("tool_use", "function_call", "tool_call")
_RESULTS = ("tool_result", "function_response", "function_call_output")
_ITEMS = ("function_call", "function_call_output", "reasoning")  # OpenAI's Responses API lists these as messages
_MEDIA = re.compile(r"(input_|output_)?(image|video|audio|file|document)(_url|_data)?|inline_data")
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_OPENED_THINKING = re.compile(r"((?:(?!<think>).)*?\n)</think>\s*", re.DOTALL)  # a sample, whose prompt had <think>


class MediaError(ValueError):
    """The data holds an image, a video or a sound, for which token ids alone are not enough."""

    def __init__(self, place: str) -> None:
        super().__init__(
            f"{place} holds an image or other media, which cannot be turned into token ids. Give such conversations "
            "to LeanSFTTrainer with the model's processor, or leave the media out."
        )


@dataclass(frozen=True)
class Call:
    name: str
    arguments: object
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: str
    text: str = ""
    reasoning: str = ""
    think_block: str = ""  # the reasoning as it stood at the start of the content, with its tags
    calls: tuple[Call, ...] = ()
    is_learnt: bool = False
    other: Mapping[str, object] = field(default_factory=dict)  # such as `name`, for the template


def unknown_key(key: object, owner: str) -> UnusableRowError:
    return UnusableRowError(
        f"{owner} has the key {key!r}, which is not understood; move its text into the content, remove it, or list it "
        'under "ignore" in columns'
    )


def _fields(given: object, owner: str) -> Fields:
    if not isinstance(given, Mapping):
        raise UnusableRowError(f"{owner} is a {type(given).__name__}, where a dict is needed")
    return Fields(given, counts=lambda value: value is not None)


def _left_over(fields: Fields, ignored: Collection[str]) -> dict[str, Any]:
    filled = {key: value for key, value in fields.unread.items() if is_filled(value) and value != {}}
    names = {key: usual_name(key) for key in filled}
    return {key: filled[key] for key, name in names.items() if name not in ignored and not _METADATA.fullmatch(name)}


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(is_message, value))


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and (
        bool({"role", "from"} & set(map(usual_name, value))) or _type_of(value) in _ITEMS
    )


def is_in_transformers_form(message: Mapping[str, Any]) -> bool:
    """Whether a chat template can take the message as it is."""
    fields = {key: value for key, value in message.items() if value is not None}
    if fields.keys() & {"from", "function_call", *_CONTENTS[1:]} or fields.get("role") in _CALLING_ROLES:
        return False
    content: Any = fields.get("content")
    return not has_parts(content) or all(_type_of(part).endswith(("text", *REASONING_KEYS)) for part in content)


def has_parts(content: object) -> bool:
    """A list that is not one of content parts is a JSON answer."""
    return isinstance(content, list) and any(_type_of(part) or _kind_of(part) for part in content)


def _type_of(part: object) -> str:
    if not isinstance(part, Mapping):
        return ""
    return str(part.get("type") or "")


def _kind_of(part: object) -> str | None:
    """The kind of a known part, which is its type, or for Gemini and Bedrock the name of one of its keys."""
    if not isinstance(part, Mapping):
        return None
    names = [_type_of(part)] if _type_of(part) else [key for key, value in part.items() if value is not None]
    known = (*_TEXTS, *_CALLS, *_RESULTS, "reasoning_content", "cache_point", *REASONING_KEYS * bool(_type_of(part)))
    return next((name for name in map(usual_name, names) if name in known or _MEDIA.fullmatch(name)), None)


def read_messages(given: object, ignored: Collection[str] = ()) -> list[Message]:
    """`ignored` are the usual names of keys that the user has declared to be metadata."""
    if not isinstance(given, list | tuple) or not given:
        raise UnusableRowError("a conversation must be a list of messages that each have a `role` and a `content`")
    if len(given) > MOST_MESSAGES:
        raise UnusableRowError(f"it has {len(given):,} messages, and the limit is {MOST_MESSAGES:,}; split it")
    messages: list[Message] = []
    is_open = False  # the last message is the assistant's, and so far holds only reasoning that stood alone
    for index, each in enumerate(given):
        reader = _MessageReader(each, f"message {index}", ignored)
        own = reader.read()
        if messages and messages[-1].role == "assistant" == own[0].role and (is_open or reader.is_only_a_call):
            own[0] = _joined(messages.pop(), own[0], index)
        messages += own
        is_open = _type_of(each) == "reasoning"
    return messages


def _joined(first: Message, second: Message, index: int) -> Message:
    """Some forms give each part of one turn a message of its own."""
    if first.is_learnt != second.is_learnt:
        raise UnusableRowError(f"message {index} is of one turn with the one before it, but only one of them is learnt")
    parts = first.text + second.text, first.reasoning + second.reasoning, first.think_block, first.calls + second.calls
    return Message(first.role, *parts, first.is_learnt, {**first.other, **second.other})


def read_system(given: object, ignored: Collection[str]) -> Message:
    """A system prompt beside the messages: a text, a list of parts, or Gemini's message."""
    is_a_message = isinstance(given, Mapping) and bool(set(map(usual_name, given)) & set(_CONTENTS))
    fields: Any = given if is_a_message else {"content": given}
    return _MessageReader({**fields, "role": "system"}, "the system prompt", ignored).read()[-1]


class _MessageReader:
    """One given message. It becomes several where it holds the results of tool calls."""

    def __init__(self, given: object, owner: str, ignored: Collection[str]) -> None:
        kind = _type_of(given)
        self.is_only_a_call = kind in _CALLS
        if kind in _ITEMS and isinstance(given, Mapping) and "role" not in given:
            given = {"role": "tool" if kind in _RESULTS else "assistant", "content": [given]}
        self.fields, self.owner, self.ignored = _fields(given, owner), owner, ignored
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[Call] = []
        self.results: list[Message] = []

    def read(self) -> list[Message]:
        fields = self.fields
        named = as_text(fields.take("role", "from")).strip().lower()
        if not named:
            raise UnusableRowError(f"{self.owner} has no `role`; its keys are {fields.names}")
        role = ROLES.get(named, named)
        if fields.peek("type") == "message":
            fields.take("type")
        filled = [name for name in _CONTENTS if is_filled(fields.peek(name))]
        lacks_content = all(fields.peek(name) is None for name in _CONTENTS)
        self._read_content(role, named, fields.first(*filled, *_CONTENTS))
        is_learnt = self._is_learnt()
        if role == "assistant":
            self._read_calls(fields.take("tool_calls") or fields.take("function_call") or [])
            self._read_reasoning()
        elif self.calls or self.thoughts:
            raise UnusableRowError(f"{self.owner} holds reasoning or a tool call, but its role is {named!r}")
        other = {name: value for name in sorted(GIVEN_TO_TEMPLATES) if (value := fields.take(name)) is not None}
        other |= _left_over(fields, self.ignored)
        if role == "user" and lacks_content:
            raise UnusableRowError(f"{self.owner} is the user's, but has no `content`; its keys are {fields.names}")
        message = Message(role, "".join(self.texts), other=other)
        if role == "assistant":
            return [self._as_answer(replace(message, is_learnt=is_learnt))]
        if self.results and not message.text.strip():
            return [replace(each, other={**other, **each.other}) for each in self.results]
        return [*self.results, message]

    def _read_content(self, role: str, named: str, key: str | None) -> None:
        content: Any = self.fields.take(key) if key else None
        if named in _CALLING_ROLES:
            self._read_calls(content)
            self.is_only_a_call = named == "tool_call"
        elif key == "parts":
            self._read_parts(content if isinstance(content, list) else [content])
        elif role == "tool":
            self._read_result(content)
        elif has_parts(content):
            self._read_parts(content)
        else:
            self.texts.append(as_text(content))

    def _read_result(self, content: Any) -> None:
        """A tool may return any JSON, so only a list of known parts is taken for parts."""
        parts = content if isinstance(content, list) else []
        if parts and all(_kind_of(each) and (_type_of(each) or len(each) == 1) for each in parts):
            self._read_parts(parts)
        else:
            self.texts.append(as_text(content))

    def _is_learnt(self) -> bool:
        marks = {name: self.fields.take(name) for name in _MARKS if self.fields.first(name)}
        meanings = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
        for name, value in marks.items():
            if str(value).lower() not in meanings:
                raise UnusableRowError(f"{self.owner} has the {name} {value!r}, and only 0 and 1 are supported")
        return all(meanings[str(value).lower()] for value in marks.values())

    def _read_reasoning(self) -> None:
        """Some servers write the same reasoning under two keys."""
        for name in REASONING_KEYS:
            text = as_text(self.fields.peek(name))
            if text.strip() and self.thoughts in ([], [text]):
                self.thoughts = [text]
                self.fields.take(name)

    def _as_answer(self, message: Message) -> Message:
        if self.results:
            raise UnusableRowError(f"{self.owner} is the assistant's, but holds the result of a tool call")
        message = replace(message, reasoning="".join(self.thoughts), calls=tuple(self.calls))
        if message.reasoning or "</think>" not in message.text:
            return message
        if block := _THINK_BLOCK.match(message.text):
            return replace(message, think_block=block[0], reasoning=block[1].strip(), text=message.text[block.end() :])
        if block := _OPENED_THINKING.match(message.text):
            return replace(message, reasoning=block[1].strip(), text=message.text[block.end() :])
        return message

    def _finish(self, fields: Fields, what: str) -> None:
        if unknown := _left_over(fields, self.ignored):
            raise unknown_key(next(iter(unknown)), f"{what} of {self.owner}")

    def _read_parts(self, parts: Sequence[Any]) -> None:
        for part in parts:
            if isinstance(part, str):
                self.texts.append(part)
                continue
            fields, kind = _fields(part, f"a part of {self.owner}"), _kind_of(part)
            if kind is None:
                raise UnusableRowError(
                    f"{self.owner} has the part {_type_of(part) or fields.names!r}, which is not understood; remove "
                    "it, or if the content is a JSON answer, write that as a string"
                )
            if _MEDIA.fullmatch(kind):
                raise MediaError(self.owner.capitalize())
            fields.take("type")
            self._read_part(kind, fields)
            self._finish(fields, "a part")

    def _read_part(self, kind: str, part: Fields) -> None:
        if kind in _TEXTS:
            is_thought = part.peek("thought") in (True, False) and part.take("thought")
            (self.thoughts if is_thought else self.texts).append(as_text(part.take("text", kind)))
        elif kind == "cache_point":
            part.take(kind)
        elif kind in REASONING_KEYS:
            self._read_thought(part.take(kind, "text", "content") or part.take("summary"))
        else:
            inner = _fields(part.take(kind), f"`{kind}` in {self.owner}") if part.first(kind) else part
            (self._read_call if kind in _CALLS else self._read_result_part)(inner)
            self._finish(inner, f"`{kind}`")

    def _read_thought(self, given: object) -> None:
        """A text, Mistral's list of text parts, or Bedrock's dict around a dict."""
        if isinstance(given, list):
            for each in given:
                self._read_thought(each)
        elif isinstance(given, Mapping):
            fields = _fields(given, self.owner)
            fields.take("type")
            self._read_thought(fields.take("text", "reasoning_text"))
            self._finish(fields, "the reasoning")
        else:
            self.thoughts.append(as_text(given))

    def _read_result_part(self, result: Fields) -> None:
        inner = _MessageReader({}, self.owner, self.ignored)
        inner._read_result(result.take("content", "response", "output"))
        other = {"tool_call_id": result.take("tool_use_id", "call_id", "id"), "name": result.take("name")}
        self.results.append(Message("tool", "".join(inner.texts), other={k: v for k, v in other.items() if v}))

    def _read_calls(self, given: object) -> None:
        listed = decoded(given, f"the tool call of {self.owner}")
        for call in listed if isinstance(listed, list | tuple) else [listed]:
            fields = _fields(call, f"a tool call of {self.owner}")
            if fields.peek("type") in ("function", *_CALLS):
                fields.take("type")
            self._read_call(fields)
            self._finish(fields, "a tool call")

    def _read_call(self, call: Fields) -> None:
        function = _fields(call.take("function"), f"`function` in {self.owner}") if call.peek("function") else call
        name = function.take("name")
        if not name or not isinstance(name, str):
            raise UnusableRowError(f"a tool call of {self.owner} has no `name`; it is {as_text(function.unread)[:100]}")
        arguments = decoded(
            function.take("arguments", "parameters", "input", "args") or {}, f"`arguments` in {self.owner}"
        )
        self.calls.append(Call(name, arguments, call.take("call_id", "tool_use_id", "id")))
        self._finish(function, "a tool call")


def read_tools(given: object) -> list[Any] | None:
    """Schemas in the form that templates expect. Python functions are left for transformers to describe."""
    tools = decoded(given, "`tools`") if given else None
    listed = tools if isinstance(tools, list | tuple) else [tools] * bool(tools)
    return [schema for each in listed for schema in _schemas(decoded(each, "a tool"))] or None


def _schemas(tool: object) -> list[Any]:
    if not isinstance(tool, Mapping) or "function" in tool:
        return [tool]
    fields = Fields(tool)
    if inner := fields.take("function_declarations", "tools", "tool_spec"):  # Gemini's and Bedrock's wrappers
        fields.take("tool_choice")
        if unknown := _left_over(fields, ()):
            raise unknown_key(next(iter(unknown)), "a tool")
        return read_tools(inner) or []
    if not fields.peek("name"):
        return [tool]
    fields.take("type")
    schema = fields.take("input_schema", "parameters_json_schema")
    function = {key: value for key, value in tool.items() if key in fields.unread or value == ""}
    if schema is not None:
        function["parameters"] = schema.get("json", schema) if isinstance(schema, Mapping) else schema
    return [{"type": "function", "function": function}]
