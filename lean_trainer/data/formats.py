"""What a row means: a conversation in any of the usual formats, a plain text, or a pair of answers."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .cells import Fields, UnusableRowError, as_text, decoded, is_filled, texts_in, usual_name
from .messages import MediaError, Message, is_conversation, is_message, read_messages, read_system, read_tools
from .template import common_length

WANTED = (
    "A row needs `messages`; or `prompt` and `completion`; or `instruction` and `output`; or `conversations`; or "
    '`text`. Say which columns these are, as in columns={"prompt": "title", "completion": "body"}'
)
_CONVERSATIONS = ("messages", "conversations", "conversation", "chat", "dialogue", "contents")
_QUESTIONS = ("prompt", "instruction", "question", "problem", "query", "input", "user")
_ANSWERS = ("completion", "output", "response", "answer", "solution", "target", "assistant")
_CHOSEN = ("chosen", "preferred_output", "chosen_response")
_REJECTED = ("rejected", "non_preferred_output", "rejected_response")
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt", "system_instruction")
_TOOLS = ("tools", "functions", "tool_config")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_CONTENTS = {*_CONVERSATIONS, *_QUESTIONS, *_ANSWERS, *_CONTEXTS, *_CHOSEN, *_REJECTED, *_MEDIA, "text"}
KNOWN_COLUMNS = {*_CONTENTS, *_SYSTEMS, *_TOOLS}
_FORMATS = ({"messages"}, {"text"}, {"prompt", "completion"}, {"chosen", "rejected"})
_USES = ("prompt", "completion", "messages", "text", "chosen", "rejected", "system", "tools", "history", "ignore")
_METADATA = re.compile(r"(\w+_)?(id|uuid|url)|meta(data)?")
_ABOUT_A_TEXT = re.compile(
    r"(\w+_)?(id|idx|index|uuid|url|source|date|time|timestamp|lang|language|license|path|file|filename|split|count"
    r"|length|meta|metadata)|column_\d+|unnamed:.*"
)
_MOST_WORDS = 4  # of a category
_WORD = re.compile(r"[\u0e00-\u0eff\u3000-\u9fff]{1,2}|\S+")  # Thai, Chinese and Japanese have no spaces
_MEANINGS_OF_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class UnwantedRowError(UnusableRowError):
    """The data itself says that the row is not to be learnt."""


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Any] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    is_exchange: bool = False  # of a prompt and a completion that are plain strings, and so can do without a template


class Pair(NamedTuple):
    chosen: Chat
    rejected: Chat


class Choice:
    """The user's `columns`: for each use, the usual names of the columns that make it."""

    def __init__(self, columns: Mapping[str, str | Sequence[str]] | None) -> None:
        if not isinstance(columns, Mapping | None):
            raise ValueError(f'columns is {columns!r}; use a dict such as {{"prompt": "text", "completion": "label"}}.')
        self.uses: dict[str, list[str]] = {}
        for use, given in (columns or {}).items():
            names = [given] if isinstance(given, str) else given
            if use not in _USES:
                raise ValueError(f"columns has the key {use!r}; use {', '.join(_USES)}, each with a column's name.")
            if not isinstance(names, list | tuple) or not names:
                raise ValueError(f"columns gives {given!r} for {use!r}; use a column's name, or a list of names.")
            self.uses[use] = list(map(usual_name, names))
        self.ignored = set(self.uses.pop("ignore", ()))
        self.named = {name for names in self.uses.values() for name in names}
        self.is_complete = any(each <= self.uses.keys() for each in _FORMATS)  # the other columns are not wanted

    def renamed(self, row: Mapping[str, Any]) -> dict[str, Any]:
        fields, own = Fields(row), {}
        for use, names in self.uses.items():
            cells = [fields.peek(name) for name in names if fields.first(name)]
            own[use] = cells[0] if len(cells) == 1 else "\n\n".join(map(as_text, cells))
        hidden = {*self.named, *self.ignored, *own, *(_CONTENTS if self.is_complete else ())}
        return own | {name: value for name, value in row.items() if usual_name(name) not in hidden}

    def is_heading(self, names: Collection[str]) -> bool:
        return self.named <= set(map(usual_name, names)) and has_format(self.renamed(dict.fromkeys(names, "named")))


def has_format(row: Mapping[str, Any]) -> bool:
    names = set(map(usual_name, row))
    return bool(names & {*_CONVERSATIONS, *_CHOSEN, "text"} or (names & set(_QUESTIONS) and names & set(_ANSWERS)))


