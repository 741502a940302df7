"""A check that fails for want of memory or of a file has learnt nothing, and must not turn a saving off."""

import pytest
import torch

from lean_trainer.checks import audit
from lean_trainer.checks import pieces as experts
from lean_trainer.ops import kernel_choice, varlen
from lean_trainer.probes import backbone as probes
from lean_trainer.probes import caches as mixers
from lean_trainer.saving import Switch
from lean_trainer.step import optimizer
from lean_trainer.utils.system import UnreadableWeights

from ..helpers import arguments, assert_same, collate, llama, make_trainer, reference, shared_rows, train
from ..zoo import tiny_model

FAULTS = {
    "allocator": (torch.OutOfMemoryError, "CUDA out of memory."),
    "cublas": (RuntimeError, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    "host": (RuntimeError, "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes."),
    "file": (UnreadableWeights, "model.safetensors has been cut short"),
}
CHECKS = {
    "model": (llama, probes, "upload"),
    "mixer": (lambda: tiny_model("lfm2"), mixers._MixerProbe, "carries_state"),
    "experts": (lambda: tiny_model("mixtral"), experts, "_experts_error"),
    "audit": (llama, audit, "sample_error"),
}


@pytest.fixture(params=FAULTS)
def fault(request):
    kind, message = FAULTS[request.param]
    return kind(message)


def raising(fault):
    def fail(*args, **kwargs):
        raise fault

    return fail


@pytest.mark.parametrize("check", CHECKS)
def test_the_fault_is_raised_and_the_next_run_has_every_saving(check, fault, monkeypatch):
    build, owner, name = CHECKS[check]
    rows = shared_rows()
    calm, trainer = train(build(), rows), make_trainer(build(), rows)
    with monkeypatch.context() as patch, pytest.raises(type(fault)) as raised:
        patch.setattr(owner, name, raising(fault))
        trainer.train()
    assert raised.value is fault
    trainer.train()
    assert_same(trainer.kept.gradients, reference(build(), collate(rows))[1])
    assert [trainer.plan[name] for name in Switch] == [calm.plan[name] for name in Switch]


def test_an_8bit_optimizer_is_not_replaced_by_a_larger_one(fault, monkeypatch):
    monkeypatch.setattr(optimizer, "_try_a_step", raising(fault))
    with pytest.raises(type(fault)) as raised:
        make_trainer(llama(), args=arguments(optim="adamw_bnb_8bit")).create_optimizer()
    assert raised.value is fault


def test_a_triton_kernel_is_not_given_up(fault, monkeypatch):
    monkeypatch.setattr(kernel_choice, "has_triton", lambda: True)
    with pytest.raises(type(fault)) as raised:
        kernel_choice._checked("loss", "cpu", raising(fault))
    assert raised.value is fault


def test_an_attention_kernel_is_not_given_up(fault, monkeypatch):
    monkeypatch.setattr(varlen, "_error", raising(fault))
    kernel = varlen.Kernel(True, 1.0, None)
    with pytest.raises(type(fault)) as raised:
        varlen._first_use_problem.__wrapped__(kernel, torch.device("cpu"), torch.float32, (2, 2), 8, False)
    assert raised.value is fault
