"""Whole training runs on a JSON Lines file of prompts and completions, as text or as chat messages."""

import json
from pathlib import Path

from . import contenders, harness

NAMES = [
    "Trainer",
    "Trainer, batch_rebalance",
    "Trainer, flattening",
    "Unsloth",
    "fused loss",
    "+ regrouping",
    "LeanTrainer",
    "SFTTrainer",
    "LeanSFTTrainer",
]


def _encode(tokenizer, record):
    prompt, completion = record["prompt"], record["completion"]
    if isinstance(prompt, str):
        return tokenizer(prompt).input_ids, tokenizer(prompt + completion + tokenizer.eos_token).input_ids
    start = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    return start, tokenizer.apply_chat_template(prompt + completion)["input_ids"]


def read_rows(options):
    """Exactly the rows of the run, so that every contender trains on the same ones whatever its sampler."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    wanted, rows = options.steps * options.batch * options.accumulation, []
    for number, line in enumerate(Path(options.data).read_text(encoding="utf-8-sig").split("\n"), 1):
        if not line.strip() or len(rows) == wanted:
            continue
        try:
            start, ids = _encode(tokenizer, json.loads(line))
        except (ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"{options.data}, line {number}: expected a prompt and a completion ({error!r})") from None
        ids = ids[: options.max_length]
        if len(ids) > len(start):
            rows.append({"input_ids": ids, "labels": [-100] * len(start) + ids[len(start) :]})
    if not rows:
        raise SystemExit(f"{options.data} has no completion within --max-length {options.max_length}.")
    rows = [rows[index % len(rows)] for index in range(wanted)]
    if options.equal_length:  # one text cut into rows with no padding and no masked label: the least there is to save
        ids, length = [token for row in rows for token in row["input_ids"]], options.equal_length
        ids *= -(-wanted * length // len(ids))
        rows = [dict.fromkeys(["input_ids", "labels"], ids[at * length : (at + 1) * length]) for at in range(wanted)]
    return rows


def matmul_seconds(options):
    """The time of the run's necessary matmuls with the base weights, at the best rate of one large matmul here."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from lean_trainer.ops.matmul import product

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model))
    head = model.get_output_embeddings().weight
    body = [p for name, p in model.named_parameters() if p.ndim == 2 and len(p) != len(head)]
    rows = read_rows(options)
    tokens = sum(len(row["input_ids"]) for row in rows)
    supervised = sum(label != -100 for row in rows for label in row["labels"][1:])
    flops = (6 if options.method == "full" else 4) * (tokens * sum(map(torch.numel, body)) + supervised * head.numel())
    like = {"device": options.device, "dtype": getattr(torch, options.dtype)}
    weight = torch.randn(max(body, key=torch.numel).shape, **like)
    x, times = torch.randn(2048, weight.shape[1], **like), []
    for _ in range(10):
        with harness.Measure(options.device) as run:
            for _ in range(20):
                product(x, weight.T)
        times.append(run.seconds / 20)
    return flops / (2 * len(x) * weight.numel()) * min(times)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("data", nargs="?", type=lambda path: str(Path(path).resolve()))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--method", choices=["lora", "qlora", "full"], default="lora")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--accumulation", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--max-length", type=int, default=1024)
    parser.add_argument("--equal-length", type=int, metavar="TOKENS", help="re-cut the text into rows of this length")
    parser.add_argument("--lean", type=json.loads, default={}, metavar="JSON", help="LeanConfig fields")
    options = parser.parse_args()
    if harness.serve(options, lambda options: contenders.measure(options, read_rows)):
        return
    if not options.data or not Path(options.data).is_file():
        parser.error("give the path of a JSON Lines file")
    floor = matmul_seconds(harness.settle(options))
    results = harness.contest("benchmarks.training", options, options.only or NAMES)
    rows, first = [], next((runs for runs in results.values() if not harness.failure(runs)), None)
    for name, runs in results.items():
        if harness.failure(runs):
            rows.append([name, harness.failure(runs)])
            continue
        seconds = harness.median(runs, "seconds")
        gap = max(abs(a / b - 1) for a, b in zip(runs[0]["losses"], first[0]["losses"], strict=False))
        speed = [f"{runs[0]['tokens'] / seconds:,.0f}", f"{harness.median(first, 'seconds') / seconds:.2f}"]
        rows.append(
            [
                name,
                harness.spread(runs, "seconds", 1),
                *speed,
                f"{floor / seconds:.0%}",
                harness.spread(runs, "mib", 0),
                f"{gap:.2%}",
            ]
        )
    title = f"{options.method}, {options.batch} x {options.accumulation}, {options.steps} steps"
    heading = [title, "seconds", "tokens/s", "speed-up", "of matmul rate", "peak MiB", "loss gap"]
    print(f"{options.model}; {harness.machine(options)}\n\n{harness.table(heading, rows)}")


if __name__ == "__main__":
    main()
