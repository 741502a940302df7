import importlib.util
import sys

import pytest
import torch

from lean_trainer.ops import kernel_choice as kernels
from lean_trainer.ops.torch_kernels import RowSpec, block_rows, torch_row_step

from ..helpers import run_python

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is released for Linux only")
check = kernels.checked_row_step.__wrapped__


@needs_triton
def test_triton_agrees_with_torch_under_the_interpreter():
    assert "done" in run_python("-m", "tests.ops.triton_checks", "agree", TRITON_INTERPRET="1")


@needs_triton
@pytest.mark.slow
def test_triton_compiles_for_sm_75_80_90_and_120(tmp_path):
    assert "done" in run_python("-m", "tests.ops.triton_checks", "compile", TRITON_CACHE_DIR=str(tmp_path))


@needs_triton
def test_a_triton_kernel_that_cannot_run_falls_back():
    with pytest.warns(UserWarning, match="plain torch instead"):
        assert check(torch.device("cpu"), torch.float32, RowSpec(), True) is torch_row_step


@needs_triton
def test_a_triton_kernel_that_disagrees_falls_back(monkeypatch):
    def wrong(logits, targets, spec, gain):
        return torch_row_step(logits, targets, spec, gain * 1.01)

    monkeypatch.setattr("lean_trainer.ops.triton_kernels.triton_row_step", wrong)
    with pytest.warns(UserWarning, match="not close"):
        assert check(torch.device("cpu"), torch.float32, RowSpec(), True) is torch_row_step


@pytest.mark.filterwarnings("error")
def test_without_triton_torch_runs_in_blocks_that_suit_the_device(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert check(torch.device("cuda"), torch.float16, RowSpec(), True) is torch_row_step
    assert block_rows(128_256, torch.device("cuda")) >= 256


@pytest.mark.gpu
def test_triton_agrees_with_torch_on_a_gpu():
    from .triton_checks import agree

    agree("cuda")


@pytest.mark.gpu
def test_triton_reaches_past_two_billion_logits():
    logits = torch.zeros(8200, 262_144, dtype=torch.float16, device="cuda")
    logits[-1, 5] = 10
    last, targets = logits[-1:].clone(), torch.full((8200,), 5, device="cuda")
    got = kernels.row_step(logits, targets, RowSpec(), 1.0)
    torch.testing.assert_close(got.loss[-1:], torch_row_step(last, targets[:1], RowSpec(), 1.0).loss)
    torch.testing.assert_close(logits[-1:], last)
