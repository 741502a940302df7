"""The losses that are a mean over tokens. Each gives a pack's mean loss over its targets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..core import Capabilities, Counting, Pack
from ..evidence.limits import with_limits
from ..loss.targets import IGNORE
from ..utils.model import logits_of, loss_of


class ModelLoss:
    """Whatever the model returns when it is given labels."""

    is_the_models = True

    def adjust(self, found: Capabilities, model: nn.Module) -> Capabilities:
        """What the probe found about the model's own loss, changed to describe this objective."""
        return found

    def __call__(self, model: Any, inputs: dict[str, Any], pack: Pack) -> tuple[Tensor, Any]:
        outputs = model(**inputs)
        return loss_of(outputs), outputs

    def begin(self) -> None:
        """A global batch is about to run, perhaps for the second time."""

    def finish(self, real_tokens: Sequence[int], training: bool) -> None:
        """A global batch has run. Called on all ranks together."""


class NextTokenLoss(ModelLoss):
    """Cross-entropy of each position against the next label, taken outside the model, as for label smoothing."""

    is_the_models = False

    def __init__(self, smoothing: float) -> None:
        self.smoothing = smoothing

    def adjust(self, found: Capabilities, model: nn.Module) -> Capabilities:
        own = replace(found, counting=Counting(first=found.has_prefix), count_is_exact=True, extra_terms=None)
        return with_limits(own, model)

    def __call__(self, model: Any, inputs: dict[str, Any], pack: Pack) -> tuple[Tensor, Any]:
        logits, targets, outputs = self.forward(model, inputs)
        return F.cross_entropy(logits, targets, label_smoothing=self.smoothing), outputs

    def forward(self, model: Any, inputs: dict[str, Any]) -> tuple[Tensor, Tensor, Any]:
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
        self, outputs: Any, labels: Tensor, shift_labels: bool = False, num_items_in_batch: Any = None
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
