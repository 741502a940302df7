"""Two ranks under FSDP2 and ZeRO-3: the fused layers, the traffic and 4-bit weights."""

import warnings

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import DPOConfig, DPOTrainer, SFTConfig

from lean_trainer import LeanDPOTrainer, LeanSFTTrainer, LeanTrainer, load_model, save_merged
from lean_trainer.layers import gated_mlp
from lean_trainer.memory.footprint import footprint, local_bytes
from lean_trainer.memory.layer_scope import Layers
from lean_trainer.memory.store import as_bytes
from lean_trainer.modules.parts import is_4bit, keep_4bit_trainable
from lean_trainer.modules.sharding import gathered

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
    def measured(mode, kind=LeanTrainer, lean=None):
        model = with_lora(llama(max_position_embeddings=512, **WIDE))
        rows = make_rows([500 - 9 * index for index in range(8)])
        return SecondStep(trainer_on(mode, folder, model, rows, kind, lean, max_steps=2))

    ours, ddp, stock = measured("fsdp"), measured("ddp"), measured("fsdp", Trainer)
    print(f"saved {ours.saved / ddp.saved:.1%} of DDP's, and sent {ours.sent / stock.sent:.1%} of Trainer's")
    assert 0 < ours.saved <= 1.05 * ddp.saved < 0.7 * stock.saved
    assert 0 < ours.sent <= stock.sent
    tight = measured("fsdp", lean={"max_tokens_per_forward": 1000})
    print(f"in as many packs as micro-batches it sent {tight.sent / stock.sent:.1%}")
    assert 0 < tight.sent_floats <= stock.sent_floats


@pytest.mark.parametrize("accumulation", [1, 2])
def test_fsdp_keeps_whole_gradients_only_where_trainer_would_and_the_budget_counts_them(accumulation, folder):
    model, scattered = llama(), []
    whole, layer, head = (footprint(each, "sgd").weights for each in (model, model.model.layers[0], model.lm_head))
    shape = {"gradient_accumulation_steps": accumulation, "per_device_train_batch_size": 4 // accumulation}
    trainer = trainer_on("fsdp", folder, model, make_rows(), lean={"max_tokens_per_forward": 20}, **shape)
    trainer.accelerator.backward = lambda loss, backward=trainer.accelerator.backward: (
        backward(loss) or scattered.append(model.lm_head.weight.grad is not None)
    )
    fixed = assert_step_matches(trainer, llama())._lean_run.planner.budget.fixed
    assert len(scattered) > 1 and scattered[0] == (accumulation == 1)
    assert fixed.gradients == pytest.approx(whole / 2 + whole * (accumulation > 1), rel=0.02)
    assert fixed.weights == pytest.approx(whole / 2 + 3 * layer + 2 * head, rel=0.02)


def test_the_budget_counts_ddps_copy_of_the_gradients(folder):
    trainer = assert_step_matches(trainer_on("ddp", folder, llama(), make_rows()), llama())
    assert trainer._lean_run.planner.budget.fixed.gradients == 2 * footprint(llama(), "sgd").gradients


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

    trainer.accelerator.backward = lambda loss, backward=trainer.accelerator.backward, **options: (
        note() or backward(loss, **options)
    )
    assert assert_step_matches(trainer, untouched).plan.counts.mlps and sizes == [0]


@pytest.mark.parametrize(("name", "lean"), [("full", {}), ("lora", {}), ("lora", {"fused_lora": False})])
def test_zero3_prefetches_in_a_steady_step_and_the_stock_model_runs_after_it(name, lean, folder):
    joined()
    model, untouched, is_traced = MODELS[name](), MODELS[name](), []
    trainer = trainer_on("zero3", folder, model, shared_rows(), lean=lean, max_steps=4, learning_rate=0.0)

    def note(*_):
        is_traced.append(trainer.model_wrapped.optimizer.parameter_offload.get_param_coordinator().is_complete_trace())

    trainer.accelerator.backward = lambda loss, backward=trainer.accelerator.backward, **options: (
        note() or backward(loss, **options)
    )
    trainer.train()
    assert is_traced[-1] and trainer.plan["regroup"].enabled and trainer.plan["share_prefixes"].enabled
    batch = collate(make_rows())
    torch.testing.assert_close(model(**batch).loss, untouched(**batch).loss)


def test_zero3_gathers_nothing_more_after_a_probe_has_failed(folder):
    joined()
    model = llama()
    (trainer := trainer_on("zero3", folder, model, make_rows())).train()
    with pytest.raises(IndexError):
        trainer._lean_run.known.subject.call(input_ids=torch.tensor([[10**6]]))
    assert model.lm_head.weight.numel() == 0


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
    unset_hf_deepspeed_config()  # or transformers would partition the next model that it loads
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
@pytest.mark.parametrize("mode", ["zero2", "zero3"])
def test_4_bit_weights_under_zero(mode, name, folder):
    model, untouched = quantised(*QLORA[name], folder)
    trainer = assert_step_matches(trainer_on(mode, folder, model, make_rows()), untouched)
    assert all_fused(trainer) and trainer.plan.counts.lora_layers


@pytest.mark.parametrize("mode", ["zero2", "zero3"])
def test_zero_in_bf16_does_not_cast_codes_that_are_stored_as_floats(mode, folder):
    load = by_transformers(bnb_4bit_quant_storage=torch.float32)
    model, untouched = quantised(lambda: llama(**WIDE), load, folder)
    settings = fresh_arguments(mode, folder).deepspeed | {"bf16": {"enabled": True}}
    trainer_on(mode, folder, model, make_rows(), deepspeed=settings, bf16=True).train()
    pairs = zip(model.modules(), untouched.modules(), strict=True)
    codes = [(gathered(ours.weight), stock.weight.data) for ours, stock in pairs if is_4bit(ours)]
    assert model.lm_head.weight.dtype == torch.bfloat16 and len(codes) == 14
    assert all(torch.equal(as_bytes(ours), as_bytes(stock)) for ours, stock in codes)


@pytest.mark.parametrize("name", ["the usual recipe", "experts"])
@pytest.mark.parametrize("mode", ["fsdp", "zero2", "zero3"])
def test_sharded_qlora_saves_resumes_and_merges(mode, name, folder, monkeypatch):
    options = {"max_steps": 2, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1}
    if mode == "fsdp":
        options["fsdp_config"] = {"version": 2, "cpu_ram_efficient_loading": True}
    models = quantised(*QLORA[name], folder)
    written = []
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "false")  # so that it is put back
    first = trainer_on(mode, folder, models[0], make_rows(), **options)
    expected = update_of(first)
    with monkeypatch.context() as patch:
        patch.setattr(first, "_save", lambda folder, state_dict: written.extend((state_dict or {}).values()))
        first.save_model()
    assert mode == "zero2" or all(each.is_floating_point() for each in written)
    resumed = trainer_on(mode, folder, models[1], make_rows(), **options)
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


