"""The plan says what ran."""

import dataclasses

import pytest
import torch
from peft import AdaLoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer

from lean_trainer import LeanMixin
from lean_trainer.saving import Counts, Decision, switched_off

from ..helpers import (
    ROOT,
    arguments,
    assert_same,
    collate,
    distinct,
    llama,
    make_rows,
    positions,
    shared_rows,
    train,
    with_lora,
)
from ..runner.test_unpad import compare, one_pass, trainer_for
from ..zoo import tiny_model


def test_the_rows_count_what_ran():
    plan = train(with_lora(llama()), args=arguments(max_steps=2), lean={"max_tokens_per_forward": 50}).plan
    targets = int((collate(make_rows())["labels"][:, 1:] != -100).sum())
    assert plan["fused_loss"].reason.startswith(f"6 calls made {2 * targets} rows")
    assert "in 6 packs" in plan["regroup"].reason and plan["fused_lora"].reason == "14 of 14 LoRA layers fused"
    assert plan["fused_layers"].reason.startswith("5 of 5 RMS norms and 2 of 2 gated MLPs fused")
    assert "not needed" in plan["unpad"].reason and "never used" in plan["share_prefixes"].reason


def test_full_fine_tuning_has_its_own_row_for_the_fused_layers():
    plan = train(llama()).plan
    assert plan["fused_lora"] == Decision(False, "no LoRA layers to fuse") and plan["fused_layers"].enabled


@pytest.mark.parametrize(
    "name", ["fused_loss", "regroup", "fused_lora", "unpad", "share_prefixes", "fused_layers", "audit"]
)
def test_a_row_that_the_config_turns_off_says_what_turns_it_on(name):
    assert train(with_lora(llama()), lean={name: False}).plan[name] == Decision(False, switched_off(name))


def test_fused_layers_follows_fused_lora_unless_it_is_set():
    assert not train(llama(), lean={"fused_lora": False}).plan["fused_layers"].enabled
    assert train(llama(), lean={"fused_lora": False, "fused_layers": True}).plan["fused_layers"].enabled


def test_a_fused_loss_that_is_never_called_says_so():
    def loss(trainer, model, inputs):
        return model.model(inputs["input_ids"][:, :4]).last_hidden_state.mean()

    decision = train(llama(), kind=type("Ours", (LeanMixin, trainer_for(loss)), {})).plan["fused_loss"]
    assert not decision.enabled and "never used" in decision.reason


def test_norms_stay_fused_when_a_custom_loss_switches_the_mode_of_a_loaded_model():
    def loss(trainer, model, inputs):
        first = one_pass(trainer, model, inputs)
        with torch.no_grad():
            weight = one_pass(trainer, model.eval(), inputs)
        model.train()
        return first * weight

    llama().save_pretrained("base")
    trainer = compare(lambda: AutoModelForCausalLM.from_pretrained("base"), loss, options={"checkpointing": {}})
    assert len(trainer.plan.counts.norms) == 5


def refusing_the_count():
    (model := llama()).accepts_loss_kwargs = False
    return model


def adalora():
    torch.manual_seed(0)
    return get_peft_model(llama(), AdaLoraConfig(total_step=9, task_type="CAUSAL_LM", target_modules=["q_proj"]))


@pytest.mark.falls_back
@pytest.mark.parametrize(
    "build", [llama, refusing_the_count, adalora, lambda: tiny_model("gpt2"), lambda: tiny_model("bart")]
)
def test_the_plan_says_so_exactly_where_trainers_gradient_differs(build):
    ours, stock = train(build()), train(build(), kind=Trainer)
    if "Trainer's gradient differs" in ours.plan["regroup"].reason:
        with pytest.raises(AssertionError):
            assert_same(ours.kept.gradients, stock.kept.gradients, 1e-3)
    else:
        assert_same(ours.kept.gradients, stock.kept.gradients)


def test_a_new_saving_is_one_file():
    """The class is the one that docs/contributing.md shows."""
    exec((ROOT / "docs/contributing.md").read_text().split("```python\n")[1].split("```")[0], {})
    plan = train(llama(), make_rows([9])).plan
    assert plan["count_packs"] == Decision(True, "it ran on 1 pack") and "count_packs" in str(plan)


def test_the_table_leads_with_what_was_saved_and_folds_what_does_not_apply():
    plan = train(llama(), shared_rows(), lean={"fused_layers": False}).plan
    heading, first, *_, off, last = str(plan).splitlines()
    assert f"{distinct(shared_rows())} positions computed" in heading and first.split()[:2] == ["share_prefixes", "on"]
    assert off.split()[:2] == ["fused_layers", "off"] and last.strip().startswith("not needed") and "fused_lora" in last


@pytest.mark.parametrize("kind", [Trainer, trainer_for(one_pass)])
def test_no_decision_depends_on_a_counter(kind, monkeypatch):
    def run():
        model = with_lora(llama())
        with positions(model) as seen:
            trainer = train(model, shared_rows(), type("Ours", (LeanMixin, kind), {}), arguments(max_steps=3))
        return seen, trainer.kept.gradients

    expected = run()
    for name, empty in dataclasses.asdict(Counts()).items():  # every counter now reads as empty
        monkeypatch.setattr(Counts, name, property(lambda _, kind=empty.__class__: kind(), lambda *_: None))
    got = run()
    assert got[0] == expected[0]
    assert_same(got[1], expected[1], 0)


def test_the_savings_are_put_into_effect_once_for_all_the_packs_of_a_step():
    counts = train(with_lora(llama()), args=arguments(max_steps=2), lean={"max_tokens_per_forward": 50}).plan.counts
    assert (counts.runs, counts.packs) == (2, 6)
