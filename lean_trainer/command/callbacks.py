"""What `lean-train` adds to the training loop: a checkpoint on a signal, and an estimate of the time that is left."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..utils.distributed import gather, is_first_rank, world_size

_LONGEST_UNSAVED = 1800  # seconds
_TIMED_STEPS = 3


class Interrupted(BaseException):
    """Like `KeyboardInterrupt`, it is no error, so nothing takes it for a failed step."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number, self.message = number, message


@contextmanager
def handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Ctrl-C and SIGTERM go to the handler. Only the main thread gets signals."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


class SavingOnSignal(TrainerCallback):
    """Lets the step end, saves a checkpoint and stops. It also saves where none has been for half an hour."""

    def __init__(self) -> None:
        self.number = self.agreed = 0
        self.saved_at = time.monotonic()

    def handle(self, number: int, frame: object) -> None:
        """A launcher may pass a signal on several times, so only a second Ctrl-C stops at once."""
        if self.number == number == signal.SIGINT and world_size() == 1:
            raise Interrupted(number, "Stopped at once. The same command goes on from the last checkpoint.")
        self.number = number
        if is_first_rank():
            os.write(2, b"\nSaving a checkpoint after this step. Press Ctrl-C again to stop without one.\n")

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        is_due = args.save_strategy != "no" and time.monotonic() - self.saved_at > _LONGEST_UNSAVED
        number, anywhere_due = map(max, gather([self.number, is_due], args.device))
        self.agreed = int(number)
        ends_an_epoch = float(state.epoch).is_integer() or state.global_step >= state.max_steps
        if number and ends_an_epoch and args.eval_strategy == "epoch":  # a resumed run would not come back to it
            control.should_evaluate = True
        control.should_save |= bool(number or anywhere_due)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.saved_at = time.monotonic()
        if self.agreed:
            message = f"Step {state.global_step:,} of {state.max_steps:,} is saved. The same command goes on from it."
            raise Interrupted(self.agreed, message)


class TimeLeft(TrainerCallback):
    """The first step is not timed, as it holds the checks. `evaluation` is the seconds that one takes."""

    def __init__(self, say: Callable[[str], None], evaluation: float) -> None:
        self.say, self.evaluation = say, evaluation
        self.seconds: list[float] = []

    def on_step_begin(self, *args: object, **_: object) -> None:
        self.start = time.monotonic()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.seconds.append(time.monotonic() - self.start)
        if len(self.seconds) != _TIMED_STEPS + 1:
            return
        left, each = state.max_steps - state.global_step, sum(self.seconds[1:]) / _TIMED_STEPS
        evaluations = {"steps": left / max(1, state.eval_steps or 1), "epoch": state.num_train_epochs}
        total = left * each + evaluations.get(args.eval_strategy, 0) * self.evaluation
        self.say(f"\nA step takes {each:.1f} s, so training will take about {timedelta(seconds=round(total))} more.")
