"""One process per contender and round, peak memory, and the Markdown table."""

import argparse
import ctypes
import gc
import importlib.metadata
import json
import mmap
import os
import platform
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent
_MARK = "RESULT "
# Large tensors get mappings of their own, so that resident memory is live memory. It slows a run: never time with it.
LIVE = {"MALLOC_MMAP_THRESHOLD_": "131072"}
COLD_HELP = "have the system forget each mapped page that the run drops, as if the files were too large for its cache"


def parser(description, rounds=3):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    result.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: fp32 on a CPU, and half precision on a GPU",
    )
    result.add_argument("--rounds", type=int, default=rounds, help="times that each contender is started")
    result.add_argument("--only", nargs="+", metavar="NAME", help="run only these contenders")
    result.add_argument("--peer-path", help="a folder of packages to put first for Unsloth, which pins old versions")
    result.add_argument("--worker", help=argparse.SUPPRESS)
    return result


def settle(options):
    """Fill in the device and the dtype."""
    import torch

    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    old_card = options.device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    options.dtype = options.dtype or ("float32" if options.device == "cpu" else "float16" if old_card else "bfloat16")
    return options


def launch(module, options, name, environment=None, timeout=None):
    """Run one contender in a process of its own. Returns its figures, or {"failed": why}."""
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | (environment or {})
    if "nsloth" in name:
        environment |= {"UNSLOTH_DISABLE_STATISTICS": "1"} | (
            {"UNSLOTH_FORCE_CPU": "1"} if options.device == "cpu" else {}
        )
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [options.peer_path, environment.get("PYTHONPATH")]))
    command = [sys.executable, "-m", module, "--worker", json.dumps(vars(options) | {"name": name})]
    try:
        done = subprocess.run(command, env=environment, cwd=ROOT, text=True, capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return {"failed": "out of time"}
    results = [line for line in done.stdout.splitlines() if line.startswith(_MARK)]
    if results:
        return json.loads(results[-1].removeprefix(_MARK))
    last = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
    return {"failed": "not installed" if "ModuleNotFoundError" in last else last[:120].replace("|", "/")}


def contest(module, options, names, live=False, deadline=None):
    """Rounds go through all contenders in turn, so that a slow minute of the machine hits them alike."""
    results = {name: [] for name in names if not options.only or name in options.only}
    for _ in range(1 if live else options.rounds):
        for name, runs in results.items():
            if not (runs and "failed" in runs[-1]):
                left = None if deadline is None else max(0.1, deadline - time.monotonic())
                runs.append(launch(module, options, name, LIVE if live else None, left))
                print(name, {k: v for k, v in runs[-1].items() if k != "losses"}, file=sys.stderr, flush=True)
    return results


def serve(options, work):
    """In a worker, run the contender and report. Returns whether this process is one."""
    if options.worker:
        own = argparse.Namespace(**json.loads(options.worker))
        if getattr(own, "cold", False):
            forget_dropped_pages()
        print("\n" + _MARK + json.dumps(work(own)), flush=True)
    return bool(options.worker)


def forget_dropped_pages():
    """A thread writes each dropped range to its disk and evicts it, as the system does when its cache is full."""
    from lean_trainer.utils import system

    files, open_file, drop, thread = {}, mmap.mmap, system.Pages.drop, ThreadPoolExecutor(1)

    def noting(descriptor, size):
        mapped = open_file(descriptor, size)
        files[ctypes.addressof(ctypes.c_char.from_buffer(mapped))] = os.dup(descriptor)
        return mapped

    def evict(descriptor, offset, size):
        ctypes.CDLL(None).sync_file_range(descriptor, ctypes.c_long(offset), ctypes.c_long(size), 7)
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)

    def dropping(pages):
        drop(pages)
        mapping = pages.mapping
        if mapping.start not in files:
            files[mapping.start] = os.open(mapping.path, os.O_RDONLY)
        thread.submit(evict, files[mapping.start], pages.tensor.data_ptr() - mapping.start, pages.tensor.nbytes)

    mmap.mmap, system.Pages.drop = noting, dropping


class Measure:
    """Seconds, and peak MiB above what was held on entry: allocated bytes on a GPU, resident bytes on a Linux CPU."""

    def __init__(self, device):
        self.on_gpu = device == "cuda"

    def __enter__(self):
        import torch

        gc.collect()
        if self.on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            self.base = torch.cuda.memory_allocated()
        elif sys.platform == "linux":
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
            Path("/proc/self/clear_refs").write_text("5")
            self.base = status("VmRSS")
        self.start = time.perf_counter()
        return self

    def __exit__(self, *_):
        import torch

        self.mib = float("nan")
        if self.on_gpu:
            torch.cuda.synchronize()
            self.mib = (torch.cuda.max_memory_allocated() - self.base) / 2**20
        elif sys.platform == "linux":
            self.mib = (status("VmHWM") - self.base) / 2**20
        self.seconds = time.perf_counter() - self.start


def status(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def failure(runs):
    return next((run["failed"] for run in runs if "failed" in run), None)


def median(runs, key):
    return statistics.median(run[key] for run in runs)


def spread(runs, key, digits=2):
    values = [run[key] for run in runs]
    if not values:
        return ""
    text = f"{statistics.median(values):,.{digits}f}"
    return text if len(values) == 1 else f"{text} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def table(heading, rows):
    rows = [[*row, *[""] * (len(heading) - len(row))] for row in rows]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [heading, ["---"] * len(heading), *rows])


def comparison(title, results):
    """A table of whole runs, each against the first."""
    rows, first = [], next((runs for runs in results.values() if not failure(runs)), None)
    for name, runs in results.items():
        if failure(runs):
            rows.append([name, failure(runs)])
            continue
        gap = max(abs(a - b) / max(abs(b), 0.01) for a, b in zip(runs[0]["losses"], first[0]["losses"], strict=False))
        speed_up = f"{median(first, 'seconds') / median(runs, 'seconds'):.2f}"
        figures = (
            spread(runs, "seconds", 1),
            speed_up,
            spread(runs, "step"),
            spread(runs, "mib", 0),
            f"{runs[0]['positions']:,}",
        )
        rows.append([name, *figures, f"{gap:.2%}"])
    return table([title, "seconds", "speed-up", "a later step", "peak MiB", "positions", "loss gap"], rows)


def machine(options):
    import torch

    if options.device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        info = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
        name = next((line.split(": ")[1] for line in info if line.startswith("model name")), platform.processor())
        hardware = f"{name}, {torch.get_num_threads()} threads"
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    wanted = ["torch", "transformers", "peft", "trl", "bitsandbytes", "triton", "liger_kernel", "unsloth"]
    versions = ", ".join(f"{name} {installed[name]}" for name in wanted if name in installed)
    return f"{hardware}; {options.dtype}; {versions}. Median (least to most) of {options.rounds} processes each."
