"""The values in a row."""

import ast
import datetime
import json
from typing import Any


class UnusableRowError(ValueError):
    """The fault lies in one row of the data."""


class WrittenNumber(float):
    """A number from a JSON file, which remembers that it was written as 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text


def as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, datetime.date):  # `datasets` reads "2024-05-03" in a JSON file as midnight of that day
        return value.isoformat().removesuffix("T00:00:00")
    return json.dumps(value, ensure_ascii=False, default=as_text)


def decoded(value: object, what: str) -> Any:
    """A list or a dict, which a table's cell holds as JSON or in Python's notation."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        try:
            return ast.literal_eval(value.strip())
        except (SyntaxError, ValueError, TypeError):
            raise UnusableRowError(f"{what} is not valid JSON ({error})") from None
