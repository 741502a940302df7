import pytest
import torch
from transformers import TrainerCallback

from lean_trainer import LeanTrainer
from lean_trainer.layers import gated_mlp
from lean_trainer.layers import lora as linear

from ..data.test_callback import Once
from ..helpers import (
    arguments,
    assert_same,
    collate,
    distinct,
    llama,
    losses,
    make_rows,
    make_trainer,
    reference,
    shared_rows,
    weights,
    with_lora,
)
from ..memory.test_planner import tensors_only  # noqa: F401
from ..runner.test_unpad import PerSequence, one_pass, trainer_for
from ..zoo import tiny_model


def test_the_table_gives_the_errors_and_what_each_way_cost():
    model, rows = with_lora(llama()), shared_rows()
    result = make_trainer(model, rows).verify()
    assert result.ok and 0 < result.gradient_error < 1e-5 and "lora_" in result.worst_parameter
    assert result.stock.loss == pytest.approx(reference(model, collate(rows))[0], rel=1e-6)
    assert result.lean.positions == distinct(rows)
    assert result.stock.positions == sum(collate(rows[at : at + 2])["labels"].numel() for at in range(0, 8, 2))
    assert all(word in str(result) for word in ("ok", "gradient error", "seconds", "peak memory"))
    assert "<table>" in result._repr_html_() and all(parameter.grad is None for parameter in model.parameters())


def test_a_planted_error_of_5_percent_is_caught_in_fp32(monkeypatch):
    backward = linear.LinearCall.backward

    def wrong(self, *args):
        d_x, (*others, d_up, d_up_bias) = backward(self, *args)
        return d_x, (*others, d_up * 1.05, d_up_bias)

    monkeypatch.setattr(linear.LinearCall, "backward", wrong)
    result = make_trainer(with_lora(llama()), lean={"audit": False}).verify()
    assert not result.ok and result.worst_error == pytest.approx(0.05, rel=0.01) and "FAILED" in str(result)


def test_a_planted_missing_term_is_caught_in_bf16(monkeypatch):
    def run():
        return make_trainer(with_lora(llama().bfloat16()), args=arguments(bf16=True), lean={"audit": False}).verify()

    assert run().ok
    without_second_term = gated_mlp.ACTIVATIONS[0]._replace(backward=lambda gradient, x: gradient * x.sigmoid())
    monkeypatch.setattr(gated_mlp, "ACTIVATIONS", [without_second_term])
    assert not run().ok


class VerifyEachStep(TrainerCallback):
    def on_substep_end(self, *args, **kwargs):
        assert self.trainer.verify().ok


@pytest.mark.parametrize(
    "kind", [LeanTrainer, type("Ours", (PerSequence, LeanTrainer), {})], ids=["token mean", "custom"]
)
@pytest.mark.parametrize("when", ["before", "stream", "midway"])
def test_training_afterwards_is_identical(kind, when):
    def run(verifies):
        model = with_lora(llama(attention_dropout=0.2), lora_dropout=0.2)
        options = {"optim": "adamw_torch", "max_steps": 2, "checkpointing": {}, "train_sampling_strategy": "random"}
        rows = Once(make_rows([12] * 8)) if when == "stream" else make_rows()
        trainer = make_trainer(model, rows, kind, arguments(2, 2, **options))
        if verifies and when == "midway":
            trainer.add_callback(callback := VerifyEachStep())
            callback.trainer = trainer
        elif verifies:
            assert trainer.verify().ok and trainer.verify().ok
        trainer.train()
        return weights(model), losses(trainer), repr(trainer.plan["regroup"])

    ours, plain = run(True), run(False)
    assert_same(ours[0], plain[0], 0)
    assert ours[1:] == plain[1:]


def test_if_stock_does_not_fit_as_much_as_fits_is_compared(tensors_only):  # noqa: F811
    trainer = make_trainer(
        llama(vocab_size=8000), make_rows([200] * 8), args=arguments(8, 1), lean={"memory_budget": "40 MiB"}
    )
    result = trainer.verify()
    assert result.ok and result.stock.positions < 400 and "of the batch's 1,600 positions" in str(result)


def test_where_trainer_is_wrong_the_plain_model_is_the_reference():
    trainer = make_trainer(tiny_model("bart", decoder_layers=1))
    assert (result := trainer.verify()).ok and "Trainer differs" in str(result)


def test_an_empty_dataset_is_refused():
    with pytest.raises(ValueError, match="empty"):
        make_trainer(llama(), torch.utils.data.TensorDataset(torch.zeros(0))).verify()


def test_a_parameter_outside_the_model_is_left_without_a_gradient():
    def loss(trainer, model, inputs):
        return one_pass(trainer, model, inputs) / trainer.temperature

    trainer = make_trainer(llama(), kind=type("Ours", (trainer_for(loss), LeanTrainer), {}), args=arguments(8, 1))
    trainer.temperature = torch.nn.Parameter(torch.tensor(2.0))
    result = trainer.verify()
    assert result.ok and trainer.temperature.grad is None
    assert result.lean.positions == sum(len(row["labels"]) for row in make_rows())
