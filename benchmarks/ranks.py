"""How long dealing 4,096 sequences to 64 ranks takes. Usage: python -m benchmarks.ranks."""

import statistics
import timeit
from argparse import Namespace

import numpy as np

from lean_trainer.planning.ranks import deal

from . import harness, workloads


def main():
    rows = []
    for name in ("mixed", "pairs", "shared-prompt"):
        sequences = workloads.WORKLOADS[name](Namespace(steps=1, batch=4096, accumulation=1, max_length=1024))
        keys = [np.array(each["input_ids"]) for each in sequences]
        times = timeit.repeat(lambda keys=keys: deal(list(map(len, keys)), keys, 64), number=1, repeat=5)
        rows.append([name, f"{statistics.median(times):.3f}"])
    print(harness.table(["workload", "seconds"], rows))


if __name__ == "__main__":
    main()
