"""What can be read off a model without running it.

Quantised layers
    What the package knows about bitsandbytes, torchao and HQQ layers. None of them is imported unless it is in use.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import ModelOutput

from .. import compat
from ..core import RunContext
from ..ops.tensors import autocast_dtype
from ..utils.nf4 import NF4Stack
from ..utils.patch import swap
from .forwards import own_forward
from .sharding import has_packed_weights, loading_option, sharding_of, unsharded

# Weight-only torchao formats: those that also quantise their input are not a matmul with a dense weight.
_TORCHAO_WEIGHTS = ("Int8Tensor", "IntxUnpackedToInt8Tensor")
STREAMED = "lean_trainer_weights"  # of each decoder layer
ENDS = "lean_trainer_ends"  # of each module whose call may read streamed embeddings or a streamed head


def without_peft(model: Any) -> Any:
    if not hasattr(model, "get_base_model"):
        return model
    return model.get_base_model()


def own_class(module: nn.Module) -> Any:
    """The module's class, without the subclass that FSDP makes."""
    return next(each for each in type(module).__mro__ if not each.__name__.startswith("FSDP"))


def find_head(model: nn.Module) -> nn.Module | None:
    """The module that makes the logits: the active copy, where PEFT keeps the head in `modules_to_save`."""
    getter = getattr(model, "get_output_embeddings", None)
    head: Any = (getter() if getter else None) or getattr(model, "lm_head", None)
    copies = getattr(head, "modules_to_save", None)
    if isinstance(copies, nn.ModuleDict) and not head.disable_adapters:
        head = next((copies[name] for name in head.active_adapters if name in copies), head)
    if isinstance(head, nn.Module):
        return head
    return None


def find_backbone(model: nn.Module) -> nn.Module | None:
    """The decoder that turns token ids or their embeddings into hidden states. Of a VLM, its language model."""
    outermost = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if outermost is None or outermost.config.is_encoder_decoder:
        return None
    backbone = outermost.get_decoder()
    while find_head(backbone) is not None and backbone is not getattr(backbone, "base_model", backbone):
        backbone = backbone.base_model
    takes = inspect.signature(type(backbone).forward).parameters
    if find_head(backbone) is None and {"input_ids", "attention_mask"} <= takes.keys():
        return backbone
    return None


def lora_layers(model: nn.Module) -> list[Any]:
    peft = sys.modules.get("peft.tuners.lora.layer")
    return [module for module in model.modules() if peft and isinstance(module, peft.LoraLayer)]


def is_experts(module: nn.Module) -> bool:
    """Whether it uses transformers' experts interface, which sets these flags."""
    return {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys()


def expert_modules(model: nn.Module) -> list[Any]:
    return list(filter(is_experts, model.modules()))


def stack_names(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def stack_of(experts: nn.Module, name: str) -> Any:
    """None while a parametrisation stands in its place. A 4-bit stack that FSDP shards is a buffer."""
    return compat.own_parameters(experts).get(name, compat.own_buffers(experts).get(name))


def is_causal_lm(model: nn.Module) -> bool:
    """Whether it has a language-model head, and is neither an encoder-decoder nor a masked LM."""
    model = without_peft(model)
    if find_head(model) is None or getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    names = {kind.__name__ for kind in type(model).__mro__}
    if names & set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()):
        return True
    return not names & set(MODEL_FOR_MASKED_LM_MAPPING_NAMES.values()) and not type(model).__name__.endswith("Training")


def text_config(model: nn.Module) -> Any:
    """The language model's config; None for a model that has none."""
    model = without_peft(model)
    if not isinstance(model, PreTrainedModel):
        return None
    return model.config.get_text_config()


def configs(model: nn.Module) -> Iterator[Any]:
    """Each config object that a module of this model reads."""
    found = {id(config): config for module in model.modules() if (config := vars(module).get("config")) is not None}
    return (config for config in found.values() if compat.attention_name(config))


def input_embeddings(model: Any) -> Any:
    try:
        return model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)


