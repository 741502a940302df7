"""One optimizer step. Where the loss is a mean over tokens, it is:

    for pack in planner.assign(batcher.split(global_batch)):
        with engine.apply(pack):
            backward(objective(model, pack) * pack.loss_weight)

Trainer's loop still makes one call for each micro-batch, and the packs all run in the last of them. Under any other
objective, each call runs its own micro-batch with the savings applied.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_pt_utils import LabelSmoother

from ..core import Pack, PackLimits, Record
from ..evidence import audit
from ..evidence.padding import EXTRA_TERMS, READS_PADDING, TokenMean, users_loss
from ..labels.peek import longest_sequence
from ..loss.targets import IGNORE
from ..packing.sequences import has_token_labels, to_host
from ..utils import compat, system
from ..utils.distributed import gather, world_size
from ..utils.fallback import Fallback
from ..utils.patch import swap
from ..utils.state import RandomState, Snapshot
from .context import other_models
from .loss_scale import LossScale
from .objectives import LazyLabelSmoother
from .run import Engine, batch_shape

TrainingStep = Callable[[Any, Any], Tensor]  # Trainer's own, from the inputs and the count
_MOST_BF16_SUMS = 32


class TrainerState:
    """The random state and the trainer's attributes, such as the metrics that an objective appends to."""

    def __init__(self, trainer: Any) -> None:
        data = {id(trainer.train_dataset), id(trainer.eval_dataset)}
        self.random, self.attributes = RandomState(trainer.args.device), Snapshot().add(vars(trainer), 3, data)
        self.attributes.add(vars(trainer.state), 0)

    def restore(self) -> None:
        self.random.restore()
        self.attributes.restore()


class _Recheck(Exception):
    """A hook that had only looked has begun to change tensors, so the model has to be checked again."""


class _Overflow(Exception):
    """The loss scale has been lowered, so the step has to be run again."""


