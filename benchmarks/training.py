"""Whole training runs on a JSON Lines file of prompts and completions, or on a made-up workload."""

import json
from pathlib import Path

from . import contenders, harness
from .workloads import WORKLOADS

NAMES = [
    "Trainer",
    "Trainer, batch_rebalance",
    "Trainer, flattening",
    "Unsloth",
    "fused loss",
    "+ regrouping",
    "+ shared prefixes",
    "LeanTrainer",
    "SFTTrainer",
    "LeanSFTTrainer",
]


HYBRID = {"model_type": "qwen3_5_text", "vocab_size": 49152, "tie_word_embeddings": True, "num_hidden_layers": 16}
HYBRID |= {"hidden_size": 576, "intermediate_size": 1728, "num_attention_heads": 8, "num_key_value_heads": 2}
HYBRID |= {"head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
HYBRID |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8}


def _encode(tokenizer, record):
    prompt, completion = record["prompt"], record["completion"]
    if isinstance(prompt, str):
        return tokenizer(prompt).input_ids, tokenizer(prompt + completion + tokenizer.eos_token).input_ids
    start = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    return start, tokenizer.apply_chat_template(prompt + completion)["input_ids"]


def read_rows(options):
    """Exactly the rows of the run, so that every contender trains on the same ones whatever its sampler."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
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


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("data", nargs="?", help=f"a file, or one of {', '.join(WORKLOADS)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--hybrid", action="store_true", help="a random Qwen3.5 of 100M weights, with that tokenizer")
    parser.add_argument("--method", choices=["lora", "qlora", "full"], default="lora")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--accumulation", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--max-length", type=int, default=1024)
    parser.add_argument("--equal-length", type=int, metavar="TOKENS", help="re-cut the text into rows of this length")
    parser.add_argument("--lean", type=json.loads, default={}, metavar="JSON", help="LeanConfig fields")
    options = parser.parse_args()
    if harness.serve(options, lambda options: contenders.measure(options, WORKLOADS.get(options.data, read_rows))):
        return
    if not options.data:
        parser.error("give the path of a JSON Lines file, or the name of a made-up workload")
    if options.data not in WORKLOADS and not Path(options.data).is_file():
        parser.error(f"{options.data} is neither a file nor one of {', '.join(WORKLOADS)}")
    options.data = options.data if options.data in WORKLOADS else str(Path(options.data).resolve())
    options.tokenizer = options.model
    if options.hybrid:
        options.model = HYBRID
    results = harness.contest("benchmarks.training", harness.settle(options), options.only or NAMES)
    title = f"{options.method}, {options.batch} x {options.accumulation}, {options.steps} steps"
    print(f"{options.model}; {harness.machine(options)}\n\n{harness.comparison(title, results)}")


if __name__ == "__main__":
    main()
