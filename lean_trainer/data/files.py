"""The rows of a dataset, a list or a file, each with its place, and with its text as it was written.

JSON and CSV files are parsed by `json` and `csv`, and not by `datasets`, whose typed tables would turn "2024-05-03"
into a timestamp and give each tool call the keys of all the others.
"""

import csv
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec

from .cells import WrittenNumber
from .formats import KNOWN_COLUMNS, WANTED, column_name, has_format
from .messages import is_conversation

_KINDS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".txt": "text",
    ".md": "text",
}
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 20
_JSON = json.JSONDecoder(parse_float=WrittenNumber, strict=False)


@dataclass(frozen=True)
class Row:
    value: object
    line: int | None = None  # where it starts in its file, counted from 1
    fault: str = ""  # why it could not be parsed


def read_rows(source: Any) -> Iterable[Row]:
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source).expanduser())
    if isinstance(source, Mapping):
        raise TypeError(
            f"The source is a {type(source).__name__} with the keys {list(source)}. Pass one split of a dataset, a "
            "list of rows or a file's path."
        )
    if hasattr(source, "to_records"):  # a pandas DataFrame
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    features = getattr(source, "features", None)
    if features and source.__class__.__module__.startswith("datasets.") and not _has_transform(source):
        source = source.with_format(None)
    return (Row(without_filler(value, features)) for value in source)


def _has_transform(dataset: Any) -> bool:
    return getattr(dataset, "format", {}).get("type") == "custom"


def without_filler(value: Any, feature: Any) -> Any:
    """Arrow gives every dict in a column the keys of all of them, with None for those that it never had."""
    if isinstance(feature, Mapping) and isinstance(value, Mapping):
        return {key: without_filler(each, feature.get(key)) for key, each in value.items() if each is not None}
    if hasattr(feature, "feature") and isinstance(value, list):
        return [without_filler(each, feature.feature) for each in value]
    return value


