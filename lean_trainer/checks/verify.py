"""`trainer.verify()`: the first global batch with the savings and without, compared on every gradient."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..config import format_bytes
from ..core import IGNORE, MemoryPolicy
from ..modules.parts import precision_of
from ..modules.trial import dithered
from ..ops.agree import NOISE_MARGIN, Bounds, compare
from ..ops.tensors import rounds_like_half
from ..plan import html_table
from ..planning.sequences import Batch, batch_shape, has_token_labels
from ..runner.planner import STOCK_LAYERS_FACTOR
from ..utils import system
from ..utils.distributed import all_agree, world_size
from .knowledge import Knowledge


@dataclass(frozen=True)
class Way:
    loss: float
    positions: int
    seconds: float
    peak_bytes: int  # above what was held before


@dataclass(frozen=True, repr=False)
class Verification:
    """`ok` says whether the loss and the gradient are within `bound` of the stock way's. It prints as a table."""

    ok: bool
    loss_error: float
    gradient_error: float  # the norm of the difference over all parameters, relative to the stock gradient's norm
    worst_parameter: str
    worst_error: float
    bound: float
    lean: Way
    stock: Way
    notes: tuple[str, ...] = ()

    def _rows(self) -> list[tuple[str, ...]]:
        ways = self.lean, self.stock
        return [
            (f"verify: {'ok' if self.ok else 'FAILED'}", "lean", "stock"),
            ("loss", *(f"{way.loss:.6f}" for way in ways)),
            ("positions", *(f"{way.positions:,}" for way in ways)),
            ("seconds", *(f"{way.seconds:.2f}" for way in ways)),
            ("peak memory", *(format_bytes(way.peak_bytes) for way in ways)),
        ]

    def _errors(self) -> list[tuple[str, str]]:
        return [
            ("loss error", f"{self.loss_error:.1e}"),
            ("gradient error", f"{self.gradient_error:.1e} (the bound is {self.bound:.1e})"),
            ("worst parameter", f"{self.worst_error:.1e} in {self.worst_parameter}"),
            *(("note", note) for note in self.notes),
        ]

    def __repr__(self) -> str:
        lines = [f"{a:<18}{b:>12}{c:>12}" for a, b, c in self._rows()]
        return "\n".join(lines + [f"{name:<18}{text}" for name, text in self._errors()])

    def _repr_html_(self) -> str:
        return html_table([*self._rows(), *self._errors()])


class Result(NamedTuple):
    way: Way
    gradients: dict[str, Tensor]


Trial = Callable[[list[Batch]], Result]  # runs one step, and leaves no trace of it


def verify(known: Knowledge, lean: Trial, stock: Trial, batches: list[Batch]) -> Verification:
    """Where PEFT's dense copies of the experts do not fit, both ways run the fused experts, which a probe checks."""
    policy, planner = known.savings.policy, known.planner
    fits = all_agree(planner.has_room_for_dense_experts(), known.context.device)
    if fits or not policy.fused_experts.is_on:
        return _verify(known, lean, stock, batches, [])

    def with_fused_experts(batches: list[Batch]) -> Result:
        with policy.in_every_check():
            return stock(batches)

    note = "PEFT's dense copies of the experts do not fit in memory, so both ways ran the fused experts."
    return _verify(known, lean, with_fused_experts, batches, [note])


def _verify(known: Knowledge, lean: Trial, stock: Trial, batches: list[Batch], notes: list[str]) -> Verification:
    context, model = known.context, known.subject.model
    whole = _positions(batches)
    while (expected := _run_if_it_fits(known, stock, batches)) is None:
        batches = [_halved(batch) for batch in batches]
    if (kept := _positions(batches)) < whole:
        notes.append(
            f"The stock way does not fit in memory, so {kept:,} of the batch's {whole:,} positions were compared."
        )
    if known.capabilities.users_objective and not context.masks_padding:
        lean(batches)  # the first call keeps its padding, to watch the objective
    got = lean(batches)
    if why := known.why_trainer_differs():
        notes.append(f"The stock way is the plain model's right gradient. {context.stock_trainer} differs, as {why}.")
    if context.sharding == "ZeRO-3":
        notes.append("ZeRO-3 keeps the gradients to itself, so only the losses were compared.")
    dtype = precision_of(model, context)
    is_rough = rounds_like_half(dtype, context.device)
    bound = Bounds.VERIFY.where(is_rough)
    worst_bound = 4 * bound
    if is_rough and expected.gradients:
        with dithered(model, dtype):
            noise = compare(stock(batches).gradients, expected.gradients)
        bound = min(max(NOISE_MARGIN * noise.total, bound), Bounds.VERIFY_WIDEST.rough)
        worst_bound = max(NOISE_MARGIN * noise.worst, 4 * bound)
        notes.append(f"Rounding alone moves the stock gradient by {noise.total:.1e} at this precision.")
    loss_error = abs(got.way.loss - expected.way.loss) / max(abs(expected.way.loss), 0.1)
    error = compare(got.gradients, expected.gradients)
    # Another loss may be a small difference of large terms, as RLOO's is, so that rounding swamps its value.
    is_loss_telling = not (known.capabilities.users_objective and expected.gradients and is_rough)
    ok = (loss_error <= bound / 2 or not is_loss_telling) and not error.total > bound and not error.worst > worst_bound
    return Verification(
        ok, loss_error, error.total, error.name, error.worst, bound, got.way, expected.way, tuple(notes)
    )


def _positions(batches: list[Batch]) -> int:
    return sum(batch_shape(batch).tokens for batch in batches)


def _run_if_it_fits(known: Knowledge, stock: Trial, batches: list[Batch]) -> Result | None:
    """A host that runs out of memory kills the process, so the cost is estimated first."""
    budget, shape = known.planner.budget, max(map(batch_shape, batches))
    peak = STOCK_LAYERS_FACTOR * budget.cost.peak(shape, MemoryPolicy(known.planner.stock_layers))
    fits = peak <= budget.room or shape.tokens <= 16
    if not all_agree(fits, known.context.device):
        return None
    try:
        return stock(batches)
    except (RuntimeError, MemoryError) as error:
        if not system.is_out_of_memory(error) or world_size() > 1 or shape.tokens <= 16:
            raise
    system.release(known.context.device)
    return None


def _halved(batch: Mapping[str, Any]) -> Any:
    """Half of the sequences, taken from both halves so that pairs stay pairs; or else half of the positions."""
    key = next((key for key in ("input_ids", "completion_ids") if isinstance(batch, Mapping) and key in batch), None)
    count, width = batch[key].shape[:2] if key else (0, 0)
    if key is None or "pixel_values" in batch or (count <= 2 and key != "input_ids"):
        raise MemoryError("The stock way does not fit in memory, and this batch cannot be cut. Lower the batch size.")
    if count > 2:
        rows = [*range(max(1, count // 4)), *range(count // 2, count // 2 + max(1, count // 4))]
        return {
            name: value[rows] if getattr(value, "shape", ())[:1] == (count,) else value for name, value in batch.items()
        }
    learnt = batch["labels"] != IGNORE if has_token_labels(batch) else batch.get("completion_mask")
    ends = [width] * count if learnt is None else (learnt.long().cumsum(1).argmax(1) + 1).clamp(min=width // 2).tolist()
    return {
        name: torch.stack([row[end - width // 2 : end] for row, end in zip(value, ends, strict=True)])
        if getattr(value, "shape", ())[:2] == (count, width)
        else value
        for name, value in batch.items()
    }
