"""Making a model's output head return lazy logits.

The head is called once, by the model: only its innermost forward is swapped, so every hook around it still runs
and its weights are there. A plain linear head, or a quantised one after one dequantisation, gets the fast path.
Any other is replayed chunk by chunk.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.quantised import dequantiser
from ..precision import autocast, autocast_dtype, compute_dtype
from ..swap import fork_rng, has_class_forward, own_forward, swap_forward, swap_item
from .lazy import lazy_logits
from .projection import Projection, Weights
from .source import LossOptions


def find_head(model: nn.Module) -> nn.Module | None:
    """The module that makes the logits: the active copy, where PEFT keeps the head in `modules_to_save`."""
    getter = getattr(model, "get_output_embeddings", None)
    head: Any = (getter() if getter else None) or getattr(model, "lm_head", None)
    copies = getattr(head, "modules_to_save", None)
    if isinstance(copies, nn.ModuleDict) and not head.disable_adapters:
        head = next((copies[name] for name in head.active_adapters if name in copies), head)
    return head if isinstance(head, nn.Module) else None


def is_linear(head: nn.Module) -> bool:
    """Whether the head is nothing but `F.linear`. FSDP2 gives a module a subclass that adds no forward."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kind = type(head).__bases__[-1] if fsdp and isinstance(head, fsdp.FSDPModule) else type(head)
    return kind is nn.Linear and has_class_forward(head)


class LazyHead:
    """The forward that stands in for the head's.

    With `copy`, the weights' memory may be freed once the head has run, as under FSDP.
    """

    def __init__(self, head: nn.Module, options: LossOptions, *, copy: bool = False) -> None:
        self.head, self.options, self.copy = head, options, copy
        self.forward = own_forward(head)
        self.linear = is_linear(head)
        self.active = self.evaluating = self.replay = self.called = False
        self.stand_in = torch.compiler.disable(self._call)  # one object, or torch.compile's guards would fail

    @contextmanager
    def installed(self, *, replay: bool = False, evaluating: bool = False) -> Iterator[None]:
        """Swap the head's forward, unless that is done already.

        Args:
            replay: whether a head that is not linear may be replayed. A user's loss may change the head's state
                first (`disable_adapter()`), so this is for losses that follow the model's forward at once.
            evaluating: otherwise a call under `no_grad` gets real logits, being generation or a teacher's pass.
        """
        if self.active:
            yield
            return
        self.forward, self.linear = own_forward(self.head), is_linear(self.head)
        self.active, self.replay, self.evaluating = True, replay, evaluating
        try:
            with swap_forward(self.head, self.stand_in):
                yield
        finally:
            self.active = False

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        self.called = True
        hidden = args[0] if len(args) == 1 and not kwargs else None
        if not (torch.is_grad_enabled() or self.evaluating):
            return self.forward(*args, **kwargs)
        if type(hidden) is not Tensor or hidden.ndim < 2 or not hidden.numel():
            return self._dense("the head takes more than plain hidden states", args, kwargs)
        weights = self._linear_weights()
        if weights is not None:
            projection = Projection(len(weights[0]), compute_dtype(hidden.device, hidden.dtype))
            return lazy_logits(hidden, weights, projection, self.options, self.copy)
        if not self.replay:
            return self._dense(
                "the head is not plainly linear, and a custom loss or ZeRO-3 bars a replay", args, kwargs
            )
        replay = _Replay(self.head, self.forward, hidden.device)
        if (sample := replay.sample(hidden)) is None:
            return self._dense("the head does not treat each position alone", args, kwargs)
        projection = Projection(sample.shape[-1], sample.dtype, replay)
        return lazy_logits(hidden, replay.weights(), projection, self.options, self.copy)

    def _linear_weights(self) -> Any:
        head: Any = self.head
        if self.linear and type(head.weight) in (nn.Parameter, Tensor):
            return head.weight, head.bias
        dense = dequantiser(head, self.forward)
        return None if dense is None else (dense(), head.bias)

    def _dense(self, reason: str, args: Any, kwargs: Any) -> Any:
        self.options.on_dense(reason)
        return self.forward(*args, **kwargs)


class _Replay:
    """The head's own forward on a chunk, with the weights and the autocast state of the model's call."""

    def __init__(self, head: nn.Module, forward: Any, device: torch.device) -> None:
        self.forward, self.device = forward, device
        self.autocast = autocast_dtype(device)
        self.slots = [
            (module._parameters, name)
            for module in head.modules()
            for name, weight in module._parameters.items()
            if type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta
        ]
        self.dense = [(inner, dense()) for inner in head.modules() if (dense := dequantiser(inner)) is not None]

    def weights(self) -> Weights:
        return [table[name] for table, name in self.slots]

    def __call__(self, hidden: Tensor, weights: Weights) -> Tensor:
        with ExitStack() as stack:
            stack.enter_context(autocast(self.device, self.autocast))
            for (table, name), weight in zip(self.slots, weights, strict=True):
                stack.enter_context(swap_item(table, name, weight))
            for inner, weight in self.dense:
                stack.enter_context(swap_forward(inner, _DenseForward(inner, weight)))
            logits = self.forward(hidden.reshape(1, -1, hidden.shape[-1]))
        return logits.view(*hidden.shape[:-1], -1) if _is_logits(logits, hidden) else logits

    @torch.no_grad()
    def sample(self, hidden: Tensor) -> Tensor | None:
        """The logits of two positions, if each one's do not depend on the other."""
        pair = hidden.detach().flatten(0, -2)[:1].repeat(2, 1)
        results = []
        for changed in (None, 0, 1):
            rows = pair.clone()
            if changed is not None:
                rows[changed] = rows[changed].flip(0) + 1
            with fork_rng(self.device):
                results.append(self(rows, self.weights()))
        if not all(type(result) is Tensor and result.ndim == 2 and len(result) == 2 for result in results):
            return None
        base, first_changed, second_changed = results
        alone = torch.equal(base, torch.stack([second_changed[0], first_changed[1]]))
        return base if alone else None


def _is_logits(output: Any, hidden: Tensor) -> bool:
    return isinstance(output, Tensor) and output.shape[:-1] == (1, hidden.shape[:-1].numel())


class _DenseForward:
    def __init__(self, module: Any, weight: Tensor) -> None:
        self.module, self.weight = module, weight

    def __call__(self, hidden: Tensor) -> Tensor:
        bias = None if self.module.bias is None else self.module.bias.to(self.weight.dtype)
        return nn.functional.linear(hidden.to(self.weight.dtype), self.weight, bias).to(hidden.dtype)
