"""What the step may assume of a trainer, and the objectives that are a mean over tokens.

A family of trainers declares more by subclassing `Contract`.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel, Trainer
from transformers.trainer_pt_utils import LabelSmoother
from transformers.utils import ModelOutput

from .. import compat
from ..core import IGNORE, Capabilities, Counted, Counting, Objective, Routed, RunContext, Shape
from ..loss.functional import NOT_BALANCED_BY_THE_MODEL, router_loss_of
from ..modules.parts import logits_of, loss_of
from ..planning.trunks import Calls
from ..probes.backbone import ROUTER_LOSS, with_limits
from ..saving import Saving
from ..utils.patch import swap

# Entered while a trainer samples. It gets the prompts in the groups in which they will be scored, and the stop tokens.
AroundSampling = Callable[[Calls, Sequence[int]], AbstractContextManager[object]]
UNWEIGHTED = "it would not weight this model's micro-batches by their targets"


class ModelLoss:
    """Whatever the model returns when it is given labels."""

    is_the_models = True

    def adjust(self, found: Capabilities, model: nn.Module, context: RunContext) -> Capabilities:
        return replace(found, unlike_trainer=_why_trainer_differs(found, context))

    def __call__(self, model: Callable[..., Any], inputs: dict[str, Any], pack: Counted) -> tuple[Tensor, Any]:
        if not isinstance(pack, Routed):
            outputs = model(**inputs)
            return loss_of(outputs), outputs
        outputs = model(**inputs | NOT_BALANCED_BY_THE_MODEL)
        loss = loss_of(outputs)
        return loss + pack.router.coefficient() * router_loss_of(pack).to(loss.device), outputs

    def begin(self) -> None:
        pass

    def finish(self, real_tokens: Sequence[int], training: bool) -> None:
        pass


def _why_trainer_differs(found: Capabilities, context: RunContext) -> str | None:
    if context.accumulates and context.trainer_passes_count and (found.extra_terms or found.router_loss):
        return "it would add the loss's extra term once for each micro-batch"
    if context.accumulates and not (context.trainer_passes_count and found.honours_count):
        return UNWEIGHTED
    if context.trainer_passes_count and context.trainer_counts_first_label != found.counting.first:
        return "it would miscount a label at position 0"
    return None


class NextTokenLoss(ModelLoss):
    """Cross-entropy of each position against the next label, taken outside the model, as for label smoothing."""

    is_the_models = False

    def __init__(self, smoothing: float) -> None:
        self.smoothing = smoothing

    def adjust(self, found: Capabilities, model: nn.Module, context: RunContext) -> Capabilities:
        own = replace(found, counting=Counting(first=found.has_prefix), count_is_exact=True, extra_terms=None)
        own = with_limits(replace(own, router_loss=None), model)
        return replace(own, extra_terms=None) if own.extra_terms == ROUTER_LOSS else own  # it needs the labels

    def __call__(self, model: Callable[..., Any], inputs: dict[str, Any], pack: Counted) -> tuple[Tensor, Any]:
        logits, targets, outputs = self.forward(model, inputs)
        return F.cross_entropy(logits, targets, label_smoothing=self.smoothing), outputs

    def forward(self, model: Callable[..., Any], inputs: dict[str, Any]) -> tuple[Tensor, Tensor, Any]:
        """Flat logits, their targets, and the model's outputs."""
        outputs = model(**{key: value for key, value in inputs.items() if key not in ("labels", "shift_labels")})
        logits = logits_of(outputs, has_loss=False)
        targets = inputs.get("shift_labels")
        if targets is None:
            targets = F.pad(inputs["labels"], (logits.shape[1] - inputs["labels"].shape[1], 1), value=IGNORE)[:, 1:]
        return logits.float().flatten(0, 1), targets.flatten().to(logits.device), outputs


