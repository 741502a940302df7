"""Dtypes and trainable flags for LoRA, QLoRA and full fine-tuning, without casting the frozen base to fp32."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..loss.heads import find_head
from ..models import input_embeddings
from .quantised import is_quantised, keep_4bit_trainable

Model = TypeVar("Model", bound=nn.Module)


def prepare_for_training(
    model: Model,
    *,
    trainable_dtype: torch.dtype | None = torch.float32,
    fp32_norms: bool = False,
    train_norms: bool | None = None,
    train_embeddings: bool | None = None,
    train_head: bool | None = None,
) -> Model:
    """Set which weights train and in which dtype, in place. A second call with the same arguments changes nothing.

    With adapters, the base is frozen and keeps its dtype, embeddings and head included. A quantised model that has
    no adapters yet is frozen whole, ready for them. Any other model is prepared for full fine-tuning.

    Args:
        trainable_dtype: of the weights that train: fp32 master weights, `torch.bfloat16`, or None to leave them.
        fp32_norms: keep the norms' weights in fp32. Their outputs stay in the activations' dtype.
        train_norms, train_embeddings, train_head: for full fine-tuning; each trains unless it is False.

    Returns:
        The model.
    """
    if trainable_dtype not in (torch.float32, torch.bfloat16, None):
        raise ValueError(f"trainable_dtype is {trainable_dtype!r}; use torch.float32, torch.bfloat16 or None.")
    norms = [module for module in model.modules() if _is_norm(module)]
    if getattr(model, "peft_config", None) or any(map(is_quantised, model.parameters())):
        if train_norms or train_embeddings or train_head:
            raise ValueError("A base under adapters stays frozen. To train a part of it, name it in modules_to_save.")
        _freeze_base(model)
    else:
        _choose_trainable(model, norms, train_norms, train_embeddings, train_head)
    keep_4bit_trainable(model)

    in_fp32 = {id(p) for norm in norms for p in norm.parameters()} if fp32_norms else set()
    for parameter in model.parameters():
        dtype = torch.float32 if id(parameter) in in_fp32 else trainable_dtype if parameter.requires_grad else None
        if dtype is not None and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)  # the same object, so ties hold
    _bridge_dtypes(model, norms)
    return model


def _is_norm(module: nn.Module) -> bool:
    own = list(module.parameters())
    return "norm" in type(module).__name__.lower() and bool(own) and all(p.ndim == 1 for p in own)


def _freeze_base(model: Any) -> None:
    """Adapters' own flags are PEFT's business, and so are the biases that its config asks to train."""
    biases = any(
        getattr(config, "bias", "none") != "none" for config in (getattr(model, "peft_config", None) or {}).values()
    )
    adapters: set[int] = set()
    for module in model.modules():
        names = getattr(module, "adapter_layer_names", ()) if hasattr(type(module), "adapter_layer_names") else ()
        for name in (*names, *(["prompt_encoder"] if "prompt_encoder" in module._modules else [])):
            owner = module
            for part in name.split("."):
                owner = getattr(owner, part, None)
            adapters |= {id(p) for p in owner.parameters()} if isinstance(owner, nn.Module) else set()
    for name, parameter in model.named_parameters():
        if id(parameter) not in adapters and not (biases and name.endswith("bias") and "original_module" not in name):
            parameter.requires_grad_(False)


def _choose_trainable(
    model: nn.Module, norms: list[nn.Module], train_norms: bool | None, embeddings: bool | None, head: bool | None
) -> None:
    def weights(modules: Iterable[Any]) -> set[nn.Parameter]:
        return {p for module in modules if module is not None for p in module.parameters()}

    first, last = weights([input_embeddings(model)]), weights([find_head(model)])
    if first & last and {embeddings, head} == {True, False}:
        raise ValueError(
            "The embeddings and the head are one tied weight; give train_embeddings and train_head one value."
        )
    for group, train in ((weights(norms), train_norms), (first, embeddings), (last, head)):
        for parameter in group if train is not None else ():
            parameter.requires_grad_(bool(train))


def _bridge_dtypes(model: nn.Module, norms: list[nn.Module]) -> None:
    """Let fp32 norms, embeddings and heads work among half-precision activations, also outside autocast."""
    matrices = [p for p in model.parameters() if p.ndim >= 2 and not p.requires_grad and not is_quantised(p)]
    halves = [p.dtype for p in matrices if p.itemsize == 2]
    if not halves and all(p.itemsize != 2 or is_quantised(p) for p in model.parameters()):
        return
    trained = [p for p in model.parameters() if p.requires_grad]
    full = not getattr(model, "peft_config", None) and bool(trained)
    body = [p.dtype for p in trained if p.ndim >= 2] if full else halves or [p.dtype for p in trained]
    activations = max(set(body), key=body.count, default=None)
    wrapped = {inner for module in model.modules() for name in getattr(type(module), "adapter_layer_names", ())
               if name != "modules_to_save" and isinstance(owner := getattr(module, name, None), nn.Module)
               for inner in owner.modules()}  # fmt: skip
    for module in model.modules():
        weight = module._parameters.get("weight")
        simple = module in norms or isinstance(module, nn.Linear | nn.Embedding)
        if not simple or module in wrapped or weight is None or is_quantised(weight) or activations is None:
            continue
        if weight.dtype != activations and not any(
            isinstance(hook, _CastOutput) for hook in module._forward_hooks.values()
        ):
            module.register_forward_pre_hook(_cast_input)
            module.register_forward_hook(_CastOutput(activations))


def _cast_input(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not args or not args[0].is_floating_point():
        return None
    if isinstance(module, nn.Linear) and torch.is_autocast_enabled(args[0].device.type):
        return None
    return args[0].to(module.weight.dtype), *args[1:]


class _CastOutput:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        wider = isinstance(output, Tensor) and output.dtype != self.dtype
        autocast = isinstance(module, nn.Linear) and torch.is_autocast_enabled(output.device.type)
        return output.to(self.dtype) if wider and not autocast else None


def mend_precision(model: nn.Module, accelerator: Any) -> None:
    """Before training: a gradient scaler refuses fp16 gradients, and bf16 is only emulated on older cards."""
    if accelerator.scaler is not None:
        halves = [p for p in model.parameters() if p.requires_grad and p.dtype == torch.float16]
        for parameter in halves:
            parameter.data = parameter.data.float()
        if halves:
            _bridge_dtypes(model, [module for module in model.modules() if _is_norm(module)])
            warnings.warn(
                f"{len(halves)} trainable fp16 weights were cast to fp32: a gradient scaler cannot step fp16 weights.",
                stacklevel=2,
            )
    uses_bf16 = accelerator.mixed_precision == "bf16" or any(p.dtype == torch.bfloat16 for p in model.parameters())
    if uses_bf16 and accelerator.device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        warnings.warn(
            "This GPU has no bf16 arithmetic, so training will be several times slower than it could be. "
            "Load the model with dtype=torch.float16, and set fp16=True, bf16=False.",
            stacklevel=2,
        )