def as_columns(row: object) -> Mapping[str, Any]:
    if is_conversation(row):
        return {"messages": row}
    if isinstance(row, str):
        return {"text": row}
    if not isinstance(row, Mapping):
        raise UnusableRowError(f"it is a {type(row).__name__}, where a dict of columns is needed")
    return row


class RowReader:
    """`columns.unread` holds the columns that the row's meaning does not use."""

    def __init__(self, row: Mapping[str, Any], choice: Choice) -> None:
        self.names, self.choice = list(row), choice
        row = choice.renamed(row)
        if isinstance(request := row.get("input"), Mapping) and "messages" in request:  # OpenAI's pairs
            row = {**request, **{name: value for name, value in row.items() if name != "input"}}
        self.columns = Fields(row)

    def read(self, takes_pairs: bool) -> Chat | Pair | str:
        columns = self.columns
        if media := columns.first(*_MEDIA):
            raise MediaError(f"The column `{columns.given[media]}`")
        is_pair = bool(columns.given.keys() & set(_REJECTED))
        if is_pair and takes_pairs:
            return self._checked(self._pair())
        if is_pair and columns.first(*_REJECTED) and not columns.first(*_CONVERSATIONS):
            raise ValueError(
                "The columns `chosen` and `rejected` hold preference pairs. Train on them with LeanDPOTrainer or "
                'lean-train, or learn the chosen answers with columns={"prompt": "prompt", "completion": "chosen"}.'
            )
        messages = self._conversation()
        is_exchange = messages is None and not isinstance(columns.peek("prompt"), list)
        messages = messages or self._exchange()
        if messages is None:
            return self._checked(self._text())
        chat = self._chat(messages, is_exchange)
        self._require_answer(chat.messages)
        return self._checked(chat)

    def _messages(self, given: object) -> list[Message]:
        return read_messages(given, self.choice.ignored)

    def _chat(self, messages: list[Message], is_exchange: bool) -> Chat:
        columns = self.columns
        if messages[0].role not in ("system", "developer") and (system := columns.take(*_SYSTEMS)) is not None:
            messages = [read_system(system, self.choice.ignored), *messages]
        options = decoded(columns.take("chat_template_kwargs"), "`chat_template_kwargs`") or {}
        if not isinstance(options, Mapping):
            raise UnusableRowError("`chat_template_kwargs` must be a dict")
        return Chat(messages, read_tools(columns.take(*_TOOLS)), options, is_exchange)

    def _require_answer(self, messages: Sequence[Message]) -> None:
        is_good = _MEANINGS_OF_LABELS.get(str(self.columns.peek("label")).strip().lower())
        if is_good is not None:
            self.columns.take("label")
        if is_good is False:
            raise UnwantedRowError("its `label` is false, which marks a bad answer; LeanKTOTrainer learns from those")
        # An empty last answer is a missing one. Within a conversation, an empty turn is what the data says.
        last = messages[-1]
        if last.is_learnt and not (last.text.strip() or last.calls or last.reasoning or last.other):
            raise UnusableRowError("its last answer is empty")
        if any(message.is_learnt for message in messages):
            return
        if last.role == "assistant":
            raise UnwantedRowError("each of its answers is marked as not to be learnt")
        raise UnusableRowError(f"it has no answer to learn; its roles are {sorted({each.role for each in messages})}")

    def _conversation(self) -> list[Message] | None:
        name = self.columns.first(*_CONVERSATIONS)
        if name is None:
            return None
        value = self.columns.peek(name)
        if name != "messages" and isinstance(value, str) and not value.lstrip().startswith("["):
            return None  # such as the dialogue that another column summarises
        return self._messages(decoded(self.columns.take(name), f"`{name}`"))

    def _exchange(self) -> list[Message] | None:
        """A prompt and a completion, as strings or as messages."""
        columns = self.columns
        if not (columns.given.keys() & _QUESTIONS and columns.given.keys() & _ANSWERS):
            return None
        if not columns.first(*_QUESTIONS, *_ANSWERS):
            return None
        prompt, answer = self._prompt(), self._answer(columns.take(*_ANSWERS))
        if not prompt or not answer:
            raise UnusableRowError(f"it has no {'answer' if prompt else 'prompt'}; its columns are {self.names}")
        return prompt + answer

    def _prompt(self) -> list[Message]:
        """With Alpaca's `input` and `history`."""
        question = _as_messages(self.columns.take(*_QUESTIONS))
        if question is None:
            return []
        if is_conversation(question):
            return _not_learnt(self._messages(question))
        parts = filter(is_filled, (question, self.columns.take(*_CONTEXTS)))
        return [*self._history(), Message("user", "\n\n".join(map(as_text, parts)))]

    def _answer(self, given: object) -> list[Message]:
        given = _as_messages(given)
        if given is None:
            return []
        if is_conversation(given):
            return self._messages(given)
        return self._messages([{"role": "assistant", "content": as_text(given)}])

    def _history(self) -> list[Message]:
        history = decoded(self.columns.take("history"), "`history`") or []
        if is_conversation(history):
            return self._messages(history)
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise UnusableRowError("`history` must be a list of pairs of a question and its answer")
        turns = [(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)]
        if not turns:
            return []
        return self._messages([{"role": role, "content": text} for role, text in turns])

    def _text(self) -> str:
        columns = self.columns
        if columns.first("text"):
            return as_text(columns.take("text"))
        if has_format(columns.given):
            raise UnusableRowError(f"it has no prompt and no answer; its columns are {self.names}")
        lack = "it has no answer; " if columns.given.keys() & _QUESTIONS else ""
        raise UnusableRowError(f"{lack}its columns are {self.names}. {WANTED}")

    def _pair(self) -> Pair:
        """The answers follow a prompt or a conversation, or each begins with it. The rejected one may be empty."""
        columns = self.columns
        given = [columns.take(*_CHOSEN), columns.take(*_REJECTED) or ""]
        chosen, rejected = (self._answer([each] if is_message(each) else each) for each in given)
        if chosen and chosen[0].role != "assistant":
            shared = min(common_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        else:
            prompt = self._conversation() or self._prompt()
        if not chosen and prompt and prompt[-1].role == "assistant":  # as ms-swift writes them
            chosen = [prompt.pop()]
        chosen = chosen or self._answer(columns.take(*_ANSWERS))
        if not prompt or not chosen or not (chosen[0].is_learnt and rejected[0].is_learnt):
            raise UnusableRowError("a pair needs one prompt, and a chosen and a rejected answer that follow it")
        chat = self._chat(_not_learnt(prompt), is_exchange=False)
        return Pair(*(replace(chat, messages=[*chat.messages, *answer]) for answer in (chosen, rejected)))

    def _checked(self, content: Any) -> Any:
        """A column that is not read may only be an id, a category, or a copy of what is read."""
        if self.choice.is_complete:
            return content
        for name, value in self.columns.unread.items():
            if isinstance(content, str) and not _ABOUT_A_TEXT.fullmatch(usual_name(name)):
                raise ValueError(
                    f"The column `{name}` stands beside `text`. To learn it as the answer to the text, pass "
                    f'columns={{"prompt": "text", "completion": "{name}"}}. To learn the text alone, pass '
                    'columns={"text": "text"}.'
                )
            if not _METADATA.fullmatch(usual_name(name)) and _adds_text(value, content):
                raise ValueError(
                    f"The column `{name}` holds text that would not be used. Give it a place, as in columns="
                    f'{{"prompt": ["{self.names[0]}", "{name}"]}}, or leave it out with columns={{"ignore": "{name}"}}.'
                )
        return content


def _not_learnt(messages: Sequence[Message]) -> list[Message]:
    return [replace(message, is_learnt=False) for message in messages]


def _adds_text(value: object, content: Chat | Pair | str) -> bool:
    """Whether an unused cell holds sentences, other than a part of the row or a rendering of all of it."""
    if isinstance(value, list) and all(isinstance(each, str) for each in value):  # such as the choices of a question
        value = " ".join(value)
    sentences = [text.strip() for text in texts_in(value) if _is_a_sentence(text)]
    if not sentences:
        return False
    if isinstance(content, str):
        used = [content]
    else:
        chats = content if isinstance(content, Pair) else [content]
        used = [text for chat in chats for each in chat.messages for text in (each.reasoning, each.text)]
    paragraphs = [each.strip() for text in used for each in text.split("\n\n")]
    joined = "\n".join(used)
    return not all(text in joined or all(each in text for each in paragraphs) for text in sentences)


def _is_a_sentence(text: str) -> bool:
    words = len(_WORD.findall(text[:1000]))
    return words > _MOST_WORDS or (words > 1 and text.rstrip().endswith(tuple(".?!。？！")))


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
