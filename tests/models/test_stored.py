"""An export is what `save_pretrained` would write, so that other loaders can read it."""

import copy
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from lean_trainer import load_model, save_merged

from ..helpers import collator_for, llama, make_rows, run_python, with_lora
from ..runner.test_multimodal import built
from ..zoo import BUILDABLE, in_tiers, tiny_model
from .test_export import IDS


def stored(folder):
    return {name: each for file in Path(folder).glob("*.safetensors") for name, each in load_file(file).items()}


def shapes(folder):
    return {name: each.shape for name, each in stored(folder).items()}


def trained(model, inputs):
    """One step on `all-linear`, less the layers that PEFT itself refuses or cannot run."""
    torch.manual_seed(0)
    if model.config.model_type == "reformer":  # its reversible layers have no backward otherwise
        model.enable_input_require_grads()
    try:
        adapted = get_peft_model(copy.deepcopy(model), LoraConfig(r=4, target_modules="all-linear")).train()
        loss = adapted(**inputs).logits.square().mean()
    except (ValueError, AttributeError, RuntimeError):
        config = LoraConfig(
            r=4, target_modules="all-linear", exclude_modules=["out_proj", "conv1d", "router", "o_a_proj"]
        )
        adapted = get_peft_model(model, config).train()
        loss = adapted(**inputs).logits.square().mean()
    loss.backward()
    for weight in adapted.parameters():
        if weight.grad is not None:  # some models read a layer's weight without calling it, so its adapter never trains
            weight.data += 0.02 * weight.grad.sign()
    return adapted.eval()


@pytest.mark.parametrize("model_type", in_tiers(BUILDABLE))
def test_every_architecture_has_save_pretraineds_names_and_the_trained_logits(model_type):
    original = tiny_model(model_type)
    original.save_pretrained("base")

    def load(folder, **fields):
        return type(original).from_pretrained(folder, config=type(original.config).from_pretrained(folder, **fields))

    base = load("base")
    # Zamba's layers share weights but not adapters, so their merged weights cannot stay tied.
    untied = {"tie_word_embeddings": False} if model_type.startswith("zamba") else {}
    load("base", **untied).save_pretrained("stock")
    inputs = collator_for(base)(make_rows([9, 9])) | {"labels": None, "use_cache": False}
    model = trained(base, inputs)
    save_merged(model, "merged")
    assert shapes("merged") == shapes("stock") and sorted(os.listdir("merged")) == sorted(os.listdir("stock"))
    with torch.no_grad():
        models = load("merged"), model, original.eval()
        found, expected, before = (torch.manual_seed(0) and each(**inputs).logits for each in models)
    assert (found - expected).abs().max() <= 1e-4 * expected.abs().max() < (before - expected).abs().max()


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3-vl", "mistral3"])
def test_multimodal_classes_keep_their_names(model_type):
    built(model_type)[0].save_pretrained("base")
    save_merged(with_lora(load_model("base")), "merged")
    assert shapes("merged") == shapes("base")


