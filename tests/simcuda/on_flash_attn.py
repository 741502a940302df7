"""A model loaded with `attn_implementation="flash_attention_2"` shares prefixes like any other."""

import flash_attn
import pytest
import torch

from lean_trainer import LeanTrainer

from ..helpers import assert_same, distinct, make_rows, shared_rows, with_lora
from ..runner.test_unpad import PerSequence
from ..zoo import tiny_model
from .steps import GROUPED, assert_matches, loaded, only_on, run

pytestmark = only_on(80)
FLASH = {"attn_implementation": "flash_attention_2"}


@pytest.mark.parametrize("checkpointing", [None, {}])
@pytest.mark.parametrize(
    ("model_type", "shape", "kernel"),
    [
        ("llama", {}, "flash"),
        ("mistral", {"sliding_window": 5}, "flash"),
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"}, "flash-attn"),
    ],
)
def test_each_shared_token_is_computed_once(model_type, shape, kernel, checkpointing):
    model = tiny_model(model_type, num_hidden_layers=2, **GROUPED, **shape)
    trainer = assert_matches(model, shared_rows(), torch.bfloat16, loading=FLASH, checkpointing=checkpointing)
    assert f"one {kernel} call a layer" in trainer.plan["regroup"].reason
    assert trainer.plan.counts.computed_positions == 2 * distinct(shared_rows())
    assert trainer.model.config._attn_implementation == "flash_attention_2"


def test_sequences_that_share_nothing_take_flash_attns_own_path():
    trainer = assert_matches(tiny_model("llama", **GROUPED), make_rows(), torch.bfloat16, loading=FLASH)
    assert not trainer.counts.attention and flash_attn.calls[-1] == "variable lengths"


def test_a_custom_loss_shares_too():
    def trained(kind):
        model = with_lora(loaded(tiny_model("llama", num_hidden_layers=2, **GROUPED), **FLASH))
        return run(model, shared_rows(), torch.bfloat16, (4, 2), kind, checkpointing={})

    ours, stock = trained(type("Ours", (PerSequence, LeanTrainer), {})), trained(PerSequence)
    assert_same(ours.kept.gradients, stock.kept.gradients, 0.08)
    assert ours.plan["share_prefixes"].enabled
