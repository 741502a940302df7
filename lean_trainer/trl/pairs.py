"""DPO for `lean-train`, on rows that hold a chosen and a rejected sequence with their labels."""

from collections.abc import Mapping
from typing import Any

from trl import DPOConfig

from ..core import IGNORE
from .trainers import LeanDPOTrainer


class PairTrainer(LeanDPOTrainer):
    """The model's adapter must be new, so that the reference is the model without it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if "ref" in self.model.peft_config:  # TRL's copy of the adapter, which every checkpoint would hold too
            self.model.delete_adapter("ref")

    def _prepare_dataset(self, *args: Any, **kwargs: object) -> object:
        return args[0].map(_as_trls_columns, remove_columns=["input_ids", "labels"])


def pair_arguments(beta: float, **settings: Any) -> DPOConfig:
    """The rows are cut already, and layers are checkpointed only on request or as the budget needs."""
    return DPOConfig(beta=beta, max_length=None, **{"gradient_checkpointing": False} | settings)


def _as_trls_columns(row: Mapping[str, Any]) -> dict[str, list[int]]:
    columns: dict[str, list[int]] = {}
    for name, ids, labels in zip(("chosen", "rejected"), row["input_ids"], row["labels"], strict=True):
        learnt = [at for at, label in enumerate(labels) if label != IGNORE]
        columns |= {"prompt_ids": ids[: learnt[0]], f"{name}_ids": ids[learnt[0] : learnt[-1] + 1]}
    return columns
