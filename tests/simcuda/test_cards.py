"""Runs the files named `on_*.py` on each simulated card, in a process of its own."""

import shutil

import pytest
import torch

from ..helpers import ROOT, run_python


@pytest.mark.skipif(torch.version.cuda is not None or not shutil.which("g++"), reason="needs g++ and torch's CPU build")
@pytest.mark.parametrize(
    ("card", "tier"),
    [
        ("75", "not slow"),
        ("80", "not slow"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("75", "slow"), ("80", "slow"), ("90", "")]),
    ],
)
def test_whole_steps_on_a_simulated_card(card, tier):
    command = ["-m", "pytest", "-p", "tests.simcuda.simcuda", "-q", "--tb=short", "--show-capture=no", "-W", "ignore"]
    assert " passed" in run_python(*command, "-m", tier, *sorted(ROOT.glob("tests/simcuda/on_*.py")), SIM_SM=card)
