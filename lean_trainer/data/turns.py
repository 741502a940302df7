"""Each learnt turn of a conversation as two texts: the prompt that inference gives, and what the model is to say next.

The prompt is the template's own, for the messages before the turn. The answer is what the template renders for the turn
when it is the last one, with the reasoning and the stop token put back where the template leaves them out. Marks around
every text show that nothing else is lost. A conversation costs three renderings for each turn.

Windows
    Rendering each turn with all its history takes quadratic time. So a turn of a long conversation is rendered with
    only the opening and the latest messages, and the result continues the prompt before it. That is accepted if the two
    agree on an exchange that both hold, and if the last prompt is the one that the whole conversation gives. Any other
    turn is rendered whole.
"""

import itertools
import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, NamedTuple

from .cells import UnusableRowError
from .messages import GIVEN_TO_TEMPLATES, Message, unknown_key
from .template import TAG, Located, Template, common_length, locate, marked, marked_inside_tags, shared_start

_EMPTY_THINKING = re.compile(r"\s*(<think>)?\s*</think>\s*")
_SHORT = 24  # messages, up to which windows save nothing
_OVERLAP = 6  # messages before the previous turn that a window holds
_MOST_RENDERED = 3_000_000  # messages, over all the renderings of one conversation
_OTHER_TEMPLATE = "Use the template of a model that was made for tools, or remove them from the data"


@dataclass(frozen=True)
class Turn:
    index: int  # of its message
    prompt: str
    answer: str  # through the token that stops generation
    trailing: str = ""  # whitespace that the template puts after that token
    ends: Mapping[int, int] = field(default_factory=dict)  # where the latest messages' texts end in the prompt


def read_turns(template: Template, messages: Sequence[Message], tools: Sequence[Any] | None) -> Iterator[Turn]:
    """The turns come one at a time, since their prompts together take quadratic memory."""
    if any(message.calls for message in messages) and not template.shows_calls:
        raise template.loses("the tool calls, as it knows no tools", _OTHER_TEMPLATE)
    if not template.names("developer"):  # OpenAI's newer name for the system role
        messages = [replace(each, role="system") if each.role == "developer" else each for each in messages]
    conversation = _Conversation(template, _with_ids(messages), tools)
    conversation.check_other_keys()
    edits = _Windows(conversation).edits() if len(messages) > _SHORT else None
    if edits is None:
        return map(conversation.turn, conversation.learnt)
    return _with_whole_prompts(edits)


