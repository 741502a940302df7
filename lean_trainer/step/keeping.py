"""Keeping prefixes from one micro-batch of a step to the next, under an objective that keeps its own batches.

Between the micro-batches, the parameters' gradients lack the kept prefixes' part. So nothing is kept if any code could
read them there, or change the model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial

import numpy as np
from torch import Tensor, nn
from transformers import TrainerCallback

from .. import compat
from ..modules.forwards import own_forward, swap_forward
from ..modules.parts import without_peft
from ..planning.packs import Rules
from ..planning.trunks import Calls, expected_calls
from ..runner.prefixes import KeptPrefixes
from ..runner.runner import Runner
from ..saving import first_reason
from ..sequence.decoding import UnfinishedRows
from .contract import AroundSampling
from .run import Run


def why_not_kept(run: Run, model: nn.Module) -> str | None:
    """`model` is as Trainer calls it."""
    context, trainer = run.context, run.contract.trainer
    if why := compat.why_lost(compat.KEPT_PREFIXES):
        return why
    owners = [*run.contract.owners("training_step"), *run.contract.owners(compat.PREPARE_INPUTS)]
    is_users = [
        not each.__module__.startswith("trl.") if isinstance(each, type) else not context.is_trial for each in owners
    ]
    hooks = [getattr(each.on_substep_end, "__func__", None) for each in trainer.callback_handler.callbacks]
    trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    is_rough = run.evidence.dtype.itemsize == 2
    return first_reason(
        (context.sharding or not context.may_discard_gradients, "the engine takes each micro-batch's gradient"),
        (getattr(model, "static_graph", False), "DDP's graph is static"),
        (is_rough and run.contract.has_precomputed_reference(), "the precomputed reference would round differently"),
        (any(is_users), "your own code runs between the micro-batches"),
        (
            any(each is not TrainerCallback.on_substep_end for each in hooks),
            "a callback runs between the micro-batches",
        ),
        (any(map(compat.tensor_hooks, trained)) or any(map(compat.gradient_hooks, trained)), "a gradient has a hook"),
    )


def prefixes_for(run: Run, expected: Callable[[], Calls]) -> KeptPrefixes:
    overhead = Rules(on_a_cpu=run.context.device.type == "cpu").tokens_for_a_call
    return KeptPrefixes(expected, overhead, run.planner.may_keep)


class Keeping:
    """For one attempt at a step."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self.run, self.model = run, model
        self.prefixes: KeptPrefixes | None = None
        self.is_last = True  # no later micro-batch is expected to read them

    @cached_property
    def obstacle(self) -> str | None:
        return why_not_kept(self.run, self.model)

    @contextmanager
    def micro_batch(self, runner: Runner, ahead: Sequence[object]) -> Iterator[None]:
        """`ahead` is this micro-batch and those that are known to follow it in the step."""
        self.is_last = len(ahead) < 2
        if self.prefixes is None and not self.is_last:
            if self.obstacle:
                runner.record.counts.why_not_kept.add(self.obstacle)
            else:
                self.prefixes = prefixes_for(self.run, partial(expected_calls, ahead))
        try:
            with runner.keeping(self.prefixes):
                yield
        except BaseException:
            self.release()
            raise
        if self.is_last:
            self.release()
        elif self.prefixes is not None and self.prefixes.is_stale:
            self.prefixes.release()

    def backward(self, stock: Callable[[Tensor], object], loss: Tensor) -> object:
        if self.prefixes is None:
            return stock(loss)
        return self.prefixes.backward(stock, loss, self.is_last)

    def release(self) -> None:
        if self.prefixes is not None:
            self.prefixes.release()
        self.prefixes = None
        self.run.planner.kept_bytes = 0


@contextmanager
def generating(run: Run, runner: Runner) -> Iterator[AroundSampling]:
    """While a trainer samples completions and scores them: finished rows are dropped, and the prompts are kept."""
    prompts: list[Sequence[np.ndarray]] = []
    prefixes, savings = prefixes_for(run, lambda: prompts), run.savings.policy

    def around_sampling(groups: Calls, stops: Sequence[int]) -> AbstractContextManager[object]:
        if not prompts:  # later turns follow a tool's result
            prompts.extend(groups)
        if not stops or runner.opening is None or savings.unpad not in runner.chosen:
            return nullcontext()
        model = without_peft(savings.model)
        return swap_forward(
            model, UnfinishedRows(own_forward(model), stops, runner.may_drop_rows, runner.record.counts)
        )

    with runner.keeping(prefixes):
        yield around_sampling
