"""One model under one trainer: the savings, the windows and the memory plan, and how a piece runs under them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .adapters.quantised import keep_4bit_trainable
from .config import LeanConfig
from .memory import system
from .memory.cost import Shape, Strategy
from .memory.manager import Memory, piece_tokens
from .objectives import ModelLoss
from .plan import Plan
from .precision import wide_dtype
from .savings import Savings
from .setting import Setting
from .swap import swap
from .window.count import Batch
from .window.ranks import gather, is_first_rank
from .window.regroup import Piece
from .window.window import Window, Windows


class Run:
    """`wrapped` is the model as the trainer calls it."""

    def __init__(
        self,
        model: nn.Module,
        wrapped: nn.Module,
        objective: ModelLoss,
        config: LeanConfig,
        setting: Setting,
        plan: Plan,
    ) -> None:
        self.model, self.objective, self.config, self.setting, self.plan = model, objective, config, setting, plan
        keep_4bit_trainable(model)
        call = partial(_call_eagerly, wrapped if setting.sharding else model, setting.compiled)
        self.savings = Savings(model, config, setting, plan)
        self.windows = Windows(model, call, objective, config, setting, plan)
        self.memory = Memory(model, call, self._as_in_training, config, setting, plan)
        self.current: tuple[Piece, float] | None = None  # the piece that is running, and its share
        self.attempt: tuple[Piece, Strategy] | None = None  # the latest to start
        self.has_stepped = False

    @contextmanager
    def _as_in_training(self) -> Iterator[None]:
        quiet = swap(self.savings.options, "on_dense", lambda reason: None)
        with self.savings.layers(), self.savings.lazy_logits(replay=True), quiet:
            yield

    def training_window(self, batches: Sequence[Batch]) -> tuple[Window, list[Strategy]]:
        stock = max(map(_shape, batches))
        _ = self.memory.planner  # it runs the model, which ranks must do together
        window = self.windows.cut(batches, lambda longest: self.memory.piece_limit(longest, stock))
        self.windows.report(batches, window)
        return window, self.strategies(window.pieces)

    def evaluation_window(self, batch: Batch) -> Window:
        most = self.config.max_tokens_per_forward or min(_shape(batch).tokens, piece_tokens(self.setting.device))
        return self.windows.cut([batch], lambda longest: most)

    def whole(self, batch: Any) -> Piece:
        """A batch that is not ours to count or cut."""
        return Piece(batch, 0, _shape(batch))

    def strategies(self, pieces: Sequence[Piece]) -> list[Strategy]:
        planner = self.memory.planner
        self.require_room([piece.shape for piece in pieces])
        strategies = [planner.choose(piece.shape) for piece in pieces]
        if self.setting.sharding:  # a recompute gathers weights, so all ranks checkpoint the same layers
            counts = gather([len(each.layers) for each in strategies], self.setting.device)
            strategies = [
                replace(each, layers=planner.choices.first_layers(int(max(count))))
                for each, count in zip(strategies, counts, strict=True)
            ]
        self.memory.report(strategies)
        if not self.has_stepped:
            self.savings.describe_layers()
        self.plan.show_once(silent=not is_first_rank())
        return strategies

    def require_room_for(self, batch: Any) -> None:
        """Check the dataset's longest row now, rather than an hour into the run."""
        if batch is None:
            return
        _ = self.memory.planner
        pieces = (
            self.windows.cut([batch], lambda longest: longest).pieces if self.windows.understands([batch]) else None
        )
        self.require_room([piece.shape for piece in pieces or [self.whole(batch)]])

    def require_room(self, shapes: Sequence[Shape]) -> None:
        """A budget that the user set is an error before the first step. Later, stopping would lose more."""
        if self.config.memory_budget is None:
            return
        problem = next(filter(None, map(self.memory.planner.shortfall, shapes)), None)
        if not self.has_stepped and any(gather([problem is not None], self.setting.device)[0]):
            raise ValueError(problem or "memory_budget cannot be met on another rank; see its error.")
        if problem:
            self.plan.warn_once("memory_budget", f"{problem} The run goes on, over its budget.")

    @contextmanager
    def running(
        self, piece: Piece, share: float | None, strategy: Strategy | None, lazy: bool = True
    ) -> Iterator[None]:
        """Everything that one piece needs, from its forward to the end of its backward.

        Without a share the objective is not ours; without a strategy this is an evaluation.
        """
        options = self.savings.options
        with ExitStack() as stack:
            if lazy:
                stack.enter_context(self.savings.lazy_logits(replay=share is not None, evaluating=strategy is None))
            if share is not None:
                stack.enter_context(swap(self, "current", (piece, share)))
            if piece.lengths and self.windows.cutter:
                stack.enter_context(self.windows.cutter.probe.attention.installed(piece.lengths))
            if strategy is not None:
                self.attempt = piece, strategy
                stack.enter_context(swap(options, "chunk_tokens", strategy.chunk))
                stack.enter_context(self.memory.applied(strategy))
            yield

    def loss(self, model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        """The running piece's part of the window's loss."""
        assert self.current is not None
        piece, share = self.current
        with swap(self.savings.options, "at_most", self.windows.known_targets(piece)):
            loss, outputs = self.objective(model, inputs, self.savings.options, piece.tokens)
        return loss.to(wide_dtype(loss.dtype)).mean() * share, outputs

    def recovering(self, step: Callable[[bool], Tensor], may_repeat: bool) -> Tensor:
        """Run `step(is_repeat)`. While it runs out of memory, drop its gradients, tighten the plan and repeat it."""
        random_state, is_repeat = _RandomState(self.setting.device), False
        while True:
            self.attempt = None
            try:
                loss = step(is_repeat)
            except (RuntimeError, MemoryError) as error:
                if not (
                    system.is_out_of_memory(error) and may_repeat and self.setting.may_repeat_step and self.attempt
                ):
                    raise
                self._tighten(error, *self.attempt)
            else:
                self.has_stepped = True
                self.memory.report([])  # tiling is tried on the way
                return loss
            self.model.zero_grad()  # outside the handler, whose traceback holds the activations
            system.release(self.setting.device)
            random_state.restore()
            is_repeat = True

    def _tighten(self, error: BaseException, piece: Piece, strategy: Strategy) -> None:
        planner, shape = self.memory.planner, piece.shape
        if not planner.tighten(shape, strategy, piece.divisible):
            self.model.zero_grad()
            raise torch.OutOfMemoryError(
                f"A row of {shape.longest:,} tokens ran out of memory with every allowed saving on. "
                f"To make it fit, {planner.remedies(shape)}."
            ) from error
        self.plan.warn_once(
            "out of memory",
            f"A piece of {shape.tokens:,} tokens ran out of memory. The step runs again with a tighter plan, which "
            "the rest of the run keeps; no row is lost. Set memory_budget to plan for less from the start.",
        )


def _call_eagerly(model: nn.Module, compiled: bool, /, **inputs: Any) -> Any:
    with ExitStack() as stack:
        if compiled:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        return model(**inputs)


def _shape(batch: Any) -> Shape:
    tensors = (
        (batch.get(key) for key in ("input_ids", "labels", "attention_mask", "inputs_embeds"))
        if hasattr(batch, "get")
        else ()
    )
    tensor = next((each for each in tensors if isinstance(each, Tensor) and each.ndim >= 2), None)
    return Shape.of(1, 1) if tensor is None else Shape.of(*tensor.shape[:2])


class _RandomState:
    def __init__(self, device: torch.device) -> None:
        self.device, self.host = device, torch.get_rng_state()
        self.own = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        torch.set_rng_state(self.host)
        if self.own is not None:
            torch.get_device_module(self.device).set_rng_state(self.own, self.device)
