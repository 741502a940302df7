"""One run: its circumstances, read off the trainer, and its parts, which nothing replaces while it lasts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from .. import compat
from ..checks.knowledge import Knowledge, Subject
from ..checks.schedule import Evidence
from ..core import SPLIT_SEQUENCES, RunContext
from ..memory.replicas import in_buckets
from ..modules.parts import is_causal_lm
from ..modules.sharding import FSDP, TENSOR_PARALLELISM, loading_option, sharding_of
from ..plan import Notices, Status
from ..runner import balance
from ..runner.planner import Planner
from ..runner.runner import ModelSavings, Savings
from ..saving import first_reason
from ..utils.system import peak_bytes
from .contract import Contract, contract_of


def read_context(trainer: Trainer) -> RunContext:
    args, accelerator, contract = trainer.args, trainer.accelerator, contract_of(trainer)
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    name = getattr(args.optim, "value", args.optim)
    # The class tells what a fallback or the user put there; only the name tells how many bits bitsandbytes keeps.
    kept_as = name if optimizer is None or "bitsandbytes" in type(optimizer).__module__ else type(optimizer).__name__
    steps_in_backward = _steps_in_backward(args)
    unsupported = _unsupported(trainer)
    zero = getattr(accelerator.state.deepspeed_plugin, "zero_stage", 0) if trainer.is_deepspeed_enabled else 0
    sharding = sharding_of(trainer.model)
    options = getattr(args, f"{compat.checkpointing_flag(args)}_kwargs") or {}
    return RunContext(
        config=trainer.lean,
        device=args.device,
        autocast={"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision),
        optimizer=kept_as,
        stock_trainer=contract.name,
        most_stock_logits=contract.most_logits(),
        users_objective=unsupported or _users_objective(contract, steps_in_backward),
        masks_padding=contract.masks_padding(),
        unsupported=unsupported,
        sharding=sharding,
        engine=_engine(trainer),
        ranks_per_batch=trainer.get_tp_size(),
        batch_groups=max(1, args.world_size // trainer.get_tp_size()),
        ranks_per_sequence=trainer.get_sp_size(),
        in_buckets=in_buckets(trainer.model_wrapped),
        holds_whole_gradients=sharding == FSDP and args.gradient_accumulation_steps > 1,
        idle_cards=trainer._lean_idle_cards,
        optimizer_shards=args.world_size if zero in (1, 2) else 1,
        optimizer_has_state=bool(getattr(optimizer, "state", None)),
        compiled=args.torch_compile or any(map(compat.is_compiled, trainer.model.modules())),
        noisy_embeddings=trainer.neftune_noise_alpha is not None,
        average_across_ranks=args.average_tokens_across_devices,
        may_discard_gradients=not (trainer.is_deepspeed_enabled or steps_in_backward),
        steps_in_backward=steps_in_backward,
        wants_offload=bool(options.get("offload")) or contract.wants_offload(),
        weights_stay=contract.why_weights_stay(),
        parking=trainer._lean_parking,
        reserved_share=contract.reserved_share(),
        accumulates=args.gradient_accumulation_steps * args.world_size > 1,
        trainer_passes_count=trainer.model_accepts_loss_kwargs,
        trainer_counts_first_label=not compat.counts_shifted_labels(trainer),
    )


def _engine(trainer: Trainer) -> str | None:
    return first_reason((trainer.is_deepspeed_enabled, "DeepSpeed"), (trainer.is_fsdp_enabled, FSDP))


def _steps_in_backward(args: TrainingArguments) -> bool:
    name = getattr(args.optim, "value", args.optim)
    return "lomo" in name or "layerwise" in name


def read_setup(trainer: Trainer, model: nn.Module) -> RunContext:
    """What the placement of the weights depends on. Trainer asks for that before it has set most of its attributes."""
    args = trainer.args
    return RunContext(
        config=trainer.lean,
        device=args.device,
        autocast=None if trainer.accelerator.scaler is None else torch.float16,
        optimizer=getattr(args.optim, "value", args.optim),
        unsupported="nn.DataParallel copies the model to each GPU" if args.n_gpu > 1 else None,
        sharding=sharding_of(model),
        engine=_engine(trainer),
        in_buckets=in_buckets(getattr(trainer, "model_wrapped", None)),
        compiled=args.torch_compile or any(map(compat.is_compiled, model.modules())),
        weights_stay=contract_of(trainer).why_weights_stay(),
        parking=trainer._lean_parking,
        may_discard_gradients=not _steps_in_backward(args),
    )


def _unsupported(trainer: Trainer) -> str | None:
    if trainer.args.n_gpu > 1:
        return "nn.DataParallel's replicas would share a swapped forward; launch one process per GPU"
    sizes = {
        "DeepSpeed's tensor": 1 if sharding_of(trainer.model) == TENSOR_PARALLELISM else trainer.get_tp_size(),
        "pipeline": loading_option(trainer.model, "pp_size") or 1,
        "context": trainer.get_cp_size(),
        "sequence": 1 if trainer.is_deepspeed_enabled else trainer.get_sp_size(),
    }
    if kind := next((kind for kind, size in sizes.items() if size > 1), None):
        return f"{kind} parallelism is in use"
    if trainer.args.device.type != "xla":
        return None
    return "XLA compiles for fixed shapes"


def _users_objective(contract: Contract, steps_in_backward: bool) -> str | None:
    trainer = contract.trainer
    if contract.masks_padding():
        return f"{contract.name} has a loss of its own, so the micro-batches stay as they are"
    if name := next((name for name in compat.OBJECTIVE_METHODS if contract.overrides(name)), None):
        return f"`{name}` is overridden, so the batches and the scaling stay as they are"
    if contract.has_custom_loss():
        return "a custom loss is given, so the batches and the scaling stay as they are"
    if steps_in_backward:
        return "this optimizer steps during backward"
    if not is_causal_lm(trainer.model):
        return "the model is not a causal LM"
    if trainer.get_sp_size() > 1:
        return SPLIT_SEQUENCES
    return None


@dataclass(frozen=True)
class Run:
    context: RunContext
    contract: Contract
    savings: Savings
    planner: Planner
    known: Knowledge
    evidence: Evidence
    notices: Notices

    def status(self) -> Status:
        policy = self.savings.policy
        rows = self.savings.status() | self.planner.status(policy.record.counts) | self.evidence.status()
        rows |= balance.status(self.context, policy.record.counts)
        if why := self.known.why_trainer_differs():
            row = rows[policy.regroup.name]
            note = f"{self.context.stock_trainer}'s gradient differs from this one, as {why}"
            rows[policy.regroup.name] = replace(row, reason=f"{row.reason}. {note}")
        return Status(rows, policy.record.counts)


def start_run(trainer: Trainer, context: RunContext, why_no_savings: str = "") -> Run:
    """This runs no model."""
    contract, model, notices = contract_of(trainer), trainer.model, Notices()

    def savings_of(model: nn.Module, context: RunContext) -> ModelSavings:
        savings = ModelSavings(model, context, contract.own_savings())
        if why_no_savings:
            savings.switch_off([saving.name for saving in savings.all], why_no_savings)
        return savings

    savings = Savings(model, context, savings_of)
    planner = Planner(model, savings.policy.remedies, context, notices)
    subject = Subject(model, trainer.model_wrapped if context.sharding else model, contract.objective(), context)
    known = Knowledge(subject, savings, planner, notices)
    return Run(context, contract, savings, planner, known, Evidence(known, contract.other_models), notices)


class Meter:
    def __init__(self) -> None:
        self.tokens = self.logged_tokens = 0.0
        self.start = self.logged_at = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            pause = time.perf_counter() - began
            self.start, self.logged_at = self.start + pause, self.logged_at + pause

    def fields(self, device: torch.device, whole_run: bool) -> dict[str, float]:
        """The rate is that since the last log, or that of the whole run."""
        now = time.perf_counter()
        tokens, since = (self.tokens, self.start) if whole_run else (self.tokens - self.logged_tokens, self.logged_at)
        self.logged_tokens, self.logged_at = self.tokens, now
        fields = {"peak_memory_mib": round(peak_bytes(device) / 2**20, 1)}
        if self.tokens:  # a loss without labels per token has none to count
            fields["supervised_tokens_per_second"] = round(tokens / (now - since), 2)
        return fields
