"""What FSDP2 does differently with the oldest libraries, on which these tests also run, on two ranks."""

import pytest
import torch

from lean_trainer.memory.packed import _Packed

from ..helpers import assert_same, llama, make_rows, with_lora
from ..layers.test_experts import moe
from .on_ranks import assert_step_matches, trainer_on, update_of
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


CHECKPOINTS = {"max_steps": 2, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1}


def test_every_ranks_part_of_an_adapter_is_resumed_and_loaded_as_the_best(folder):
    def trainer(**options):
        options["fsdp_config"] = {"version": 2, "activation_checkpointing": True}
        model = with_lora(llama(), modules_to_save=["norm"])
        return trainer_on("fsdp", folder, model, make_rows(), **CHECKPOINTS | options)

    after_one = update_of(trainer(max_steps=1))
    after_two = update_of(trainer())
    assert_same(update_of(trainer(), str(folder / "run" / "checkpoint-1")), after_two, 1e-6)
    best = trainer(metric_for_best_model="loss", greater_is_better=True)  # so that the first step's is the best
    best.args.eval_strategy, best.args.eval_steps, best.args.load_best_model_at_end = "steps", 1, True
    best.eval_dataset = make_rows()
    assert_same(update_of(best), after_one, 1e-6)


def test_a_checkpoint_that_lacks_some_adapters_is_refused(folder):
    trainer_on("fsdp", folder, with_lora(llama(), target_modules=["q_proj"]), make_rows(), **CHECKPOINTS).train()
    with pytest.raises(ValueError, match="lacks .* of the weights that train"):
        trainer_on("fsdp", folder, with_lora(llama()), make_rows()).train(str(folder / "run" / "checkpoint-1"))
