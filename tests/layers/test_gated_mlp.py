import pytest
import torch
import torch.nn.functional as F

from lean_trainer.layers.fused import find_norms, fused_norms
from lean_trainer.layers.gated_mlp import find_mlps, fused_mlps
from lean_trainer.layers.lora import fused_lora
from lean_trainer.modules.parts import find_backbone, lora_layers

from ..adapters.bases import FORMATS, quantised
from ..helpers import assert_same, assert_step_matches, llama, shared_rows, with_lora
from ..zoo import tiny_model
from .test_lora import step


@pytest.mark.parametrize(
    ("model_type", "count"), [("llama", 4), ("gemma2", 4), ("phi3", 4), ("gpt2", 0), ("gpt_oss", 0)]
)
@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["full", "lora"])
def test_gated_mlps_are_found_and_match_in_less_memory(model_type, count, adapt):
    model = adapt(tiny_model(model_type))
    assert len(find_mlps(model)) == count
    (ours, held), (stock, stock_held) = step(model, True), step(model, False)
    assert_same(ours, stock)
    assert not count or held < 0.8 * stock_held


@pytest.mark.parametrize("name", FORMATS)
def test_on_quantised_bases_with_shared_prefixes(name):
    plan = assert_step_matches(
        with_lora(quantised(name), target_modules=["q_proj", "up_proj"]), shared_rows(), tolerance=1e-4
    ).plan
    assert len(plan.counts.mlps) == 2 and plan["share_prefixes"].enabled


class Block(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.c, self.a, self.b, self.function = *(torch.nn.Linear(8, 8) for _ in range(3)), function

    def forward(self, x):
        return self.c(self.function(self, self.b(x), self.a(x)))


@pytest.mark.parametrize(
    ("function", "is_gated"),
    [
        (lambda self, gate, up: up * gate * gate.sigmoid(), True),
        (lambda self, gate, up: F.gelu(gate) * up, True),
        (lambda self, gate, up: F.silu(gate.clamp(max=70)) * up, False),
        (lambda self, gate, up: F.silu(gate) * up * 1.001, False),
        (lambda self, gate, up: F.silu(gate) * up.detach(), False),
        (lambda self, gate, up: F.dropout(F.silu(gate) * up, 0.1, self.training), False),
    ],
)
def test_they_are_recognised_by_what_they_compute(function, is_gated):
    assert [form.names for _, form in find_mlps(Block(function))] == [("b", "a", "c")] * is_gated


def test_a_norm_without_a_weight_is_fused():
    model = tiny_model("nanochat")
    assert len(find_norms(model)) > 8
    assert_same(step(model, True)[0], step(model, False)[0])


def test_a_llama_layer_with_lora_saves_under_70_percent_of_what_release_0_1_0_saved():
    """That release saved six tensors of the hidden size, four of the MLP's, and the keys and values."""
    hidden, wide, tokens, saved = 576, 1536, 50, {}
    model = with_lora(
        llama(hidden_size=hidden, intermediate_size=wide, num_attention_heads=9, num_key_value_heads=3, head_dim=64)
    )
    backbone, x = find_backbone(model), torch.randn(1, tokens, hidden, requires_grad=True)
    rotary = backbone.rotary_emb(x, torch.arange(tokens)[None])

    def note(tensor):
        if tokens in tensor.shape:
            saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with fused_lora(lora_layers(model)), fused_norms(find_norms(model)), fused_mlps(find_mlps(model)):  # noqa: SIM117
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            backbone.layers[1](x, position_embeddings=rotary)
    size = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
    assert size <= 0.7 * 4 * tokens * (6 * hidden + 4 * wide + 2 * 192)
