"""The losses that the package understands. Each gives a piece's mean loss over its supervised tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .loss.source import LossOptions
from .loss.targets import IGNORE
from .window.count import Counting
from .window.probe import Probe, logits_of, loss_of


class ModelLoss:
    """Whatever the model returns when it is given labels."""

    def counting(self, probe: Probe) -> Counting:
        return probe.counting

    def count_is_exact(self, probe: Probe) -> bool:
        return probe.count_is_exact

    def keep_whole(self, probe: Probe) -> str | None:
        return None if probe.is_token_mean else "the model's loss is more than a mean over tokens"

    def __call__(self, model: Any, inputs: dict[str, Any], options: LossOptions, tokens: int) -> tuple[Tensor, Any]:
        outputs = model(**inputs)
        return loss_of(outputs), outputs

    def begin(self) -> None:
        """A window is about to run, perhaps for the second time."""

    def finish(self, real_tokens: Sequence[int], training: bool) -> None:
        """A window has run. Called on all ranks together."""


class NextTokenLoss(ModelLoss):
    """Cross-entropy of each position against the next label, taken outside the model, as for label smoothing."""

    def __init__(self, smoothing: float) -> None:
        self.smoothing = smoothing

    def counting(self, probe: Probe) -> Counting:
        return Counting(first=probe.has_prefix)

    def count_is_exact(self, probe: Probe) -> bool:
        return True

    def keep_whole(self, probe: Probe) -> str | None:
        return None

    def __call__(self, model: Any, inputs: dict[str, Any], options: LossOptions, tokens: int) -> tuple[Tensor, Any]:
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
