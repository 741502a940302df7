"""Rows of several sequences, from conversations whose template cuts the earlier reasoning."""

import datasets
import pytest
from transformers import DataCollatorForSeq2Seq
from trl import SFTConfig

from lean_trainer import LeanSFTTrainer, tokenize_dataset
from lean_trainer.data.collators import flatten

from ..checks.test_foreign_code import our_warnings
from ..helpers import arguments, assert_same, collate, llama, losses, make_trainer, positions, reference
from ..trl.test_sft import VOCAB, tokenizer  # noqa: F401
from .test_chat import TEMPLATES, says


def reasoning(topic, turns):
    messages = [says("system", "Say red Say green Say tall. " * 8)]
    for turn in range(turns):
        messages.append(says("user", f"Say {topic} {turn} " * 8))
        messages.append(says("assistant", f"{topic} it is. " * 8, reasoning_content=f"Say wide {turn} " * 8))
    return messages


@pytest.fixture(scope="module")
def data(tokenizer):  # noqa: F811
    chats = [reasoning(*each) for each in (("old", 6), ("blue", 5), ("warm", 1), ("late", 6))]
    return tokenize_dataset(chats, tokenizer, chat_template=TEMPLATES["qwen3"])


def model():
    return llama(vocab_size=VOCAB, max_position_embeddings=2048)


def assert_trains_on_each_sequence(trainer, data):
    sequences = flatten(data.to_list())
    loss, expected = reference(model(), collate(sequences))
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(loss, rel=1e-5)
    with positions(trainer.model) as seen, our_warnings() as warned:
        trainer.train()
    assert_same(trainer.kept.gradients, expected, 1e-4)
    assert losses(trainer)[0] == pytest.approx(loss, rel=1e-5) and not warned
    return sum(seen) / sum(len(each["input_ids"]) for each in sequences)


def test_the_history_is_computed_once(data, tokenizer):  # noqa: F811
    assert [len(row) for row in data["input_ids"]] == [6, 5, 1, 6]
    args = arguments(2, 2, remove_unused_columns=True)
    trainer = make_trainer(model(), data, args=args, collator=DataCollatorForSeq2Seq(tokenizer))
    assert "Say wide 0" in str(trainer.preview(1)) and trainer.verify().ok
    assert assert_trains_on_each_sequence(trainer, data) < 0.45


@pytest.mark.parametrize("form", ["to_list", "to_iterable_dataset"])
def test_lists_and_streams(data, form):
    assert_trains_on_each_sequence(make_trainer(model(), getattr(data, form)(), args=arguments(2, 2)), data)


@pytest.mark.parametrize("options", [{}, {"padding_free": True, "max_length": None}, {"packing": True}])
def test_under_sft(data, tokenizer, options):  # noqa: F811
    args = arguments(2, 2 + 7 * ("packing" in options), SFTConfig, **{"bf16": False, "max_length": 2048} | options)
    trainer = make_trainer(model(), data, LeanSFTTrainer, args, None, processing_class=tokenizer)
    assert assert_trains_on_each_sequence(trainer, data) < 0.45


def test_sfts_max_length_cuts_each_sequence(data, tokenizer):  # noqa: F811
    limit = len(data[0]["input_ids"][1]) - 3
    args = arguments(2, 2, SFTConfig, bf16=False, max_length=limit)
    trainer = make_trainer(model(), data, LeanSFTTrainer, args, None, processing_class=tokenizer)
    assert isinstance(trainer.train_dataset, datasets.Dataset)
    assert trainer.train_dataset[0]["input_ids"] == [each[:limit] for each in data[0]["input_ids"][:2]]
