"""Streaming frozen weights on a CPU: the gradient, the bytes that are resident, and what happens when things fail."""

import copy
import itertools
import os
import resource
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback

from lean_trainer import load_model, save_merged
from lean_trainer.memory import movers, store, tiers
from lean_trainer.memory.footprint import footprint
from lean_trainer.memory.handover import parts_of
from lean_trainer.modules.parts import streamer_of
from lean_trainer.utils import system
from lean_trainer.utils import system as pages

from ..helpers import (
    Allocations,
    arguments,
    assert_same,
    collate,
    llama,
    make_rows,
    make_trainer,
    reference,
    train,
    weights,
    with_lora,
)
from ..models.test_load import IDS, assert_same_logits, saved
from ..zoo import tiny_model
from .fake_streams import FakeStreams
from .test_planner import tensors_only  # noqa: F401

pytestmark = pytest.mark.skipif(not pages.can_drop_pages(), reason="needs Linux")
SIZES = {"hidden_size": 128, "num_hidden_layers": 8, "vocab_size": 2000}
MODELS = {
    "dense": lambda: llama(**SIZES, intermediate_size=1024),
    "tied": lambda: llama(**SIZES | {"vocab_size": 16000}, intermediate_size=512, tie_word_embeddings=True),
    "experts": lambda: tiny_model("qwen3_moe", **SIZES, num_experts=8, moe_intermediate_size=128),
    "hybrid": lambda: tiny_model("lfm2", **SIZES, intermediate_size=1024, block_auto_adjust_ff_dim=False),
}
ROWS = make_rows([14, 9, 20, 11])


@pytest.fixture(autouse=True)
def the_budget_is_the_models_alone(tensors_only, monkeypatch):  # noqa: F811
    monkeypatch.setitem(movers.SLICE_BYTES, "cpu", 1 << 18)


def budget(model, share):
    return {"memory_budget": int(footprint(model, "sgd").weights * share)}


def streamed(model, share=0.5, **options):
    args = arguments(1, 4, **{"learning_rate": 0.0} | options.pop("args", {}))
    return make_trainer(model, ROWS, args=args, lean=budget(model, share) | options.pop("lean", {}), **options)


def resident_weights(model):
    return resident_bytes_of([part for weight in model.parameters() for part in parts_of(weight)])


