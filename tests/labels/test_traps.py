"""Mistakes that a stock Trainer lets through, and the preview that shows what will be learnt."""

import re

import pytest
import torch
from peft import PeftModel
from transformers import (
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
)

from lean_trainer import NoSupervisedTokensError, tokenize_chat

from ..evidence.test_evidence import our_warnings
from ..helpers import arguments, assert_same, collate, llama, make_rows, make_trainer, train, weights, with_lora
from ..packing.test_unpad import IMAGE, llava
from ..zoo import VOCAB, tiny_model
from .test_callback import Once


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", pad_token="<|endoftext|>")


def even_rows(before=(), after=()):
    return [{key: [*before, *values, *after] for key, values in row.items()} for row in make_rows([12] * 8)]


def shifted(tokenizer):
    return (
        llama(),
        [{"input_ids": row["input_ids"][:-1], "labels": row["input_ids"][1:]} for row in even_rows()],
        collate,
    )


def with_new_tokens(**options):
    model = llama()
    model.resize_token_embeddings(VOCAB + 4)
    return with_lora(model, **options), even_rows(after=[VOCAB + 1]), collate


def with_images(tokenizer):
    model, extras = llava()
    return model, even_rows([9] + [IMAGE] * 4), lambda rows: (batch := collate(rows)) | extras(batch["input_ids"])


def unfrozen(tokenizer):
    (model := with_lora(llama())).get_input_embeddings().requires_grad_(True)
    return model, even_rows(), collate


TRAPS = {
    "shifted twice": shifted,
    "DataCollatorForLanguageModeling, overwrites": lambda t: (
        llama(),
        even_rows(),
        DataCollatorForLanguageModeling(t, mlm=False),
    ),
    "two BOS tokens": lambda t: (llama(), even_rows([t.bos_token_id] * 2), collate),
    "placeholder tokens have labels": with_images,
    f"token {VOCAB + 1}.*never learn to stop.*trainable_token_indices.*modules_to_save": lambda t: with_new_tokens(),
    "embed_tokens.*leave them out.*modules_to_save": unfrozen,
}
CLEAN = {
    "plain": lambda t: (
        with_lora(llama(), bias="all"),
        even_rows([t.bos_token_id], [t.eos_token_id]),
        DataCollatorForSeq2Seq(t),
    ),
    "flattened": lambda t: (llama(), even_rows(), DataCollatorWithFlattening()),
    "one token again and again": lambda t: (llama(), [dict.fromkeys(["input_ids", "labels"], [9] * 12)] * 8, collate),
    "a model that does not shift": lambda t: (tiny_model("bart", decoder_layers=1), *shifted(t)[1:]),
    "trainable rows": lambda t: with_new_tokens(
        trainable_token_indices={"embed_tokens": [VOCAB + 1], "lm_head": [VOCAB + 1]}
    ),
    "saved modules": lambda t: with_new_tokens(modules_to_save=["embed_tokens", "lm_head"]),
}


def warnings_of(case, tokenizer, wrap=list, **kwargs):
    model, rows, collator = case(tokenizer)
    with our_warnings() as warned:
        trainer = train(model, wrap(rows), collator=collator, processing_class=tokenizer, **kwargs)
    assert trainer.state.global_step == 1
    return warned


@pytest.mark.parametrize("wrap", [list, Once])
@pytest.mark.parametrize("words", TRAPS, ids=lambda words: words[:12])
def test_a_trap_gives_one_warning_and_the_run_goes_on(words, wrap, tokenizer):
    (warning,) = warnings_of(TRAPS[words], tokenizer, wrap)
    assert re.search(words, warning)
    assert not warnings_of(TRAPS[words], tokenizer, wrap, lean={"label_check": "off"})


@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_run_gives_no_warning(name, tokenizer):
    assert not warnings_of(CLEAN[name], tokenizer)


def test_an_adapter_that_was_loaded_frozen_is_an_error():
    with_lora(llama()).save_pretrained("adapter")
    with pytest.raises(ValueError, match="is_trainable=True"):
        train(PeftModel.from_pretrained(llama(), "adapter"), args=arguments(checkpointing={}))


@pytest.mark.parametrize("wrap", [list, Once])
def test_an_empty_dataset_is_an_error(wrap):
    with pytest.raises(NoSupervisedTokensError, match="dataset is empty"):
        train(llama(), wrap([]), args=arguments(accelerator_config={"dispatch_batches": False}))


def chat(tokenizer, question, answer):
    return tokenize_chat([{"role": "user", "content": question}, {"role": "assistant", "content": answer}], tokenizer)


@pytest.mark.parametrize("collator", [DataCollatorForSeq2Seq, lambda tokenizer: DataCollatorWithFlattening()])
def test_the_preview_marks_the_learnt_tokens_and_keeps_the_users_text_as_text(tokenizer, collator):
    rows = [chat(tokenizer, "<script>alert(1)</script>\x1b[2J", "<b>No</b>"), chat(tokenizer, "Hi", "Hello")]
    preview = make_trainer(llama(), rows, collator=collator(tokenizer), processing_class=tokenizer).preview()
    assert "assistant\\n⟦<b>No</b><|im_end|>⟧\\n\n2: " in str(preview) and "\x1b" not in str(preview)
    page = preview._repr_html_()
    assert "<mark>&lt;b&gt;No&lt;/b&gt;&lt;|im_end|&gt;</mark>" in page and "<script>" not in page
    lengths = [len(row["labels"]) for row in rows]
    padding = lengths[0] - lengths[1] if collator is DataCollatorForSeq2Seq else 0
    targets = sum(label != -100 for row in rows for label in row["labels"])
    assert (preview.sequences, preview.targets, preview.padding, preview.at_limit) == (2, targets, padding, 1)


@pytest.mark.parametrize("count", [6, 200])
def test_the_preview_takes_nothing_from_a_stream(count):
    def run(previews):
        trainer = make_trainer(
            with_lora(llama(), lora_dropout=0.3),
            Once(make_rows([9] * count)),
            args=arguments(2, 3 if count == 6 else 50),
        )
        for _ in range(previews):
            assert len(trainer.preview(2).shown) == 2
        trainer.train()
        return weights(trainer.model)

    assert_same(run(2), run(0), 0)


def test_the_preview_refuses_what_it_cannot_show():
    with pytest.raises(ValueError, match="count is 0"):
        make_trainer(llama()).preview(0)
    with pytest.raises(ValueError, match="no `input_ids`"):
        make_trainer(llama(), collator=lambda rows: {"x": torch.ones(2)}).preview()


def test_a_lora_target_that_matches_no_layer_is_named():
    with pytest.warns(UserWarning, match=r"\['v_prj'\] match no layer.*'v_proj'"):
        train(with_lora(llama(), target_modules=["q_proj", "v_prj"]))
    with our_warnings() as warned:
        train(with_lora(tiny_model("mixtral")))
        train(with_lora(tiny_model("qwen3_moe"), target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"]))
    assert not warned
