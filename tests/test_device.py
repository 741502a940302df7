"""The step as an accelerator would run it: few reads of device values, and no tensor on the wrong device."""

import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from lean_trainer.layers.fused import find_norms, fused_norms
from lean_trainer.layers.gated_mlp import find_mlps, fused_mlps
from lean_trainer.layers.lora import fused_lora
from lean_trainer.loss.head import LazyHead
from lean_trainer.loss.head_call import LossOptions
from lean_trainer.modules.parts import lora_layers
from lean_trainer.saving import Record
from lean_trainer.sequence.attention import LayoutAttention
from lean_trainer.sequence.layout import lay_out

from .helpers import (
    arguments,
    assert_same,
    collate,
    llama,
    make_rows,
    make_trainer,
    pretrained,
    reference,
    shared_rows,
    train,
    with_lora,
)
from .zoo import tiny_model

READS = {
    "item",
    "tolist",
    "cpu",
    "numpy",
    "nonzero",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__contains__",
    "equal",
}


class Reads(TorchFunctionMode):
    """Counts this package's reads of tensors that would be on the device: all but those derived from `.cpu()`."""

    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in torch.utils._pytree.tree_leaves(args) if type(x) is torch.Tensor]
        on_host = bool(tensors) and all(getattr(x, "on_host", False) for x in tensors)
        name, caller = getattr(func, "__name__", ""), sys._getframe(1).f_globals["__name__"]
        is_upload = sys._getframe(1).f_code.co_name == "upload"  # which fills a buffer of its own on the host
        if name in READS and not on_host and caller.startswith("lean_trainer") and not is_upload:
            self.reads.append(f"{name} in {caller}")
        if name == "cpu" or on_host:
            for x in torch.utils._pytree.tree_leaves(result):
                if type(x) is torch.Tensor:
                    x.on_host = True
        return result


@pytest.mark.usefixtures("checkpointing_as_asked")
@pytest.mark.parametrize("regroup", [True, False])
def test_a_step_reads_the_device_once_whatever_its_packs_layers_and_chunks(regroup):
    lean = {"regroup": regroup, "max_tokens_per_forward": 40, "loss_chunk_tokens": 4}
    trainer = train(with_lora(llama(num_hidden_layers=4)), args=arguments(checkpointing={}), lean=lean)
    rows = make_rows()
    batches, count = trainer.get_batch_samples((collate(rows[at : at + 2]) for at in (0, 2, 4, 6)), 4, "cpu")
    with Reads() as mode:
        for batch in batches:
            trainer.training_step(trainer.model, batch, count)
    assert mode.reads == ["cpu in lean_trainer.ops.tensors"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_pack_runs_on_a_device_that_has_no_values(dtype, implementation):
    """Any read, in forward or backward, fails on a meta tensor, as does mixing it with one on the host."""
    model = with_lora(llama(attn_implementation=implementation).to(dtype), modules_to_save=["lm_head"])
    norms, mlps, attention = find_norms(model), find_mlps(model), LayoutAttention(model)
    layout, options = lay_out((30, 25, 20), (0, 5, 0)), LossOptions(8, 40)
    model.to("meta")
    ids = torch.zeros(1, 70, dtype=torch.long, device="meta")
    head = LazyHead(model.get_output_embeddings().modules_to_save["default"])
    with (
        fused_lora(lora_layers(model)),
        fused_norms(norms),
        fused_mlps(mlps),
        head.installed(options),
        attention.running(layout, Record()),
    ):
        model(input_ids=ids, position_ids=ids, attention_mask=ids, labels=ids, use_cache=False).loss.backward()
    assert not options.record.fallbacks
    assert all(p.grad.is_meta and p.grad.dtype == p.dtype for p in model.parameters() if p.requires_grad)


@pytest.mark.gpu
def test_a_whole_step_with_every_saving_on_a_gpu():
    model = pretrained(llama(num_hidden_layers=4, max_position_embeddings=9000), device_map="cuda")
    model = with_lora(model, modules_to_save=["lm_head"])
    rows = make_rows([8500, 300, 20])
    expected = reference(model, collate(rows))[1]
    trainer = make_trainer(model, rows, args=arguments(1, 3, use_cpu=False, checkpointing={}), lean={"offload": "host"})
    trainer.train()
    assert_same(trainer.kept.gradients, expected, 1e-4)
    assert all(trainer.plan[name].enabled for name in ("fused_loss", "regroup", "fused_lora", "offload", "tile_mlp"))


class NoFloat64(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("lean_trainer")
        assert not (is_ours and getattr(result, "dtype", None) == torch.float64), func
        return result


def test_training_and_evaluation_make_no_float64_which_apples_mps_lacks():
    trainer = make_trainer(with_lora(llama()), shared_rows())
    with NoFloat64():
        trainer.train()
        assert trainer.evaluate(make_rows())["eval_loss"] > 0 and trainer.verify().ok


@pytest.mark.gpu
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("window", [None, 5])
def test_the_variable_length_kernels_on_a_gpu(half, window):
    built = tiny_model("mistral", sliding_window=window, num_attention_heads=4)
    model = with_lora(pretrained(built, device_map="cuda"))
    is_new = torch.cuda.get_device_capability()[0] >= 8
    expected = reference(model, collate(shared_rows()))[1]
    trainer = make_trainer(model, shared_rows(), args=arguments(use_cpu=False, bf16=half and is_new))
    trainer.train()
    assert_same(trainer.kept.gradients, expected, 0.08 if half and is_new else 1e-4)
    assert ("call a layer" in trainer.plan["regroup"].reason) == (window is None or (half and is_new)), trainer.plan
