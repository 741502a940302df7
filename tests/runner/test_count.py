import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from transformers import LlamaForCausalLM, Trainer

from ..helpers import arguments, assert_same, assert_step_matches, collate, llama, losses, make_rows, reference, train
from ..zoo import tiny_model

UNEVEN = (3, 90, 7, 45, 4, 20, 60, 11)


class WithoutKwargs(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        return super().forward(input_ids, attention_mask, labels=labels)


@pytest.mark.parametrize("shape", [(8, 1), (2, 4), (1, 8)])
@pytest.mark.parametrize("kind", [LlamaForCausalLM, WithoutKwargs])
@pytest.mark.parametrize("regroup", [True, False])
def test_batch_size_and_accumulation_change_nothing(shape, kind, regroup):
    model = llama()
    model.__class__ = kind
    assert_step_matches(model, make_rows(UNEVEN), args=arguments(*shape), lean={"regroup": regroup})


def test_the_router_loss_is_not_multiplied_by_accumulation():
    model, rows = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0), make_rows()[:2]
    expected = reference(model, collate(rows))[1]
    for repeats in (1, 4):
        trainer = train(copy.deepcopy(model), rows * repeats, args=arguments(2, repeats))
        assert_same(trainer.kept.gradients, expected)
        assert "router loss" in trainer.plan["regroup"].reason


class WithPenalty(LlamaForCausalLM):
    def forward(self, **inputs):
        outputs = super().forward(**inputs, output_hidden_states=True)
        if outputs.loss is not None:
            outputs["loss"] = outputs.loss + outputs.hidden_states[-1].mean(1).square().mean()
        return outputs


@pytest.mark.falls_back
def test_a_users_own_term_keeps_trainers_batches_and_scaling():
    models = llama(), llama()
    for model in models:
        model.__class__ = WithPenalty
    with pytest.warns(UserWarning, match="not a mean over tokens"):
        ours = train(models[0], args=arguments(4, 2))
    assert_same(ours.kept.gradients, train(models[1], kind=Trainer, args=arguments(4, 2)).kept.gradients)


def test_labels_on_padding_count_as_the_model_counts_them():
    def labelled_padding(rows):
        batch = {key: F.pad(value, (0, 32 - value.shape[1])) for key, value in collate(rows).items()}
        return batch | {"labels": batch["input_ids"].clone()}

    for model in (llama(), tiny_model("gemma3")):
        assert_step_matches(model, [row | {"labels": row["input_ids"]} for row in make_rows()], labelled_padding)


def test_shift_labels_are_the_ones_counted():
    def shifted(rows):
        batch = collate(rows)
        return batch | {"shift_labels": F.pad(batch["labels"][:, 1:], (0, 1), value=-100), "labels": batch["input_ids"]}

    assert_step_matches(llama(), collator=shifted)


def masked(rows, indices):
    return [row | {"labels": [-100] * len(row["labels"])} if at in indices else row for at, row in enumerate(rows)]


@pytest.mark.parametrize("regroup", [True, False])
def test_an_empty_micro_batch_matches_with_one_warning(regroup):
    with pytest.warns(UserWarning, match="micro-batch of step 1 has no supervised"):
        assert_step_matches(llama(), masked(make_rows(), {2, 3}), lean={"regroup": regroup})


@pytest.mark.parametrize("regroup", [True, False])
def test_empty_global_batches_leave_the_weights_finite_with_one_warning(regroup):
    model = llama()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = train(
            model, masked(make_rows(), {0, 1, 4, 5}), args=arguments(1, 2, max_steps=4), lean={"regroup": regroup}
        )
    assert [loss == 0 for loss in losses(trainer)] == [True, False, True, False]
    assert all(torch.isfinite(parameter).all() for parameter in model.parameters())
    assert sum("no supervised tokens" in str(each.message) for each in caught) == 1
