"""What a row means: a conversation, in any of the usual formats, or a plain text."""

import ast
import datetime
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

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
_READ_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", "weight", *REASONING_KEYS}
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_OPENED_THINKING = re.compile(r"((?:(?!<think>).)*?\n)</think>\s*", re.DOTALL)  # a sample, whose prompt had <think>
WANTED = (
    "A row needs `messages`; or `prompt` and `completion`; or `instruction` and `output`; or `conversations`; or "
    "`text`. Rename the columns."
)
_CONVERSATIONS = ("messages", "conversations", "conversation", "chat", "dialogue")
_QUESTIONS = ("prompt", "instruction", "question", "problem", "query", "input", "user")
_ANSWERS = ("completion", "output", "response", "answer", "solution", "target", "assistant")
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
KNOWN_COLUMNS = {*_CONVERSATIONS, *_QUESTIONS, *_ANSWERS, *_CONTEXTS, *_SYSTEMS, *_TOOLS, "text", "chosen", "rejected"}


class UnusableRowError(ValueError):
    """The fault lies in one row of the data."""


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


class WrittenNumber(float):
    """A number from a JSON file, which remembers that it was written as 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text


def as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, datetime.date):  # `datasets` reads "2024-05-03" in a JSON file as midnight of that day
        return value.isoformat().removesuffix("T00:00:00")
    return json.dumps(value, ensure_ascii=False, default=as_text)


def decoded(value: object, what: str) -> Any:
    """A list or a dict, which a table's cell holds as JSON or in Python's notation."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        try:
            return ast.literal_eval(value.strip())
        except (SyntaxError, ValueError, TypeError):
            raise UnusableRowError(f"{what} is not valid JSON ({error})") from None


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


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Any] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    is_pair: bool = False  # of a prompt and a completion that are plain strings, and so can do without a template


def column_name(name: object) -> str:
    return "_".join(str(name).lower().split())


def _is_filled(value: object) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None and not (isinstance(value, list | tuple) and not value)


def has_format(row: Mapping[str, Any]) -> bool:
    names = set(map(column_name, row))
    return bool(names & {*_CONVERSATIONS, "text", "chosen"} or (names & set(_QUESTIONS) and names & set(_ANSWERS)))


class Columns:
    """A row's columns, in any letter case. It remembers which of them have been read."""

    def __init__(self, row: object) -> None:
        if is_conversation(row):
            row = {"messages": row}
        elif isinstance(row, str):
            row = {"text": row}
        if not isinstance(row, Mapping):
            raise UnusableRowError(f"it is a {type(row).__name__}, where a dict of columns is needed")
        self.names = list(row)
        self.given = {column_name(name): name for name in row}
        self.unread = {name: value for name, value in row.items() if _is_filled(value)}
        self.is_empty = not self.unread

    def peek(self, name: str) -> Any:
        return self.unread.get(self.given.get(name))

    def take(self, *names: str) -> Any:
        """The first of these that is filled, or None."""
        name = next((name for name in names if self.peek(name) is not None), None)
        if name is None:
            return None
        return self.unread.pop(self.given[name])


def read_row(columns: Columns) -> Chat | str:
    _refuse_other_kinds(columns)
    messages = _read_conversation(columns)
    is_pair = messages is None and not isinstance(columns.peek("prompt"), list)
    if messages is None:
        messages = _read_exchange(columns)
    if messages is None:
        return _read_text(columns)
    if messages[0].role not in ("system", "developer") and (system := columns.take(*_SYSTEMS)) is not None:
        messages.insert(0, Message("system", as_text(system)))
    # An empty last answer is a missing one. Within a conversation, an empty turn is what the data says.
    if messages[-1].is_learnt and not (messages[-1].text.strip() or messages[-1].calls or messages[-1].reasoning):
        raise UnusableRowError("its last answer is empty")
    if not any(message.is_learnt for message in messages):
        raise UnusableRowError("it has no answer to learn")
    options = decoded(columns.take("chat_template_kwargs"), "`chat_template_kwargs`") or {}
    return Chat(messages, read_tools(columns.take(*_TOOLS)), options, is_pair)


def _refuse_other_kinds(columns: Columns) -> None:
    if media := [name for name in _MEDIA if columns.peek(name) is not None]:
        raise MediaError(f"The column `{columns.given[media[0]]}`")
    if columns.peek("rejected") is not None and all(columns.peek(name) is None for name in _CONVERSATIONS):
        raise ValueError(
            "The columns `chosen` and `rejected` hold preference pairs. Train on them with LeanDPOTrainer, or rename "
            "`chosen` to `completion` and remove `rejected`."
        )
    label = str(columns.peek("label")).strip().lower() if columns.peek("completion") is not None else ""
    if label in ("false", "0"):
        raise UnusableRowError("its `label` is false, which marks a bad answer; LeanKTOTrainer learns from those")
    if label in ("true", "1"):
        columns.take("label")


def _as_messages(value: object) -> object:
    """A table's cell holds a conversation as text, which anything else may also begin like."""
    if not isinstance(value, str) or not value.lstrip().startswith("[") or "role" not in value:
        return value
    try:
        parsed = decoded(value, "it")
    except UnusableRowError:
        return value
    if is_conversation(parsed) and all("content" in each for each in parsed):
        return parsed
    return value


def _read_conversation(columns: Columns) -> list[Message] | None:
    name = next((name for name in _CONVERSATIONS if columns.peek(name) is not None), None)
    if name is None:
        return None
    value = columns.peek(name)
    if name != "messages" and isinstance(value, str) and not value.lstrip().startswith("["):
        return None  # such as the dialogue that another column summarises
    return read_messages(decoded(columns.take(name), f"`{name}`"))


def _read_exchange(columns: Columns) -> list[Message] | None:
    """A prompt and a completion, as strings or as messages, and Alpaca's `input` and `history`."""
    if not (columns.given.keys() & _QUESTIONS and columns.given.keys() & _ANSWERS):
        return None
    if all(columns.peek(name) is None for name in (*_QUESTIONS, *_ANSWERS)):
        return None
    question, answer = _as_messages(columns.take(*_QUESTIONS)), _as_messages(columns.take(*_ANSWERS))
    if question is None or answer is None:
        raise UnusableRowError(f"it has no {'prompt' if question is None else 'answer'}")
    if is_conversation(question):
        given = read_messages(question)
    else:
        parts = filter(_is_filled, (question, columns.take(*_CONTEXTS)))
        given = [*_read_history(columns), Message("user", "\n\n".join(map(as_text, parts)))]
    if isinstance(question, list):
        given = [replace(message, is_learnt=False) for message in given]
    if not is_conversation(answer):
        answer = [{"role": "assistant", "content": as_text(answer)}]
    return given + read_messages(answer)


def _read_history(columns: Columns) -> list[Message]:
    history = decoded(columns.take("history"), "`history`") or []
    if is_conversation(history):
        return read_messages(history)
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise UnusableRowError("`history` must be a list of pairs of a question and its answer")
    turns = [(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)]
    if not turns:
        return []
    return read_messages([{"role": role, "content": text} for role, text in turns])


def _read_text(columns: Columns) -> str:
    text = columns.take("text")
    if text is not None:
        return as_text(text)
    if has_format(columns.given):
        raise UnusableRowError("it has no prompt and no answer")
    if columns.given.keys() & _QUESTIONS:
        raise UnusableRowError(f"it has no answer; its columns are {columns.names}. {WANTED[:-1]}")
    raise UnusableRowError(f"its columns are {columns.names}. {WANTED[:-1]}")
