"""Settings with which TRL's post-training trainers learn less than the data says, in silence."""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any

from transformers import Trainer

from ..utils import compat
from ..utils.distributed import is_first_rank

_SAMPLE = 2048
_TOLD = "_lean_told_of_masked_completions"


def report_long_rows(raw: Any, prepared: Any, config: Any, name: str) -> None:
    """Rows that `max_length` drops, and answers that the collator will cut, among the first rows."""
    limit = getattr(config, "max_length", None)
    if limit is None or not is_first_rank():
        return
    if not hasattr(raw, "__len__"):
        if not compat.is_read_from_tables(raw):  # any other stream may be unable to start again
            return
        dropped = 0
    else:
        is_unpaired = "chosen" in raw.column_names and "label" in prepared.column_names  # by KTO, into two rows
        dropped = len(raw) * (2 if is_unpaired else 1) - len(prepared)
    lengths = [_length(row) for row in itertools.islice(prepared, _SAMPLE)]
    cut = sum(length > limit for length in lengths)
    findings = [f"TRL dropped {dropped:,} rows"] if dropped > 0 else []
    if cut:
        findings.append(
            f"it cuts {cut:,} of the {len(lengths):,} rows checked, whose longest has {max(lengths):,} tokens"
        )
    if findings:
        warnings.warn(
            f"The {name} dataset has rows longer than max_length={limit}: {', and '.join(findings)}. The model does "
            "not learn from what is left out; raise max_length or shorten the prompts.",
            stacklevel=2,
        )


def _length(row: Mapping[str, Any]) -> int:
    answers = (len(row.get(name) or ()) for name in ("chosen_ids", "rejected_ids", "completion_ids"))
    return len(row.get("prompt_ids") or ()) + max(answers)


def report_masked_completions(trainer: Trainer) -> None:
    """Once, after a round of generation in which every completion reached the length limit."""
    if not getattr(trainer.args, "mask_truncated_completions", False) or _TOLD in vars(trainer):
        return
    clipped = compat.trl_metrics(trainer)["train"].get("completions/clipped_ratio")
    if clipped and clipped[-1] == 1 and trainer.lean.label_check != "off" and is_first_rank():
        vars(trainer)[_TOLD] = True
        warnings.warn(
            f"Every completion of step {trainer.state.global_step + 1} reached max_completion_length="
            f"{trainer.args.max_completion_length} and was masked by mask_truncated_completions, so the gradient is 0. "
            "Raise max_completion_length, or set mask_truncated_completions=False. Later cases are not reported.",
            stacklevel=2,
        )
