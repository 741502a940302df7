"""`trainer.verify()`: the first global batch with the savings and without, compared on every gradient."""

import copy
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..config import LeanConfig, format_bytes
from ..core import MemoryPolicy
from ..labels.peek import first_batches, loader_of
from ..loss.targets import IGNORE
from ..memory.checkpointing import Layers
from ..packing.sequences import has_token_labels
from ..plan import html_table
from ..step.context import other_models
from ..step.run import Engine, batch_shape
from ..step.step import Step, TrainerState
from ..utils import compat, system
from ..utils.distributed import all_agree, gather, reshard, sharding_of, world_size
from ..utils.model import input_embeddings
from ..utils.patch import swap
from ..utils.precision import narrowest_dtype, rounds_like_half
from ..utils.probing import detached_twins, dithered, switch_off_dropout, trial

_NO_SAVINGS = LeanConfig(
    False, None, False, None, False, "off", tile_mlp=False, unpad=False, share_prefixes=False, audit=False
)
_FP32_BOUND = 2e-3
# In half precision the bound is a multiple of what rounding does to this model, within these limits.
_NOISE_MARGIN, _HALF_BOUNDS = 3, (0.02, 0.4)
_FP16_SCALE = 256.0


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


@dataclass
class _Result:
    way: Way
    gradients: dict[str, Tensor] = field(default_factory=dict)


def verify(trainer: Any) -> Verification:
    model, device = trainer.model, trainer.args.device
    is_unplaced = all(parameter.device.type != device.type for parameter in model.parameters())
    if is_unplaced or (sharding_of(model) == "ZeRO-3" and trainer.model_wrapped is model):
        raise RuntimeError(
            "The model is placed and sharded only when training starts. Call verify() from a callback's "
            "on_train_begin, or after train()."
        )
    with loader_of(trainer) as loader:
        batches = first_batches(loader, trainer.args.gradient_accumulation_steps, trainer.lean.label_check != "off")
    if not batches:
        raise ValueError("The training dataset is empty, so there is nothing to verify.")
    state = TrainerState(trainer)
    try:
        with ExitStack() as stack:
            for each in (model, *other_models(trainer).values()):
                stack.enter_context(trial(each, device, each is model or each.training))
                switch_off_dropout(each)
            model.train()  # transformers then puts its kernels for training in place of those for inference
            layers = Layers(model)
            if getattr(trainer.args, compat.checkpointing_flag(trainer.args)) and not layers.obstacle:
                stack.enter_context(layers.checkpointed(layers.enabled() or range(len(layers.all))))
            stack.enter_context(torch.enable_grad())
            return _compare(trainer, batches)
    finally:
        state.restore()


def _compare(trainer: Any, batches: list[Any]) -> Verification:
    lean, device, notes = trainer._lean_new_engine(), trainer.args.device, []
    trainer.current_gradient_accumulation_steps = len(batches)
    batches = [getattr(trainer, compat.PREPARE_INPUTS)(batch) for batch in batches]  # GRPO generates here, once
    Step(trainer, lean, trainer.model, batches).check()
    context = replace(lean.context, config=_NO_SAVINGS, wants_offload=False)
    if lean.unlike_trainer:
        notes.append(
            f"The stock way is the plain model, weighted by targets. Trainer differs, as {lean.unlike_trainer}."
        )
    else:
        context = replace(context, unsupported="this is the stock way", users_objective="this is the stock way")
    stock = Engine(lean.model, lean.called, copy.copy(lean.objective), replace(context, may_repeat_step=False))
    whole = sum(batch_shape(batch).tokens for batch in batches)
    while True:
        expected = _run_if_it_fits(trainer, stock, lean, batches)
        if expected is not None:
            break
        batches = [_halved(batch) for batch in batches]
    if (kept := sum(batch_shape(batch).tokens for batch in batches)) < whole:
        notes.append(
            f"The stock way does not fit in memory, so {kept:,} of the batch's {whole:,} positions were compared."
        )
    got = _run(trainer, lean, batches)
    if lean.context.sharding == "ZeRO-3":
        notes.append("ZeRO-3 keeps the gradients to itself, so only the losses were compared.")
    dtype = min(context.autocast or torch.float32, narrowest_dtype(lean.model, device), key=lambda each: each.itemsize)
    bound, worst_bound = _FP32_BOUND, 4 * _FP32_BOUND
    if rounds_like_half(dtype, device) and expected.gradients:
        with dithered(lean.model, dtype):
            noise, worst_noise, _ = _errors(_run(trainer, stock, batches).gradients, expected.gradients)
        bound = min(max(_NOISE_MARGIN * noise, _HALF_BOUNDS[0]), _HALF_BOUNDS[1])
        worst_bound = max(_NOISE_MARGIN * worst_noise, 4 * bound)
        notes.append(f"Rounding alone moves the stock gradient by {noise:.1e} at this precision.")
    elif rounds_like_half(dtype, device):
        bound = _HALF_BOUNDS[0]
    loss_error = abs(got.way.loss - expected.way.loss) / max(abs(expected.way.loss), 0.1)
    total, worst, name = _errors(got.gradients, expected.gradients)
    ok = loss_error <= bound / 2 and not total > bound and not worst > worst_bound
    return Verification(ok, loss_error, total, name, worst, bound, got.way, expected.way, tuple(notes))


