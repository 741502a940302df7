"""`trainer.verify()`: the first global batch with the savings and without, compared on every gradient.

The trial steps
    The steps that `verify` runs: on the trainer itself, with gradients that go to twins of its parameters.
"""

import copy
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Trainer

from .. import compat
from ..checks.knowledge import Knowledge
from ..config import LeanConfig, format_bytes
from ..core import IGNORE, MemoryPolicy, RunContext
from ..data.peek import first_batches, loader_of
from ..memory.gradients import ParkedGradient
from ..memory.layer_scope import Layers
from ..memory.replicas import average
from ..modules.parts import find_backbone, input_embeddings, precision_of, streamer_of
from ..modules.sharding import ZERO_3, gathered, reshard, sharding_of
from ..modules.trial import detached_twins, dithered, switch_off_dropout, trial
from ..ops.agree import NOISE_MARGIN, Bounds, compare
from ..ops.tensors import borrowed_randomness, leaves_of, rounds_like_half
from ..plan import html_table
from ..planning.sequences import Batch, batch_shape, has_token_labels
from ..runner.planner import STOCK_LAYERS_FACTOR
from ..utils import system
from ..utils.distributed import all_agree, gather, world_size
from ..utils.patch import swap
from .contract import contract_of
from .run import Run, read_context, start_run

_FP16_SCALE = 256.0
_STOCK = "this is the stock way"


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
    if context.sharding == ZERO_3:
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


def verify_trainer(trainer: Trainer) -> Verification:
    model, device = trainer.model, trainer.args.device
    if trainer.get_sp_size() > 1:
        raise RuntimeError("verify() needs whole sequences. Call it in a run without sequence parallelism.")
    is_unplaced = all(parameter.device.type != device.type for parameter in model.parameters())
    if is_unplaced or (sharding_of(model) == ZERO_3 and trainer.model_wrapped is model):
        raise RuntimeError(
            "The model is placed and sharded only when training starts. Call verify() from a callback's "
            "on_train_begin, or after train()."
        )
    with loader_of(trainer) as loader:
        batches = first_batches(loader, trainer.args.gradient_accumulation_steps)
    if not batches:
        raise ValueError("The training dataset is empty, so there is nothing to verify.")
    with ExitStack() as stack:
        stack.enter_context(_scratch(trainer))
        for each in (model, *contract_of(trainer).other_models().values()):
            stack.enter_context(trial(each, device, each is model or each.training))
            switch_off_dropout(each)
        model.train()  # transformers then puts its kernels for training in place of those for inference
        layers = Layers(model)
        if (streamer := streamer_of(model)) is not None:
            streamer.keep(0)  # the stock way needs the room
            stack.enter_context(layers.checkpointed(range(len(layers.all))))
        elif getattr(trainer.args, compat.checkpointing_flag(trainer.args)) and not layers.obstacle:
            stack.enter_context(layers.checkpointed(layers.enabled() or range(len(layers.all))))
        stack.enter_context(torch.enable_grad())
        parking = trainer._lean_parking  # both ways' gradients are held at once
        stack.enter_context(swap(parking, "holds_gradients", parking.holds_state))
        return _compare(trainer, batches)


@contextmanager
def _scratch(trainer: Trainer) -> Iterator[None]:
    """Give the trainer copies of its attributes and of their containers, and drop them afterwards."""
    own, data = vars(trainer), {id(trainer.train_dataset), id(trainer.eval_dataset)}
    trainer.__dict__ = {name: value if id(value) in data else _copied(value, 3) for name, value in own.items()}
    trainer.state = copy.copy(trainer.state)
    trainer._lean_is_looping, trainer._lean_step = False, None
    try:
        with borrowed_randomness(trainer.args.device):
            yield
    finally:
        trainer.__dict__ = own


def _copied(value: object, depth: int) -> object:
    if not depth or not isinstance(value, dict | list | set | deque):
        return value
    own = copy.copy(value)
    if isinstance(own, dict):
        own.update({key: _copied(item, depth - 1) for key, item in own.items()})
    return own


