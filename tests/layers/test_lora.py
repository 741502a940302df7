import copy

import pytest
import torch
from peft import LoraConfig

from lean_trainer.layers.fused import find_norms, fused_norms
from lean_trainer.layers.gated_mlp import find_mlps, fused_mlps
from lean_trainer.layers.lora import fused_lora
from lean_trainer.modules.parts import lora_layers

from ..helpers import (
    Allocations,
    assert_same,
    assert_step_matches,
    collate,
    gradients,
    llama,
    make_rows,
    wake_adapters,
    with_lora,
)
from ..zoo import tiny_model

BATCH = collate(make_rows())


def step(model, fused, autocast=None, with_mlps=True):
    """Returns the gradients, and the bytes held between forward and backward."""
    model = copy.deepcopy(model)
    batch = {key: value.to(model.device) for key, value in BATCH.items()}
    torch.manual_seed(0)
    layers, norms, mlps = (find(model) if fused else [] for find in (lora_layers, find_norms, find_mlps))
    with fused_lora(layers), fused_norms(norms), fused_mlps(mlps if with_mlps else []):
        with Allocations() as made, torch.autocast(model.device.type, autocast, enabled=autocast is not None):
            loss = model(**batch, use_cache=False).loss
        held = made.held
        loss.backward()
    return gradients(model), held


@pytest.mark.parametrize(
    "build",
    [
        lambda: with_lora(llama(), lora_alpha=32),
        lambda: with_lora(llama(), lora_dropout=0.3),
        lambda: with_lora(llama(), use_rslora=True, rank_pattern={"q_proj": 2}),
        lambda: with_lora(llama(attention_bias=True, mlp_bias=True), bias="all", lora_bias=True),
        lambda: with_lora(tiny_model("gpt2"), fan_in_fan_out=True),
    ],
    ids=["plain", "dropout", "rslora", "biases", "conv1d"],
)
def test_fused_gradients_are_pefts_in_less_memory(build):
    (ours, held), (stock, stock_held) = step(build(), True), step(build(), False)
    assert_same(ours, stock)
    assert ours.keys() == stock.keys() and held <= stock_held


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("base", [torch.bfloat16, torch.float32])
def test_in_bf16_the_error_is_no_worse_than_stocks_under_autocast(base, device):
    model = with_lora(llama(hidden_size=64).bfloat16().to(device, base))
    truth = step(copy.deepcopy(model).double(), False)[0]
    (ours, held), (stock, stock_held) = (step(model, fused, torch.bfloat16) for fused in (True, False))

    def error(got):
        return sum((got[name] - truth[name]).norm() / truth[name].norm() for name in truth)

    assert error(ours) <= error(stock)
    assert {gradient.dtype for gradient in ours.values()} == {torch.float32}
    assert held < 0.8 * stock_held


def test_one_node_saves_a_shared_input_once_in_the_compute_dtype():
    model = with_lora(llama())
    attention, x, saved = model.base_model.model.model.layers[0].self_attn, torch.randn(50, 32, requires_grad=True), []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    )
    with fused_lora(lora_layers(model)), torch.autocast("cpu", torch.bfloat16), hooks:
        outputs = [layer(x) for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
    assert all(output.grad_fn.next_functions[0][0].variable is x for output in outputs)
    assert len({(tensor.data_ptr(), tensor.dtype) for tensor in saved if tensor.shape == x.shape}) == 1
    assert saved[0].dtype == torch.bfloat16


def two_adapters():
    model = with_lora(llama())
    model.add_adapter("second", LoraConfig(r=2, target_modules="all-linear"))
    model.base_model.set_adapter(["default", "second"])
    return wake_adapters(model)


def hooked():
    model = with_lora(llama())
    for layer in lora_layers(model):
        layer.lora_A["default"].register_forward_hook(lambda module, args, output: output * 2)
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: with_lora(llama(), use_dora=True), "variant"),
        (two_adapters, "one adapter"),
        (hooked, "hooks"),
        (lambda: with_lora(llama()).requires_grad_(), "base weight trains"),
    ],
)
def test_everything_else_runs_through_peft(build, reason):
    decision = assert_step_matches(build()).plan["fused_lora"]
    assert not decision.enabled and reason in decision.reason


@pytest.mark.parametrize(
    ("model_type", "count"), [("llama", 9), ("gemma2", 17), ("qwen3", 17), ("gpt2", 0), ("cohere", 0)]
)
def test_rms_norms_are_found_by_what_they_compute(model_type, count):
    model = tiny_model(model_type)
    assert len(find_norms(model)) == count
    (_, held), (_, stock_held) = step(model.bfloat16(), True, with_mlps=False), step(model, False)
    assert (held < stock_held) == bool(count)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3"])
def test_norms_match_across_their_blocks_of_rows(model_type, monkeypatch):
    monkeypatch.setattr("lean_trainer.ops.torch_kernels.block_rows", lambda width, device: 7)
    model = tiny_model(model_type, num_hidden_layers=2)
    assert_same(step(model, True)[0], step(model, False)[0])


def test_a_norm_makes_no_whole_fp32_copy_of_a_long_row(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # blocks grow with the threads
    norm, x = llama().bfloat16().model.norm, torch.ones(1, 200_000, 32, dtype=torch.bfloat16, requires_grad=True)
    with fused_norms(find_norms(norm)), Allocations() as made:
        norm(x).backward(x.detach())
    assert made.peak < 4 * x.nbytes  # the output and its gradient are two, and one such copy is two more


@pytest.mark.parametrize("target", ["self_attn.q_proj.lora_A.default", "mlp.up_proj.base_layer", "mlp.act_fn"])
def test_a_hook_that_comes_after_the_layers_were_fused_still_runs(target):
    model, ids = with_lora(llama()), torch.arange(10, 30)[None]
    with fused_lora(lora_layers(model)), fused_mlps(find_mlps(model)):
        before = model(ids).logits
        module = model.base_model.model.model.layers[0].get_submodule(target)
        module.register_forward_hook(lambda module, args, output: output * 3)
        got = model(ids).logits
    torch.testing.assert_close(got, model(ids).logits)
    assert not torch.allclose(got, before, atol=1e-3)


def test_a_norms_output_that_is_changed_in_place_is_saved_and_not_recomputed():
    def step(is_fused):
        model = with_lora(llama())
        layer = model.base_model.model.model.layers[0]
        with fused_lora(lora_layers(model) * is_fused), fused_norms(find_norms(model) * is_fused):
            normed = layer.input_layernorm(torch.arange(96.0).view(3, 32).sin())
            layer.self_attn.q_proj(normed.mul_(3)).square().sum().backward()
        return gradients(model)

    assert_same(step(True), step(False))