def input_vocab(model: nn.Module) -> int | None:
    size = getattr(text_config(model), "vocab_size", None)
    return size or getattr(input_embeddings(model), "num_embeddings", None)


def feeds_prefix_through_cache(model: nn.Module) -> bool:
    """Prefix tuning reaches the layers in the key-value cache, which a checkpointed layer drops."""
    kind = getattr(getattr(model, "active_peft_config", None), "peft_type", None)
    return kind in ("PREFIX_TUNING", "CARTRIDGE")


def logits_of(outputs: ModelOutput, has_loss: bool) -> Tensor:
    if isinstance(outputs, dict):
        return outputs["logits"]
    if not isinstance(outputs, tuple | list):
        return outputs
    return outputs[int(has_loss)]


def loss_of(outputs: ModelOutput) -> Tensor:
    if isinstance(outputs, dict):
        return outputs["loss"]
    return outputs[0]


def placeholder_tokens(model: nn.Module) -> set[int]:
    """The ids that stand for an image, a video or audio in a multimodal model's input."""
    config = getattr(without_peft(model), "config", None)
    names = (f"{kind}_token_{suffix}" for kind in ("image", "video", "audio") for suffix in ("id", "index"))
    return {token for name in names if isinstance(token := getattr(config, name, None), int)}


def _is(module: nn.Module, library: str, name: str) -> bool:
    return library in sys.modules and type(module) is getattr(sys.modules[library], name)


def is_4bit(module: nn.Module) -> bool:
    return _is(module, "bitsandbytes.nn", "Linear4bit")


def quant_state(layer: Any) -> Any:
    """How a 4-bit layer is quantised. A sharded weight does not carry that itself."""
    return getattr(layer.weight, "quant_state", None) or layer.quant_state


def is_hqq(module: nn.Module) -> bool:
    return _is(module, "hqq.core.quantize", "HQQLinear")


