"""From a user's data to `input_ids` and `labels`, with a word about everything that is left out.

The trained template
    The chat template that the data was labelled with, where that is not the tokenizer's own. A dataset from
    `tokenize_dataset` carries it in its description. For rows that have lost that, or never had it, the template that
    was last used with the tokenizer is taken if a row bears it out.
"""

import os
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from transformers import PreTrainedTokenizerBase
from transformers.utils.logging import tqdm

from ..core import IGNORE
from ..plan import counted
from .cells import UnusableRowError
from .collators import DESCRIPTION, description_of, flatten, is_ours
from .files import Row, read_rows
from .formats import Chat, Columns, read_row
from .preview import printable
from .template import Processor, Template, last_atom, remembered, think_block
from .tokens import Tokens, encode, encode_pair, join_turns
from .turns import read_turns

if TYPE_CHECKING:
    from datasets import Dataset


_MARK = "\nIts chat template follows.\n"
_last_used: weakref.WeakKeyDictionary[PreTrainedTokenizerBase, str | None] = weakref.WeakKeyDictionary()
_PIECE = 2048  # tokens in a piece of plain text, where no max_length is given
_NAMED = 5  # rows that a message lists for each cause, and causes that it lists
_Labelled = tuple[np.ndarray, np.ndarray]  # one sequence's input_ids and labels


def note_use(template: Template) -> str:
    """Returns the description for a dataset that is labelled with this template."""
    given = template.options.get("chat_template")
    text = _last_used[template.tokenizer] = template.tokenizer.get_chat_template(given) if given else None
    if text is None:
        return DESCRIPTION
    return DESCRIPTION + _MARK + text


def trained_template(dataset: Any, tokenizer: object) -> str | None:
    if is_ours(dataset):
        return description_of(dataset).partition(_MARK)[2] or None
    text = _last_used.get(tokenizer) if isinstance(tokenizer, PreTrainedTokenizerBase) else None
    if text is None or not hasattr(dataset, "__len__") or not len(dataset):
        return None
    row = flatten([dataset[0]])[0]
    if not isinstance(row, Mapping) or "input_ids" not in row:
        return None
    template = Template(tokenizer, {"chat_template": text})
    shown = "".join(template.tokenizer.decode(row["input_ids"]).split())
    parts = ["".join(part.split()) for part in (template.header, template.after_last_answer)]
    if all(part in shown for part in parts):
        return text
    return None


def tokenize_dataset(
    source: "Dataset | Iterable[Any] | str | os.PathLike[str]",
    tokenizer: Processor,
    *,
    max_length: int | None = None,
    **template_kwargs: object,
) -> "Dataset":
    """Tokenize conversations or plain texts for training.

    Each of the assistant's turns is learnt after exactly the prompt that the model will get at inference, with its
    reasoning and its tool calls, through a token that stops generation. Rows that cannot be used are left out, and a
    warning names them with the cause.

    Args:
        source: a dataset, a list of rows, or the path of a JSON, JSONL, CSV, Parquet or text file. A row has
            `messages`, a `prompt` and a `completion`, Alpaca's or ShareGPT's columns, or `text`.
        tokenizer: a tokenizer or a processor. Conversations need its chat template.
        max_length: a longer conversation is cut, with a warning. A longer plain text becomes several rows.
        template_kwargs: passed to `apply_chat_template`, such as `chat_template` or `enable_thinking`.

    Returns:
        A `datasets.Dataset` of `input_ids` and `labels`. If any conversation needs several sequences, as when the
        template cuts the reasoning from earlier turns, both are lists of lists, which the lean trainers flatten.

    Raises:
        ValueError: if the file cannot be read, no row can be used, or the template would leave out some of the data.
    """
    if max_length is not None and (type(max_length) is not int or max_length < 2):
        raise ValueError(f"max_length is {max_length!r}; use an integer of 2 or more, or None.")
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the data"
    job = _Job(tokenizer, max_length, template_kwargs)
    rows = read_rows(source)
    total = len(source) if hasattr(source, "__len__") and name == "the data" else None  # type: ignore[arg-type]
    for index, row in enumerate(tqdm(rows, desc="Tokenizing", unit=" rows", total=total)):
        job.add(row, index)
    if not job.rows:
        raise ValueError(f"No row of {name} can be used.\n{job.causes()}" if job.skipped else f"{name} has no rows.")
    for message in job.findings(name):
        warnings.warn(message, stacklevel=2)
    return _as_dataset(job.rows, DESCRIPTION if job.template is None else note_use(job.template))


def chat_sequences(chat: Chat, template: Template, limit: int | None = None) -> list[Tokens]:
    return join_turns(template.tokenizer, read_turns(template, chat.messages, chat.tools), limit)


