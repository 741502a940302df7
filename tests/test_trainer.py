"""Custom objectives, resuming, and leaving no trace."""

import copy
import inspect
import logging
import os
import pickle
import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import HfArgumentParser, Trainer, TrainerCallback

from lean_trainer import LeanConfig, LeanMixin, LeanTrainer

from .helpers import (
    Allocations,
    arguments,
    assert_same,
    collate,
    llama,
    losses,
    make_rows,
    make_trainer,
    run_python,
    train,
    weights,
    with_lora,
)
from .zoo import VOCAB, tiny_config, tiny_model


def token_losses(model, inputs):
    logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:], reduction="none")


def per_sample(model, inputs):
    return (token_losses(model, inputs).sum(1) / (inputs["labels"][:, 1:] != -100).sum(1)).mean()


def pairwise(model, inputs):
    first, second = token_losses(model, inputs).sum(1)
    return -F.logsigmoid(0.1 * (first - second))


def distillation(model, inputs):
    student = model(input_ids=inputs["input_ids"]).logits
    with torch.no_grad(), model.disable_adapter():
        teacher = model(input_ids=inputs["input_ids"]).logits
        target = (2 * teacher).softmax(-1)  # sharpened, as a divergence near 0 is mostly fp32's rounding
    return F.kl_div(student.log_softmax(-1), target, reduction="batchmean")


def assert_same_weights(build, ours, stock=Trainer, steps=2, **kwargs):
    models = build(), build()
    start = weights(models[0])
    options = kwargs.pop("options", {})
    trainers = [
        train(model, kind=kind, args=arguments(2, 2, max_steps=steps, **options), **kwargs)
        for model, kind in zip(models, (ours, stock), strict=True)
    ]
    assert_same(*({name: value - start[name] for name, value in weights(model).items()} for model in models), 1e-4)
    assert losses(trainers[0]) == pytest.approx(losses(trainers[1]), rel=1e-5)
    return trainers[0]


