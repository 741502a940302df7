"""The label check: a run whose labels are all masked trains nothing, at a loss of 0, without a word.

A dataset with a length is sampled all over, through its own collator. A stream is read ahead only for as long as it
looks empty, and what was read is handed on.
"""

import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..config import check_choice
from ..loss.targets import IGNORE
from ..plan import Decision
from ..utils.distributed import gather, is_first_rank
from ..utils.model import is_causal_lm
from ..utils.state import borrowed_randomness
from .nested import flatten
from .peek import Tap, is_indexed, is_stream, sample_batches
from .report import Tally
from .traps import CollatorSpy, DataTraps, nothing_trains, unmatched_targets, unsaved_weights

_ENOUGH_ROWS = 512
_MOST_ROWS = 4096  # while not one label has been seen
_SECONDS = 1.0  # ends the sampling of slow rows, once it has seen a label
_MOSTLY = 0.9
_EMPTY = "the training dataset is empty, so there is nothing to learn. Check its path, its split and any filter on it."


class NoSupervisedTokensError(ValueError):
    """The training data has no token to learn from."""


class LabelCheckCallback(TrainerCallback):
    """Stops a run that has nothing to learn, and warns about labels that would teach the wrong thing.

    It works on a stock `Trainer` too.

    Args:
        mode: "error", "warn" to make the error a warning, or "off".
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

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._let_go()
        self._told, self._awaits_verdict = set(), False
        if self.mode == "off":
            return
        loader: Any = kwargs.get("train_dataloader")
        processor = kwargs.get("processing_class") or getattr(getattr(loader, "collate_fn", None), "tokenizer", None)
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._tally = Tally(is_causal_lm(kwargs["model"]), getattr(self._tokenizer, "eos_token_id", None))
        self._traps = DataTraps(
            kwargs["model"], self._tokenizer, getattr(loader, "collate_fn", None), self.uses_models_loss
        )
        self._loader = loader
        if problem := nothing_trains(kwargs["model"], kwargs.get("optimizer")):
            self._stop(ValueError(problem))
        if problem := unsaved_weights(kwargs["model"]):
            self._warn("unsaved", problem)
        if problem := unmatched_targets(kwargs["model"]):
            self._warn("unmatched", problem)
        if is_stream(loader):
            self._tap, self._awaits_verdict = Tap(loader, self._look, CollatorSpy), True
        elif is_indexed(loader):
            if not len(loader.dataset):
                self._stop(NoSupervisedTokensError(_EMPTY))
            deadline = time.monotonic() + _SECONDS
            for indices, batch in sample_batches(loader, _MOST_ROWS, max(args.train_batch_size, 1), CollatorSpy):
                self._traps.add(batch)
                if not self._tally.add(batch, indices):
                    break
                enough = self._tally.rows >= _ENOUGH_ROWS or time.monotonic() > deadline
                if enough and self._tally.empty < self._tally.rows:
                    break
            self._judge(args.device)

    def _look(self, batch: object) -> bool:
        """Tally a stream's batch, and say whether to read further ahead."""
        tally = self._tally
        if self._traps.counts["sequences"] < _ENOUGH_ROWS:
            self._traps.add(batch)
        if tally.rows >= (_MOST_ROWS if tally.empty == tally.rows else _ENOUGH_ROWS) or not tally.add(batch):
            return False
        if not self._awaits_verdict and tally.rows >= _ENOUGH_ROWS:
            self._warn_if_poor()
        return tally.empty >= _MOSTLY * tally.rows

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
                self._stop(NoSupervisedTokensError(_EMPTY))
            self._warn_if_poor()
        self._let_go()

    def _stop(self, error: ValueError) -> None:
        if self.mode == "error":
            self._let_go()
            raise error
        self._warn(str(error), str(error)[0].upper() + str(error)[1:])

    def _let_go(self) -> None:
        for handle in filter(None, (self._tap, self._hook)):
            handle.remove()
        self._tap = self._hook = self._loader = None

    def status(self) -> Decision:
        outcome = {"error": "stops a run with nothing to learn", "warn": "only warns", "off": "label_check='off'"}
        return Decision(self.mode != "off", outcome[self.mode])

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
        tally = self._tally
        rows, empty = map(sum, gather([tally.rows, tally.empty], device))
        if not rows or empty < rows:
            self._warn_if_poor()
            return
        count = tally.rows or int(rows)
        message = f"none of the {count:,} rows checked has a token to learn from, so the loss would be 0.\n"
        self._told.add("masked")
        self._stop(NoSupervisedTokensError(message + self._explain()))

    def _warn_if_poor(self) -> None:
        tally = self._tally
        for topic, message in self._traps.findings():
            self._warn(topic, message, any_rank=self._tap is not None)  # each rank may have its own part of a stream
        if tally.rows and tally.empty >= _MOSTLY * tally.rows:
            count = f"{tally.empty:,} of the {tally.rows:,} rows checked ({tally.empty / tally.rows:.0%})"
            self._warn("masked", f"{count} have no token to learn from.\n{self._explain()}")
        if (
            tally.stops_masked
            and not tally.stops_learnt
            and getattr(self._tokenizer, "pad_token_id", None) == tally.eos
        ):
            self._warn(
                "stop",
                "The pad token is the EOS token and the collator masks it, so the model would never learn to stop. "
                "Give the tokenizer a pad token of its own, or use a collator that masks by position.",
            )

    def _explain(self) -> str:
        tally, labelled = self._tally, False
        if tally.example is not None and is_indexed(self._loader):
            with borrowed_randomness():
                row = flatten([self._loader.dataset[min(tally.example[0], len(self._loader.dataset) - 1)]])[0]
            labels = row.get("labels") if isinstance(row, Mapping) else None
            labelled = labels is not None and bool((torch.as_tensor(labels).flatten()[1:] != IGNORE).any())
        return tally.cause(labelled) + tally.show(self._tokenizer)

    def _warn(self, topic: str, message: str, any_rank: bool = False) -> None:
        if topic not in self._told and (any_rank or is_first_rank()):
            warnings.warn(message, stacklevel=2)
        self._told.add(topic)


def attach_label_check(trainer: Trainer, mode: str) -> LabelCheckCallback:
    """The user's own check, or else a new one. Our trainer tells it about empty steps."""
    check = next((each for each in trainer.callback_handler.callbacks if isinstance(each, LabelCheckCallback)), None)
    if check is None:
        trainer.add_callback(check := LabelCheckCallback(mode))
    check.watches_model = False
    return check
