"""The checks that run with the objective itself: what it reads of the padding, and whether its loss is still a mean.

A finding is *avoided* if the stock way ran in time, and a *problem* if a saving has already changed the result. Both
are acted on only once the objective has returned, so that the user's code is never left half done.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from .. import compat
from ..core import Counted, MicroBatch, Pack, Routed
from ..loss.head_call import TOKEN_MEAN
from ..loss.lazy import is_wrapper
from ..modules.parts import loss_of
from ..ops.tensors import wide_dtype
from ..ops.twins import Watch
from ..runner.runner import Runner
from ..runner.unpad import Opening
from ..saving import (
    ACTING_HOOK,
    EXTRA_TERMS,
    FINDINGS,
    READS_INSIDE,
    READS_PADDING,
    SECOND_ORDER,
    Fallback,
    Record,
    Switch,
)
from ..utils.distributed import gather
from .knowledge import Knowledge

_PASS_THROUGH = ("ToCopyBackward", "ViewBackward", "CloneBackward", "AliasBackward", "SqueezeBackward")
Result = TypeVar("Result")


def targets_of_token_mean(loss: Tensor) -> Tensor | int | None:
    """How many targets `loss` averages, if it is one unweighted cross-entropy and nothing else.

    This reads the autograd graph, so it waits for no device, and it sees a term even while that term's value is zero.
    """
    node: Any = loss.grad_fn
    while node is not None:
        if TOKEN_MEAN in node.metadata:
            return node.metadata[TOKEN_MEAN]
        if type(node).__name__.startswith("NllLoss"):
            return compat.targets_of_mean(node)
        sources = [source for source, _ in node.next_functions if source is not None]
        passes = type(node).__name__.startswith(_PASS_THROUGH) or is_wrapper(compat.function_of(node))
        if len(sources) != 1 or not passes:
            return None
        node = sources[0]
    return None


class Doubt(Exception):
    """All ranks agree that the step's gradient so far may be wrong, for this `problem`."""

    def __init__(self, problem: Fallback) -> None:
        super().__init__(str(problem))
        self.problem = problem


