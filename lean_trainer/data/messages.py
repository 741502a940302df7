"""The messages of a conversation, in any of the usual forms."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .cells import UnusableRowError, as_text, decoded

ROLES = {
    "human": "user",
    "prompter": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "ai": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
}


REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")


_CALLING_ROLES = ("function_call", "tool_call")  # of a message whose content is a call
GIVEN_TO_TEMPLATES = {"name", "tool_call_id"}  # which a template may show or not
_READ_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", "weight", *REASONING_KEYS}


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
        f"{owner} has the key {key!r}, which is not understood; move its text into `content`, remove it, or list it "
        'under "ignore" in columns'
    )


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(_is_message, value))


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and bool({"role", "from"} & {str(key).lower() for key in value})


def read_messages(given: object) -> list[Message]:
    if not isinstance(given, Sequence) or not is_conversation(given):
        raise UnusableRowError("a conversation must be a list of messages that each have a `role` and a `content`")
    return [_read_message(each, index) for index, each in enumerate(given)]


def _read_message(given: Mapping[str, Any], index: int) -> Message:
    fields = {key.lower(): value for key, value in given.items() if value is not None}
    named = str(fields.get("role", fields.get("from", ""))).strip().lower()
    if not named:
        raise UnusableRowError(f"message {index} has no role")
    role = ROLES.get(named, named)
    text, reasoning = _read_content(fields.get("content", fields.get("value")), index)
    other = {key: value for key, value in fields.items() if key not in _READ_KEYS}
    if role != "assistant":
        return Message(role, text, other=other)
    calls = fields.get("tool_calls") or fields.get("function_call") or []
    if named == "function_call":
        calls, text = text, ""
    reasoning = reasoning or as_text(next(filter(None, map(fields.get, REASONING_KEYS)), None))
    think_block = ""
    if not reasoning and (block := _THINK_BLOCK.match(text)):
        think_block, reasoning, text = block[0], block[1].strip(), text[block.end() :]
    elif not reasoning and (block := _OPENED_THINKING.match(text)):
        reasoning, text = block[1].strip(), text[block.end() :]
    if fields.get("weight", 1) not in (0, 1):
        raise UnusableRowError(f"message {index} has the weight {fields['weight']!r}, and only 0 and 1 are supported")
    return Message(role, text, reasoning, think_block, _read_calls(calls, index), bool(fields.get("weight", 1)), other)


def _read_content(content: Any, index: int) -> tuple[str, str]:
    """Its text and its reasoning. A list that is not one of content parts is a JSON answer."""
    if not has_parts(content):
        return as_text(content), ""
    texts, thoughts = [], []
    for part in content:
        if part["type"] in REASONING_KEYS:
            thoughts.append(_read_content(part.get(part["type"]) or part.get("text"), index)[0])
        elif part["type"].endswith("text"):
            texts.append(as_text(part.get("text")))
        else:
            raise MediaError(f"Message {index}")
    return "".join(texts), "".join(thoughts)


def has_parts(content: object) -> bool:
    return isinstance(content, list) and bool(content) and all(map(_is_part, content))


def _is_part(value: object) -> bool:
    kinds = rf"(input_|output_)?(text|image|video|audio|file)(_url)?|{'|'.join(REASONING_KEYS)}"
    return isinstance(value, Mapping) and re.fullmatch(kinds, str(value.get("type"))) is not None


def _read_calls(given: object, index: int) -> tuple[Call, ...]:
    listed = decoded(given, f"the tool call of message {index}")
    calls = []
    for call in listed if isinstance(listed, list | tuple) else [listed]:
        function = (call.get("function") or call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not function.get("name"):
            raise UnusableRowError(f"a tool call of message {index} has no `name`")
        arguments = function.get("arguments") or function.get("parameters") or {}
        calls.append(Call(function["name"], decoded(arguments, f"`arguments` in message {index}"), call.get("id")))
    return tuple(calls)


def read_tools(given: object) -> list[Any] | None:
    """Schemas in the form that templates expect. Python functions are left for transformers to describe."""
    tools = decoded(given, "`tools`") if given else None
    if not tools:
        return None
    tools = [decoded(each, "a tool") for each in (tools if isinstance(tools, list | tuple) else [tools])]
    is_bare = [isinstance(each, Mapping) and "name" in each and "function" not in each for each in tools]
    return [{"type": "function", "function": each} if bare else each for each, bare in zip(tools, is_bare, strict=True)]


def is_in_transformers_form(message: Mapping[str, Any]) -> bool:
    """Whether a chat template can take the message as it is."""
    fields = {key: value for key, value in message.items() if value is not None}
    if fields.keys() & {"from", "value", "text", "parts", "function_call"} or fields.get("role") in _CALLING_ROLES:
        return False
    content: Any = fields.get("content")
    return not has_parts(content) or all(str(part.get("type")).endswith(("text", *REASONING_KEYS)) for part in content)
