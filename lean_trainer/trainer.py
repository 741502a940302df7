"""The mixin: wiring between Trainer's loop and the savings. One step reads:

    rows of the window -> count supervised tokens -> cut into pieces
      for each piece: enter savings -> the model's own forward -> fused loss x share of the window -> backward
    -> Trainer's own clip, optimizer step, logging and saving

Trainer's loop still makes one call for each micro-batch. The pieces all run in the last of them.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_pt_utils import LabelSmoother

from . import optimizer
from .adapters.prepare import mend_precision
from .compat import checkpointing_flag
from .config import LeanConfig, as_config
from .evaluation import Evaluation
from .labels import attach_label_check
from .memory.checkpointing import refuses_checkpointing
from .meter import Meter
from .objectives import LazyLabelSmoother, ModelLoss, NextTokenLoss
from .plan import Plan
from .run import Run
from .sampling import longest_row
from .setting import overridden, read_setting, uses_sft
from .sft_support import SFTLoss, report_dropped_rows, without_trl_offload
from .swap import swap
from .window.count import stock_count

_Base = Trainer if TYPE_CHECKING else object


class LeanMixin(_Base):  # type: ignore[misc, valid-type]
    """Brings the savings to `Trainer` or a subclass of it. List it first: `class Mine(LeanMixin, SFTTrainer)`.

    Args:
        lean: a `LeanConfig`, or a dict of its fields. All other arguments are the trainer's own.

    Attributes:
        plan: each saving, whether it is on, and why.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__ and cls.__mro__.index(Trainer) < cls.__mro__.index(LeanMixin):
            raise TypeError(
                f"LeanMixin has no effect after Trainer. List it first: class {cls.__name__}(LeanMixin, ...)."
            )

    def __init__(self, *args: Any, lean: LeanConfig | Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self.lean, self.plan = as_config(lean), Plan()
        self._lean_run: Run | None = None
        self._lean_evaluation: Evaluation | None = None
        self._lean_meter = Meter()
        self._lean_batches: list[Any] = []
        self._lean_done = 0  # how many of those training_step has been given
        with without_trl_offload([*args, kwargs.get("args")] if self.lean.offload != "off" else []):
            super().__init__(*args, **kwargs)
        self._label_check = attach_label_check(self, self.lean.label_check)
        self._new_run()  # for the plan

    def _new_run(self) -> Run:
        smoothing = getattr(self.label_smoother, "epsilon", None)
        objective = SFTLoss(self) if uses_sft(self) else NextTokenLoss(smoothing) if smoothing else ModelLoss()
        self._label_check.describe(self.plan)
        return Run(self.model, self.model_wrapped, objective, self.lean, read_setting(self), self.plan)

    @property
    def _run(self) -> Run:
        """Made on first use, when Trainer has placed and wrapped the model."""
        if self._lean_run is None or self._lean_run.model is not self.model:
            self._lean_run = self._new_run()
        return self._lean_run

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.plan.restart()
        self._lean_run, self._lean_meter = None, Meter()
        skip = refuses_checkpointing(self.model)  # Trainer would raise; the plan says that it trains without
        with swap(self.args, checkpointing_flag(self.args), False) if skip else nullcontext():
            return super().train(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        self._lean_batches, self._lean_done = list(batches), 0
        return batches, count

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        self.model.train()  # before the savings, because transformers resets some forwards when the mode changes
        run, batches, done = self._run, self._lean_batches, self._lean_done
        in_window = done < len(batches) and inputs is batches[done]
        self._lean_done += in_window
        if not run.has_stepped and not done and self.lean.memory_budget is not None:
            run.require_room_for(longest_row(self.callback_handler.train_dataloader))
        if not in_window or not run.windows.understands(batches):
            earlier = batches[:done] if in_window else []
            return run.recovering(partial(self._stock_step, model, earlier, inputs, num_items_in_batch), in_window)
        if self._lean_done < len(batches):
            return torch.zeros((), device=self.args.device)
        return run.recovering(partial(self._window_step, model, batches), True)

    def _window_step(self, model: nn.Module, batches: list[Any], is_repeat: bool) -> Tensor:
        run = self._run
        window, strategies = run.training_window(batches)
        loss = torch.zeros((), device=self.args.device)
        run.objective.begin()
        with self._savings(), swap(self, "current_gradient_accumulation_steps", 1):  # the share does all the scaling
            for index, (piece, strategy) in enumerate(zip(window.pieces, strategies, strict=True)):
                with (
                    self._accumulating(model, index < len(strategies) - 1),
                    run.running(piece, window.share(piece), strategy),
                ):
                    loss += super().training_step(model, piece.inputs, None).to(loss.device)
        run.objective.finish(window.real_tokens, training=True)
        self._note_window(window.tokens, window.has_gap)
        return loss

    def _stock_step(self, model: nn.Module, earlier: list[Any], inputs: Any, count: Any, is_repeat: bool) -> Tensor:
        """The user's objective on the user's batch. A repeat has lost the gradients of the `earlier` ones too."""
        run = self._run
        pieces = [run.whole(batch) for batch in (*(earlier if is_repeat else ()), inputs)]
        with self._savings():
            for piece, strategy in zip(pieces, run.strategies(pieces), strict=True):
                with run.running(piece, None, strategy):
                    loss = super().training_step(model, piece.inputs, count)
        if self._lean_done == len(self._lean_batches):
            tokens = stock_count(self._lean_batches, count, self.args.world_size)
            self._note_window(tokens or 0, has_gap=tokens == 0)
        return loss

    def _note_window(self, tokens: int, has_gap: bool) -> None:
        self._lean_meter.tokens += tokens
        if has_gap:
            self._label_check.notice_gap(self.state.global_step + 1, whole_step=not tokens)

    @contextmanager
    def _savings(self) -> Iterator[None]:
        run = self._run
        with run.savings.layers(), self._lazy_smoothing():
            yield
        run.savings.note_unused_head()

    def _lazy_smoothing(self) -> Any:
        smoother = self.label_smoother
        if type(smoother) is not LabelSmoother or self._run.savings.head is None:
            return nullcontext()
        return swap(self, "label_smoother", LazyLabelSmoother(smoother.epsilon, smoother.ignore_index))

    @contextmanager
    def _accumulating(self, model: nn.Module, more_follow: bool) -> Iterator[None]:
        """Hold back the ranks' averaging, and DeepSpeed's step, until the last piece."""
        state = self.accelerator.gradient_state
        with ExitStack() as stack:
            if more_follow:
                stack.callback(state._set_sync_gradients, state.sync_gradients)
                state._set_sync_gradients(False)
                if not self.is_deepspeed_enabled and not state.plugin_kwargs.get("sync_each_batch"):
                    stack.enter_context(self.accelerator.no_sync(model))
            yield

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        run = self._run
        if run.current is None:
            with run.savings.lazy_logits():
                return super().compute_loss(model, inputs, return_outputs, *args, **kwargs)
        loss, outputs = run.loss(model, inputs)
        return (loss, outputs) if return_outputs else loss

    def evaluation_loop(self, dataloader: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        evaluation = Evaluation(self.accelerator, self.preprocess_logits_for_metrics)
        with self._lean_meter.paused(), ExitStack() as stack:
            if not (overridden(self, "prediction_step") or overridden(self, "evaluation_loop")):
                stack.enter_context(swap(self, "_lean_evaluation", evaluation))
                stack.enter_context(swap(self, "preprocess_logits_for_metrics", None))  # the evaluation calls it
            output = super().evaluation_loop(dataloader, description, *args, **kwargs)
        if (loss := evaluation.mean_loss(self.args.device)) is not None:
            prefix = kwargs.get("metric_key_prefix", args[2] if len(args) > 2 else "eval")
            output.metrics[f"{prefix}_loss"] = loss
        return output

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        step = super().prediction_step
        run = self._run

        def stock(batch: Any) -> Any:
            return step(model, batch, prediction_loss_only, *args, **kwargs)

        ours = not overridden(self, "prediction_step") and self.label_names == ["labels"]
        with self._lazy_smoothing():
            evaluation = self._lean_evaluation or Evaluation(self.accelerator)
            return evaluation.step(run, stock, inputs, prediction_loss_only, ours and run.windows.understands([inputs]))

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        mend_precision(self.model, self.accelerator)
        return optimizer.create(self, partial(super().create_optimizer, *args, **kwargs))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and not (self.is_deepspeed_enabled or self.is_fsdp_enabled):
            optimizer.check_saved_state(self.optimizer, checkpoint)
        super()._load_optimizer_and_scheduler(checkpoint)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_runtime" in logs:
            logs.update(self._lean_meter.fields(self.args.device, whole_run="loss" not in logs))
        super().log(logs, *args, **kwargs)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Only TRL's trainers call this."""
        prepare = super()._prepare_dataset
        prepared = prepare(dataset, *args, **kwargs)
        if uses_sft(self) and len(args) == 5:
            report_dropped_rows(dataset, prepared, lambda rows: prepare(rows, *args), args, self.lean.label_check)
        return prepared


class LeanTrainer(LeanMixin, Trainer):
    """`Trainer` with the same arguments and gradients, and `lean=LeanConfig(...)`."""
