"""Everything that needs a GPU, in one command: the tests marked `gpu`, the loss, and whole steps of a 1B Llama.

It downloads nothing, needs neither trl nor datasets, stops within the time given, and writes one Markdown table.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from . import harness, long_rows

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LLAMA_1B |= {
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
TINY = LLAMA_1B | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 1000}
# Ours first, so that a slow peer is what runs out of time.
LOSSES = ["lean_trainer", "matmuls alone", "plain", "F.linear_cross_entropy", "plain, compiled"]
STEPS = ["+ offload", "+ tiling", "LeanTrainer", "Trainer", "Trainer, checkpointing", "Trainer, stock offload"]
PEER_LOSSES = {"TRL": "trl", "Liger": "liger_kernel", "cut-cross-entropy": "cut_cross_entropy", "Unsloth": "unsloth"}
PEER_STEPS = {"Trainer, Liger": "liger_kernel", "Unsloth, checkpointing": "unsloth", "Trainer, compiled": "triton"}


def run_tests(seconds):
    folders = ["tests/loss", "tests/window", "tests/memory", "tests/adapters", "tests/test_device.py"]
    try:
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *folders],
            cwd=harness.ROOT,
            text=True,
            capture_output=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return False, "out of time"
    print(done.stdout[-6000:], file=sys.stderr)
    return done.returncode == 0, (done.stdout.strip() or done.stderr.strip()).splitlines()[-1]


def installed(peers, options):
    from importlib.machinery import PathFinder

    path = [*filter(None, [options.peer_path]), *sys.path]
    return [name for name, module in peers.items() if PathFinder.find_spec(module, path)]


def row(workload, name, runs, time_key, memory_key, factor=1):
    if harness.failure(runs):
        return [workload, name, harness.failure(runs)]
    return [
        workload,
        name,
        f"{harness.median(runs, time_key) * factor:,.1f}",
        f"{harness.median(runs, memory_key):,.0f}",
    ]


def overhead(results, name, base, key):
    if any(each not in results or harness.failure(results[each]) for each in (name, base)):
        return "not measured"
    return f"{harness.median(results[name], key) / harness.median(results[base], key) - 1:+.1%}"


def main():
    parser = harness.parser(__doc__, rounds=1)
    parser.add_argument("--output", default="gpu-results.md")
    parser.add_argument("--minutes", type=float, default=7.8, help="what has not run by then is listed as out of time")
    parser.add_argument("--tiny", action="store_true", help="toy sizes and no tests, to try the command without a GPU")
    options = harness.settle(parser.parse_args())
    if options.device != "cuda" and not options.tiny:
        parser.error("no GPU was found; use --tiny to try the command on a CPU")
    deadline = time.monotonic() + 60 * options.minutes
    passed, summary = (True, "not run") if options.tiny else run_tests(25 * options.minutes)

    sizes = (
        {"tokens": 64, "hidden": [32], "vocab": 1000}
        if options.tiny
        else {"tokens": 8192, "hidden": [2048, 4096], "vocab": 128256}
    )
    for_loss = argparse.Namespace(**vars(options), **sizes, repeats=3)
    shape = {"model": TINY if options.tiny else LLAMA_1B, "max_length": 64 if options.tiny else 4096, "steps": 4}
    for_steps = argparse.Namespace(**vars(long_rows.parser().parse_args([])) | vars(options) | shape)
    losses, steps = {}, {}
    for loss_names, step_names in [
        (LOSSES[:2], STEPS[:2]),
        (LOSSES[2:], STEPS[2:]),
        (installed(PEER_LOSSES, options), installed(PEER_STEPS, options)),
    ]:
        losses |= harness.contest("benchmarks.loss", for_loss, loss_names, deadline=deadline)
        steps |= harness.contest("benchmarks.long_rows", for_steps, step_names, deadline=deadline)

    rows = []
    for key in (f"{width} {head}" for width in for_loss.hidden for head in ("frozen", "trained")):
        workload = f"loss, {for_loss.tokens:,} tokens, {key.replace(' ', f' x {for_loss.vocab:,}, ')} head"
        rows += [row(workload, name, runs, f"{key} ms", f"{key} MiB") for name, runs in losses.items()]
        rows.append([workload, "over its matmuls (target 10%)", overhead(losses, *LOSSES[:2], f"{key} ms")])
    workload = f"LoRA step, {for_steps.max_length:,} tokens"
    rows += [row(workload, name, runs, "step", "mib", 1000) for name, runs in steps.items()]
    rows.append([workload, "cost of offload (target 3%)", overhead(steps, *STEPS[:2], "step")])
    table = harness.table(["workload", "contender", "ms", "peak MiB"], rows)
    text = f"{harness.machine(options)}\n\nTests: {summary}\n\n{table}\n"
    Path(options.output).write_text(text)
    print(text)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
