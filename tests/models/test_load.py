"""`load_model`, against `from_pretrained` and bitsandbytes' own functions."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torchao.quantization import Int8WeightOnlyConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig, Trainer

from lean_trainer import load_model, prepare_for_training, save_merged
from lean_trainer.memory.footprint import footprint
from lean_trainer.models import filling as cache
from lean_trainer.models.source import read_file
from lean_trainer.modules.parts import expert_modules
from lean_trainer.utils import system
from lean_trainer.utils.nf4 import NF4Stack

from ..helpers import (
    ROOT,
    Allocations,
    arguments,
    assert_same,
    collate,
    make_rows,
    make_trainer,
    reference,
    train,
    weights,
    with_lora,
)
from ..layers.test_experts import adapted, all_fused, moe
from ..runner.test_multimodal import built
from ..zoo import tiny_model

IDS = torch.arange(10, 22)[None]
WIDE = {"hidden_size": 64, "head_dim": 32}


def saved(model, folder="base", **options):
    model.save_pretrained(folder, **options)
    return folder


def rounded(matrix):
    return dequantize_4bit(*quantize_4bit(matrix.detach().contiguous(), blocksize=64, quant_type="nf4"))


def dense_twin(folder):
    """The dense model with each weight that `load_model` quantises rounded by bitsandbytes."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    stacks = [each for module in expert_modules(model) for each in module.parameters() if each.ndim == 3]
    matrices = [each.weight for each in model.model.modules() if type(each) is torch.nn.Linear]
    for matrix in (*matrices, *(matrix for stack in stacks for matrix in stack.data)):
        matrix.data.copy_(rounded(matrix))
    return model


def assert_same_logits(model, other, tolerance=1e-5):
    assert_same({"": model.eval()(IDS).logits}, {"": other.eval()(IDS).logits}, tolerance)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: tiny_model("llama", tie_word_embeddings=True), {}),
        (lambda: tiny_model("gpt2"), {"dtype": torch.bfloat16}),
        (lambda: moe("deepseek_v3"), {"attn_implementation": "eager", "use_cache": False}),
        (lambda: built("gemma3")[0], {}),
    ],
    ids=["tied", "cast", "stacked, with buffers", "multimodal"],
)
def test_it_gives_what_from_pretrained_gives_also_from_the_cache(build, options, monkeypatch):
    monkeypatch.setattr("lean_trainer.models.filling._SMALL", 0)
    model = build()
    expected = type(model).from_pretrained(saved(model, max_shard_size="100KB"), **options)
    for again in ("first", "cached"):
        got = load_model("base", **options)
        assert type(got) is type(model) and got.config.to_dict() == expected.config.to_dict()
        assert all(torch.equal(each, got.state_dict()[name]) for name, each in expected.state_dict().items())
        assert_same_logits(got, expected)
        assert load_file(f"{saved(got, again)}/model.safetensors").keys() == _stored("base").keys()


def _stored(folder):
    return {name: each for file in Path(folder).glob("*.safetensors") for name, each in load_file(file).items()}


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_4_bit_experts_train_as_the_rounded_dense_ones(model_type):
    folder = saved(moe(model_type, **WIDE))
    loss, expected = reference(adapted(dense_twin(folder)), collate(make_rows()))
    trainer = train(prepare_for_training(adapted(load_model(folder, load_in_4bit=True))))
    assert_same(trainer.kept.gradients, expected, 1e-4)
    assert all_fused(trainer) and trainer.verify().ok
    stock = train(adapted(load_model(folder, load_in_4bit=True)), kind=Trainer)
    assert_same(stock.kept.gradients, expected, 1e-4)


def test_it_takes_a_fifth_of_the_bytes_and_is_never_dequantised_whole():
    dense = moe(num_experts=64, hidden_size=128, moe_intermediate_size=128)
    model = load_model(saved(dense), load_in_4bit=True)
    assert footprint(model, "sgd").weights <= 0.16 * footprint(dense, "sgd").weights
    with Allocations() as made:
        model.generate(IDS, max_new_tokens=2)
        train(with_lora(model, r=1), make_rows([12, 9]), args=arguments(1, 2))
    assert made.peak < 0.75 * expert_modules(dense)[0].gate_up_proj.nbytes


