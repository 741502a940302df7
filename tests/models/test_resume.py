"""Every weight that trains is saved and comes back, whatever cuts a checkpoint off."""

import os
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

from lean_trainer import LeanTrainer

from ..adapters.test_peft_methods import METHODS, build
from ..helpers import (
    arguments,
    assert_same,
    collator_for,
    llama,
    make_rows,
    make_trainer,
    train,
    wake_adapters,
    weights,
    with_lora,
)
from ..zoo import BUILDABLE, in_tiers, tiny_model
from .kills import states_of
from .test_load import assert_same_logits

SAVING = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}


def assert_resumes(make_model, kinds=None, **options):
    """Two steps equal one step, a resume and another. The resumed model starts from other weights that train."""
    trainers = []
    for resume in (None, "out/checkpoint-1"):
        model, args = make_model(), arguments(2, 1, learning_rate=0.01, **SAVING | {"save_steps": 9 if resume else 1})
        for parameter in (each for each in model.parameters() if each.requires_grad and resume):
            parameter.data.mul_(0.5)
        kind = {"kind": kinds[len(trainers)]} if kinds else {"lean": {"audit": False}}
        trainers.append(make_trainer(model, make_rows([9, 7, 8, 6]), args=args, **kind, **options))
        trainers[-1].train(resume)
    assert_same(weights(trainers[1].model), weights(trainers[0].model), 1e-6)


def lora_wherever_peft_allows(model):
    torch.manual_seed(0)
    if model.config.model_type == "reformer":  # its reversible layers have no backward otherwise
        model.enable_input_require_grads()
    excluded = ["out_proj", "conv1d", "router", "o_a_proj"]
    return wake_adapters(get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", exclude_modules=excluded)))


@pytest.mark.falls_back
@pytest.mark.parametrize("model_type", in_tiers(BUILDABLE, every=12))
def test_every_architecture_resumes_in_full_and_with_lora(model_type):
    original = tiny_model(model_type)
    original.save_pretrained("base")

    def load():
        return type(original).from_pretrained("base", config=type(original.config).from_pretrained("base"))

    assert_resumes(load, collator=collator_for(original))
    assert_resumes(lambda: lora_wherever_peft_allows(load()), collator=collator_for(original))


@pytest.mark.falls_back
@pytest.mark.parametrize("method", in_tiers(METHODS, every=4))
def test_every_peft_method_resumes(method):
    assert_resumes(lambda: build(method))


def named():
    torch.manual_seed(1)
    return wake_adapters(get_peft_model(llama(), LoraConfig(target_modules="all-linear"), adapter_name="mine"))


class BestIsTheFirst(TrainerCallback):
    def on_evaluate(self, args, state, control, model, metrics, **kwargs):
        metrics["eval_loss"] = state.global_step
        self.first = getattr(self, "first", None) or weights(model)


@pytest.mark.parametrize("make_model", [named, lambda: with_lora(llama()), lambda: tiny_model("qwen3_moe")])
@pytest.mark.parametrize("limit", [None, 1])
def test_the_best_step_comes_back_at_the_end(make_model, limit):
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "save_total_limit": limit}
    best, args = BestIsTheFirst(), arguments(**SAVING | options | {"max_steps": 3})
    trainer = train(make_model(), args=args, eval_dataset=make_rows(), callbacks=[best])
    assert_same(weights(trainer.model), best.first, 0)
    assert trainer.state.best_model_checkpoint == os.path.join("out", "checkpoint-1")
    assert len(os.listdir("out")) == (limit or 3)
    assert '"best_model_checkpoint": "out/checkpoint-1"' in Path("out/checkpoint-1/trainer_state.json").read_text()


def test_a_named_adapter_resumes_and_so_do_trainers_checkpoints():
    for kinds in ((LeanTrainer, LeanTrainer), (Trainer, LeanTrainer), (LeanTrainer, Trainer)):
        assert_resumes(named, kinds)


@pytest.mark.parametrize("given", ["out/checkpoint-1", True])
def test_the_arguments_ask_for_resuming(given):
    straight = train(llama(), args=arguments(**SAVING | {"max_steps": 1}))
    stored = Path("out/checkpoint-1/model.safetensors").stat().st_mtime_ns
    resumed = train(llama(seed=1), args=arguments(**SAVING, resume_from_checkpoint=given))
    assert Path("out/checkpoint-1/model.safetensors").stat().st_mtime_ns == stored
    assert_same(weights(resumed.model), weights(train(straight.model).model))


def test_weights_that_a_callback_unfreezes_are_saved_so_that_peft_loads_them():
    class Unfreeze(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(parameter.requires_grad or "norm" in name or "lm_head" in name)

    model = with_lora(llama())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train(model, args=arguments(**SAVING), optimizers=(optimizer, None), callbacks=[Unfreeze()])
    assert_same_logits(PeftModel.from_pretrained(llama(), "out/checkpoint-2"), model)


@pytest.mark.parametrize("file", ["model.safetensors", "adapter_model.safetensors"])
@pytest.mark.parametrize("fault", ["find no place", "lacks 1 "])
def test_a_tensor_too_many_or_too_few_is_an_error(file, fault):
    make_model = llama if file == "model.safetensors" else lambda: with_lora(llama())
    train(make_model(), args=arguments(**SAVING))
    tensors = {name: each.clone() for name, each in load_file(f"out/checkpoint-1/{file}").items()}
    name = next(name for name in tensors if ".1.mlp" in name)
    if fault == "find no place":
        tensors[name.replace(".1.", ".7.")] = tensors[name].clone()
    else:
        del tensors[name]
    save_file(tensors, f"out/checkpoint-1/{file}")
    with pytest.raises(ValueError, match=f"not this model's: .*{fault}"):
        make_trainer(make_model(), args=arguments(**SAVING)).train("out/checkpoint-1")


def test_a_kill_at_any_point_of_a_checkpoint_leaves_one_that_resumes():
    args = arguments(**SAVING, optim="adamw_torch", save_total_limit=1)
    with states_of("out") as states:
        straight = train(with_lora(llama()), args=args)
    assert len(states) > 15
    for state in states:
        args = arguments(**SAVING, optim="adamw_torch", output_dir=state, resume_from_checkpoint=True)
        if not (state / "checkpoint-2").exists():
            assert_same(weights(train(with_lora(llama()), args=args).model), weights(straight.model), 1e-6)
            assert sorted(os.listdir(state)) == ["checkpoint-1", "checkpoint-2"]
        assert sorted(os.listdir(state / "checkpoint-2")) == sorted(os.listdir("out/checkpoint-2"))


def test_a_kill_while_a_model_is_saved_over_another_leaves_one_of_them():
    trainers = make_trainer(llama()), make_trainer(llama(seed=1, num_hidden_layers=1))
    trainers[0].save_model("model")
    with states_of("model") as states:
        trainers[1].save_model("model")
    for state in states:
        loaded = AutoModelForCausalLM.from_pretrained(state)
        assert_same_logits(loaded, trainers[loaded.config.num_hidden_layers == 1].model)


def test_no_token_reaches_a_file():
    args = arguments(**SAVING, hub_token="hf_SECRET")
    args.model_init_kwargs = {"token": "hf_SECRET"}
    trainer = train(with_lora(llama()), args=args)
    trainer.save_model()
    assert not any(b"hf_SECRET" in file.read_bytes() for file in Path("out").rglob("*") if file.is_file())
    assert args.hub_token == "hf_SECRET" and torch.load("out/training_args.bin", weights_only=False).hub_token is None
