"""Every method and LoRA variant of the installed PEFT, with adapters that are not zero, against Trainer."""

import dataclasses

import peft
import pytest
import torch
from peft.tuners.lora import config as lora_configs

from lean_trainer.probes.origin import POSITION_WISE_METHODS, read_origin

from ..checks.test_foreign_code import same_as_trainer
from ..helpers import assert_step_matches, llama, shared_rows

TARGETS = {"target_modules": ["q_proj", "v_proj", "down_proj"], "task_type": "CAUSAL_LM"}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
OPTIONS = {
    "ADALORA": {"total_step": 9, "init_r": 4, "target_r": 2, "orth_reg_weight": 0.5},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 3, "adapter_layers": 1, "task_type": "CAUSAL_LM", "target_modules": None},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 50},
    "GRALORA": {"r": 4},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": {"r": 8},
    "OFT": {"oft_block_size": 8},
    "PSOFT": {"r": 4},
    "ROAD": {"group_size": 8},
    "SHADOW": {"target_modules": None},
    "SHIRA": {"r": 2},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [10, 30]},
    "VBLORA": {"vector_length": 8},
    "WAVEFT": {"n_frequency": 50},
    "UNILORA": {"theta_d_length": 16},
}
# These need more than a config and token ids: task ids, a template's token types, or other adapters on disk.
NEED_MORE = {"MULTITASK_PROMPT_TUNING", "POLY", "CPT", "XLORA"}
VARIANTS = {
    "dora": lambda: {"use_dora": True},
    "bdlora": lambda: {"use_bdlora": lora_configs.BdLoraConfig(["q_proj", "v_proj"], ["down_proj"], nblocks=2)},
    "mica": lambda: {"init_lora_weights": "mica"},
    "kasa": lambda: {"kasa_config": lora_configs.KasaConfig()},
    "velora": lambda: {"velora_config": lora_configs.VeloraConfig(num_groups=4)},
    "monteclora": lambda: {"monteclora_config": lora_configs.MontecloraConfig()},
}
METHODS = sorted({method.value for method in peft.PEFT_TYPE_TO_CONFIG_MAPPING} - NEED_MORE)


def build(method, **more):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    names = {field.name for field in dataclasses.fields(kind)}
    options = (PROMPT if "num_virtual_tokens" in names else TARGETS) | OPTIONS.get(method, {}) | more
    torch.manual_seed(1)
    model = peft.get_peft_model(llama(), kind(**{name: value for name, value in options.items() if name in names}))
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


@pytest.mark.parametrize("method", METHODS)
def test_a_method_is_regrouped_only_if_it_treats_each_position_alone(method, request):
    if method in ("ADALORA", "SHADOW"):  # they add a term to the loss
        request.applymarker(pytest.mark.falls_back)
    is_prompt = issubclass(peft.PEFT_TYPE_TO_CONFIG_MAPPING[method], peft.PromptLearningConfig)
    if is_prompt:  # Trainer misses the label that follows a virtual token
        trainer = assert_step_matches(build(method), shared_rows())
    else:
        shape = (8, 1) if method == "ADALORA" else (2, 4)  # Trainer adds its penalty once for each micro-batch
        trainer = same_as_trainer(lambda: build(method), shared_rows(), shape=shape, learning_rate=0.01)
        assert method in ("ADALORA", "SHADOW") or not any("fell back" in text for text in trainer.warned)
    assert trainer.plan["regroup"].enabled == (method in POSITION_WISE_METHODS and method != "ADALORA")
    assert trainer.plan["share_prefixes"].enabled == (method in POSITION_WISE_METHODS and not is_prompt)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_of_lora(variant):
    trainer = same_as_trainer(lambda: build("LORA", **VARIANTS[variant]()), shared_rows())
    assert trainer.plan["regroup"].enabled == (variant not in ("velora", "monteclora")) and not trainer.warned


def test_a_method_that_is_not_listed_runs_the_stock_way():
    assert not NEED_MORE & POSITION_WISE_METHODS
    model = build("LORA")
    model.peft_config["default"].peft_type = "NEXT_YEARS"
    assert "NEXT_YEARS is not known" in read_origin(model).needs_stock_batches
