"""Every private name of another library that this package uses, and every difference between supported versions.

`tests/test_compat.py` looks each name up in the installed libraries, so a release that drops one fails a test
that names it. Overriding a library's method, as the mixin does, happens where the class is defined.
"""

import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree

# DeepSpeed: what ZeRO-3 counts on each module while it runs

ZERO_COUNTERS = "ds_grads_remaining", "applied_pre_backward_ref_cnt"

# torch: modules

own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
PARAMETERS = "_parameters"
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
unsaved_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
forward_hooks: Callable[[nn.Module], tuple[dict[int, Any], ...]] = attrgetter("_forward_pre_hooks", "_forward_hooks")
backward_hooks: Callable[[nn.Module], tuple[dict[int, Any], ...]] = attrgetter("_backward_pre_hooks", "_backward_hooks")


def move_own_tensors(module: nn.Module, device: torch.device) -> None:
    """`module.to(device)`, without its children."""
    module._apply(lambda tensor: tensor.to(device), recurse=False)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or type(module).__name__ == "OptimizedModule"


# torch: tensors, autograd and dispatch

version: Callable[[Tensor], int] = attrgetter("_version")
tensor_hooks: Callable[[Tensor], Any] = attrgetter("_backward_hooks")
TENSOR_METADATA = frozenset({"_base", "_is_view", "_version", "_backward_hooks"})
tree_flatten, tree_leaves, tree_map_only = _pytree.tree_flatten, _pytree.tree_leaves, _pytree.tree_map_only
DispatchMode = _python_dispatch.TorchDispatchMode
without_subclasses = torch._C.DisableTorchFunctionSubclass
storageless: Callable[..., Any] = Tensor._make_wrapper_subclass
to_copy = torch.ops.aten._to_copy.default
parse_to: Callable[..., Any] = torch._C._nn._parse_to


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def function_of(node: object) -> Any:
    """The `autograd.Function` behind a node of the graph, or the node itself if it is one of torch's."""
    return getattr(node, "_forward_cls", node)


def run_first_in_backward(tensor: Tensor) -> None:
    """Have autograd run the tensor's node as soon as it is ready, rather than in the order of the forward pass."""
    node: Any = tensor.grad_fn
    if node is not None:
        node._set_sequence_nr(1 << 62)


next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
number_of: Callable[[object], int] = methodcaller("_sequence_nr")


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the backward pass that is running has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def targets_of_mean(nll_node: Any) -> Tensor | None:
    """The number of targets of an `nll_loss` node that takes an unweighted mean."""
    is_mean = nll_node._saved_reduction == 1 and nll_node._saved_weight is None
    return nll_node._saved_total_weight if is_mean else None


def assert_without_waiting(condition: Tensor, message: str) -> None:
    if condition.device.type != "mps":  # retired with torch 2.12: MPS has the operator from 2.13
        torch._assert_async(condition, message)


def any_not_finite(tensors: list[Tensor]) -> bool:
    """One pass over tensors of one device and dtype, by the loss scaler's own operator."""
    found = tensors[0].new_zeros(1, dtype=torch.float32)
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, torch.ones_like(found))
    return bool(found)


def suspended(mode: object) -> AbstractContextManager[Any]:
    """Take a dispatch mode off the stack for a while, if it is the innermost one."""
    is_innermost = _python_dispatch._get_current_dispatch_mode() is mode
    return _python_dispatch._pop_mode_temporarily() if is_innermost else nullcontext()


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator changes in place."""
    if not operator._schema.is_mutable:
        return []
    schema = operator._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    return [given.get(each.name) for each in schema if each.alias_info is not None and each.alias_info.is_write]


def is_fake(tensor: object) -> bool:
    return type(tensor).__name__ == "FakeTensor"


@contextmanager
def fake_tensors() -> Iterator[None]:
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode(allow_non_fake_inputs=True), _AnyGroupedMatmul():
        yield


class _AnyGroupedMatmul(DispatchMode):
    """torch's fake kernel takes only bf16, where the real ones take any dtype."""

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:
        if func.overloadpacket is torch.ops.aten._grouped_mm:
            return args[0].new_empty(args[0].shape[0], args[1].shape[-1])
        return func(*args, **(kwargs or {}))


# torch: kernels

flash_forward, flash_backward = torch.ops.aten._flash_attention_forward, torch.ops.aten._flash_attention_backward
efficient_forward = torch.ops.aten._efficient_attention_forward
efficient_backward = torch.ops.aten._efficient_attention_backward
cpu_attention_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def cpu_has_instructions_for(dtype: torch.dtype) -> bool:
    return torch.cpu._is_avx512_bf16_supported() if dtype == torch.bfloat16 else torch.cpu._is_amx_fp16_supported()


LOADER_START = "_get_iterator"  # the method with which a DataLoader begins a pass


def restart_loader(iterator: Any, *args: object, **kwargs: object) -> None:
    iterator._reset(*args, **kwargs)


# transformers

ATTENTION_NAME = "_attn_implementation_internal"  # where a config keeps the name of its attention function
EXPERTS_NAME = "_experts_implementation_internal"
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
KERNELS_SWITCH = "_use_kernels"


