"""Around Trainer's own optimizer: a group for the embeddings, a fallback, and checks that say what is wrong."""

import copy
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments

from .. import compat
from ..config import format_bytes
from ..memory.footprint import optimizer_bytes
from ..memory.parking import Parking, is_movable
from ..modules.parts import find_head, input_embeddings
from ..ops.tensors import borrowed_randomness
from ..saving import Decision, Idle
from ..utils.patch import swap
from ..utils.system import MappedFiles, refusal
from .separable import traits_of

FALLBACK = "adamw_torch"
# Optimizers that need another library or a kernel, for a smaller or faster state.
_TRIED_FIRST = ("8bit", "4bit", "paged", "32bit", "apex", "npu", "xla", "adamw_torch_fused")


def create(trainer: Trainer, stock: Callable[[], Any]) -> tuple[Any, Decision]:
    """What `stock` makes from arguments that can run here, and whether the embeddings got a rate of their own."""
    model, args, rate = trainer.model, trainer.args, trainer.lean.embedding_learning_rate
    if trainer.optimizer_cls_and_kwargs is None:
        args = _usable_arguments(args, model, trainer.get_optimizer_cls_and_kwargs)
    with swap(trainer, "args", args):
        created = stock()
    if rate is not None and _split_off_embeddings(created, model, rate):
        decision = Decision(True, f"{rate:g}")
    else:
        decision = Decision(False, Idle("not set") if rate is None else "neither embeddings nor head train")
    if trainer.optimizer_cls_and_kwargs is None and hasattr(created, "bf16_stochastic_round"):  # torchao's
        created.bf16_stochastic_round = True
    if not (trainer.is_deepspeed_enabled or traits_of(created).is_known):  # DeepSpeed keeps fp32 master weights
        _warn_if_updates_round_away(created)
    return created, decision


def _try_a_step(kind: type, options: dict[str, Any], device: torch.device) -> None:
    """On a scratch weight that is large enough to be paged and quantised."""
    with borrowed_randomness(device):
        weight = nn.Parameter(torch.ones(512, 256, device=device))
        weight.grad = torch.ones_like(weight)
        kind([weight], **options).step()


def _usable_arguments(args: TrainingArguments, model: nn.Module, choose: Callable[[Any, Any], tuple[Any, Any]]) -> Any:
    """`args`, or a copy that names AdamW if its optimizer is a variant of AdamW that cannot run here."""
    name = getattr(args.optim, "value", args.optim)
    if not any(word in name for word in _TRIED_FIRST) or "galore" in name:
        return args
    try:
        _try_a_step(*choose(args, model), args.device)
    except Exception as error:  # missing libraries and missing kernels fail in many ways
        problem = f"optim={name!r} cannot run here ({refusal(error)})."
        if "adamw" not in name:
            raise ValueError(f"{problem} Install its library, or use optim={FALLBACK!r}.") from error
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        warnings.warn(
            f"{problem} AdamW is used instead; its state takes "
            f"{format_bytes(optimizer_bytes(FALLBACK, trainable))}, against "
            f"{format_bytes(optimizer_bytes(name, trainable))}.",
            stacklevel=2,
        )
        args = copy.copy(args)
        args.optim = type(args.optim)(FALLBACK)
    return args


def _split_off_embeddings(optimizer: Optimizer, model: nn.Module, rate: float) -> int:
    """Move the trainable embeddings and head to groups of their own, which keep their decay. Returns their number."""
    modules = [module for module in (input_embeddings(model), find_head(model)) if isinstance(module, nn.Module)]
    wanted = {id(p) for module in modules for p in module.parameters() if p.requires_grad}
    count = 0
    for group in list(optimizer.param_groups):
        moved = [p for p in group["params"] if id(p) in wanted]
        if moved:
            group["params"] = [p for p in group["params"] if id(p) not in wanted]
            optimizer.add_param_group(group | {"params": moved, "lr": rate})
            count += len(moved)
    return count


@torch.no_grad()
def _warn_if_updates_round_away(optimizer: Optimizer) -> None:
    """An Adam step is about one learning rate long, and is lost on a bf16 weight over 512 times that.

    An unknown optimizer may make up for that in a way of its own, so the run is not stopped.
    """
    kind = type(optimizer).__name__.lower()
    compensated = getattr(optimizer, "bf16_stochastic_round", False) or any(
        "kahan" in key for key in optimizer.defaults
    )
    if compensated or not ("adam" in kind or "lion" in kind):
        return
    samples: list[Tensor] = []
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if (
                weight.dtype == torch.bfloat16
                and type(weight) is nn.Parameter
                and not weight.is_meta
                and group["lr"] > 0
            ):
                samples.append((weight.flatten()[::997].abs() > 512 * float(group["lr"])).cpu())
    lost = torch.cat(samples).float().mean().item() if samples else 0.0
    if lost > 0.5:
        warnings.warn(
            f"The trainable weights are pure bf16, and at this learning rate about {lost:.0%} of their updates round "
            f"away, unless {type(optimizer).__name__} makes up for that. Use an optimizer of torch or bitsandbytes, "
            "or keep fp32 master weights with prepare_for_training(model).",
            stacklevel=2,
        )


def check_saved_state(optimizer: Optimizer, checkpoint: str) -> None:
    """Refuse a checkpoint from another kind of optimizer or other groups, which would fail later or in silence."""
    path = os.path.join(checkpoint, "optimizer.pt")
    if not os.path.isfile(path):
        return
    saved = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    optimizer = getattr(optimizer, "optimizer", optimizer)
    theirs, ours = (
        [len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)
    )
    problem = f"has parameter groups of sizes {theirs}, and this run has {ours}" if theirs != ours else None
    names = set(next(iter(saved["state"].values()), ())) - {"step"}
    library = type(optimizer).__module__.partition(".")[0]
    needed = {key for key in optimizer.defaults if key in ("betas", "momentum", "alpha", "eps")}
    from_bnb = any("bnb" in name or name == "state1" for name in names)
    if not problem and ((names and from_bnb != (library == "bitsandbytes")) or needed - set(saved["param_groups"][0])):
        problem = f"was written by another kind of optimizer than this run's {type(optimizer).__name__} from {library}"
    if problem:
        raise ValueError(
            f"The optimizer state in {checkpoint} {problem}. Resume with the same `optim`, embedding_learning_rate "
            "and trainable weights, on a machine where that optimizer runs; or load only the weights and start anew."
        )


def load_into_store(optimizer: Any, scheduler: Any, checkpoint: str, parking: Parking) -> None:
    """As Trainer resumes the two, but one large weight's state at a time, each of which then goes to the store."""
    paths = [os.path.join(checkpoint, name) for name in ("optimizer.pt", "scheduler.pt")]
    if not all(map(os.path.isfile, paths)):
        return
    optimizer = getattr(optimizer, "optimizer", optimizer)
    saved = torch.load(paths[0], map_location="cpu", mmap=True, weights_only=True)
    files = MappedFiles().whole_files(each for each in compat.tree_leaves(saved) if type(each) is Tensor)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    large = [number for number, weight in zip(numbers, weights, strict=True) if is_movable(weight)]
    loaded = {}
    for chosen in (saved["state"].keys() - large, *({number} for number in saved["state"].keys() & large)):
        part = copy.deepcopy({number: saved["state"][number] for number in chosen})
        for pages in files:
            pages.drop()
        optimizer.load_state_dict(saved | {"state": part})
        parking.gather_state()
        loaded.update(optimizer.state)
    optimizer.state.update(loaded)
    scheduler.load_state_dict(torch.load(paths[1], weights_only=True))
