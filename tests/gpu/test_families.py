"""The popular families on a real card, as `from_pretrained` loads them."""

import pytest
import torch

from ..helpers import assert_same, collator_for, make_rows, moved, pretrained, reference, shared_rows, with_lora
from ..zoo import POPULAR, tiny_model
from .steps import assert_rounds_like_trainer, half, run

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def convolutions_in_fp32():
    """cuDNN rounds an fp32 convolution to TF32 by default."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("model_type", POPULAR)
def test_full_fine_tuning_in_fp32_with_offload(model_type):
    model = pretrained(tiny_model(model_type), device_map="cuda")
    expected = reference(model, collator_for(model)(shared_rows()))[1]
    trainer = run(model, shared_rows(), checkpointing={}, lean={"offload": "host"})
    assert_same(trainer.kept.gradients, expected, 1e-4)
    assert trainer.plan["fused_loss"].enabled and moved(trainer) > 0


@pytest.mark.parametrize("model_type", POPULAR)
def test_lora_in_half_precision(model_type):
    model = pretrained(tiny_model(model_type), device_map="cuda", dtype=half())
    is_mamba = any(hasattr(each, "A_log") for each in model.modules())  # PEFT refuses to adapt their `out_proj`
    model = with_lora(model, **({"exclude_modules": ["out_proj"]} if is_mamba else {}))
    trainer = assert_rounds_like_trainer(model, shared_rows() + make_rows(), half(), shape=(4, 4))
    assert trainer.plan["fused_loss"].enabled and trainer.plan["regroup"].enabled
