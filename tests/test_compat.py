"""Other libraries' private names: all are in `compat.py`, and each still exists."""

import ast
import importlib
import inspect
import re

import pytest
import torch
import transformers

from lean_trainer import compat

from .helpers import ROOT

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "lean_trainer").rglob("*.py")}
# Where each name lives: an object that has it as an attribute, or a module whose source sets it on instances.
HOMES = {
    "torch:nn.Module": "_compiled_call_impl _apply",
    "torch.nn.modules.module": "_parameters _buffers _modules _non_persistent_buffers_set _forward_pre_hooks "
    "_forward_hooks _backward_pre_hooks _backward_hooks",
    "torch:nn.modules.conv": "_ConvNd",
    "torch:nn.modules.batchnorm": "_NormBase",
    "torch:Tensor": "_version _base _is_view _make_wrapper_subclass",
    "torch:": "_C _assert_async _subclasses _amp_foreach_non_finite_check_and_unscale_",
    "torch:_C": "_nn _autograd _disabled_torch_function_impl _current_graph_task_id",
    "torch:_C._autograd": "_get_sequence_nr",
    "torch:autograd.Variable": "_execution_engine",
    "torch:_C._nn": "_parse_to",
    "torch:_C._functions.NllLossBackward0": "_sequence_nr _set_sequence_nr _saved_reduction _saved_weight "
    "_saved_total_weight",
    "torch:utils": "_python_dispatch _pytree",
    "torch:utils._python_dispatch": "_get_current_dispatch_mode _pop_mode_temporarily",
    "torch:ops.aten": "_grouped_mm _flash_attention_forward _flash_attention_backward _efficient_attention_forward "
    "_efficient_attention_backward _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_flash_attention_for_cpu_backward _to_copy",
    "torch:ops.aten.add.Tensor": "_schema",
    "torch:ops.mkldnn": "_linear_pointwise",
    "torch:cpu": "_is_avx512_bf16_supported _is_amx_fp16_supported",
    "torch.autograd.function": "_forward_cls",
    "torch.utils.data.dataloader": "_get_iterator _reset",
    "transformers.configuration_utils": "_attn_implementation _attn_implementation_internal "
    "_experts_implementation _experts_implementation_internal",
    "transformers.integrations.moe": "_apply_gate",
    "transformers.modeling_utils": "_gradient_checkpointing_func _use_kernels _keys_to_ignore_on_save _auto_class "
    "_load_pretrained_model _is_hf_initialized _get_dtype_plan",
    "transformers.core_model_loading": "_weight_conversions",
    "transformers.utils.generic": "_global_mapping",
    "transformers.trainer": "_loss_shifts_labels _prepare_inputs _get_num_items_in_batch _inner_training_loop "
    "_load_optimizer_and_scheduler _save_checkpoint _trial _get_output_dir _push_from_checkpoint _load_from_checkpoint "
    "_load_best_model",
    "accelerate.hooks": "_hf_hook _old_forward",
    "accelerate.accelerator": "_dataloaders",
    "accelerate.state": "_set_sync_gradients",
    "trl.trainer.sft_trainer": "_metrics _total_train_tokens _prepare_dataset",
    "trl.trainer.grpo_trainer": "_current_train_step_time _step _entropy_window_stats _last_world_entropy "
    "_generate_single_turn",
    "trl.trainer.utils": "_fused_forward",
    "trl.trainer.dpo_trainer": "_precompute_ref_logps",
    "peft.tuners.lora.config": "_register_custom_module",
    "bitsandbytes.functional": "_convert_weight_packed_for_cpu_inverse",
    "datasets.iterable_dataset": "_ex_iterable",
}
KERNELS_NAMES = "_kernel_repo _kernel_funcs _CACHED_LAYER"  # their module has moved between versions
# Our code reaches these only on models that have them, and transformers 5.17 has none.
NEWER_HOMES = {
    "transformers.integrations.hub_kernels": "_kernels_device",
    "transformers.integrations.moe": "_is_expert_parallel",
    "transformers.models.ergo.modeling_ergo": "_apply_post_expert_norm",
}
PRIVATE = re.compile(r"_[a-zA-Z]\w*(?<!__)")


def private_names(tree):
    names = set()
    pieces_of_text = {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level:
            names.update(node.module.split("."), (alias.name for alias in node.names))
        if node in pieces_of_text:
            continue
        names.add(
            node.attr if isinstance(node, ast.Attribute) else node.value if isinstance(node, ast.Constant) else ""
        )
    return {name for name in names if isinstance(name, str) and PRIVATE.fullmatch(name)}


def own_names(tree):
    functions = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    stored = {
        node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    fields = {
        node.target.id
        for node in ast.walk(tree)
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
    }
    return functions | stored | fields | {"_replace", "_fields"}  # a NamedTuple's are public


def test_no_other_file_uses_a_private_name_of_another_library():
    ours = set().union(*map(own_names, SOURCES.values()))
    for path, tree in SOURCES.items():
        foreign = {name for name in private_names(tree) - ours if not name.startswith("_lean")}
        assert path.name == "compat.py" or not foreign, (path.name, foreign)


def test_every_private_name_is_listed_here():
    assert private_names(ast.parse(inspect.getsource(compat))) <= set(
        " ".join([*HOMES.values(), *NEWER_HOMES.values(), KERNELS_NAMES]).split()
    )


def test_the_kernels_library_still_has_its_names():
    kernels = pytest.importorskip("kernels", reason="transformers 5.17 does not require it")
    source = inspect.getsource(inspect.getmodule(kernels.LayerRepository))
    assert [name for name in KERNELS_NAMES.split() if name not in source] == []


IS_OLDEST = transformers.__version__.startswith("5.17.")


@pytest.mark.parametrize(("home", "names"), [*HOMES.items(), *(() if IS_OLDEST else NEWER_HOMES.items())])
def test_the_installed_libraries_still_have_them(home, names):
    module, has_path, path = home.partition(":")
    owner = importlib.import_module(module)
    for part in filter(None, path.split(".")):
        owner = getattr(owner, part)
    has = (
        (lambda name: hasattr(owner, name))
        if has_path
        else set(re.findall(r"\w+", inspect.getsource(owner))).__contains__
    )
    assert not [name for name in names.split() if not has(name)], f"gone from {home}"


@pytest.mark.parametrize("flash", [True, False])
def test_the_variable_length_operators_take_our_arguments(flash):
    """torch's own meta kernels check the calls' signatures and give the shapes."""
    from lean_trainer.ops.varlen import Kernel, Spans, varlen_attention

    operands = [torch.empty(9, heads, 16, device="meta", dtype=torch.half, requires_grad=True) for heads in (4, 2, 2)]
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    spans = Spans(offsets, offsets, 6, 7, torch.empty(13, dtype=torch.long, device="meta"))
    output = varlen_attention(*operands, [spans], Kernel(flash, 0.25, 4 if flash else None))
    assert output.shape == operands[0].shape
    if flash:  # the other backward's meta kernel does not match its own schema, which the simulated device checks
        assert [each.shape for each in torch.autograd.grad(output.sum(), operands)] == [x.shape for x in operands]