class LazyLabelSmoother:
    """Trainer's `LabelSmoother` in terms of `F.cross_entropy`, so that lazy logits stay lazy."""

    def __init__(self, epsilon: float, ignore_index: int) -> None:
        self.epsilon, self.ignore_index = epsilon, ignore_index

    def __call__(
        self,
        outputs: ModelOutput,
        labels: Tensor,
        shift_labels: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor:
        logits = logits_of(outputs, has_loss=False)
        if shift_labels:
            logits, labels = logits[..., :-1, :], labels[..., 1:]
        total = F.cross_entropy(
            logits.float().flatten(0, -2),
            labels.flatten().to(logits.device),
            ignore_index=self.ignore_index,
            label_smoothing=self.epsilon,
            reduction="sum",
        )
        count = (labels != self.ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        return total / torch.as_tensor(count, device=total.device)


def lazy_smoothing(trainer: Trainer, fused_loss: Saving) -> AbstractContextManager[None]:
    smoother = trainer.label_smoother
    if type(smoother) is not LabelSmoother or not fused_loss.is_on:
        return nullcontext()
    return swap(trainer, "label_smoother", LazyLabelSmoother(smoother.epsilon, smoother.ignore_index))


class Contract:
    """What a step may assume of a plain `Trainer`. Of the subclasses that cover a trainer, the last defined holds."""

    all: ClassVar[list[type["Contract"]]] = []
    name = "Trainer"
    generates = False  # preparing a micro-batch samples from the model

    def __init_subclass__(cls) -> None:
        Contract.all.append(cls)

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    @classmethod
    def covers(cls, kind: type) -> bool:
        """Whether this is the contract of a class among a trainer's bases."""
        return False

    def owners(self, method: str) -> list[object]:
        """The classes, other than Trainer and ours, that define a method; and the instance, if it has its own."""
        kinds = [kind for kind in type(self.trainer).__mro__ if method in vars(kind) and kind is not Trainer]
        owners: list[object] = [kind for kind in kinds if not kind.__module__.startswith("lean_trainer.")]
        if method not in vars(self.trainer):
            return owners
        return [*owners, self.trainer]

    def overrides(self, method: str) -> bool:
        """Whether the method has a version that this package does not stand in for, above the mixin or below it."""
        return bool(self.owners(method))

    def is_declared(self) -> bool:
        """Whether its step runs none of the user's code, and changes only what `recording` takes back."""
        return not any(map(self.overrides, compat.LOSS_METHODS)) and not self.has_custom_loss()

    def other_models(self) -> dict[str, nn.Module]:
        """The reference, teacher and reward models among the trainer's attributes, by their names there."""
        found: dict[str, nn.Module] = {}
        trainer = self.trainer
        seen = {trainer.model}
        for name, value in vars(trainer).items():
            is_few = isinstance(value, dict | list | tuple) and len(value) <= 16
            for each in (value.values() if isinstance(value, dict) else value) if is_few else [value]:
                while isinstance(each, nn.Module) and isinstance(compat.own_children(each).get("module"), nn.Module):
                    each = each.module  # inside DDP's or DeepSpeed's wrapper
                if isinstance(each, nn.Module) and each not in seen:
                    seen.add(each)
                    inner = next((module for module in each.modules() if isinstance(module, PreTrainedModel)), None)
                    if inner is not None and all(inner is not module for module in trainer.model.modules()):
                        found[name + "'" * sum(key.startswith(name) for key in found)] = each
        return found

    def has_custom_loss(self) -> bool:
        trainer = self.trainer
        return trainer.compute_loss_func is not None or type(trainer.label_smoother) not in (LabelSmoother, type(None))

    def recording(self, undoers: list[Callable[[], object]]) -> AbstractContextManager[None]:
        """Around one call of a declared step. It adds the functions that take back what the call has logged."""
        return nullcontext()

    def masks_padding(self) -> bool:
        """Whether its loss is a known one, which reads no padded position and leaves the model as it is."""
        return False

    def most_logits(self) -> float:
        """How many logits the stock trainer holds at a time."""
        return math.inf

    def wants_offload(self) -> bool:
        return False

    def batches_continuously(self) -> bool:
        """Whether it samples with continuous batching, whose calls mix prompts with new tokens."""
        return False

    def why_weights_stay(self) -> str | None:
        """Why they must all be on the device."""
        return None

    def reserved_share(self) -> float:
        """The fraction of the device that an engine for generation holds during training."""
        return 0.0

    def objective(self) -> Objective:
        smoothing = getattr(self.trainer.label_smoother, "epsilon", None)
        if not smoothing:
            return ModelLoss()
        return NextTokenLoss(smoothing)

    def own_savings(self) -> list[Saving]:
        return []

    def constructing(self, args: Sequence[object], kwargs: dict[str, Any]) -> AbstractContextManager[None]:
        """Around the stock constructor, which has these arguments."""
        return nullcontext()

    def prepare_dataset(self, stock: Callable[..., Any], *args: object, **kwargs: object) -> object:
        return stock(*args, **kwargs)

    def max_length(self) -> int | None:
        """The length at which it cuts the sequences, if that is known."""
        return None

    def mend_collator(self) -> None:
        """Once the trainer has its collator and its model, and before any batch is made."""

    def begin_training(self) -> None:
        """Before a run's first step, when any checkpoint has been loaded."""

    def prepare(self, batch: object) -> Any:
        """The model's inputs for a micro-batch."""
        return getattr(self.trainer, compat.PREPARE_INPUTS)(batch)

    def generate(self, batch: object, around_sampling: AroundSampling) -> Any:
        """`prepare`, for a trainer that `generates`."""
        raise NotImplementedError

    def stock_shape(self, batch: Any) -> Shape | None:
        """That of the one forward with a gradient which its own objective makes, if that is known."""
        return None

    def idle_rows(self, batch: Any) -> Tensor | None:
        """True for each sequence of a micro-batch whose gradient is zero, whatever the model gives for it."""
        return None

    def has_precomputed_reference(self) -> bool:
        return False

    def batches_ahead(self, batches: Sequence[object]) -> Sequence[object]:
        """The micro-batches whose tokens are known, from the current one on. `batches` are the rest of the step's."""
        return batches

    def around_objective(self) -> AbstractContextManager[object]:
        """Around its own `training_step`, where that runs."""
        return nullcontext()

    def around_pack(self) -> AbstractContextManager[object]:
        """What its own `training_step` would do around a forward and backward, where this package stands in for it."""
        return nullcontext()


def contract_of(trainer: Trainer) -> Contract:
    bases = type(trainer).__mro__
    return next((kind for kind in reversed(Contract.all) if any(map(kind.covers, bases))), Contract)(trainer)
