"""Keeping prefixes from one pack of a step to the next: between micro-batches, or where a tree exceeds a pack.

Between the micro-batches, the parameters' gradients lack the kept prefixes' part. So nothing is kept if any code could
read them there, or change the model.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial

import numpy as np
from torch import Tensor, nn
from transformers import TrainerCallback

from .. import compat
from ..modules.forwards import own_forward, swap_forward
from ..modules.parts import without_peft
from ..ops.tensors import autocast
from ..planning.packs import Rules
from ..planning.trunks import Calls, expected_calls, plan_trunk
from ..runner.prefixes import KeptPrefixes
from ..runner.runner import Runner
from ..saving import Sampling, first_reason
from ..sequence.decoding import UnfinishedRows
from ..sequence.trunk import Tree
from ..utils.patch import swap
from .contract import AroundSampling
from .run import Run


def why_no_trunk(run: Run, model: nn.Module) -> str | None:
    """Why no gradient may wait for the step's last backward. `model` is as Trainer calls it."""
    context = run.context
    trained = [weight for weight in run.contract.trainer.model.parameters() if weight.requires_grad]
    return compat.why_lost(compat.KEPT_PREFIXES) or first_reason(
        (context.sharding or not context.may_discard_gradients, "the engine takes each micro-batch's gradient"),
        (context.parking.holds_gradients, "the gradients leave the device"),
        (getattr(model, "static_graph", False), "DDP's graph is static"),
        (any(map(compat.tensor_hooks, trained)) or any(map(compat.gradient_hooks, trained)), "a gradient has a hook"),
    )


def why_not_kept(run: Run, model: nn.Module) -> str | None:
    """Why nothing may last from one of Trainer's calls to the next."""
    context, trainer = run.context, run.contract.trainer
    owners = [*run.contract.owners("training_step"), *run.contract.owners(compat.PREPARE_INPUTS)]
    is_users = [
        not each.__module__.startswith("trl.") if isinstance(each, type) else not context.is_trial for each in owners
    ]
    hooks = [getattr(each.on_substep_end, "__func__", None) for each in trainer.callback_handler.callbacks]
    has_callback = any(each is not TrainerCallback.on_substep_end for each in hooks)
    is_rough = run.evidence.dtype.itemsize == 2
    return why_no_trunk(run, model) or first_reason(
        (is_rough and run.contract.has_precomputed_reference(), "the precomputed reference would round differently"),
        (any(is_users), "your own code runs between the micro-batches"),
        (has_callback, "a callback runs between the micro-batches"),
    )


def tree_for(run: Run, calls: Calls) -> Tree | None:
    overhead = Rules(on_a_cpu=run.context.device.type == "cpu").tokens_for_a_call
    return plan_trunk(calls, overhead, run.planner.may_keep)


class Keeping:
    """For one attempt at a step."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self.run, self.model = run, model
        self.prefixes: KeptPrefixes | None = None
        self.is_last = True  # no later micro-batch is expected to read them

    @cached_property
    def obstacle(self) -> str | None:
        return why_not_kept(self.run, self.model)

    def micro_batch(self, runner: Runner, ahead: Sequence[object]) -> AbstractContextManager[None]:
        """`ahead` is this micro-batch and those that are known to follow it in the step."""
        if self.prefixes is None and len(ahead) > 1:
            if self.obstacle:
                runner.record.counts.why_not_kept.add(self.obstacle)
            else:
                self.prefixes = KeptPrefixes(lambda: tree_for(self.run, expected_calls(ahead)))
        return self.pack(runner, is_last=len(ahead) < 2)

    def choose_trunk(self, calls: Calls) -> Tree | None:
        """For the packs of a regrouped global batch. It sets the trunk's room aside."""
        run, savings = self.run, self.run.savings.policy
        if why_no_trunk(run, self.model) or savings.unpad.backbone is None:
            return None
        if savings.unpad.wrapper.module is not None:
            ids = np.concatenate([each for call in calls for each in call])
            if (
                not savings.unpad.checks.wrapper_is_plain
                or np.isin(ids, list(savings.unpad.wrapper.placeholders)).any()
            ):
                return None
        if (tree := tree_for(run, calls)) is None:
            return None
        with savings.in_every_check(), autocast(run.context.device, run.context.autocast):
            probe = savings.unpad.checks.probed(partial(own_forward(savings.unpad.backbone), use_cache=False))
            if probe.found.no_sharing or not probe.keeps_prefixes():
                return None
        self.prefixes = KeptPrefixes(lambda: tree)
        self.prefixes.policy = run.planner.keep(probe.attention.shape_of(tree.layout, run.context.device))
        return tree

    @contextmanager
    def pack(self, runner: Runner, is_last: bool) -> Iterator[None]:
        """Around a pack's forward and backward."""
        self.is_last = is_last
        try:
            with runner.keeping(self.prefixes):
                yield
        except BaseException:
            self.release()
            raise
        if is_last:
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
    prefixes, savings = KeptPrefixes(lambda: tree_for(run, prompts)), run.savings.policy

    @contextmanager
    def around_sampling(groups: Calls, stops: Sequence[int]) -> Iterator[None]:
        if not prompts:  # later turns follow a tool's result
            prompts.extend(groups)
        rows = math.inf if run.contract.batches_continuously() else sum(map(len, groups))
        with ExitStack() as stack:
            stack.enter_context(swap(runner.record, "sampling", Sampling(rows)))
            if stops and runner.opening is not None and savings.unpad in runner.chosen:
                model = without_peft(savings.model)
                dropping = UnfinishedRows(own_forward(model), stops, runner.may_drop_rows, runner.record.counts)
                stack.enter_context(swap_forward(model, dropping))
            yield

    with runner.keeping(prefixes):
        yield around_sampling
