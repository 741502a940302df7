"""The mixin on TRL's `SFTTrainer`. The only module that imports trl."""

from .trainer import LeanMixin

try:
    from trl import SFTTrainer
except ModuleNotFoundError as error:
    raise ImportError("LeanSFTTrainer needs TRL. Install it with `pip install trl`.") from error


class LeanSFTTrainer(LeanMixin, SFTTrainer):
    """`SFTTrainer` with the same arguments and results, and `lean=LeanConfig(...)`."""
