"""A released path of classes that live in `trl/trainers.py`."""

from .trl.trainers import (
    LeanDistillationTrainer,
    LeanDPOTrainer,
    LeanGRPOTrainer,
    LeanKTOTrainer,
    LeanRewardTrainer,
    LeanRLOOTrainer,
)

__all__ = [
    "LeanDPOTrainer",
    "LeanDistillationTrainer",
    "LeanGRPOTrainer",
    "LeanKTOTrainer",
    "LeanRLOOTrainer",
    "LeanRewardTrainer",
]
