import errno
import os
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from lean_trainer import get_qalora_model, load_model, prepare_for_training, save_merged
from lean_trainer.models import shards

from ..adapters.bases import FORMATS, quantised
from ..helpers import Allocations, llama, pretrained, with_lora
from ..test_trainer import model_state
from ..zoo import VOCAB, tiny_model
from .kills import states_of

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
    before, save_file = contents("earlier"), shards.save_file

    def fail_second(tensors, path, **options):
        save_file(tensors, path, **options)
        if path.name == "1":
            raise error

    monkeypatch.setattr(shards, "save_file", fail_second)
    for folder in ("earlier", "fresh"):
        with pytest.raises(type(error)):
            save_merged(with_lora(llama()), folder, max_shard_size="40KB")
    assert os.listdir() == ["earlier"] and contents("earlier") == before


def with_a_template(template):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = tokenizer.train_new_from_iterator(["a b"], 300)
    tokenizer.chat_template = template
    return tokenizer


def test_a_kill_at_any_point_leaves_the_old_export_or_the_new_one_and_the_next_tidies_up():
    old, new = llama(), with_lora(llama(seed=1, num_hidden_layers=1)).eval()
    save_merged(old, "merged", tokenizer=with_a_template("{{ messages }}"), max_shard_size="60KB")
    Path("merged/notes.txt").write_text("mine")
    tokenizer = with_a_template(None)
    with states_of("merged") as states:
        save_merged(new, "merged", tokenizer=tokenizer)
    expected, seen = sorted(os.listdir("merged")), set()
    for state in states:
        loaded = AutoModelForCausalLM.from_pretrained(state)
        seen.add(is_new := loaded.config.num_hidden_layers == 1)
        torch.testing.assert_close(loaded(IDS).logits, (new if is_new else old)(IDS).logits, rtol=1e-4, atol=1e-4)
        assert (AutoTokenizer.from_pretrained(state).chat_template is None) == is_new
        save_merged(new, state, tokenizer=tokenizer)
        assert sorted(os.listdir(state)) == expected and not any(each.is_symlink() for each in state.iterdir())
    assert seen == {False, True} and "notes.txt" in expected and "chat_template.jinja" not in expected


def test_a_file_system_without_links(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    save_merged(llama(seed=1), "merged", max_shard_size="40KB")
    monkeypatch.setattr(os, "link", refuse)
    save_merged(model := llama(), "merged")
    assert sorted(os.listdir("merged")) == ["config.json", "generation_config.json", "model.safetensors"]
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, model(IDS).logits)


def test_the_bases_own_folder_is_refused():
    model = with_lora(pretrained(llama()))
    model.save_pretrained("adapter")
    base = Path(model.name_or_path).absolute()
    before, _ = contents(base), Path("link").symlink_to(base)
    for given, folder in ((model, base), (model, "link"), ("adapter", base)):
        with pytest.raises(ValueError, match="was loaded from"):
            save_merged(given, folder)
    assert contents(base) == before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_update_below_the_weights_precision_survives_and_the_bytes_are_always_the_same(dtype):
    model = with_lora(pretrained(llama(hidden_size=128), dtype=dtype), modules_to_save=["lm_head"])
    head = model.get_output_embeddings().modules_to_save.default
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    layer.lora_B.default.weight.data *= torch.finfo(dtype).eps / 3
    head.weight.data = head.weight.data.float() * (1 + torch.finfo(dtype).eps / 8)
    prepare_for_training(model)
    for folder in ("merged", "again"):
        torch.manual_seed(len(folder))
        save_merged(model, folder)
    assert contents("merged") == contents("again")
    merged, base = load_file("merged/model.safetensors"), load_file(f"{model.name_or_path}/model.safetensors")
    updates = {
        "model.layers.0.mlp.up_proj.weight": layer.get_delta_weight("default").detach(),
        "lm_head.weight": head.weight.detach() - base["lm_head.weight"].to(dtype),
    }
    for name, update in updates.items():
        kept = merged[name].float() - base[name].to(dtype).float()
        assert merged[name].dtype == dtype
        assert (kept * update).sum() / update.square().sum() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("model_type", ["glm4_moe", "deepseek_v3"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_untouched_tensors_keep_their_bits(model_type, dtype):
    built = tiny_model(model_type)
    for name, buffer in built.named_buffers():
        if "e_score_correction_bias" in name:
            buffer.normal_()
    pretrained(built, dtype=torch.bfloat16).save_pretrained("base")
    save_merged(with_lora(AutoModelForCausalLM.from_pretrained("base")), "merged", dtype=dtype)
    base, merged = (load_file(f"{folder}/model.safetensors") for folder in ("base", "merged"))
    untouched = [name for name in base if "e_score" in name or "norm" in name or "embed" in name]
    assert any(base[name].dtype == torch.float32 for name in untouched)
    assert all(merged[name].dtype == base[name].dtype and merged[name].equal(base[name]) for name in untouched)


def test_a_4_bit_gpt2():
    tiny_model("gpt2", n_embd=64).save_pretrained("base")
    assert_merges(with_lora(load_model("base", load_in_4bit=True)))


def test_a_model_that_no_checkpoint_can_hold_is_refused_and_replaces_nothing():
    save_merged(llama(), "merged")
    before, model = contents("merged"), with_lora(llama())
    model.base_model.model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    with pytest.raises(ValueError, match="outputs differ from the live model's"):
        save_merged(model, "merged")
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
