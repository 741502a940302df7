"""Exporting from the folder of a saved adapter, onto the base as it was in training."""

import json
import os
import shutil
import tempfile
import warnings
import weakref
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM, IA3Config, LoHaConfig, LoraConfig, get_peft_model
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, BitsAndBytesConfig

from lean_trainer import get_qalora_model, load_model, save_merged
from lean_trainer.models.note import fingerprint

from ..adapters.bases import quantised
from ..helpers import arguments, assert_same, collate, llama, train, with_lora
from ..zoo import VOCAB, tiny_model
from .test_export import IDS, as_if_trained
from .test_load import _in_fp8 as in_fp8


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


LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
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
    "another RoPE": lambda: with_lora(loaded(llama(), rope_parameters=LINEAR_ROPE)),
    "FP8 in 4 bits": lambda: in_fp8() or with_lora(load_model("stored", load_in_4bit=True)),
    "eager attention": lambda: with_lora(loaded(tiny_model("gemma2"), attn_implementation="eager")),
    "PiSSA": lambda: with_lora(loaded(llama()), init_lora_weights="pissa"),
    "named": lambda: get_peft_model(loaded(llama()), LoraConfig(target_modules="all-linear"), adapter_name="mine"),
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
    model = with_lora(quantised("4bit"))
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


@pytest.mark.parametrize("has_a_note", [True, False])
def test_a_reward_model(has_a_note):
    base = loaded(llama(pad_token_id=0), AutoModelForSequenceClassification.from_pretrained, num_labels=1)
    model = with_lora(base, task_type="SEQ_CLS")
    if has_a_note:
        train(model, collator=lambda rows: collate(rows) | {"labels": torch.ones(len(rows))})
    model.save_pretrained("adapter")
    save_merged("adapter", "merged")
    merged = AutoModelForSequenceClassification.from_pretrained("merged")
    assert_same({"": merged(IDS).logits}, {"": model.eval()(IDS).logits}, 1e-4)


def test_a_base_that_is_itself_a_merged_first_stage_is_refused():
    first = train(with_lora(loaded(llama())), args=arguments(learning_rate=1e-3)).model.merge_and_unload()
    vars(first).pop("peft_config", None)
    train(with_lora(first)).save_model("adapter")
    with pytest.raises(ValueError, match=r"its weights differ in model\.layers\.\*\.mlp.* pass that model"):
        save_merged("adapter", "merged")


def test_an_adapter_that_has_trained_on_since_its_proof_still_merges():
    model = train(with_lora(loaded(llama()))).model
    as_if_trained(model).save_pretrained("adapter")
    assert_exports_as_the_live_model(model)


def scale_a_row(model):
    model.get_input_embeddings().weight.data[7] *= 1.5


def replace_the_files(model):
    tiny_model(model.config.model_type, seed=1, **SIZES).save_pretrained("other")
    os.replace("other/model.safetensors", "base/model.safetensors")


def swap_an_activation(model):
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()


def change_the_stored_config(model):
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))


SIZES = {"hidden_size": 64, "head_dim": 32, "num_hidden_layers": 2}
FOUR_BITS = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
WAYS = [
    AutoModelForCausalLM.from_pretrained,
    lambda folder: AutoModelForCausalLM.from_pretrained(folder, rms_norm_eps=0.1),
    lambda folder: AutoModelForCausalLM.from_pretrained(folder, quantization_config=FOUR_BITS, device_map="cpu"),
    lambda folder: load_model(folder, load_in_4bit=True),
    lambda folder: load_model(folder, num_hidden_layers=1),
]
ATTENTION = {"target_modules": ["q_proj", "o_proj"]}
ADAPTERS = [
    lambda: LoraConfig(**ATTENTION),
    lambda: LoraConfig(**ATTENTION, use_dora=True, modules_to_save=["lm_head"], task_type="CAUSAL_LM"),
    lambda: IA3Config(**ATTENTION, feedforward_modules=[]),
    lambda: LoHaConfig(target_modules=["lm_head"]),
]
HARMLESS = [lambda model: None, change_the_stored_config]


@pytest.mark.falls_back
@settings(max_examples=25, phases=[Phase.generate])
@given(
    family=st.sampled_from(["llama", "mistral", "mixtral", "olmo2"]),
    load=st.sampled_from(WAYS),
    adapter=st.sampled_from(ADAPTERS),
    change=st.sampled_from([*HARMLESS, scale_a_row, replace_the_files, swap_an_activation]),
    by_the_trainer=st.booleans(),
)
def test_any_export_from_a_folder_is_the_trained_model_or_is_refused(family, load, adapter, change, by_the_trainer):
    with chdir(tempfile.mkdtemp(dir=".")):
        tiny_model(family, **SIZES).save_pretrained("base")
        change(base := load("base"))
        trainer = train(model := get_peft_model(base, adapter()), lean={"audit": False})
        (trainer.save_model if by_the_trainer else model.save_pretrained)("adapter")
        try:
            save_merged("adapter", "merged")
        except ValueError as error:
            assert change not in HARMLESS and "is not the one that the adapter" in str(error)
            return
        merged = AutoModelForCausalLM.from_pretrained("merged")
        assert_same({"": merged(IDS).logits}, {"": model.eval()(IDS).logits}, 1e-4)


def test_a_fingerprint_keeps_no_tensor_from_block_to_block():
    """Each would pin a freed block in the heap, which took hundreds of MiB on a mixture of experts."""

    class Live(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                live[id(result)] = result
            counts.append(len(live))
            return result

    live, counts = weakref.WeakValueDictionary(), []
    model = tiny_model("qwen3_moe", num_hidden_layers=2, num_experts=32).requires_grad_(False)
    with Live():
        assert fingerprint(model, torch.float32)
    assert 0 < max(counts) < 32
