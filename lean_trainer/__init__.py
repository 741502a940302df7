"""The gradients of transformers' `Trainer` in a fraction of the memory and time."""

import importlib
from typing import TYPE_CHECKING, Any

from .adapters.prepare import prepare_for_training
from .adapters.qalora import get_qalora_model
from .config import LeanConfig
from .data.chat import tokenize_chat
from .data.label_check import LabelCheckCallback, NoSupervisedTokensError
from .data.modelfile import ollama_modelfile
from .data.tokenize import tokenize_dataset
from .estimate import estimate_memory
from .loss.functional import fused_linear_cross_entropy
from .memory.layer_scope import offloaded_checkpointing
from .models.export import save_merged
from .models.load import load_model
from .trainer import LeanMixin, LeanTrainer
from .trl import contracts as _contracts  # noqa: F401  defining them is what makes the mixin know these trainers

if TYPE_CHECKING:
    from .trl.trainers import LeanDistillationTrainer as LeanDistillationTrainer
    from .trl.trainers import LeanDPOTrainer as LeanDPOTrainer
    from .trl.trainers import LeanGRPOTrainer as LeanGRPOTrainer
    from .trl.trainers import LeanKTOTrainer as LeanKTOTrainer
    from .trl.trainers import LeanRewardTrainer as LeanRewardTrainer
    from .trl.trainers import LeanRLOOTrainer as LeanRLOOTrainer
    from .trl.trainers import LeanSFTTrainer as LeanSFTTrainer

__version__ = "0.4.0"

# The trainers built on TRL's are public too. They are not listed, so that `import *` works without trl.
__all__ = [
    "LabelCheckCallback",
    "LeanConfig",
    "LeanMixin",
    "LeanTrainer",
    "NoSupervisedTokensError",
    "estimate_memory",
    "fused_linear_cross_entropy",
    "get_qalora_model",
    "load_model",
    "offloaded_checkpointing",
    "ollama_modelfile",
    "prepare_for_training",
    "save_merged",
    "tokenize_chat",
    "tokenize_dataset",
]
_NEED_TRL = [f"Lean{name}Trainer" for name in ("SFT", "DPO", "KTO", "GRPO", "RLOO", "Reward", "Distillation")]


def __getattr__(name: str) -> Any:
    if name in _NEED_TRL:
        return getattr(importlib.import_module(".trl.trainers", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
