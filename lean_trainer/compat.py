"""Every private name of another library that this package uses, and every difference between supported versions.

Nothing private is looked up at import. `NAMES` says where each name lives and what goes without it, so a release that
drops one costs that much, with a warning. A name that is only written, or read with a default, needs no entry: without
it a probe fails, or nothing is found. Overriding a library's method happens where the class is defined.
"""

import functools
import importlib
import inspect
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

# What needs a name, beside the savings, which go by their names in LeanConfig.
EVERYTHING = "any saving or check"
CHECKPOINTS = "whole and checked checkpoints"
LOADING, EXPORTING, ESTIMATING = "load_model's own way of loading", "save_merged", "estimate_memory"
CPU_ATTENTION, GPU_ATTENTION, CPU_TUNING = "its CPU attention", "variable-length attention", "its tuning for CPUs"
LAYOUTS, KEPT_PREFIXES = "packing", "keeping prefixes between micro-batches"
PARKING = "offload_optimizer"
_CONVERTING = CHECKPOINTS, LOADING, EXPORTING

# A path `module:a.b` binds that object. One that ends in `~name` stands for an attribute that this class sets or
# reads on its instances, and binds a getter of it.
NAMES: dict[str, tuple[str, ...]] = {
    "own_parameters": ("torch.nn:Module~_parameters", EVERYTHING),
    "own_buffers": ("torch.nn:Module~_buffers", EVERYTHING),
    "own_children": ("torch.nn:Module~_modules", EVERYTHING),
    "unsaved_buffers": ("torch.nn:Module~_non_persistent_buffers_set", EXPORTING),
    "pre_hooks": ("torch.nn:Module~_forward_pre_hooks", EVERYTHING),
    "post_hooks": ("torch.nn:Module~_forward_hooks", EVERYTHING),
    "backward_pre_hooks": ("torch.nn:Module~_backward_pre_hooks", EVERYTHING),
    "backward_post_hooks": ("torch.nn:Module~_backward_hooks", EVERYTHING),
    "apply_to_tensors": ("torch.nn:Module._apply", "stream_weights"),
    "version": ("torch:Tensor._version.__get__", EVERYTHING),
    "view_base": ("torch:Tensor._base.__get__", EVERYTHING),
    "tensor_hooks": ("torch:Tensor._backward_hooks.__get__", "fused_loss", KEPT_PREFIXES),
    "gradient_hooks": ("torch:Tensor._post_accumulate_grad_hooks.__get__", KEPT_PREFIXES),
    "storageless": ("torch:Tensor._make_wrapper_subclass", "fused_loss", "stream_weights", PARKING, LOADING),
    "tree_flatten": ("torch.utils._pytree:tree_flatten", EVERYTHING),
    "tree_leaves": ("torch.utils._pytree:tree_leaves", EVERYTHING),
    "tree_map_only": ("torch.utils._pytree:tree_map_only", EVERYTHING),
    "DispatchMode": ("torch.utils._python_dispatch:TorchDispatchMode", EVERYTHING),
    "innermost_mode": ("torch.utils._python_dispatch:_get_current_dispatch_mode", EVERYTHING),
    "without_innermost_mode": ("torch.utils._python_dispatch:_pop_mode_temporarily", EVERYTHING),
    "schema_of": ("torch._ops:OpOverload~_schema", EVERYTHING),
    "without_subclasses": ("torch._C:DisableTorchFunctionSubclass", "fused_loss"),
    "parse_to": ("torch._C:_nn._parse_to", "fused_loss"),
    "to_copy": ("torch:ops.aten._to_copy.default", "stream_weights", LOADING),
    "assert_async": ("torch:_assert_async", "fused_loss"),
    "set_number": ("torch._C:_functions.NllLossBackward0._set_sequence_nr", "fused_loss"),
    "get_number": ("torch._C:_functions.NllLossBackward0._sequence_nr", "stream_weights"),
    "next_node_number": ("torch._C:_autograd._get_sequence_nr", "stream_weights"),
    "graph_task": ("torch._C:_current_graph_task_id", "stream_weights"),
    "after_backward": ("torch.autograd:Variable._execution_engine.queue_callback", "stream_weights"),
    "nll_reduction": ("torch._C:_functions.NllLossBackward0._saved_reduction.__get__", EVERYTHING),
    "nll_weight": ("torch._C:_functions.NllLossBackward0._saved_weight.__get__", EVERYTHING),
    "nll_total": ("torch._C:_functions.NllLossBackward0._saved_total_weight.__get__", EVERYTHING),
    "check_and_unscale": ("torch:_amp_foreach_non_finite_check_and_unscale_", "regroup", "share_prefixes", PARKING),
    "check_and_unscale_operator": ("torch:ops.aten._amp_foreach_non_finite_check_and_unscale_.default", PARKING),
    "FakeTensorMode": ("torch._subclasses.fake_tensor:FakeTensorMode", ESTIMATING),
    "grouped_mm_operator": ("torch:ops.aten._grouped_mm", ESTIMATING),
    "flash_forward": ("torch:ops.aten._flash_attention_forward", GPU_ATTENTION),
    "flash_backward": ("torch:ops.aten._flash_attention_backward", GPU_ATTENTION),
    "efficient_forward": ("torch:ops.aten._efficient_attention_forward", GPU_ATTENTION),
    "efficient_backward": ("torch:ops.aten._efficient_attention_backward", GPU_ATTENTION),
    "cpu_attention_forward": ("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu", CPU_ATTENTION),
    "cpu_attention_backward": ("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward", CPU_ATTENTION),
    "linear_pointwise": ("torch:ops.mkldnn._linear_pointwise", CPU_TUNING),
    "has_avx512_bf16": ("torch:cpu._is_avx512_bf16_supported", CPU_TUNING),
    "has_amx_fp16": ("torch:cpu._is_amx_fp16_supported", CPU_TUNING),
    "start_loader": ("torch.utils.data:DataLoader._get_iterator", EVERYTHING),
    "checkpoint_function": (
        "transformers.modeling_layers:GradientCheckpointingLayer~_gradient_checkpointing_func",
        "checkpointing",
        "stream_weights",
    ),
    "process_wide": ("transformers.utils.generic:GeneralInterface~_global_mapping", LAYOUTS),
    "prepare_inputs": ("transformers:Trainer._prepare_inputs", EVERYTHING),
    "trial_of": ("transformers:Trainer~_trial", EVERYTHING),
    "write_checkpoint": ("transformers:Trainer._save_checkpoint", EVERYTHING),
    "run_folder": ("transformers:Trainer._get_output_dir", EVERYTHING),
    "push_checkpoint": ("transformers:Trainer._push_from_checkpoint", CHECKPOINTS),
    "rotate_checkpoints": ("transformers.trainer_utils:rotate_checkpoints", CHECKPOINTS),
    "conversions_of": ("transformers.conversion_mapping:get_model_conversion_mapping", *_CONVERTING),
    "convert_and_load": ("transformers.core_model_loading:convert_and_load_state_dict_in_model", *_CONVERTING),
    "LoadSettings": ("transformers.modeling_utils:LoadStateDictConfig", *_CONVERTING),
    "revert_conversions": ("transformers.core_model_loading:revert_weight_conversion", EXPORTING),
    "fill_model": ("transformers:PreTrainedModel._load_pretrained_model", LOADING, EXPORTING),
    "dtype_plan": ("transformers:PreTrainedModel._get_dtype_plan", EXPORTING),
    "with_generation": ("transformers.models.auto.auto_factory:add_generation_mixin_to_remote_model", *_CONVERTING[1:]),
    "prepared_loaders": ("accelerate:Accelerator~_dataloaders", EVERYTHING),
    "set_sync_gradients": ("accelerate.state:GradientState._set_sync_gradients", EVERYTHING),
}


