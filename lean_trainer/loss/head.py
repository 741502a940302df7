"""Making a model's output head return lazy logits.

The head is called once, by the model: only its innermost forward is swapped, so every hook around it still runs
and its weights are there. A plain linear head, or a quantised one after one dequantisation, gets the fast path.
Any other is replayed chunk by chunk.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from .. import compat
from ..core import Capabilities, Counted, MicroBatch, Pack, Regrouped, RunContext
from ..modules.forwards import has_class_forward, own_forward, swap_forward
from ..modules.parts import dequantiser, find_head, own_class
from ..modules.sharding import TENSOR_PARALLELISM, ZERO_3, is_of_tensor_parallelism, is_shard
from ..ops.tensors import autocast, autocast_dtype, borrowed_randomness, compute_dtype, wide_dtype
from ..plan import counted
from ..saving import Counts, Decision, Record, Saving, Switch, switched_off
from ..utils.patch import swap_item
from .chunked import Projection, Weights
from .head_call import HeadCall, LossOptions
from .lazy import lazy_logits


def is_linear(head: nn.Module) -> bool:
    """Whether the head is nothing but `F.linear`."""
    return own_class(head) is nn.Linear and has_class_forward(head)


def is_split(head: nn.Module) -> bool:
    """Whether it is a linear head of which transformers' tensor parallelism has given each rank a part."""
    return own_class(head) is nn.Linear and is_of_tensor_parallelism(own_forward(head)) and is_shard(head.weight)


class FusedLoss(Saving):
    name = Switch.FUSED_LOSS

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        head, self.context = find_head(model), context
        self.obstacle = context.unsupported if context.config.fused_loss else switched_off(self.name)
        if head is None:
            self.obstacle = self.obstacle or "the model has no language-model head"
            return
        if context.sharding in (ZERO_3, TENSOR_PARALLELISM) and not (is_linear(head) or is_split(head)):
            why = f"a head that is not plainly linear cannot be replayed under {context.sharding}"
            self.obstacle = self.obstacle or why
        if getattr(vars(self).get("lazy"), "head", None) is not head:
            self.lazy = LazyHead(head, copy=context.sharding not in (None, ZERO_3))

    def apply(self, pack: Pack, record: Record) -> AbstractContextManager[None]:
        if isinstance(pack, MicroBatch) and pack.needs_logits:
            return nullcontext()
        options = LossOptions(pack.policy.chunk or self.context.config.loss_chunk_tokens, record=record)
        if isinstance(pack, Counted):
            # Only here, as a user's loss may change the head before it reads the logits, as `disable_adapter()` does.
            options = replace(options, replay=True, num_targets=max(pack.targets, 1) if pack.exact_targets else None)
        if isinstance(pack, Regrouped) and pack.sharing is not None:
            options = replace(options, repeats=pack.sharing.repeats)
        return self.lazy.installed(options)

    def status(self, counts: Counts) -> dict[str, Decision]:
        calls, rows = counts.loss_calls, counts.logit_rows
        if calls:
            text = f"{counted(calls, 'call')} made {counted(rows, 'row')} of logits, a chunk at a time"
            return {self.name: Decision(True, text)}
        if counts.runs:
            return {self.name: Decision(False, "never used: this objective does not read the model's logits")}
        return {self.name: Decision(True, "the logits will be made a chunk at a time")}


