"""TRL's `max_length`. Its default cuts nothing that the model can hold, and a chosen one is obeyed and counted."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from transformers import AutoConfig

from ..labels.peek import lengths_of_rows
from ..utils import compat
from ..utils.distributed import is_first_rank

STREAM_SAMPLE = 256


def is_default(config: Any) -> bool:
    """The default is the very object that the class holds, where an equal number from the user is another one."""
    default = next((field.default for field in fields(config) if field.name == "max_length"), None)
    return default is not None and config.max_length is default


def limit_of(config: Any, model: Any) -> int | None:
    """`model` is the trainer's first argument, which may be a name."""
    if not is_default(config):
        return config.max_length
    if isinstance(model, str):
        given = {"trust_remote_code": getattr(config, "trust_remote_code", False)} | (config.model_init_kwargs or {})
        hub = ("trust_remote_code", "revision", "subfolder", "cache_dir", "token", "max_position_embeddings")
        model_config = AutoConfig.from_pretrained(model, **{name: given[name] for name in hub if name in given})
    else:
        model_config = model.config
    positions = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    return max(positions, config.max_length) if isinstance(positions, int) else None


def sample_of(dataset: Any) -> Any:
    """The whole of a dataset, or the first rows of a stream; none of a stream that may be unable to start again."""
    if hasattr(dataset, "__len__"):
        return dataset
    return list(itertools.islice(dataset, STREAM_SAMPLE)) if compat.is_read_from_tables(dataset) else []


def report_long_rows(rows: Any, dropped: int, limit: int, name: str) -> None:
    """`rows` come from `sample_of`, and are not cut yet."""
    lengths: Sequence[int] = lengths_of_rows(rows)
    cut = sum(length > limit for length in lengths)
    findings = [f"TRL dropped {dropped:,} rows"] if dropped > 0 else []
    if cut:
        longest = max(lengths)
        findings.append(f"it cuts {cut:,} of the {len(lengths):,} rows checked, whose longest has {longest:,} tokens")
    if findings and is_first_rank():
        warnings.warn(
            f"The {name} dataset has rows longer than max_length={limit}: {', and '.join(findings)}. The model does "
            "not learn from what is left out; raise max_length or shorten the prompts.",
            stacklevel=2,
        )
