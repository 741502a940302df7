"""4-bit weights under FSDP2 on two ranks. An older torch shards only floats, so this also runs on the oldest one."""

import pytest
import torch

from lean_trainer.memory.packed import _Packed

from ..helpers import llama, make_rows
from ..layers.test_experts import moe
from .on_ranks import assert_step_matches, trainer_on
from .on_sharding import QLORA, WIDE, assert_export_is_the_model, by_load_model, by_transformers, layer_bytes, quantised

STORED_AS_FP32 = (lambda: llama(**WIDE), by_transformers(bnb_4bit_quant_storage=torch.float32))
# Every token takes every expert, so that rounding to bf16 changes no route.
EXPERTS = (lambda: moe(hidden_size=64, moe_intermediate_size=64, num_experts=2, num_experts_per_tok=2), by_load_model)


@pytest.mark.parametrize(
    ("recipe", "bf16"), [(STORED_AS_FP32, True), (QLORA["the usual recipe"], False), (EXPERTS, True)]
)
def test_the_packed_bytes_are_sharded_and_never_cast(recipe, bf16, folder):
    model, untouched = quantised(*recipe, folder)
    whole, trainer = layer_bytes(model), trainer_on("fsdp", folder, model, make_rows(), bf16=bf16)
    assert_step_matches(trainer, untouched, 0.1 if bf16 else 1e-4)
    assert layer_bytes(model) <= 0.55 * whole
    assert trainer.plan.counts.lora_layers and trainer.verify().ok
    if not bf16:
        assert_export_is_the_model(trainer, folder)


@pytest.mark.parametrize("span", [slice(0, 7), slice(1, 9)])
def test_bytes_that_do_not_line_up_with_the_carrier(span):
    data, packed = torch.arange(245, 256, dtype=torch.uint8)[span], _Packed(torch.nn.Module(), torch.float32)
    packed.add("scales", data)
    assert packed.read("scales").equal(data)
