"""The mixin: Trainer's overrides, each of which hands its work to the engine. `engine/step.py` has the step itself."""

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers import Trainer

from .adapters.prepare import mend_precision
from .config import LeanConfig, as_config
from .core import Pack
from .evidence.padding import users_loss
from .evidence.verify import Verification, verify
from .labels.callback import attach_label_check
from .labels.peek import PEEKED_LOADER
from .labels.preview import Preview, preview
from .memory.checkpointing import refuses_checkpointing
from .plan import Decision, Plan, show
from .step import optimizer
from .step.context import other_models, overridden, read_context
from .step.evaluation import Evaluation
from .step.metrics import Meter
from .step.objectives import ModelLoss, NextTokenLoss
from .step.run import Engine, batch_shape
from .step.step import Step
from .trl import sft as trl
from .utils.compat import checkpointing_flag
from .utils.distributed import is_first_rank
from .utils.patch import swap

_Base = Trainer if TYPE_CHECKING else object


class LeanMixin(_Base):  # type: ignore[misc, valid-type]
    """Brings the savings to `Trainer` or a subclass of it. List it first: `class Mine(LeanMixin, SFTTrainer)`.

    Args:
        lean: a `LeanConfig`, or a dict of its fields. All other arguments are the trainer's own.

    Attributes:
        plan: for each saving, what it did in counts, or why it is off.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__ and cls.__mro__.index(Trainer) < cls.__mro__.index(LeanMixin):
            raise TypeError(
                f"LeanMixin has no effect after Trainer. List it first: class {cls.__name__}(LeanMixin, ...)."
            )

    def __init__(self, *args: Any, lean: LeanConfig | Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self.lean = as_config(lean)
        self.plan = Plan(self._lean_status, self.lean)
        self._lean_engine: Engine | None = None
        self._lean_step: Step | None = None
        self._lean_evaluation: Evaluation | None = None
        self._lean_batches: list[Any] = []
        self._lean_meter = Meter()
        self._lean_embedding_rate = Decision(False, "the optimizer has not been made yet")
        with trl.while_constructing(self, args, kwargs):
            super().__init__(*args, **kwargs)
        self._lean_label_check = attach_label_check(self, self.lean.label_check)
        self._lean_label_check.uses_models_loss = not read_context(self).users_objective

    def _lean_new_engine(self) -> Engine:
        smoothing = getattr(self.label_smoother, "epsilon", None)
        objective = trl.SFTLoss(self) if trl.uses_sft(self) else NextTokenLoss(smoothing) if smoothing else ModelLoss()
        return Engine(self.model, self.model_wrapped, objective, read_context(self))

    def _lean_current_engine(self) -> Engine:
        """Made on first use, which in a run is after Trainer has placed and wrapped the model."""
        if self._lean_engine is None or self._lean_engine.model is not self.model:
            self._lean_engine = self._lean_new_engine()
        return self._lean_engine

    def _lean_status(self) -> dict[str, Decision]:
        own = {"label_check": self._lean_label_check.status(), "embedding_learning_rate": self._lean_embedding_rate}
        return (self._lean_engine or self._lean_new_engine()).status() | own

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._lean_meter = Meter()
        skip = refuses_checkpointing(self.model)  # Trainer would raise; the plan says that it trains without
        with swap(self.args, checkpointing_flag(self.args), False) if skip else nullcontext():
            return super().train(*args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Each run, and each batch size that `auto_find_batch_size` tries, starts from a new engine."""
        self._lean_engine = self._lean_step = None
        return super()._inner_training_loop(*args, **kwargs)

    def verify(self) -> Verification:
        """Run the first global batch with the savings and without, and compare the losses and every gradient.

        Nothing changes: training afterwards is the same as without it. On several ranks, call it on all of them.
        """
        return verify(self)

    def preview(self, count: int = 3) -> Preview:
        """The first `count` collated sequences with the learnt tokens marked, and counts over a sample of the data."""
        return preview(self, count)

    def get_train_dataloader(self) -> Any:
        """A stream that `verify` or `preview` has read from keeps its loader, which hands on what was read."""
        dataset, loader = self.__dict__.pop(PEEKED_LOADER, (None, None))
        return super().get_train_dataloader() if loader is None or dataset is not self.train_dataset else loader

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        if self._lean_engine is not None and not self._lean_engine.steps:  # it may date from before the wrapping
            self._lean_engine = None
        self._lean_batches, self._lean_step = list(batches), None
        return batches, count

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if not self.model.training:  # before the savings, as transformers resets some forwards when the mode changes
            self.model.train()
        engine = self._lean_current_engine()
        if not engine.steps:
            trl.resume_token_count(self)
        if self._lean_step is None and self._lean_batches:
            self._lean_step, self._lean_batches = Step(self, engine, model, self._lean_batches), []
        step = self._lean_step
        if step is None or not step.expects(inputs):  # a caller's own batch, for which Trainer's scaling holds
            step = Step(self, engine, model, [inputs], is_global_batch=False)
        loss = step.take(partial(super().training_step, model), num_items_in_batch)
        if step.is_complete and not engine.is_trial:
            self._lean_step = None if step is self._lean_step else self._lean_step
            self._lean_meter.tokens += step.targets
            if step.has_gap:
                self._lean_label_check.notice_gap(self.state.global_step + 1, whole_step=not step.targets)
            if engine.steps == 1 and is_first_rank():
                show(self.plan)
        return loss

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Inside a step the savings are on already. A direct call gets the fused loss."""
        savings = self._lean_current_engine().savings
        with (
            savings.apply(Pack(inputs, batch_shape(inputs)), only=["fused_loss"])
            if "compute_loss" not in vars(self)
            else nullcontext()
        ):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        is_ours = not (overridden(self, "prediction_step") or overridden(self, "evaluation_loop"))
        evaluation = Evaluation(self, self.preprocess_logits_for_metrics if is_ours else None)
        with self._lean_meter.paused(), swap(self, "_lean_evaluation", evaluation), ExitStack() as stack:
            if is_ours:
                stack.enter_context(swap(self, "preprocess_logits_for_metrics", None))  # the evaluation calls it
            output = super().evaluation_loop(dataloader, description, *args, **kwargs)
        if is_ours and (loss := evaluation.mean_loss()) is not None:
            prefix = kwargs.get("metric_key_prefix", args[2] if len(args) > 2 else "eval")
            output.metrics[f"{prefix}_loss"] = loss
        return output

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        step = super().prediction_step

        def stock(batch: Any) -> Any:
            return step(model, batch, prediction_loss_only, *args, **kwargs)

        evaluation = self._lean_evaluation or Evaluation(self)
        return evaluation.step(self._lean_current_engine(), stock, inputs, prediction_loss_only)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        mend_precision(self.model, self.accelerator)
        if self.optimizer is not None and not self._lean_embedding_rate.enabled:
            self._lean_embedding_rate = Decision(False, "the optimizer was given")
        if self.optimizer is not None:
            return super().create_optimizer(*args, **kwargs)
        created, self._lean_embedding_rate = optimizer.create(self, partial(super().create_optimizer, *args, **kwargs))
        return created

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and not (self.is_deepspeed_enabled or self.is_fsdp_enabled):
            optimizer.check_saved_state(self.optimizer, checkpoint)
        super()._load_optimizer_and_scheduler(checkpoint)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_runtime" in logs:
            logs.update(self._lean_meter.fields(self.args.device, whole_run="loss" not in logs))
        super().log(logs, *args, **kwargs)

    # Only TRL's trainers call the last two.

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if trl.uses_sft(self) and len(args) == 5 and not kwargs:
            return trl.prepare_dataset(self, super()._prepare_dataset, dataset, args)
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """With the savings, so that the reference rounds as the policy will."""
        engine = self._lean_new_engine()
        engine.hold(other_models(self))
        engine.setup()
        with engine.apply(Pack(None, batch_shape(None), reads_padding=not engine.context.masks_padding)):
            return users_loss(engine, super()._precompute_ref_logps, *args, **kwargs)


class LeanTrainer(LeanMixin, Trainer):
    """`Trainer` with the same arguments and gradients, and `lean=LeanConfig(...)`."""
