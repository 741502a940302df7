import sys
import warnings

import pytest
import torch
from transformers import Trainer

from ..helpers import arguments, assert_same, llama, make_trainer, train, weights, with_lora


def groups(trainer):
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    return [
        group | {"params": [names[p] for p in group["params"]]} for group in trainer.create_optimizer().param_groups
    ]


def test_by_default_the_optimizer_and_groups_are_stocks():
    args = arguments(optim="adamw_torch_fused", weight_decay=0.1)
    ours, stock = (
        make_trainer(llama(mlp_bias=True), args=args),
        make_trainer(llama(mlp_bias=True), kind=Trainer, args=args),
    )
    assert groups(ours) == groups(stock) and type(ours.optimizer) is type(stock.optimizer)
    assert not any("norm" in name or "bias" in name for name in groups(ours)[0]["params"])


@pytest.mark.parametrize(
    "build",
    [
        llama,
        lambda: llama(tie_word_embeddings=True),
        lambda: with_lora(llama(), modules_to_save=["lm_head", "embed_tokens"]),
    ],
)
def test_embeddings_and_head_step_at_their_own_rate(build):
    model = build()
    before = weights(model)
    trainer = train(model, lean={"embedding_learning_rate": 0.01})
    rates = {name: 0.01 if "lm_head" in name or "embed_tokens" in name else 0.1 for name in before}
    assert_same(
        weights(model), {name: before[name] - rate * trainer.kept.gradients[name] for name, rate in rates.items()}, 1e-7
    )
    assert trainer.plan["embedding_learning_rate"].enabled


def test_the_plan_says_when_the_embedding_rate_has_nothing_to_apply_to():
    assert (
        "neither"
        in train(with_lora(llama()), lean={"embedding_learning_rate": 0.01}).plan["embedding_learning_rate"].reason
    )


@pytest.mark.parametrize("name", ["adamw_torch_npu_fused", "adamw_torch_xla"])
def test_an_optimizer_that_is_not_installed_falls_back(name):
    with pytest.warns(UserWarning, match=f"{name}.*AdamW is used instead; its state takes"):
        trainer = train(llama(), args=arguments(optim=name))
    assert type(trainer.optimizer.optimizer) is torch.optim.AdamW and trainer.args.optim == name


def test_an_8bit_optimizer_falls_back_only_without_its_library(monkeypatch):
    args = arguments(optim="paged_adamw_8bit", save_strategy="steps", save_steps=1)
    assert "bitsandbytes" in type(train(llama(), args=args).optimizer.optimizer).__module__
    make_trainer(llama(), args=args).train("out/checkpoint-1")

    monkeypatch.setitem(sys.modules, "bitsandbytes.optim", None)
    with pytest.warns(UserWarning, match="against"), pytest.raises(ValueError, match="another kind of optimizer"):
        make_trainer(llama(), args=args).train("out/checkpoint-1")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lean": {"embedding_learning_rate": 0.1}}, "groups of sizes"),
        ({"optim": "sgd"}, "another kind"),
        ({"optim": "adamw_bnb_8bit"}, "another kind"),
    ],
)
def test_resuming_with_another_optimizer_is_a_clear_error(change, message):
    train(llama(), args=arguments(optim="adamw_torch", save_strategy="steps", save_steps=1))
    trainer = make_trainer(llama(), args=arguments(optim=change.get("optim", "adamw_torch")), lean=change.get("lean"))
    with pytest.raises(ValueError, match=f"checkpoint-1 .*{message}.* Resume with"):
        trainer.train("out/checkpoint-1")


class OwnAdam(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("kind", "rate", "warns"), [(OwnAdam, 1e-5, True), (OwnAdam, 1e-2, False), (torch.optim.AdamW, 1e-5, False)]
)
def test_an_unknown_optimizer_gets_a_warning_if_bf16_would_lose_its_updates(kind, rate, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(llama().bfloat16(), optimizer_cls_and_kwargs=(kind, {"lr": rate})).create_optimizer()
    assert any("round away" in str(each.message) for each in caught) == warns


def test_torchaos_optimizers_round_stochastically():
    pytest.importorskip("torchao", "0.18")
    with torch.compiler.set_stance("force_eager"):
        assert (
            make_trainer(llama().bfloat16(), args=arguments(optim="adamw_torch_8bit"))
            .create_optimizer()
            .bf16_stochastic_round
        )


@pytest.mark.parametrize("name", ["lion_8bit", "paged_lion_32bit", "rmsprop_bnb_8bit", "ademamix_8bit"])
def test_another_rule_than_adamw_is_refused_without_its_library(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes.optim", None)
    with pytest.raises(ValueError, match=f"optim='{name}' cannot run here .* Install its library"):
        train(llama(), args=arguments(optim=name))