def _with_ids(messages: Sequence[Message]) -> list[Message]:
    """Some templates need an id for each tool call, and it must be the same in every rendering."""
    numbers, numbered = itertools.count(), []
    for message in messages:
        if message.calls:
            ids = [f"call{next(numbers):05}" for _ in message.calls]
            calls = [replace(call, id=call.id or own) for call, own in zip(message.calls, ids, strict=True)]
            message = replace(message, calls=tuple(calls))
        numbered.append(message)
    return numbered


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
        self.template, self.messages, self.tools = template, messages, tools
        self.marked = [_with_marks(message, index) for index, message in enumerate(messages)]
        self.learnt = [index for index, message in enumerate(messages) if message.is_learnt]
        self.questions = [index for index, message in enumerate(messages) if message.role == "user"]
        self.prompted = [index for index in self.learnt if self.questions and index > self.questions[0]]
        self.rendered = 0

    def _render(self, messages: Sequence[Message], count: int, skipped: range, prompts: bool = False) -> str:
        """The first `count` messages, without the `skipped` ones."""
        chosen = [*messages[: skipped.start], *messages[skipped.stop : count]]
        self.rendered += len(chosen)
        if self.rendered > _MOST_RENDERED:
            raise UnusableRowError(
                f"{self.template.name} has to render each turn with all its history, and this conversation is too long "
                "for that; split it into conversations of at most 1,000 messages"
            )
        return self.template.render(chosen, self.tools, prompts)

    def _located(self, count: int, prompts: bool, skipped: range = range(0)) -> Located:
        return locate(self._render(self.marked, count, skipped, prompts))

    def check_other_keys(self) -> None:
        """A key that this package does not know is the template's if it changes what the template renders."""
        first = {
            (key, message.role): index
            for index, message in reversed(list(enumerate(self.messages)))
            for key in message.other.keys() - GIVEN_TO_TEMPLATES
        }
        for (key, _), index in sorted(first.items(), key=itemgetter(1)):
            *before, message = self.messages[: index + 1]
            without = replace(message, other={name: each for name, each in message.other.items() if name != key})
            renderings = {self._render([*before, each], index + 1, range(0)) for each in (message, without)}
            if len(renderings) == 1:
                raise unknown_key(key, f"message {index}")

    def turn(self, index: int, skipped: range = range(0)) -> Turn:
        if not self.questions or index < self.questions[0]:
            return self._opening_turn(index)
        return self._prompted_turn(index, skipped)

    def _prompted_turn(self, index: int, skipped: range = range(0)) -> Turn:
        prompt = self._render(self.messages, index, skipped, prompts=True)
        before = self._located(index, True, skipped)
        self._check_prompt(index, before)
        whole = self._located(index + 1, False, skipped)
        answer = self._answer(index, before, whole).removesuffix(self.template.trailer)
        self._check_answer(index, answer, whole)
        ends = {mark // 2: end for mark, end in before.ends.items() if mark == _text_mark(mark // 2)}
        return Turn(index, prompt, *self._stopped(index, answer), ends if before.text == prompt else {})

    def _opening_turn(self, index: int) -> Turn:
        """A greeting is never generated, and many templates render it only once a question follows."""
        if not self.questions or self.messages[index].calls or self.messages[index].reasoning:
            return self._prompted_turn(index)
        later = self._located(self.questions[0] + 1, prompts=True)
        if not later.shows(_text_mark(index)):
            raise self.template.loses(f"the assistant's text in message {index}, which comes before any question")
        start, end = later.starts[_text_mark(index)], later.ends[_text_mark(index)]
        rest = later.text[end:]
        closer = self.template.closer or self.template.added_to_answer
        stop = re.match(rf"\s*{re.escape(closer.strip())}", rest)
        return Turn(index, later.text[:start], later.text[start:end] + (stop[0] if stop else ""))

    def _check_prompt(self, index: int, prompt: Located) -> None:
        """The prompt must show the tools, and all that has been said since the last learnt turn."""
        for at in range(_last_before(self.prompted, index) + 1, index):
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
        if any(answer.count(name) < count for name, count in Counter(call.name for call in message.calls).items()):
            raise self.template.loses(f"a tool call of message {index}", "Give each call a turn of its own")

    def _stopped(self, index: int, answer: str) -> tuple[str, str]:
        """The answer through its stop token, and the whitespace after that."""
        template = self.template
        trailing = answer[len(answer.rstrip()) :]
        answer = answer.rstrip()
        added = template.added_to_calls if self.messages[index].calls else template.added_to_answer
        if added:
            return answer + added, ""
        if index != self.learnt[-1]:
            answer = answer.removesuffix(template.final_eos)
        return answer, trailing


def _last_before(indices: Sequence[int], index: int) -> int:
    """The greatest of the sorted `indices` below `index`, or -1."""
    place = bisect_left(indices, index)
    if not place:
        return -1
    return indices[place - 1]


class _Edit(NamedTuple):
    """A turn whose prompt lacks its first `kept` characters, which are those of the prompt before it."""

    kept: int
    turn: Turn


def _with_whole_prompts(edits: Sequence[_Edit]) -> Iterator[Turn]:
    prompt = ""
    for kept, turn in edits:
        prompt = prompt[:kept] + turn.prompt
        yield replace(turn, prompt=prompt)


class _Windows:
    """See "Windows". `prompt` is that of the last turn, and `ends` says where each message's text ends in it."""

    def __init__(self, conversation: _Conversation) -> None:
        self.conversation, self.prompt = conversation, ""
        self.ends: dict[int, int] = {}
        roles = [message.role for message in conversation.messages]
        first = min(conversation.questions, default=len(roles))
        self.starts = [at for at in range(first + 1, len(roles)) if roles[at] == "assistant" != roles[at - 1]]

    def edits(self) -> list[_Edit] | None:
        """None if the windows do not add up to the whole conversation."""
        conversation, edits = self.conversation, []
        for previous, index in itertools.pairwise([0, *conversation.learnt]):
            edit = self._continuation(previous, index) or self._whole(index)
            self.prompt = self.prompt[: edit.kept] + edit.turn.prompt
            self.ends |= edit.turn.ends
            edits.append(edit)
        if edits and self.prompt != conversation.turn(conversation.learnt[-1]).prompt:
            return None
        return edits

    def _whole(self, index: int) -> _Edit:
        turn = self.conversation.turn(index)
        self.ends = dict(turn.ends)
        kept = common_length(self.prompt, turn.prompt)
        latest = dict(sorted(turn.ends.items())[-_SHORT:])
        return _Edit(kept, replace(turn, prompt=turn.prompt[kept:], ends=latest))

    def _continuation(self, previous: int, index: int) -> _Edit | None:
        reach, questions = previous - _OVERLAP, self.conversation.questions
        if _last_before(questions, index) > previous:  # a question may change how all since the last one is rendered
            reach = min(reach, _last_before(questions, previous))
        start = _last_before(self.starts, reach + 1)
        if start < 0:
            return None
        try:
            turn = self.conversation.turn(index, range(self.starts[0], start))
        except ValueError:  # the template may miss a message that the window lacks
            return None
        shared = sorted(at for at in turn.ends if at >= start and at in self.ends)
        if len(shared) < 3:
            return None
        first, last = shared[0], shared[2]
        if turn.prompt[turn.ends[first] : turn.ends[last]] != self.prompt[self.ends[first] : self.ends[last]]:
            return None
        shift = self.ends[first] - turn.ends[first]
        ends = {at: end + shift for at, end in turn.ends.items() if at >= first}
        return _Edit(self.ends[first], replace(turn, prompt=turn.prompt[turn.ends[first] :], ends=ends))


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
