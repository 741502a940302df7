"""The values in a row: made plain, held to the limits, and read so that whatever is left over can be named."""

import ast
import datetime
import inspect
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
from transformers.utils import get_json_schema

MOST_CHARACTERS = 16_000_000  # in a row
MOST_LEVELS = 100  # of lists and dicts within each other
TOO_LARGE = f"it is larger than the limit of {MOST_CHARACTERS:,} characters; split it"
TOO_DEEP = f"its lists and dicts are nested more than {MOST_LEVELS} deep"
TOO_MANY_DIGITS = "it has a number with thousands of digits; put that in quotation marks"
_LARGEST_NUMBER = 10**4000  # Python does not write out much larger ones
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


class UnusableRowError(ValueError):
    """The fault lies in one row of the data."""


class WrittenNumber(float):
    """A number from a JSON file, which remembers that it was written as 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text


@dataclass(frozen=True)
class Opaque:
    """Stands for a value that is neither text nor JSON, such as an image."""

    kind: str


class Cleaner:
    """Copies values into JSON's types, whatever library they came from. `size` counts their characters."""

    def __init__(self) -> None:
        self.size = 0

    def copy(self, value: Any, level: int = 0, is_from_arrow: bool = False) -> Any:
        """pandas holds Arrow's lists as arrays, whose dicts have the keys of all rows, and floats for integers."""
        self.size += len(value) if isinstance(value, str) else 1
        if self.size > MOST_CHARACTERS:
            raise UnusableRowError(TOO_LARGE)
        if level > MOST_LEVELS:
            raise UnusableRowError(TOO_DEEP)
        if isinstance(value, str):
            return _whole_text(value)
        if isinstance(value, Mapping):
            items = [(key, each) for key, each in value.items() if each is not None or not is_from_arrow]
            return {self.copy(str(key)): self.copy(each, level + 1, is_from_arrow) for key, each in items}
        if isinstance(value, list | tuple):
            return [self.copy(each, level + 1, is_from_arrow) for each in value]
        if isinstance(value, float) and is_from_arrow and value.is_integer():
            return int(value)
        if isinstance(value, int) and abs(value) > _LARGEST_NUMBER:
            raise UnusableRowError(TOO_MANY_DIGITS)
        if isinstance(value, float) and math.isnan(value):  # an empty cell in pandas
            return None
        if value is None or isinstance(value, int | float | Opaque):
            return value
        return self.copy(_converted(value), level, isinstance(value, np.ndarray) and value.dtype == object)


def _whole_text(text: str) -> str:
    if not text.isascii() and (half := _HALF_A_CHARACTER.search(text)):
        raise UnusableRowError(f"it holds {half[0]!r}, which is half of an emoji or of another character; remove it")
    return str(text)


def _converted(value: Any) -> object:
    if isinstance(value, Decimal | np.floating):
        return WrittenNumber(str(value))
    if isinstance(value, datetime.date):  # `datasets` reads "2024-05-03" in a JSON file as midnight of that day
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, datetime.time | np.datetime64 | UUID | PurePath):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode()
        except UnicodeError:
            return Opaque("string of bytes that is not UTF-8")
    if inspect.isroutine(value):  # a tool
        return get_json_schema(value)
    return Opaque(type(value).__name__)


def as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, WrittenNumber):
        return value.text
    return json.dumps(value, ensure_ascii=False, default=_as_json)


def _as_json(value: object) -> object:
    if isinstance(value, Opaque):
        raise UnusableRowError(f"it holds a {value.kind}, where text is needed")
    return _converted(value)


def decoded(value: object, what: str) -> Any:
    """A list or a dict, which a table's cell holds as JSON or in Python's notation."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except RecursionError:
        raise UnusableRowError(TOO_DEEP) from None
    except ValueError as error:
        try:
            parsed = ast.literal_eval(value.strip())
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise UnusableRowError(f"{what} is not valid JSON ({error})") from None
    return Cleaner().copy(parsed)


def is_filled(value: object) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None and not (isinstance(value, list | tuple) and not value)


def texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(each)


@lru_cache(maxsize=1024)
def usual_name(name: object) -> str:
    """`System Prompt` and `systemPrompt` are both `system_prompt`."""
    return "_".join(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower().split())


class Fields:
    """A dict's values by the usual names of their keys. `unread` holds those that nothing has taken yet."""

    def __init__(self, given: Mapping[str, Any], counts: Callable[[object], bool] = is_filled) -> None:
        self.names = list(given)
        self.unread = {name: value for name, value in given.items() if counts(value)}
        self.given = {usual_name(name): name for name in (*given, *self.unread)}

    def first(self, *names: str) -> str | None:
        return next((name for name in names if self.given.get(name) in self.unread), None)

    def peek(self, *names: str) -> Any:
        if (name := self.first(*names)) is None:
            return None
        return self.unread[self.given[name]]

    def take(self, *names: str) -> Any:
        """The first of these that has a value, or None."""
        if (name := self.first(*names)) is None:
            return None
        return self.unread.pop(self.given[name])
