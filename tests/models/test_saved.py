"""Exporting from the folder of a saved adapter, onto the base as it was in training."""

import json
import os
import shutil
import warnings
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from lean_trainer import get_qalora_model, load_model, save_merged

from ..adapters.bases import quantised
from ..helpers import arguments, llama, train, with_lora
from ..zoo import VOCAB, tiny_model
from .test_export import IDS, as_if_trained


def loaded(model, load=AutoModelForCausalLM.from_pretrained, **options):
    model.save_pretrained("base")
    return load("base", **options)


def grown():
    model = loaded(llama())
    model.resize_token_embeddings(VOCAB + 4)
    return with_lora(model, modules_to_save=["embed_tokens", "lm_head"])


def mixture():
    return tiny_model("qwen3_moe", hidden_size=64, head_dim=32)


def with_dense_experts():
    settings = quantised("4bit").config.quantization_config
    return loaded(mixture(), quantization_config=settings, device_map="cpu")


MODELS = {
    "dense": lambda: with_lora(loaded(llama())),
    "4bit nested": lambda: with_lora(quantised("4bit nested", head=True)),
    "8bit": lambda: with_lora(quantised("8bit")),
    "torchao": lambda: with_lora(quantised("torchao")),
    "qalora": lambda: get_qalora_model(quantised("4bit"), LoraConfig(target_modules="all-linear")),
    "stored in 4 bits": lambda: with_lora(loaded(quantised("4bit"), device_map="cpu")),
    "4-bit experts": lambda: with_lora(loaded(mixture(), load_model, load_in_4bit=True)),
    "dense experts": lambda: with_lora(with_dense_experts()),
    "added tokens": grown,
}


def assert_exports_as_the_live_model(model, adapter="adapter", **options):
    save_merged(model, "live")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not say how")
        save_merged(adapter, "later", **options)
    live, later = (AutoModelForCausalLM.from_pretrained(each)(IDS).logits for each in ("live", "later"))
    assert (live - later).abs().max() <= 1e-5 * live.abs().max()


@pytest.mark.parametrize("name", MODELS)
def test_what_the_trainer_saved_is_merged_into_the_base_that_it_trained_on(name):
    model = MODELS[name]()
    train(model).save_model("adapter")
    assert_exports_as_the_live_model(model)


def test_checkpoints_and_the_models_own_save_pretrained_carry_the_note_and_peft_reads_them():
    model = with_lora(quantised("4bit"), task_type="CAUSAL_LM")
    trainer = train(model, args=arguments(save_strategy="steps", save_steps=1))
    model.save_pretrained("adapter")
    assert_exports_as_the_live_model(model)
    assert_exports_as_the_live_model(model, Path(trainer.args.output_dir, "checkpoint-1"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Unexpected keyword")
        assert AutoPeftModelForCausalLM.from_pretrained("adapter").peft_config["default"].r


def test_an_adapter_from_elsewhere_is_asked_about():
    model = as_if_trained(with_lora(quantised("4bit")))
    model.save_pretrained("adapter")
    with pytest.warns(UserWarning, match="pass load_in_4bit=True"):
        save_merged("adapter", "dense")
    assert_exports_as_the_live_model(model, load_in_4bit=True)


def test_the_adapters_tokenizer_is_exported():
    with_lora(loaded(llama())).save_pretrained("adapter")
    AutoTokenizer.from_pretrained("distilgpt2").save_pretrained("adapter")
    save_merged("adapter", "merged", load_in_4bit=False)
    assert AutoTokenizer.from_pretrained("merged")("a").input_ids == [64]


def test_bad_input_is_named():
    with pytest.raises(FileNotFoundError, match=r"no adapter_config\.json"):
        save_merged("nowhere", "merged")
    with pytest.raises(TypeError, match="'load_in_4bit' only with the folder"):
        save_merged(llama(), "merged", load_in_4bit=True)
    with_lora(loaded(llama())).save_pretrained("adapter")
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    with pytest.raises(ValueError, match="does not fit LlamaForCausalLM"):
        save_merged("adapter", "merged", load_in_4bit=False)
    shutil.rmtree("base")
    with pytest.raises(OSError, match="Correct `base_model_name_or_path`"):
        save_merged("adapter", "merged", local_files_only=True)
    assert not os.path.exists("merged")
