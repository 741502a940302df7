"""The host's time for one pack, which bounds a small model on a fast card.

The model is deep and so narrow that its arithmetic takes next to no time, which leaves Python and torch's dispatch.
Both trainers run one forward and backward a step.
"""

import argparse

from . import contenders, harness

NARROW = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 24, "vocab_size": 64}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def make_rows(options):
    rows = [list(range(3 + index % 2, 9)) for index in range(options.batch * options.steps)]
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    if harness.serve(options, lambda options: contenders.measure(options, make_rows)):
        return
    harness.settle(options)
    rows = []
    for method, suffix in [("lora", ""), ("lora", ", checkpointing"), ("full", "")]:
        own = argparse.Namespace(**vars(options), model=NARROW, method=method, batch=2, accumulation=1)
        results = harness.contest("benchmarks.host", own, [f"Trainer{suffix}", f"LeanTrainer{suffix}"])
        stock, ours = (1000 * harness.median(runs, "step") for runs in results.values())
        rows.append([method + suffix, f"{stock:.1f}", f"{ours:.1f}", f"{ours / stock:.2f}"])
    print(harness.machine(options), harness.table(["ms a step", "Trainer", "LeanTrainer", "ratio"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
