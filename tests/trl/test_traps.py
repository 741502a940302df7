"""Rows and settings with which TRL's trainers learn less than the data says."""

import copy
from itertools import pairwise

import datasets
import pyarrow
import pytest
import transformers
from PIL import Image
from trl import SFTConfig

from lean_trainer import LeanSFTTrainer, NoSupervisedTokensError, tokenize_dataset
from lean_trainer.data.collators import flatten

from ..checks.test_foreign_code import our_warnings
from ..data.test_chat import TEMPLATES, says
from ..helpers import arguments, llama
from ..runner.test_unpad import TOWER
from .test_post_training import DATA, build
from .test_sft import CHATS, COMPLETIONS, PAIRS, VOCAB, sft, tokenizer  # noqa: F401

SHAREGPT = [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS]
WITH_PROMPTS = [row | {"prompt": row["messages"][0]["content"]} for row in CHATS]


@pytest.mark.parametrize("assistant_only_loss", [False, True])
@pytest.mark.parametrize("rows", [SHAREGPT, WITH_PROMPTS], ids=["sharegpt", "a prompt beside the messages"])
def test_sft_learns_the_conversation(rows, assistant_only_loss, tokenizer, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tokenizer, "chat_template", TEMPLATES["qwen2_5"])
    options = {"assistant_only_loss": assistant_only_loss}
    found, plain = (sft(LeanSFTTrainer, tokenizer, each, options=options).train_dataset for each in (rows, CHATS))
    assert list(found["input_ids"]) == list(plain["input_ids"])
    learnt = tokenizer.decode([label for label in found[0]["labels"] if label != -100])
    assert PAIRS[0][1] in learnt and (PAIRS[0][0] in learnt) != assistant_only_loss


@pytest.mark.parametrize("name", ["DPO", "KTO", "Reward"])
def test_rows_longer_than_max_length_are_reported(name, tokenizer):  # noqa: F811
    rows = [*DATA[name][:6], *(row | {"prompt": "Say red " * 99} for row in DATA[name][6:])]
    with our_warnings() as warned:
        build(name, True, tokenizer)
    assert not warned
    with pytest.warns(UserWarning, match="train dataset has rows longer than max_length=90: .* 2 .*raise max_length"):
        build(name, True, tokenizer, rows=rows, max_length=90)


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_run_in_which_every_completion_is_cut_and_masked_stops_after_a_few_steps(name, tokenizer):  # noqa: F811
    options = {"mask_truncated_completions": True, "max_completion_length": 1, "max_steps": 6}
    options["generation_kwargs"] = {"suppress_tokens": [tokenizer.eos_token_id, tokenizer.pad_token_id]}
    trainer = build(name, True, tokenizer, **options)
    with our_warnings(), pytest.raises(NoSupervisedTokensError, match="up to step 4 .* Raise max_completion_length"):
        trainer.train()
    with our_warnings() as warned:
        build(name, True, tokenizer, lean={"label_check": "warn"}, **options).train()
    assert len(warned) == 1 and "Raise max_completion_length" in warned[0]


# TRL's default max_length

LONG = "red it is. " * 300 + "Say late"


def roomy(positions=4096):
    return llama(vocab_size=VOCAB, num_hidden_layers=1, max_position_embeddings=positions)


def lengths(trainer):
    return [len(ids) for ids in trainer.train_dataset["input_ids"]]


@pytest.mark.parametrize("options", [{}, {"packing": True}], ids=["rows", "packing"])
@pytest.mark.parametrize("stream", [False, True])
def test_sfts_default_limit_cuts_nothing_that_the_model_can_hold(options, stream, tokenizer):  # noqa: F811
    rows = [{"prompt": "Say red ", "completion": LONG}, *COMPLETIONS]
    with our_warnings() as warned:
        trainer = sft(LeanSFTTrainer, tokenizer, rows, roomy(), stream, options)
    assert any(LONG in tokenizer.decode(row["input_ids"]) for row in trainer.train_dataset)
    assert len(tokenizer(LONG).input_ids) > 1024 == trainer.args.max_length and not warned


def test_a_chosen_limit_and_the_models_own_are_obeyed_and_counted(tokenizer):  # noqa: F811
    rows = [{"prompt": "Say red ", "completion": LONG}, *COMPLETIONS]
    for model, options, limit in (roomy(), {"max_length": 1024}, 1024), (roomy(1100), {}, 1100):
        with pytest.warns(UserWarning, match=f"max_length={limit}: it cuts 1 of the 9 rows"):
            assert max(lengths(sft(LeanSFTTrainer, tokenizer, rows, model, options=options))) == limit


@pytest.mark.parametrize(("name", "options"), [("DPO", {}), ("DPO", {"lora": False}), ("KTO", {})])
def test_the_default_limit_of_the_other_trainers(name, options, tokenizer):  # noqa: F811
    rows = [row | {"chosen" if name == "DPO" else "completion": LONG} for row in DATA[name][:4]]
    with our_warnings() as warned:
        trainer = build(name, True, tokenizer, roomy(), rows=rows, **options)
    batch = next(iter(trainer.get_train_dataloader()))
    assert any(LONG in tokenizer.decode(ids[0]) for key, ids in batch.items() if key.endswith("input_ids"))
    assert not warned


