"""The device calls of one decoding step under GRPO."""

import pytest
from peft import LoraConfig

from ..helpers import llama
from ..layers.test_experts import moe
from ..trl.test_post_training import build
from ..trl.test_sft import VOCAB, tokenizer  # noqa: F401
from . import simcuda
from .steps import GROUPED, HALF, loaded, only_on

pytestmark = [only_on(80), pytest.mark.slow]


def decoding_step(is_lean, tokenizer, model):  # noqa: F811
    """The launches and the waits in the backbone's last call on one token."""
    model, counts = loaded(model, dtype=HALF), []

    def end(module, args, output):
        if output[0].shape[1] == 1:
            counts.append((simcuda.kernels.total(), simcuda.syncs.total()))

    model.model.register_forward_pre_hook(lambda *_: simcuda.listen(True))
    model.model.register_forward_hook(end)
    trainer = build("GRPO", is_lean, tokenizer, model, use_cpu=False, bf16=True)
    trainer.reward_funcs = [lambda **_: 1 / 0]  # TRL's loss needs Triton, which has no simulated card
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    simcuda.listen(False)
    return counts[-1]


def test_with_lora_it_takes_at_most_seven_tenths_of_stocks(tokenizer):  # noqa: F811
    ours, stock = (decoding_step(each, tokenizer, llama(vocab_size=VOCAB, **GROUPED)) for each in (True, False))
    assert ours[0] <= 0.7 * stock[0] and ours[1] <= stock[1]


def test_experts_without_adapters_take_no_more_than_stocks(tokenizer, monkeypatch):  # noqa: F811
    monkeypatch.setattr("tests.trl.test_post_training.LoraConfig", lambda **_: LoraConfig(target_modules=["q_proj"]))
    models = (moe(vocab_size=VOCAB, num_experts=128, num_hidden_layers=1) for _ in range(2))
    ours, stock = (decoding_step(each, tokenizer, model) for each, model in zip((True, False), models, strict=True))
    assert ours[0] <= stock[0] and ours[1] <= stock[1]
