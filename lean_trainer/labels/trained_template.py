"""The chat template that the data was labelled with, where that is not the tokenizer's own.

A dataset from `tokenize_dataset` carries it in its description. For rows that have lost that, or never had it, the
template that was last used with the tokenizer is taken if a row bears it out.
"""

import weakref
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..chats.template import Template
from .nested import DESCRIPTION, description_of, flatten, is_ours

_MARK = "\nIts chat template follows.\n"
_last_used: weakref.WeakKeyDictionary[PreTrainedTokenizerBase, str | None] = weakref.WeakKeyDictionary()


def note_use(template: Template) -> str:
    """Returns the description for a dataset that is labelled with this template."""
    given = template.options.get("chat_template")
    text = _last_used[template.tokenizer] = template.tokenizer.get_chat_template(given) if given else None
    return DESCRIPTION if text is None else DESCRIPTION + _MARK + text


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
    return text if all(part in shown for part in parts) else None
