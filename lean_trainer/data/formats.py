"""What a row means: a conversation, in any of the usual formats, or a plain text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .cells import UnusableRowError, as_text, decoded
from .messages import MediaError, Message, is_conversation, read_messages, read_tools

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