@functools.cache
def _find(path: str) -> Any:
    """What the path binds, or None if it is gone."""
    place, _, attribute = path.partition("~")
    module, _, inside = place.partition(":")
    try:
        found = attrgetter(inside)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return None
    if not attribute:
        return found
    methods = [inspect.unwrap(each) for each in vars(found).values() if inspect.isroutine(each)]
    codes = [method.__code__ for method in methods if inspect.isfunction(method)]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)  # of its inner functions
        if attribute in (*code.co_names, *code.co_consts):
            return attrgetter(attribute)
    return None


def _loss_of(path: str) -> str:
    library = path.partition(":")[0].partition(".")[0]
    name = path.partition("~")[2] or path.partition(":")[2]
    return f"{library} {sys.modules[library].__version__} has no `{name}`"


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    path = NAMES[name][0]
    if _find(path) is None:
        raise ImportError(f"{_loss_of(path)}, which this needs. {_REMEDY}")
    globals()[name] = _find(path)
    return globals()[name]


_REMEDY = "Upgrade lean_trainer, or install an earlier release of that library."
_bound: Any = sys.modules[__name__]  # through which this file's own functions bind a name


@functools.cache
def why_lost(need: str) -> str | None:
    """Why this cannot be had with the installed libraries, if it cannot. The first to ask gets a warning."""
    for path, *needs in NAMES.values():
        if (need in needs or EVERYTHING in needs) and _find(path) is None:
            lost = need if need in needs else EVERYTHING
            warnings.warn(f"{_loss_of(path)}, so lean_trainer goes without {lost}. {_REMEDY}", stacklevel=1)
            return _loss_of(path)
    return None


