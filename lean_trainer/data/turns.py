"""Each learnt turn of a conversation as two texts: the prompt that inference gives, and what the model is to say next.

The prompt is the template's own, for the messages before the turn. The answer is what the template renders for the turn
when it is the last one, with the reasoning and the stop token put back where the template leaves them out. Marks around
every text show that nothing else is lost. A conversation costs three renderings for each turn.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .messages import Message
from .template import TAG, Located, Template, locate, marked, marked_inside_tags, shared_start

_EMPTY_THINKING = re.compile(r"\s*(<think>)?\s*</think>\s*")
_OTHER_TEMPLATE = "Use the template of a model that was made for tools, or remove them from the data"


@dataclass(frozen=True)
class Turn:
    prompt: str
    answer: str  # through the token that stops generation
    trailing: str = ""  # whitespace that the template puts after that token


def read_turns(template: Template, messages: Sequence[Message], tools: Sequence[Any] | None) -> list[Turn]:
    if "developer" not in template.source:  # OpenAI's newer name for the system role
        messages = [replace(each, role="system") if each.role == "developer" else each for each in messages]
    conversation = _Conversation(template, messages, tools)
    return [conversation.turn(index) for index in conversation.learnt]


def require_calls(template: Template, messages: Sequence[Message]) -> None:
    if any(message.calls for message in messages) and not template.shows_calls:
        raise template.loses("the tool calls, as it knows no tools", _OTHER_TEMPLATE)


def _text_mark(index: int) -> int:
    return 2 * index


def _reasoning_mark(index: int) -> int:
    return 2 * index + 1


def _with_marks(message: Message, index: int) -> Message:
    """An empty text gets none, since templates treat it differently."""
    if message.text.strip():
        mark = marked if message.role == "assistant" else marked_inside_tags
        message = replace(message, text=mark(message.text, _text_mark(index)))
    if message.reasoning.strip():
        reasoning = marked(message.reasoning, _reasoning_mark(index))
        before, found, after = message.think_block.removesuffix(_closing(message)).rpartition(message.reasoning)
        block = before + reasoning + after + _closing(message) if found else ""
        message = replace(message, reasoning=reasoning, think_block=block)
    return message


def _closing(message: Message) -> str:
    return message.think_block[message.think_block.rfind("</think>") :]


def holds(rendering: str, text: str) -> bool:
    """Whether the text is there as it was written, or inside a JSON string."""
    text = text.strip()
    return text in rendering or json.dumps(text, ensure_ascii=False)[1:-1] in rendering


def _tool_name(tool: Any) -> str:
    if callable(tool):
        return tool.__name__
    function = tool.get("function") if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        return ""
    return str(function.get("name", ""))


class _Conversation:
    def __init__(self, template: Template, messages: Sequence[Message], tools: Sequence[Any] | None) -> None:
        require_calls(template, messages)
        self.template, self.messages, self.tools = template, messages, tools
        self.marked = [_with_marks(message, index) for index, message in enumerate(messages)]
        self.learnt = [index for index, message in enumerate(messages) if message.is_learnt]

    def _located(self, count: int, prompts: bool) -> Located:
        return locate(self.template.render(self.marked[:count], self.tools, prompts))

    def turn(self, index: int) -> Turn:
        if not any(message.role == "user" for message in self.messages[:index]):
            return self._opening_turn(index)
        return self._prompted_turn(index)

    def _prompted_turn(self, index: int) -> Turn:
        prompt = self.template.render(self.messages[:index], self.tools, prompts=True)
        before = self._located(index, prompts=True)
        self._check_prompt(index, before)
        whole = self._located(index + 1, prompts=False)
        answer = self._answer(index, before, whole).removesuffix(self.template.trailer)
        self._check_answer(index, answer, whole)
        return self._stopped(index, prompt, answer)

    def _opening_turn(self, index: int) -> Turn:
        """A greeting is never generated, and many templates render it only once a question follows."""
        question = next((at for at, each in enumerate(self.messages) if each.role == "user"), None)
        if question is None or self.messages[index].calls or self.messages[index].reasoning:
            return self._prompted_turn(index)
        later = self._located(question + 1, prompts=True)
        if not later.shows(_text_mark(index)):
            raise self.template.loses(f"the assistant's text in message {index}, which comes before any question")
        start, end = later.starts[_text_mark(index)], later.ends[_text_mark(index)]
        rest = later.text[end:]
        closer = self.template.closer or self.template.added_to_answer
        stop = re.match(rf"\s*{re.escape(closer.strip())}", rest)
        return Turn(later.text[:start], later.text[start:end] + (stop[0] if stop else ""))

    def _check_prompt(self, index: int, prompt: Located) -> None:
        """The prompt must show the tools, and all that has been said since the last learnt turn."""
        prompted = [at for at in self.learnt if at < index and any(each.role == "user" for each in self.messages[:at])]
        for at in range(max(prompted, default=-1) + 1, index):
            message = self.messages[at]
            if message.text.strip() and not prompt.shows(_text_mark(at)):
                raise self.template.loses(f"message {at}, whose role is {message.role!r}")
        for name in map(_tool_name, self.tools or ()):
            if name not in prompt.text:
                raise self.template.loses(f"the description of the tool {name!r}", _OTHER_TEMPLATE)

    def _answer(self, index: int, prompt: Located, whole: Located) -> str:
        """What `whole` has beyond the prompt. They are compared after the last text that both show."""
        anchor = max(prompt.ends.keys() & whole.ends.keys(), key=prompt.ends.__getitem__, default=None)
        header = prompt.text[0 if anchor is None else prompt.ends[anchor] :]
        start = 0 if anchor is None else whole.ends[anchor]
        own = [whole.starts[mark] for mark in (_text_mark(index), _reasoning_mark(index)) if mark in whole.starts]
        lead = whole.text[start : min(own, default=len(whole.text))]
        answer = whole.text[start + _given_length(header, lead, self.template.header) :]
        message = self.messages[index]
        if not message.reasoning.strip():
            return _without_reasoning(header, answer)
        if whole.shows(_reasoning_mark(index)):
            self._check_may_reason(index, header, whole.text[whole.ends[_reasoning_mark(index)] :])
            if _is_thinking(header) and answer.lstrip().startswith("<think>"):
                return answer.lstrip().removeprefix("<think>")
            return answer
        return self._with_reasoning(index, header, answer)

    def _with_reasoning(self, index: int, header: str, answer: str) -> str:
        """Put back the reasoning that the template has cut, without an opening tag that the prompt gives."""
        message = self.messages[index]
        block = self.template.reasoning_block(message).lstrip()
        self._check_may_reason(index, header, block.rpartition(message.reasoning)[2])
        opening = re.match(TAG, block)
        if opening and header.rstrip().endswith(opening[0]):
            block = block.removeprefix(opening[0]).removeprefix(header[len(header.rstrip()) :])
        empty = _EMPTY_THINKING.match(answer)
        answer = answer[empty.end() if empty else 0 :]
        return block + answer.removeprefix(block[len(block.rstrip()) :])

    def _check_may_reason(self, index: int, header: str, after_reasoning: str) -> None:
        """A prompt that ends with the tag that closes reasoning leaves no place for any."""
        closing = re.match(rf"\s*({TAG})", after_reasoning)
        if header.rstrip().endswith(("</think>", *(closing.groups() if closing else ()))):
            switch = "enable_thinking" if "enable_thinking" in self.template.source else "thinking"
            raise self.template.loses(
                f"the reasoning of message {index}, as its prompt tells the model not to think",
                f"Pass {switch}=True if the template has that option, or else remove the reasoning from the data",
            )

    def _check_answer(self, index: int, answer: str, whole: Located) -> None:
        message = self.messages[index]
        if message.text.strip() and not (whole.shows(_text_mark(index)) and holds(answer, message.text)):
            beside = " beside its tool call" if message.calls else ""
            raise self.template.loses(f"the text of message {index}{beside}")
        if not holds(answer, message.reasoning):
            raise self.template.loses(f"the reasoning of message {index}")
        names = [call.name for call in message.calls]
        if any(answer.count(name) < names.count(name) for name in names):
            raise self.template.loses(f"a tool call of message {index}", "Give each call a turn of its own")

    def _stopped(self, index: int, prompt: str, answer: str) -> Turn:
        template = self.template
        trailing = answer[len(answer.rstrip()) :]
        answer = answer.rstrip()
        added = template.added_to_calls if self.messages[index].calls else template.added_to_answer
        if added:
            return Turn(prompt, answer + added)
        if index != self.learnt[-1]:
            answer = answer.removesuffix(template.final_eos)
        return Turn(prompt, answer, trailing)


def _given_length(ending: str, lead: str, header: str) -> int:
    """How much of what leads up to an answer the prompt's ending gives. An earlier turn may close differently in it."""
    shared = len(shared_start(ending, lead))
    at = ending.rfind(header)
    if not header or at < shared or header not in lead[shared:]:
        return shared
    start = lead.index(header, shared)
    return start + len(shared_start(ending[at:], lead[start:]))


def _is_thinking(header: str) -> bool:
    return header.rstrip().endswith("<think>")


def _without_reasoning(header: str, answer: str) -> str:
    """Where the prompt opens a block of reasoning, an answer that has none must close it."""
    if not _is_thinking(header) or _EMPTY_THINKING.match(answer):
        return answer
    return ("\n</think>\n\n" if header.endswith("\n") else "</think>") + answer