def test_it_generates_resumes_merges_and_is_saved():
    folder = saved(moe(**WIDE))

    args = arguments(max_steps=2, save_strategy="steps", save_steps=1)
    model = train(with_lora(load_model(folder, load_in_4bit=True)), args=args).model
    resumed = with_lora(load_model(folder, load_in_4bit=True))
    make_trainer(resumed, args=arguments(max_steps=2)).train(resume_from_checkpoint="out/checkpoint-1")
    assert_same(weights(resumed), weights(model))
    save_merged(model, "merged")
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert_same_logits(merged, model, 1e-4)
    assert_same_logits(PeftModel.from_pretrained(dense_twin(folder), "out/checkpoint-2"), model, 1e-4)
    assert model.generate(IDS, max_new_tokens=4).equal(merged.generate(IDS, max_new_tokens=4))

    for safely in (False, True):
        unloaded = copy.deepcopy(model).merge_and_unload(safe_merge=safely)
        stack, exact = (expert_modules(each)[0].down_proj for each in (unloaded, merged))
        assert isinstance(stack, NF4Stack)
        assert_same({"": stack[1]}, {"": rounded(exact[1])}, 1e-3)
    assert_same_logits(load_model(saved(unloaded, "again")), unloaded)
    assert_same_logits(pickle.loads(pickle.dumps(unloaded.to("cpu"))), unloaded)