def require(need: str) -> None:
    """For a call that has no stock way to fall back on."""
    if why := why_lost(need):
        raise ImportError(f"{why}, which {need} needs. {_REMEDY}")


# DeepSpeed: what ZeRO-3 keeps on each module while it runs

ZERO_COUNTERS = "ds_grads_remaining", "applied_pre_backward_ref_cnt"
ZERO_IN_FORWARD = "_in_forward"  # of a table of parameters; reading a weight from it then gathers that weight


def forget_zero3_trace(hook: Callable[..., object]) -> None:
    """`hook` is one of ZeRO-3's. The engine stops prefetching until it has recorded another forward and backward."""
    owner = inspect.getclosurevars(inspect.unwrap(hook)).nonlocals.get("self")
    coordinator: Any = getattr(owner, "param_coordinator", None)
    if hasattr(coordinator, "_invalidate_trace") and not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()


# torch: modules

PARAMETERS = "_parameters"
CHECKPOINTED_MODULE = "_checkpoint_wrapped_module"
DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return _bound.pre_hooks(module), _bound.post_hooks(module)


def backward_hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return _bound.backward_pre_hooks(module), _bound.backward_post_hooks(module)


def move_own_tensors(module: nn.Module, device: torch.device) -> None:
    """`module.to(device)`, without its children."""
    _bound.apply_to_tensors(module, lambda tensor: tensor.to(device), recurse=False)


def uncast_by_fsdp(gathered_as: torch.dtype | None) -> torch.dtype:
    """A dtype that FSDP2 shards and gathers bit for bit. Retired with torch 2.10, which takes only floats."""
    if _find("torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam~is_floating_point") is None:
        return gathered_as or torch.float32
    return torch.uint8


def is_compiled(module: nn.Module) -> bool:
    return "_compiled_call_impl" in vars(module) or type(module).__name__ == "OptimizedModule"


# torch: tensors, autograd and dispatch

TENSOR_METADATA = frozenset({"_base", "_is_view", "_version", "_backward_hooks"})


def function_of(node: object) -> Any:
    """The `autograd.Function` behind a node of the graph, or the node itself if it is one of torch's."""
    return getattr(node, "_forward_cls", node)


def run_first_in_backward(tensor: Tensor) -> None:
    """Have autograd run the tensor's node as soon as it is ready, rather than in the order of the forward pass."""
    node: Any = tensor.grad_fn
    if node is not None:
        node._set_sequence_nr(1 << 62)


def number_of(node: Any) -> int:
    return node._sequence_nr()


def is_in_backward() -> bool:
    return _bound.graph_task() != -1


def targets_of_mean(nll_node: Any) -> Tensor | None:
    """The number of targets of an `nll_loss` node that takes an unweighted mean."""
    is_mean = nll_node._saved_reduction == 1 and nll_node._saved_weight is None
    if not is_mean:
        return None
    return nll_node._saved_total_weight


def assert_without_waiting(condition: Tensor, message: str) -> None:
    if condition.device.type != "mps":  # retired with torch 2.12: MPS has the operator from 2.13
        _bound.assert_async(condition, message)


def any_not_finite(tensors: list[Tensor]) -> bool:
    """One pass over tensors of one device and dtype, by the loss scaler's own operator."""
    found = tensors[0].new_zeros(1, dtype=torch.float32)
    _bound.check_and_unscale(tensors, found, torch.ones_like(found))
    return bool(found)


def empty_pinned_cache() -> None:
    """The private name is retired with the last torch that lacks the public one. Without either, the cache stays."""
    empty = getattr(torch.accelerator.memory, "empty_host_cache", None) or getattr(torch._C, "_host_emptyCache", None)
    if empty is not None:
        empty()


def dispatch_mode(handle: Callable[..., object]) -> Any:
    """A mode under which each operator's call goes to `handle(operator, types, args, kwargs)`."""
    mode = _mode_class()()
    mode.handle = handle
    return mode


