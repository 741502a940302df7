"""The mixin: Trainer's overrides, each of which hands its work on. `step/step.py` has the step itself."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer

from . import compat
from .adapters.prepare import mend_precision
from .checks.guard import Guard
from .config import LeanConfig, as_config
from .core import MicroBatch
from .data.collators import flattening, repairing, tokenizer_of
from .data.label_check import attach_label_check
from .data.peek import PEEKED_LOADER
from .data.preview import Preview, preview
from .data.tokenize import trained_template
from .memory import placement
from .memory.layer_scope import refuses_checkpointing
from .memory.parking import Parking
from .memory.store import sweeping_homes
from .models import checkpoints
from .models.checkpoints import restore
from .models.note import Note, note_base, proof_of
from .models.source import note_training
from .modules.parts import staying_in_place, streamer_of, without_peft
from .modules.sharding import sharding_of
from .plan import Plan, Status, show
from .planning.sequences import Batch, batch_shape
from .runner.runner import added_names
from .saving import Counts, Decision, Idle, Record
from .step import cards, optimizer
from .step.contract import contract_of
from .step.engines import let_ddp_wrap, ready_for_sharding, ready_for_training, saving_adapters_alone
from .step.evaluation import Evaluation
from .step.piecewise import ROW as HALF_PRECISION
from .step.piecewise import Piecewise
from .step.retry import History
from .step.run import Meter, Run, read_context, read_setup, start_run
from .step.separable import why_inseparable
from .step.step import Place, Step
from .step.verify import Verification, verify_trainer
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

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__ and cls.__mro__.index(Trainer) < cls.__mro__.index(LeanMixin):
            raise TypeError(
                f"LeanMixin has no effect after Trainer. List it first: class {cls.__name__}(LeanMixin, ...)."
            )
        if cls.__init__ is LeanMixin.__init__ and Trainer in cls.__mro__:
            cls.__init__ = _with_the_trainers_signature(cls)  # type: ignore[method-assign]

    def __init__(self, *args: object, lean: LeanConfig | Mapping[str, Any] | None = None, **kwargs: object) -> None:
        self.lean = as_config(lean)
        self.plan = Plan(self._lean_status, self.lean, [HALF_PRECISION, *added_names()])
        self._lean_run: Run | None = None
        self._lean_step: Step | None = None
        self._lean_evaluation: Evaluation | None = None
        self._lean_batches: list[Any] = []  # that the next step is expected to have
        self._lean_is_looping = False
        self._lean_proof: Note = {}  # while the model is saved
        self._lean_lost = compat.why_lost(compat.EVERYTHING)  # why every step has to be the stock trainer's own
        self._lean_meter = Meter()
        self._lean_parking = Parking(lambda each: why_inseparable(each, self.args.device))
        self._lean_pieces = Piecewise(self._lean_parking)
        self._lean_embedding_rate = Decision(False, Idle("the optimizer has not been made yet"))
        self._lean_idle_cards = 0
        visible = 1 if self._lean_lost else cards.hide_cards([*args, *kwargs.values()])
        with contract_of(self).constructing(args, kwargs):
            super().__init__(*args, **kwargs)
        if not self._lean_lost:
            self._lean_idle_cards = cards.take_all_batches(self, visible, contract_of(self).generates)
        contract_of(self).mend_collator()
        self._lean_place(self.model)
        self._lean_note_provenance()
        self._lean_label_check = attach_label_check(self, "off" if self._lean_lost else self.lean.label_check)
        self._lean_label_check.uses_models_loss = not (self._lean_lost or read_context(self).users_objective)

    def _move_model_to_device(self, model: nn.Module, device: object) -> None:
        self._lean_place(model)
        if streamer_of(model) is None:
            super()._move_model_to_device(model, device)

    def _lean_place(self, model: nn.Module) -> None:
        """Weights that do not fit must be streamed before anything moves or reads them all."""
        if not self._lean_lost:
            placement.place(model, read_setup(self, model))

    def _lean_note_provenance(self) -> None:
        """What an export and a saved adapter have to know of this run."""
        checkpoints.hide_tokens(self.args)
        if isinstance(base := without_peft(self.model), PreTrainedModel):
            tokenizer = tokenizer_of(self.processing_class, self.data_collator)
            template = trained_template(self.train_dataset, tokenizer)
            note_training(base, self.processing_class or tokenizer, template)
        note_base(self.model)
        checkpoints.keep_unfrozen_weights(self.model, will_be_sharded=self.is_fsdp_enabled)

    def _lean_current_run(self) -> Run:
        """Made on first use, which in training is after Trainer has placed and wrapped the model."""
        if self._lean_run is None or self._lean_run.known.subject.model is not self.model:
            self._lean_run = start_run(self, read_context(self))
        return self._lean_run

    def _lean_status(self) -> Status:
        if self._lean_lost:
            return Status(dict.fromkeys(self.plan, Decision(False, self._lean_lost)), Counts())
        own = {"label_check": self._lean_label_check.status(), "embedding_learning_rate": self._lean_embedding_rate}
        own[HALF_PRECISION] = self._lean_pieces.status()
        rows, counts = (self._lean_run or start_run(self, read_context(self))).status()
        return Status({**rows, **own}, counts)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: object, **kwargs: object) -> Any:
        if resume_from_checkpoint is None and not (args or kwargs.get("trial")):
            resume_from_checkpoint = checkpoints.checkpoint_to_resume(self.args)
        self._lean_meter = Meter()
        skip = refuses_checkpointing(self.model)  # Trainer would raise; the plan says that it trains without
        with swap(self.args, compat.checkpointing_flag(self.args), False) if skip else nullcontext():
            result = super().train(resume_from_checkpoint, *args, **kwargs)
        if not sharding_of(self.model):  # for the model's own `save_pretrained`
            note_base(self.model, proof_of(self.model, is_for_later=True))
            checkpoints.keep_unfrozen_weights(self.model, will_be_sharded=False)
        return result

    def _inner_training_loop(self, *args: object, **kwargs: object) -> Any:
        """Each run, and each batch size that `auto_find_batch_size` tries, starts afresh."""
        self._lean_run = self._lean_step = None
        self._lean_place(self.model)
        self._lean_note_provenance()  # `model_init` may have made another model
        let_ddp_wrap(self)
        with ExitStack() as stack:
            stack.enter_context(staying_in_place(self.model))
            stack.enter_context(swap(self, "_lean_is_looping", True))
            if not self._lean_lost:
                stack.enter_context(ready_for_training(self))
            return super()._inner_training_loop(*args, **kwargs)

    def verify(self) -> Verification:
        """Run the first global batch with the savings and without, and compare the losses and every gradient.

        Nothing changes: training afterwards is the same as without it. On several ranks, call it on all of them.
        """
        compat.require(compat.EVERYTHING)
        return verify_trainer(self)

    def preview(self, count: int = 3) -> Preview:
        """The first `count` collated sequences with the learnt tokens marked, and counts over a sample of the data."""
        return preview(self, count, contract_of(self).max_length())

    def get_train_dataloader(self) -> Any:
        """A stream that `verify` or `preview` has read from keeps its loader, which hands on what was read."""
        dataset, loader = self.__dict__.pop(PEEKED_LOADER, (None, None))
        if loader is None or dataset is not self.train_dataset:
            return super().get_train_dataloader()
        return loader

    def _get_dataloader(self, dataset: object, *args: object, **kwargs: object) -> Any:
        is_users_loss = contract_of(self).overrides("compute_loss")
        with (
            repairing(self, self._lean_label_check.mode),
            flattening(self, dataset, bool(kwargs.get("is_training")), is_users_loss) as rows,
        ):
            return super()._get_dataloader(rows, *args, **kwargs)

    def get_batch_samples(self, *args: object, **kwargs: object) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        self._lean_watch_optimizer()
        if not self._lean_is_looping:
            self._lean_step = None
        if self._lean_run is not None and not self._lean_run.known.steps and self._lean_step is None:
            self._lean_run = None  # it may date from before the wrapping
        self._lean_batches = list(batches) if isinstance(batches, list) else []
        return batches, count

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: object = None) -> Tensor:
        if self._lean_lost:
            return super().training_step(model, inputs, num_items_in_batch)
        run = self._lean_current_run()
        # Before the savings, because transformers resets some forwards when the mode changes.
        if not (model.training and run.known.watcher.is_all_in_train_mode()):
            model.train()
        if not run.known.steps:
            run.contract.begin_training()
        step, self._lean_step = self._lean_step, None
        if step is None:
            place = Place(run, self, model, super().training_step, History(run.contract))
            step = Step(place, self._lean_batches, inputs)
            self._lean_batches = []
        is_last = self.accelerator.sync_gradients if self._lean_is_looping else step.would_end_with(inputs)
        loss = step.take(inputs, num_items_in_batch, is_last)
        if not is_last:
            self._lean_step = step
        elif not run.context.is_trial:
            self._lean_report(step)
        return loss

    def _lean_report(self, step: Step) -> None:
        self._lean_meter.tokens += step.tally.targets
        if step.tally.has_gap:
            self._lean_label_check.notice_gap(step.number, whole_step=not step.tally.targets)
        if step.run.known.steps == 1 and is_first_rank():
            show(self.plan)

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: object, **kwargs: object) -> Any:
        """Inside a step the savings are on already. A direct call gets the fused loss."""
        if self._lean_evaluation is not None and self._lean_evaluation.loss is not None:
            return self._lean_evaluation.loss(model, inputs, *args, **kwargs)
        if self._lean_lost or (policy := self._lean_current_run().savings.policy).runner is not None:
            return super().compute_loss(model, inputs, *args, **kwargs)
        chosen = [each for each in policy.for_inference() if each.name == policy.fused_loss.name]
        with policy.apply(MicroBatch(inputs=inputs, shape=batch_shape(inputs)), chosen):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def evaluation_loop(self, dataloader: object, description: str, *args: object, **kwargs: object) -> Any:
        is_ours = not self._lean_lost and not any(
            map(contract_of(self).overrides, ("prediction_step", "evaluation_loop"))
        )
        evaluation = Evaluation(self, self.preprocess_logits_for_metrics if is_ours else None)
        with self._lean_meter.paused(), swap(self, "_lean_evaluation", evaluation), ExitStack() as stack:
            stack.enter_context(staying_in_place(self.model))
            if not self._lean_lost:
                stack.enter_context(ready_for_sharding(self))
            if is_ours:
                stack.enter_context(swap(self, "preprocess_logits_for_metrics", None))  # the evaluation calls it
            output = super().evaluation_loop(dataloader, description, *args, **kwargs)
        if is_ours and (loss := evaluation.mean_loss()) is not None:
            prefix = kwargs.get("metric_key_prefix", args[2] if len(args) > 2 else "eval")
            output.metrics[f"{prefix}_loss"] = loss
        return output

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, *args: object, **kwargs: object
    ) -> Any:
        step = super().prediction_step

        def stock(batch: Batch) -> Any:
            return step(model, batch, prediction_loss_only, *args, **kwargs)

        if self._lean_lost:
            return stock(inputs)
        evaluation = self._lean_evaluation or Evaluation(self)
        with swap(self, "_lean_evaluation", evaluation):
            return evaluation.step(self._lean_current_run(), stock, inputs, prediction_loss_only)

    def create_optimizer(self, *args: object, **kwargs: object) -> Any:
        mend_precision(self.model, self.accelerator)
        if self.optimizer is not None and not self._lean_embedding_rate.enabled:
            self._lean_embedding_rate = Decision(False, Idle("the optimizer was given"))
        stock = partial(super().create_optimizer, *args, **kwargs)
        if self.optimizer is None:
            created, self._lean_embedding_rate = optimizer.create(self, stock)
        else:
            created = stock()
        self._lean_watch_optimizer()
        return created

    def _lean_watch_optimizer(self) -> None:
        if not self.is_deepspeed_enabled:  # it keeps fp32 master weights of its own
            self._lean_pieces.attach(self.optimizer, self.state.global_step)
        if self._lean_parking.holds_state:
            placement.place_optimizer(self.model, read_setup(self, self.model))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and not (self.is_deepspeed_enabled or self.is_fsdp_enabled):
            optimizer.check_saved_state(self.optimizer, checkpoint)
        self._lean_watch_optimizer()
        if checkpoint is not None and self._lean_parking.holds_state:
            optimizer.load_into_store(self.optimizer, self.lr_scheduler, checkpoint, self._lean_parking)
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with sweeping_homes():
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self._lean_loads_as_stock(Path(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            restore(self.model if model is None else model, Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        if self._lean_loads_as_stock(Path(self.state.best_model_checkpoint)):
            super()._load_best_model()
        else:
            restore(self.model, Path(self.state.best_model_checkpoint))

    def _lean_loads_as_stock(self, folder: Path) -> bool:
        if compat.why_lost(compat.CHECKPOINTS):
            return True
        is_sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled or sharding_of(self.model)
        return bool(is_sharded) and not checkpoints.has_whole_adapters(self.model, folder)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        with ExitStack() as stack:
            if not compat.why_lost(compat.CHECKPOINTS):
                stack.enter_context(checkpoints.staged_checkpoint(self, Path(getattr(self, compat.RUN_FOLDER)(trial))))
            super()._save_checkpoint(model, trial)

    def save_model(self, *args: object, **kwargs: object) -> None:
        checkpoints.hide_tokens(self.args)
        is_needed = self.args.should_save or sharding_of(self.model)
        with swap(self, "_lean_proof", proof_of(self.model) if is_needed else {}), saving_adapters_alone(self):
            super().save_model(*args, **kwargs)

    def _save(self, output_dir: str | None = None, *args: object, **kwargs: object) -> None:
        save = super()._save
        if not self.args.should_save or getattr(self, "is_distributed_loading_by_transformers", False):
            save(output_dir, *args, **kwargs)
            return
        folder = Path(output_dir or self.args.output_dir)
        checkpoints.save_model(self, folder, lambda new, **own: save(new, *args, **kwargs | own), self._lean_proof)

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        if "loss" in logs or "train_runtime" in logs:
            logs.update(self._lean_meter.fields(self.args.device, whole_run="loss" not in logs))
        super().log(logs, *args, **kwargs)

    # Trainer has neither of the last two. Some of its subclasses call them while they are constructed.

    def _prepare_dataset(self, *args: object, **kwargs: object) -> object:
        return contract_of(self).prepare_dataset(super()._prepare_dataset, *args, **kwargs)

    def _precompute_ref_logps(self, *args: object, **kwargs: object) -> object:
        """Run the reference with the savings, so that it rounds as the policy will."""
        contract_of(self).mend_collator()
        if self._lean_lost:
            return super()._precompute_ref_logps(*args, **kwargs)
        self._lean_place(self.model)
        run = start_run(self, read_context(self))
        run.evidence.probe()
        guard = Guard(run.known, training=False)
        pack = MicroBatch(inputs=None, shape=batch_shape(None), reads_padding=not guard.trusts_objective)
        with guard.generating(pack, Record()):
            return super()._precompute_ref_logps(*args, **kwargs)


def _with_the_trainers_signature(kind: type[LeanMixin]) -> Any:
    """An `__init__` whose signature, for editors and for `inspect`, is the stock trainer's with `lean` added."""

    def __init__(self: LeanMixin, *args: Any, **kwargs: Any) -> None:
        super(kind, self).__init__(*args, **kwargs)

    later = kind.__mro__[kind.__mro__.index(LeanMixin) + 1 :]
    stock = inspect.signature(next(vars(each)["__init__"] for each in later if "__init__" in vars(each)))
    parameters = {"lean": inspect.signature(LeanMixin.__init__).parameters["lean"], **stock.parameters}
    ordered = sorted(parameters.values(), key=lambda parameter: parameter.kind)
    vars(__init__)["__signature__"] = stock.replace(parameters=ordered)
    return __init__


class LeanTrainer(LeanMixin, Trainer):
    """`Trainer` with the same arguments and gradients, and `lean=LeanConfig(...)`."""
