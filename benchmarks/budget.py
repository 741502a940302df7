"""One long sequence a step under several memory budgets, with no other setting: what is held, and how long it takes."""

from . import harness, long_rows

NAME = "LeanTrainer"


def main():
    parser = long_rows.parser(__doc__, lengths=[4096])
    parser.add_argument("--budgets", nargs="+", default=["1.5GiB", "2.5GiB", "6GiB"])
    options = harness.settle(parser.parse_args())
    options.only, settings, rows = None, options.lean, []
    for length in options.lengths:
        options.max_length = length
        for budget in options.budgets:
            options.lean = settings | {"memory_budget": budget}
            timed, live = (results[NAME] for results in long_rows.timed_and_live(options, [NAME]))
            rows.append([f"{options.max_length:,}", budget])
            if failure := harness.failure(timed + live):
                rows[-1].append(failure)
                continue
            held = (harness.spread(runs, "resident", 0) for runs in (live, timed))
            rows[-1] += [*held, harness.spread(timed, "seconds", 1), f"{live[0]['losses'][-1]:.4f}", live[0]["plan"]]
    heading = ["tokens", "budget", "live peak MiB", "peak MiB, default malloc", "seconds", "loss", "plan"]
    print(f"{options.model}; {harness.machine(options)}\n\n{harness.table(heading, rows)}")


if __name__ == "__main__":
    main()
