"""One long row of random tokens a step, with LoRA and checkpointing: peak memory and time by length."""

import json

from . import contenders, harness

NAMES = ["Trainer, checkpointing", "Unsloth, checkpointing", "LeanTrainer, checkpointing", "+ tiling", "+ offload"]


def random_rows(options):
    import torch

    shape = options.steps * options.batch * options.accumulation, options.max_length
    ids = torch.randint(100, 1000, shape, generator=torch.Generator().manual_seed(0)).tolist()
    return [{"input_ids": row, "labels": row} for row in ids]


def parser():
    result = harness.parser(__doc__)
    result.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    result.add_argument("--lengths", type=int, nargs="+", default=[1024, 4096, 16384])
    result.add_argument("--steps", type=int, default=1)
    result.add_argument("--lean", type=json.loads, default={}, metavar="JSON", help="LeanConfig fields")
    result.set_defaults(method="lora", batch=1, accumulation=1)
    return result


def main():
    options = parser().parse_args()
    if harness.serve(options, lambda options: contenders.measure(options, random_rows)):
        return
    harness.settle(options)
    rows, names = [], options.only or NAMES
    for length in options.lengths:
        options.max_length = length
        timed = harness.contest("benchmarks.long_rows", options, names)
        live = harness.contest("benchmarks.long_rows", options, names, live=True) if options.device == "cpu" else timed
        for name in names:
            if failure := harness.failure(timed[name] + live[name]):
                rows.append([f"{length:,}", name, failure])
                continue
            usual = (
                [harness.spread(timed[name], "seconds", 1), harness.spread(timed[name], "mib", 0)]
                if timed[name]
                else ["", ""]
            )
            peak = harness.median(live[name], "mib")
            rows.append([f"{length:,}", name, f"{peak:,.0f}", f"{harness.median(live[name], 'resident'):,.0f}", *usual])
    heading = ["tokens", "contender", "live peak MiB", "whole process", "seconds", "peak MiB, default malloc"]
    print(f"{options.model}; {harness.machine(options)}\n\n{harness.table(heading, rows)}")


if __name__ == "__main__":
    main()
