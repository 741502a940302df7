"""The rows of a JSON, CSV or text file, read as a stream and with their text as it was written.

They are parsed by `json` and `csv`, and not by `datasets`, whose typed tables would turn "2024-05-03" into a timestamp
and give each tool call the keys of all the others.
"""

import csv
import io
import itertools
import json
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from fsspec.compression import compr
from fsspec.utils import infer_compression

from .cells import MOST_CHARACTERS, TOO_DEEP, TOO_LARGE, TOO_MANY_DIGITS, WrittenNumber, usual_name
from .formats import KNOWN_COLUMNS, WANTED, Choice
from .messages import is_conversation, is_message
from .tokens import text_parts

KINDS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    **dict.fromkeys((".txt", ".md"), "text"),
}
LARGEST_DOCUMENT = 128_000_000  # characters of a JSON object that holds all the rows, which is parsed whole
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 20
_JSON = json.JSONDecoder(parse_float=WrittenNumber, strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_BLOCK = 1 << 20  # characters
Reopen = Callable[[], TextIO]  # gives the file from its start


@dataclass(frozen=True)
class Row:
    value: object
    line: int | None = None  # where it starts in its file, counted from 1
    fault: str = ""  # why it could not be parsed
    file: str = ""  # where there are several


def kind_of(path: Path) -> str | None:
    """A compressed file is of the kind that its name has without the last ending."""
    name = path.name.lower()
    return KINDS.get(Path(Path(name).stem if infer_compression(name) else name).suffix)


def read_file(path: Path, raw: BinaryIO, choice: Choice) -> Iterator[Row]:
    def reopen() -> TextIO:
        own = io.BufferedReader(io.FileIO(raw.fileno(), closefd=False))  # it moves `raw`, which shows the progress
        own.seek(0)
        unpacked = compr[infer_compression(path.name.lower())](own, mode="rb")
        return stack.enter_context(io.TextIOWrapper(unpacked, encoding="utf-8-sig"))

    if not path.stat().st_size:
        return
    try:
        with ExitStack() as stack:
            if kind_of(path) == "text":
                yield from map(Row, text_parts(reopen()))
            elif kind_of(path) == "json":
                yield from _json_rows(path, reopen, choice)
            else:
                stack.callback(csv.field_size_limit, csv.field_size_limit(MOST_CHARACTERS))
                yield from _Table(path, reopen, choice).rows()
    except UnicodeError as error:
        raise ValueError(f"{path} cannot be read: {error}. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} cannot be read: {error}. Check that it is whole and has rows.") from None


def _lines(file: TextIO) -> Iterator[str]:
    """A line over the limit is cut just after it, so that it is never held whole."""
    for line in iter(partial(file.readline, MOST_CHARACTERS + 1), ""):
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(_BLOCK)


def _json_rows(path: Path, reopen: Reopen, choice: Choice) -> Iterator[Row]:
    """A row on each line, of which some may be broken; a list of rows; several documents in a row; or only one."""
    if _has_a_row_on_each_line(reopen()):
        yield from (_json_line(line, number) for number, line in enumerate(_lines(reopen()), 1) if line.strip())
        return
    stream = _JsonStream(path, reopen())
    if stream.next_character() == "[":
        rows = stream.items()
        first = list(itertools.islice(rows, 1))
        if first and is_message(first[0].value):
            yield Row([row.value for row in itertools.chain(first, rows)])
        else:
            yield from itertools.chain(first, rows)
        return
    documents = stream.documents()
    first = list(itertools.islice(documents, 2))
    if len(first) == 1:
        yield from _rows_within(path, first[0], choice)
    else:
        yield from itertools.chain(first, documents)


def _has_a_row_on_each_line(file: TextIO) -> bool:
    lines = filter(str.strip, _lines(file))
    first = next(lines, "")
    is_whole = not _json_line(first, 1).fault
    if first.strip() == "{" or (first.lstrip().startswith("[") and not is_whole):
        return False
    later = itertools.islice(lines, _MOST_TITLE_LINES)
    return any(is_whole or (line.startswith("{") and not _json_line(line, 1).fault) for line in later)


def _json_line(line: str, number: int) -> Row:
    if len(line) > MOST_CHARACTERS:
        return Row(None, number, TOO_LARGE)
    try:
        return Row(_JSON.decode(line.strip().strip("\ufeff,")), number)
    except json.JSONDecodeError as error:
        return Row(None, number, f"it is not valid JSON ({error.msg}: column {error.colno})")
    except RecursionError:
        return Row(None, number, TOO_DEEP)
    except ValueError:
        return Row(None, number, TOO_MANY_DIGITS)


class _JsonStream:
    """Successive JSON values, of which `text` holds the next few from `at` on."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = path, file
        self.text, self.at, self.line = "", 0, 1

    def _read_more(self) -> bool:
        more = self.file.read(max(_BLOCK, len(self.text) - self.at))
        self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _move_to(self, at: int) -> None:
        self.line += self.text.count("\n", self.at, at)
        self.at = at

    def next_character(self) -> str:
        """The one that begins the next value, or nothing at the end of the file."""
        while True:
            self._move_to(next(_BETWEEN_VALUES.finditer(self.text, self.at)).end())
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def documents(self) -> Iterator[Row]:
        while self.next_character():
            yield self._value(LARGEST_DOCUMENT)

    def items(self) -> Iterator[Row]:
        """Of one list, or of several in a row."""
        while self.next_character() == "[":
            self.at += 1
            while self.next_character() != "]":
                yield self._value(MOST_CHARACTERS)
            self.at += 1
        yield from self.documents()

    def _value(self, limit: int) -> Row:
        while True:
            try:
                value, end = _JSON.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                may_be_cut = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if may_be_cut and len(self.text) - self.at > limit:
                    raise self._error(f"has a value of over {limit:,} characters at line {self.line}") from None
                if not (may_be_cut and self._read_more()):
                    raise self._error(f"is not valid JSON at line {line}: {error.msg}") from None
            except (RecursionError, ValueError) as error:
                cause = TOO_DEEP if isinstance(error, RecursionError) else TOO_MANY_DIGITS
                raise self._error(f"cannot be read from line {self.line} on: {cause}") from None
            else:
                row = Row(value, self.line)
                self._move_to(end)
                return row

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"{self.path} {problem}. It should hold a list of rows, or one row on each line.")


def _rows_within(path: Path, document: Row, choice: Choice) -> list[Row]:
    """A list of rows under a key such as "data"; a table by columns, as pandas writes it; or one row."""
    value = document.value
    if not isinstance(value, dict):
        return [document]
    if choice.is_heading(value):
        return _by_columns(value) or [document]
    lists = [key for key, each in value.items() if isinstance(each, list) and each and isinstance(each[0], dict | list)]
    if len(lists) > 1:
        raise ValueError(f"{path} holds several lists of rows, under {lists}. Load it, and pass one of them.")
    if not lists:
        return [document]
    return [Row(each) for each in value[lists[0]]]


def _by_columns(table: dict[str, Any]) -> list[Row]:
    columns = {}
    for name, cells in table.items():
        if isinstance(cells, dict) and all(map(str.isdigit, cells)):
            cells = list(cells.values())
        if not isinstance(cells, list) or is_conversation(cells):
            return []
        columns[name] = cells
    if len(set(map(len, columns.values()))) > 1:
        return []
    return [Row(dict(zip(columns, cells, strict=True))) for cells in zip(*columns.values(), strict=True)]


class _Table:
    """A CSV file, whose heading is on the line after the first `start`."""

    def __init__(self, path: Path, reopen: Reopen, choice: Choice) -> None:
        self.path, self.reopen = path, reopen
        self.start, line, self.separator = self._find_heading(choice)
        self.dialect: dict[str, Any] = {"delimiter": self.separator, "skipinitialspace": f"{self.separator} " in line}
        if self.separator == "\t":
            self._choose_quoting(line.count("\t"))

    def _find_heading(self, choice: Choice) -> tuple[int, str, str]:
        """The line that names the columns, below any title, and the separator that splits it into the most of them."""
        filled = ((index, line[:_BLOCK]) for index, line in enumerate(_lines(self.reopen())) if line.strip())
        lines, known = list(itertools.islice(filled, _MOST_TITLE_LINES)), KNOWN_COLUMNS | choice.named
        for index, line in lines:
            splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in _SEPARATORS}
            usable = [each for each, cells in splits.items() if choice.is_heading(cells)]
            if usable:
                return index, line, max(usable, key=lambda each: len(known & set(map(usual_name, splits[each]))))
        first = lines[0][1].strip()[:200] if lines else ""
        wanted = f"columns names {sorted(choice.named)}" if choice.named else WANTED
        raise ValueError(f"{self.path} has no line that names its columns; its first line is {first!r}. {wanted}.")

    def _choose_quoting(self, tabs: int) -> None:
        """Spreadsheets quote the cells of a TSV file, and `cut`, `paste` and most scripts do not."""
        doubtful = None
        try:
            for line, _, texts in self._records():
                is_several_rows = all(text.count("\t") == tabs for text in texts if text.strip())
                if tabs and len(texts) > 1 and is_several_rows:
                    doubtful = doubtful or (line, line + len(texts) - 1)
        except csv.Error:
            self.dialect["quoting"] = csv.QUOTE_NONE
            return
        if doubtful:
            raise ValueError(
                f"Lines {doubtful[0]} to {doubtful[1]} of {self.path} may be one row with a quoted cell, or a row each "
                "with quotation marks in their text. Remove one of the marks, or save the file as CSV or JSON Lines."
            )

    def _records(self) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each record's first line, its cells and the text of its lines. `line` is that of the next one."""
        texts: list[str] = []

        def lines() -> Iterator[str]:
            for text in itertools.islice(_lines(self.reopen()), self.start, None):
                if len(text) > MOST_CHARACTERS:
                    raise ValueError(f"The row at line {self.line} of {self.path} cannot be used: {TOO_LARGE}.")
                texts.append(text)
                yield text

        self.line = self.start + 1
        for cells in csv.reader(lines(), strict=True, **self.dialect):
            yield self.line, cells, texts
            self.line += len(texts)
            texts.clear()

    def rows(self) -> Iterator[Row]:
        records = self._records()
        try:
            heading = next(records)[1]
            names = [cell.strip() or f"column {at + 1}" for at, cell in enumerate(heading)]
            counts = Counter(map(usual_name, names))
            if repeated := [name for name in names if counts[usual_name(name)] > 1]:
                raise ValueError(
                    f"{self.path} has several columns named {repeated[0]!r}. Rename or remove all but one."
                )
            for line, cells, _ in records:
                if "".join(cells).strip() and cells != heading:
                    yield self._row(names, cells, line)
        except csv.Error:
            raise ValueError(
                f"{self.path} has a stray or unclosed quotation mark in the row at line {self.line}. Put each cell "
                "that holds one in quotation marks, and double those inside it."
            ) from None

    def _row(self, names: Sequence[str], cells: Sequence[str], line: int) -> Row:
        if "".join(cells[len(names) :]).strip():
            return Row(None, line, f"it has more cells than headings; quote each cell that holds {self.separator!r}")
        return Row(dict(zip(names, cells, strict=False)), line)
