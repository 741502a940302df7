"""Two ranks under FSDP2 and ZeRO-3: the fused layers, the traffic and 4-bit weights."""

import warnings

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer
from trl import SFTConfig

from lean_trainer import LeanSFTTrainer, LeanTrainer, load_model, save_merged
from lean_trainer.layers import gated_mlp
from lean_trainer.memory.footprint import local_bytes
from lean_trainer.memory.layer_scope import Layers
from lean_trainer.modules.parts import keep_4bit_trainable

from ..helpers import assert_same, collate, llama, make_rows, shared_rows, with_lora
from ..layers.test_experts import all_fused, moe
from .on_ranks import SecondStep, assert_step_matches, joined, saved, trainer_on, update_of
from .ranks import fresh_arguments

WIDE = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128}
MODELS = {
    "full": llama,
    "lora": lambda: with_lora(llama()),
    "experts": moe,
    "lora on experts": lambda: with_lora(moe()),
}


@pytest.mark.parametrize(
    ("name", "checkpointing"),
    [("full", {}), ("lora", None), ("lora", {}), ("experts", None), ("lora on experts", {})],
)
@pytest.mark.parametrize("mode", ["fsdp", "zero3"])
def test_the_fused_layers_run(mode, name, checkpointing, folder):
    joined()
    model, untouched = MODELS[name](), MODELS[name]()
    trainer = trainer_on(
        mode, folder, model, make_rows(), checkpointing=checkpointing, lean={"max_tokens_per_forward": 40}
    )
    counts = assert_step_matches(trainer, untouched).plan.counts
    assert len(counts.norms) >= 5 and bool(counts.lora_layers) == ("lora" in name)
    assert all_fused(trainer) and len(counts.mlps) + len(counts.experts) == 2
    assert bool(counts.checkpointed_layers) == (checkpointing is not None)


@pytest.mark.falls_back
@pytest.mark.parametrize("mode", ["fsdp", "zero3"])
def test_the_audit_catches_a_wrong_backward(mode, folder, monkeypatch):
    joined()
    right = gated_mlp._GatedMlp.backward
    monkeypatch.setattr(gated_mlp._GatedMlp, "backward", staticmethod(lambda ctx, gradient: right(ctx, 2 * gradient)))
    model, untouched = MODELS["lora"](), MODELS["lora"]()
    assert not assert_step_matches(trainer_on(mode, folder, model, make_rows()), untouched).plan["fused_layers"].enabled


def test_fsdp_saves_what_ddp_does_and_sends_no_more_than_under_trainer(folder):
    def measured(mode, kind=LeanTrainer):
        model = with_lora(llama(max_position_embeddings=512, **WIDE))
        rows = make_rows([500 - 9 * index for index in range(8)])
        return SecondStep(trainer_on(mode, folder, model, rows, kind, max_steps=2))

    ours, ddp, stock = measured("fsdp"), measured("ddp"), measured("fsdp", Trainer)
    print(f"saved {ours.saved / ddp.saved:.1%} of DDP's, and sent {ours.sent / stock.sent:.1%} of Trainer's")
    assert 0 < ours.saved <= 1.05 * ddp.saved < 0.7 * stock.saved
    assert 0 < ours.sent <= stock.sent


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_training_after_an_evaluation(mode, folder):
    model, untouched = quantised(*QLORA["experts"], folder)
    whole, trainer = layer_bytes(model), trainer_on(mode, folder, model, make_rows())
    assert trainer.evaluate(make_rows())["eval_loss"] == pytest.approx(untouched(**collate(make_rows())).loss.item())
    assert_step_matches(trainer, untouched)
    assert mode == "ddp" or layer_bytes(model) <= 0.55 * whole


def test_zero3_releases_a_fused_layers_weights(folder):
    joined()
    model, untouched, sizes = MODELS["lora"](), MODELS["lora"](), []
    trainer = trainer_on("zero3", folder, model, make_rows(), lean={"audit": False})
    first = model.get_decoder().layers[0]

    def note(*_):
        sizes.append(sum(weight.numel() for weight in first.parameters()))

    trainer.args.hf_deepspeed_config.config["zero_optimization"]["stage3_max_reuse_distance"] = 0
    trainer.accelerator.backward = lambda loss, backward=trainer.accelerator.backward, **options: (
        note() or backward(loss, **options)
    )
    assert assert_step_matches(trainer, untouched).plan.counts.mlps and sizes == [0]