@pytest.mark.falls_back
@pytest.mark.parametrize("objective", [per_sample, pairwise, distillation])
@pytest.mark.parametrize("above", [True, False])
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
def test_a_custom_objective_reaches_stocks_weights(objective, above, targets):
    class Custom(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return objective(model, inputs)

    ours = type("Ours", (Custom, LeanTrainer) if above else (LeanMixin, Custom), {})
    trainer = assert_same_weights(lambda: with_lora(llama(), target_modules=targets), ours, Custom)
    assert "compute_loss" in trainer.plan["regroup"].reason
    assert trainer.plan["fused_loss"].enabled == ("lm_head" not in targets)


@pytest.mark.parametrize("above", [True, False])
def test_an_overridden_training_step_sees_the_users_batches(above):
    class Custom(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            assert len(inputs["input_ids"]) == 2
            return super().training_step(model, inputs, num_items_in_batch * 2)

    assert_same_weights(llama, type("Ours", (Custom, LeanTrainer) if above else (LeanMixin, Custom), {}), Custom)


def test_compute_loss_func_keeps_the_saving():
    def loss(outputs, labels, num_items_in_batch):
        flat = outputs.logits[:, :-1].reshape(-1, VOCAB)
        return (
            F.cross_entropy(flat, labels[:, 1:].flatten(), torch.linspace(1, 2, VOCAB), reduction="sum")
            / num_items_in_batch
        )

    assert assert_same_weights(llama, LeanTrainer, compute_loss_func=loss).plan["fused_loss"].enabled


def test_label_smoothing_matches_and_keeps_the_saving():
    plan = assert_same_weights(llama, LeanTrainer, options={"label_smoothing_factor": 0.1}).plan
    assert plan["fused_loss"].enabled and plan["regroup"].enabled


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_seq2seq_trains_as_under_stock(smoothing):
    def build():
        torch.manual_seed(0)
        config = transformers.T5Config(
            vocab_size=VOCAB,
            d_model=16,
            d_kv=8,
            d_ff=16,
            num_layers=1,
            num_heads=2,
            dropout_rate=0.0,
            decoder_start_token_id=0,
        )
        return transformers.T5ForConditionalGeneration(config)

    def collator(rows):
        batch = collate(rows)
        return batch | {"decoder_input_ids": batch["input_ids"].roll(1, 1)}

    trainer = assert_same_weights(build, LeanTrainer, collator=collator, options={"label_smoothing_factor": smoothing})
    assert not trainer.plan["regroup"].enabled and trainer.plan["fused_loss"].enabled


def test_a_classifier_trains_as_under_stock():
    def build():
        torch.manual_seed(0)
        return transformers.AutoModelForSequenceClassification.from_config(tiny_config("llama", pad_token_id=0))

    def collator(rows):
        return collate(rows) | {"labels": torch.tensor([len(row["labels"]) % 2 for row in rows])}

    assert not assert_same_weights(build, LeanTrainer, collator=collator).plan["fused_loss"].enabled


def test_the_mixin_has_to_come_before_trainer():
    with pytest.raises(TypeError, match="List it first"):
        type("Ours", (Trainer, LeanMixin), {})


@pytest.mark.parametrize("stop", [3, 5], ids=["first epoch", "second epoch"])
def test_resuming_reaches_the_same_weights(stop):
    def run(resume):
        model = with_lora(llama(attention_dropout=0.2), lora_dropout=0.2)
        options = {"optim": "adamw_torch", "learning_rate": 0.01, "train_sampling_strategy": "random"}
        args = arguments(2, 2, max_steps=6, save_strategy="steps", save_steps=1, **options)
        make_trainer(model, make_rows() + make_rows(seed=1), args=args).train(resume)
        return weights(model)

    straight = run(None)
    assert_same(run(f"out/checkpoint-{stop}"), straight, 0)


@pytest.mark.parametrize("kinds", [(LeanTrainer, Trainer), (Trainer, LeanTrainer)])
def test_stock_and_lean_resume_each_other(kinds):
    models = llama(), llama()
    args = arguments(2, 2, max_steps=2, save_strategy="steps", save_steps=1, optim="adamw_torch", adam_epsilon=0.01)
    train(models[0], kind=kinds[0], args=args)
    make_trainer(models[1], kind=kinds[1], args=args).train("out/checkpoint-1")
    assert_same(weights(models[1]), weights(models[0]))


def test_what_is_saved_loads_without_this_package():
    model = llama()
    args = arguments(save_strategy="steps", save_steps=1, checkpointing={})
    train(model, args=args)
    torch.save(model.eval()(torch.arange(9)[None]).logits.detach(), "logits.pt")
    script = (
        "import sys; sys.modules['lean_trainer'] = None; import torch, transformers;"
        "model = transformers.AutoModelForCausalLM.from_pretrained('out/checkpoint-1');"
        "torch.load('out/checkpoint-1/training_args.bin', weights_only=False);"
        "print(torch.allclose(model(torch.arange(9)[None]).logits, torch.load('logits.pt'), atol=1e-6))"
    )
    assert run_python("-c", script).split()[-1] == "True"


def model_state(model):
    state = [{key: id(value) for key, value in vars(module).items() if key != "training"} for module in model.modules()]
    hooks = [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()]
    return state, hooks, model.config.to_dict(), model.config._attn_implementation


def library_state():
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    names = ["torch.nn.functional", "torch.utils.checkpoint", "transformers.trainer", "peft.tuners.lora.layer"]
    owners = [sys.modules[name] for name in [*names, "transformers.models.llama.modeling_llama"]]
    owners += [value for owner in owners for value in vars(owner).values() if isinstance(value, type)]
    functions = [{key: value for key, value in vars(owner).items() if callable(value)} for owner in owners]
    environment = {key: value for key, value in os.environ.items() if key != "PYTEST_CURRENT_TEST"}
    return functions, dict(ALL_ATTENTION_FUNCTIONS), dict(ALL_MASK_ATTENTION_FUNCTIONS), environment


@pytest.mark.parametrize("fails", [False, True])
def test_a_step_leaves_no_trace(fails):
    model, batches, states = with_lora(llama()), [], []

    class Watch(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            states.append((model_state(model), library_state()))

    def collator(rows):
        batches.append((batch := collate(rows), copy.deepcopy(batch)))
        return batch

    def fail(gradient):
        if fails:
            raise KeyError("midway")

    next(p for p in model.parameters() if p.requires_grad).register_hook(fail)
    args = arguments(checkpointing={})
    trainer = make_trainer(model, args=args, collator=collator, callbacks=[Watch()], lean={"offload": "disk"})
    with pytest.raises(KeyError, match="midway") if fails else torch.enable_grad():
        trainer.train()
    assert (model_state(model), library_state()) == states[0]
    assert all(batch.keys() == kept.keys() and all(batch[k].equal(kept[k]) for k in kept) for batch, kept in batches)


def test_checks_draw_no_random_numbers():
    def collator(rows):
        random.random(), np.random.rand(), torch.rand(1)
        return collate(rows)

    def final_state(kind):
        train(llama(), kind=kind, collator=collator)
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    assert final_state(LeanTrainer) == final_state(Trainer)


def test_generate_works_from_a_callback():
    class Generate(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            answers.append(model.generate(torch.tensor([[9, 10]]), max_new_tokens=5, do_sample=False).tolist())

    answers = []
    assert_same_weights(llama, LeanTrainer, callbacks=[Generate()])
    assert answers[:2] == answers[2:]


def test_the_plan_shows_once_and_the_logs_gain_two_fields(caplog):
    with caplog.at_level(logging.WARNING, "lean_trainer"):
        trainer = train(with_lora(llama()), args=arguments(2, 2, max_steps=2))
    assert caplog.text.count("lean_trainer plan") == 1 and "14 of 14 LoRA layers" in caplog.text
    assert list(trainer.plan) == [*vars(LeanConfig()), "checkpointing", "half_precision"]
    assert "<td" in trainer.plan._repr_html_()
    assert not any("decided" in each.reason for each in trainer.plan.values())
    for entry in trainer.state.log_history:
        assert entry["peak_memory_mib"] > 100 and entry["supervised_tokens_per_second"] > 0
    assert trainer._lean_meter.tokens == (collate(make_rows())["labels"][:, 1:] != -100).sum()


def test_direct_calls_work_as_on_stock():
    model, batch = llama(), collate(make_rows([100, 100]))
    with Allocations() as made:
        loss = make_trainer(model, lean={"loss_chunk_tokens": 8}).compute_loss(model, dict(batch))
    assert made.rows[VOCAB] == 8
    assert loss.item() == pytest.approx(model(**batch).loss.item())


def test_model_init_makes_a_fresh_run():
    trainer = make_trainer(None, model_init=lambda: llama())
    first = trainer.train().training_loss
    assert trainer.train().training_loss == first and trainer.plan["fused_lora"].reason.startswith("no LoRA")


def test_forwards_that_transformers_resets_on_a_change_of_mode_do_no_harm():
    tiny_model("llama").save_pretrained("base")  # a loaded model chooses its kernels anew at each train() and eval()
    options = {"eval_strategy": "steps", "eval_steps": 1, "checkpointing": {}}
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert_same_weights(lambda: with_lora(load("base")), LeanTrainer, eval_dataset=make_rows(), options=options)


@pytest.mark.parametrize(
    "fields",
    [
        {"offload": "gpu"},
        {"label_check": True},
        {"fused_loss": "no"},
        {"loss_chunk_tokens": 0},
        {"max_tokens_per_forward": 1.5},
        {"embedding_learning_rate": -1},
        {"offload_dir": 3},
        {"fuse_loss": True},
        *({"memory_budget": size} for size in ("lots", "14 G B", "-1GB", "0GB", 0, True, "", float("nan"))),
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))}.*; use"):
        LeanTrainer(llama(), lean=fields)


def test_the_config_is_filled_from_flags():
    flags = ["--memory_budget", "14GB", "--no_regroup", "--offload", "disk", "--loss_chunk_tokens", "64"]
    (config,) = HfArgumentParser(LeanConfig).parse_args_into_dataclasses(flags)
    assert config == LeanConfig(memory_budget="14GB", regroup=False, offload="disk", loss_chunk_tokens=64)


def test_the_signature_is_trainers_with_lean():
    assert list(inspect.signature(LeanTrainer).parameters) == [*inspect.signature(Trainer).parameters, "lean"]
    assert inspect.signature(type("Mine", (LeanTrainer,), {})) == inspect.signature(LeanTrainer)
