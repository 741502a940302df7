"""The circumstances of a run that decide which savings are safe, read off the trainer once."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_pt_utils import LabelSmoother

from .compat import checkpointing_flag
from .models import is_causal_lm

# Overriding any of these can change the loss or its count.
_OBJECTIVE_METHODS = ("compute_loss", "training_step", "_prepare_inputs", "_get_num_items_in_batch")


@dataclass(frozen=True)
class Setting:
    device: torch.device
    autocast: torch.dtype | None = None
    optimizer: str = "adamw"
    stock_objective: str | None = None  # why batches, count and scaling must be exactly stock's
    unsupported: str | None = None  # why nothing at all may be swapped
    sharding: str | None = None  # of the weights
    optimizer_shards: int = 1
    optimizer_has_state: bool = False
    compiled: bool = False
    noisy_embeddings: bool = False
    average_across_ranks: bool = True
    may_repeat_step: bool = True
    wants_offload: bool = False


def _is_sft_trainer(kind: type) -> bool:
    return kind.__name__ == "SFTTrainer" and kind.__module__.startswith("trl.")


def uses_sft(trainer: Any) -> bool:
    return any(map(_is_sft_trainer, type(trainer).__mro__))


def overridden(trainer: Any, name: str) -> bool:
    """Whether the method has a version other than ours, Trainer's and SFTTrainer's, above the mixin or below it."""
    owners = [kind for kind in type(trainer).__mro__ if name in vars(kind)]
    known = (kind is Trainer or _is_sft_trainer(kind) or kind.__module__.startswith("lean_trainer.") for kind in owners)
    return name in vars(trainer) or not all(known)


def read_setting(trainer: Any) -> Setting:
    args, accelerator = trainer.args, trainer.accelerator
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    name = getattr(args.optim, "value", args.optim)
    # The class tells what a fallback or the user put there; only the name tells how many bits bitsandbytes keeps.
    kept_as = name if optimizer is None or "bitsandbytes" in type(optimizer).__module__ else type(optimizer).__name__
    steps_in_backward = "lomo" in name or "layerwise" in name
    unsupported = _unsupported(trainer)
    zero = getattr(accelerator.state.deepspeed_plugin, "zero_stage", 0) if trainer.is_deepspeed_enabled else 0
    sharded = trainer.is_fsdp_enabled or any(type(p).__name__ == "DTensor" for p in trainer.model.parameters())
    options = getattr(args, f"{checkpointing_flag(args)}_kwargs") or {}
    return Setting(
        device=args.device,
        autocast={"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision),
        optimizer=kept_as,
        stock_objective=unsupported or _stock_objective(trainer, steps_in_backward),
        unsupported=unsupported,
        sharding="ZeRO-3" if zero == 3 else "FSDP" if sharded else None,
        optimizer_shards=args.world_size if zero in (1, 2) else 1,
        optimizer_has_state=bool(getattr(optimizer, "state", None)),
        compiled=args.torch_compile or any(_is_compiled(module) for module in trainer.model.modules()),
        noisy_embeddings=trainer.neftune_noise_alpha is not None,
        average_across_ranks=args.average_tokens_across_devices,
        may_repeat_step=args.world_size == 1
        and not (trainer.is_deepspeed_enabled or sharded or steps_in_backward or overridden(trainer, "training_step")),
        wants_offload=bool(options.get("offload") or getattr(args, "activation_offloading", False)),
    )


def _is_compiled(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None or type(module).__name__ == "OptimizedModule"


def _unsupported(trainer: Any) -> str | None:
    if trainer.args.n_gpu > 1:
        return "nn.DataParallel's replicas would share a swapped forward; launch one process per GPU"
    sizes = {"tensor": trainer.get_tp_size(), "context": trainer.get_cp_size(), "sequence": trainer.get_sp_size()}
    if kind := next((kind for kind, size in sizes.items() if size > 1), None):
        return f"{kind} parallelism is in use"
    return "XLA compiles for fixed shapes" if trainer.args.device.type == "xla" else None


def _stock_objective(trainer: Any, steps_in_backward: bool) -> str | None:
    if name := next((name for name in _OBJECTIVE_METHODS if overridden(trainer, name)), None):
        return f"`{name}` is overridden, so batches and scaling are stock's"
    if trainer.compute_loss_func is not None or type(trainer.label_smoother) not in (LabelSmoother, type(None)):
        return "a custom loss is given, so batches and scaling are stock's"
    if steps_in_backward:
        return "this optimizer steps during backward"
    return None if is_causal_lm(trainer.model) else "the model is not a causal LM"
