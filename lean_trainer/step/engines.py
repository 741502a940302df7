"""Working with DDP, FSDP, DeepSpeed and tensor parallelism: as they wrap the model, during a step, and in saving."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import Trainer

from .. import compat
from ..adapters.prepare import adapters_of
from ..core import IGNORE, RunContext
from ..memory.packed import pack_4bit_weights, pack_for_deepspeed, state_without_4bit_weights
from ..memory.replicas import averaging_hidden_gradients, hidden_from_ddp
from ..modules.sharding import TENSOR_PARALLELISM, has_packed_weights, is_of_tensor_parallelism, sharding_of
from ..planning.sequences import Batch
from ..utils.distributed import gather, own_rank, world_size
from ..utils.patch import swap
from .run import read_setup


def let_ddp_wrap(trainer: Trainer) -> None:
    """After an evaluation, accelerate takes the model for wrapped, and each rank would train by itself."""
    has_engine = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or sharding_of(trainer.model)
    if world_size() > 1 and trainer.model_wrapped is trainer.model and not has_engine:
        vars(trainer.model)[compat.IS_PREPARED] = False


@contextmanager
def ready_for_training(trainer: Trainer) -> Iterator[None]:
    """Around Trainer's loop, which begins by handing the model to the engine. All ranks call this together."""
    with hidden_from_ddp(trainer.model, read_setup(trainer, trainer.model)), ready_for_sharding(trainer):
        yield


def ready_for_sharding(trainer: Trainer) -> AbstractContextManager[None]:
    """Around training or an evaluation, of which the first hands the model to FSDP or DeepSpeed."""
    model, accelerator = trainer.model, trainer.accelerator
    if trainer.is_deepspeed_enabled:
        pack_for_deepspeed(model, trainer.args.device)
    if not accelerator.is_fsdp2 or sharding_of(model):
        return nullcontext()
    plugin = accelerator.state.fsdp_plugin
    gathered_as = getattr(plugin.mixed_precision_policy, "param_dtype", None)
    pack_4bit_weights(model, trainer.args.device, compat.uncast_by_fsdp(gathered_as))
    if not has_packed_weights(model):
        return nullcontext()
    return swap(plugin, "cpu_ram_efficient_loading", False)  # every rank has loaded them


def saving_adapters_alone(trainer: Trainer) -> AbstractContextManager[None]:
    if not (trainer.is_fsdp_enabled and has_packed_weights(trainer.model) and adapters_of(trainer.model)):
        return nullcontext()
    return swap(trainer.accelerator, "get_state_dict", state_without_4bit_weights)


@contextmanager
def accumulating(
    trainer: Trainer, model: Any, context: RunContext, more_follow: bool, scatters: bool = False
) -> Iterator[None]:
    """Around a pack: hold back the ranks' averaging, and DeepSpeed's step, until the last one.

    FSDP then keeps whole gradients on every rank, so it holds back only where it would under Trainer, and never
    if the caller asks that each pack `scatters` its own.
    """
    accelerator = trainer.accelerator
    state, is_fsdp = accelerator.gradient_state, hasattr(model, "set_requires_gradient_sync")
    # DDP cannot hold back the first backward of a static graph. Averaging partial sums gives the same result.
    always_averages = state.plugin_kwargs.get("sync_each_batch") or getattr(model, "static_graph", False)
    with ExitStack() as stack:
        if world_size() > 1:
            stack.enter_context(averaging_hidden_gradients(model, accelerator))
        if more_follow:
            stack.callback(compat.set_sync_gradients, state, state.sync_gradients)
            compat.set_sync_gradients(state, False)
        holds_back = more_follow and not always_averages and not trainer.is_deepspeed_enabled
        if context.sharding == TENSOR_PARALLELISM:
            stack.enter_context(_summed_once(model))
            if is_fsdp:  # a whole gradient that it kept would be summed again too
                model.set_requires_gradient_sync(True)
        elif holds_back and not is_fsdp:
            stack.enter_context(accelerator.no_sync(model))
        elif holds_back and context.holds_whole_gradients and not scatters:
            stack.callback(model.set_requires_gradient_sync, True)
            model.set_requires_gradient_sync(False)
        yield


@contextmanager
def _summed_once(model: nn.Module) -> Iterator[None]:
    """After each backward, transformers sums the gradient of a norm of attention heads over the ranks.

    What had accumulated before would count once for each rank, so it is set aside meanwhile.
    """
    earlier: dict[nn.Parameter, Tensor] = {}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            hooks = [*(compat.gradient_hooks(weight) or {}).values(), *compat.backward_post_hooks(module).values()]
            if weight.grad is not None and any(map(is_of_tensor_parallelism, hooks)):
                earlier[weight], weight.grad = weight.grad, None
    try:
        yield
    finally:
        for weight, gradient in earlier.items():
            weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)


def weights_of_split_batches(batches: Sequence[Batch], context: RunContext) -> list[float]:
    """What turns Trainer's mean over the micro-batches into the mean over all targets. All ranks call this together.

    Under sequence parallelism, a micro-batch's loss is the mean over the parts that a group of ranks holds of it.
    """
    counts = gather([int((batch["shift_labels"] != IGNORE).sum()) for batch in batches], context.device)
    by_group = np.reshape(counts, (len(batches), -1, context.ranks_per_sequence)).sum(2)
    mine = by_group[:, own_rank() // context.ranks_per_sequence]
    mean = (by_group if context.average_across_ranks else mine).mean()
    return (mine / (mean or 1)).tolist()
