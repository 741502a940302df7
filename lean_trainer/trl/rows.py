"""Conversations that `SFTTrainer` would misread: ShareGPT's roles, and a string `prompt` beside `messages`."""

from collections.abc import Mapping
from typing import Any

from ..chats.messages import ROLES, is_conversation
from ..utils import compat

_COLUMNS = ("messages", "conversations")


def _first_row(dataset: Any) -> Mapping[str, Any]:
    """Empty where reading it could lose it."""
    if not hasattr(dataset, "column_names") or "input_ids" in (dataset.column_names or ()):
        return {}
    if hasattr(dataset, "__len__"):
        return dataset[0] if len(dataset) and dataset.format["type"] != "custom" else {}
    if compat.is_read_from_tables(dataset) or "conversations" in (dataset.column_names or ()):
        return next(iter(dataset), {})
    return {}


def _column(row: Mapping[str, Any]) -> str | None:
    return next((name for name in _COLUMNS if is_conversation(row.get(name))), None)


def _has_stray_prompt(row: Mapping[str, Any]) -> bool:
    return "prompt" in row and "completion" not in row


def _role(message: Mapping[str, Any]) -> str:
    return message.get("role") or message["from"]


def is_untidy(dataset: object) -> bool:
    row = _first_row(dataset)
    name = _column(row)
    if name is None:
        return False
    return _has_stray_prompt(row) or any(_role(each) in ROLES or "from" in each for each in row[name])


def tidy(dataset: Any, template: str) -> Any:
    if not is_untidy(dataset):
        return dataset
    row = _first_row(dataset)
    if _has_stray_prompt(row):
        dataset = dataset.remove_columns("prompt")
    return dataset.map(_with_usual_roles, fn_kwargs={"name": _column(row), "template": template})


def _with_usual_roles(row: Mapping[str, Any], name: str, template: str) -> dict[str, Any]:
    """A role that the template names itself stays."""
    messages = []
    for message in row[name]:
        role = _role(message)
        is_known = f"'{role}'" in template or f'"{role}"' in template
        if role == "function_call" and not is_known:
            raise ValueError("SFTTrainer cannot read ShareGPT's `function_call` turns. Pass tokenize_dataset's result.")
        messages.append(
            message | {"role" if message.get("role") else "from": role if is_known else ROLES.get(role, role)}
        )
    return {name: messages}