class _Job:
    """The rows so far, and what there is to say about them."""

    def __init__(self, processor: Processor, max_length: int | None, options: Mapping[str, Any]) -> None:
        self.processor, self.tokenizer = processor, getattr(processor, "tokenizer", processor)
        self.max_length, self.options = max_length, dict(options)
        self.tools = self.options.pop("tools", None)
        self.has_template = bool(options.get("chat_template") or processor.chat_template)
        self.rows: list[list[_Labelled]] = []
        self.count = 0
        self.skipped: dict[str, list[str]] = defaultdict(list)
        self.cut: list[str] = []
        self.dropped_columns: dict[str, None] = {}
        self.template: Template | None = None
        self.start, self.end = _framing(self.tokenizer)

    def add(self, row: Row, index: int) -> None:
        place = f"row {index}" if row.line is None else f"row {index} (line {row.line})"
        try:
            self._add(row, place)
        except UnusableRowError as error:
            self.skipped[str(error)].append(place)
        except ValueError as error:
            error.args = (f"{error} This is {place}.",)
            raise
        self.count += 1

    def _add(self, row: Row, place: str) -> None:
        if row.fault:
            raise UnusableRowError(row.fault)
        columns = Columns(row.value)
        if columns.is_empty:
            return
        content = read_row(columns)
        self.dropped_columns |= dict.fromkeys(map(str, columns.unread))
        if isinstance(content, str):
            self.rows += [[(piece, piece)] for piece in self._pieces(content)]
            return
        sequences = [_labelled(each) for each in self._sequences(content)]
        kept = [(ids[: self.max_length], labels[: self.max_length]) for ids, labels in sequences]
        kept = [(ids, labels) for ids, labels in kept if (labels[1:] != IGNORE).any()]
        if not kept:
            raise UnusableRowError(f"its prompt alone fills max_length={self.max_length}")
        if self.max_length and max(len(ids) for ids, _ in sequences) > self.max_length:
            self.cut.append(place)
        self.rows.append(kept)

    def _sequences(self, chat: Chat) -> list[Tokens]:
        if chat.is_pair and not self.has_template and not chat.tools:
            return [self._without_template(chat)]
        self.template = remembered(Template(self.processor, self.options | dict(chat.options)))
        return chat_sequences(Chat(chat.messages, chat.tools or self.tools), self.template, self.max_length)

    def _without_template(self, chat: Chat) -> Tokens:
        """A base model's completion follows its prompt directly."""
        *given, answer = chat.messages
        prompt = "\n\n".join(think_block(message) + message.text for message in given)
        prompt_ids, answer_ids = encode_pair(self.tokenizer, prompt, think_block(answer) + answer.text)
        tokens = Tokens()
        tokens.extend(self._started(prompt_ids), False)
        tokens.extend(self._ended(answer_ids), True)
        return tokens

    def _started(self, ids: list[int]) -> list[int]:
        if ids[: len(self.start)] == self.start:
            return ids
        return self.start + ids

    def _ended(self, ids: list[int]) -> list[int]:
        if ids[-1:] == self.end:
            return ids
        return ids + self.end

    def _pieces(self, text: str) -> list[np.ndarray]:
        """Nothing predicts a sequence's first token, so each piece starts with BOS or else repeats the one before."""
        ids = self._ended(self._started(encode(self.tokenizer, text)))
        longest = self.max_length or min(_PIECE, self.tokenizer.model_max_length)
        given = max(len(self.start), 1)
        step = max(longest - given, 1)
        pieces = [(self.start or [ids[at - 1]]) + ids[at : at + step] for at in range(given, len(ids), step)]
        return [np.array(piece, np.int32) for piece in pieces]

    def causes(self) -> str:
        lines = [f"- {_some(places)}: {printable(cause)}." for cause, places in self.skipped.items()]
        more = [f"- and {len(lines) - _NAMED:,} more causes."] if len(lines) > _NAMED else []
        return "\n".join(lines[:_NAMED] + more)

    def findings(self, name: str) -> Iterable[str]:
        if self.skipped:
            count = sum(map(len, self.skipped.values()))
            yield f"{count:,} of the {counted(self.count, 'row')} of {name} cannot be used:\n{self.causes()}"
        if self.dropped_columns:
            names = ", ".join(f"`{printable(each)}`" for each in self.dropped_columns)
            yield (
                f"These columns of {name} are not used: {names}. If the model should see one, put its text in the "
                "prompt or the answer."
            )
        if self.cut:
            yield (
                f"max_length={self.max_length} cuts {counted(len(self.cut), 'row')} of {name} ({_some(self.cut)}). The "
                "model does not learn how their answers end; raise max_length."
            )
        if self.template is not None and not self.template.stop_tokens():
            ending = last_atom(self.template.after_last_answer + self.template.added_to_answer)
            yield (
                f"In {self.template.name}, an answer ends with {ending!r}, which is not one token, so generation "
                "cannot stop at it. Add it with tokenizer.add_special_tokens and train its embeddings, or use a "
                "template that ends an answer with the EOS token."
            )


def _framing(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before a text, such as BOS, and the one that we put after it."""
    plain, framed = encode(tokenizer, "a"), list(tokenizer("a")["input_ids"])
    start = framed[: framed.index(plain[0])] if plain and plain[0] in framed else []
    return start, [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def _some(places: Sequence[str]) -> str:
    more = f" and {len(places) - _NAMED:,} more" if len(places) > _NAMED else ""
    return ", ".join(places[:_NAMED]) + more


def _labelled(tokens: Tokens) -> _Labelled:
    ids = np.array(tokens.ids, np.int32)
    return ids, np.where(tokens.is_learnt, ids, IGNORE).astype(np.int32)


def _as_dataset(rows: Sequence[Sequence[_Labelled]], description: str) -> "Dataset":
    import pyarrow
    from datasets import Dataset, DatasetInfo

    is_nested = any(len(row) > 1 for row in rows)
    kind = pyarrow.list_(pyarrow.int32())
    columns = {}
    for at, name in enumerate(("input_ids", "labels")):
        cells = [[sequence[at] for sequence in row] if is_nested else row[0][at] for row in rows]
        columns[name] = pyarrow.array(cells, pyarrow.list_(kind) if is_nested else kind)
    return Dataset(pyarrow.table(columns), DatasetInfo(description=description))
