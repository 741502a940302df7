"""What the batcher and unpadding need to know about a model. The checks in `evidence/` supply it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor, nn

from ..core import Capabilities, Origin, RunContext
from ..planning.sequences import LeftPadding, TokenSequence
from ..sequence.attention import LayoutAttention


class Answers(Protocol):
    """A probe that has run. The questions are asked only when the data raises them."""

    model: nn.Module
    found: Capabilities
    attention: LayoutAttention
    sequences: list[TokenSequence]  # made up, and known to run
    failure: str | None

    def left_padding(self) -> LeftPadding: ...

    def separates(self, keys: frozenset[str]) -> bool: ...

    def prefills_once(self) -> bool: ...

    def prefills_a_common_start(self) -> bool: ...


class BackboneChecks(Protocol):
    def setup(self, model: nn.Module, context: RunContext, origin: Origin) -> None:
        """The model may have changed."""

    def probed(self, forward: Callable[..., object]) -> Answers:
        """Probe the backbone at its first call, which is inside whatever wraps the model."""

    def noticing_new_code(self) -> AbstractContextManager[None]:
        """Entered around an objective that may change the model between its calls."""

    def has_new_code(self) -> bool:
        """Whether the objective has added a hook or a forward that no probe has seen."""

    def is_foreign(self) -> bool:
        """Whether the backbone runs foreign code, whose unpadded calls have to be compared with the stock ones."""

    def agrees(self, sizes: Sequence[int], stock: Callable[[], Tensor], lean: Callable[[], Tensor]) -> bool:
        """False if a call of these sizes is due for that comparison, and fails it."""