class Guard:
    """For one attempt at a step or an evaluation. Work that `may_repeat` is unpadded without a first look."""

    def __init__(self, known: Knowledge, training: bool = True, may_repeat: bool = True) -> None:
        self.known, self.context = known, known.context
        self.training, self.may_repeat = training, may_repeat
        self.trust = known.trust_in_training if training else known.trust_in_evaluation
        self.hooks_acted = known.watcher.hooks_act
        self.openings: list[Opening] = []  # of the objective's calls that have yet to be judged
        self.avoided: list[Fallback] = []
        self.problems: list[Fallback] = []
        self.handled = {ACTING_HOOK}  # for which the model is probed again

    @property
    def trusts_objective(self) -> bool:
        """Whether the user's objective is a known one on known code, which needs no watch."""
        return self.context.masks_padding and not self.known.watcher.origin.foreign

    @property
    def is_first_look(self) -> bool:
        """Whether the next call of the objective has to show what it needs, as it could not be repeated."""
        return not (self.may_repeat or self.trust.has_run or self._is_unwatched())

    def _is_unwatched(self) -> bool:
        return bool(self.trusts_objective or self.context.compiled or self.context.unsupported)

    @contextmanager
    def applying(self, runner: Runner) -> Iterator[None]:
        """The savings, for all the packs of one attempt."""
        with runner.entered(), self.known.watcher.noticing_hooks():
            yield

    @property
    def runner(self) -> Runner:
        assert self.known.savings.policy.runner is not None
        return self.known.savings.policy.runner

    def running(self, pack: Pack) -> AbstractContextManager[None]:
        """From the pack's forward to the end of its backward."""
        if isinstance(pack, Counted) and self.known.watcher.origin.owns_loss:
            pack = replace(pack, exact_targets=False)
        if isinstance(pack, MicroBatch) and self.trust.reads_padding:
            pack = replace(pack, reads_padding=True)
        return self.runner.running(pack)

    @contextmanager
    def generating(self, pack: Pack, record: Record) -> Iterator[None]:
        """The savings for sampling completions and scoring them, which take no gradient."""
        with self.applying(self.known.savings.runner(record)), self.runner.running(pack), ExitStack() as stack:
            if self.trusts_objective:
                stack.enter_context(self.unpadding())
            yield

    def unpadding(self, opening: Opening | None = None) -> AbstractContextManager[None]:
        opening = opening or Opening()
        opening.has_unseen_hook = self._has_unseen_hook
        self.openings.append(opening)
        return self.runner.opened(opening)

    def _has_unseen_hook(self) -> bool:
        return self.known.watcher.hooks_act and not self.hooks_acted

    def users_objective(self, function: Callable[[], Result]) -> Result:
        """Call the user's own code, which may run a backward too."""
        if self._is_unwatched():
            with self.unpadding():
                return function()
        return self._watched(function)

    def token_mean(self, model: Callable[..., Any], pack: Counted, is_watched: bool = False) -> tuple[Tensor, Any]:
        """The pack's part of the global batch's loss, and the model's outputs. Foreign code is always watched."""
        known, outputs = self.known, []
        objective = partial(known.subject.objective, model, dict(pack.inputs), pack)
        is_unpadded = isinstance(pack, MicroBatch) and not pack.reads_padding and known.savings.policy.unpad.is_on
        with known.subject.model.register_forward_hook(lambda module, args, output: outputs.append(output)):
            if is_unpadded and (is_watched or known.watcher.origin.foreign):
                result = self._watched(objective)
            else:
                with self.unpadding():
                    result = objective()
        is_the_models = known.subject.objective.is_the_models
        if is_the_models and not self._is_mean(loss_of(outputs[-1]) if outputs else result[0], pack):
            is_weighed_alike = isinstance(pack, MicroBatch) and not known.watcher.origin.owns_loss
            (self.avoided if is_weighed_alike and not self.may_repeat else self.problems).append(EXTRA_TERMS)
        if self._has_unseen_hook() and not isinstance(pack, MicroBatch):
            self.problems.append(ACTING_HOOK)
        loss = result[0].to(wide_dtype(result[0].dtype)).mean() * pack.loss_weight
        return loss, result[1]

    def conclude(self) -> None:
        """After backward: judge the objective's calls, on this rank."""
        openings, self.openings = self.openings, []
        for opening in openings:
            found = _findings(opening, has_ended=True)
            self.problems += [*opening.problems, *(each for each in found if _is_late(each, opening))]
            self.avoided += [*opening.avoided, *(each for each in found if not _is_late(each, opening))]
            if opening.watch is not None:
                self.trust.has_run = True
                self.trust.ignores_padding |= opening.has_marked_padding and not found

    def avoid(self) -> None:
        """Once the runner has left, switch off what this rank has had to avoid."""
        for finding in self.avoided:
            self._avoid(finding)

    def review(self) -> None:
        """Raise `Doubt` if any rank has a problem, and avoid what the others do. All ranks call this together."""
        self.conclude()
        avoided, problems = self._on_any_rank(self.avoided, self.problems)
        self.avoided, self.problems = [], []
        for finding in avoided:
            self._avoid(finding)
        if problems:
            raise Doubt(problems[0])

    def require_no_doubt(self) -> None:
        """Before an optimizer step that comes while the objective is still running. All ranks call this together."""
        (problems,) = self._on_any_rank(self._problems_so_far())
        if problems:
            raise Doubt(problems[0])

    def first_finding(self) -> Fallback | None:
        """For the audit, which decides by itself what to switch off."""
        found = [*self._problems_so_far(), *(each for opening in self.openings for each in opening.avoided)]
        return next((each for each in found if each is not ACTING_HOOK), None)

    def _problems_so_far(self) -> list[Fallback]:
        problems = list(self.problems)
        for opening in self.openings:
            problems += opening.problems
            problems += [each for each in _findings(opening, has_ended=False) if _is_late(each, opening)]
        return problems

    def _avoid(self, finding: Fallback) -> None:
        if finding in self.handled:
            return
        self.handled.add(finding)
        if finding.savings != (Switch.UNPAD,) or any(each.unpad.is_on for each in self.known.savings.each_model()):
            self.fall_back(finding)

    def fall_back(self, fallback: Fallback) -> None:
        """An objective may read its padding in evaluation alone, which costs training nothing."""
        if not self.training and fallback.savings == (Switch.UNPAD,) and not self.trust.reads_padding:
            self.trust.reads_padding = True
        elif self.training or fallback.savings != (Switch.UNPAD,):
            self.known.fall_back(fallback)

    def _on_any_rank(self, *lists: Sequence[Fallback]) -> list[list[Fallback]]:
        found = iter(gather([kind in each for each in lists for kind in FINDINGS], self.context.device))
        return [[kind for kind in FINDINGS if any(next(found))] for _ in lists]

    def _is_mean(self, loss: Tensor, pack: Counted) -> bool:
        """True also where the loss is known to be more than a mean over tokens, and is treated so."""
        known = self.known
        has_own_term = known.capabilities.router_loss is not None and not isinstance(pack, Routed)
        # A compiled graph is one opaque node.
        if known.capabilities.extra_terms or has_own_term or not loss.requires_grad or self.context.compiled:
            return True
        targets = targets_of_token_mean(loss)
        return targets is not None and not (known.watcher.origin.owns_loss and int(targets) != max(pack.targets, 1))

    def _watched(self, function: Callable[[], Any]) -> Any:
        watch, trust = Watch(), self.trust
        may_change_calls = (self.may_repeat or trust.has_run) and self.handled.issuperset(self.avoided)
        opening = Opening(watch, may_change_calls, self.may_repeat or trust.ignores_padding)
        with self.unpadding(opening), watch.watching():
            result = function()
        watch.require_equal(result[0] if isinstance(result, tuple) else result)
        return result


def _findings(opening: Opening, has_ended: bool) -> list[Fallback]:
    """What the watch has seen. This waits for the device."""
    watch = opening.watch
    if watch is None:
        return []
    reads_padding = watch.has_leaked() or (has_ended and watch.is_outlived())
    if has_ended and not opening.has_dropped_padding:
        reads_padding = reads_padding or watch.has_moved_a_number()
    seen = {SECOND_ORDER: watch.differentiates_twice, READS_PADDING: reads_padding, READS_INSIDE: watch.reads_inside}
    return [finding for finding, is_seen in seen.items() if is_seen]


def _is_late(finding: Fallback, opening: Opening) -> bool:
    """A backward that cannot be differentiated again raises at once, so a second derivative that ran is right."""
    if finding is READS_PADDING:
        return opening.has_dropped_padding
    return finding is READS_INSIDE and opening.has_changed_calls
