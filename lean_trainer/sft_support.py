"""What the mixin does differently on TRL's `SFTTrainer`. trl is not imported here.

`SFTTrainer.compute_loss` reads the head's weight itself and gathers across ranks four times a call, so it cannot run
on pieces. This is its objective on lazy logits, with its metrics taken from the same pass and gathered once a window.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import TrainingArguments

from .labels import NoSupervisedTokensError
from .loss.lazy import LazyLogits, materialize
from .loss.source import LossOptions
from .loss.targets import IGNORE
from .models import text_config
from .objectives import NextTokenLoss
from .swap import swap
from .window.probe import Probe
from .window.ranks import gather

_STREAM_SAMPLE = 256


class SFTLoss(NextTokenLoss):
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.by_confidence = trainer.args.loss_type == "dft"
        super().__init__(0.0 if self.by_confidence else trainer.args.label_smoothing_factor)
        self.begin()

    def keep_whole(self, probe: Probe) -> str | None:
        return "the router loss depends on which rows share a batch" if self.trainer.aux_loss_enabled else None

    def begin(self) -> None:
        self.sums: list[Tensor] = []

    def __call__(self, model: Any, inputs: dict[str, Any], options: LossOptions, tokens: int) -> tuple[Tensor, Any]:
        routed = self.trainer.aux_loss_enabled
        inputs = inputs | {"use_cache": False} | ({"output_router_logits": True} if routed else {})
        logits, targets, outputs = self.forward(model, inputs)
        statistics: list[Tensor] = []
        if isinstance(logits, LazyLogits) and logits.value is None and logits.is_plain():
            with swap(options, "on_statistics", lambda *sums: statistics.extend(sums)):  # noqa: SIM117
                with swap(options, "by_confidence", self.by_confidence):
                    loss = F.cross_entropy(logits, targets, label_smoothing=self.smoothing)
        else:
            loss, *statistics = self._dense(materialize(logits), targets)
        router = self._router_loss(outputs, inputs).to(loss.device) if routed else loss.new_zeros(())
        if tokens:
            parts = (*statistics, router.detach() * tokens, loss.new_full((), tokens))
            self.sums.append(torch.stack([part.to(self.trainer.args.device, torch.float32) for part in parts]))
        return (loss if self.smoothing else loss + self.trainer.router_aux_loss_coef * router), outputs

    def _dense(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        used = targets != IGNORE
        logits, targets = logits[used], targets[used]
        losses = F.cross_entropy(logits, targets, label_smoothing=self.smoothing, reduction="none")
        entropy = torch.special.entr(logits.detach().softmax(1)).sum()
        weights = losses.detach().neg().exp() if self.by_confidence else 1
        return (losses * weights).mean(), entropy, (logits.argmax(1) == targets).sum()

    def _router_loss(self, outputs: Any, inputs: dict[str, Any]) -> Tensor:
        """TRL uses Mixtral's balancing loss for every model."""
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        gates = getattr(outputs, "router_logits", None)
        if not gates:
            return torch.zeros(())
        chosen = text_config(self.trainer.model).num_experts_per_tok
        return load_balancing_loss_func(gates, gates[0].shape[-1], chosen, inputs.get("attention_mask"))

    def finish(self, real_tokens: Sequence[int], training: bool) -> None:
        trainer = self.trainer
        mine = sum(self.sums, torch.zeros(4, device=trainer.args.device))
        entropy, hits, router, tokens = map(sum, gather(mine, trainer.args.device))
        metrics = trainer._metrics["train" if training else "eval"]
        trainer._total_train_tokens += sum(real_tokens) if training else 0
        metrics["num_tokens"] = [trainer._total_train_tokens]
        if tokens:
            metrics["entropy"].append(entropy / tokens)
            metrics["mean_token_accuracy"].append(hits / tokens)
            if trainer.aux_loss_enabled:
                metrics["aux_loss"].append(router / tokens)


@contextmanager
def without_trl_offload(arguments: Sequence[Any]) -> Iterator[None]:
    """Hide `activation_offloading` while TRL sets itself up: our offload answers it."""
    with ExitStack() as stack:
        for each in arguments:
            if isinstance(each, TrainingArguments) and getattr(each, "activation_offloading", False):
                stack.enter_context(swap(each, "activation_offloading", False))
        yield


def report_dropped_rows(raw: Any, prepared: Any, prepare: Callable[[Any], Any], args: Sequence[Any], mode: str) -> None:
    """TRL drops the rows that truncation has left without labels, in silence. For a stream, count among the first."""
    _, config, packing, _, name = args  # of `SFTTrainer._prepare_dataset`
    if mode == "off" or packing or config.max_length is None:
        return
    among = "the"
    if not hasattr(raw, "__len__"):
        from datasets import Dataset

        raw = Dataset.from_list(list(itertools.islice(raw, _STREAM_SAMPLE)))
        prepared, among = prepare(raw), "the first" if len(raw) == _STREAM_SAMPLE else "the"
    if len(prepared) >= len(raw):
        return
    message = (
        f"TRL dropped {len(raw) - len(prepared):,} of {among} {len(raw):,} rows of the {name} dataset: within "
        f"max_length={config.max_length} tokens they have no labels. Truncation probably removed their answers; raise "
        "max_length or shorten the prompts."
    )
    if len(prepared) == 0 and among == "the" and name == "train" and mode == "error":
        raise NoSupervisedTokensError(message)
    warnings.warn(message, stacklevel=2)
