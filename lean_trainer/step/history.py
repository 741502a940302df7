"""What a step has done so far, so that a repeat sees nothing of the attempt that was lost.

Trainer's loop and the callbacks run between a step's micro-batches, and their changes stay. So each call of the
objective has its own record, of only what that call changed.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from transformers import Trainer

from ..core import RunContext
from ..utils import compat
from ..utils.journal import Journal
from ..utils.settings import Settings
from ..utils.state import RandomState, Snapshot
from .reachable import Reachable


class TrainerState:
    """The random state and the trainer's attributes, such as the metrics that an objective appends to."""

    def __init__(self, trainer: Trainer) -> None:
        self.random = RandomState(trainer.args.device)
        self.attributes = Snapshot().add(vars(trainer), 3, _data_of(trainer)).add(vars(trainer.state), 0)

    def restore(self) -> None:
        self.random.restore()
        self.attributes.restore()


def _data_of(trainer: Trainer) -> set[int]:
    return {id(trainer.train_dataset), id(trainer.eval_dataset)}


@dataclass
class Call:
    """One call of an objective."""

    journal: Journal
    iterator: str | None = None  # the class of one that the objective may advance
    undoers: list[Callable[[], object]] = field(default_factory=list)


class History:
    """`settings` are the model's, for an objective that may change them."""

    def __init__(self, trainer: Trainer, context: RunContext, settings: Callable[[], Settings]) -> None:
        self.trainer, self.context, self.settings = trainer, context, settings
        self.calls: list[Call] = []
        self.kept = 0  # of those, which earlier attempts have finished
        self.has_gradients = False  # the latest attempt has begun a backward

    @contextmanager
    def recording(self) -> Iterator[Call]:
        """For code that changes nothing but the trainer's attributes and the random state."""
        state, call = TrainerState(self.trainer), Call(Journal(only=()))
        self.calls.append(call)
        try:
            yield call
        finally:
            call.undoers += state.random.restore, state.attributes.changes().undo

    @contextmanager
    def recording_everything(self, batch: object) -> Iterator[Call]:
        """For an objective of which nothing is known. Enter it outside the savings."""
        trainer, settings = self.trainer, self.settings()
        skipped = {id(trainer), id(trainer.model), id(trainer.model_wrapped), id(trainer.optimizer), *_data_of(trainer)}
        methods = [vars(kind).get(name) for kind in type(trainer).__mro__ for name in compat.OBJECTIVE_METHODS]
        attributes = [value for name, value in vars(trainer).items() if not name.startswith("_lean")]
        reachable, reading = Reachable([batch, *methods, *attributes], skipped), settings.read()
        with self.recording() as call:
            # Sharded weights are gathered in place, by code that is not the objective's.
            call.journal = Journal(only=_tensors_of(batch) if self.context.sharding else None)
            call.iterator = reachable.iterator
            try:
                yield call
            finally:
                call.undoers += *reachable.restorers, reachable.containers.changes().undo, call.journal.undo
                if not self.context.sharding:
                    call.undoers.append(partial(settings.restore, reading))

    def keep(self) -> None:
        """The attempt has succeeded."""
        self.kept = len(self.calls)
        self.has_gradients = False

    def forget(self) -> None:
        """The attempt has succeeded, and is never to be undone."""
        del self.calls[self.kept :]

    def lost_calls(self) -> list[Call]:
        """Once a backward has begun, the earlier micro-batches' gradients are lost too."""
        return self.calls if self.has_gradients else self.calls[self.kept :]

    def can_be_undone(self) -> bool:
        return all(call.journal.is_whole and not call.iterator for call in self.lost_calls())

    def undo(self) -> None:
        for call in reversed(self.lost_calls()):
            for undo in call.undoers:
                undo()
        if self.has_gradients:
            self.trainer.model.zero_grad()
            self.kept = 0
        del self.calls[self.kept :]
        self.has_gradients = False


def _tensors_of(batch: object) -> list[Tensor]:
    values = dict(batch) if isinstance(batch, Mapping) else batch
    return [each for each in compat.tree_leaves(values) if type(each) is Tensor]
