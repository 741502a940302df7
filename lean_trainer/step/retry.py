"""What happens when work is lost, in training or evaluation: it is repeated if it may be, and otherwise the run stops.

Work is lost when a saving turns out to be wrong for it, a hook begins to act, fp16 overflows or memory runs out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from ..evidence.guard import Doubt
from ..utils import compat, system
from ..utils.distributed import world_size
from ..utils.fallback import ACTING_HOOK, Fallback
from .history import History
from .loss_scale import Overflow
from .run import Run

Result = TypeVar("Result")


@dataclass(frozen=True)
class Retry:
    run: Run
    history: History
    may_repeat: Callable[[], bool]  # whether the objective may be called again
    fall_back: Callable[[Fallback], None]
    start_again: Callable[[], None]  # called before a repeat, on all ranks that make it

    def __call__(self, attempt: Callable[[], Result]) -> Result:
        """The result of the first attempt that succeeds."""
        cured: list[tuple[str, ...]] = []
        while True:
            try:
                return attempt()
            except (Doubt, Overflow, RuntimeError, MemoryError) as error:
                problem = error.problem if isinstance(error, Doubt) else error
                is_again = isinstance(problem, Fallback) and problem.savings in cured
                if is_again or not self._may_cure(error):
                    self._give_up(error)
                if system.is_out_of_memory(error):
                    self.run.planner.tighten(error)
                fallback = problem.with_traceback(None) if isinstance(problem, Fallback) else None
                del problem  # its traceback holds the attempt's activations
            self.history.undo()
            system.release(self.run.context.device)
            if fallback is not None:
                cured.append(fallback.savings)
            if fallback is not None and fallback is not ACTING_HOOK:
                self.fall_back(fallback)
            self.start_again()

    def _may_cure(self, error: BaseException) -> bool:
        """Only what all ranks agree on can be repeated once they have exchanged gradients."""
        context, has_gradients = self.run.context, self.history.has_gradients
        if not self.may_repeat() or (has_gradients and not context.may_discard_gradients):
            return False
        if isinstance(error, Doubt | Overflow):
            return True
        if isinstance(error, Fallback):
            return world_size() == 1 or not has_gradients
        return system.is_out_of_memory(error) and world_size() == 1 and not context.sharding

    def _give_up(self, error: BaseException) -> NoReturn:
        """Save the last good step, if all ranks are here to do so, and name the setting that avoids the problem."""
        problem = error.problem if isinstance(error, Doubt) else error
        if not isinstance(problem, Fallback):
            raise error
        trainer = self.run.contract.trainer
        when = f"after step {trainer.state.global_step}" if trainer.state.global_step else "before its first step"
        message = (
            f"The run stopped {when}, because {problem.reason}. That showed too late for the stock way to take over, "
            "and no step has been taken on the doubtful result. "
        )
        if self.history.has_gradients:
            trainer.model.zero_grad()
        has_trained = trainer.is_in_train and self.run.known.steps and not self.run.context.is_trial
        if not has_trained or not (isinstance(error, Doubt) or world_size() == 1):
            raise RuntimeError(f"{message}Pass lean={problem.remedy}.") from None
        if self.history.starts:
            self.history.starts[0].restore()
        folder = compat.save_checkpoint(trainer)
        raise RuntimeError(
            f"{message}Pass lean={problem.remedy}, and go on with train(resume_from_checkpoint={folder!r})."
        ) from None
