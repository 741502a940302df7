"""What happens when work is lost, in training or evaluation: it is repeated if it may be, and otherwise the run stops.

Work is lost when a saving turns out to be wrong for it, a hook begins to act, fp16 overflows or memory runs out.

The history
    What the calls of a step have logged and drawn, so that a repeat of them starts where they did. Only this package's
    objectives and declared ones are ever repeated, so nothing here looks at a user's state.

The loss scale
    Keeping fp16 from skipping a step that Trainer would take. A shared token gets the sum of its sequences' gradients,
    and a pack sums over several micro-batches. In fp16 such a sum can overflow at a loss scale that suits each of its
    terms. The step is then repeated at a lower scale.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import torch
from torch import nn

from .. import compat
from ..checks.guard import Doubt
from ..core import RunContext
from ..ops.tensors import RandomState
from ..saving import ACTING_HOOK, Fallback, Record
from ..utils import system
from ..utils.distributed import gather, world_size
from .contract import Contract
from .run import Run

_BACKOFF = 4.0
Result = TypeVar("Result")


class History:
    """Trainer's loop, the callbacks and generation run between the calls, and their changes stay."""

    def __init__(self, contract: Contract) -> None:
        self.contract = contract
        self.undoers: list[Callable[[], object]] = []
        self.starts: list[RandomState] = []  # of each call
        self.calls = 0  # since the latest undoing
        self.has_gradients = False  # a backward has begun since then

    @contextmanager
    def recording(self) -> Iterator[None]:
        if self.calls < len(self.starts):
            self.starts[self.calls].restore()
        else:
            self.starts.append(RandomState(self.contract.trainer.args.device))
        self.calls += 1
        with self.contract.recording(self.undoers):
            yield

    def undo(self) -> None:
        while self.undoers:
            self.undoers.pop()()
        if self.has_gradients:
            self.contract.trainer.model.zero_grad()
        self.calls, self.has_gradients = 0, False


class Overflow(Exception):
    """The loss scale has been lowered, so the step has to be run again."""


@dataclass
class LossScale:
    """The loss scale during the attempts at one step."""

    scaler: torch.amp.GradScaler | None
    model: nn.Module
    context: RunContext
    lowered_by: float = 1.0

    def check(self, records: Sequence[Record], micro_batches: int) -> None:
        """Raise `Overflow` if the step that made these records is worth repeating. All ranks call this together."""
        scaler, context = self.scaler, self.context
        if scaler is None or not scaler.is_enabled() or context.is_trial:
            return
        if context.sharding or not context.may_discard_gradients:
            return
        terms = max(record.most_summed for record in records)
        if any(record.has_regrouped for record in records):
            terms *= micro_batches
        overflows, counts = gather([terms > 1 and self._has_overflowed(), terms], context.device)
        if not any(overflows):
            return
        if self.lowered_by >= max(counts):  # Trainer's step would overflow too, so the scaler skips it as usual
            scaler.update(scaler.get_scale() * self.lowered_by)
            return
        scaler.update(scaler.get_scale() / _BACKOFF)
        self.lowered_by *= _BACKOFF
        raise Overflow

    def _has_overflowed(self) -> bool:
        groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for parameter in self.model.parameters():
            gradient = parameter.grad
            if gradient is not None and gradient.dtype != torch.bfloat16:
                values = gradient.coalesce().values() if gradient.is_sparse else gradient
                groups.setdefault((values.device, values.dtype), []).append(values)
        return any(map(compat.any_not_finite, groups.values()))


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
