"""The kernels that `from_pretrained` installs are known code, and those that a user chooses are not."""

from types import MethodType

import kernels
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers import Trainer

from lean_trainer.probes.origin import read_origin

from ..checks.test_foreign_code import our_warnings
from ..helpers import assert_same, llama, make_rows, shared_rows, with_lora
from ..zoo import tiny_model
from . import hub
from .steps import GROUPED, HALF, loaded, only_on, run

pytestmark = only_on(80)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text"])
def test_the_default_kernels_are_checked_once_and_fused_over(model_type):
    model = with_lora(loaded(tiny_model(model_type, **GROUPED).to(HALF)))
    before = kernels.get_kernelized_layers(model)
    with our_warnings() as warned:
        trainer = run(model, make_rows(), HALF)
    assert before.layers and before.funcs and not warned and trainer.counts.forwards == 1
    assert len(trainer.plan.counts.mlps) == 4
    assert "others" not in trainer.plan["fused_layers"].reason and "foreign" not in trainer.plan["audit"].reason
    assert kernels.get_kernelized_layers(model) == before


def test_they_stay_known_under_a_device_hook_and_after_a_change_of_mode():
    model = loaded(llama())
    add_hook_to_module(model.model.norm, AlignDevicesHook("cuda:0"))
    assert not any(read_origin(model.train(mode)).foreign for mode in (False, True, False))


@pytest.mark.parametrize(
    ("layer", "name", "cause"),
    [
        ("RMSNorm", "LigerRMSNorm", "the `forward` of a LlamaRMSNorm"),
        ("rotary_pos_emb", "apply_rotary_transformers", "the kernel for `rotary_pos_emb` of a LlamaAttention"),
    ],
)
def test_a_kernel_that_the_user_registers_is_foreign_and_the_user_is_told_once(layer, name, cause):
    def build():
        model = loaded(llama()).train()
        with kernels.use_kernel_mapping(
            {layer: {"cuda": kernels.LayerRepository("my/own", layer_name=name, version=1)}}
        ):
            return kernels.kernelize(model, mode=kernels.Mode.TRAINING)

    with our_warnings() as warned:
        ours = run(build(), shared_rows())
    assert_same(ours.kept.gradients, run(build(), shared_rows(), kind=Trainer).kept.gradients, 1e-4)
    assert len(warned) == 1 and cause in warned[0] and ours.counts.forwards > 1


def test_a_forward_that_replaces_a_default_kernel_is_foreign_though_the_mark_stays():
    model = loaded(llama())
    doubled = hub.layer("Doubled", lambda self, hidden_states: 2 * torch.rms_norm(hidden_states, (32,)))
    model.model.norm.forward = MethodType(doubled.forward, model.model.norm)
    assert read_origin(model).foreign == (model.model.norm,)
