"""Stopping GRPO and RLOO when every completion is cut and masked, so that nothing is learnt."""

import warnings

from transformers import Trainer

from ..labels.callback import NoSupervisedTokensError
from ..utils import compat
from ..utils.distributed import is_first_rank

_PATIENCE = 4  # steps
_ALL_MASKED = "_lean_all_masked"  # set for as long as no completion of the run has ended
_TOLD = "_lean_told_of_masked_completions"


def begin_counting(trainer: Trainer) -> None:
    """A resumed run has work to lose, and so is only warned."""
    if not trainer.state.global_step and trainer.is_in_train:
        vars(trainer)[_ALL_MASKED] = True


def check_masked_completions(trainer: Trainer) -> None:
    """After a micro-batch has been prepared. TRL's ratio is that of all ranks, so they stop together."""
    own, mode, step = vars(trainer), trainer.lean.label_check, trainer.state.global_step + 1
    if not getattr(trainer.args, "mask_truncated_completions", False) or mode == "off":
        return
    clipped = compat.trl_metrics(trainer)["train"].get("completions/clipped_ratio")
    if clipped and clipped[-1] < 1:
        own.pop(_ALL_MASKED, None)
        return
    cause = (
        f"reached max_completion_length={trainer.args.max_completion_length} and was masked by "
        "mask_truncated_completions, so the gradient is 0. Raise max_completion_length, or set "
        "mask_truncated_completions=False."
    )
    if _ALL_MASKED in own and step >= min(_PATIENCE, trainer.state.max_steps) and mode == "error":
        raise NoSupervisedTokensError(f"Every completion up to step {step} {cause}")
    if clipped and _TOLD not in own and is_first_rank():
        own[_TOLD] = True
        warnings.warn(f"Every completion of step {step} {cause}", stacklevel=2)
