"""The program in release 0.3.0's manual, the names of its reference, and the files that it wrote."""

import dataclasses
import inspect
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import lean_trainer
from lean_trainer import LeanConfig, load_model, save_merged

from .helpers import arguments, assert_same, collate, make_rows, weights
from .released.v0_3 import make, manual

FILES = Path(make.__file__).parent
EXPECTED = torch.load(FILES / "expected.pt")
BLOCKS = [name for name, _ in inspect.getmembers(manual, inspect.isfunction)]
COMPILING = "adapters_1"  # torchao's optimizers compile their step
SIGNATURES = {
    "tokenize_dataset": "source, tokenizer, *, max_length=None",
    "load_model": "name_or_path, *, load_in_4bit=False",
    "estimate_memory": "model_or_id, *, seq_len, batch_size=1, method='lora', lora_rank=16, dtype=torch.bfloat16, "
    "optim='adamw_torch', checkpointing=True, device='cuda', compute_capability=None, stream_weights=True",
}


@pytest.mark.parametrize(
    "block", [pytest.param(name, marks=[pytest.mark.slow] * (name == COMPILING)) for name in BLOCKS]
)
def test_the_manual_runs_and_what_it_trains_changes(block, small_model):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(small_model), AutoTokenizer.from_pretrained(small_model)
    before, rows = weights(model), make_rows()
    names = getattr(manual, block)(small_model, model, tokenizer, arguments(), rows, collate, collate(rows))
    if "trainer" in names:
        assert names["trainer"].state.global_step > 0 and names["trainer"].plan["fused_loss"].enabled
    elif "estimate" in names:
        assert names["estimate"].longest_row("16GB") > names["estimate"].longest_row("16GB", stock=True) > 0
    else:
        trained = {name: each for name, each in names["model"].named_parameters() if each.requires_grad}
        moved = [each.any() for name, each in trained.items() if "lora_B" in name]
        moved += [not each.equal(before[name].to(each)) for name, each in trained.items() if name in before]
        assert any(moved) or all(each.grad is not None for each in trained.values())


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_keep_their_names_order_and_defaults(name):
    parameters = inspect.signature(getattr(lean_trainer, name)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare).startswith(f"({SIGNATURES[name]}")


def test_the_config_keeps_its_fields_in_order_and_a_pickled_one_opens():
    assert list(dataclasses.asdict(LeanConfig()).items())[15:17] == [("fused_experts", None), ("stream_weights", True)]
    assert pickle.loads((FILES / "config.pickle").read_bytes()) == LeanConfig(**make.CONFIG)


@pytest.fixture
def base():
    shutil.copytree(FILES / "base", "base")


def assert_trained_logits(model):
    torch.testing.assert_close(model(make.IDS).logits, EXPECTED["logits"], rtol=1e-4, atol=1e-4)


def test_a_checkpoint_resumes_to_the_same_weights(base):
    trainer = make.trainer("out")
    trainer.train(str(FILES / "checkpoint-1"))
    assert_same(weights(trainer.model), EXPECTED["resumed"], 1e-4)


def test_an_adapter_merges_into_the_base_that_its_note_describes(base):
    note = json.loads((FILES / "adapter/adapter_config.json").read_text())["auto_mapping"]["base_model_loading"]
    assert note["quantization_config"]["load_in_4bit"]
    save_merged(FILES / "adapter", "merged")
    assert_trained_logits(AutoModelForCausalLM.from_pretrained("merged"))


def test_an_adapter_opens_in_peft(base):
    quantised = load_model("base", dtype=torch.float32, load_in_4bit=True)
    assert_trained_logits(PeftModel.from_pretrained(lean_trainer.prepare_for_training(quantised), FILES / "adapter"))


def test_an_export_opens():
    assert_trained_logits(AutoModelForCausalLM.from_pretrained(FILES / "merged"))
    assert_trained_logits(load_model(FILES / "merged"))