def _read_file(path: Path) -> Iterable[Row]:
    kind = next((_KINDS[each] for each in map(str.lower, reversed(path.suffixes)) if each in _KINDS), None)
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is not a file. Pass a file's path, or load a folder or a hub dataset with datasets.load_dataset."
        )
    if kind is None:
        raise ValueError(f"{path} is of an unknown kind. Use a file whose name ends in {', '.join(_KINDS)}.")
    if not path.stat().st_size:
        return []
    try:
        if kind == "parquet":
            return _parquet_rows(path)
        with fsspec.filesystem("file").open(str(path), "rt", compression="infer", encoding="utf-8-sig") as file:
            lines = list(file)
    except UnicodeError as error:
        raise ValueError(f"{path} cannot be read: {error}. Save it as UTF-8.") from None
    except (OSError, EOFError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {error}. Check that it is whole and has rows.") from None
    if kind == "text":
        return [Row({"text": "".join(lines)})]
    if kind == "json":
        return _json_rows(path, lines)
    return _csv_rows(path, lines)


def _parquet_rows(path: Path) -> Iterable[Row]:
    from datasets import Dataset
    from pyarrow import parquet

    return read_rows(Dataset(parquet.read_table(path)))


def _json_rows(path: Path, lines: Sequence[str]) -> list[Row]:
    """One document, several in a row, or one on each line, of which some may be broken."""
    try:
        documents = list(_documents("".join(lines)))
    except json.JSONDecodeError as error:
        rows = [_json_line(line, number) for number, line in enumerate(lines, 1) if line.strip()]
        whole = [row for row in rows if isinstance(row.value, dict) and lines[(row.line or 1) - 1].startswith("{")]
        if not whole or "".join(lines[:_MOST_TITLE_LINES]).lstrip().startswith("["):
            raise ValueError(
                f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. It should hold "
                "a list of rows, or one row on each line."
            ) from None
        return rows
    if len(documents) != 1:
        return documents
    return _rows_within(path, documents[0])


def _documents(text: str) -> Iterator[Row]:
    line, counted, start = 1, 0, _skip_space(text, 0)
    while start < len(text):
        line += text.count("\n", counted, start)
        counted = start
        value, end = _JSON.raw_decode(text, start)
        yield Row(value, line)
        start = _skip_space(text, end)


def _skip_space(text: str, at: int) -> int:
    while at < len(text) and (text[at].isspace() or text[at] in ",\ufeff"):
        at += 1
    return at


def _json_line(line: str, number: int) -> Row:
    try:
        return Row(_JSON.decode(line.strip().removesuffix(",")), number)
    except json.JSONDecodeError as error:
        return Row(None, number, f"it is not valid JSON ({error.msg} at column {error.colno})")


def _rows_within(path: Path, document: Row) -> list[Row]:
    """A list of rows, also under a key such as "data"; a table by columns, as pandas writes it; or one row."""
    value = document.value
    if isinstance(value, list) and not is_conversation(value):
        return [Row(each) for each in value]
    if not isinstance(value, dict):
        return [document]
    if has_format(value):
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


@contextmanager
def _cells_of_any_length() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(csv.field_size_limit, csv.field_size_limit(min(sys.maxsize, 2**31 - 1)))
        yield


def _csv_rows(path: Path, lines: Sequence[str]) -> list[Row]:
    with _cells_of_any_length():
        start, separator = _find_heading(path, lines)
        dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in lines[start]}
        try:
            records = _records(lines, start, dialect)
        except csv.Error as error:
            if separator != "\t":
                raise ValueError(
                    f"{path} has a stray or unclosed quotation mark in the row at line {error}. Put each cell that "
                    "holds one in quotation marks, and double those inside it."
                ) from None
            records = _records(lines, start, dialect | {"quoting": csv.QUOTE_NONE})  # as `cut` and `paste` see them
    heading = records.pop(start + 1)
    names = [cell.strip() or f"column {at + 1}" for at, cell in enumerate(heading)]
    if repeated := [name for name in names if list(map(column_name, names)).count(column_name(name)) > 1]:
        raise ValueError(f"{path} has several columns named {repeated[0]!r}. Rename or remove all but one.")
    filled = {line: cells for line, cells in records.items() if "".join(cells).strip() and cells != heading}
    return [_csv_row(names, cells, line, separator) for line, cells in filled.items()]


def _find_heading(path: Path, lines: Sequence[str]) -> tuple[int, str]:
    """The line that names the columns, below any title, and the separator that splits it into the most of them."""
    filled = [index for index, line in enumerate(lines) if line.strip()]
    for index in filled[:_MOST_TITLE_LINES]:
        splits = {each: next(csv.reader([lines[index]], delimiter=each, skipinitialspace=True)) for each in _SEPARATORS}
        usable = [each for each, cells in splits.items() if has_format(dict.fromkeys(cells, "named"))]
        if usable:
            return index, max(usable, key=lambda each: len(KNOWN_COLUMNS & set(map(column_name, splits[each]))))
    first = lines[filled[0]].strip()[:200] if filled else ""
    raise ValueError(f"{path} has no line that names its columns; its first line is {first!r}. {WANTED}")


def _records(lines: Sequence[str], start: int, dialect: dict[str, Any]) -> dict[int, list[str]]:
    """Each record's cells, by the line on which it starts. An error's message is that line."""
    reader = csv.reader(lines[start:], strict=True, **dialect)
    records, line = {}, start + 1
    try:
        for cells in reader:
            records[line] = cells
            line = start + reader.line_num + 1
    except csv.Error:
        raise csv.Error(line) from None
    return records


def _csv_row(names: Sequence[str], cells: Sequence[str], line: int, separator: str) -> Row:
    if "".join(cells[len(names) :]).strip():
        fault = f"it has {len(cells)} cells under {len(names)} headings; quote each cell that holds {separator!r}"
        return Row(None, line, fault)
    return Row(dict(zip(names, cells, strict=False)), line)
