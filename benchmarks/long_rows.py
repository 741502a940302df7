"""One long sequence of random tokens a step, with LoRA and checkpointing: peak memory and time by length."""

import json

from . import contenders, harness, workloads

NAMES = ["Trainer, checkpointing", "Unsloth, checkpointing", "LeanTrainer, checkpointing", "+ tiling", "+ offload"]


def parser(description=__doc__, lengths=(1024, 4096, 16384)):
    result = harness.parser(description)
    result.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    result.add_argument("--layers", type=int, help="build the model with this many layers and random weights")
    result.add_argument("--lengths", type=int, nargs="+", default=lengths)
    result.add_argument("--steps", type=int, default=1)
    result.add_argument("--lean", type=json.loads, default={}, metavar="JSON", help="LeanConfig fields")
    result.set_defaults(method="lora", batch=1, accumulation=1)
    return result


def timed_and_live(options, names):
    """On a CPU, live memory takes a run of its own. `--rounds 0` makes only that one."""
    timed = harness.contest("benchmarks.long_rows", options, names)
    if options.device != "cpu":
        return timed, timed
    return timed, harness.contest("benchmarks.long_rows", options, names, live=True)


def main():
    options = parser().parse_args()
    if harness.serve(options, lambda options: contenders.measure(options, workloads.long)):
        return
    harness.settle(options)
    rows, names = [], options.only or NAMES
    for length in options.lengths:
        options.max_length = length
        timed, live = timed_and_live(options, names)
        for name in names:
            rows.append([f"{options.max_length:,}", name])
            if failure := harness.failure(timed[name] + live[name]):
                rows[-1].append(failure)
                continue
            rows[-1] += [harness.spread(runs[name], "mib", 0) for runs in (live, timed)]
            rows[-1].append(harness.spread(timed[name], "seconds", 1))
    heading = ["tokens", "contender", "live peak MiB", "peak MiB, default malloc", "seconds"]
    print(f"{options.model}; {harness.machine(options)}\n\n{harness.table(heading, rows)}")


if __name__ == "__main__":
    main()
