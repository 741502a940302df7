import errno
import os
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from lean_trainer import get_qalora_model, save_merged
from lean_trainer.models import export

from ..adapters.bases import FORMATS, quantised
from ..helpers import Allocations, llama, with_lora
from ..test_trainer import model_state
from ..zoo import VOCAB, tiny_model

IDS = torch.arange(VOCAB).view(4, -1)


def tied():
    return llama(tie_word_embeddings=True)


def grown(model):
    model.resize_token_embeddings(VOCAB + 4)
    return model


def two_adapters():
    model = with_lora(llama())
    model.add_adapter("second", LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.add_adapter("unused", LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    return model


MODELS = {
    "no adapter": tied,
    "lora": lambda: with_lora(tied(), lora_dropout=0.5, use_rslora=True),
    "dora": lambda: with_lora(llama(), use_dora=True),
    "biases": lambda: with_lora(llama(attention_bias=True, mlp_bias=True), bias="all", lora_bias=True),
    "conv1d": lambda: with_lora(tiny_model("gpt2"), fan_in_fan_out=True),
    "qalora": lambda: get_qalora_model(llama(), LoraConfig(r=4, target_modules="all-linear"), group_size=8),
    "ia3": lambda: get_peft_model(llama(), IA3Config()),
    "two adapters": two_adapters,
    "untied: lora on the head": lambda: with_lora(tied(), target_modules=["lm_head", "q_proj"]),
    "untied: lora on the embeddings": lambda: with_lora(tied(), target_modules=["embed_tokens"]),
    "untied: modules_to_save": lambda: with_lora(grown(tied()), modules_to_save=["lm_head", "embed_tokens"]),
    "still tied": lambda: with_lora(grown(tied()), modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "added tokens": lambda: with_lora(grown(tied()), trainable_token_indices=[11, VOCAB + 1]),
    "experts": lambda: with_lora(
        tiny_model("qwen3_moe"),
        target_modules=["q_proj"],
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    ),
}


def as_if_trained(model, change=0.1):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.add_(torch.randn_like(parameter), alpha=change)
    return model


def assert_merges(model, evaluating=True):
    expected = model.train(not evaluating)(IDS).logits
    before = model.train() and model_state(model)
    save_merged(model, "merged", max_shard_size="40KB")
    assert model_state(model) == before and model.training
    assert torch.equal(model.train(not evaluating)(IDS).logits, expected)
    loaded, report = AutoModelForCausalLM.from_pretrained("merged", output_loading_info=True)
    assert not any(report.values()) and not hasattr(loaded.config, "quantization_config")
    assert (loaded(IDS).logits - expected).abs().max() <= 1e-4 * expected.abs().max()
    return loaded


@pytest.mark.parametrize("name", MODELS)
def test_the_merged_model_gives_the_trained_logits(name):
    model = as_if_trained(MODELS[name]())
    loaded = assert_merges(model)
    is_tied = loaded.get_input_embeddings().weight is loaded.get_output_embeddings().weight
    assert is_tied == (model.config.tie_word_embeddings and not name.startswith("untied"))


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantised_base_is_merged_as_training_saw_it(name):
    assert_merges(
        as_if_trained(with_lora(quantised(name, head=True), target_modules=["q_proj", "up_proj"])), evaluating=False
    )


@pytest.mark.parametrize(
    "adapt",
    [
        lambda base: with_lora(base, use_dora=True),
        lambda base: get_qalora_model(base, LoraConfig(target_modules="all-linear")),
    ],
    ids=["dora", "qalora"],
)
def test_variants_on_4_bits(adapt):
    assert_merges(as_if_trained(adapt(quantised("4bit"))), evaluating=False)


def test_the_folder_is_a_whole_checkpoint_in_the_dtype_asked_for():
    model = with_lora(llama())
    model.generation_config.eos_token_id = [2, 7]
    save_merged(model, Path("a/b"), tokenizer=AutoTokenizer.from_pretrained("distilgpt2"), dtype=torch.bfloat16)
    loaded = AutoModelForCausalLM.from_pretrained("a/b")
    assert loaded.dtype == torch.bfloat16 and loaded.generation_config.eos_token_id == [2, 7]
    assert AutoTokenizer.from_pretrained("a/b")("a").input_ids and os.listdir("a") == ["b"]


def test_a_merge_holds_less_than_two_shards():
    model = with_lora(llama(hidden_size=128, intermediate_size=256, num_hidden_layers=16))
    with Allocations() as made:
        save_merged(model, "merged", max_shard_size="1MB")
    assert len(list(Path("merged").glob("*.safetensors"))) > 6 and made.peak < 2e6


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (
            lambda: get_peft_model(llama(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
            "PROMPT_TUNING",
        ),
        (lambda: with_lora(llama(), alora_invocation_tokens=[9], task_type="CAUSAL_LM"), "alora_invocation_tokens"),
        (lambda: with_lora(llama(), lora_bias=True), r"model\.layers\.0\.self_attn\.q_proj .* cannot be merged"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(build, name):
    with pytest.raises(ValueError, match=name):
        save_merged(build(), "merged")
    assert not os.listdir()


def test_an_adapters_folder_is_refused():
    (model := with_lora(llama())).save_pretrained("adapter")
    with pytest.raises(ValueError, match="holds an adapter"):
        save_merged(model, "adapter")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_leaves_nothing_new_and_the_earlier_model_whole(error, monkeypatch):
    save_merged(llama(), "earlier", max_shard_size="40KB")
    before, save_file = contents("earlier"), export.save_file

    def fail_second(tensors, path, **options):
        save_file(tensors, path, **options)
        if path.name == "1":
            raise error

    monkeypatch.setattr(export, "save_file", fail_second)
    for folder in ("earlier", "fresh"):
        with pytest.raises(type(error)):
            save_merged(with_lora(llama()), folder, max_shard_size="40KB")
    assert os.listdir() == ["earlier"] and contents("earlier") == before


def test_an_interruption_while_the_files_move_puts_the_earlier_ones_back(monkeypatch):
    save_merged(llama(), "merged", max_shard_size="40KB")
    before, rename, moves = contents("merged"), Path.rename, []

    def interrupted(path, target):
        rename(path, target)
        moves.append(target)
        if len(moves) == count:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    for count in range(2, len(before) + 5):  # noqa: B007
        moves.clear()
        with pytest.raises(KeyboardInterrupt):
            save_merged(with_lora(llama()), "merged")
        assert contents("merged") == before


def test_the_working_directory_stays():
    Path("notes.txt").write_text("mine")
    save_merged(with_lora(llama()), ".")
    assert sorted(os.listdir()) == ["config.json", "generation_config.json", "model.safetensors", "notes.txt"]
    assert Path.cwd().is_dir()


def test_saving_again_replaces_the_shards_and_keeps_other_files():
    save_merged(llama(), "merged", max_shard_size="40KB")
    Path("merged/notes.txt").write_text("mine")
    save_merged(with_lora(llama()), "merged")
    assert sorted(contents("merged")) == ["config.json", "generation_config.json", "model.safetensors", "notes.txt"]
    assert os.listdir() == ["merged"]
