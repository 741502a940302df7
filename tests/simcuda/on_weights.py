"""Streamed weights on the card, where a weight that has not been fetched is on the wrong device."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM

from lean_trainer import load_model, save_merged
from lean_trainer.memory import movers, placement
from lean_trainer.memory.footprint import DEVICE_RESERVE, footprint
from lean_trainer.memory.parking import PIECE_ELEMENTS
from lean_trainer.memory.store import Streams, Tier
from lean_trainer.modules.forwards import has_default_kernel
from lean_trainer.modules.parts import streamer_of

from ..helpers import assert_same, collate, llama, reference, with_lora
from ..memory.test_weights import MODELS, ROWS, SIZES
from ..models.test_load import IDS, dense_twin, saved
from .steps import only_on, run

pytestmark = only_on(75)
BUILDS = MODELS | {"deep": lambda: llama(**SIZES | {"vocab_size": 160}, intermediate_size=1024)}


@pytest.mark.parametrize(
    ("name", "in_4_bits", "share"),
    [
        pytest.param("tied", False, 0.5, marks=pytest.mark.slow),
        ("deep", True, 1.1),
        pytest.param("experts", True, 0.95, marks=pytest.mark.slow),
    ],
)
def test_a_step_verify_generation_and_export(name, in_4_bits, share, monkeypatch):
    monkeypatch.setitem(movers.SLICE_BYTES, "accelerator", 1 << 17)
    folder, fetched, most, empty = saved(BUILDS[name]()), [], [], Streams.empty

    def note(streams, size):
        buffer = empty(streams, size)
        fetched[:] = [
            each for each in (*fetched, (StorageWeakRef(buffer.untyped_storage()), size)) if not each[0].expired()
        ]
        most.append(sum(size for _, size in fetched))
        return buffer

    monkeypatch.setattr(Streams, "empty", note)
    monkeypatch.setattr(placement, "_ROOM_FOR_THE_CHECKS", 1 << 20)
    twin = with_lora(dense_twin(folder) if in_4_bits else AutoModelForCausalLM.from_pretrained(folder), r=1)
    model = with_lora(load_model(folder, load_in_4bit=in_4_bits, device_map="cpu"), r=1)
    size = footprint(model, "sgd").weights
    trainer = run(
        model, ROWS, shape=(1, 4), lean={"memory_budget": DEVICE_RESERVE + int(size * share), "offload": "off"}
    )
    gradients = {name: each.cpu() for name, each in trainer.kept.gradients.items()}
    assert_same(gradients, reference(twin, collate(ROWS))[1], 1e-4)
    assert any(map(has_default_kernel, model.modules()))
    assert trainer.verify().ok and "pinned" in trainer.plan["stream_weights"].reason
    assert model.generate(IDS.to(model.device), max_new_tokens=2).cpu().equal(twin.generate(IDS, max_new_tokens=2))
    save_merged(model, "merged")
    assert_same({"": AutoModelForCausalLM.from_pretrained("merged")(IDS).logits}, {"": twin(IDS).logits}, 1e-4)
    streamer = streamer_of(model)
    assert max(most) <= 5 * streamer.layers[0].size and all(
        each.is_cuda for each in model.parameters() if each.requires_grad
    )


def test_frozen_weights_stay_in_the_file_that_a_machines_ranks_share(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    model = with_lora(load_model(saved(MODELS["dense"]()), device_map="cpu"), r=1)
    lean = {"memory_budget": DEVICE_RESERVE + footprint(model, "sgd").weights * 2 // 3}
    assert run(model, ROWS, lean=lean, shape=(1, 4)).plan.counts.streamed_bytes
    assert {home.tier for home in streamer_of(model).homes} == {Tier.FILE}


def test_on_several_ranks_a_4_bit_model_waits_on_the_host_until_the_trainer_places_it(monkeypatch):
    folder = saved(llama(hidden_size=64, intermediate_size=128))
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "2")
        model = with_lora(load_model(folder, load_in_4bit=True), r=1)
    assert all(each.is_cpu for each in model.parameters())
    monkeypatch.setattr(placement, "world_size", lambda: 2)
    gradients = {name: each.cpu() for name, each in run(model, ROWS, shape=(1, 4)).kept.gradients.items()}
    assert all(each.is_cuda for each in model.parameters())
    assert_same(gradients, reference(with_lora(dense_twin(folder), r=1), collate(ROWS))[1], 1e-4)


def test_a_model_that_is_on_the_card_already_leaves_it():
    twin = with_lora(AutoModelForCausalLM.from_pretrained(saved(MODELS["dense"]())), r=1)
    model = with_lora(AutoModelForCausalLM.from_pretrained("base"), r=1).cuda()
    trainer = run(
        model, ROWS, lean={"memory_budget": DEVICE_RESERVE + footprint(model, "sgd").weights * 2 // 3}, shape=(1, 4)
    )
    assert_same(
        {name: each.cpu() for name, each in trainer.kept.gradients.items()}, reference(twin, collate(ROWS))[1], 1e-4
    )
    assert sum(each.nbytes for each in model.parameters() if each.is_cpu) > footprint(model, "sgd").weights / 2


@pytest.mark.filterwarnings("ignore:.*were cast to fp32")
def test_full_fine_tuning_of_an_fp16_checkpoint_that_does_not_fit(monkeypatch):
    monkeypatch.setitem(movers.SLICE_BYTES, "accelerator", 1 << 16)
    monkeypatch.setitem(PIECE_ELEMENTS, "accelerator", 1 << 16)
    monkeypatch.setattr(placement, "_ROOM_FOR_THE_CHECKS", 1 << 20)
    folder = saved(llama(**SIZES | {"vocab_size": 160}, intermediate_size=1024).half())
    twin = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    lean = {"memory_budget": DEVICE_RESERVE + footprint(twin, "sgd").weights, "offload": "off"}
    options = {"optim": "adamw_torch", "max_grad_norm": 1e9, "save_strategy": "steps", "save_steps": 1}
    trainer = run(AutoModelForCausalLM.from_pretrained(folder), ROWS, torch.float16, (1, 4), lean=lean, **options)
    gradients = {name: each.cpu() for name, each in trainer.kept.gradients.items()}
    assert_same(gradients, reference(twin, collate(ROWS))[1], 0.02)
    assert "trained weights: " in trainer.plan["offload_optimizer"].reason and trainer.verify().ok
    trainer.train("out/checkpoint-1")
    assert all(
        state["exp_avg"].is_cpu == (weight.numel() >= 1 << 14) for weight, state in trainer.optimizer.state.items()
    )
