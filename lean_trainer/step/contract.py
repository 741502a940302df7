"""What the step may assume of a trainer. A family of trainers declares more by subclassing `Contract`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from transformers import Trainer
from transformers.trainer_pt_utils import LabelSmoother

from ..core import Objective, Saving
from ..utils import compat
from .objectives import ModelLoss, NextTokenLoss


class Contract:
    """That of `Trainer` itself. Of the contracts that cover a trainer, the one defined last holds."""

    all: ClassVar[list[type["Contract"]]] = []
    name = "Trainer"
    generates = False  # preparing a micro-batch samples from the model

    def __init_subclass__(cls) -> None:
        Contract.all.append(cls)

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    @classmethod
    def covers(cls, kind: type) -> bool:
        """Whether this is the contract of a class among a trainer's bases."""
        return False

    def owners(self, method: str) -> list[object]:
        """The classes, other than Trainer and ours, that define a method; and the instance, if it has its own."""
        kinds = [kind for kind in type(self.trainer).__mro__ if method in vars(kind) and kind is not Trainer]
        owners: list[object] = [kind for kind in kinds if not kind.__module__.startswith("lean_trainer.")]
        return [*owners, self.trainer] if method in vars(self.trainer) else owners

    def overrides(self, method: str) -> bool:
        """Whether the method has a version that this package does not stand in for, above the mixin or below it."""
        return bool(self.owners(method))

    def is_declared(self) -> bool:
        """Whether its step runs none of the user's code, and changes only what `recording` takes back."""
        return not any(map(self.overrides, compat.LOSS_METHODS)) and not self.has_custom_loss()

    def has_custom_loss(self) -> bool:
        trainer = self.trainer
        return trainer.compute_loss_func is not None or type(trainer.label_smoother) not in (LabelSmoother, type(None))

    def recording(self, undoers: list[Callable[[], object]]) -> AbstractContextManager[None]:
        """Around one call of a declared step. It adds the functions that take back what the call has logged."""
        return nullcontext()

    def masks_padding(self) -> bool:
        """Whether its loss is a known one, which reads no padded position and leaves the model as it is."""
        return False

    def wants_offload(self) -> bool:
        return False

    def objective(self) -> Objective:
        smoothing = getattr(self.trainer.label_smoother, "epsilon", None)
        return NextTokenLoss(smoothing) if smoothing else ModelLoss()

    def own_savings(self) -> list[Saving]:
        return []

    def constructing(self, args: Sequence[object], kwargs: dict[str, Any]) -> AbstractContextManager[None]:
        """Around the stock constructor, which has these arguments."""
        return nullcontext()

    def prepare_dataset(self, stock: Callable[..., Any], *args: object, **kwargs: object) -> object:
        return stock(*args, **kwargs)

    def max_length(self) -> int | None:
        """The length at which it cuts the sequences, if that is known."""
        return None

    def mend_collator(self) -> None:
        """Once the trainer has its collator and its model, and before any batch is made."""

    def begin_training(self) -> None:
        """Before a run's first step, when any checkpoint has been loaded."""

    def prepare(self, batch: object) -> Any:
        """The model's inputs for a micro-batch."""
        return getattr(self.trainer, compat.PREPARE_INPUTS)(batch)

    def around_pack(self) -> AbstractContextManager[object]:
        """What its own `training_step` would do around a forward and backward, where this package stands in for it."""
        return nullcontext()


def contract_of(trainer: Trainer) -> Contract:
    bases = type(trainer).__mro__
    return next((kind for kind in reversed(Contract.all) if any(map(kind.covers, bases))), Contract)(trainer)
