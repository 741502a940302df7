"""Packs of several micro-batches, each of which keeps its own router loss."""

import types
from functools import partial

import pytest
from transformers.models.mixtral import modeling_mixtral

from ..helpers import (
    arguments,
    assert_same,
    collate,
    collator_for,
    distinct,
    losses,
    make_rows,
    positions,
    pretrained,
    reference,
    shared_rows,
    train,
    with_lora,
)
from ..zoo import tiny_model


def routed(model_type="qwen3_moe", **options):
    return pretrained(tiny_model(model_type, output_router_logits=True, router_aux_loss_coef=0.7, **options))


def weighted_by_targets(model, rows, size, collator=collate):
    """The contract: the untouched model on each micro-batch, weighted by its targets."""
    batches = [collator(rows[at : at + size]) for at in range(0, len(rows), size)]
    counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
    parts = [
        (count / sum(counts), *reference(model, batch)) for count, batch in zip(counts, batches, strict=True) if count
    ]
    gradients = {name: sum(share * each[name] for share, _, each in parts) for name in parts[0][2]}
    return sum(share * loss for share, loss, _ in parts), gradients


def assert_keeps_the_contract(model, rows, size, collator=collate, checkpointing=None, **options):
    loss, expected = weighted_by_targets(model, rows, size, collator)
    with positions(model) as seen:
        args = arguments(size, len(rows) // size, checkpointing=checkpointing)
        trainer = train(model, rows, args=args, collator=collator, **options)
    assert_same(trainer.kept.gradients, expected, 1e-4)
    assert losses(trainer)[0] == pytest.approx(loss, rel=1e-5)
    return trainer, seen


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "gpt_oss", "qwen3_next"])
def test_eight_micro_batches_are_one_forward(model_type):
    model, rows = routed(model_type), make_rows()
    trainer, seen = assert_keeps_the_contract(model, rows, 1, collator_for(model))
    assert (
        seen == [sum(len(row["input_ids"]) for row in rows)]
        and "keeps its router loss" in trainer.plan["regroup"].reason
    )


def test_a_token_shared_between_micro_batches_counts_in_each():
    _, seen = assert_keeps_the_contract(with_lora(routed()), shared_rows(), 2, checkpointing={})
    assert seen == [distinct(shared_rows())]


@pytest.mark.parametrize("side", ["left", "right"])
def test_unlabelled_rows_count_and_unlabelled_micro_batches_do_not(side):
    rows = make_rows()
    for index in (1, 4, 5):
        rows[index]["labels"] = [-100] * len(rows[index]["labels"])
    rows[7]["labels"][0] = -100
    assert_keeps_the_contract(routed(), rows, 2, partial(collate, side=side), lean={"label_check": "off"})


def test_no_micro_batch_is_split_to_keep_a_limit():
    _, seen = assert_keeps_the_contract(routed(), make_rows(), 2, lean={"max_tokens_per_forward": 44})
    assert sorted(seen) == [30, 44, 45]


def test_a_model_that_cannot_be_packed_gets_padded_packs(monkeypatch):
    monkeypatch.setattr("lean_trainer.probes.backbone.Probe._why_no_layout", lambda _: "it cannot")
    assert assert_keeps_the_contract(routed(), make_rows(), 2)[1] == [8 * 31]


def test_another_formula_keeps_its_micro_batches(monkeypatch):
    usual = modeling_mixtral.load_balancing_loss_func
    other = lambda gates, *rest: usual(gates[:1], *rest)  # noqa: E731
    in_the_library = types.FunctionType(other.__code__, vars(modeling_mixtral), closure=other.__closure__)
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", in_the_library)
    trainer, seen = assert_keeps_the_contract(routed("mixtral"), make_rows(), 2)
    assert len(seen) == 4 and "router loss" in trainer.plan["regroup"].reason


def test_evaluation_and_verify():
    model, rows = routed(), make_rows()
    trainer = train(model, rows, args=arguments(learning_rate=0.0))
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(weighted_by_targets(model, rows, 2)[0], rel=1e-5)
    assert trainer.verify().ok