def _is_torchao(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and type(module.weight).__module__.startswith("torchao.")


def is_quantised(parameter: Tensor) -> bool:
    is_of_a_library = type(parameter).__module__.startswith(("bitsandbytes.", "torchao."))
    return not parameter.is_floating_point() or is_of_a_library or isinstance(parameter, NF4Stack)


def dequantiser(module: Any, forward: Callable[..., Any] | None = None) -> Callable[[], Tensor] | None:
    """A function giving the dense weight for which the module is `F.linear`, or None if there is no such weight."""
    if getattr(forward or own_forward(module), "__func__", None) is not type(module).forward:
        return None
    if is_4bit(module):
        state = quant_state(module)
        if state is None or getattr(state, "packing_format_for_cpu", False):
            return None
        return lambda: sys.modules["bitsandbytes.functional"].dequantize_4bit(module.weight.data, state)
    if _is(module, "bitsandbytes.nn", "Linear8bitLt"):
        # In evaluation, and always on CUDA, it quantises its input too.
        if module.training and module.weight.device.type in ("cpu", "xpu"):
            return dense_weight(module)
        return None
    if is_hqq(module):
        return module.dequantize
    if _is_torchao(module) and type(module) is nn.Linear and type(module.weight).__name__ in _TORCHAO_WEIGHTS:
        weight: Any = module.weight
        activations = getattr(weight, "act_quant_kwargs", None) or getattr(weight, "activation_quantization", None)
        if activations or getattr(weight, "act_pre_scale", None) is not None:
            return None
        return weight.dequantize
    return None


def dense_weight(module: Any) -> Callable[[], Tensor] | None:
    """`dequantiser` for export, where it does not matter how the layer's own forward rounds its input."""
    if _is(module, "bitsandbytes.nn", "Linear8bitLt"):
        scales = module.state.SCB if module.weight.SCB is None else module.weight.SCB
        if scales is None:
            return None
        return lambda: module.weight.data * (scales[:, None] / 127)
    return dequantiser(module)


def group_size(module: Any) -> int | None:
    """How many adjacent inputs share a scale; None for a dense layer or one with a single scale per output."""
    if is_4bit(module):
        return module.weight.blocksize
    if is_hqq(module):
        if module.meta["axis"] != 1:
            return None
        return module.meta["group_size"]
    if _is_torchao(module):
        size = getattr(module.weight, "block_size", [module.in_features])[-1]
        if size < module.in_features:
            return size
        return None
    return None


def keep_4bit_trainable(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights for inference, and undo it where it has happened.

    On a CPU with avx512_bf16 one forward in eval mode repacks them, and no gradient passes a repacked layer.
    """
    for module in model.modules():
        if is_4bit(module):
            layer: Any = module
            layer.support_avx512bf16_for_cpu = False
            if not hasattr(layer.weight, "quant_state"):  # it is sharded
                continue
            if getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
                weight = layer.weight
                weight.data, weight.quant_state = compat.unpack_4bit(weight.data, weight.quant_state)
            state = layer.weight.quant_state
            if state is not None and state.absmax.ndim == 2:  # its own unpacking leaves the scales transposed
                state.absmax = state.absmax.T.flatten().float()


def streamer_of(model: nn.Module) -> Any:
    """Either all of a model's layers have one, or none has."""
    layer = next((each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)), model)
    return getattr(vars(layer).get(STREAMED), "streamer", None)


def holding(module: nn.Module) -> AbstractContextManager[None]:
    """Have the weights whole and on the device, if this is a decoder layer. Sharded ranks call this together."""
    if (layer := vars(module).get(STREAMED)) is not None:
        return layer.held()
    if isinstance(module, GradientCheckpointingLayer) and (sharding_of(module) or has_packed_weights(module)):
        return unsharded(module)
    return nullcontext()


def holding_layer_of(part: nn.Module, model: nn.Module) -> AbstractContextManager[None]:
    if sharding_of(part) or has_packed_weights(part):
        return unsharded(part)
    if streamer_of(model) is None:
        return nullcontext()
    layers = (each for each in model.modules() if vars(each).get(STREAMED) is not None)
    return holding(next((layer for layer in layers if any(each is part for each in layer.modules())), part))


@contextmanager
def staying_in_place(model: nn.Module) -> Iterator[None]:
    """Trainer and accelerate move a model to their device whenever they prepare it."""
    with nullcontext() if streamer_of(model) is None else swap(model, "to", lambda *args, **kwargs: model):
        yield


def ends_in_slices(model: nn.Module) -> AbstractContextManager[None]:
    """For code that reads a streamed head's weight without calling the model."""
    ends = vars(model).get(ENDS)
    if ends is None:
        return nullcontext()
    return ends.sliced()


def narrowest_dtype(model: torch.nn.Module, device: torch.device, *seen: object) -> torch.dtype:
    """The least precise dtype in which a model computes, given some tensors from one of its forwards."""
    dtypes = [each.dtype for each in (*seen, *model.parameters()) if isinstance(each, torch.Tensor)]
    asked = [vars(module).get("compute_dtype") for module in model.modules()]
    dtypes += filter(None, [autocast_dtype(device), *asked])
    if loading_option(model, "fsdp_mixed_precision"):  # FSDP casts the weights for each call
        dtypes.append(torch.bfloat16)
    if device.type == "cuda" and torch.int8 in dtypes:  # bitsandbytes quantises the activations too
        dtypes.append(torch.float16)
    return min(
        [torch.float32, *(dtype for dtype in dtypes if dtype.is_floating_point)], key=lambda dtype: dtype.itemsize
    )


def precision_of(model: nn.Module, context: RunContext) -> torch.dtype:
    """The least precise dtype in which the run computes."""
    dtypes = context.autocast or torch.float32, narrowest_dtype(model, context.device)
    return min(dtypes, key=lambda dtype: dtype.itemsize)
