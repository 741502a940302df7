import warnings

import pytest
import torch
import torch.nn.functional as F
from peft import PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer

from ..helpers import (
    Allocations,
    arguments,
    assert_same,
    assert_step_matches,
    collate,
    llama,
    make_rows,
    make_trainer,
    reference,
    train,
    weights,
    with_lora,
)
from ..zoo import VOCAB, tiny_model

HEADS = {
    "plain": llama,
    "tied": lambda: llama(tie_word_embeddings=True),
    "bias": lambda: tiny_model("phi"),
    "softcap": lambda: tiny_model("gemma2"),
    "scale": lambda: tiny_model("granite"),
    "lora": lambda: with_lora(llama(), target_modules=["lm_head", "q_proj"]),
    "dora": lambda: with_lora(llama(), target_modules=["lm_head"], use_dora=True),
    "modules_to_save": lambda: with_lora(llama(), modules_to_save=["lm_head", "embed_tokens"]),
    "tied and lora": lambda: with_lora(llama(tie_word_embeddings=True), target_modules=["lm_head", "embed_tokens"]),
    "prompt tuning": lambda: get_peft_model(llama(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
    "prefix tuning": lambda: get_peft_model(llama(), PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
}


@pytest.mark.parametrize("name", HEADS)
def test_every_kind_of_head_matches_and_stays_chunked(name):
    model = HEADS[name]()
    expected = reference(model, collate(make_rows()))[1]
    trainer = make_trainer(model, lean={"loss_chunk_tokens": 4})
    trainer.train()
    assert_same(trainer.kept.gradients, expected)
    assert trainer.kept.gradients.keys() == weights(model).keys()
    assert all(gradient.any() for name, gradient in trainer.kept.gradients.items() if "lm_head" in name)
    assert trainer.plan["fused_loss"].enabled


@pytest.mark.parametrize("name", ["plain", "softcap", "lora", "modules_to_save"])
@pytest.mark.parametrize("fused", [True, False])
def test_no_tensor_has_the_logits_of_many_tokens(name, fused):
    trainer = make_trainer(HEADS[name](), make_rows([200, 180]), lean={"fused_loss": fused, "loss_chunk_tokens": 4})
    with Allocations() as made:
        trainer.train()
    assert (made.rows[VOCAB] <= 40) == fused  # the probe's 40 tokens


class HomeMade(torch.nn.Module):
    def __init__(self, after):
        super().__init__()
        self.embed, self.lm_head, self.after = torch.nn.Embedding(VOCAB, 8), torch.nn.Linear(8, VOCAB), after

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.after(self.lm_head(self.embed(input_ids).cumsum(1)))
        if labels is None:
            return {"logits": logits}
        return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), "logits": logits}


def test_a_home_made_model_is_fused():
    assert assert_step_matches(HomeMade(torch.tanh)).plan["fused_loss"].enabled


@pytest.mark.falls_back
def test_an_unknown_operation_falls_back_and_says_so_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        decision = assert_step_matches(HomeMade(torch.sin)).plan["fused_loss"]
    assert not decision.enabled and "sin" in decision.reason
    assert sum("fused_loss fell back" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("adapter", ["lora", "prompt tuning", "prefix tuning"])
def test_layers_and_head_offloaded_by_device_map_train_as_under_stock(adapter, tmp_path):
    llama().save_pretrained("base")
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm"], "cpu")
    places |= {"model.layers.1": "disk", "lm_head": "disk"}

    def build():
        model = AutoModelForCausalLM.from_pretrained("base", device_map=places, offload_folder=tmp_path / "disk")
        if adapter == "lora":
            return with_lora(model, target_modules=r".*layers\.0.*_proj")
        # PEFT places a prefix on the first device that is not called "cpu", and there is no GPU here.
        model.hf_device_map = {name: place.replace("cpu", "cpu:0") for name, place in places.items()}
        torch.manual_seed(0)
        kind = PromptTuningConfig if adapter == "prompt tuning" else PrefixTuningConfig
        return get_peft_model(model, kind(task_type="CAUSAL_LM", num_virtual_tokens=3))

    ours, stock = build(), build()
    head = ours.get_output_embeddings()
    hooked = head.forward, head._old_forward, head._hf_hook
    trainer = train(ours, args=arguments(8, 1))
    assert_same(trainer.kept.gradients, reference_in_place(stock))
    assert trainer.plan["fused_loss"].enabled and head.weight.is_meta
    assert (head.forward, head._old_forward, head._hf_hook) == hooked


def reference_in_place(model):
    trainer = make_trainer(model, kind=Trainer, args=arguments(8, 1))
    trainer.model_accepts_loss_kwargs = False  # the model's own mean: stock's count misses a label after a prompt
    trainer.train()
    return trainer.kept.gradients


@pytest.mark.parametrize("label", [-1, VOCAB])
def test_a_bad_label_stops_the_trainer_with_its_place(label):
    rows = make_rows()
    rows[3]["labels"][12] = label
    with pytest.raises(ValueError, match=f"Label {label} at row 1, position 12"):
        train(llama(), rows)