class Step:
    def __init__(
        self, trainer: Any, engine: Engine, model: nn.Module, batches: Sequence[Any], is_global_batch: bool = True
    ) -> None:
        self.trainer, self.engine, self.model, self.batches = trainer, engine, model, batches
        self.is_global_batch = is_global_batch
        self.given = self.reported = 0  # micro-batches that Trainer has handed over, and whose loss it has received
        self.records: list[Record] = []
        self.targets, self.has_gap, self.backward_began = 0, False, False
        self.loss_scale = LossScale(trainer.accelerator.scaler, engine.model, engine.context.device)

    def expects(self, inputs: Any) -> bool:
        return not self.is_complete and inputs is self.batches[self.given]

    @property
    def is_complete(self) -> bool:
        return self.given == len(self.batches)

    def _counts_targets(self) -> bool:
        return self.is_global_batch and self.engine.counts_targets(self.batches)

    def take(self, training_step: TrainingStep, count: Any) -> Tensor:
        """Answer Trainer's call for the next micro-batch."""
        engine = self.engine
        if not self.given:
            self.check()
            self.random_state = RandomState(engine.context.device)
        self.given += 1
        if self._counts_targets() and not self.is_complete:
            return torch.zeros((), device=engine.context.device)
        loss = self._recovering(training_step, count, self.is_global_batch and engine.context.may_repeat_step)
        self.reported = self.given
        if self.is_complete:
            engine.keep(self.records)
            engine.steps += 1
            engine.plan_memory().review(self.trainer.state.global_step + 1)
        return loss

    def check(self) -> None:
        """Probe, audit and measure whatever is not known yet."""
        engine = self.engine
        engine.hold(other_models(self.trainer))
        hooks_acted = engine.watcher.hooks_act
        engine.setup()
        if audit.is_due(engine):
            audit.audit(engine, self.batches)
            if any(gather([engine.watcher.hooks_act != hooks_acted], engine.context.device)[0]):
                engine.setup()
                engine.is_unaudited = False
        planner = engine.plan_memory()
        if not engine.steps and engine.context.config.memory_budget is not None:
            # Check the dataset's longest sequence now, rather than an hour into the run.
            longest = longest_sequence(self.trainer.callback_handler.train_dataloader)
            packs = [] if longest is None else [Pack(longest, batch_shape(longest))]
            if packs and engine.counts_targets([longest]):
                packs = engine.batcher().cut([longest], to_host([longest]), lambda n: PackLimits(n, n), Record())
            planner.require_room([pack.shape for pack in packs])

    def _recovering(self, training_step: TrainingStep, count: Any, may_repeat: bool) -> Tensor:
        """Run what is due. If a saving falls back or memory runs out, undo the attempt and run it again."""
        engine, first = self.engine, self.reported
        state, tried = TrainerState(self.trainer), set()
        while True:
            engine.plan_memory().attempt, engine.watches, self.backward_began = None, [], False
            try:
                if self._counts_targets():
                    loss = self._run_packs(training_step, may_repeat)
                else:
                    loss = self._run_micro_batches(training_step, count, first, may_repeat)
                self._check_loss_scale()
                return loss
            except _Overflow as overflow:
                problem: Exception | None = overflow.with_traceback(None)
            except Fallback as fallback:
                if fallback.savings in tried or (
                    self.backward_began and not may_repeat and (first or world_size() > 1)
                ):
                    raise
                tried.add(fallback.savings)
                problem = fallback.with_traceback(None)
            except _Recheck:
                problem = None
            except (RuntimeError, MemoryError) as error:
                if not (system.is_out_of_memory(error) and may_repeat and engine.plan_memory().attempt):
                    raise
                self.trainer.model.zero_grad()
                engine.plan_memory().tighten(error)
                problem, self.backward_began = MemoryError(), True
            if self.backward_began:  # the earlier micro-batches' gradients go too
                self.trainer.model.zero_grad()
                system.release(engine.context.device)  # outside the handler, whose traceback holds the activations
                state.random, first, self.records = self.random_state if first else state.random, 0, []
            state.restore()
            if isinstance(problem, Fallback):
                engine.fall_back(problem)
            elif problem is None:
                self.check()

    def _check_loss_scale(self) -> None:
        context = self.engine.context
        is_scaled = self.loss_scale.scaler is not None and self.loss_scale.scaler.is_enabled()
        is_whole_step = self.is_complete and self.is_global_batch and not self.engine.is_trial
        if not (is_scaled and is_whole_step and context.may_repeat_together):
            return
        terms = max([1, *(terms for record in self.records for terms in record.noted("summed sequences"))])
        if any(record.counts["packs"] for record in self.records):
            terms *= len(self.batches)
        if self.loss_scale.lower_after_overflow(terms):
            raise _Overflow

    def _run_packs(self, training_step: TrainingStep, may_repeat: bool) -> Tensor:
        engine, trainer = self.engine, self.trainer
        global_batch = engine.split(self.batches)
        packs = engine.plan_memory().assign(global_batch.packs)
        loss, problems, hooks_acted = torch.zeros((), device=engine.context.device), [], engine.watcher.hooks_act
        engine.objective.begin()
        with swap(trainer, "current_gradient_accumulation_steps", 1):  # the loss weight does all the scaling
            for pack in packs:
                objective = TokenMean(engine, pack)
                with self._accumulating(pack is not packs[-1]), engine.apply(pack), self._computing(objective):
                    loss += training_step(pack.inputs, None).to(loss.device)
                problems.append(objective.problem)
        problems.append(READS_PADDING if engine.padding_was_read() else None)
        self._settle(next(filter(None, problems), None), hooks_acted, may_repeat)
        engine.objective.finish(global_batch.real_tokens, training=True)
        self._warn_of_rounding(len(packs))
        self.records = [global_batch.record, *(pack.record for pack in packs)]
        self.targets, self.has_gap = global_batch.targets, global_batch.has_gap
        return loss

    def _run_micro_batches(self, training_step: TrainingStep, count: Any, first: int, may_repeat: bool) -> Tensor:
        """The user's objective on the user's batches: the latest, or after a lost attempt those from `first` on."""
        engine, trainer = self.engine, self.trainer
        losses, records, hooks_acted = [], [], engine.watcher.hooks_act
        for index in range(first, self.given):
            (pack,) = engine.plan_memory().assign([Pack(self.batches[index], batch_shape(self.batches[index]))])
            objective = partial(users_loss, engine, trainer.compute_loss)
            with self._accumulating(index < self.given - 1), engine.apply(pack), self._computing(objective):
                losses.append(training_step(copy.copy(pack.inputs), count))
            records.append(pack.record)
        if not engine.context.masks_padding:
            self._settle(READS_PADDING if engine.padding_was_read() else None, hooks_acted, may_repeat)
        self.records += records
        if self.is_complete:
            targets = _stock_count(self.batches, count, trainer.args.world_size)
            self.targets, self.has_gap = targets or 0, targets == 0
        *others, last = losses[self.reported - first :]
        return sum(others, last)

    def _settle(self, problem: Fallback | None, hooks_acted: bool, may_repeat: bool) -> None:
        """Deal with what was found after backward: repeat the step, or where ranks cannot, stop together and say so."""
        engine = self.engine
        if may_repeat and problem:
            raise problem
        if may_repeat and engine.watcher.hooks_act and not hooks_acted:
            raise _Recheck
        kinds = EXTRA_TERMS, READS_PADDING
        found = gather(
            [problem is not None and problem.savings == kind.savings for kind in kinds], engine.context.device
        )
        for kind, ranks in zip(kinds, found, strict=True):
            if any(ranks):
                engine.fall_back(kind, affected_step=self.trainer.state.global_step + 1)

    @contextmanager
    def _computing(self, objective: Callable[..., Any]) -> Iterator[None]:
        """Put our `compute_loss` under Trainer's `training_step`, and notice when its backward begins."""
        accelerator, backward = self.trainer.accelerator, self.trainer.accelerator.backward

        def noted_backward(*args: Any, **kwargs: Any) -> Any:
            self.backward_began = True
            return backward(*args, **kwargs)

        with ExitStack() as stack:
            stack.enter_context(swap(self.trainer, "compute_loss", objective))
            stack.enter_context(swap(accelerator, "backward", noted_backward))
            stack.enter_context(lazy_smoothing(self.trainer, self.engine))
            # GRPO and RLOO run their reference and reward models while they prepare the inputs.
            if self.engine.context.masks_padding and not self.engine.watcher.origin.foreign:
                for unpad in self.engine.unpadders():
                    stack.enter_context(unpad.opened())
            yield

    @contextmanager
    def _accumulating(self, more_follow: bool) -> Iterator[None]:
        """Hold back the ranks' averaging, and DeepSpeed's step, until the last pack."""
        accelerator = self.trainer.accelerator
        state = accelerator.gradient_state
        with ExitStack() as stack:
            if more_follow:
                stack.callback(compat.set_sync_gradients, state, state.sync_gradients)
                compat.set_sync_gradients(state, False)
                if not self.trainer.is_deepspeed_enabled and not state.plugin_kwargs.get("sync_each_batch"):
                    stack.enter_context(accelerator.no_sync(self.model))
            yield

    def _warn_of_rounding(self, packs: int) -> None:
        if packs <= max(_MOST_BF16_SUMS, 2 * len(self.batches)) or self.trainer.is_deepspeed_enabled:
            return
        if any(each.requires_grad and each.dtype.itemsize == 2 for each in self.engine.model.parameters()):
            self.engine.notices.warn(
                "half-precision sums",
                f"This step summed the gradients of {packs:,} packs in the weights' own half precision (bf16 or fp16), "
                "which loses accuracy. Keep fp32 master weights with prepare_for_training(model), or raise "
                "max_tokens_per_forward.",
            )


def lazy_smoothing(trainer: Any, engine: Engine) -> Any:
    smoother = trainer.label_smoother
    if type(smoother) is not LabelSmoother or engine.savings.why_off("fused_loss"):
        return nullcontext()
    return swap(trainer, "label_smoother", LazyLabelSmoother(smoother.epsilon, smoother.ignore_index))


def _stock_count(batches: Sequence[Any], count: Any, ranks: int) -> int | None:
    """The targets of a global batch that is not ours to count: Trainer's figure if it has one, else about that."""
    if not all(map(has_token_labels, batches)):
        return None
    if count is None:
        count = sum((batch["labels"] != IGNORE).sum() for batch in batches) * ranks
    return int(torch.as_tensor(count).sum())
