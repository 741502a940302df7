from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from transformers import Trainer

from lean_trainer import LeanTrainer

from ..helpers import (
    Allocations,
    arguments,
    collate,
    llama,
    make_rows,
    make_trainer,
    positions,
    pretrained,
    reference,
    with_lora,
)
from ..runner.test_count import masked
from ..runner.test_mixers import behind_one_prompt
from ..zoo import VOCAB, tiny_model


@pytest.mark.parametrize("metrics", [None, lambda prediction: {}])
def test_the_loss_is_the_mean_over_real_labels(metrics):
    model, rows = llama(), masked(make_rows(), {2, 3})
    result = make_trainer(model, compute_metrics=metrics).evaluate(rows, metric_key_prefix="held")
    assert result["held_loss"] == pytest.approx(reference(model, collate(rows))[0], rel=1e-6)


def test_without_metrics_there_are_no_logits_gradients_or_padding():
    model, rows, sizes = llama(), make_rows([200, 50, 120, 30]), []
    trainer = make_trainer(model, args=arguments(4), lean={"loss_chunk_tokens": 8})
    trainer.evaluate(rows)
    model.model.embed_tokens.register_forward_hook(lambda module, args, output: sizes.append(args[0].numel()))
    with Allocations() as made:
        trainer.evaluate(rows)
    assert made.rows[VOCAB] == 8 and sum(sizes) == 400 - 4
    with Allocations() as made:  # rows so short that the head's gradient would be the largest tensor
        trainer.evaluate(make_rows([4]))
    assert made.peak < model.lm_head.weight.nbytes


PREPROCESS = {
    "none": None,
    "argmax": lambda logits, labels: logits.argmax(dim=-1),
    "lazy result": lambda logits, labels: logits[:, :-1],
    "tuple": lambda logits, labels: (logits.topk(2).indices, logits.float()),
}


@pytest.mark.parametrize("name", PREPROCESS)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_metrics_and_predictions_are_stocks(name, smoothing):
    def predict(kind):
        trainer = make_trainer(
            with_lora(llama(), target_modules=["lm_head"]),
            kind=kind,
            args=arguments(8, label_smoothing_factor=smoothing),
            compute_metrics=lambda prediction: {"labels": prediction.label_ids.sum()},
            preprocess_logits_for_metrics=PREPROCESS[name],
        )
        return trainer.predict(make_rows())

    ours, stock = predict(LeanTrainer), predict(Trainer)
    for a, b in zip(ours.predictions, stock.predictions, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)
    for key in ("test_loss", "test_labels"):
        assert ours.metrics[key] == pytest.approx(stock.metrics[key], rel=1e-6)


def test_accuracy_needs_no_full_logits():
    trainer = make_trainer(
        llama(),
        compute_metrics=lambda prediction: {"hits": (prediction.predictions == prediction.label_ids).sum()},
        preprocess_logits_for_metrics=PREPROCESS["argmax"],
        lean={"loss_chunk_tokens": 8},
    )
    with Allocations() as made:
        assert "eval_hits" in trainer.evaluate(make_rows([200, 150]))
    assert made.rows[VOCAB] <= 40  # the probe's


def test_prediction_without_labels():
    def unlabelled(rows):
        return {"input_ids": collate(rows)["input_ids"]}

    ours, stock = (
        make_trainer(llama(), kind=kind, collator=unlabelled).predict(make_rows()) for kind in (LeanTrainer, Trainer)
    )
    np.testing.assert_allclose(ours.predictions, stock.predictions, atol=1e-5)


SHARING = {
    "lora": lambda: with_lora(pretrained(llama(max_position_embeddings=512))),
    "a window": lambda: tiny_model("mistral", sliding_window=40, max_position_embeddings=512),
    "a hybrid": lambda: tiny_model("qwen3_5_text", max_position_embeddings=512),
    "a multimodal class": lambda: tiny_model("qwen3_5"),
}


def predicted(kind, model, rows, collator=collate, **options):
    trainer = make_trainer(
        model, kind=kind, args=arguments(8), collator=collator, compute_metrics=lambda _: {}, **options
    )
    with positions(model) as seen:
        return trainer.predict(rows), sum(seen)


@pytest.mark.parametrize("name", SHARING)
def test_metrics_share_a_prompt_and_get_stocks_logits_at_every_position(name):
    model, rows = SHARING[name](), behind_one_prompt(8, 200)
    (ours, few), (stock, many) = (predicted(kind, model, rows) for kind in (LeanTrainer, Trainer))
    np.testing.assert_allclose(ours.predictions, stock.predictions, atol=2e-5)
    assert few <= 0.25 * many and ours.metrics["test_loss"] == pytest.approx(stock.metrics["test_loss"], rel=1e-5)


@pytest.mark.parametrize("case", ["left padding", "no room", "switched off"])
def test_a_batch_that_cannot_share_its_start_runs_whole(case):
    model, rows = SHARING["lora"](), behind_one_prompt(8, 200)
    collator = partial(collate, side="left" if case == "left padding" else "right")
    lean = {"no room": {"memory_budget": "1MB", "stream_weights": False}, "switched off": {"share_prefixes": False}}
    ours, seen = predicted(LeanTrainer, model, rows, collator, lean=lean.get(case))
    stock, many = predicted(Trainer, model, rows, collator)
    np.testing.assert_allclose(ours.predictions, stock.predictions, atol=2e-5)
    assert seen == many


@pytest.mark.parametrize(
    ("options", "preprocess", "is_refused"),
    [({}, "none", True), ({}, "argmax", False), ({"batch_eval_metrics": True}, "none", False)],
)
def test_logits_that_would_break_the_budget_are_refused_before_training(options, preprocess, is_refused):
    trainer = make_trainer(
        llama(),
        args=arguments(**options),
        eval_dataset=make_rows([1000]) * 40_000,
        compute_metrics=lambda prediction, compute_result=True: {},
        preprocess_logits_for_metrics=PREPROCESS[preprocess],
        lean={"memory_budget": "16GiB"},
    )
    with pytest.raises(ValueError, match="GiB of logits.*argmax") if is_refused else nullcontext():
        trainer.train()
    assert trainer.state.global_step == (not is_refused)