@functools.cache
def _mode_class() -> type:
    def dispatch(mode: Any, func: object, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:
        return mode.handle(func, types, args, kwargs or {})

    return type("Mode", (_bound.DispatchMode,), {"__torch_dispatch__": dispatch})


def suspended(mode: object) -> AbstractContextManager[Any]:
    """Take a dispatch mode off the stack for a while, if it is the innermost one."""
    if _bound.innermost_mode() is mode:
        return _bound.without_innermost_mode()
    return nullcontext()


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
    with _bound.FakeTensorMode(allow_non_fake_inputs=True), dispatch_mode(_with_any_grouped_matmul):
        yield


def _with_any_grouped_matmul(func: Any, types: object, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """torch's fake kernel takes only bf16, where the real ones take any dtype."""
    if func.overloadpacket is _bound.grouped_mm_operator:
        return args[0].new_empty(args[0].shape[0], args[1].shape[-1])
    return func(*args, **kwargs)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _bound.linear_pointwise(x, weight, bias, "none", [], "")


def cpu_has_instructions_for(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return _bound.has_avx512_bf16()
    return _bound.has_amx_fp16()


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


def experts_name(config: object) -> str | None:
    return getattr(config, "_experts_implementation", "unknown")


def is_expert_parallel(experts: nn.Module) -> bool:
    return vars(experts).get("_is_expert_parallel", False)


FILL_METHOD = "_load_pretrained_model"  # with which `from_pretrained` puts the weights into an empty model
WEIGHT_CONVERSIONS = "_weight_conversions"  # that loading has used, and saving reverses


def keys_not_saved(model: object) -> Sequence[str]:
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


@contextmanager
def without_zero3() -> Iterator[None]:
    """Under ZeRO-3, transformers would shard any model that it loads, and wait for the other ranks to do so too."""
    settings = vars(sys.modules["transformers.integrations.deepspeed"])
    before = settings.get("_hf_deepspeed_config_weak_ref")
    settings["_hf_deepspeed_config_weak_ref"] = None
    try:
        yield
    finally:
        settings["_hf_deepspeed_config_weak_ref"] = before


def kept_in_fp32(model: Any, dtype: torch.dtype) -> list[str]:
    """Patterns for the names of the weights that stay in fp32 when the model is loaded in `dtype`."""
    return list(model._get_dtype_plan(dtype))


def is_remote_code(model: Any) -> bool:
    return getattr(model, "_auto_class", None) is not None


def marked_as_loaded(weight: Any) -> Any:
    """`from_pretrained` initialises every weight that lacks this mark."""
    weight._is_hf_initialized = True
    return weight


gate_of: Callable[[nn.Module], Callable[[Tensor], Tensor]] = attrgetter("_apply_gate")
post_expert_norm_of: Callable[[nn.Module], Callable[[Tensor, Tensor], Tensor]] = attrgetter("_apply_post_expert_norm")


def checkpointing_flag(args: Any) -> str:
    """The name of the switch in `TrainingArguments`. Retired with transformers 5.17, which has only the old one."""
    if hasattr(args, "activation_checkpointing"):
        return "activation_checkpointing"
    return "gradient_checkpointing"


def counts_shifted_labels(trainer: Any) -> bool:
    return getattr(trainer, "_loss_shifts_labels", False)


# Overriding any of these can change the loss, or else the batches and their count.
LOSS_METHODS = ("compute_loss", "training_step", "_prepare_inputs")
OBJECTIVE_METHODS = (*LOSS_METHODS, "get_batch_samples", "_get_num_items_in_batch")
RUN_FOLDER, PUSH_CHECKPOINT = "_get_output_dir", "_push_from_checkpoint"
PREPARE_INPUTS = "_prepare_inputs"
CARD_COUNT, BATCH_SIZE = "_n_gpu", "_train_batch_size"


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

    if not hub_kernels.is_kernels_available():
        return {}
    return hub_kernels.get_kernel_mapping_transformers()


def loaded_kernel(repository: object) -> type[nn.Module] | None:
    """The layer that has been loaded from this repository. Asking the repository itself would download it."""
    from kernels import LayerRepository

    return getattr(sys.modules[LayerRepository.__module__], "_CACHED_LAYER", {}).get(repository)


# accelerate

DEVICE_HOOK, HOOKED_FORWARD = "_hf_hook", "_old_forward"
IS_PREPARED = "_is_accelerate_prepared"


# TRL, PEFT, bitsandbytes and datasets


def trl_metrics(trainer: object) -> dict[str, Any]:
    """For each mode, the values that each metric has had since the last log. Some experimental trainers have none."""
    return getattr(trainer, "_metrics", None) or defaultdict(lambda: defaultdict(list))


TRL_STEP_SECONDS = "_current_train_step_time"
TRL_TOKEN_COUNT = "_total_train_tokens"
# All that a step of one of TRL's trainers changes on it, apart from its metrics.
TRL_STEP_STATE = "_step", TRL_TOKEN_COUNT, "_entropy_window_stats", "_last_world_entropy", "entropy_coef"
TRL_SAMPLING, TRL_ENTROPY_BONUS = "_generate_single_turn", "_entropy_bonus_enabled"


def trl_batches_ahead(trainer: object) -> list[Any]:
    """Of the micro-batches that a trainer has generated, the current one and those that follow."""
    batches = getattr(trainer, "_buffered_inputs", None) or [None]
    return batches[getattr(trainer, "_step", 0) % len(batches) :]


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
