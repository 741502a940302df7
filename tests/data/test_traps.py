"""Mistakes that a stock Trainer lets through, and the preview that shows what will be learnt."""

import copy
import re
from functools import partial

import pytest
import torch
from peft import PeftModel
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from transformers import (
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    Trainer,
    TrainerCallback,
)

from lean_trainer import LabelCheckCallback, NoSupervisedTokensError, tokenize_chat

from ..checks.test_foreign_code import our_warnings
from ..helpers import (
    arguments,
    assert_same,
    collate,
    llama,
    make_rows,
    make_trainer,
    reference,
    train,
    weights,
    with_lora,
)
from ..runner.test_count import masked
from ..runner.test_unpad import IMAGE, llava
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


def joined(rows):
    ids = torch.tensor([[token for row in rows for token in row["input_ids"]]])
    return {"input_ids": ids, "labels": ids}


def targeting(model, *names):
    return with_lora(model, target_modules=list(names)), even_rows(), collate


def with_a_suffix(rows):
    return collate([{key: [*values, 20, 21, 22] for key, values in row.items()} for row in rows])


def checkpointed_by_fsdp(tokenizer):
    model, rows, collator = targeting(llama(), "self_attn.q_proj", "layers.0.mlp.up_proj")
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__ == "LlamaDecoderLayer")
    return model, rows, collator


