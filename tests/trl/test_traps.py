"""Rows and settings with which TRL's trainers learn less than the data says."""

import pytest

from lean_trainer import LeanSFTTrainer

from ..evidence.test_evidence import our_warnings
from ..labels.test_chat import TEMPLATES
from .test_post_training import DATA, build
from .test_sft import CHATS, PAIRS, sft, tokenizer  # noqa: F401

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
def test_completions_that_are_all_cut_and_masked_are_reported_once(name, tokenizer):  # noqa: F811
    trainer = build(name, True, tokenizer, mask_truncated_completions=True, max_completion_length=2)
    with our_warnings() as warned:
        trainer.train()
    assert len(warned) == 1 and "Raise max_completion_length" in str(warned[0])
