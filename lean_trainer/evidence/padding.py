"""Calling an objective so that a saving which would change its result raises `Fallback` instead."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ..core import Pack
from ..step.run import NOT_A_TOKEN_MEAN, Engine
from ..utils.distributed import gather, world_size
from ..utils.fallback import Fallback
from ..utils.model import loss_of
from ..utils.precision import wide_dtype
from ..utils.system import is_out_of_memory
from ..utils.twins import Watch
from .watchers import targets_of_token_mean

READS_PADDING = Fallback(("unpad",), "the objective reads padded positions or the layers' own tensors")
EXTRA_TERMS = Fallback(NOT_A_TOKEN_MEAN, "the model's loss is more than a mean over tokens")


def unpadded(engine: Engine, function: Callable[[], Any], watched: bool) -> tuple[Any, Fallback | None]:
    """Run `function` with unpadding open. If it is `watched`, also say whether its result depends on that."""
    unpadders = engine.unpadders()
    watch = Watch() if watched and unpadders else None
    with ExitStack() as stack:
        for unpad in unpadders:
            stack.enter_context(unpad.opened())
        if watch is None:
            return function(), None
        before = sum(unpad.calls for unpad in unpadders)
        try:
            with watch.watching():
                result = function()
        except Exception as error:  # if it is the objective's own, the repeat raises it again
            if (
                isinstance(error, Fallback)
                or is_out_of_memory(error)
                or before == sum(each.calls for each in unpadders)
            ):
                raise
            return None, Fallback(
                ("unpad",), f"the objective needs the backbone's own outputs ({type(error).__name__})"
            )
    watch.require_equal(result[0] if isinstance(result, tuple) else result)
    engine.watches.append(watch)
    return result, READS_PADDING if watch.found_dependence() else None


def users_loss(engine: Engine, compute_loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The user's own `compute_loss`. The verdict comes before backward, so all ranks can repeat the forward."""
    watched = not engine.context.masks_padding or bool(engine.watcher.origin.foreign)
    result, problem = unpadded(engine, lambda: compute_loss(*args, **kwargs), watched)
    if watched and engine.unpadders() and any(gather([problem is not None], engine.context.device)[0]):
        raise problem or READS_PADDING
    return result


class TokenMean:
    """Stands in for `compute_loss` while one pack runs, and gives the pack's part of the global batch's loss."""

    def __init__(self, engine: Engine, pack: Pack, always_watched: bool = False) -> None:
        self.engine, self.pack, self.always_watched = engine, pack, always_watched
        self.problem: Fallback | None = None  # on several ranks, where one cannot stop alone

    def __call__(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
        engine, pack, own = self.engine, self.pack, []
        watched = pack.is_micro_batch and not pack.reads_padding
        watched = watched and (self.always_watched or bool(engine.watcher.origin.foreign))
        with engine.model.register_forward_hook(lambda module, args, outputs: own.append(outputs)):
            result, self.problem = unpadded(engine, lambda: engine.objective(model, inputs, pack), watched)
        if result is not None and engine.objective.is_the_models and not engine.capabilities.extra_terms:
            self.problem = self.problem or self._check(loss_of(own[-1]) if own else result[0])
        if self.problem and (world_size() == 1 or result is None):
            raise self.problem
        loss = result[0].to(wide_dtype(result[0].dtype)).mean() * pack.loss_weight
        return (loss, result[1]) if return_outputs else loss

    def _check(self, loss: Tensor) -> Fallback | None:
        if not loss.requires_grad or self.engine.context.compiled:  # a compiled graph is one opaque node
            return None
        targets = targets_of_token_mean(loss)
        if targets is None or (self.engine.watcher.origin.owns_loss and int(targets) != max(self.pack.targets, 1)):
            return EXTRA_TERMS
        return None
