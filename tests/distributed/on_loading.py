"""Models that transformers' `DistributedConfig` has split as they were loaded, on two ranks or on four."""

import os

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoModelForCausalLM, TrainerCallback
from transformers.distributed import DistributedConfig

from lean_trainer import save_merged
from lean_trainer.ops.agree import compare

from ..helpers import assert_same, collate, distinct, llama, make_rows, reference, shared_rows
from ..layers.test_experts import moe
from ..zoo import tiny_model
from .on_ranks import assert_step_matches, saved, trained, trainer_on
from .ranks import whole

RANKS = int(os.environ.get("WORLD_SIZE", 2))
SPLITS = {
    2: {
        "tensor": (llama, {"tp_size": 2}),
        "tensor, tied": (lambda: llama(tie_word_embeddings=True), {"tp_size": 2}),
        "tensor, with norms of heads": (lambda: tiny_model("qwen3", num_hidden_layers=2), {"tp_size": 2}),
        "experts, one batch": (moe, {"tp_size": 2, "ep_size": 2}),
        "fsdp": (llama, {"fsdp_size": 2}),
        "experts, two batches": (moe, {"fsdp_size": 2, "ep_size": 2}),
    },
    4: {"tensor and fsdp": (lambda: tiny_model("qwen3", num_hidden_layers=2), {"tp_size": 2, "fsdp_size": 2})},
}[RANKS]


def split_trainer(name, folder, adapt=lambda model: model, **options):
    build, sizes = SPLITS[name]
    base, rows = saved(build(), folder / "base"), shared_rows()
    model = adapt(AutoModelForCausalLM.from_pretrained(base, distributed_config=DistributedConfig(**sizes)))
    batch = len(rows) // 2 // sizes.get("fsdp_size", 1)
    trainer = trainer_on("loaded", folder, model, rows, per_device_train_batch_size=batch, **options)
    return trainer, adapt(AutoModelForCausalLM.from_pretrained(base))


@pytest.mark.parametrize("name", SPLITS)
def test_sequences_are_regrouped_and_shared_and_the_loss_is_fused(name, folder):
    trainer, untouched = split_trainer(name, folder)
    assert_step_matches(trainer, untouched)
    assert all(trainer.plan[each].enabled for each in ("regroup", "share_prefixes", "fused_loss"))
    if "fsdp_size" not in SPLITS[name][1]:
        assert trainer.plan.counts.computed_positions == distinct(shared_rows())
    assert trainer.plan["balance_ranks"].enabled == ("fsdp_size" in SPLITS[name][1])
    assert trainer.verify().ok


@pytest.mark.parametrize("name", [name for name in SPLITS if "tied" not in name])
def test_several_packs_with_offloaded_checkpoints_and_tiling(name, folder, monkeypatch):
    monkeypatch.setattr("lean_trainer.runner.planner.tile_tokens", lambda device: 4)
    lean = {"max_tokens_per_forward": 16, "offload": "disk"}
    trainer, untouched = split_trainer(name, folder, lean=lean, checkpointing={})
    loss = reference(untouched, collate(make_rows()[:5]))[0]
    assert trainer.evaluate(make_rows()[:5])["eval_loss"] == pytest.approx(loss, rel=1e-5)
    counts = assert_step_matches(trainer, untouched).plan.counts
    assert counts.packs > 1 and counts.offloaded_bytes
    assert counts.tiles or "experts" in name


@pytest.mark.parametrize("name", [name for name in SPLITS if name == "fsdp"])
def test_weights_that_fsdp_casts_for_each_call(name, folder, monkeypatch):
    monkeypatch.setitem(SPLITS[name][1], "fsdp_mixed_precision", True)
    trainer, untouched = split_trainer(name, folder)
    assert assert_step_matches(trainer, untouched, 0.1).plan.counts.mlps


@pytest.mark.parametrize("name", [name for name in SPLITS if name in ("tensor", "fsdp")])
def test_lora_that_is_added_after_the_split(name, folder):
    def adapt(model):
        model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
        for path, weight in model.named_parameters():
            if weight.requires_grad:
                values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(len(path))) / 8
                is_split = isinstance(weight, DTensor)
                weight.detach().copy_(
                    distribute_tensor(values, weight.device_mesh, weight.placements) if is_split else values
                )
        return model

    trainer, untouched = split_trainer(name, folder, adapt, lean={"max_tokens_per_forward": 16})
    assert assert_step_matches(trainer, untouched).plan.counts.packs > 1


@pytest.mark.parametrize("name", [name for name in SPLITS if "norms" in name or "fsdp" in name])
def test_many_packs_in_bf16_round_no_more_than_one(name, folder):
    build, sizes = SPLITS[name]
    base, rows = saved(build().bfloat16(), folder / "base"), make_rows([6] * 96)
    truth = reference(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), collate(rows))[1]

    def error(tokens):
        model = AutoModelForCausalLM.from_pretrained(base, distributed_config=DistributedConfig(**sizes))
        batch, lean = len(rows) // 2 // sizes.get("fsdp_size", 1), {"max_tokens_per_forward": tokens}
        trainer = trainer_on("loaded", folder, model, rows, lean=lean, per_device_train_batch_size=batch)
        trainer.add_callback(kept := Gathered())
        trainer.train()
        return compare(kept.gradients, truth).total

    assert error(6) <= 1.1 * error(1000)


@pytest.mark.parametrize("name", [name for name in SPLITS if name == "tensor"])
def test_ranks_with_one_batch_plan_for_the_smaller_budget(name, folder):
    trainer, untouched = split_trainer(name, folder, lean={"memory_budget": f"{4 + 4 * int(os.environ['RANK'])}GB"})
    assert assert_step_matches(trainer, untouched)._lean_run.planner.budget.room < 4e9


@pytest.mark.parametrize("name", [name for name in SPLITS if name in ("tensor", "experts, two batches")])
def test_the_export_is_the_trained_model(name, folder):
    trainer = split_trainer(name, folder)[0]
    trainer.train()
    save_merged(trainer.model, folder / "merged")
    assert_same(trained(AutoModelForCausalLM.from_pretrained(folder / "merged")), trained(trainer.model), 0)


class Gathered(TrainerCallback):
    def on_pre_optimizer_step(self, *args, model, **kwargs):
        self.gradients = {name: whole(each.grad) for name, each in model.named_parameters()}