@pytest.mark.parametrize("load_in_4bit", [False, True])
def test_stacked_experts_are_written_one_by_one_across_shards(load_in_4bit):
    tiny_model("mixtral", hidden_size=64, head_dim=32).save_pretrained("base")
    save_merged(with_lora(load_model("base", load_in_4bit=load_in_4bit)), "merged", max_shard_size="40KB")
    assert shapes("merged") == shapes("base") and any(".experts.1.w2." in name for name in shapes("merged"))
    index = json.loads(Path("merged/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == shapes("base").keys()


OLD = """
import sys
sys.modules.update(dict.fromkeys(["kernels", "torchao", "peft", "deepspeed", "hqq"]))
import torch, transformers
assert transformers.__version__.startswith("4.57")
"""
WRITE = """
sizes = dict(vocab_size=512, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
sizes |= dict(num_key_value_heads=2, initializer_range=0.2)
options = {
    "mixtral": dict(rope_theta=70.0),
    "qwen3_moe": dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, rope_theta=70.0),
    "gpt_neox": dict(rotary_emb_base=70, rotary_pct=0.5),
    "llama": dict(tie_word_embeddings=True, rope_theta=70.0, rope_scaling={"rope_type": "linear", "factor": 2.0}),
}
torch.manual_seed(0)
for name in sys.argv[1:]:
    config = transformers.AutoConfig.for_model(name, **sizes, **options[name])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(f"{name}-base")
"""
READ = """
for folder in sys.argv[1:]:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    ids, expected = torch.load(f"{folder}.pt")
    assert (model(ids).logits - expected).abs().max() <= 1e-4 * expected.abs().max(), folder
    print("read", folder)
"""


def test_transformers_4_57_reads_the_export_of_a_checkpoint_that_it_wrote(tmp_path):
    site = tmp_path / "site"
    wanted = ["transformers==4.57.6", "huggingface_hub==0.36.0", "tokenizers==0.22.1"]
    wanted += ["requests", "urllib3", "certifi", "idna", "charset_normalizer"]
    run_python("-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", site, *wanted)
    types = ["mixtral", "qwen3_moe", "gpt_neox", "llama"]
    run_python("-c", OLD + WRITE, *types, PYTHONPATH=str(site))
    for model_type in types:
        model = trained(AutoModelForCausalLM.from_pretrained(f"{model_type}-base"), {"input_ids": IDS})
        save_merged(model, model_type)
        expected = model(IDS).logits.detach()
        torch.save((IDS, expected), f"{model_type}.pt")
        found = AutoModelForCausalLM.from_pretrained(model_type)(IDS).logits
        assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()
    assert run_python("-c", OLD + READ, *types, PYTHONPATH=str(site)).count("read ") == len(types)


@pytest.mark.parametrize("changed", [False, True])
def test_older_spellings_in_the_config_follow_the_model(changed):
    llama().save_pretrained("base")
    config = json.loads(Path("base/config.json").read_text())
    del config["rope_parameters"], config["dtype"]
    Path("base/config.json").write_text(json.dumps(config | {"rope_theta": 70.0, "torch_dtype": "float32"}))
    options = {"rope_parameters": {"rope_type": "default", "rope_theta": 900.0}} if changed else {}
    model = AutoModelForCausalLM.from_pretrained("base", **options)
    save_merged(model, "merged", dtype=torch.bfloat16)
    written = json.loads(Path("merged/config.json").read_text())
    assert written["torch_dtype"] == "bfloat16" and written.get("rope_theta") == (900.0 if changed else 70.0)
    assert AutoModelForCausalLM.from_pretrained("merged").config.rope_parameters == model.config.rope_parameters


def saved_with_older_fields(model, older, newer=()):
    model.save_pretrained("base")
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps({key: config[key] for key in config.keys() - newer} | older))
    return AutoModelForCausalLM.from_pretrained("base")


def test_an_older_field_does_not_tie_a_head_that_was_trained_apart():
    """In LFM2's checkpoints the older field overrides the newer."""
    base = saved_with_older_fields(tiny_model("lfm2", tie_word_embeddings=True), {"tie_embedding": True})
    model = with_lora(base, target_modules=["lm_head"]).eval()
    save_merged(model, "merged")
    assert json.loads(Path("merged/config.json").read_text())["tie_embedding"] is False
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert not merged.config.tie_word_embeddings
    torch.testing.assert_close(merged(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("changed", [False, True])
def test_an_older_field_that_no_longer_describes_the_model_is_left_out(changed):
    older = {"full_attention_interval": 2, "rope_theta": 70.0}
    built = tiny_model("qwen3_next", num_hidden_layers=4, layer_types=["linear_attention", "full_attention"] * 2)
    model = saved_with_older_fields(built, older, newer={"layer_types", "rope_parameters"})
    if changed:
        del model.model.layers[0], model.config.layer_types[0]
        model.config.num_hidden_layers = 3
    save_merged(model, "merged")
    written = json.loads(Path("merged/config.json").read_text())
    assert written.get("full_attention_interval") == (None if changed else 2) and written["rope_theta"] == 70.0


def with_extras(folder, extras):
    save_file(load_file(f"{folder}/model.safetensors") | extras, f"{folder}/with", metadata={"format": "pt"})
    os.replace(f"{folder}/with", f"{folder}/model.safetensors")


@pytest.mark.parametrize("load", [AutoModelForCausalLM.from_pretrained, load_model])
def test_tensors_that_were_skipped_on_loading_are_carried_over(load):
    tiny_model("qwen3_next").save_pretrained("base")
    names = shapes("base")
    extras = {"mtp.fc.weight": torch.randn(4, 8), "model.layers.61.eh_proj.weight": torch.randn(3, 3)}
    with_extras("base", extras | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    save_merged(with_lora(load("base"), target_modules=["q_proj"]), "merged")
    assert shapes("merged").keys() == {*names, *extras}
    assert all(torch.equal(stored("merged")[name], each) for name, each in extras.items())


def test_layers_that_the_user_removed_are_not_carried_over():
    llama(num_hidden_layers=4).save_pretrained("base")
    save_merged(AutoModelForCausalLM.from_pretrained("base", num_hidden_layers=3), "merged")
    assert not any(".layers.3." in name for name in shapes("merged"))


def test_the_cache_is_on_and_the_live_model_keeps_its_setting():
    model = llama(use_cache=False)
    model.generation_config.use_cache = False
    save_merged(model, "merged")
    loaded = AutoModelForCausalLM.from_pretrained("merged")
    assert loaded.config.use_cache and loaded.generation_config.use_cache and not model.config.use_cache


def test_the_token_that_ends_the_templates_turns_stops_generation():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    tokenizer.chat_template = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").chat_template
    model = llama(eos_token_id=tokenizer.eos_token_id)
    save_merged(model, "merged", tokenizer=tokenizer)
    stops = AutoModelForCausalLM.from_pretrained("merged").generation_config.eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops) == ["<|im_end|>", "<|endoftext|>"]
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id


REMOTE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_is_copied(monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    llama().save_pretrained("base")
    Path("base/own.py").write_text(REMOTE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = json.loads(Path("base/config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    Path("base/config.json").write_text(json.dumps(config))
    save_merged(with_lora(AutoModelForCausalLM.from_pretrained("base", trust_remote_code=True)), "merged")
    assert Path("merged/own.py").read_text() == REMOTE
