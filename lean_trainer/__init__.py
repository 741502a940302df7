"""The gradients of transformers' `Trainer` in a fraction of the memory and time."""

from typing import TYPE_CHECKING, Any

from .adapters.prepare import prepare_for_training
from .adapters.qalora import get_qalora_model
from .config import LeanConfig
from .labels import LabelCheckCallback, NoSupervisedTokensError
from .loss.functional import fused_linear_cross_entropy
from .memory.checkpointing import offloaded_checkpointing
from .memory.estimate import estimate_memory
from .trainer import LeanMixin, LeanTrainer

if TYPE_CHECKING:
    from .sft import LeanSFTTrainer as LeanSFTTrainer

__version__ = "0.1.0"

# LeanSFTTrainer is public too. It is not listed, so that `import *` works without trl.
__all__ = [
    "LabelCheckCallback",
    "LeanConfig",
    "LeanMixin",
    "LeanTrainer",
    "NoSupervisedTokensError",
    "estimate_memory",
    "fused_linear_cross_entropy",
    "get_qalora_model",
    "offloaded_checkpointing",
    "prepare_for_training",
]


def __getattr__(name: str) -> Any:
    if name == "LeanSFTTrainer":
        from .sft import LeanSFTTrainer

        return LeanSFTTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
