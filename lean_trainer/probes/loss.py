"""The probe of a whole causal LM, which also finds out how its loss counts the targets.

The probe of a router loss: is the model's loss its cross-entropy plus a coefficient times the usual balancing loss? The
model is handed router logits that are far from balanced. Each number that may be the coefficient gets a large value of
its own, so the loss shows exactly which of them is read.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers.utils import ModelOutput

from ..core import IGNORE, Counting, MicroBatches, RouterLoss
from ..loss.functional import ASKING_FOR_ROUTER_LOGITS, balancing_loss, with_router_logits
from ..loss.head import scoring
from ..modules.parts import find_backbone, find_head, logits_of, loss_of, narrowest_dtype, text_config, without_peft
from ..ops.agree import Bounds
from ..planning.sequences import padded, target_mask
from ..saving import Fallback
from ..utils.patch import swap
from .backbone import ROUTER_LOSS, Probe

ExtraTerm = Callable[[AbstractContextManager[None]], float | None]  # of the loss, from a forward in that context
_COLUMNS = 2048


def probe_router_loss(model: nn.Module, mask: Tensor, extra_term: ExtraTerm) -> RouterLoss | None:
    backbone, config = find_backbone(model), text_config(model)
    chosen = getattr(config, "num_experts_per_tok", None)
    if backbone is None or not isinstance(chosen, int):
        return None
    owners = {id(each): each for each in (without_peft(model), without_peft(model).config, config)}.values()
    places = [(owner, name) for owner in owners for name, value in vars(owner).items() if _is_coefficient(name, value)]
    values = [64.0 * 2**index for index in range(len(places))]
    given: list[Tensor] = []
    with ExitStack() as stack:
        for place, value in zip(places, values, strict=True):
            stack.enter_context(swap(*place, value))
        extra = extra_term(_unbalancing(backbone, given))
    try:
        expected = float(balancing_loss(given, chosen, MicroBatches(mask.reshape(1, -1), mask.new_ones(1))))
    except (Fallback, RuntimeError):  # its routers' outputs are something else
        return None
    for place, value in zip(places, values, strict=True):
        if extra and abs(extra - value * expected) <= Bounds.ROUTER_LOSS.exact * extra:
            return RouterLoss(chosen, partial(getattr, *place))
    return None


def _is_coefficient(name: str, value: object) -> bool:
    return type(value) in (int, float) and "coef" in name


@contextmanager
def _unbalancing(backbone: nn.Module, given: list[Tensor]) -> Iterator[None]:
    """The backbone returns made-up router logits, which are also added to `given`."""
    generator = torch.Generator().manual_seed(0)

    def ask(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args, kwargs | ASKING_FOR_ROUTER_LOGITS

    def unbalance(module: nn.Module, args: object, outputs: ModelOutput) -> ModelOutput:
        for each in outputs.get("router_logits") or ():
            leaning = torch.randn(each.shape[-1], generator=generator, device="cpu")
            given.append((torch.randn(each.shape, generator=generator, device="cpu") + leaning).to(each.device) * 2)
        return with_router_logits(outputs, tuple(given))

    with backbone.register_forward_pre_hook(ask, with_kwargs=True), backbone.register_forward_hook(unbalance):
        yield


class _CrossEntropies(TorchFunctionMode):
    """Notes the result and the number of targets of each unweighted mean cross-entropy."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, int | None]] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is F.cross_entropy:
            plain = kwargs.get("weight") is None and kwargs.get("reduction", "mean") == "mean"
            self.calls.append((result.clone(), int((args[1] != IGNORE).sum()) if plain else None))
        return result


def _has_loss_and_logits(outputs: ModelOutput) -> bool:
    if not isinstance(outputs, dict | tuple | list) or len(outputs) < 2:
        return False
    if isinstance(outputs, dict) and not {"loss", "logits"} <= outputs.keys():
        return False
    return getattr(logits_of(outputs, True), "ndim", 0) == 3 and loss_of(outputs).numel() == 1


