from types import SimpleNamespace

import pytest
import torch
from peft import IA3Config, PromptTuningConfig, get_peft_model

from lean_trainer import prepare_for_training
from lean_trainer.adapters.prepare import mend_precision

from ..helpers import (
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
from ..zoo import tiny_model
from .bases import quantised

IDS = torch.tensor([[9, 10, 11]])


def state(model):
    parameters = {name: (p.dtype, p.requires_grad, p.data_ptr()) for name, p in model.named_parameters()}
    return parameters, [len(module._forward_hooks) for module in model.modules()]


def assert_usable(model, **options):
    """A second call changes nothing, it generates, and it trains with and without autocast."""
    before = state(model)
    assert state(prepare_for_training(model, **options)) == before
    assert model.generate(input_ids=IDS, min_new_tokens=2, max_new_tokens=2).shape == (1, 5)
    for bf16 in (False, True):
        trainer = train(model, args=arguments(bf16=bf16))
        assert trainer.kept.gradients.keys() == weights(model).keys() and trainer.plan["fused_loss"].enabled


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adapters_train_in_the_chosen_dtype_on_a_frozen_base(dtype):
    model = with_lora(llama().bfloat16(), use_dora=True, modules_to_save=["lm_head", "embed_tokens"]).requires_grad_()
    assert prepare_for_training(model, trainable_dtype=dtype) is model
    for name, parameter in model.named_parameters():
        trains = "lora_" in name or "modules_to_save" in name
        assert (parameter.requires_grad, parameter.dtype) == (trains, dtype if trains else torch.bfloat16), name
    assert_usable(model, trainable_dtype=dtype)


@pytest.mark.parametrize(
    "config",
    [
        IA3Config(task_type="CAUSAL_LM"),
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
def test_other_adapters_stay_trainable(config):
    model = get_peft_model(llama().bfloat16(), config)
    names = weights(model).keys()
    assert weights(prepare_for_training(model)).keys() == names
    assert_usable(model)


def test_trainable_tokens_and_biases_stay_trainable():
    model = with_lora(llama(mlp_bias=True).bfloat16(), bias="all", trainable_token_indices=[9, 10])
    names = weights(model).keys()
    assert weights(prepare_for_training(model, trainable_dtype=torch.bfloat16)).keys() == names
    assert_usable(prepare_for_training(model))


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_fp32_norms_leave_the_activations_in_half_precision(model_type):
    model = prepare_for_training(with_lora(tiny_model(model_type).bfloat16()), fp32_norms=True)
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    assert {norm.weight.dtype for norm in norms} == {torch.float32}
    assert {hidden.dtype for hidden in model(IDS, output_hidden_states=True).hidden_states} == {torch.bfloat16}
    assert_usable(model, fp32_norms=True)


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_4bit_model_keeps_its_frozen_dtypes_and_ties(order):
    model = quantised("4bit", dtype=torch.bfloat16)
    model.lm_head.weight = model.model.embed_tokens.weight
    dtypes = [parameter.dtype for parameter in model.parameters()]
    model = with_lora(prepare_for_training(model)) if order == "before" else prepare_for_training(with_lora(model))
    assert [parameter.dtype for parameter in model.parameters() if not parameter.requires_grad] == dtypes
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert_usable(model)


@pytest.mark.parametrize("dtype", [torch.float32, None])
@pytest.mark.parametrize("frozen", ["norm", "embed", "lm_head"])
def test_full_fine_tuning_chooses_what_trains(frozen, dtype):
    options = {{"norm": "train_norms", "embed": "train_embeddings", "lm_head": "train_head"}[frozen]: False}
    model = prepare_for_training(llama().bfloat16(), trainable_dtype=dtype, **options)
    for name, parameter in model.named_parameters():
        trains = frozen not in name
        assert (parameter.requires_grad, parameter.dtype) == (trains, dtype if dtype and trains else torch.bfloat16)
    assert_usable(model, trainable_dtype=dtype, **options)


def test_contradictions_are_refused():
    with pytest.raises(ValueError, match="one tied weight"):
        prepare_for_training(llama(tie_word_embeddings=True), train_head=True, train_embeddings=False)
    with pytest.raises(ValueError, match="modules_to_save"):
        prepare_for_training(with_lora(llama()), train_head=True)
    with pytest.raises(ValueError, match="trainable_dtype"):
        prepare_for_training(llama(), trainable_dtype=torch.float16)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp16_trainable_weights_are_mended_under_a_scaler(device):
    model = with_lora(llama().half().float(), modules_to_save=["lm_head"]).half().float().to(device)
    expected = reference(model, collate(make_rows()))[1]
    trainer = make_trainer(
        model.half(), args=arguments(fp16=True, use_cpu=device == "cpu", max_grad_norm=1e6, checkpointing={})
    )
    trainer.accelerator.scaler, trainer.accelerator.native_amp = torch.amp.GradScaler(device, init_scale=1024), True
    with pytest.warns(UserWarning, match="cast to fp32"):
        trainer.train()
    assert {weight.dtype for weight in weights(model).values()} == {torch.float32}
    assert not trainer.accelerator.optimizer_step_was_skipped and trainer.plan["fused_lora"].enabled
    assert_same(trainer.kept.gradients, expected, 2**-6)


def test_bf16_on_a_card_without_it_warns_with_the_remedy(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    with pytest.warns(UserWarning, match="fp16=True"):
        mend_precision(llama(), SimpleNamespace(scaler=None, mixed_precision="bf16", device=torch.device("cuda")))
