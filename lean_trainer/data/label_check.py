"""The label check, which stops a run before its first step if the labels would teach nothing or the wrong thing.

A dataset with a length is sampled all over, through its own collator. A stream is read ahead only for as long as it
looks faulty, and what was read is handed on. What a stream shows only after the first step gives a warning.
"""

import time
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..config import check_choice
from ..core import IGNORE
from ..modules.parts import is_causal_lm
from ..ops.tensors import borrowed_randomness
from ..saving import Decision
from ..utils.distributed import gather, is_first_rank, raise_together
from .collators import OverwriteCheck, Repairing, collators_in, flatten, tokenizer_of
from .peek import Tap, is_indexed, is_stream, sample_batches
from .preview import Tally
from .traps import DataTraps, Finding, idle_adapters, model_findings

_ENOUGH_ROWS = 512
_MOST_ROWS = 4096  # while hardly a label has been seen
_ROWS_TO_CONFIRM = 64  # of a stream that shows another fault
_SECONDS = 1.0  # ends the sampling of slow rows, once it has seen a label
_MOSTLY = 0.9
_EMPTY = "the training dataset is empty, so there is nothing to learn. Check its path, its split and any filter on it."


class NoSupervisedTokensError(ValueError):
    """The training data has no token to learn from."""


class LabelCheckCallback(TrainerCallback):
    """Stops a run that has nothing to learn, or whose labels would teach the wrong thing.

    It works on a stock `Trainer` too, where it refuses what a lean trainer would repair.

    Args:
        mode: "error", "warn" to make the errors warnings, or "off".
    """

    def __init__(self, mode: str = "error") -> None:
        check_choice("label_check", mode, ("error", "warn", "off"))
        self.mode = mode
        self.watches_model = True  # False where the trainer reports empty steps itself
        self.uses_models_loss = True  # False where a custom loss may want its labels shifted already
        self._told: set[str] = set()
        self._tap: Tap | None = None
        self._hook: Any = None
        self._loader: Any = None
        self._awaits_verdict = False
        self._repairs: set[str] = set()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._let_go()
        self._told, self._awaits_verdict = set(), False
        if self.mode == "off":
            return
        loader: Any = kwargs.get("train_dataloader")
        loader = getattr(loader, "dl", loader)  # inside DeepSpeed's adapter, which splits each sequence
        model, collator = kwargs["model"], getattr(loader, "collate_fn", None)
        self._loader, self._tokenizer = loader, tokenizer_of(kwargs.get("processing_class"), collator)
        self._tally = Tally(is_causal_lm(model))
        self._traps = DataTraps(model, self._tokenizer, collator, self.uses_models_loss)
        for finding in model_findings(model, kwargs.get("optimizer")):
            self._report(finding, ValueError)
        repairing = next((each for each in collators_in(collator) if isinstance(each, Repairing)), None)
        self._repairs = set() if repairing is None else repairing.repairs
        wrap = partial(OverwriteCheck, mode=self.mode if repairing is None and self._tally.shifts else "off")
        if is_stream(loader):
            self._tap, self._awaits_verdict = Tap(loader, self._look, wrap), True
        elif is_indexed(loader):
            if not len(loader.dataset):
                self._report(Finding("empty", _EMPTY), NoSupervisedTokensError)
            deadline = time.monotonic() + _SECONDS
            for indices, batch in sample_batches(loader, _MOST_ROWS, max(args.train_batch_size, 1), wrap):
                self._traps.add(batch)
                if not self._tally.add(batch, indices):
                    break
                enough = self._tally.rows >= _ENOUGH_ROWS or time.monotonic() > deadline
                if enough and not self._is_mostly_empty():
                    break
            self._judge(args.device)

    def _is_mostly_empty(self) -> bool:
        return self._tally.empty >= _MOSTLY * self._tally.rows > 0

    def _look(self, batch: object) -> bool:
        """Tally a stream's batch, and say whether to read further ahead."""
        tally, traps = self._tally, self._traps
        if traps.counts["sequences"] < _ENOUGH_ROWS:
            traps.add(batch)
        if tally.rows >= (_MOST_ROWS if self._is_mostly_empty() else _ENOUGH_ROWS) or not tally.add(batch):
            return False
        if not self._awaits_verdict:
            if tally.rows >= _ENOUGH_ROWS:
                self._warn_of_the_stream()
            return False
        return self._is_mostly_empty() or (tally.rows < _ROWS_TO_CONFIRM and any(traps.findings()))

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.mode == "off":
            return
        if self._awaits_verdict:
            self._awaits_verdict = False
            self._judge(args.device)
        if self.watches_model:
            self._seen: list[Tensor] = []
            self._hook = self._hook or kwargs["model"].register_forward_pre_hook(self._see, with_kwargs=True)

    def _see(self, model: nn.Module, args: Sequence[Any], inputs: dict[str, Any]) -> None:
        labels = inputs.get("labels")
        if isinstance(labels, Tensor) and labels.ndim == 2 and model.training:
            self._seen.append((labels[:, int(self._tally.shifts) :] != IGNORE).any())

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.mode != "off" and "idle" not in self._told:
            if problem := idle_adapters(kwargs["model"]):
                self._warn("idle", problem)
            self._told.add("idle")

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self._hook is not None:
            self._hook = self._hook.remove()
            if self._seen and not torch.stack([seen.to(self._seen[0].device) for seen in self._seen]).any():
                self.notice_gap(state.global_step, whole_step=True)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self._tap is not None:
            if self._awaits_verdict and not state.global_step:
                self._report(Finding("empty", _EMPTY), NoSupervisedTokensError)
            self._warn_of_the_stream()
        self._let_go()

    def _report(self, finding: Finding, error: type[ValueError]) -> None:
        if self.mode == "error" and finding.is_fault:
            self._let_go()
            raise error(finding.message)
        self._warn(finding.topic, finding.message)

    def _let_go(self) -> None:
        for handle in filter(None, (self._tap, self._hook)):
            handle.remove()
        self._tap = self._hook = self._loader = None

    def status(self) -> Decision:
        outcome = {"error": "stops a run with faulty labels", "warn": "only warns", "off": "label_check='off'"}
        return Decision(self.mode != "off", "; ".join([outcome[self.mode], *sorted(self._repairs)]))

    def notice_gap(self, step: int, whole_step: bool) -> None:
        """Report, once a run, that a step or one of its micro-batches has no labels."""
        if self.mode != "off":
            what = f"Step {step}" if whole_step else f"A micro-batch of step {step}"
            self._warn(
                "gap",
                f"{what} has no supervised tokens and adds nothing to the gradient. The run goes on; check for rows "
                "whose answers were truncated or masked. Later cases are not reported.",
            )

    def _judge(self, device: torch.device) -> None:
        """Called on all ranks together, so that all stop or none does."""
        findings = [(finding, ValueError) for finding in self._traps.findings()]
        rows, empty = map(sum, gather([self._tally.rows, self._tally.empty], device))
        if empty >= _MOSTLY * rows > 0:
            counted = (self._tally.empty, self._tally.rows) if self._is_mostly_empty() else (int(empty), int(rows))
            findings.insert(0, (self._masked_rows(*counted), NoSupervisedTokensError))
        error = None
        for finding, kind in findings:
            if self.mode == "error" and finding.is_fault:
                error = kind(finding.message)
                break
            self._warn(finding.topic, finding.message)
        try:
            raise_together(error, device)
        except ValueError:
            self._let_go()
            raise

    def _warn_of_the_stream(self) -> None:
        """Stopping would now lose work."""
        masked = [self._masked_rows(self._tally.empty, self._tally.rows)] if self._is_mostly_empty() else []
        for finding in (*masked, *self._traps.findings()):
            self._warn(finding.topic, finding.message)

    def _masked_rows(self, empty: int, rows: int) -> Finding:
        text = f"{empty:,} of the {rows:,} rows checked ({empty / rows:.0%}) have no token to learn from."
        if empty == rows:
            text = f"none of the {rows:,} rows checked has a token to learn from, so the loss would be 0."
        return Finding("masked", f"{text}\n{self._explain()}")

    def _explain(self) -> str:
        tally, labelled = self._tally, False
        if tally.example is not None and is_indexed(self._loader):
            with borrowed_randomness():
                row = flatten([self._loader.dataset[min(tally.example[0], len(self._loader.dataset) - 1)]])[0]
            labels = row.get("labels") if isinstance(row, Mapping) else None
            labelled = labels is not None and bool((torch.as_tensor(labels).flatten()[1:] != IGNORE).any())
        return tally.cause(labelled) + tally.show(self._tokenizer)

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._told and (self._tap is not None or is_first_rank()):  # each has its part of a stream
            warnings.warn(message[0].upper() + message[1:], stacklevel=2)
        self._told.add(topic)


def attach_label_check(trainer: Trainer, mode: str) -> LabelCheckCallback:
    """The user's own check, or else a new one. Our trainer tells it about empty steps."""
    check = next((each for each in trainer.callback_handler.callbacks if isinstance(each, LabelCheckCallback)), None)
    if check is None:
        trainer.add_callback(check := LabelCheckCallback(mode))
    check.watches_model = False
    return check
