"""The one retry loop, for training and evaluation.

    for attempt in retrying(history, responses):
        with attempt:
            ...

An attempt is lost when a saving falls back, a hook begins to act, fp16 overflows or memory runs out. It is then undone,
the cause is dealt with, and the body runs again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import TracebackType

from ..evidence.guard import HookActs
from ..utils import system
from ..utils.distributed import world_size
from ..utils.fallback import Fallback
from .history import History
from .loss_scale import Overflow


@dataclass(frozen=True)
class Responses:
    fall_back: Callable[[Fallback], None]
    check_again: Callable[[], None]
    tighten: Callable[[BaseException], None]  # it raises if there is no way to need less memory
    may_repeat: bool  # whatever has happened; without it, only an attempt that has spoilt nothing is repeated

    def without_planner(self) -> "Responses":
        """For work whose memory is not planned. One error may have come from fragmentation, so it gets one repeat."""
        errors: list[str] = []

        def allow_one(error: BaseException) -> None:
            if errors:
                raise error
            errors.append(str(error))

        return replace(self, tighten=allow_one)


class Attempt:
    def __init__(self, history: History, responses: Responses, earlier: list[BaseException]) -> None:
        self.history, self.responses, self.earlier = history, responses, earlier
        self.problem: BaseException | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if error is None or not self._is_curable(error) or not self.history.can_be_undone():
            return False
        if system.is_out_of_memory(error):
            self.responses.tighten(error)
        self.problem = error.with_traceback(None)  # which holds the attempt's activations
        return True

    def _is_curable(self, error: BaseException) -> bool:
        history = self.history
        if isinstance(error, Fallback):
            is_again = any(isinstance(each, Fallback) and each.savings == error.savings for each in self.earlier)
            spoils_others = history.has_gradients and (history.kept > 0 or world_size() > 1)
            return not is_again and (self.responses.may_repeat or not spoils_others)
        if isinstance(error, HookActs | Overflow):
            return True
        return self.responses.may_repeat and system.is_out_of_memory(error)


def retrying(history: History, responses: Responses) -> Iterator[Attempt]:
    problems: list[BaseException] = []
    while True:
        attempt = Attempt(history, responses, problems)
        yield attempt
        problem = attempt.problem
        if problem is None:
            return
        problems.append(problem)
        history.undo()
        system.release(history.context.device)
        if isinstance(problem, Fallback):
            responses.fall_back(problem)
        elif not isinstance(problem, Overflow):
            responses.check_again()