def _compare(trainer: Trainer, batches: list[Batch]) -> Verification:
    context = replace(read_context(trainer), is_trial=True)
    lean = start_run(trainer, context)
    trainer.current_gradient_accumulation_steps = len(batches)
    batches = [getattr(trainer, compat.PREPARE_INPUTS)(batch) for batch in batches]  # GRPO generates here, once
    lean.evidence.update(batches)
    quiet = LeanConfig(regroup=False, offload="off", audit=False)  # so that it neither checks nor warns
    context = replace(context, config=quiet, wants_offload=False, may_discard_gradients=False)
    if not lean.known.capabilities.unlike_trainer:
        context = replace(context, unsupported=_STOCK, users_objective=_STOCK)
    stock = start_run(trainer, context, why_no_savings=_STOCK)
    return verify(lean.known, partial(_step, trainer, lean), partial(_step, trainer, stock), batches)


def _counting(model: nn.Module, positions: list[int]) -> AbstractContextManager[object]:
    """At the first decoder layer, since a multimodal wrapper embeds the whole padded batch."""
    layers = Layers(find_backbone(model) or model).all
    first = layers[0] if layers else input_embeddings(model)

    def count(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        tensor = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        if tensor is not None and not compat.is_in_backward():
            positions.append(tensor.shape[:2].numel())

    if first is None:
        return nullcontext()
    return first.register_forward_pre_hook(count, with_kwargs=True)


def _step(trainer: Trainer, run: Run, batches: list[Batch]) -> Result:
    device, subject = run.context.device, run.known.subject
    scale = _FP16_SCALE if run.context.autocast == torch.float16 else 1.0
    positions: list[int] = []
    gradients: dict[str, Tensor] = {}
    earlier: dict[Tensor, Tensor | None] = {}  # the gradient of all that the loss reaches, in the model or not

    def backward(loss: Tensor, **options: object) -> None:
        if run.context.sharding != ZERO_3:
            for leaf in leaves_of([loss]):
                if leaf not in earlier:
                    earlier[leaf], leaf.grad = leaf.grad, None
            (loss * scale).backward()

    def put_gradients_back() -> None:
        for leaf, gradient in earlier.items():
            leaf.grad = gradient

    with ExitStack() as stack:
        stack.callback(put_gradients_back)
        stack.enter_context(_scratch(trainer))
        batches, count = trainer.get_batch_samples(map(copy.copy, batches), len(batches), device)
        trainer._lean_run = run
        setattr(trainer, compat.PREPARE_INPUTS, lambda inputs: inputs)
        trainer.compute_loss_context_manager = trainer.accelerator.autocast  # the model may not be wrapped in it yet
        stack.enter_context(swap(trainer.accelerator, "backward", backward))
        stack.enter_context(_collecting(subject.model, run.context, gradients, scale))
        run.evidence.update(batches)
        stack.enter_context(_counting(subject.model, positions))
        began = time.perf_counter()
        with system.PeakMemory(device) as peak:
            loss = float(sum(trainer.training_step(subject.called, batch, count) for batch in batches))
        seconds = time.perf_counter() - began
    losses, counts = gather([loss, sum(positions)], device)
    return Result(Way(sum(losses) / len(losses), int(sum(counts)), seconds, peak.bytes), gradients)


@contextmanager
def _collecting(model: nn.Module, context: RunContext, gradients: dict[str, Tensor], scale: float) -> Iterator[None]:
    """Fill `gradients` with the ranks' average, off the device, leaving the model's own gradients and hooks alone."""
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if (sharding := context.sharding) == ZERO_3:
        yield
        return
    with ExitStack() as stack:
        if sharding:  # FSDP reduces into the sharded parameters themselves
            reshard(model)
            named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
            for parameter in named.values():
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
        else:
            named = dict(zip(named, stack.enter_context(detached_twins(model, list(named.values()))), strict=True))
        yield
        for name, parameter in named.items():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if not isinstance(gradient, ParkedGradient):
                gradient = gathered(gradient).float()
            if world_size() > 1 and not sharding:
                average(gradient, context.device)
            gradients[name] = gradient.div_(scale) if isinstance(gradient, ParkedGradient) else gradient.cpu() / scale
