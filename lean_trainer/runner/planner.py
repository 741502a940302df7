"""One run's memory: it measures the costs, streams weights to make room, and holds the peak against the budget.

The arithmetic is `Budget`'s. Only `measure`, `make_room` and `tighten` run the model or begin to stream its weights.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..config import format_bytes, parse_bytes
from ..core import Counted, MemoryPolicy, MicroBatch, Pack, Regrouped, RunContext, Shape
from ..loss.chunked import default_chunk_tokens
from ..memory.layer_scope import LayerScope, Remedies
from ..memory.tiers import Tiers
from ..modules.parts import find_backbone
from ..modules.sharding import TENSOR_PARALLELISM
from ..plan import Notices
from ..planning.cost import Cost, dense_copies, pack_allowance
from ..planning.policy import Budget, Choices, Sizing, pack_tokens, tile_tokens
from ..probes.cost import Costing, run_footprint
from ..saving import Counts, Decision, Idle
from ..sequence.attention import running
from ..sequence.prefill import CACHE_NAMES
from ..utils import system
from ..utils.distributed import gather, raise_together

AnyPack = TypeVar("AnyPack", bound=Pack)

STOCK_LAYERS_FACTOR = 2  # the measured cost is with the fused layers, which about halve it
_SURELY_TOO_MUCH = 1.3  # times the room
_SHARE_FOR_LAYERS = 0.8  # of the room that a step leaves free


class Attempt(NamedTuple):
    """The latest forward to start."""

    shape: Shape
    policy: MemoryPolicy
    is_divisible: bool


class PricedCall(NamedTuple):
    forward: Callable[..., object]  # the backbone's own
    pack: Pack
    scope: LayerScope
    has_stock_layers: bool


class Planner:
    """It can plan once `measure` has run."""

    def __init__(self, model: nn.Module, remedies: Remedies, context: RunContext, notices: Notices) -> None:
        self.model, self.context, self.notices = model, context, notices
        self.checkpointing, self.offload, self.tiling = remedies
        self.backbone = find_backbone(model)
        self.tiers = Tiers(model, context)
        self.is_measured = False
        self.attempt: Attempt | None = None
        self.forwards = 1  # the most that an objective has made before one backward
        self.kept_bytes = 0.0  # that prefixes hold from one micro-batch to the next
        self.steps = 0
        self.builds_logits = False
        self.is_users_objective = False
        self.uses_layouts = False
        self.fuses_experts = False

    def measure(self, models: Sequence[nn.Module], run_tokens: Callable[[int], object]) -> None:
        """`run_tokens(n)` makes a training forward over one sequence of n tokens. All ranks call this together."""
        context = self.context
        self.costing = Costing(self.model, context, self.checkpointing, self.tiling, run_tokens)
        self.is_rough = not context.sharding  # sharded ranks could not measure again one by one
        self.asked = self.checkpointing.layers.enabled()
        self.peak = system.peak_bytes(context.device)
        cost, given, asked = self._measure(0), context.config.memory_budget, context.config.max_tokens_per_forward
        sizing = Sizing(
            context.device,
            pack_tokens(self.checkpointing.layers.all, context.device),
            asked,
            pack_allowance(self.model),
        )
        devices = {p.device for p in self.model.parameters() if p.device.type == context.device.type}
        total = sum(map(system.capacity, devices or {context.device})) if given is None else parse_bytes(given)
        fixed = run_footprint(models, context, self.tiers, len(devices))
        self.budget = Budget(total, fixed, self._choices(), cost, sizing)
        self.is_measured = True
        why = self.offload.obstacle
        if why and context.config.offload != "off" and (self.asked or context.config.offload != "auto"):
            self.notices.warn(self.offload.name, f"Activations are not offloaded: {why}.")

    def reconsider(
        self, *, builds_logits: bool, is_users_objective: bool, uses_layouts: bool, fuses_experts: bool
    ) -> None:
        """Called whenever the checks learn something, as a saving that has fallen back changes the cost."""
        self.builds_logits = builds_logits
        self.fuses_experts = fuses_experts
        self.is_users_objective = is_users_objective
        if self.is_measured and self.uses_layouts and not uses_layouts:
            for layer in self.budget.cost.layers:
                layer.blocks = None
        self.uses_layouts = uses_layouts
        if self.is_measured:
            self.budget.choices, self.budget.stock_peak = self._choices(), 0

    def _choices(self) -> Choices:
        context, config, saving = self.context, self.context.config, self.checkpointing
        count = 0 if saving.why_off else len(saving.layers.all)
        asked = self.asked or (tuple(range(count)) if context.wants_offload else ())
        # A budget replaces the checkpointing that was asked for only if the whole step can be priced.
        is_replaced = config.memory_budget is not None and not self._why_unpriced() and not saving.stateful
        offload = "always" if config.offload != "auto" or context.wants_offload else "auto"
        vocab, dtype = self.costing.head.vocab or 1, self.costing.dtype
        chunk = config.loss_chunk_tokens or default_chunk_tokens(vocab, dtype, context.device)
        requested = asked if count and not is_replaced else ()
        if self.tiers.streamer is not None and not saving.stateful:
            requested = tuple(range(count))
        return Choices(
            layers=0 if saving.stateful and not asked else count,  # a recompute would move that state
            requested=requested,
            offload=offload if self.offload.is_on else "off",
            tile=tile_tokens(context.device) if self.tiling.is_on else None,
            chunk=None if self.builds_logits else chunk,
            chunk_is_fixed=config.loss_chunk_tokens is not None,
            streams=self._moves_during_a_pack(),
            gathers=bool(context.sharding),
        )

    @property
    def stock_layers(self) -> tuple[int, ...]:
        """The layers that are checkpointed when `verify` runs the stock way."""
        if self.tiers.streamer is None:
            return self.asked
        return tuple(range(len(self.checkpointing.layers.all)))

    def has_room_for_dense_experts(self) -> bool:
        """For the copies that PEFT makes of the experts' weights when they are not fused."""
        copies = list(map(dense_copies, self.checkpointing.layers.all))
        kept = sum(size for index, size in enumerate(copies) if index not in self.stock_layers)
        held = kept + 3 * max(copies, default=0)
        return not held or 2 * held <= self.budget.room

    def has_room_for_stock_layers(self, shape: Shape) -> bool:
        fits = self.budget.fits(shape, self.budget.leanest(shape), self.budget.room / STOCK_LAYERS_FACTOR)
        return fits and self.has_room_for_dense_experts()

    def may_checkpoint(self, micro_batch: Shape) -> bool:
        """Whether a step of such micro-batches could checkpoint a layer."""
        choices = self.budget.choices
        is_short = not self.budget.fits(micro_batch, self.budget.usual(micro_batch))
        return bool(choices.layers and (choices.requested or is_short))

    def _why_unpriced(self) -> str | None:
        if self.costing.guessed:
            return f"the model's cost could not be measured ({self.costing.guessed}), so a typical one is assumed"
        if not self.is_users_objective:
            return None
        return "the objective's own tensors and passes cannot be priced"

    def _measure(self, about: int) -> Cost:
        return self.costing.cost(about, uses_layouts=self.uses_layouts, fuses_experts=self.fuses_experts)

    def stay_within_stock(self, micro_batch: Shape | None) -> None:
        """Before a step is planned. `micro_batch` is what the stock trainer would run, if that is known."""
        context, budget = self.context, self.budget
        if context.sharding == TENSOR_PARALLELISM:  # ranks with one batch have to make the same packs of it
            budget.room = min(gather([budget.room], context.device)[0])
        is_forced = budget.choices.offload == "always" or budget.choices.streams or self.checkpointing.stateful
        is_priced = not self.costing.guessed and context.config.memory_budget is None
        budget.stock_peak = 0
        if micro_batch is not None and is_priced and not (is_forced or context.sharding):
            shares = 2 if self.is_users_objective else 1  # a trunk may take one
            budget.stock_peak = budget.peak_of_stock(micro_batch, context.most_stock_logits) / shares

    def make_room(self, shapes: Sequence[Shape], wanted: Sequence[Shape] = ()) -> None:
        """Before planning. The `shapes` have to fit, and the `wanted` ones would only save time."""
        budget, is_given = self.budget, self.context.config.memory_budget is not None
        is_short = not all(budget.fits(shape, budget.usual(shape)) for shape in (*shapes, *wanted))
        if self.is_rough and shapes and (is_given or is_short):  # a few tokens overstate a model that pads inside
            self.is_rough = False
            budget.cost = self._measure(max(shape.longest for shape in shapes))
        if is_given:
            self._stream_for(shapes)
        elif not self.costing.guessed:  # a micro-batch may yet lose its padding
            self._stream_for([Shape.of(1, shape.longest) for shape in shapes])

    def assign(self, packs: Sequence[AnyPack]) -> list[AnyPack]:
        """Give each pack its policy. That of a micro-batch is refined when it reaches the backbone."""
        self.attempt = None
        late = [self.is_priced_late(pack) for pack in packs]
        self.make_room([pack.shape for pack in packs])
        self.require_room([pack.shape for pack, is_late in zip(packs, late, strict=True) if not is_late])
        budget, is_given = self.budget.without(self.kept_bytes), self.context.config.memory_budget is not None
        policies = [
            self.budget.usual(pack.shape) if is_late else budget.choose_for_pack(pack.shape, is_given)
            for pack, is_late in zip(packs, late, strict=True)
        ]
        if self.tiers.parking.holds_state and not self.context.is_trial:
            self.tiers.require_disk()
        if self.tiers.streamer is not None and not self.context.is_trial:
            self._keep_layers(packs, policies, is_priced=not any(late))
        return [replace(pack, policy=policy) for pack, policy in zip(packs, self._agreed(policies), strict=True)]

    def _keep_layers(self, packs: Sequence[Pack], policies: Sequence[MemoryPolicy], is_priced: bool) -> None:
        """Streamed layers stay on the device as far as the step leaves room."""
        cost, shapes = self.budget.cost, [pack.shape for pack in packs]
        peak = max(self.budget.fixed.stepping, *map(cost.peak, shapes, policies))
        spare = max(0, self.budget.room - self.kept_bytes - peak)
        share = _SHARE_FOR_LAYERS if is_priced else _SHARE_FOR_LAYERS / 2
        self.tiers.keep(share * spare, max(map(cost.offloaded, shapes, policies)))

    def _stream_for(self, shapes: Sequence[Shape]) -> None:
        """Move more off the device while one of these shapes cannot fit in any other way."""
        while not all(self.budget.fits(shape, self.budget.leanest(shape)) for shape in shapes):
            if self.context.is_trial or not self._stream_more():
                return

    def _stream_more(self) -> bool:
        fixed, before = self.budget.fixed, self.tiers.relief()
        available = self.budget.total - fixed.other
        if not self.tiers.move_more(available, may_stream=not self.checkpointing.stateful):
            return False
        self.tiers.arrange(available)
        self.budget.refix(fixed.less(self.tiers.relief(), before))
        self.budget.choices = self._choices()
        return True

    def is_priced_late(self, pack: Pack) -> bool:
        if not isinstance(pack, MicroBatch) or self.backbone is None:
            return False
        is_in_step = not (isinstance(pack, Counted) and self.context.sharding)  # only some ranks' packs may be whole
        return is_in_step and self.checkpointing.is_on and not self.checkpointing.stateful

    def _agreed(self, policies: list[MemoryPolicy]) -> list[MemoryPolicy]:
        """A recompute gathers sharded weights, so all ranks checkpoint the same layers."""
        if not self.context.sharding:
            return policies
        counts = gather([len(policy.layers) for policy in policies], self.context.device)
        first_layers = self.budget.choices.first_layers
        return [
            replace(each, layers=first_layers(int(max(count)))) for each, count in zip(policies, counts, strict=True)
        ]

    @contextmanager
    def pricing(self, pack: Pack, counts: Counts) -> Iterator[None]:
        """Around a pack's forward and backward."""
        self.attempt = Attempt(pack.shape, pack.policy, isinstance(pack, Regrouped) and pack.sequences > 1)
        self.held: list[float] = []  # what each of the objective's forwards keeps until backward
        if pack.policy.chunk:
            counts.loss_chunks.add(pack.policy.chunk)
        with ExitStack() as stack:
            if self._moves_during_a_pack():
                stack.enter_context(self.tiers.around_pack(counts))
            yield

    def _moves_during_a_pack(self) -> bool:
        """Whether weights come to the device, or gradients leave it."""
        return self.tiers.streamer is not None or self.tiers.parking.holds_gradients

    def priced_forward(self, call: PricedCall, /, *args: object, **kwargs: object) -> object:
        """Price a forward of a micro-batch from what reaches the backbone, whatever the batch's keys are.

        A forward that runs out of memory runs again with a tighter plan, and the objective sees one call.
        """
        stock, pack, scope, has_stock_layers = call
        held = self.held
        shape = _shape_of_call(args, kwargs, self.context.device)
        if shape is None or not torch.is_grad_enabled():
            return stock(*args, **kwargs)
        shape = shape._replace(logits=pack.shape.tokens)
        self.require_room([shape], together=False)
        has_cache = any(kwargs.get(name) is not None for name in CACHE_NAMES)
        while True:
            room = self.budget.room - self.tiers.kept_bytes - self.kept_bytes
            if has_stock_layers:
                room /= STOCK_LAYERS_FACTOR
            (policy,) = self._agreed([self.budget.choose(shape, min(room - sum(held), room / self.forwards))])
            self.attempt = Attempt(shape, policy, is_divisible=False)
            try:
                with scope.following(policy):
                    outputs = stock(*args, **kwargs)
                break
            except (RuntimeError, MemoryError) as error:
                may_repeat = system.is_out_of_memory(error) and not has_cache and not self.context.sharding
                if not (may_repeat and self.budget.tighten(*self.attempt)):
                    raise
            self._warn_of_tightening(shape)
            system.release(self.context.device)
        held.append(self.budget.cost.parts(shape, policy)[0])
        self.forwards = max(self.forwards, len(held))
        return outputs

    def _room_for_trunk(self, shape: Shape) -> float:
        """Half of what is free, less the rows and the gradients that a trunk holds beside its activations."""
        return (self.budget.room - self.tiers.kept_bytes - self.kept_bytes) / 2 - self.budget.beside_a_trunk(shape)

    def may_keep(self, shape: Shape) -> bool:
        """Whether a trunk of this shape may last from one call of the model to the next."""
        budget = self.budget
        is_small = shape.tokens <= budget.sizing.tokens + 8 * shape.longest
        return is_small and budget.fits(shape, budget.leanest(shape), self._room_for_trunk(shape))

    def keep(self, shape: Shape) -> MemoryPolicy:
        """Set room aside for a trunk that takes a gradient, and choose how it runs."""
        policy = self.budget.choose(shape, self._room_for_trunk(shape))
        self.kept_bytes += self.budget.cost.parts(shape, policy)[0] + self.budget.beside_a_trunk(shape)
        return policy

    def require_room(self, shapes: Sequence[Shape], together: bool = True) -> None:
        """A budget that the user set is an error before the first step. Later, stopping would lose more."""
        if self.context.config.memory_budget is None:
            return
        problem = next(filter(None, map(self.budget.shortfall, shapes)), None)
        problem = problem and problem + self.tiers.note_on_optimizer()
        if together and not self.steps:
            raise_together(ValueError(problem) if problem else None, self.context.device)
        if problem:
            self.notices.warn("memory_budget", f"{problem} The run goes on, over its budget.")

    def require_room_on_the_device(self, shapes: Sequence[Shape]) -> None:
        """Refuse what exceeds the device by more than the estimate can be off. All ranks call this together."""
        budget, problem = self.budget, None
        if not self.costing.guessed:
            for shape in shapes:
                self._stream_for([shape])
                if not budget.fits(shape, budget.leanest(shape), _SURELY_TOO_MUCH * budget.room) and budget.room > 0:
                    problem = f"{budget.shortfall(shape, is_given=False)}{self.tiers.note_on_optimizer()}"
        raise_together(ValueError(problem) if problem else None, self.context.device)

    def tighten(self, error: BaseException) -> None:
        """After running out of memory, plan for less; or raise, if nothing is left to save."""
        if self.attempt is None:
            raise error
        shape = self.attempt.shape
        if self.tiers.kept_bytes:
            self.tiers.keep(self.tiers.kept_bytes / 2)
        elif not self.budget.tighten(*self.attempt) and not self._stream_more():
            what = "A sequence" if shape.tokens <= shape.longest else "A micro-batch"
            # accelerate's auto_find_batch_size knows the error by the words " out of memory."
            raise torch.OutOfMemoryError(
                f"{what} of {shape.tokens:,} tokens ran out of memory. Every allowed saving was on. "
                f"To make it fit, {self.budget.remedies(shape)}."
            ) from error
        self._warn_of_tightening(shape)

    def _warn_of_tightening(self, shape: Shape) -> None:
        self.notices.warn(
            "out of memory",
            f"A pack of {shape.tokens:,} tokens ran out of memory. It runs again with a tighter plan, which the "
            "rest of the run keeps; no sequence is lost. Set memory_budget to plan for less from the start.",
        )

    def review(self, step: int) -> None:
        """After each step: if it set a new peak above the budget, say so and plan for less.

        A card's size is a budget too, as under Windows the driver spills to the host instead of failing.
        """
        before, self.peak = self.peak, system.peak_bytes(self.context.device)
        self.steps += 1
        if self.offload.slowdown:
            self.notices.warn("pinning", f"offload: {self.offload.slowdown}. The result is the same.")
        is_given = self.context.config.memory_budget is not None
        is_own_card = system.has_own_allocator(self.context.device) and not self.context.reserved_share
        if self.attempt is None or not (is_given or is_own_card):
            return
        if self.builds_logits:  # this step may have been planned before they were known to be needed
            self.make_room([self.attempt.shape])
            self.require_room([self.attempt.shape], together=False)
        held = self.peak + (self.budget.fixed.other if system.has_own_allocator(self.context.device) else 0)
        if self.peak > before and held > self.budget.total:
            self.budget.room = max(self.budget.room - (held - self.budget.total), self.budget.room / 4)
            limit = "memory_budget of" if is_given else "device's"
            self.notices.warn(
                "over budget",
                f"Step {step} peaked at {format_bytes(held)}, above the {limit} "
                f"{format_bytes(self.budget.total)}. Later steps are planned more tightly. If that is not enough, "
                "lower the batch size or raise the budget.",
            )

    def status(self, counts: Counts) -> dict[str, Decision]:
        weights = self.tiers.status(counts, self.steps)
        if not self.is_measured:
            return weights
        budget, given, unpriced = self.budget, self.context.config.memory_budget is not None, self._why_unpriced()
        text = f"{format_bytes(budget.total)}, {'as given' if given else 'all that the device has'}; "
        text += f"{format_bytes(budget.fixed.total)} is fixed; the peak so far is {format_bytes(self.peak)}"
        if unpriced and (given or self.costing.guessed):
            text += f"; not guaranteed, as {unpriced}; the checkpointing that was asked for stays on"
        chunk = min(counts.loss_chunks, default=0)
        is_used = chunk and counts.loss_calls and not self.builds_logits
        chunks = Decision(True, f"{chunk:,}") if is_used else Decision(False, Idle("the loss is not fused"))
        return {"memory_budget": Decision(True, text), "loss_chunk_tokens": chunks} | weights


def _shape_of_call(args: Sequence[object], kwargs: dict[str, object], device: torch.device) -> Shape | None:
    if (now := running()) is not None:
        return now.attention.shape_of(now.layout, device)
    tensors = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    tokens = next((each for each in tensors if isinstance(each, Tensor) and each.ndim >= 2), None)
    if tokens is None:
        return None
    return Shape.of(*tokens.shape[:2])
