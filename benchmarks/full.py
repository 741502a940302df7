"""Full fine-tuning of a saved model under a budget far below its weights, beside the same run with all resident.

The peak is the whole process's, loading included, above what it holds once the libraries are imported.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from . import contenders, harness, workloads

LLAMA = {"vocab_size": 8000, "hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 16}
LLAMA |= {"num_key_value_heads": 4}
NAMES = ["Trainer, checkpointing", "LeanTrainer, checkpointing", "LeanTrainer, budget", "ZeRO-Offload"]


def with_zero_offload(options):
    """DeepSpeed's own AdamW for CPUs is compiled at its first use."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29517", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR=options.device)
    import deepspeed  # noqa: F401

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 10**7}
    return dict.fromkeys(automatic, "auto") | {"zero_optimization": zero, "bf16": {"enabled": "auto"}}


def work(options):
    if options.name == "save":
        contenders.save_random_model(options, options.checkpoint)
        return {}
    import torch
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    from lean_trainer import LeanTrainer
    from lean_trainer.compat import checkpointing_flag

    class Clock(TrainerCallback):
        ends = []

        def on_step_end(self, *args, **kwargs):
            if options.device == "cuda":
                torch.cuda.synchronize()
            self.ends.append(time.perf_counter())

    torch.backends.mkldnn.enabled = options.dtype != "float32"
    has_budget = "budget" in options.name
    settings = {"per_device_train_batch_size": options.batch, "gradient_accumulation_steps": options.accumulation}
    settings |= {"max_steps": options.steps, "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    settings |= {"use_cpu": options.device == "cpu", checkpointing_flag(TrainingArguments): not has_budget}
    settings |= {"save_strategy": "steps" if options.whole else "no", "bf16": options.dtype == "bfloat16"}
    if options.name == "ZeRO-Offload":
        settings |= {"deepspeed": with_zero_offload(options), "optim": "adamw_torch"}
    with tempfile.TemporaryDirectory() as folder:
        args, rows = TrainingArguments(folder, **settings), workloads.long(options)
        with harness.Measure(options.device) as run:
            model = AutoModelForCausalLM.from_pretrained(options.checkpoint)
            lean = {"memory_budget": run.base + (options.allowance << 20)} if has_budget else {"offload": "disk"}
            kind, extra = (LeanTrainer, {"lean": lean}) if "Lean" in options.name else (Trainer, {})
            trainer = kind(model, args, contenders.pad, rows, callbacks=[Clock()], **extra)
            trainer.train()
            steps = [later - earlier for earlier, later in zip(Clock.ends, Clock.ends[1:], strict=False)]
            if options.whole and has_budget:
                around_a_run(trainer, rows, folder)
    sample = torch.cat([each.detach().flatten()[::4099].float().cpu() for each in model.parameters()])
    plan = trainer.plan["offload_optimizer"].reason if has_budget else ""
    step = sorted(steps)[len(steps) // 2]
    return {"seconds": run.seconds, "step": step, "mib": run.mib, "losses": sample.tolist(), "plan": plan}


def around_a_run(trainer, rows, folder):
    from lean_trainer import save_merged

    trainer.train(resume_from_checkpoint=True)
    assert trainer.verify().ok
    trainer.evaluate(rows[:4])
    save_merged(trainer.model, Path(folder, "merged"))


def row(name, runs, first):
    if failure := harness.failure(runs):
        return [name, failure]
    pairs = zip(runs[0]["losses"], first[0]["losses"], strict=True)
    gap = (sum((a - b) ** 2 for a, b in pairs) / sum(b**2 for b in first[0]["losses"])) ** 0.5
    figures = [harness.spread(runs, key, digits) for key, digits in (("mib", 0), ("seconds", 1), ("step", 2))]
    return [name, *figures, f"{gap:.0e}", runs[0]["plan"]]


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--allowance", type=int, default=500, help="the budget, in MiB above the libraries")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--max-length", type=int, default=400)
    parser.add_argument("--whole", action="store_true", help="also save, resume, verify, evaluate and export")
    parser.add_argument("--cold", action="store_true", help=harness.COLD_HELP)
    parser.set_defaults(batch=1, accumulation=4)
    options = parser.parse_args()
    if harness.serve(options, work):
        return
    options.model = LLAMA | {"num_hidden_layers": options.layers}
    with tempfile.TemporaryDirectory() as options.checkpoint:
        harness.launch("benchmarks.full", harness.settle(options), "save")
        results = harness.contest("benchmarks.full", options, NAMES)
    first = next(runs for runs in results.values() if not harness.failure(runs))
    heading = ["contender", "peak MiB", "seconds", "a later step", "gap in the weights", "plan"]
    table = harness.table(heading, [row(name, runs, first) for name, runs in results.items()])
    print(f"{harness.machine(options)}\n\n{table}")


if __name__ == "__main__":
    main()
