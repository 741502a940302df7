"""The example, the benchmarks and the built package, run as a user would."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM

from benchmarks import gpu

from .helpers import ROOT, run_python

PAIRS = [{"prompt": f"Count to {n}", "completion": " ".join(map(str, range(n)))} for n in range(2, 10)]


@pytest.fixture
def rows_file():
    Path("rows.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    return "rows.jsonl"


def logged_losses(output):
    return [float(loss) for loss in re.findall(r"\{'loss': '?([\d.]+)", output)]


def test_the_example_learns(small_model, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["swap_one_word.py", small_model])
    trainer = runpy.run_path(ROOT / "examples/swap_one_word.py")["trainer"]
    model = AutoPeftModelForCausalLM.from_pretrained("outputs/example")
    assert trainer.plan.counts.packed and all(weight.any() for name, weight in model.named_parameters() if "_B" in name)


@pytest.mark.slow
def test_the_dpo_benchmark_prints_its_table(small_model):
    Path("pairs.jsonl").write_text(
        "".join(json.dumps({"prompt": p["prompt"], "chosen": p["completion"], "rejected": " no"}) + "\n" for p in PAIRS)
    )
    options = ["--model", small_model, "--rounds", 1, "--only", "LeanDPOTrainer"]
    assert re.search(
        r"\| LeanDPOTrainer \| [\d.]+ \|", run_python("-m", "benchmarks.post_training", "dpo", "pairs.jsonl", *options)
    )


@pytest.mark.slow
def test_the_training_benchmark_prints_its_table(small_model, rows_file):
    options = "--rounds 1 --steps 1 --dtype float32 --only Trainer LeanTrainer"
    output = run_python("-m", "benchmarks.training", rows_file, "--model", small_model, *options.split())
    assert re.search(r"\| LeanTrainer \|.*\| 0\.00% \|", output) and "torch " in output


def test_the_gpu_command_shrinks_a_workload_until_trainer_fits():
    t4, large = (Namespace(card_bytes=gib << 30, dtype="float16") for gib in (15, 80))
    assert gpu.fitted(t4, 32, 256, False) == (8, 256) and gpu.fitted(large, 32, 256, False) == (32, 256)


IMPORT_ALONE = """
import sys
sys.modules["trl"] = sys.modules["datasets"] = None
import torch
from lean_trainer import *
import lean_trainer
assert not torch.cuda.is_initialized() and "lean_trainer.ops.triton_kernels" not in sys.modules
loss = fused_linear_cross_entropy(torch.ones(2, 3), torch.ones(5, 3), torch.tensor([1, 2]))
try:
    lean_trainer.LeanSFTTrainer
except ImportError as error:
    print(lean_trainer.__file__, round(loss.item(), 3), error)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_it_installs_and_runs_outside_the_checkout(source, tmp_path, small_model):
    copy, target = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "lean_trainer", copy / "lean_trainer", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "git":
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
            subprocess.run(["git", *command.split()], cwd=copy, check=True, capture_output=True)
        requirement = f"git+{copy.as_uri()}"
    else:
        run_python("-m", "build", "--wheel", copy)
        requirement = next((copy / "dist").glob("*.whl"))
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, requirement], check=True)
    output = run_python("-c", IMPORT_ALONE, PYTHONPATH=str(target))
    assert f"{target / 'lean_trainer' / '__init__.py'} 1.609 LeanSFTTrainer needs TRL" in output
    assert (target / "lean_trainer/py.typed").exists() and not (target / "tests").exists()
    options = ["--model", small_model, "--steps", 1, "--batch_size", 2, "--eval_fraction", 0.01]
    assert "After:" in run_python(target / "bin/lean-train", *options, PYTHONPATH=str(target))