# Reasoning and tools


REASONED = [
    says("user", "Say red"),
    says("assistant", "<think>\nfirst thought\n</think>\n\nRed."),
    says("user", "Say tall"),
    says("assistant", "<think>\nsecond thought\n</think>\n\nTall."),
]


def learnt_text(tokenizer, rows):  # noqa: F811
    return "|".join(
        tokenizer.decode([label for label in row["labels"] if label != -100]) for row in flatten(list(rows))
    )


@pytest.mark.parametrize("template", ["qwen3", "deepseek_r1_distill"])
@pytest.mark.parametrize("assistant_only_loss", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_sft_learns_the_reasoning_of_every_turn(template, assistant_only_loss, stream, tokenizer, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tokenizer, "chat_template", TEMPLATES[template])
    rows, options = [*CHATS[:3], {"messages": REASONED}], {"assistant_only_loss": assistant_only_loss, "max_steps": 1}
    trainer = sft(LeanSFTTrainer, tokenizer, rows, stream=stream, options=options)
    sequences = flatten(list(trainer.train_dataset))[3:]
    learnt = learnt_text(tokenizer, sequences)
    assert [learnt.count(words) for words in ("first thought", "second thought", "Red.", "Tall.")] == [1] * 4
    assert [learnt.count(words) for words in ("Say red", "Say tall")] == [not assistant_only_loss] * 2
    if assistant_only_loss:
        expected = flatten(list(tokenize_dataset(rows[3:], tokenizer)))
        assert [{key: each[key] for key in ("input_ids", "labels")} for each in sequences] == expected
    assert trainer.train().training_loss > 0


@pytest.mark.parametrize("name", ["DPO", "KTO"])
def test_preferred_answers_keep_their_reasoning(name, tokenizer, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tokenizer, "chat_template", TEMPLATES["deepseek_r1_distill"])
    rows = [{"prompt": REASONED[:1], "chosen": REASONED[1:2], "rejected": REASONED[3:]}] * 4
    trainer = build(name, True, tokenizer, rows=rows, max_steps=1)
    for row in trainer.train_dataset:
        answers = [ids for key, ids in row.items() if key.endswith("_ids") and key != "prompt_ids"]
        assert len(answers) == 2 and all(" thought" in tokenizer.decode(ids) for ids in answers)
    trainer.train()


def test_each_tool_keeps_only_its_own_parameters(tokenizer, monkeypatch):  # noqa: F811
    def row(name):
        tool = {"name": "look", "parameters": {"type": "object", "properties": {name: {"type": "string"}}}}
        call = {"type": "function", "function": {"name": "look", "arguments": {name: "x"}}}
        messages = [says("user", "Look"), says("assistant", "", tool_calls=[call])]
        return {"messages": messages, "tools": [{"type": "function", "function": tool}]}

    monkeypatch.setattr(tokenizer, "chat_template", TEMPLATES["qwen2_5"])
    rows = [row("city"), row("colour")]
    table = datasets.Dataset(pyarrow.Table.from_pylist(rows))  # whose structs have the keys of all the rows
    trainer = LeanSFTTrainer(roomy(), arguments(kind=SFTConfig, bf16=False), None, table, processing_class=tokenizer)
    for given, made in zip(rows, trainer.train_dataset, strict=True):
        written = tokenizer.apply_chat_template(given["messages"], tools=given["tools"], tokenize=False)
        assert tokenizer.decode(made["input_ids"]) == written


@pytest.mark.parametrize("max_length", [None, 56])
def test_only_the_answers_are_learnt_beside_images_on_a_template_without_marks(max_length, tokenizer):  # noqa: F811
    words = copy.deepcopy(tokenizer)
    words.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = (
        "{% for m in messages %}{{ m.role }}:\n{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}"
        "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    processor = transformers.LlavaProcessor(images, words, 4, "default", template, num_additional_image_tokens=1)
    text, vision = llama(vocab_size=len(words)).config, TOWER | {"model_type": "clip_vision_model"}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=processor.image_token_id
    )
    rows = [
        {"messages": a["messages"] + b["messages"], "images": [Image.new("RGB", (8, 8))]} for a, b in pairwise(CHATS)
    ]
    options = {"assistant_only_loss": True, "max_length": max_length}
    trainer = sft(LeanSFTTrainer, processor, rows, transformers.LlavaForConditionalGeneration(config), options=options)
    batch = next(iter(trainer.get_train_dataloader()))
    for labels, row in zip(batch["labels"], rows, strict=False):
        learnt = words.decode(labels[labels != -100])
        answers = "".join(each["content"] + words.eos_token for each in row["messages"][1::2])
        assert learnt == answers or (max_length and learnt and answers.startswith(learnt))
    assert trainer.train().training_loss > 0
