import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lean_trainer.memory.layer_scope import Layers
from lean_trainer.memory.tiling import Tiler

from ..helpers import (
    Allocations,
    arguments,
    assert_same,
    assert_step_matches,
    collate,
    gradients,
    llama,
    make_rows,
    make_trainer,
    reference,
    with_lora,
)
from ..zoo import tiny_model

BATCH = collate(make_rows([100, 90]))


def step(model, tile):
    layers = Layers(model)
    tiler, everything = Tiler(layers.all), range(len(layers.all))
    with layers.checkpointed(everything), tiler.installed(everything if tile else (), 25):
        model(**BATCH, use_cache=False).loss.backward()
    return tiler


@pytest.mark.parametrize(
    "build",
    [
        llama,
        lambda: with_lora(llama(), target_modules=["up_proj"]),
        lambda: tiny_model("gemma2"),
        lambda: tiny_model("gpt2"),
        lambda: tiny_model("mixtral"),
    ],
)
def test_tiled_gradients_match(build):
    model = build()
    expected = reference(model, BATCH)[1]
    verdicts = step(model, tile=True).verdicts
    assert_same(gradients(model), expected)
    assert verdicts and all(verdicts.values())


@pytest.mark.parametrize("tile", [True, False])
def test_the_wide_intermediates_never_exist_whole(tile):
    model = with_lora(llama(intermediate_size=333, max_position_embeddings=2048))
    trainer = make_trainer(model, make_rows([1500]), args=arguments(checkpointing={}), lean={"tile_mlp": tile})
    with Allocations() as made:
        trainer.train()
    assert made.rows[333] == (500 if tile else 1498) and trainer.plan["tile_mlp"].enabled == tile


def test_there_is_no_third_forward():
    def flops(tile):
        with FlopCounterMode(display=False) as counter:
            step(llama(), tile)
        return counter.get_total_flops()

    trials = 2 * 3 * 12 * 2 * 3 * 32 * 48  # three runs of 12 tokens through each of two blocks
    assert flops(True) == flops(False) + trials


class Smeared(torch.nn.Module):
    def __init__(self, inner, mix):
        super().__init__()
        self.first, self.second, self.mix = inner.up_proj, inner.down_proj, mix

    def forward(self, x):
        return self.second(self.mix(self.first(x)))


@pytest.mark.usefixtures("checkpointing_as_asked")
@pytest.mark.falls_back
@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x.cumsum(1),
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x * torch.arange(x.shape[1])[:, None].cos(),
    ],
)
def test_a_block_that_sees_other_positions_is_not_tiled(mix, monkeypatch):
    monkeypatch.setattr("lean_trainer.runner.planner.tile_tokens", lambda device: 8)
    model = llama()
    for layer in model.model.layers:
        layer.mlp = Smeared(layer.mlp, mix)
    trainer = assert_step_matches(model, args=arguments(8, 1, checkpointing={}))
    assert not trainer.plan["tile_mlp"].enabled
    tiler = Tiler(model.model.layers)  # which is not told that the blocks are foreign
    with tiler.installed([0], 8):
        model(**collate(make_rows()))
    assert list(tiler.verdicts.values()) == [False]


def test_dropout_in_a_tile_is_the_same_in_backward():
    model = with_lora(llama(), lora_dropout=0.5).double()
    parameter = model.base_model.model.model.layers[0].mlp.up_proj.lora_A["default"].weight
    direction = torch.randn_like(parameter)

    def loss(offset):
        torch.manual_seed(0)
        parameter.data += offset * direction
        layers = Layers(model)
        with layers.checkpointed(range(2)), Tiler(layers.all).installed(range(2), 25):
            value = model(input_ids=BATCH["input_ids"]).logits.square().mean()
            value.backward()
        parameter.data -= offset * direction
        return value.item()

    loss(0)
    slope = (parameter.grad * direction).sum().item()
    assert (loss(1e-3) - loss(-1e-3)) / 2e-3 == pytest.approx(slope, rel=1e-2)
