"""What the calls of a step have logged and drawn, so that a repeat of them starts where they did.

Only this package's objectives and declared ones are ever repeated, so nothing here looks at a user's state.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..utils.state import RandomState
from .contract import Contract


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
