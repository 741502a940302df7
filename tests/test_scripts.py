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
from transformers import AutoTokenizer

from benchmarks import gpu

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
    assert "Merged:" in output and "⟦" in output and Path("outputs/adapter-merged/config.json").exists()
    model = AutoPeftModelForCausalLM.from_pretrained("outputs/adapter")
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize(("name", "cause"), [("rows.csv", "Save it as UTF-8"), ("absent.jsonl", "is not a file")])
def test_the_example_stops_with_the_cause_when_it_cannot_read_a_file(name, cause):
    Path("rows.csv").write_bytes("prompt,completion\nCafé?,Oui\n".encode("cp1252"))
    names = runpy.run_path(ROOT / "examples/finetune.py")
    with pytest.raises(SystemExit, match=cause):
        names["load_data"](names["Options"](dataset=name), AutoTokenizer.from_pretrained("distilgpt2"))


@pytest.mark.parametrize("has_bos", [False, True])
def test_the_examples_modelfile_gives_ollama_the_prompt_of_training(has_bos):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", add_bos_token=has_bos)
    tokenizer.chat_template = "{{ bos_token }}" * has_bos + tokenizer.chat_template
    assert (tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id) == has_bos
    tokenizer.save_pretrained("merged")
    assert "add_bos_token" not in Path("merged/tokenizer_config.json").read_text()  # or Ollama would add a second
    modelfile = runpy.run_path(ROOT / "examples/finetune.py")["ollama_modelfile"](tokenizer)
    pieces = re.split(r"\{\{.*?\}\}", modelfile.split('"""')[1])
    before_system, after_system, opening, prompt, after_answer = filter(None, pieces)
    chat = [{"role": role, "content": role.upper()} for role in ("system", "user", "assistant", "user")]
    turns = f"USER{prompt}ASSISTANT{after_answer}USER{prompt}"
    for messages, expected in ((chat, f"{before_system}SYSTEM{after_system}{turns}"), (chat[1:], opening + turns)):
        assert tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) == expected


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
def test_it_installs_and_runs_outside_the_checkout(source, tmp_path, request):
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
    if source == "wheel":
        options = ["--model", request.getfixturevalue("small_model"), "--steps", 1, "--batch_size", 2]
        assert "Merged:" in run_python(
            shutil.copy(ROOT / "examples/finetune.py", tmp_path), *options, PYTHONPATH=str(target)
        )
