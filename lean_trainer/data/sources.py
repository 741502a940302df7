"""The rows of a dataset, a list, files or a folder, one at a time and each with its place."""

import os
import re
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from .files import KINDS, Row, kind_of, read_file
from .formats import Choice

_OTHER_SPLIT = re.compile(r"(?<![a-z])(test|dev|val|valid|validation|eval)(?![a-z])")


class Source:
    """`done` of `total` have been read: bytes of files, or else rows."""

    def __init__(self, given: Any, choice: Choice) -> None:
        if isinstance(given, Mapping):
            raise TypeError(
                f"The source is a {type(given).__name__} with the keys {list(given)}. Pass one split of a dataset, a "
                "list of rows or a file's path."
            )
        paths = _paths_in(given)
        self.given, self.choice, self.done = given, choice, 0
        self.files = [file for path in paths for file in _files_of(path)]
        self.name = str(paths[0]) if len(paths) == 1 else "the data"
        self.total = len(given) if isinstance(given, Sized) else None
        if self.files:
            self.total = sum(file.stat().st_size for file in self.files)

    def __iter__(self) -> Iterator[Row]:
        if not self.files:
            for row in _rows_of(self.given):
                self.done += 1
                yield row
        for file in self.files:
            start, name = self.done, str(file) * (len(self.files) > 1)
            with file.open("rb", buffering=0) as raw:
                for row in (
                    _parquet_rows(file, raw) if kind_of(file) == "parquet" else read_file(file, raw, self.choice)
                ):
                    self.done = start + raw.tell()
                    yield replace(row, file=name)
            self.done = start + file.stat().st_size


def _paths_in(given: object) -> list[Path]:
    """A list of strings is one of paths if each looks like one, or if one is a file and none is a sentence."""
    if isinstance(given, str | os.PathLike):
        return [Path(given).expanduser()]
    if not isinstance(given, list | tuple) or not all(isinstance(each, str | os.PathLike) for each in given):
        return []
    names = [os.path.expanduser(each) for each in given]
    is_word = [len(name.split()) == 1 for name in names]
    looks = (os.path.exists(name) or (word and kind_of(Path(name))) for name, word in zip(names, is_word, strict=True))
    if any(isinstance(each, os.PathLike) for each in given) or all(looks):
        return list(map(Path, names))
    if all(is_word) and any(map(os.path.isfile, names)):
        return list(map(Path, names))
    return []


def _files_of(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is not a file or a folder. For a dataset on the Hub, use datasets.load_dataset."
        )
    files = _files_under(path) if path.is_dir() else [path]
    for file in files:
        if kind_of(file) is None:
            raise ValueError(f"{file} is of an unknown kind. Use files whose names end in {', '.join(KINDS)}.")
    return files


def _files_under(folder: Path) -> list[Path]:
    """A folder holds either documents or files of rows. Hidden files do not count, nor does a README beside rows."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    files = [file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts)]
    if not files:
        raise ValueError(f"{folder} holds no files.")
    if all(kind_of(file) in ("text", None) for file in files):
        return files
    files = [file for file in files if file.stem.upper() not in ("README", "LICENSE")]
    is_other_split = [bool(_OTHER_SPLIT.search(str(file.relative_to(folder)).lower())) for file in files]
    for file, is_other in zip(files, is_other_split, strict=True):
        if kind_of(file) == "text" or (is_other and not all(is_other_split)):
            what = "a document" if kind_of(file) == "text" else "named as another split"
            raise ValueError(f"{file} is {what}, unlike the other files in {folder}. List the files that you mean.")
    return files


def _rows_of(source: Any) -> Iterator[Row]:
    if hasattr(source, "to_records"):  # a pandas DataFrame
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    features = getattr(source, "features", None)
    if features and source.__class__.__module__.startswith("datasets.") and not _has_transform(source):
        source = source.with_format(None)
    return (Row(without_filler(value, features)) for value in source)


def _parquet_rows(path: Path, raw: BinaryIO) -> Iterator[Row]:
    import pyarrow
    from datasets import Dataset
    from pyarrow import parquet

    try:
        for batch in parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False).iter_batches(256):
            yield from _rows_of(Dataset(pyarrow.Table.from_batches([batch]), fingerprint="unused"))
    except (OSError, pyarrow.ArrowException) as error:
        raise ValueError(f"{path} cannot be read: {error}. Check that it is whole and has rows.") from None


def without_filler(value: Any, feature: Any) -> Any:
    """Arrow gives every dict in a column the keys of all of them, with None for those that it never had."""
    if isinstance(feature, Mapping) and isinstance(value, Mapping):
        return {key: without_filler(each, feature.get(key)) for key, each in value.items() if each is not None}
    if hasattr(feature, "feature") and isinstance(value, list):
        return [without_filler(each, feature.feature) for each in value]
    if hasattr(feature, "int2str") and type(value) is int and value >= 0:  # a class, which is learnt by its name
        return feature.int2str(value)
    return value


def _has_transform(dataset: Any) -> bool:
    return getattr(dataset, "format", {}).get("type") == "custom"