TRAPS = {
    "shifted twice": shifted,
    "collator, joined, overwrites": lambda t: (llama(), even_rows(), joined),
    "two BOS tokens": lambda t: (llama(), even_rows([t.bos_token_id] * 2), collate),
    "EOS that ends each answer is masked": lambda t: (
        llama(pad_token_id=t.pad_token_id, eos_token_id=t.pad_token_id),
        [
            {"input_ids": [*row["input_ids"], t.pad_token_id], "labels": [*row["input_ids"], -100]}
            for row in even_rows()
        ],
        collate,
    ),
    r"\['v_prj'\] match no layer.*'v_proj'": lambda t: targeting(llama(), "q_proj", "v_prj"),
    "match no layer.*'qkv_proj'": lambda t: targeting(tiny_model("phi3"), "q_proj", "o_proj"),
    f"token {VOCAB + 1}.*never learn to stop.*trainable_token_indices.*modules_to_save": lambda t: with_new_tokens(),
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
    "a collator that adds to each answer": lambda t: (llama(), even_rows(), with_a_suffix),
    "FSDP's checkpointing": checkpointed_by_fsdp,
    "left padding with BOS": lambda t: (
        llama(),
        make_rows(),
        partial(collate, pad=t.bos_token_id, side="left"),
    ),
    "half of the rows masked": lambda t: (llama(), masked(even_rows(), range(0, 8, 2)), collate),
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
def test_a_trap_is_refused_before_the_first_step(words, wrap, tokenizer):
    with pytest.raises(ValueError, match=words):
        warnings_of(TRAPS[words], tokenizer, wrap, callbacks=[NoStep()])
    warned = warnings_of(TRAPS[words], tokenizer, wrap, lean={"label_check": "warn"})
    assert len(set(warned)) == 1 and re.search(words, warned[0])
    assert not warnings_of(TRAPS[words], tokenizer, wrap, lean={"label_check": "off"})


class NoStep(TrainerCallback):
    def on_pre_optimizer_step(self, *args, **kwargs):
        pytest.fail("It has trained.")


@pytest.mark.parametrize("wrap", [list, Once])
@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_run_gives_no_warning(name, wrap, tokenizer):
    options = {"accelerator_config": {"dispatch_batches": False}}
    assert not warnings_of(CLEAN[name], tokenizer, wrap, args=arguments(**options))


def test_what_may_well_be_meant_is_only_a_warning(tokenizer):
    for_two_families = lambda t: targeting(llama(), "q_proj", "c_proj", "query_key_value")  # noqa: E731
    assert "match no layer" in warnings_of(for_two_families, tokenizer)[0]
    one_odd_row = lambda t: (llama(), even_rows([t.bos_token_id] * 2)[:1] + even_rows() * 2, collate)  # noqa: E731
    assert "1 of 17 sequences" in warnings_of(one_odd_row, tokenizer)[0]


def ended(rows, eos):
    return [{key: [*values, eos] for key, values in row.items()} for row in rows]


def only_ids(rows):
    return [{"input_ids": row["input_ids"]} for row in rows]


def fully_labelled(rows):
    return [row | {"labels": row["input_ids"]} for row in rows]


def padded_before(rows, eos):
    """As a tokenizer pads them with `padding="max_length"`, and with labels that are copies of the ids."""
    batch = collate(rows, pad=eos)
    pairs = zip(batch["input_ids"].tolist(), batch["attention_mask"].tolist(), strict=True)
    return [{"input_ids": ids, "attention_mask": mask, "labels": ids} for ids, mask in pairs]


EOS = 2
# The rows as they are given, the rows that are meant, and what the plan says.
REPAIRS = {
    "a masked EOS": (only_ids(ended(make_rows(), EOS)), fully_labelled(ended(make_rows(), EOS)), "EOS tokens"),
    "padded rows": (padded_before(ended(make_rows(), EOS), EOS), fully_labelled(ended(make_rows(), EOS)), "EOS tokens"),
    "overwritten labels": (even_rows(), even_rows(), "rows' own labels"),
    "both": (ended(even_rows()[1:3] * 4, EOS), ended(even_rows()[1:3] * 4, EOS), "EOS tokens.*rows' own labels"),
}


@pytest.mark.parametrize("wrap", [list, Once])
@pytest.mark.parametrize("name", REPAIRS)
def test_the_usual_collator_for_language_modelling_is_repaired(name, wrap):
    given, meant, words = REPAIRS[name]
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == EOS
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    options = {"args": arguments(accelerator_config={"dispatch_batches": False}), "collator": collator}
    loss, expected = reference(llama(), collate(meant))
    trainer = make_trainer(llama(), wrap(given), **options)
    assert trainer.evaluate(given)["eval_loss"] == pytest.approx(loss, rel=1e-5)
    trainer.train()
    assert_same(trainer.kept.gradients, expected)
    assert re.search(words, trainer.plan["label_check"].reason) and trainer.data_collator is collator

    unrepaired = train(llama(), wrap(given), lean={"label_check": "off"}, **options)
    assert_same(unrepaired.kept.gradients, reference(llama(), collator(given))[1])
    with pytest.raises(ValueError, match="never learn to stop|overwrites the labels"):
        train(llama(), wrap(given), Trainer, callbacks=[LabelCheckCallback()], **options)


def test_weights_that_are_unfrozen_by_hand_are_saved_and_refused_under_trainer():
    model, rows, _ = unfrozen(None)
    with pytest.raises(ValueError, match="embed_tokens.*leave them out.*modules_to_save"):
        train(model, rows, Trainer, callbacks=[LabelCheckCallback()])
    train(model, rows)
    copy.deepcopy(model).save_pretrained("adapter")
    ids = collate(rows)["input_ids"]
    torch.testing.assert_close(PeftModel.from_pretrained(llama(), "adapter")(ids).logits, model(ids).logits)


def test_labels_on_placeholders_are_masked():
    torch.manual_seed(0)
    model, rows, collator = with_images(None)
    meant = [row | {"labels": [-100 if label == IMAGE else label for label in row["labels"]]} for row in rows]
    expected = reference(model, collator(meant))[1]
    trainer = train(copy.deepcopy(model), rows, args=arguments(8, 1), collator=collator)
    assert_same(trainer.kept.gradients, expected, 1e-4)
    assert "placeholders are masked" in trainer.plan["label_check"].reason
    with pytest.raises(ValueError, match="placeholder tokens have labels"):
        train(model, rows, Trainer, collator=collator, callbacks=[LabelCheckCallback()])


def test_an_adapter_that_gets_no_gradient_is_named():
    with pytest.warns(UserWarning, match="Adapters on `dt_proj` got no gradient in the first step"):
        train(with_lora(tiny_model("jamba"), target_modules=["dt_proj", "x_proj"]))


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


def test_the_targets_that_peft_maps_to_stacked_experts_match():
    with our_warnings() as warned:
        train(with_lora(tiny_model("mixtral")))
        train(with_lora(tiny_model("qwen3_moe"), target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"]))
    assert not warned
