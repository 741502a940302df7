"""`lean-train` on several processes: those that it starts itself, and those of two machines."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lean_trainer.command import processes
from lean_trainer.command.__main__ import main
from lean_trainer.command.options import parse

from ..helpers import assert_same
from ..test_command import ROWS, weights, write
from .launch import ON_CPUS, free_port, succeed

# Python runs this in each process, and `{action}` as a rank's second step begins.
STARTUP = """
import gc, os, signal, time
gc.set_threshold(100_000)
if os.environ.get("RANK"):
    from lean_trainer.command.callbacks import TimeLeft

    def fail():
        if os.environ["RANK"] == "1":
            raise OSError("the disk of rank 1 is full")
        time.sleep(400)  # as in a collective on a GPU, which no signal ends

    def interrupt():
        if os.environ["RANK"] == "1":
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(1)

    def begin(self, args, state, *_, **__):
        self.start = 0
        if state.global_step == 1:
            {action}()

    TimeLeft.on_step_begin = begin
"""


@pytest.fixture
def flags(small_model, tmp_path):
    write(ROWS, "$$rows.jsonl")
    given = {
        "model": small_model,
        "dataset": tmp_path / "$$rows.jsonl",
        "bf16": "false",
        "steps": 4,
    }  # within one epoch
    given |= {"eval_steps": 4, "adam_epsilon": 1e-3, "disable_tqdm": "true"}
    return [f"--{name}={value}" for name, value in given.items()]


def on_two_processes(flags, action):
    """Gives the exit status and the output."""
    Path("sitecustomize.py").write_text(STARTUP.format(action=action))
    command = [sys.executable, "-m", "lean_trainer.command", *flags, "--processes", "2"]
    environment = os.environ | ON_CPUS | {"PYTHONPATH": os.getcwd()}
    run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=300)
    assert b"Traceback" not in run.stdout, run.stdout.decode()
    return run.returncode, run.stdout.decode()


@pytest.mark.parametrize(
    ("cards", "given", "started"),
    [(2, [], 2), (1, [], 1), (0, [], 1), (4, ["--processes=3"], 3), (2, ["--use_cpu"], 1)],
)
def test_one_process_starts_for_each_card(cards, given, started, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    assert processes.processes_to_start(parse(given)) == started
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert processes.processes_to_start(parse(given)) == 1


def test_more_processes_than_cards_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(SystemExit, match="each needs a GPU, and there are 2"):
        main(["--processes", "3"])


@pytest.mark.slow
def test_a_run_that_is_interrupted_goes_on_as_two_launches_to_the_weights_of_one_process(flags, tmp_path):
    main([*flags, "--output_dir=alone"])
    flags = [*flags, f"--output_dir={tmp_path / 'together'}"]
    status, output = on_two_processes(flags, "interrupt")
    assert status == 130 and output.count("of 4 is saved. The same command goes on") == 1, output

    flags = [each.replace("$", "$$") for each in flags]  # for torchrun
    machine = ["-m", "torch.distributed.run", "--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    commands = [([*machine, f"--node_rank={at}", "-m", "lean_trainer.command", *flags], {}) for at in range(2)]
    first, second = succeed(commands, tmp_path)
    assert "Resuming from" in first and "Resuming from" not in second
    assert_same(weights(Path("together")), weights(Path("alone")), 1e-3)
    assert Path("together-merged/config.json").is_file()
    losses = [json.loads(Path(each, "results.json").read_text())["after"]["loss"] for each in ("together", "alone")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.slow
def test_a_rank_that_fails_ends_all_with_its_own_error_shown_once(flags):
    status, output = on_two_processes(flags, "fail")
    assert status == 1 and output.count("lean-train: ") == 1, output
    assert output.rstrip().endswith("lean-train: the disk of rank 1 is full")
