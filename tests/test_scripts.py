"""The example, the benchmarks and the built package, run as a user would."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM

from .helpers import ROOT, run_python

PAIRS = [{"prompt": f"Count to {n}", "completion": " ".join(map(str, range(n)))} for n in range(2, 10)]


@pytest.fixture
def rows_file():
    Path("rows.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    return "rows.jsonl"


def logged_losses(output):
    return [float(loss) for loss in re.findall(r"\{'loss': '?([\d.]+)", output)]


@pytest.mark.parametrize(
    "flags", [[], ["--load_in_4bit", "--qalora", "--checkpointing", "--offload", "disk"]], ids=["lora", "qalora"]
)
def test_the_example_learns_from_a_file_and_saves_an_adapter(small_model, rows_file, flags):
    options = ["--model", small_model, "--dataset", rows_file, "--steps", 6, "--learning_rate", 0.02]
    output = run_python(ROOT / "examples/finetune.py", *options, *flags)
    assert logged_losses(output)[-1] < logged_losses(output)[0] and "Before:" in output and "After:" in output
    model = AutoPeftModelForCausalLM.from_pretrained("outputs/adapter")
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


def test_the_training_benchmark_prints_its_table(small_model, rows_file):
    options = "--rounds 1 --steps 1 --dtype float32 --only Trainer LeanTrainer"
    output = run_python("-m", "benchmarks.training", rows_file, "--model", small_model, *options.split())
    assert re.search(r"\| LeanTrainer \|.*\| 0\.00% \|", output) and "torch " in output


def test_the_gpu_command_writes_one_table():
    options = ["--tiny", "--dtype", "float32", "--only", "lean_trainer", "+ offload"]
    run_python("-m", "benchmarks.gpu", *options)
    table = Path("gpu-results.md").read_text()
    assert re.search(r"\| lean_trainer \| [\d.]+ \|", table) and re.search(r"\| \+ offload \| [\d.,]+ \|", table)


IMPORT_ALONE = """
import sys
sys.modules["trl"] = sys.modules["datasets"] = None
import torch
from lean_trainer import *
import lean_trainer
assert not torch.cuda.is_initialized() and "lean_trainer.ops.triton_cross_entropy" not in sys.modules
loss = fused_linear_cross_entropy(torch.ones(2, 3), torch.ones(5, 3), torch.tensor([1, 2]))
try:
    lean_trainer.LeanSFTTrainer
except ImportError as error:
    print(lean_trainer.__file__, round(loss.item(), 3), error)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(source, tmp_path):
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
