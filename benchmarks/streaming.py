"""Training a saved model under a budget far below its weights, beside the same run with resident weights.

The peak is the whole process's, loading included, above what it holds once the libraries are imported.
"""

import os
import tempfile
import time
from pathlib import Path

from . import contenders, experts, harness, workloads

LLAMA = {"vocab_size": 16000, "num_hidden_layers": 64, "hidden_size": 1024, "intermediate_size": 3584}
LLAMA |= {"num_attention_heads": 16, "num_key_value_heads": 4}
THIN = {"num_hidden_layers": 48, "hidden_size": 512, "num_experts": 64, "moe_intermediate_size": 128}
MODELS = {
    "Llama": (LLAMA, False),
    "Llama, twice the layers": (LLAMA | {"num_hidden_layers": 128}, False),
    "Llama in 4 bits": (LLAMA | {"num_hidden_layers": 128}, True),
    "Qwen3-MoE": (experts.MODEL | {"num_hidden_layers": 8}, False),
    "Qwen3-MoE, thin layers": (experts.MODEL | THIN, False),
}


def work(options):
    if options.name == "save":
        from lean_trainer import load_model

        contenders.save_random_model(options, options.checkpoint)
        load_model(options.checkpoint, load_in_4bit=options.in_4_bits, device_map="cpu")  # fills its cache for both
        return {}
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import TrainerCallback, TrainingArguments

    from lean_trainer import LeanTrainer, load_model
    from lean_trainer.compat import checkpointing_flag

    class Watch(TrainerCallback):
        times, gradients = [], []

        def on_step_begin(self, *args, **kwargs):
            self.times.append(-time.perf_counter())

        def on_pre_optimizer_step(self, *args, model, **kwargs):
            self.gradients[:] = [float(each.grad.norm()) for each in model.parameters() if each.grad is not None]
            self.times[-1] += time.perf_counter()

    torch.backends.mkldnn.enabled = options.dtype != "float32"
    settings = {"per_device_train_batch_size": options.batch, "gradient_accumulation_steps": options.accumulation}
    settings |= {"max_steps": options.steps, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    settings |= {"use_cpu": options.device == "cpu", checkpointing_flag(TrainingArguments): options.name == "resident"}
    args = TrainingArguments(
        options.checkpoint, **settings, bf16=options.dtype == "bfloat16", fp16=options.dtype == "float16"
    )
    with harness.Measure(options.device) as run:
        lean = {} if options.name == "resident" else {"memory_budget": run.base + (options.allowance << 20)}
        model = load_model(options.checkpoint, load_in_4bit=options.in_4_bits, device_map="cpu")
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=options.rank, target_modules="all-linear"))
        trainer = LeanTrainer(model, args, contenders.pad, workloads.mixed(options), callbacks=[Watch()], lean=lean)
        trainer.train()
    step = sorted(Watch.times[1:])[(options.steps - 1) // 2]
    plan = trainer.plan["stream_weights"].reason
    return {"step": step, "seconds": run.seconds, "mib": run.mib, "losses": Watch.gradients, "plan": plan}


def row(name, results):
    resident, streamed = results.values()
    if failure := harness.failure(resident + streamed):
        return [name, failure]
    gap = max(abs(a - b) / max(b, 1e-12) for a, b in zip(streamed[0]["losses"], resident[0]["losses"], strict=True))
    ratios = [f"{harness.median(streamed, key) / harness.median(resident, key):.2f}" for key in ("step", "seconds")]
    figures = [
        harness.spread(runs, key, digits) for key, digits in (("mib", 0), ("step", 1)) for runs in results.values()
    ]
    return [name, *figures, *ratios, f"{gap:.0e}", streamed[0]["plan"]]


def main():
    parser = harness.parser(__doc__, rounds=1)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--allowance", type=int, default=800, help="the budget, in MiB above the libraries")
    parser.add_argument("--steps", type=int, default=2, help="the first one, with its checks, is not timed")
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--cold", action="store_true", help=harness.COLD_HELP)
    parser.set_defaults(batch=1, accumulation=6, rank=4)
    options = parser.parse_args()
    if harness.serve(options, work):
        return
    rows = []
    for name in options.models:
        options.model, options.in_4_bits = MODELS[name]
        with tempfile.TemporaryDirectory() as options.checkpoint:
            os.environ["HF_ASSETS_CACHE"] = str(Path(options.checkpoint, "cache"))
            harness.launch("benchmarks.streaming", harness.settle(options), "save")
            results = harness.contest("benchmarks.streaming", options, ["resident", "streamed"])
        rows.append(row(name, results))
    heading = [
        "model",
        "resident, peak MiB",
        "streamed",
        "resident, s a step",
        "streamed",
        "ratio",
        "with the start",
        "gradient gap",
        "plan",
    ]
    print(f"{harness.machine(options)}\n\n{harness.table(heading, rows)}")


if __name__ == "__main__":
    main()