def attention_name(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def experts_name(config: Any) -> str | None:
    return config._experts_implementation


def is_expert_parallel(experts: nn.Module) -> bool:
    return vars(experts).get("_is_expert_parallel", False)


FILL_METHOD = "_load_pretrained_model"  # with which `from_pretrained` puts the weights into an empty model
WEIGHT_CONVERSIONS = "_weight_conversions"  # that loading has used, and saving reverses
weight_conversions: Callable[[nn.Module], list[object]] = attrgetter(WEIGHT_CONVERSIONS)


def keys_not_saved(model: Any) -> Collection[str]:
    return model._keys_to_ignore_on_save or ()


def kept_in_fp32(model: Any, dtype: torch.dtype) -> list[str]:
    """Patterns for the names of the weights that stay in fp32 when the model is loaded in `dtype`."""
    return list(model._get_dtype_plan(dtype))


def is_remote_code(model: Any) -> bool:
    return model._auto_class is not None


def marked_as_loaded(weight: Any) -> Any:
    """`from_pretrained` initialises every weight that lacks this mark."""
    weight._is_hf_initialized = True
    return weight


gate_of: Callable[[nn.Module], Callable[[Tensor], Tensor]] = attrgetter("_apply_gate")
post_expert_norm_of: Callable[[nn.Module], Callable[[Tensor, Tensor], Tensor]] = attrgetter("_apply_post_expert_norm")


def process_wide(registry: Any) -> MutableMapping[str, Any]:
    """The entries that all instances of one of transformers' function registries share."""
    return registry._global_mapping


def checkpointing_flag(args: Any) -> str:
    """The name of the switch in `TrainingArguments`. Retired with transformers 5.17, which has only the old one."""
    return "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"


def counts_shifted_labels(trainer: Any) -> bool:
    return trainer._loss_shifts_labels


# Overriding any of these can change the loss, or else the batches and their count.
LOSS_METHODS = ("compute_loss", "training_step", "_prepare_inputs")
OBJECTIVE_METHODS = (*LOSS_METHODS, "get_batch_samples", "_get_num_items_in_batch")
RUN_FOLDER, PUSH_CHECKPOINT = "_get_output_dir", "_push_from_checkpoint"
PREPARE_INPUTS = "_prepare_inputs"


def save_checkpoint(trainer: Any) -> str:
    """As Trainer's loop saves one. Gives its folder."""
    trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
    return os.path.join(trainer._get_output_dir(trainer._trial), f"checkpoint-{trainer.state.global_step}")


# transformers' hub kernels, which the `kernels` library installs

KERNELS_DEVICE = "_kernels_device"  # for which a model that was loaded with a device_map picks its kernels
KERNEL_REPOSITORY = "_kernel_repo"  # the mark on a module whose forward is a kernel


def kernel_functions(module: nn.Module) -> dict[str, nn.Module]:
    """The module's own wrappers, by name, of the functions that a kernel may replace, such as the rotary embedding."""
    return vars(module).get("_kernel_funcs") or {}


def default_kernels() -> dict[str, Any]:
    from transformers.integrations import hub_kernels

    return hub_kernels.get_kernel_mapping_transformers() if hub_kernels.is_kernels_available() else {}


def loaded_kernel(repository: object) -> type[nn.Module] | None:
    """The layer that has been loaded from this repository. Asking the repository itself would download it."""
    from kernels import LayerRepository

    return sys.modules[LayerRepository.__module__]._CACHED_LAYER.get(repository)


# accelerate

DEVICE_HOOK, HOOKED_FORWARD = "_hf_hook", "_old_forward"
prepared_loaders: Callable[[Any], list[Any]] = attrgetter("_dataloaders")


def set_sync_gradients(gradient_state: Any, value: bool) -> None:
    gradient_state._set_sync_gradients(value)


# TRL, PEFT, bitsandbytes and datasets


def trl_metrics(trainer: object) -> dict[str, Any]:
    """For each mode, the values that each metric has had since the last log. Some experimental trainers have none."""
    return getattr(trainer, "_metrics", {})


TRL_STEP_SECONDS = "_current_train_step_time"
TRL_TOKEN_COUNT = "_total_train_tokens"
# All that a step of one of TRL's trainers changes on it, apart from its metrics.
TRL_STEP_STATE = "_step", TRL_TOKEN_COUNT, "_entropy_window_stats", "_last_world_entropy", "entropy_coef"
TRL_SAMPLING = "_generate_single_turn"


def trl_head_settings(forward: Any) -> dict[str, Any]:
    """The variables that TRL's fused head has closed over, looked for through any wrappers; empty if there are none."""
    while forward is not None:
        function = getattr(forward, "__func__", forward)
        if getattr(getattr(function, "__code__", None), "co_name", None) == "_fused_forward":
            return dict(inspect.getclosurevars(function).nonlocals)
        forward = getattr(function, "__wrapped__", None)
    return {}


def register_lora_layer(config: Any, base: type, layer: type) -> None:
    config._register_custom_module({base: layer})


def unpack_4bit(data: Tensor, state: Any) -> tuple[Tensor, Any]:
    return sys.modules["bitsandbytes.functional"]._convert_weight_packed_for_cpu_inverse(data, state)


def is_read_from_tables(stream: object) -> bool:
    """Whether a stream of `datasets` comes from Arrow tables or files, and so can start again."""
    source = getattr(stream, "_ex_iterable", None)
    while hasattr(source, "ex_iterable"):
        source = source.ex_iterable  # type: ignore[union-attr]
    return type(source).__name__.endswith("ArrowExamplesIterable")
