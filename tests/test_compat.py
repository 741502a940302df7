"""Other libraries' private names: all are in `compat.py`, each still exists, and losing one costs little."""

import ast
import importlib
import inspect
import re
import warnings

import pytest
import torch
import transformers

from lean_trainer import compat, estimate_memory, load_model, save_merged

from .helpers import ROOT, arguments, assert_same, collate, llama, reference, run_python, shared_rows, train, with_lora

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "lean_trainer").rglob("*.py")}
# The names that are only written, or read with a default, and a module whose source has each.
HOMES = {
    "torch.nn.modules.module": "_compiled_call_impl",
    "torch.nn.parallel.distributed": "_ddp_params_and_buffers_to_ignore",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper": "_checkpoint_wrapped_module",
    "torch.autograd.function": "_forward_cls",
    "torch.overrides": "_is_view",
    "torch.utils.data.dataloader": "_reset",
    "transformers.configuration_utils": "_attn_implementation _attn_implementation_internal "
    "_experts_implementation _experts_implementation_internal",
    "transformers.integrations.moe": "_apply_gate",
    "transformers.integrations.deepspeed": "_hf_deepspeed_config_weak_ref",
    "transformers.modeling_utils": "_use_kernels _keys_to_ignore_on_save _auto_class _is_hf_initialized",
    "transformers.core_model_loading": "_weight_conversions",
    "transformers.trainer": "_loss_shifts_labels _get_num_items_in_batch _inner_training_loop "
    "_load_optimizer_and_scheduler _load_from_checkpoint _load_best_model _save_optimizer_and_scheduler "
    "_n_gpu _train_batch_size",
    "accelerate.accelerator": "_is_accelerate_prepared",
    "accelerate.hooks": "_hf_hook _old_forward",
    "trl.trainer.sft_trainer": "_metrics _total_train_tokens _prepare_dataset",
    "trl.trainer.grpo_trainer": "_current_train_step_time _step _entropy_window_stats _last_world_entropy "
    "_generate_single_turn _buffered_inputs _entropy_bonus_enabled",
    "trl.trainer.utils": "_fused_forward",
    "trl.trainer.dpo_trainer": "_precompute_ref_logps",
    "peft.tuners.lora.config": "_register_custom_module",
    "bitsandbytes.functional": "_convert_weight_packed_for_cpu_inverse",
    "datasets.iterable_dataset": "_ex_iterable",
}
KERNELS_NAMES = "_kernel_repo _kernel_funcs _CACHED_LAYER"  # their module has moved between versions
DEEPSPEED_HOMES = {
    "deepspeed.runtime.zero.parameter_offload": "_in_forward",
    "deepspeed.runtime.zero.partitioned_param_coordinator": "_invalidate_trace",
}
# Our code reaches these only where they exist, and the oldest supported libraries have none.
NEWER_HOMES = {
    "torch.cuda.graphs": "_host_emptyCache",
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
    return functions | stored | fields | {"_replace", "_fields", "_partial_checkpoint"}  # a NamedTuple's, and a folder


def test_no_other_file_uses_a_private_name_of_another_library():
    ours = set().union(*map(own_names, SOURCES.values()))
    for path, tree in SOURCES.items():
        foreign = {name for name in private_names(tree) - ours if not name.startswith("_lean")}
        assert path.name == "compat.py" or not foreign, (path.name, foreign)


def test_every_private_name_is_in_the_table_or_listed_here():
    paths = [path for path, *_ in compat.NAMES.values()]
    names = [*HOMES.values(), *NEWER_HOMES.values(), *DEEPSPEED_HOMES.values(), KERNELS_NAMES]
    listed = re.findall(r"\w+", " ".join([*names, *paths]))
    tree = ast.parse(inspect.getsource(compat))
    assert private_names(tree) - own_names(tree) <= set(listed)


def test_every_name_of_the_table_is_there():
    assert [name for name, (path, *_) in compat.NAMES.items() if compat._find(path) is None] == []


def test_the_import_binds_none_of_them():
    assert run_python("-c", "from lean_trainer import compat; print(compat._find.cache_info().misses)").strip() == "0"


@pytest.fixture
def lose(monkeypatch):
    def lose(name):
        path, *needs = compat.NAMES[name]
        monkeypatch.setitem(compat.NAMES, name, (f"{path}_renamed", *needs))
        if name in vars(compat):
            monkeypatch.delitem(vars(compat), name)
        compat.why_lost.cache_clear()
        return needs

    yield lose
    compat.why_lost.cache_clear()


@pytest.mark.parametrize("name", compat.NAMES)
def test_losing_a_name_costs_what_needs_it_and_gives_a_warning(name, lose):
    needs, rows = lose(name), shared_rows()
    llama().save_pretrained("base")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = with_lora(load_model("base"))
        expected = reference(model, collate(rows))[1]
        args = arguments(checkpointing={}, save_strategy="steps", save_steps=1)
        trainer = train(model, rows, args=args, lean={"offload": "disk"})
        assert trainer.evaluate(rows)["eval_loss"] > 0
        calls = {compat.EXPORTING: lambda: save_merged(model, "merged")}
        calls[compat.ESTIMATING] = lambda: estimate_memory("base", seq_len=8)
        for need in calls.keys() & needs:
            with pytest.raises(ImportError, match="_renamed.*Upgrade lean_trainer"):
                calls[need]()
        reasons = [compat.why_lost(need) for need in needs]  # also what this machine does not ask for
    assert_same(trainer.kept.gradients, expected)
    assert all(reasons) and any("_renamed`, so lean_trainer goes without" in str(each.message) for each in caught)
    assert not any(trainer.plan[need].enabled for need in needs if need in trainer.plan)
    assert trainer.plan["fused_lora"].enabled == (compat.EVERYTHING not in needs)


def test_the_kernels_library_still_has_its_names():
    kernels = pytest.importorskip("kernels", reason="transformers 5.17 does not require it")
    source = inspect.getsource(inspect.getmodule(kernels.LayerRepository))
    assert [name for name in KERNELS_NAMES.split() if name not in source] == []


@pytest.mark.parametrize(("home", "name"), DEEPSPEED_HOMES.items())
def test_deepspeed_still_has_its_names(home, name):
    assert name in re.findall(r"\w+", inspect.getsource(pytest.importorskip(home)))


IS_OLDEST = transformers.__version__.startswith("5.17.")


@pytest.mark.parametrize(("home", "names"), [*HOMES.items(), *(() if IS_OLDEST else NEWER_HOMES.items())])
def test_the_installed_libraries_still_have_the_others(home, names):
    words = set(re.findall(r"\w+", inspect.getsource(importlib.import_module(home))))
    assert not set(names.split()) - words, f"gone from {home}"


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
