"""From a user's data to a dataset of `input_ids` and `labels`, with an account of every row and column.

The rows are read as a stream and labelled in chunks, on all cores once there are more than a few chunks. A large result
lies in a temporary file without a name, which the dataset maps, so memory does not grow with the data.

The trained template
    The chat template that the data was labelled with, where that is not the tokenizer's own. A dataset from
    `tokenize_dataset` carries it in its description. For rows that have lost that, or never had it, the template that
    was last used with the tokenizer is taken if a row bears it out.
"""

import hashlib
import itertools
import mmap
import os
import tempfile
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import IO, TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.logging import tqdm

from ..memory.files import default_folder
from ..plan import counted
from .cells import Cleaner, UnusableRowError, usual_name
from .collators import DESCRIPTION, description_of, flatten, is_ours
from .files import Row
from .formats import Choice
from .labeller import Labelled, Outcome, RowLabeller
from .preview import printable
from .sources import Source
from .template import Processor, Template, last_atom, remembered
from .tokens import TextPart
from .workers import map_in_order

if TYPE_CHECKING:
    from datasets import Dataset


_MARK = "\nIts chat template follows.\n"
_last_used: weakref.WeakKeyDictionary[PreTrainedTokenizerBase, str | None] = weakref.WeakKeyDictionary()
_NAMED = 5  # rows that a message lists for each cause, and causes that it lists
_CHUNK_ROWS, _CHUNK_CHARACTERS = 500, 1 << 18
_HELD_IN_MEMORY = 32 << 20  # bytes of the result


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
    columns: Mapping[str, str | Sequence[str]] | None = None,
    skip_bad_rows: bool = False,
    **template_kwargs: object,
) -> "Dataset":
    """Tokenize conversations or plain texts for training.

    Each of the assistant's turns is learnt after exactly the prompt that the model will get at inference, with its
    reasoning and its tool calls, through a token that stops generation. Every column, key, role and content part is
    either read or known to be metadata. Anything else is an error that names it and its row.

    Args:
        source: a dataset, a list of rows, or the path of a JSON, JSONL, CSV, Parquet or text file; also a list of such
            paths, or a folder. A row has `messages`, a `prompt` and a `completion`, or `text`, or their like in the
            forms of Alpaca, ShareGPT, OpenAI, Anthropic, Gemini, Bedrock and ms-swift.
        tokenizer: a tokenizer or a processor. Conversations need its chat template.
        max_length: a longer conversation is cut, with a warning. A longer plain text becomes several rows.
        columns: for `prompt`, `completion`, `messages`, `text`, `system`, `tools` or `history`, the column that holds
            it, or several whose texts are joined. `ignore` lists columns and keys of messages to leave out.
        skip_bad_rows: leave out the rows that cannot be used, with a warning, in place of an error.
        template_kwargs: passed to `apply_chat_template`, such as `chat_template` or `enable_thinking`.

    Returns:
        A `datasets.Dataset` of `input_ids` and `labels`. If any conversation needs several sequences, as when the
        template cuts the reasoning from earlier turns, both are lists of lists, which the lean trainers flatten.

    Raises:
        ValueError: if the file cannot be read, a row cannot be used, or the template would leave out some of the data.
    """
    labeller = RowLabeller(tokenizer, template_kwargs, Choice(columns), max_length, max_length)
    dataset, account = tokenize(source, labeller, skip_bad_rows)
    for message in account.findings():
        warnings.warn(message, stacklevel=2)
    return dataset


def tokenize(given: object, labeller: RowLabeller, skip_bad_rows: bool) -> tuple["Dataset", "Account"]:
    source = Source(given, labeller.choice)
    account, shown = Account(source.name, labeller), 0
    units = {"unit": "B", "unit_scale": True} if source.files else {"unit": " rows"}
    with (
        tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY, dir=default_folder()) as file,
        tqdm(desc="Tokenizing", total=source.total, **units) as bar,
        closing(map_in_order(labeller.label, _chunks(source))) as results,
    ):
        table = _TableWriter(file)
        for outcomes in results:
            account.add(outcomes)
            if account.skipped and not skip_bad_rows:
                raise account.refusal()
            table.write([row for outcome in outcomes for row in outcome.rows])
            bar.update(source.done - shown)
            shown = source.done
        account.check_whole()
        return table.dataset(DESCRIPTION if account.template is None else note_use(account.template)), account


def _chunks(source: Source) -> Iterator[list[tuple[str, Row]]]:
    """Plain rows within the limits, each with the words that name it."""
    chunk: list[tuple[str, Row]] = []
    size = 0
    for index, row in enumerate(source):
        within = ", ".join(filter(None, [printable(row.file), f"line {row.line}" * bool(row.line)]))
        if isinstance(row.value, TextPart):
            size += len(row.value.text)
        else:
            cleaner = Cleaner()
            try:
                row = replace(row, value=cleaner.copy(row.value))
            except UnusableRowError as error:
                row = replace(row, value=None, fault=str(error))
            size += cleaner.size
        chunk.append((f"row {index} ({within})" if within else f"row {index}", row))
        if len(chunk) >= _CHUNK_ROWS or size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    yield chunk


@dataclass
class _Places:
    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, place: str) -> None:
        self.count += 1
        self.first = [*self.first, place][:_NAMED]

    def __str__(self) -> str:
        return ", ".join(self.first) + f" and {self.count - _NAMED:,} more" * (self.count > _NAMED)


def _listed(causes: Mapping[str, _Places]) -> str:
    lines = [f"- {places}: {printable(cause)[:500]}." for cause, places in itertools.islice(causes.items(), _NAMED)]
    return "\n".join(lines + [f"- and {len(causes) - _NAMED:,} more causes."] * (len(causes) > _NAMED))


