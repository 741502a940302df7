"""Finding out how a model counts its targets and which re-cuts leave its output alone, by running it on a few tokens.

Each question is asked once, when first needed. A model that fails on a trial input simply does not get that saving.

Same shape, same bits
    In half precision, runs of different shapes differ by rounding that would hide a small leak between rows. So
    leaks are sought between runs of one shape, which agree to the bit unless something leaks.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..checks import Rebuilds, difference, tolerances, trial, trial_ids
from ..loss.heads import find_head
from ..loss.targets import IGNORE
from ..models import input_vocab, text_config, without_peft
from .attention import RowAttention
from .count import Counting
from .ranks import all_agree
from .rows import PACKING_KEYS, LeftPadding, Row, packed, padded

_LENGTHS = (10, 7, 5)
_PREFIX = 4
_COLUMNS = 2048


def logits_of(outputs: Any, has_loss: bool) -> Tensor:
    if isinstance(outputs, dict):
        return outputs["logits"]
    return outputs[int(has_loss)] if isinstance(outputs, tuple | list) else outputs


def loss_of(outputs: Any) -> Tensor:
    return outputs["loss"] if isinstance(outputs, dict) else outputs[0]


def _sample(outputs: Any, has_loss: bool = False) -> Tensor:
    """Enough of the logits' columns to show any change, and few enough to keep for the whole run."""
    logits = logits_of(outputs, has_loss)
    return logits[..., :: max(1, logits.shape[-1] // _COLUMNS)].clone()


class _CrossEntropies(TorchFunctionMode):
    """Notes the result and the number of targets of each unweighted mean cross-entropy."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, int | None]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is F.cross_entropy:
            plain = kwargs.get("weight") is None and kwargs.get("reduction", "mean") == "mean"
            self.calls.append((result, int((args[1] != IGNORE).sum()) if plain else None))
        return result


class Probe:
    """`call` runs the model as the trainer would, which for a sharded one means through its wrapper, on all ranks."""

    def __init__(self, model: nn.Module, call: Callable[..., Any], device: torch.device) -> None:
        self.model, self.call, self.device = model, call, device
        self.attention = RowAttention(model)
        self.rebuilds = Rebuilds(model)
        self.first_position = 0  # of a row, when the model is left to number them
        self.failure: str | None = None
        self._separates: dict[frozenset[str], bool] = {}
        sizes = [*_LENGTHS, _LENGTHS[0] - _PREFIX, 1]
        *rows, tail, filler = trial_ids(model, sum(sizes)).split(sizes)
        self.rows = [Row(ids, ids) for ids in rows]
        self.filler = int(filler)  # not the pad token, whose embedding may be zero and hide a leak
        twin = torch.cat([rows[0][:_PREFIX], tail])
        self.batch = padded([*self.rows, Row(twin, twin)], self.filler)
        self.batch["labels"][1, -1] = self.filler  # a label on padding, which some losses drop
        parameters = inspect.signature(type(without_peft(model)).forward).parameters
        self.takes_mask = "attention_mask" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self.dtype = torch.float32
        self._settled = False

    @property
    def pad_id(self) -> int:
        pad = getattr(text_config(self.model), "pad_token_id", None)
        return pad if isinstance(pad, int) and 0 <= pad < (input_vocab(self.model) or 0) else 0

    def _run(self, inputs: dict[str, Any], context: AbstractContextManager[Any] | None = None) -> Any:
        """The model's outputs, or None if it cannot take these inputs."""
        inputs = {
            key: value.to(self.device, copy=True) if isinstance(value, Tensor) else value
            for key, value in inputs.items()
            if self.takes_mask or key != "attention_mask"
        }
        try:
            with self.rebuilds, trial(self.model, self.device), torch.no_grad(), context or nullcontext():
                return self.call(**inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model refuses what it does not support in any way it likes
            self.failure = f"{type(error).__name__}: {error}"
            return None

    def _error(self, inputs: dict[str, Any], rows: Sequence[int], context: Any = None) -> tuple[float, Tensor]:
        """How far a run of the reference's rows, laid end to end, is from the reference; and that run's logits."""
        expected = torch.cat([self.reference[row, : _LENGTHS[row]] for row in rows])
        outputs = self._run({key: value for key, value in inputs.items() if key != "labels"}, context)
        if outputs is None:
            return float("inf"), expected
        logits = _sample(outputs)[0, -len(expected) :]
        return difference(logits, expected), logits

    def start(self) -> bool:
        """Run the reference batch. False if the model gives no loss and logits for token ids alone."""
        spy, head = _CrossEntropies(), find_head(self.model)
        assert head is not None
        with head.register_forward_hook(self._note_dtype):
            outputs = self._run(self.batch, spy)
        usable = isinstance(outputs, dict | tuple | list) and len(outputs) > 1
        usable = usable and (not isinstance(outputs, dict) or {"loss", "logits"} <= outputs.keys())
        usable = usable and getattr(logits_of(outputs, True), "ndim", 0) == 3 and loss_of(outputs).numel() == 1
        if not all_agree(usable, self.device):
            return False
        loss, logits = loss_of(outputs), logits_of(outputs, True)
        self.vocab, self.has_prefix = logits.shape[-1], logits.shape[1] > max(_LENGTHS)
        self.reference = _sample(outputs, True)[:, -max(_LENGTHS) :]
        by_count = {(c := Counting(a, b)).count(self.batch): c for a in (False, True) for b in (False, True)}
        value, count = spy.calls[0] if len(spy.calls) == 1 else (None, None)
        self.count_is_exact = count in by_count
        self.is_token_mean = self.count_is_exact and value is not None and float(value) == float(loss)
        self.counting = by_count[count] if count in by_count else Counting(self._uses_first_label(float(loss), logits))
        return True

    def _note_dtype(self, head: nn.Module, args: Any, output: Any) -> None:
        dtypes = [x.dtype for x in (*args, output, *self.model.parameters()) if isinstance(x, Tensor)]
        dtypes += [dtype for module in self.model.modules() if (dtype := vars(module).get("compute_dtype"))]
        self.dtype = min((dtype for dtype in dtypes if dtype.is_floating_point), key=lambda dtype: dtype.itemsize)

    def _uses_first_label(self, loss: float, logits: Tensor) -> bool:
        labels = self.batch["labels"].clone()
        labels[:, 0] = logits[:, -max(_LENGTHS)].argmin(-1).cpu()
        outputs = self._run(self.batch | {"labels": labels})
        return outputs is not None and abs(float(loss_of(outputs)) - loss) > 1e-4 * abs(loss)

    @cached_property
    def splits(self) -> bool:
        """Whether a row's output is blind to other rows, to right padding and to the tokens that follow."""
        same_shape, any_shape = tolerances(self.dtype)
        causal = difference(self.reference[-1, :_PREFIX], self.reference[0, :_PREFIX]) <= same_shape
        alone = self._error(padded(self.rows[2:], self.filler), [2])[0] <= any_shape
        return all_agree(causal and alone and not self.rebuilds.happened, self.device)

    @cached_property
    def packs(self) -> bool:
        if not self.attention.is_available or self.has_prefix:
            return False
        for position in (0, self.pad_id + 1):  # some models count from after the pad token's id
            self.first_position = position
            if (first := self._packed([0, 1, 2])) is not None:
                break
        # The same tokens again, so that each expert gets as many. See "Same shape, same bits".
        if first is None or (second := self._packed([1, 0, 2])) is None:
            return False
        leak = max(difference(first[row], second[row]) for row in first)
        return all_agree(leak <= tolerances(self.dtype)[0], self.device)

    def _packed(self, order: list[int]) -> dict[int, Tensor] | None:
        """Each row's logits when packed in this order, if they are the reference's."""
        lengths = [_LENGTHS[row] for row in order]
        rows = [self.rows[row] for row in order]
        inputs = packed(rows, self.counting, self.first_position) | self.attention.inputs(lengths)
        error, logits = self._error(inputs, order, self.attention.installed(lengths))
        same = all_agree(error <= tolerances(self.dtype)[1], self.device)
        return dict(zip(order, logits.split(lengths), strict=True)) if same else None

    def can_pack(self, rows: Sequence[Row]) -> bool:
        """A model that counts from its pad token's id also skips that token when it counts."""
        return self.packs and not (self.first_position and any(self.pad_id in row.ids for row in rows))

    @cached_property
    def left_padding(self) -> LeftPadding:
        """How a row can lose its left padding, if at all."""
        row, padding = self.rows[1], 5
        inputs = {
            "input_ids": F.pad(row.ids, (padding, 0), value=self.filler).repeat(2, 1),
            "attention_mask": F.pad(torch.ones_like(row.ids), (padding, 0)).repeat(2, 1),
        }
        inputs["input_ids"][1, :padding] = self.rows[0].ids[:padding]
        moved = padded([Row(row.ids, row.ids, start=padding)], self.filler)
        outputs, kept = self._run(inputs), self._run({key: moved[key] for key in moved if key != "labels"})
        restart = keep = float("inf")
        same_shape, any_shape = tolerances(self.dtype)
        if outputs is not None and not self.has_prefix:
            expected, other = _sample(outputs)[:, -len(row) :]
            if difference(other, expected) <= same_shape:
                restart = difference(self.reference[1, : len(row)], expected)
                keep = keep if kept is None else difference(_sample(kept)[0], expected)
        if all_agree(keep <= min(restart, any_shape), self.device):
            return "keep positions"
        return "restart positions" if all_agree(restart <= any_shape, self.device) else None

    def separates(self, keys: frozenset[str]) -> bool:
        """Whether the untouched model keeps apart the rows of a batch that is packed already, given these keys."""
        if keys not in self._separates and not self._settled:
            extras: dict[str, Any] = RowAttention.variable_lengths(_LENGTHS)
            extras["seq_idx"] = torch.arange(3).repeat_interleave(torch.tensor(_LENGTHS))[None].int()
            inputs = packed(self.rows, self.counting) | {key: extras[key] for key in keys}
            del inputs["use_cache"]  # with a cache, the model does not look for row starts
            same = (
                self.packs and not self.first_position and self._error(inputs, range(3))[0] <= tolerances(self.dtype)[1]
            )
            self._separates[keys] = all_agree(same, self.device)
        return self._separates.get(keys, False)

    def settle(self) -> None:
        """Ask everything now. On several ranks a question cannot wait until one rank's data raises it."""
        if self.splits:
            _ = self.left_padding
            for keys in (frozenset(), PACKING_KEYS - {"seq_idx"}, PACKING_KEYS, frozenset({"seq_idx"})):
                self.separates(keys)
        self._settled = True
