"""A released path of a class that lives in `trl/trainers.py`."""

from .trl.trainers import LeanSFTTrainer

__all__ = ["LeanSFTTrainer"]