def test_fsdps_own_checkpointing(folder):
    def build():
        return with_lora(llama(), target_modules=["q_proj", "self_attn.v_proj", "layers.1.mlp.up_proj"])

    settings = {"version": 2, "activation_checkpointing": True}
    trainer = trainer_on("fsdp", folder, build(), shared_rows(), fsdp_config=settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*match no layer")
        assert_step_matches(trainer, build())
    assert_export_is_the_model(trainer, folder)


def assert_export_is_the_model(trainer, folder):
    save_merged(trainer.model, folder / "merged")
    ids = torch.arange(30)[None]
    with torch.no_grad():
        expected = trainer.model.eval()(input_ids=ids).logits
    got = AutoModelForCausalLM.from_pretrained(folder / "merged")(ids).logits
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
    return expected


def by_transformers(**settings):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    return lambda path: AutoModelForCausalLM.from_pretrained(path, quantization_config=config, device_map="cpu")


def by_load_model(path):
    return load_model(path, load_in_4bit=True)


def quantised(build, load, folder):
    base = saved(build(), folder / "base")
    models = [with_lora(load(base)) for _ in range(2)]
    keep_4bit_trainable(models[1])
    return models


def layer_bytes(model):
    return sum(local_bytes(weight) for layer in Layers(model).all for weight in layer.parameters())


QLORA = {
    "the usual recipe": (
        lambda: llama(**WIDE),
        by_transformers(bnb_4bit_quant_storage=torch.bfloat16, bnb_4bit_use_double_quant=True),
    ),
    "load_model": (lambda: llama(**WIDE), by_load_model),
    "experts": (lambda: moe(hidden_size=64, moe_intermediate_size=64), by_load_model),
}


@pytest.mark.parametrize("lean", [{}, {"fused_lora": False}], ids=["fused", "stock layers"])
@pytest.mark.parametrize("name", QLORA)
def test_4_bit_weights_are_sharded(name, lean, folder):
    model, untouched = quantised(*QLORA[name], folder)
    whole = layer_bytes(model)
    trainer = trainer_on("fsdp", folder, model, make_rows(), lean=lean, checkpointing=None if lean else {})
    assert_step_matches(trainer, untouched)
    print(f"a rank holds {layer_bytes(model) / whole:.1%}")
    assert 0.45 * whole <= layer_bytes(model) <= 0.55 * whole
    assert lean or (all_fused(trainer) and trainer.plan.counts.lora_layers)


@pytest.mark.parametrize("name", ["the usual recipe", "experts"])
def test_sharded_qlora_saves_resumes_and_merges(name, folder, monkeypatch):
    options = {"max_steps": 2, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1}
    options["fsdp_config"] = {"version": 2, "cpu_ram_efficient_loading": True}
    models = quantised(*QLORA[name], folder)
    gathered = []
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "false")  # so that it is put back
    first = trainer_on("fsdp", folder, models[0], make_rows(), **options)
    expected = update_of(first)
    with monkeypatch.context() as patch:
        patch.setattr(first, "_save", lambda folder, state_dict: gathered.extend(state_dict.values()))
        first.save_model()
    assert all(each.is_floating_point() for each in gathered)
    resumed = trainer_on("fsdp", folder, models[1], make_rows(), **options)
    assert_same(update_of(resumed, str(folder / "run" / "checkpoint-1")), expected, 1e-6)
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "false")
    logits = assert_export_is_the_model(resumed, folder)
    reloaded = PeftModel.from_pretrained(QLORA[name][1](folder / "base"), folder / "run" / "checkpoint-2")
    keep_4bit_trainable(reloaded)
    torch.testing.assert_close(reloaded(input_ids=torch.arange(30)[None]).logits, logits, rtol=1e-3, atol=1e-3)


def test_the_usual_recipe_under_trl(folder):
    build, load = QLORA["the usual recipe"]
    model, untouched = quantised(build, load, folder)
    args = fresh_arguments("fsdp", folder, kind=SFTConfig, bf16=False, max_steps=1, learning_rate=1.0)
    args.dataset_kwargs, whole = {"skip_prepare_dataset": True}, layer_bytes(model)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    trainer = LeanSFTTrainer(model, args, collate, Dataset.from_list(make_rows()), processing_class=tokenizer)
    assert assert_step_matches(trainer, untouched).plan.counts.lora_layers and layer_bytes(model) <= 0.55 * whole