def _count(causes: Mapping[str, _Places]) -> int:
    return sum(places.count for places in causes.values())


class Account:
    """What has become of the rows and columns so far."""

    def __init__(self, name: str, labeller: RowLabeller) -> None:
        self.name, self.labeller, self.count = name, labeller, 0
        self.skipped: dict[str, _Places] = defaultdict(_Places)
        self.unwanted: dict[str, _Places] = defaultdict(_Places)
        self.cut = _Places()
        self.kinds: set[str] = set()
        self.columns: set[str] = set()
        self.unused: dict[str, None] = {}
        self.system: str | None = None  # the prompt that every row has, or else empty

    @property
    def template(self) -> Template | None:
        if not self.kinds & {"chat", "pair"}:
            return None
        return remembered(Template(self.labeller.processor, self.labeller.options))

    def add(self, outcomes: Sequence[Outcome]) -> None:
        self.count += len(outcomes)
        for outcome in outcomes:
            self.columns.update(outcome.columns)
            if outcome.fault:
                (self.unwanted if outcome.is_unwanted else self.skipped)[outcome.fault].add(outcome.place)
            if not outcome.rows:
                continue
            self.kinds.add(outcome.kind)
            self.unused |= dict.fromkeys(outcome.unused)
            self.system = outcome.system if self.system in (None, outcome.system) else ""
            if outcome.is_cut:
                self.cut.add(outcome.place)
            if "pair" in self.kinds and len(self.kinds) > 1:
                raise ValueError(f"{self.name} mixes preference pairs with other rows, from {outcome.place} on.")

    def refusal(self) -> ValueError:
        return ValueError(
            f"{_count(self.skipped):,} of the first {counted(self.count, 'row')} of {self.name} cannot be used:\n"
            f"{_listed(self.skipped)}\nMend them, or pass skip_bad_rows to leave them out."
        )

    def check_whole(self) -> None:
        if not (self.kinds or self.skipped or self.unwanted):
            raise ValueError(f"{self.name} has no rows.")
        if missing := sorted(self.labeller.choice.named - self.columns):
            raise ValueError(f"columns names `{missing[0]}`, but {self.name} has only {sorted(self.columns)[:20]}.")
        if not self.kinds:
            raise ValueError(f"No row of {self.name} can be used.\n{_listed(self.unwanted | self.skipped)}")
        if self.unwanted and "label" in map(usual_name, self.unused):
            raise ValueError(
                f"A `label` of 0 marks a bad answer, but {self.name} has other labels than 0 and 1 too. If they are "
                'classes, leave them out with columns={"ignore": "label"}.'
            )

    def findings(self) -> Iterator[str]:
        name, template = self.name, self.template
        for causes, verb in ((self.skipped, "cannot be used"), (self.unwanted, "are left out")):
            if causes:
                yield f"{_count(causes):,} of the {counted(self.count, 'row')} of {name} {verb}:\n{_listed(causes)}"
        if self.unused and not self.labeller.choice.is_complete:
            names = ", ".join(f"`{printable(each)}`" for each in itertools.islice(self.unused, 20))
            yield f"These columns of {name} are not used: {names}. If the model should see one, name it in columns."
        if self.cut.count:
            yield (
                f"max_length={self.labeller.max_length} cuts {counted(self.cut.count, 'row')} of {name} ({self.cut}). "
                "The model does not learn how their answers end; raise max_length."
            )
        if template is not None and not template.stop_tokens():
            ending = last_atom(template.after_last_answer + template.added_to_answer)
            yield (
                f"In {template.name}, an answer ends with {ending!r}, which is not one token, so generation "
                "cannot stop at it. Add it with tokenizer.add_special_tokens and train its embeddings, or use a "
                "template that ends an answer with the EOS token."
            )


class _TableWriter:
    """Each row is written as a list of sequences. If none has more than one, that level is left out at the end."""

    def __init__(self, file: IO[bytes]) -> None:
        import pyarrow

        self.file, self.is_nested, self.digest = file, False, hashlib.sha256()
        kind = pyarrow.list_(pyarrow.list_(pyarrow.int32()))
        self.schema = pyarrow.schema({"input_ids": kind, "labels": kind})
        self.writer = pyarrow.ipc.new_stream(file, self.schema)

    def write(self, rows: Sequence[Sequence[Labelled]]) -> None:
        import pyarrow

        self.is_nested |= any(len(row) > 1 for row in rows)
        if rows:
            columns = [[[sequence[at] for sequence in row] for row in rows] for at in (0, 1)]
            batch = pyarrow.record_batch(columns, schema=self.schema)
            self.digest.update(batch.serialize())
            self.writer.write_batch(batch)

    def dataset(self, description: str) -> "Dataset":
        import pyarrow
        from datasets import Dataset, DatasetInfo

        self.writer.close()
        self.file.flush()
        if self.file.tell() > _HELD_IN_MEMORY:
            content: object = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)
        else:
            self.file.seek(0)
            content = self.file.read()
        batches = []
        for batch in pyarrow.ipc.open_stream(pyarrow.py_buffer(content)):
            columns = [column if self.is_nested else column.values for column in batch.columns]
            batches.append(pyarrow.record_batch(columns, names=self.schema.names))
            if isinstance(content, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
                content.madvise(mmap.MADV_DONTNEED)  # reading a batch's header maps the pages around it too
        table = pyarrow.Table.from_batches(batches)
        return Dataset(table, DatasetInfo(description=description), fingerprint=self.digest.hexdigest()[:16])
