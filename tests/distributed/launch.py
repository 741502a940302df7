"""Starting real processes as ranks. Usage: python -m tests.distributed.launch RANKS PYTEST_ARGUMENTS..."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
ON_CPUS = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
ON_CPUS |= {"DS_ACCELERATOR": "cpu", "ACCELERATE_TORCH_DEVICE": "cpu"}
SECONDS = 420


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return str(free.getsockname()[1])


def run_together(commands, folder):
    """Each command is a list of Python's arguments and a dict of variables. Gives each one's exit status and log."""
    processes, deadline = [], time.monotonic() + SECONDS
    for index, (arguments, variables) in enumerate(commands):
        with open(folder / f"log{index}", "w") as log:
            environment = os.environ | ON_CPUS | {"RANKS_FOLDER": str(folder)} | variables
            command = [sys.executable, *map(str, arguments)]
            processes.append(subprocess.Popen(command, env=environment, cwd=ROOT, stdout=log, stderr=log))
    while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
        if any(codes):
            break
        time.sleep(0.2)
    for process in processes:
        process.kill()
        process.wait()
    return codes, [(folder / f"log{index}").read_text() for index in range(len(commands))]


def as_ranks(arguments, count):
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    common |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count))
    return [(arguments, common | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))) for rank in range(count)]


def succeed(commands, folder):
    codes, logs = run_together(commands, folder)
    assert set(codes) == {0}, "\n".join(
        log[-5000:] for log, code in zip(logs, codes, strict=True) if code or not any(codes)
    )
    return logs


def pytest_on_ranks(count, arguments, folder):
    """Every rank runs the same tests, in the same order."""
    options = ["-m", "pytest", "-qx", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider", "--disable-warnings"]
    return succeed(as_ranks([*options, *arguments], count), folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(pytest_on_ranks(int(sys.argv[1]), sys.argv[2:], Path(scratch))[0])
