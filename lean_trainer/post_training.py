"""The mixin on TRL's trainers for preferences, reinforcement learning, reward models and distillation.

Each keeps its stock trainer's arguments, loss, batches and scaling, and takes `lean=LeanConfig(...)` as well.
"""

from .trainer import LeanMixin

try:
    from trl import DistillationTrainer, DPOTrainer, GRPOTrainer, KTOTrainer, RewardTrainer, RLOOTrainer
except ModuleNotFoundError as error:
    raise ImportError("This trainer needs TRL. Install it with `pip install trl`.") from error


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