def resident_bytes_of(parts):
    """By the kernel's own page tables."""
    size = os.sysconf("SC_PAGE_SIZE")
    spans = [(each.data_ptr() // size * size, (each.data_ptr() + each.nbytes) // size * size) for each in parts]
    return size * sum(int((pages._states(*span) >> 63).sum()) for span in spans)


@settings(max_examples=8)
@given(st.sampled_from(list(MODELS)), st.sampled_from(["plain", "4 bits", "cast"]), st.floats(0.45, 0.95))
def test_any_budget_is_kept_and_the_gradient_is_the_same(name, way, share):
    built = MODELS[name]().to(torch.bfloat16 if way == "cast" else torch.float32)
    folder = saved(built, f"{name} {way}")

    def load():
        loader = AutoModelForCausalLM.from_pretrained if way == "cast" else load_model
        return with_lora(
            loader(folder, dtype=torch.float32, **({"load_in_4bit": True} if way == "4 bits" else {})), r=1
        )

    expected, model, peaks = reference(load(), collate(ROWS))[1], load(), []
    limit = max(budget(model, share)["memory_budget"], 3 << 20)
    trainer = streamed(model, lean={"memory_budget": limit})
    with Allocations() as made:
        for layer in model.base_model.model.model.layers[1::3]:  # inside the layer, so also in its recompute
            next(layer.children()).register_forward_hook(lambda *_: peaks.append(resident_weights(model) + made.held))
        trainer.train()
    assert_same(trainer.kept.gradients, expected, 1e-4)
    assert max(peaks) <= limit and trainer.plan["stream_weights"].enabled


def test_a_checkpoint_that_is_stored_in_4_bits_streams():
    load_model(saved(llama(**SIZES, intermediate_size=2816)), load_in_4bit=True).save_pretrained("four")
    expected = reference(with_lora(AutoModelForCausalLM.from_pretrained("four"), r=1), collate(ROWS))[1]
    trainer = streamed(model := with_lora(load_model("four", load_in_4bit=True), r=1), 0.9)
    trainer.train()
    assert_same(trainer.kept.gradients, expected, 1e-4)
    assert trainer.plan["stream_weights"].enabled and resident_weights(model) < trainer.lean.memory_budget


def test_streamed_4_bit_layers_read_nothing_from_the_dense_checkpoint():
    """Reading a norm's weight there would map its neighbours too, which nothing drops."""
    folder = saved(llama(**SIZES, intermediate_size=2816))
    trainer = streamed(model := with_lora(load_model(folder, load_in_4bit=True), r=1), 0.9)
    trainer.train()
    mapped = system.MappedFiles()
    found = [mapped.pages_of(weight.data) for weight in model.get_decoder().layers.parameters()]
    files = {Path(each.mapping.path).name for each in found if each is not None}
    assert trainer.plan["stream_weights"].enabled and files and "model.safetensors" not in files


def test_the_plan_counts_each_tier_and_more_room_keeps_more_layers():
    folder, kept = saved(MODELS["dense"]()), []
    for share in (0.4, 0.9):
        trainer = streamed(with_lora(AutoModelForCausalLM.from_pretrained(folder), r=1), share, args={"max_steps": 2})
        trainer.train()
        kept.append(sum(layer.stays for layer in streamer_of(trainer.model).layers))
        assert trainer.plan.counts.packs == 2  # one for each step
    layer = streamer_of(trainer.model).layers[0].size / 2**20
    text = trainer.plan["stream_weights"].reason
    assert kept[0] < kept[1] < 8 and text.startswith(
        f"{kept[1]} layers ({kept[1] * layer:.1f} MiB) on the device, 0 layers"
    )
    assert f"{8 - kept[1]} layers" in text.split(", ")[2]
    assert float(text.split("a step moves ")[1].split()[0]) == pytest.approx(2 * (8 - kept[1]) * layer, rel=0.05)


def test_it_starts_only_when_the_budget_needs_it():
    def run(share, rows=ROWS, **lean):
        model = with_lora(MODELS["dense"](), r=1)
        return train(model, rows, args=arguments(1, len(rows)), lean=budget(model, share) | lean).plan["stream_weights"]

    assert not run(1.2).enabled and run(1.2, make_rows([250])).enabled
    with pytest.raises(ValueError, match="memory_budget is"):
        run(0.5, stream_weights=False)


def test_full_fine_tuning_that_cannot_fit_names_the_remedy():
    with pytest.raises(ValueError, match="train LoRA adapters"):
        streamed(MODELS["dense"](), lean={"offload_optimizer": False}).train()


def test_a_device_map_with_a_layer_on_disk_names_the_remedy():
    places = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk", "model.norm": "cpu"}
    places |= {"model.rotary_emb": "cpu", "lm_head": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(saved(llama()), device_map=places, offload_folder="offload")
    with pytest.raises(ValueError, match="without a device_map"):
        make_trainer(get_peft_model(model, LoraConfig(target_modules="all-linear")))


@pytest.mark.parametrize("name", ["tied", "experts"])
def test_all_that_surrounds_a_step(name):
    folder = saved(MODELS[name]())
    before = {file: file.read_bytes() for file in Path(folder).iterdir()}
    options = {"max_steps": 2, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1}
    plain = train(with_lora(load_model(folder), r=1), ROWS, args=arguments(1, 4, **options | {"output_dir": "plain"}))
    trainer = streamed(model := with_lora(load_model(folder), r=1), args=options)
    limit = trainer.lean.memory_budget
    assert trainer.verify().ok and resident_weights(model) < limit
    trainer.train()
    assert_same(weights(model), weights(plain.model), 1e-4)
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(plain.evaluate(ROWS)["eval_loss"], rel=1e-5)
    assert model.generate(IDS, max_new_tokens=3).equal(plain.model.generate(IDS, max_new_tokens=3))
    assert resident_weights(model) < limit
    save_merged(model, "merged")
    assert resident_weights(model) < limit and len(list(Path("merged").glob("*.safetensors"))) > 4
    twin = PeftModel.from_pretrained(load_model(folder), "out/checkpoint-2")
    assert_same_logits(AutoModelForCausalLM.from_pretrained("merged"), twin, 1e-4)
    assert_same_logits(model, twin, 1e-4)
    resumed = streamed(with_lora(load_model(folder), r=1), args=options)
    resumed.train(resume_from_checkpoint="out/checkpoint-1")
    assert_same(weights(resumed.model), weights(model), 1e-4)
    assert_same_logits(copy.deepcopy(model), twin, 1e-4)
    unloaded = model.merge_and_unload()  # this writes into mapped pages, which must then not be dropped
    for each in (unloaded, unloaded, AutoModelForCausalLM.from_pretrained(saved(unloaded, "again"))):
        assert_same_logits(each, twin, 1e-4)
    assert before == {file: file.read_bytes() for file in Path(folder).iterdir()}


def test_a_deleted_checkpoint_goes_on_and_a_cut_one_is_named():
    folder = saved(MODELS["dense"]())
    file = Path(folder, "model.safetensors")
    content, trainer = file.read_bytes(), streamed(with_lora(load_model(folder), r=1))
    trainer.train()
    expected = trainer.kept.gradients
    os.truncate(file, len(content) // 2)
    with pytest.raises(OSError, match=r"model\.safetensors has been cut short"):
        trainer.train()
    with file.open("r+b") as again:
        again.write(content)
    file.unlink()
    trainer.train()
    assert_same(trainer.kept.gradients, expected)


def test_a_full_disk_gives_the_remedy_and_leaves_the_model_whole():
    model = with_lora(MODELS["dense"](), r=1)
    twin, limits, handler = copy.deepcopy(model), resource.getrlimit(resource.RLIMIT_FSIZE), signal.SIGXFSZ
    earlier = signal.signal(handler, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="offload_dir"):
            streamed(model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(handler, earlier)
    assert_same_logits(model, twin, 0)
    (trainer := streamed(model.train())).train()
    assert_same(trainer.kept.gradients, reference(twin, collate(ROWS))[1], 1e-4)


def limit_pinned_memory(monkeypatch, room):
    """With a new ledger, which does not count what earlier tests still hold."""
    ledger = store.Ledger()
    ledger.limit = lambda: room
    for module in (store, tiers):
        monkeypatch.setattr(module, "LEDGER", ledger)


def with_fake_streams(monkeypatch, pinned_room=1 << 40, **options):
    streams = FakeStreams(**options)
    monkeypatch.setattr(tiers, "streams_for", lambda device: lambda device: streams)
    limit_pinned_memory(monkeypatch, pinned_room)
    model = with_lora(load_model(saved(MODELS["dense"]())), r=1)
    return streams, model, reference(model, collate(ROWS))[1]


@pytest.mark.parametrize("pinned_room", [0, 4 << 20, 1 << 40])
def test_copies_are_ordered_from_every_tier(pinned_room, monkeypatch):
    streams, model, expected = with_fake_streams(monkeypatch, pinned_room)
    (trainer := streamed(model, 0.7)).train()
    assert_same(trainer.kept.gradients, expected, 1e-4)
    assert not streams.faults and not streams.pending
    places = trainer.plan["stream_weights"].reason.split(";")[0].split(", ")
    assert [not each.startswith("0 layers") for each in places] == [True, pinned_room > 0, pinned_room < 1 << 40]


@pytest.mark.falls_back
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wait", ["_start", "receive"])
def test_removing_a_wait_is_caught(wait, monkeypatch):
    _, model, expected = with_fake_streams(monkeypatch, ignored=wait)
    with pytest.raises((AssertionError, ValueError)):
        (trainer := streamed(model, 0.7)).train()
        assert_same(trainer.kept.gradients, expected, 1e-4)


def test_a_weight_that_is_still_referred_to_is_never_overwritten(monkeypatch):
    _, model, _ = with_fake_streams(monkeypatch)
    trainer, held = streamed(model, 0.7), []
    for layer in model.base_model.model.model.layers:
        weight = layer.mlp.down_proj.base_layer.weight
        layer.mlp.register_forward_hook(lambda *_, w=weight: held.append((w.detach(), w.detach().clone())))
    trainer.train()
    assert len(held) > 16 and all(saved.equal(value) for saved, value in held)


def test_refused_pinning_warns_once_and_goes_on(monkeypatch):
    _, model, expected = with_fake_streams(monkeypatch, pins=10)
    with pytest.warns(UserWarning, match="pinning host memory failed") as warned:
        (trainer := streamed(model, 0.7)).train()
    assert_same(trainer.kept.gradients, expected, 1e-4)
    assert sum("pinned" in str(each.message) for each in warned) == 1


@pytest.mark.parametrize("ignored", [None, "abandon"])
@pytest.mark.parametrize("call", [3, 11], ids=["forward", "backward"])
def test_ctrl_c_leaves_a_usable_model_and_no_copy_pending(call, ignored, monkeypatch):
    streams, model, expected = with_fake_streams(monkeypatch, ignored=ignored)
    calls = []

    class Interrupt(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            calls[:] = [None] * (state.global_step == 1)

    def count(module, args):
        calls.extend([None] * bool(calls))
        if len(calls) == call + 1:
            raise KeyboardInterrupt

    for layer in model.base_model.model.model.layers:
        layer.mlp.register_forward_pre_hook(count)
    trainer = streamed(model, 0.6, args={"max_steps": 2}, callbacks=[Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert bool(streams.pending) == bool(ignored)
    model.zero_grad()
    calls.clear()
    model(**collate(ROWS)).loss.backward()
    assert_same({name: each.grad for name, each in model.named_parameters() if each.requires_grad}, expected, 1e-4)
    assert bool(streams.faults) == bool(ignored)


def test_freed_pages_are_returned_between_layers_also_outside_a_step(monkeypatch):
    trainer = streamed(with_lora(load_model(saved(MODELS["dense"]())), r=1))
    trainer.train()
    trims, sizes = [], itertools.count(system.resident_bytes(), 64 << 20)
    monkeypatch.setattr(system, "resident_bytes", lambda: next(sizes))
    monkeypatch.setattr(system, "trim_heap", lambda: trims.append(None))
    streamer = streamer_of(trainer.model)
    streamer.keep(0)
    trainer.model(IDS)
    assert len(trims) >= len(streamer.layers) - 1


def test_outside_a_step_the_streamed_embeddings_are_the_ordinary_parameter_that_they_were():
    class Unfreeze(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            weight = model.get_input_embeddings().weight
            assert type(weight) is torch.nn.Parameter and weight is self.before
            if state.global_step == 1:
                self.backup = weight.to("cpu", copy=True)
                weight.requires_grad_(True)

    def run(share):
        model, callback = with_lora(load_model(folder), r=1, lora_alpha=1), Unfreeze()
        callback.before, before = model.get_input_embeddings().weight, list(model.parameters())
        options = {"optimizers": (torch.optim.SGD(before, 0.1), None), "callbacks": [callback]}
        streamed(model, share, args={"max_steps": 3}, **options).train()
        assert all(one is other for one, other in zip(before, model.parameters(), strict=True))
        return model, callback.before.detach() - callback.backup

    folder = saved(MODELS["dense"]())
    (model, update), (_, expected) = run(0.5), run(9)
    assert streamer_of(model) is not None
    assert_same({"": update}, {"": expected}, 1e-4)


def test_running_out_of_memory_while_layers_are_kept_keeps_fewer(monkeypatch):
    streams, model, expected = with_fake_streams(monkeypatch)
    empty, trainer = streams.empty, streamed(model, 0.95)

    def short_of_memory(size):
        if sum(layer.stays for layer in streamer_of(model).layers) >= 2:
            raise torch.OutOfMemoryError("out of memory")
        return empty(size)

    monkeypatch.setattr(streams, "empty", short_of_memory)
    trainer.train()
    assert_same(trainer.kept.gradients, expected, 1e-4)
    assert sum(layer.stays for layer in streamer_of(model).layers) == 1