def _rewrite(folder, tensors, quantisation):
    shutil.copytree(folder, "stored")
    save_file(tensors, "stored/model.safetensors", {"format": "pt"})
    config = json.loads(Path(folder, "config.json").read_text())
    Path("stored/config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))


def _in_mxfp4():
    """Random codes and scales, and the dense model that they stand for by the format's definition."""
    model, generator = moe("gpt_oss", **WIDE, intermediate_size=64), torch.Generator().manual_seed(0)
    tensors, values = _stored(saved(model)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, stack in ((name, each) for name, each in model.named_parameters() if each.ndim == 3):
        shape = len(stack), stack.shape[2], stack.shape[1] // 32
        codes = torch.randint(16, (*shape, 32), generator=generator)
        scales = torch.randint(120, 123, shape, generator=generator)
        stack.data = (torch.cat([values, -values])[codes] * 2.0 ** (scales[..., None] - 127)).flatten(2).mT.contiguous()
        del tensors[name]
        tensors |= {f"{name}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), f"{name}_scales": scales.byte()}
    _rewrite(saved(model), tensors, {"quant_method": "mxfp4"})


def _in_fp8():
    tensors, dense = _stored(saved(moe(**WIDE, moe_intermediate_size=64))), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scales = torch.rand(len(tensors[name]) // 32, tensors[name].shape[1] // 32) / 100 + 0.01
        spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
        tensors |= {name: (tensors[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        dense[name] = tensors[name].float() * spread
    _rewrite("base", tensors, {"quant_method": "fp8", "weight_block_size": [32, 32], "activation_scheme": "dynamic"})
    save_file({name: each.clone() for name, each in (_stored("base") | dense).items()}, "base/model.safetensors")


@pytest.mark.parametrize("in_4_bits", [False, True])
@pytest.mark.parametrize("store", [_in_mxfp4, _in_fp8])
def test_mxfp4_and_fp8_checkpoints_load_and_train(store, in_4_bits):
    store()
    twin = dense_twin("base") if in_4_bits else AutoModelForCausalLM.from_pretrained("base")
    trainer = train(adapted(load_model("stored", load_in_4bit=in_4_bits)))
    assert_same(trainer.kept.gradients, reference(adapted(twin), collate(make_rows()))[1], 1e-4)
    assert all_fused(trainer)


@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, os.path.getsize(file) - 100)])
@pytest.mark.parametrize("shard", [0, 1])
def test_a_missing_or_cut_shard_is_named(damage, shard):
    file = sorted(Path(saved(moe(), max_shard_size="100KB")).glob("*.safetensors"))[shard]
    damage(file)
    with pytest.raises(OSError, match=file.name):
        load_model("base", load_in_4bit=True)


def test_loading_shows_progress(capsys):
    load_model(saved(moe()), load_in_4bit=True)
    assert "Loading weights" in capsys.readouterr().err


def test_experts_left_whole_get_a_warning_that_names_load_model():
    four = BitsAndBytesConfig(load_in_4bit=True)
    model = AutoModelForCausalLM.from_pretrained(saved(moe(**WIDE)), quantization_config=four, device_map="cpu")
    with pytest.warns(UserWarning, match="load_model"):
        assert "load_model" in train(with_lora(model)).plan["fused_experts"].reason


def entries():
    return sorted(cache.cache_folder().glob("*/*"))


def test_the_cache_is_used_until_its_source_changes_or_it_is_damaged(monkeypatch):
    before = {file: file.read_bytes() for file in Path(saved(moe(**WIDE))).iterdir()}
    first, (entry,) = load_model("base", load_in_4bit=True), entries()
    with monkeypatch.context() as patch:
        patch.delattr(NF4Stack, "quantise")
        assert_same_logits(load_model("base", load_in_4bit=True), first)
    (entry / "1").unlink()
    assert_same_logits(load_model("base", load_in_4bit=True), first)
    assert before == {file: file.read_bytes() for file in Path("base").iterdir()}
    assert_same_logits(load_model(saved(moe(seed=1, **WIDE)), load_in_4bit=True), dense_twin("base"), 1e-4)
    assert len(entries()) == 1 and entries() != [entry]


@pytest.mark.parametrize(
    "failure", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=["disk", "Ctrl-C"]
)
def test_a_failure_while_the_cache_is_written_leaves_nothing(failure, monkeypatch):
    def fail_at_the_third(tensors, file):
        if file.name == "2":
            raise failure
        save_file(tensors, file)

    monkeypatch.setattr(cache, "save_file", fail_at_the_third)
    with pytest.raises(type(failure), match="HF_ASSETS_CACHE" if isinstance(failure, OSError) else None):
        load_model(saved(moe()), load_in_4bit=True)
    assert not entries()


@pytest.mark.slow
def test_two_processes_fill_the_cache_at_once():
    expected = dense_twin(saved(moe(**WIDE)))
    script = (
        "import sys; from lean_trainer import load_model; from lean_trainer.models.filling import Entry;"
        "finish = Entry.finish; Entry.finish = lambda *args: (print('written', flush=True), input(), finish(*args));"
        "import torch; loaded = load_model('base', load_in_4bit=True);"
        "torch.save(loaded(torch.arange(10, 22)[None]).logits, 'other')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as other:
        next(line for line in other.stdout if "written" in line)
        assert_same_logits(load_model("base", load_in_4bit=True), expected, 1e-4)
        other.communicate("\n")
    assert_same({"": torch.load("other")}, {"": expected(IDS).logits}, 1e-4)
    assert len(entries()) == 1


OTHER_WAYS = {
    "8 bits": lambda: {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"},
    "torchao": lambda: {"quantization_config": TorchAoConfig(Int8WeightOnlyConfig()), "device_map": "cpu"},
    "nested 4 bits": lambda: {
        "quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True),
        "device_map": "cpu",
    },
    "a layer on the disk": lambda: {"device_map": {"model": "disk", "lm_head": "cpu"}, "offload_folder": "offload"},
    "a variant in a subfolder": lambda: {"variant": "other", "subfolder": "inner"},
    "no mapping": lambda: {"disable_mmap": True},
}


@pytest.mark.parametrize("way", OTHER_WAYS)
def test_whatever_from_pretrained_loads_it_loads_the_same(way):
    saved(tiny_model("llama", **WIDE))
    saved(tiny_model("llama", seed=1, **WIDE), "base/inner", variant="other")
    expected = AutoModelForCausalLM.from_pretrained("base", **OTHER_WAYS[way]())
    for _ in ("first", "cached"):
        assert_same_logits(load_model("base", **OTHER_WAYS[way]()), expected)


def test_a_checkpoint_that_is_stored_in_8_bits_and_an_adapters_folder():
    eight = load_model(saved(tiny_model("llama", **WIDE)), **OTHER_WAYS["8 bits"]())
    assert_same_logits(load_model(saved(eight, "eight"), device_map="cpu"), eight)
    adapted = with_lora(load_model("base"))
    assert_same_logits(load_model(saved(adapted, "adapter")), adapted)


def test_the_cache_is_pruned_and_bounded(monkeypatch):
    for folder in "abcd":
        load_model(saved(moe(**WIDE), folder), load_in_4bit=True)
    shutil.rmtree("b")
    load_model("a", dtype=torch.bfloat16)  # a small model that is only cast is not cached
    assert len(entries()) == 3
    monkeypatch.setattr(cache, "_MOST_BYTES", sum(file.stat().st_size for file in entries()[0].iterdir()) + 100)
    load_model("a")
    assert len(entries()) == 2 == len(list(cache.cache_folder().iterdir()))


@pytest.mark.skipif(not system.can_drop_pages(), reason="needs Linux")
def test_reading_a_file_of_many_small_tensors_leaves_none_of_it_in_memory():
    save_file({str(index): torch.ones(1 << 13) for index in range(200)}, "experts.safetensors")
    tensors = read_file("experts.safetensors")
    assert all(pages.unread_bytes() == 1 << 15 for pages in map(system.MappedFiles().pages_of, tensors.values()))
    assert len(tensors) == 200 and all(each.eq(1).all() for each in tensors.values())
