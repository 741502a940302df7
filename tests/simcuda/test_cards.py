"""Runs the files named `on_*.py` on each simulated card, in a process of its own."""

import shutil

import pytest
import torch

from ..helpers import ROOT, run_python


@pytest.mark.skipif(torch.version.cuda is not None or not shutil.which("g++"), reason="needs g++ and torch's CPU build")
@pytest.mark.parametrize("card", ["75", "80", pytest.param("90", marks=pytest.mark.slow)])
def test_whole_steps_on_a_simulated_card(card, pytestconfig):
    command = ["-m", "pytest", "-p", "tests.simcuda.simcuda", "-q", "--tb=short", "--show-capture=no", "-W", "ignore"]
    if pytestconfig.option.markexpr != "not slow":
        command += ["-m", ""]
    assert " passed" in run_python(*command, *sorted(ROOT.glob("tests/simcuda/on_*.py")), SIM_SM=card)