@pytest.mark.parametrize("mode", ["ddp", "fsdp", "zero3"])
def test_a_checkpoint_under_trls_defaults(mode, folder):
    """The arguments come first, so that under ZeRO-3 `from_pretrained` partitions the weights as it loads them."""
    base, rows = saved(llama(), folder / "base"), Dataset.from_list(shared_rows())
    untouched = with_lora(AutoModelForCausalLM.from_pretrained(base), task_type="CAUSAL_LM")
    saved(untouched, folder / "adapter")
    options = {"bf16": False, "max_steps": 1, "learning_rate": 1.0, "ddp_find_unused_parameters": None}
    args = fresh_arguments(mode, folder, kind=SFTConfig, checkpointing={}, **options)
    args.dataset_kwargs = {"skip_prepare_dataset": True}
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder / "adapter", is_trainable=True)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    trainer = assert_step_matches(LeanSFTTrainer(model, args, collate, rows, processing_class=tokenizer), untouched)
    assert all(trainer.plan[name].enabled for name in ("fused_loss", "regroup", "fused_lora", "fused_layers", "audit"))


@pytest.mark.parametrize("mode", ["fsdp", "zero3"])
def test_dpo_with_a_sharded_reference_model(mode, folder):
    joined()
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    base = saved(llama(vocab_size=len(tokenizer), hidden_size=16, head_dim=8), folder / "base")
    rows = [{"prompt": f"Count from {n} to", "chosen": " one" * (1 + n % 5), "rejected": " no"} for n in range(24)]
    updates = []
    for kind in (DPOTrainer, LeanDPOTrainer):
        args = fresh_arguments(mode, folder, kind=DPOConfig, bf16=False, remove_unused_columns=True, learning_rate=0.1)
        models = [AutoModelForCausalLM.from_pretrained(base) for _ in range(2)]
        trainer = kind(*models, args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
        updates.append(update_of(trainer))
    assert_same(updates[1], updates[0], 1e-3)
    assert trainer.plan["unpad"].enabled and trainer.plan["fused_layers"].enabled