def _errors(got: dict[str, Tensor], expected: dict[str, Tensor]) -> tuple[float, float, str]:
    """The overall error, and the worst parameter's. A gradient that is nearly zero is held to the others' rounding."""
    if not expected:
        return math.nan, math.nan, "no parameter"
    gaps = {name: float((got[name] - each).norm().nan_to_num(math.inf)) for name, each in expected.items()}
    norms = {name: float(each.norm().nan_to_num(0, 0)) for name, each in expected.items()}
    floor = max(0.01 * max(norms.values()), 1e-12)
    worst, name = max((gaps[name] / max(norms[name], floor), name) for name in gaps)
    return math.hypot(*gaps.values()) / max(math.hypot(*norms.values()), 1e-12), worst, name


def _run_if_it_fits(trainer: Any, stock: Engine, lean: Engine, batches: list[Any]) -> _Result | None:
    """A host that runs out of memory kills the process, so the cost is estimated first."""
    budget, shape = lean.plan_memory().budget, max(map(batch_shape, batches))
    # The measured cost is with the fused layers, which about halve it.
    fits = 2 * budget.cost.peak(shape, MemoryPolicy(lean.plan_memory().asked)) <= budget.room or shape.tokens <= 16
    if not all_agree(fits, trainer.args.device):
        return None
    try:
        return _run(trainer, stock, batches)
    except (RuntimeError, MemoryError) as error:
        if not system.is_out_of_memory(error) or world_size() > 1 or shape.tokens <= 16:
            raise
    system.release(trainer.args.device)
    return None


def _halved(batch: Any) -> Any:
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


def _run(trainer: Any, engine: Engine, batches: list[Any]) -> _Result:
    device, state, positions = trainer.args.device, TrainerState(trainer), []  # type: ignore[var-annotated]
    scale = _FP16_SCALE if engine.context.autocast == torch.float16 else 1.0
    has_gradients, gradients = engine.context.sharding != "ZeRO-3", {}  # type: ignore[var-annotated]
    with ExitStack() as stack:
        stack.callback(state.restore)
        batches, count = trainer.get_batch_samples(map(copy.copy, batches), len(batches), device)
        engine.is_trial, trainer._lean_engine = True, engine
        setattr(trainer, compat.PREPARE_INPUTS, lambda inputs: inputs)
        trainer.compute_loss_context_manager = trainer.accelerator.autocast  # the model may not be wrapped in it yet
        stack.enter_context(
            swap(trainer.accelerator, "backward", lambda loss, **_: has_gradients and (loss * scale).backward())
        )
        stack.enter_context(_collecting(engine, gradients, scale))
        Step(trainer, engine, trainer.model, batches).check()
        if (embeddings := input_embeddings(engine.model)) is not None:
            stack.enter_context(
                embeddings.register_forward_pre_hook(lambda _, args: positions.extend(map(torch.numel, args[:1])))
            )
        began = time.perf_counter()
        with system.PeakMemory(device) as peak:
            loss = float(sum(trainer.training_step(engine.called, batch, count) for batch in batches))
        seconds = time.perf_counter() - began
    losses, counts = gather([loss, sum(positions)], device)
    return _Result(Way(sum(losses) / len(losses), int(sum(counts)), seconds, peak.bytes), gradients)


@contextmanager
def _collecting(engine: Engine, gradients: dict[str, Tensor], scale: float) -> Iterator[None]:
    """Fill `gradients` with the ranks' average, on the host, leaving the model's own gradients and hooks alone."""
    named = {name: parameter for name, parameter in engine.model.named_parameters() if parameter.requires_grad}
    if engine.context.sharding == "ZeRO-3":
        yield
        return
    with ExitStack() as stack:
        if engine.context.sharding:  # FSDP reduces into the sharded parameters themselves
            reshard(engine.model)
            named = {name: parameter for name, parameter in engine.model.named_parameters() if parameter.requires_grad}
            for parameter in named.values():
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
        else:
            named = dict(
                zip(named, stack.enter_context(detached_twins(engine.model, list(named.values()))), strict=True)
            )
        yield
        for name, parameter in named.items():
            gradient: Any = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradient = (gradient.full_tensor() if engine.context.sharding else gradient).float()
            if world_size() > 1 and not engine.context.sharding:
                dist.all_reduce(gradient)
                gradient /= world_size()
            gradients[name] = gradient.cpu() / scale
