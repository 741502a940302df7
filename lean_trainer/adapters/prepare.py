"""Dtypes and trainable flags for LoRA, QLoRA and full fine-tuning, without casting the frozen base to fp32."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from .. import compat
from ..modules.parts import find_head, input_embeddings, is_quantised, keep_4bit_trainable
from ..modules.sharding import sharding_of
from ..ops.tensors import autocast_dtype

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
        trained = _freeze_base(model)
    else:
        trained = _choose_trainable(model, norms, train_norms, train_embeddings, train_head)
    keep_4bit_trainable(model)

    dtypes = dict.fromkeys(trained, trainable_dtype) | dict.fromkeys(
        _weights(norms if fp32_norms else []), torch.float32
    )
    for parameter, dtype in dtypes.items():
        if dtype is not None and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)  # the same object, so ties hold
    _bridge_dtypes(model)
    return model


def _weights(modules: Iterable[Any]) -> set[nn.Parameter]:
    return {parameter for module in modules if isinstance(module, nn.Module) for parameter in module.parameters()}


def _is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower() and all(p.ndim == 1 for p in module.parameters())


def adapter_weights(model: nn.Module) -> set[nn.Parameter]:
    """PEFT's layers list the attributes that hold their adapters."""
    paths = [(m, path) for m in model.modules() for path in getattr(type(m), "adapter_layer_names", ())]
    return _weights(
        [compat.own_children(model).get("prompt_encoder"), *(attrgetter(path)(module) for module, path in paths)]
    )


def _freeze_base(model: nn.Module) -> set[nn.Parameter]:
    """Returns the adapters' weights that train. Their flags are PEFT's, as are those of biases that it trains."""
    configs = (getattr(model, "peft_config", None) or {}).values()
    biases = any(getattr(config, "bias", "none") != "none" for config in configs)
    adapters = adapter_weights(model)
    for name, parameter in model.named_parameters():
        if parameter not in adapters and not (biases and name.endswith("bias") and "original_module" not in name):
            parameter.requires_grad_(False)
    return {parameter for parameter in adapters if parameter.requires_grad}


def _choose_trainable(
    model: nn.Module, norms: list[nn.Module], train_norms: bool | None, embeddings: bool | None, head: bool | None
) -> set[nn.Parameter]:
    first, last = _weights([input_embeddings(model)]), _weights([find_head(model)])
    if first & last and {embeddings, head} == {True, False}:
        raise ValueError("The embeddings and head are one tied weight; give train_embeddings and train_head one value.")
    for group, train in ((_weights(norms), train_norms), (first, embeddings), (last, head)):
        if train is not None:
            for parameter in group:
                parameter.requires_grad_(bool(train))
    return {parameter for parameter in model.parameters() if parameter.requires_grad}


def _bridge_dtypes(model: nn.Module) -> None:
    """Let norms, embeddings, head and `modules_to_save` differ in dtype from the body, also outside autocast."""
    ends = [input_embeddings(model), find_head(model)]
    copies = [copy for name, m in model.named_modules() if name.endswith(".modules_to_save") for copy in m.children()]
    parts = [
        *filter(_is_norm, model.modules()),
        *copies,
        *(m for m in ends if m is not None and not compat.own_children(m)),
    ]
    base = set(model.parameters()) - adapter_weights(model)
    floats = [p for p in model.parameters() if p in base and p.ndim >= 2 and not is_quantised(p)]
    own = _weights(parts)
    body = next((p.dtype for p in floats if p not in own), floats[0].dtype if floats else None)
    for module in dict.fromkeys(parts):
        for hooks in compat.forward_hooks(module):  # those of an earlier call
            for key in [key for key, hook in hooks.items() if isinstance(hook, _Cast)]:
                del hooks[key]
        weight = next(module.parameters(), None)
        if body is not None and weight is not None and not is_quantised(weight) and weight.dtype != body:
            module.register_forward_pre_hook(_Cast(weight.dtype))
            module.register_forward_hook(_Cast(body))


@dataclass(frozen=True)
class _Cast:
    """A hook that casts a module's first input, or its output. Under autocast a linear layer needs neither."""

    dtype: torch.dtype

    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: object = None) -> Any:
        x = output if output is not None else next(iter(args), None)
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return None
        if isinstance(module, nn.Linear) and autocast_dtype(x.device):
            return None
        if output is not None:
            return x.to(self.dtype)
        return (x.to(self.dtype), *args[1:])


def widen_for_the_scaler(model: nn.Module) -> None:
    halves = [p for p in model.parameters() if p.requires_grad and p.dtype == torch.float16]
    for parameter in halves:
        parameter.data = parameter.data.float()
    if halves:
        _bridge_dtypes(model)
        warnings.warn(
            f"{len(halves)} trainable fp16 weights were cast to fp32: a gradient scaler cannot step fp16 weights.",
            stacklevel=2,
        )


def mend_precision(model: nn.Module, accelerator: Accelerator) -> None:
    """Before training: a gradient scaler refuses fp16 gradients, and bf16 is only emulated on older cards."""
    if accelerator.scaler is not None:
        widen_for_the_scaler(model)
    uses_bf16 = accelerator.mixed_precision == "bf16" or any(p.dtype == torch.bfloat16 for p in model.parameters())
    if uses_bf16 and accelerator.device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        warnings.warn(
            "This GPU has no bf16 arithmetic, so training will be several times slower than it could be. "
            "Load the model with dtype=torch.float16, and set fp16=True, bf16=False.",
            stacklevel=2,
        )


def adapters_of(model: nn.Module) -> dict[str, Any]:
    """The configs of its adapters, by name."""
    return getattr(model, "peft_config", None) or {}


def unsaved_weights(model: nn.Module) -> dict[str, Tensor]:
    """The weights that train beside an adapter, and that PEFT does not save."""
    adapters = list(adapters_of(model))
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    suspects = [name for name in trained if adapters and not set(name.split(".")) & set(adapters)]
    if not suspects or not hasattr(model, "get_base_model") or sharding_of(model):
        return {}
    from peft import get_peft_model_state_dict

    tensors = [each for name in adapters for each in get_peft_model_state_dict(model, adapter_name=name).values()]
    saved = {tensor.data_ptr() for tensor in tensors}
    return {name: trained[name] for name in suspects if trained[name].data_ptr() not in saved}


def describe_unsaved(names: list[str]) -> str:
    return (
        f"{len(names):,} weights outside the adapter train, such as {names[0]}, but checkpoints hold only the adapter "
        "and would leave them out. Name their modules in the adapter's modules_to_save, in place of unfreezing them."
    )
