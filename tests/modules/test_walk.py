import pytest
import torch
from torch import nn

from lean_trainer.modules.walk import all_buffers, all_modules, all_parameters

from ..helpers import llama, with_lora


def tangled():
    """With a shared module, a tied weight, a missing child and a missing bias."""
    shared = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), shared), shared, nn.Linear(2, 2))
    model[2].weight = shared[0].weight
    model.register_module("missing", None)
    return model


def scripted():
    return nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))))


@pytest.mark.parametrize("make", [tangled, scripted, lambda: with_lora(llama())])
def test_the_lists_are_torchs_own(make):
    model = make()
    for ours, torchs in (all_modules, model.modules), (all_parameters, model.parameters), (all_buffers, model.buffers):
        assert list(map(id, ours(model))) == list(map(id, torchs()))
