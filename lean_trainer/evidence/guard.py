"""The checks that run with the objective itself: what it reads of the padding, and whether its loss is still a mean.

A problem is raised only once the objective has returned, so that the user's code is never left half done.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from ..core import Counted, MicroBatch, Pack, Routed
from ..packing.unpad import Unpad
from ..savings import ModelSavings
from ..utils.distributed import gather, world_size
from ..utils.fallback import Fallback, Switch
from ..utils.journal import Journal
from ..utils.model import loss_of
from ..utils.patch import own_forward, swap_forward
from ..utils.precision import wide_dtype
from ..utils.system import is_machine_fault
from ..utils.twins import Watch, unwatched
from .knowledge import EXTRA_TERMS, Knowledge
from .watchers import targets_of_token_mean

Result = TypeVar("Result")

READS_PADDING = Fallback((Switch.UNPAD,), "the objective reads padded positions or the layers' own tensors")
SHARES_RANDOMNESS = Fallback((Switch.SHARE_PREFIXES,), "the model draws random numbers, which each sequence needs anew")
_PROBLEMS = EXTRA_TERMS, READS_PADDING, SHARES_RANDOMNESS


class HookActs(Exception):
    """A hook that had only looked has begun to change tensors, so the model has to be checked again."""


class Guard:
    """For one attempt at a step, or at a batch of an evaluation."""

    def __init__(self, known: Knowledge) -> None:
        self.known, self.context = known, known.context
        self.hooks_acted = known.watcher.hooks_act
        self.watches: list[Watch] = []  # of the forwards whose backward is still to be checked
        self.problems: list[Fallback] = []  # on several ranks, where one cannot stop alone

    @contextmanager
    def applying(self, pack: Pack, training: bool) -> Iterator[None]:
        """The savings for one pack, from its forward to the end of its backward."""
        if isinstance(pack, Counted) and self.known.watcher.origin.owns_loss:
            pack = replace(pack, exact_targets=False)
        with self.known.savings.apply(pack, training), self.known.watcher.noticing_hooks():
            yield

    @contextmanager
    def generating(self, pack: Pack) -> Iterator[None]:
        """The savings for sampling completions and scoring them, which take no gradient."""
        with self.applying(pack, training=False), ExitStack() as stack:
            if self.trusts_objective:
                stack.enter_context(self.unpadding())
            yield

    @property
    def trusts_objective(self) -> bool:
        """Whether the user's objective is a known one on known code, which needs no watch."""
        return self.context.masks_padding and not self.known.watcher.origin.foreign

    @contextmanager
    def unpadding(self) -> Iterator[None]:
        with ExitStack() as stack:
            for unpad in self._unpadders():
                stack.enter_context(unpad.opened())
            yield

    def users_loss(self, function: Callable[[], Result], journal: Journal | None = None) -> Result:
        """Call the user's own objective. The verdict comes before backward, so all ranks can repeat the forward."""
        if self.trusts_objective or self.context.compiled or self.context.unsupported:
            with self.unpadding():
                return function()
        result, problem = self._watched(function, journal or Journal(only=()))
        if self._unpadders():
            problem = self._on_any_rank(problem)
        if problem:
            raise problem
        return result

    def token_mean(self, model: Callable[..., Any], pack: Counted, is_watched: bool = False) -> tuple[Tensor, Any]:
        """The pack's part of the global batch's loss, and the model's outputs. Foreign code is always watched."""
        known, outputs = self.known, []
        objective = partial(known.subject.objective, model, dict(pack.inputs), pack)
        is_unpadded = isinstance(pack, MicroBatch) and not pack.reads_padding and self._unpadders()
        with known.subject.model.register_forward_hook(lambda module, args, output: outputs.append(output)):
            if is_unpadded and (is_watched or known.watcher.origin.foreign):
                result, problem = self._watched(objective, Journal(only=()))
            else:
                with self.unpadding():
                    result, problem = objective(), None
        if result is not None and not problem and known.subject.objective.is_the_models:
            problem = self._check_mean(loss_of(outputs[-1]) if outputs else result[0], pack)
        if problem and (world_size() == 1 or result is None):
            raise problem
        if problem:
            self.problems.append(problem)
        loss = result[0].to(wide_dtype(result[0].dtype)).mean() * pack.loss_weight
        return loss, result[1]

    def review(self, may_repeat: bool, step: int) -> None:
        """After backward: have the step repeated if a problem shows, or where that cannot be, fall back and say so."""
        if self.context.masks_padding and not may_repeat:
            return
        if any(watch.found_later() for watch in self.watches):
            self.problems.append(READS_PADDING)
        problem = next(iter(self.problems), None)
        if may_repeat and problem:
            raise problem
        if may_repeat:
            self.require_same_hooks()
        elif problem := self._on_any_rank(problem):
            self.known.fall_back(problem, affected_step=step)

    def require_same_hooks(self) -> None:
        if self.known.watcher.hooks_act and not self.hooks_acted:
            raise HookActs

    def _unpadders(self) -> list[Unpad]:
        return [each.unpad for each in self.known.savings.each_model() if each.unpad.is_on]

    def _on_any_rank(self, problem: Fallback | None) -> Fallback | None:
        """One problem, on which all ranks agree."""
        if world_size() == 1:
            return problem
        mine = [problem is not None and problem.savings == kind.savings for kind in _PROBLEMS]
        found = gather(mine, self.context.device)
        return next((kind for kind, ranks in zip(_PROBLEMS, found, strict=True) if any(ranks)), None)

    def _check_mean(self, loss: Tensor, pack: Counted) -> Fallback | None:
        known = self.known
        has_own_term = known.capabilities.router_loss is not None and not isinstance(pack, Routed)
        # A compiled graph is one opaque node.
        if known.capabilities.extra_terms or has_own_term or not loss.requires_grad or self.context.compiled:
            return None
        targets = targets_of_token_mean(loss)
        if targets is None or (known.watcher.origin.owns_loss and int(targets) != max(pack.targets, 1)):
            return EXTRA_TERMS
        return None

    def _watched(self, function: Callable[[], Any], journal: Journal) -> tuple[Any, Fallback | None]:
        """Run `function` with unpadding open, and say whether its result depends on that."""
        watch, unpadders = Watch(journal), self._unpadders()
        calls = sum(unpad.calls for unpad in unpadders)
        random_calls = sum(unpad.random_calls for unpad in unpadders)
        try:
            with self.unpadding(), ExitStack() as stack:
                for savings in self.known.savings.each_model():
                    stack.enter_context(_under_watch(savings, journal))
                with watch.watching():
                    result = function()
        except Exception as error:  # if it is the objective's own, the repeat raises it again
            was_unpadded = calls != sum(unpad.calls for unpad in unpadders)
            if isinstance(error, Fallback) or is_machine_fault(error) or not was_unpadded:
                raise
            reason = f"the objective needs the backbone's own outputs ({type(error).__name__})"
            return None, Fallback((Switch.UNPAD,), reason)
        watch.require_equal(result[0] if isinstance(result, tuple) else result)
        self.watches.append(watch)
        if watch.found_dependence():
            return result, READS_PADDING
        if random_calls != sum(unpad.random_calls for unpad in unpadders):
            return result, SHARES_RANDOMNESS
        return result, None


@contextmanager
def _under_watch(savings: ModelSavings, journal: Journal) -> Iterator[None]:
    """Look at the model at each call, and keep the watch out of its layers, where it would only cost time."""
    unpad = savings.unpad
    if savings.fused_loss.is_on:
        journal.listeners.append(savings.fused_loss.lazy.before_write)
    if unpad.is_installed:
        with unpad.checks.noticing_new_code():
            yield
        return
    module = savings.model if unpad.backbone is None else unpad.backbone
    with swap_forward(module, _Unwatched(own_forward(module))):
        yield


class _Unwatched:
    def __init__(self, forward: Callable[..., object]) -> None:
        self.__wrapped__ = forward  # `generate` reads the signature

    def __call__(self, *args: object, **kwargs: object) -> object:
        with unwatched() as watch:
            if watch is not None:
                watch.require_equal((args, kwargs))
            return self.__wrapped__(*args, **kwargs)
