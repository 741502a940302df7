"""Before a run: keeping off the device what the budget cannot hold, whatever the batches turn out to be."""

import torch
from torch import nn

from ..adapters.prepare import widen_for_the_scaler
from ..config import format_bytes
from ..core import RunContext
from ..modules.forwards import is_offloaded
from ..modules.parts import is_4bit, streamer_of
from ..utils import system
from ..utils.distributed import world_size
from ..utils.system import MappedFiles
from .footprint import DEVICE_RESERVE, budget_of, footprint
from .handover import parts_of
from .tiers import Tiers

_ROOM_FOR_THE_CHECKS = 96 << 20


def place(model: nn.Module, context: RunContext) -> None:
    """Before the model goes to its device."""
    is_absent = any(each.is_meta and each.requires_grad for each in model.parameters())
    if is_absent and any(map(is_offloaded, model.modules())):
        raise ValueError(
            "This model's device_map offloads weights that train, which accelerate cannot do. Load it without a "
            "device_map, with load_model or from_pretrained: LeanTrainer streams the weights that do not fit."
        )
    if streamer_of(model) is not None and context.weights_stay:
        raise ValueError(f"This model's weights are streamed, and must not be: {context.weights_stay}. Load it again.")
    if context.engine or context.sharding or getattr(model, "hf_device_map", None):
        return
    tiers, budget = Tiers(model, context), budget_of(context)
    if context.autocast == torch.float16 and 2 * footprint(model, context.optimizer).total > budget:
        widen_for_the_scaler(model)  # now, as what leaves the device depends on it
    if _make_fit(tiers):
        if world_size() > 1 and streamer_of(model) is None and any(map(is_4bit, model.modules())):
            model.to(context.device)  # `load_model` has left it on the host, and Trainer moves no 4-bit model
        return
    if context.weights_stay:
        raise ValueError(
            f"The weights do not fit in {format_bytes(budget)}, and cannot be streamed: {context.weights_stay}. "
            "Generate without vLLM, raise memory_budget, or load the model in 4 bits."
        )
    weights = tiers.resident().weights
    if system.has_own_allocator(context.device) and weights > system.capacity(context.device):
        raise ValueError(
            f"The weights take {format_bytes(weights)}, more than the device has, and cannot be streamed: "
            f"{tiers.why_weights_stay()}. Train LoRA adapters on a model that load_model has loaded in 4 bits."
        )


def place_optimizer(model: nn.Module, context: RunContext) -> None:
    """Before the optimizer steps or any state is loaded into it. It was not known when the model was placed."""
    parking = context.parking
    if why := parking.obstacle():
        if (streamer := streamer_of(model)) is not None and streamer.trained_bytes:
            raise ValueError(
                f"The weights that train do not fit in {format_bytes(budget_of(context))}, and cannot leave the device "
                f"with this optimizer: {why}. Use another, such as AdamW, or raise memory_budget."
            )
        parking.holds_state = parking.holds_gradients = False
    parking.gather_state()


def _make_fit(tiers: Tiers) -> bool:
    """False if the budget still cannot hold what stays on the device."""
    model, context = tiers.model, tiers.context
    budget = budget_of(context)
    most = _ROOM_FOR_THE_CHECKS + (system.resident_bytes() if context.device.type == "cpu" else DEVICE_RESERVE)
    whole = footprint(model, context.optimizer)
    buckets = whole.gradients if world_size() > 1 else 0  # DDP's copy of the gradients that stay on the device
    if whole.total + buckets + most <= budget:
        return True
    available = budget - _beside_the_model(model, context.device)

    def fits() -> bool:
        return tiers.resident().total + (0 if tiers.parking.holds_gradients else buckets) <= available

    while not fits() and tiers.move_more(available):
        pass
    tiers.arrange(available)
    return fits()


def _beside_the_model(model: nn.Module, device: torch.device) -> int:
    """What is held besides. On a CPU the weights are in the resident size only as far as they have been read."""
    if device.type != "cpu":
        return DEVICE_RESERVE + _ROOM_FOR_THE_CHECKS
    mapped, unmapped = MappedFiles(), 0
    for part in (part for weight in model.parameters() for part in parts_of(weight)):
        pages = mapped.pages_of(part)
        if pages is None or pages.is_changed():
            unmapped += part.nbytes
        else:
            pages.drop()
    system.trim_heap()
    return max(0, system.resident_bytes() - unmapped) + _ROOM_FOR_THE_CHECKS