class LossProbe(Probe):
    def _sample(self, outputs: ModelOutput, has_loss: bool = False) -> Tensor:
        """Enough of the logits' columns to show any change, and few enough to keep for the whole run."""
        logits = logits_of(outputs, has_loss)
        return logits[..., :: max(1, logits.shape[-1] // _COLUMNS)].clone()

    def _start(self) -> bool:
        batch, spy, seen = padded(self.sequences, self.filler), _CrossEntropies(), []  # type: ignore[var-annotated]
        batch["labels"][1, -1] = self.filler  # a label on padding, which some losses drop
        head: Any = find_head(self.model)
        with head.register_forward_hook(lambda module, args, output: seen.extend((*args, output))):
            outputs = self._run(batch, spy)
        if not self._agree(_has_loss_and_logits(outputs)):
            return False
        loss, logits, width = float(loss_of(outputs)), logits_of(outputs, True), batch["labels"].shape[1]
        self.reference = self._sample(outputs, True)[:, -width:]
        ways = (Counting(first, padding) for first in (False, True) for padding in (False, True))
        by_count = {int(target_mask(batch, way).sum()): way for way in ways}
        value, count = spy.calls[0] if len(spy.calls) == 1 else (None, None)
        is_mean = count in by_count and value is not None and float(value) == loss
        self.found = replace(
            self.found,
            dtype=narrowest_dtype(self.model, self.device, *seen),
            vocab=logits.shape[-1],
            has_prefix=logits.shape[1] > width,
            counting=by_count[count] if count in by_count else Counting(self._uses_first_label(batch, loss, logits)),
            count_is_exact=count in by_count,
            extra_terms=None if is_mean else "the model's loss is more than a mean over tokens",
        )
        return True

    def _uses_first_label(self, batch: dict[str, Any], loss: float, logits: Tensor) -> bool:
        labels = batch["labels"].copy()
        labels[:, 0] = logits[:, -labels.shape[1]].argmin(-1).cpu().numpy()
        outputs = self._run(batch | {"labels": labels})
        return outputs is not None and abs(float(loss_of(outputs)) - loss) > Bounds.AUDIT_VALUE.exact * abs(loss)

    def _scored_output(
        self, inputs: dict[str, Any], scored: Tensor, running: AbstractContextManager[None]
    ) -> Tensor | None:
        """The model's loss also has to work on logits that are more than its tokens."""
        spy, head, labels = _CrossEntropies(), find_head(self.model), inputs["input_ids"][:, scored.numpy()]
        assert head is not None
        with scoring(head, scored):
            outputs = self._run(inputs | {"labels": labels}, spy, running)
        counts = [count for _, count in spy.calls]
        is_counted = counts == [target_mask({"labels": labels}, self.found.counting).sum()]
        if outputs is not None and is_counted:
            return self._sample(outputs, True)
        return None

    def _finish(self) -> None:
        self._probe_count()
        if self.found.extra_terms == ROUTER_LOSS and not (self.found.no_splitting or self.origin.owns_loss):
            self._probe_router_loss()

    def _probe_router_loss(self) -> None:
        batch = padded(self.sequences, self.filler)

        def extra_term(context: AbstractContextManager[None]) -> float | None:
            spy = _CrossEntropies()
            outputs = self._run(batch, spy, context)
            is_plain = outputs is not None and len(spy.calls) == 1 and spy.calls[0][1] is not None
            if not is_plain:
                return None
            return float(loss_of(outputs)) - float(spy.calls[0][0])

        router = probe_router_loss(self.model, torch.from_numpy(batch["attention_mask"]), extra_term)
        if self._agree(router is not None and self.found.count_is_exact):
            self.found = replace(self.found, router_loss=router, extra_terms=None)

    def _probe_count(self) -> None:
        """Ask whether the model divides its loss by `num_items_in_batch`, as Trainer assumes when it passes one."""
        count = torch.tensor(1e10, device=self.device)
        outputs = self._run(padded(self.sequences[2:3], self.filler) | {"num_items_in_batch": count})
        self.found = replace(self.found, honours_count=outputs is not None and abs(float(loss_of(outputs))) < 1e-6)
