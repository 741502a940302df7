"""A random Qwen3-MoE with rank-4 LoRA on `all-linear`, beside each stock implementation of the experts."""

import os
import resource
import tempfile

import psutil

from . import contenders, harness, workloads

MODEL = {"model_type": "qwen3_moe", "vocab_size": 8000, "num_hidden_layers": 4, "hidden_size": 1024}
MODEL |= {"num_experts": 64, "moe_intermediate_size": 384, "num_experts_per_tok": 4}
MODEL |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64}
NAMES = ["Trainer", "Trainer, eager experts", "Trainer, batched_mm experts", "LeanTrainer", "LeanTrainer, 4 bits"]


def work(options):
    if options.device == "cpu":  # a contender that needs more than there is then fails, and spares the machine
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.virtual_memory().available,) * 2)
    return contenders.measure(options, workloads.mixed)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--accumulation", type=int, default=16)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--max-length", type=int, default=320)
    parser.add_argument("--router-loss", action="store_true")
    parser.add_argument("--verify", action="store_true", help="compare every gradient with Trainer's afterwards")
    parser.set_defaults(method="lora", rank=4)
    options = parser.parse_args()
    if harness.serve(options, work):
        return
    options.model = MODEL | {"output_router_logits": options.router_loss}
    with tempfile.TemporaryDirectory() as options.checkpoint:
        os.environ["HF_ASSETS_CACHE"] = options.checkpoint
        results = harness.contest("benchmarks.experts", harness.settle(options), options.only or NAMES)
    title = f"{options.batch} x {options.accumulation}, {options.steps} steps"
    finished = {name: runs[0] for name, runs in results.items() if not harness.failure(runs)}
    rows = [[name, f"{run['weights']:,.0f}", run["packs"], run["verify"]] for name, run in finished.items()]
    print(f"{harness.machine(options)}\n\n{harness.comparison(title, results)}\n")
    print(harness.table(["contender", "weights MiB", "packs", "verify"], rows))


if __name__ == "__main__":
    main()
