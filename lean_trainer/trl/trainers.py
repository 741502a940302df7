"""The mixin on TRL's trainers. This is the only module that needs trl when it is imported.

Each keeps its stock trainer's arguments and results, and takes `lean=LeanConfig(...)` as well.
"""

from ..trainer import LeanMixin

try:
    from trl import DistillationTrainer, DPOTrainer, GRPOTrainer, KTOTrainer, RewardTrainer, RLOOTrainer, SFTTrainer
except ModuleNotFoundError as error:
    raise ImportError(
        "LeanSFTTrainer needs TRL, as do the other trainers built on it. Run `pip install trl`."
    ) from error


class LeanSFTTrainer(LeanMixin, SFTTrainer):
    """`SFTTrainer` on regrouped packs, with a loss that builds no logits."""


class LeanDPOTrainer(LeanMixin, DPOTrainer):
    """`DPOTrainer` without padding, in which a pair's prompt is computed once."""


class LeanKTOTrainer(LeanMixin, KTOTrainer):
    """`KTOTrainer` without padding."""


class LeanGRPOTrainer(LeanMixin, GRPOTrainer):
    """`GRPOTrainer`, in which the generations of one micro-batch are scored on one copy of their prompt."""


class LeanRLOOTrainer(LeanMixin, RLOOTrainer):
    """`RLOOTrainer`, in which the generations of one micro-batch are scored on one copy of their prompt."""


class LeanRewardTrainer(LeanMixin, RewardTrainer):
    """`RewardTrainer` without padding, in which a pair's prompt is computed once."""


class LeanDistillationTrainer(LeanMixin, DistillationTrainer):
    """`DistillationTrainer` without padding, for the student and the teacher."""
