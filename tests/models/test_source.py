"""Finding a base at its revision and in its cache, and exporting all the files that go with it."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from lean_trainer import load_model, save_merged, tokenize_chat, tokenize_dataset

from ..helpers import ROOT, llama, train, with_lora
from ..trl.test_sft import CHATS
from .test_load import assert_same_logits
from .test_stored import REMOTE

OLD, MAIN = "a" * 40, "b" * 40


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))


def in_a_cache(cache, **fields):
    """Two revisions of one repository, as the Hub's client stores them. Their configs have the older `rope_theta`."""
    repository = Path(cache, "models--someone--tiny")
    for seed, (revision, theta) in enumerate([(OLD, 70.0), (MAIN, 900.0)]):
        llama(seed=seed).save_pretrained(folder := repository / "snapshots" / revision)
        config = json.loads((folder / "config.json").read_text())
        del config["rope_parameters"]
        (folder / "config.json").write_text(json.dumps(config | {"rope_theta": theta, **fields}))
        (folder / "preprocessor_config.json").write_text(json.dumps({"revision": revision}))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(MAIN)
    return repository / "snapshots"


@pytest.mark.parametrize("load", [AutoModelForCausalLM.from_pretrained, load_model])
@pytest.mark.parametrize(("cache", "dtype"), [("own", torch.float32), ("default", torch.float64)])
def test_a_base_is_found_at_its_revision_and_in_its_cache(load, cache, dtype, monkeypatch, tmp_path):
    in_a_cache(cache)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "default"))
    place = {"cache_dir": "own"} if cache == "own" else {}
    model = with_lora(load("someone/tiny", revision=OLD, dtype=dtype, **place))
    train(model).save_model("adapter")
    for given, folder in ((model, "live"), ("adapter", "later")):
        save_merged(given, folder)
        assert json.loads(Path(folder, "config.json").read_text())["rope_theta"] == 70
        assert OLD in Path(folder, "preprocessor_config.json").read_text()
        assert_same_logits(AutoModelForCausalLM.from_pretrained(folder), model, 1e-4)


def test_the_older_name_of_the_rope_base_is_kept_where_the_checkpoint_has_gone():
    in_a_cache("own")
    model = AutoModelForCausalLM.from_pretrained("someone/tiny", cache_dir="own", dtype=torch.float64)
    shutil.rmtree("own")
    save_merged(model, "merged")
    assert json.loads(Path("merged/config.json").read_text())["rope_theta"] == 900


def test_load_model_runs_the_code_of_the_pinned_revision():
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    for folder in in_a_cache("own", model_type="pinned", auto_map=classes, architectures=["OwnForCausalLM"]).iterdir():
        (folder / "own.py").write_text(REMOTE.replace('"own"', '"pinned"') + f"    revision = {folder.name!r}\n")
    options = {"cache_dir": "own", "trust_remote_code": True}
    assert load_model("someone/tiny", **options).revision == MAIN
    assert load_model("someone/tiny", revision=OLD, **options).revision == OLD


def with_sentencepiece(folder):
    llama(vocab_size=400).save_pretrained(folder)
    options = {"vocab_size": 390, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=ROOT / "LICENSE", model_prefix=f"{folder}/tokenizer", **options)
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("way", ["given", "the base's", "from the adapter's folder"])
def test_a_sentencepiece_model_and_the_tokens_added_to_it_are_exported(way):
    tokenizer, model = with_sentencepiece("base"), with_lora(load_model("base"))
    if way != "the base's":
        tokenizer.add_tokens(["<tool>"])
        train(model, processing_class=tokenizer).save_model("adapter")
    save_merged(model if "folder" not in way else "adapter", "merged", tokenizer=tokenizer if way == "given" else None)
    pieces = sentencepiece.SentencePieceProcessor("merged/tokenizer.model")
    exported = AutoTokenizer.from_pretrained("merged")
    assert pieces.encode("the License") == exported.encode("the License", add_special_tokens=False)
    assert way == "the base's" or json.loads(Path("merged/added_tokens.json").read_text()) == {"<tool>": 390}
    assert "tokenizer.vocab" not in os.listdir("merged")


OTHER = "{% for m in messages %}### {{ m.role }}\n{{ m.content }}<|endoftext|>{% endfor %}"
OTHER += "{% if add_generation_prompt %}### assistant\n{% endif %}"
LABELLERS = {
    "a dataset": lambda tokenizer: tokenize_dataset(CHATS, tokenizer, chat_template=OTHER).shuffle(0),
    "its rows": lambda tokenizer: list(tokenize_dataset(CHATS, tokenizer, chat_template=OTHER)),
    "chats": lambda tokenizer: [tokenize_chat(row["messages"], tokenizer, chat_template=OTHER) for row in CHATS],
}


@pytest.mark.parametrize("labeller", LABELLERS)
def test_the_export_has_the_template_that_was_trained(labeller, small_model):
    tokenizer, model = AutoTokenizer.from_pretrained(small_model), with_lora(load_model(small_model))
    own, collator = tokenizer.chat_template, DataCollatorForSeq2Seq(tokenizer)
    train(model, LABELLERS[labeller](tokenizer), collator=collator).save_model("adapter")
    model.save_pretrained("bare")
    for given in (model, "adapter", "bare"):
        save_merged(given, "merged", tokenizer=tokenizer if given is model else None)
        stops = AutoModelForCausalLM.from_pretrained("merged").generation_config.eos_token_id
        assert AutoTokenizer.from_pretrained("merged").chat_template == OTHER
        assert tokenizer.convert_tokens_to_ids("<|endoftext|>") in stops
    assert AutoTokenizer.from_pretrained("adapter").chat_template == OTHER and tokenizer.chat_template == own