class LazyHead:
    """The forward that stands in for the head's.

    With `copy`, the weights' memory may be freed once the head has run, as under FSDP.
    """

    def __init__(self, head: nn.Module, *, copy: bool = False) -> None:
        self.head, self.is_split = head, is_split(head)
        self.copy = copy and not self.is_split  # gathering its parts makes a copy
        self.calls: weakref.WeakSet[HeadCall] | None = None  # None unless it is installed
        self.stand_in = torch.compiler.disable(self._call)  # one object, or torch.compile's guards would fail

    @contextmanager
    def installed(self, options: LossOptions) -> Iterator[None]:
        """Swap the head's forward, unless that is done already."""
        if self.calls is not None:
            yield
            return
        self.forward, self.linear, self.options = own_forward(self.head), is_linear(self.head), options
        calls: weakref.WeakSet[HeadCall] = weakref.WeakSet()
        self.calls = calls
        try:
            with swap_forward(self.head, self.stand_in):
                yield
        finally:
            self.calls = None
        _lend_copies(calls, lambda tensor: True, only_weights=True)  # the optimizer is about to change them

    def before_write(self, storage: UntypedStorage) -> None:
        """The objective is about to change a tensor in place, as for a teacher's pass with averaged weights."""
        _lend_copies(list(self.calls or ()), lambda tensor: tensor.untyped_storage() is storage)

    def _call(self, *args: object, **kwargs: object) -> Any:
        hidden = args[0] if len(args) == 1 and not kwargs else None
        if type(hidden) is not Tensor or hidden.ndim < 2 or not hidden.numel():
            return self._dense("the head takes more than plain hidden states", args, kwargs)
        is_sampling = self.options.record is not None and self.options.record.sampling is not None
        if torch.is_inference_mode_enabled() or (
            (is_sampling or hidden.shape[-2] == 1) and not torch.is_grad_enabled()
        ):
            return self.forward(hidden)  # generation
        if (weights := self._linear_weights()) is not None:
            return self._lazy(hidden, weights, Projection(len(weights[0]), compute_dtype(hidden.device, hidden.dtype)))
        if not self.options.replay:
            return self._dense("the head is not plainly linear, and a custom loss bars a replay", args, kwargs)
        replay = _Replay(self.head, self.forward, hidden.device)
        if (sample := replay.sample(hidden)) is None:
            return self._dense("the head does not treat each position alone", args, kwargs)
        in_fp16 = compute_dtype(hidden.device, hidden.dtype) == torch.float16
        return self._lazy(hidden, replay.weights(), Projection(sample.shape[-1], sample.dtype, replay, in_fp16))

    def _lazy(self, hidden: Tensor, weights: Weights, projection: Projection) -> Tensor:
        logits = lazy_logits(hidden, weights, projection, self.options, self.copy)
        if self.calls is not None:
            self.calls.add(logits.call)
        return logits

    def _linear_weights(self) -> Any:
        head: Any = self.head
        if self.linear and (type(head.weight) in (nn.Parameter, Tensor) or hasattr(head.weight, "on_host")):
            return head.weight, head.bias
        if self.is_split:  # every rank then computes the whole loss, as it does from the gathered logits
            return [each.full_tensor() if is_shard(each) else each for each in (head.weight, head.bias)]
        dense = dequantiser(head, self.forward)
        if dense is None:
            return None
        return (dense(), head.bias)

    def _dense(self, reason: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.options.note_dense(reason)
        return self.forward(*args, **kwargs)


def _lend_copies(calls: Iterable[HeadCall], is_changing: Callable[[Tensor], bool], only_weights: bool = False) -> None:
    """Give the lazy logits that someone still holds their own copy of each operand that is about to change."""
    copies: dict[tuple[int, torch.Size], Tensor] = {}
    for call in calls:
        living = list(call.living.values())
        if not any(each.is_operand or not each.is_built() for each in living):
            continue
        for tensor in call.weights if only_weights else (call.hidden, *call.weights):
            if tensor is not None and is_changing(tensor):
                key = tensor.data_ptr(), tensor.shape
                if key not in copies:
                    copies[key] = tensor.detach().clone()
                tensor.data = copies[key]


class _Replay:
    """The head's own forward on a chunk, with the weights and the autocast state of the model's call."""

    def __init__(self, head: nn.Module, forward: Callable[..., Any], device: torch.device) -> None:
        self.forward, self.device = forward, device
        self.autocast = autocast_dtype(device)
        self.slots = [
            (compat.own_parameters(module), name)
            for module in head.modules()
            for name, weight in compat.own_parameters(module).items()
            if type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta
        ]
        self.dense: list[tuple[Any, Tensor]] = [
            (inner, dense()) for inner in head.modules() if (dense := dequantiser(inner)) is not None
        ]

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
        if not _is_logits(logits, hidden):
            return logits
        return logits.view(*hidden.shape[:-1], -1)

    @torch.no_grad()
    def sample(self, hidden: Tensor) -> Tensor | None:
        """The logits of two positions, if each one's do not depend on the other."""
        pair = hidden.detach().flatten(0, -2)[:1].repeat(2, 1)
        results = []
        for changed in (None, 0, 1):
            rows = pair.clone()
            if changed is not None:
                rows[changed] = rows[changed].flip(0) + 1
            with borrowed_randomness(self.device):
                results.append(self(rows, self.weights()))
        if not all(type(result) is Tensor and result.ndim == 2 and len(result) == 2 for result in results):
            return None
        base, first_changed, second_changed = results
        alone = torch.equal(base, torch.stack([second_changed[0], first_changed[1]]))
        return base if alone else None


def _is_logits(output: object, hidden: Tensor) -> bool:
    return isinstance(output, Tensor) and output.shape[:-1] == (1, hidden.shape[:-1].numel())


class _DenseForward:
    def __init__(self, module: nn.Linear, weight: Tensor) -> None:
        self.module, self.weight = module, weight

    def __call__(self, hidden: Tensor) -> Tensor:
        bias = None if self.module.bias is None else self.module.bias.to(self.weight.dtype)
        return nn.functional.linear(hidden.to(self.weight.dtype), self.weight, bias).to(hidden.dtype)


def scoring(head: nn.Module, scored: Tensor) -> AbstractContextManager[Any]:
    """Make the head return the logits of these flat tokens. Lazy logits record that, and copy nothing."""

    def select(module: nn.Module, args: Sequence[Any], logits: Tensor) -> Tensor:
        if type(logits) is Tensor and logits.requires_grad:  # a shared token's gradient is a sum over its sequences
            logits = logits.to(wide_dtype(logits.dtype))
        return logits[:, scored.to(logits.device)]

    return head.register_forward_hook(select)
