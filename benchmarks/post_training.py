"""DPO on a JSON Lines file of preference pairs, or GRPO on made-up prompts, beside TRL's own trainer."""

import json
from pathlib import Path

from . import contenders, harness

WORDS = ["red", "green", "tall", "old", "blue", "wide", "warm"]  # one token each


def read_rows(options):
    count = options.steps * options.batch * options.accumulation
    if options.algorithm == "grpo":
        prompts = [[WORDS[(row + at * at) % 7] for at in range(options.prompt_tokens)] for row in range(count)]
        if options.system_prompt:  # then a question of two to five tokens
            prompts = [prompts[0] + each[: 2 + row % 4] for row, each in enumerate(prompts)]
        return [{"prompt": " ".join(each)} for each in prompts]
    rows = [json.loads(line) for line in Path(options.data).read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    pairs = [{key: rows[index % len(rows)][key] for key in ("prompt", "chosen", "rejected")} for index in range(count)]
    if not options.system_prompt:
        return pairs
    system = " ".join(WORDS[at * at % 7] for at in range(options.prompt_tokens))
    if isinstance(pairs[0]["prompt"], str):
        return [pair | {"prompt": f"{system}\n{pair['prompt']}"} for pair in pairs]
    return [pair | {"prompt": [{"role": "system", "content": system}, *pair["prompt"]]} for pair in pairs]


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("algorithm", nargs="?", choices=["dpo", "grpo"], default="grpo")
    parser.add_argument("data", nargs="?", type=lambda path: str(Path(path).resolve()), help="the pairs, for DPO")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, help="default: 4 pairs, or one prompt's 8 generations")
    parser.add_argument("--accumulation", type=int, help="default: 2 for DPO, 1 for GRPO")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--prompt-tokens", type=int, default=500, help="of GRPO's prompts, or of the system prompt")
    parser.add_argument("--system-prompt", action="store_true", help="all prompts begin alike")
    parser.add_argument("--generations", type=int, help="for GRPO: of each prompt; by default the whole batch")
    parser.add_argument("--new-tokens", type=int, default=50, help="for GRPO")
    parser.set_defaults(method="lora", max_length=1024)
    options = parser.parse_args()
    if harness.serve(options, lambda options: contenders.measure(options, read_rows)):
        return
    is_dpo = options.algorithm == "dpo"
    if is_dpo and not (options.data and Path(options.data).is_file()):
        parser.error("give the path of a JSON Lines file with `prompt`, `chosen` and `rejected`")
    options.batch, options.accumulation = options.batch or (4 if is_dpo else 8), options.accumulation or 1 + is_dpo
    stock = f"{options.algorithm.upper()}Trainer"
    names = [stock, f"Lean{stock}, TRL's head", f"Lean{stock}"]
    results = harness.contest("benchmarks.post_training", harness.settle(options), names)
    title = f"{options.algorithm}, {options.batch} x {options.accumulation}, {options.steps} steps"
    print(f"{options.model}; {harness.machine(options)}\n\n{harness.comparison(title, results)}")


if __name__ == "__main__":
    main()
