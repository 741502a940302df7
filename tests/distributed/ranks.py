"""What each process does in `test_ranks.py`. Usage: python -m tests.distributed.ranks MODE FOLDER."""

import gc
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lean_trainer import LeanDPOTrainer, LeanMixin, LeanTrainer, NoSupervisedTokensError, save_merged
from lean_trainer.planning.policy import Budget

from ..checks.test_foreign_code import TERMS, EveryStep, with_term
from ..helpers import (
    arguments,
    assert_same,
    collate,
    llama,
    losses,
    make_rows,
    make_trainer,
    shared_rows,
    weights,
    with_lora,
)
from ..runner.test_count import masked
from ..runner.test_unpad import trainer_for
from ..step.test_objectives import changed, penalty_without_a_value, two_adapters, with_the_other_adapter
from ..zoo import tiny_model

# Batches of two go to the ranks in turn: in the second window, rank 1 has no labels at all.
ROWS = masked(make_rows((60, 50, 4, 6, 40, 33, 9, 5) + (23, 7, 14, 31, 5, 18, 9, 12) * 2), {10, 11, 14, 15})
PREFIX = "Say one. " * 12  # long enough to be kept from one micro-batch to the next
EVALUATION = make_rows()[:5]
PROMPTS = [row["input_ids"] for row in make_rows([300] * 4, seed=1)]
UNEVEN = {
    "four prompts": [
        {"input_ids": PROMPTS[at // 6] + row["input_ids"], "labels": [-100] * 300 + row["input_ids"]}
        for at, row in enumerate(make_rows([6, 9, 12] * 8))
    ],
    "uneven rows": make_rows([200, 180, 10, 12, 160, 150, 9, 20, 140, 90, 30, 7]),
}
MODELS = {
    "untied": llama,
    "tied": lambda: llama(tie_word_embeddings=True),
    "lora": lambda: with_lora(llama()),
    "tied lora": lambda: with_lora(llama(tie_word_embeddings=True)),
    "lora on the head": lambda: with_lora(llama(), target_modules=["lm_head", "q_proj"]),
    "softcap": lambda: tiny_model("gemma2", num_hidden_layers=2),
    "cannot pack": lambda: tiny_model("bloom", n_layer=2),
}
TRAINING = {
    "max_steps": 3,
    "optim": "adamw_torch",
    "adam_epsilon": 1.0,
}  # a large epsilon keeps Adam sensitive to scale


def rank_arguments(mode, folder, **overrides):
    options = {"output_dir": str(folder), "ddp_backend": "gloo", "ddp_find_unused_parameters": False, **TRAINING}
    if mode.startswith("zero"):
        import deepspeed.comm.torch  # noqa: F401

        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # a slow build, for speed only
        zero = {"stage": int(mode[-1]), "stage3_param_persistence_threshold": 0}
        zero |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 600}  # as with a large model
        zero |= dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 100_000)
        automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
        options["deepspeed"] = {"zero_optimization": zero, **dict.fromkeys(automatic, "auto")}
    if mode == "fsdp":
        options |= {"fsdp": True, "fsdp_config": {"version": 2}}
    args = arguments(2, 2, **options | overrides)
    if mode in ("fsdp", "loaded"):  # on a CPU, accelerate would run DDP instead
        from accelerate import DistributedType, PartialState

        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
    return args


def whole(parameter):
    if hasattr(parameter, "ds_id"):
        from deepspeed import zero

        with zero.GatheredParameters([parameter]):
            return parameter.detach().clone()
    return parameter.full_tensor().detach() if hasattr(parameter, "full_tensor") else parameter.detach().clone()


def outcome(trainer, mode):
    parameters = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
    assert all((type(p).__name__ == "DTensor") == (mode == "fsdp") for p in parameters.values())
    assert all(hasattr(p, "ds_id") == (mode == "zero3") for p in parameters.values())
    return {
        "weights": {name: whole(parameter) for name, parameter in parameters.items()},
        "losses": losses(trainer),
        "plan": {name: decision.enabled for name, decision in trainer.plan.items()},
    }


def fresh_arguments(mode, folder, **overrides):
    from accelerate.state import AcceleratorState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    gc.collect()
    gc.freeze()  # as in conftest.py
    unset_hf_deepspeed_config()
    AcceleratorState._reset_state()
    return rank_arguments(mode, folder, **overrides)


def fresh(mode, folder, model, rows=ROWS, kind=LeanTrainer, lean=None, **overrides):
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    model = model()
    lean = {"max_tokens_per_forward": 64, "offload": "disk", **(lean or {})}
    return make_trainer(model, rows, kind, fresh_arguments(mode, folder, **overrides), lean=lean)


def averagings(trainer):
    """How many of a step's packs end with the ranks averaging their gradients, and how many packs there are."""
    calls, step = [], trainer.accelerator.backward
    trainer.accelerator.backward = lambda loss: (
        calls.append(trainer.model_wrapped.require_backward_grad_sync) or step(loss)
    )
    trainer.train()
    return sum(calls), len(calls)


def even_step(mode, folder, rows, **lean):
    """One step over all the rows: its gradient, and the positions that this rank has computed."""
    shape = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": len(rows) // 2 // dist.get_world_size()}
    lean = {"max_tokens_per_forward": 2000, **lean}
    trainer = fresh(mode, folder, long_llama, rows, lean=lean, max_steps=1, **shape)
    trainer.train()
    return trainer.kept.gradients, trainer.plan.counts.computed_positions


def long_llama():
    return llama(max_position_embeddings=512)


def dpo_trainer(kind, make_arguments, **lean):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config
    from trl import DPOConfig

    unset_hf_deepspeed_config()
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = with_lora(llama(vocab_size=len(tokenizer), hidden_size=16, head_dim=8), task_type="CAUSAL_LM")
    rows = [
        {"prompt": f"{PREFIX} Count from {n} up to", "chosen": " one" * (1 + n % 5), "rejected": " no" * (1 + n % 3)}
        for n in range(24)
    ]
    args = make_arguments(kind=DPOConfig, bf16=False, remove_unused_columns=True, beta=1.0)
    return kind(model, args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **lean)


class Dense(LeanTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return dense_loss(model, inputs)


def dense_loss(model, inputs):
    return model(input_ids=inputs["input_ids"]).logits.logsumexp(-1).mean()


def penalised(trainer, model, inputs):
    return model(**inputs).loss + penalty_without_a_value(model, inputs)


def like_stock(mode, folder, build, loss):
    """Train with a loss of the user's, and compare with `Trainer` on the same ranks. Returns the plan's switches."""
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    ends = []
    for kind in (type("Ours", (LeanMixin, trainer_for(loss)), {}), trainer_for(loss)):
        unset_hf_deepspeed_config()
        model = build()
        start = weights(model)
        trainer = make_trainer(model, make_rows() * 3, kind, fresh_arguments(mode, folder))
        trainer.train()
        end = dict(trainer.model.named_parameters())
        ends.append(({name: whole(end[name]) - start[name] for name in start}, getattr(trainer, "plan", None)))
    assert_same(ends[0][0], ends[1][0], 1e-3)
    return {name: decision.enabled for name, decision in ends[0][1].items()}


def main(mode, folder):
    results = {}
    for index, (name, model) in enumerate(MODELS.items()):
        resumed = name in ("tied", "lora")
        options = {
            "save_strategy": "steps" if resumed else "no",
            "save_steps": 2,
            "checkpointing": {} if index % 2 else None,
        }
        trainer = fresh(mode, folder / name, model, **options)
        trainer.train()
        results[name] = outcome(trainer, mode) | {"eval": trainer.evaluate(EVALUATION)["eval_loss"]}
        if resumed:
            trainer = fresh(mode, folder / name, model, **options)
            trainer.train(str(folder / name / "checkpoint-2"))
            results[f"{name}, resumed"] = outcome(trainer, mode)

    trainer = fresh(mode, folder, MODELS["softcap"], make_rows([12] * 24), Dense)
    trainer.train()
    results["custom"] = outcome(trainer, mode)

    results["penalty"] = like_stock(mode, folder, llama, penalised)
    if mode == "fsdp":
        with pytest.MonkeyPatch.context() as patch:  # the planner checkpoints every layer by itself
            patch.setattr(Budget, "choose", lambda budget, shape, room=None: budget.leanest(shape))
            results["switched"] = like_stock(mode, folder, two_adapters, changed(with_the_other_adapter))

    trainer = fresh(mode, folder, MODELS["lora"], shared_rows() * 3, checkpointing={})
    trainer.train()
    results["shared"] = outcome(trainer, mode) | {"verified": trainer.verify().ok}
    save_merged(trainer.model, folder / "merged")
    if mode != "zero2":
        trainer = dpo_trainer(
            LeanDPOTrainer, lambda **options: fresh_arguments(mode, folder, **options), lean={"memory_budget": "20GB"}
        )
        trainer.train()
        results["dpo"] = outcome(trainer, mode) | {"kept": trainer.plan.counts.kept_positions}

    if mode in ("ddp", "fsdp"):
        options = {"adam_epsilon": 1e-8, "learning_rate": 1e-5}
        trainer = fresh(mode, folder, lambda: llama().bfloat16(), **options)
        trainer.train()
        results["bf16"] = outcome(trainer, mode)

    if mode == "ddp":
        results["even"] = {name: even_step(mode, folder, rows) for name, rows in UNEVEN.items()}
        results["averagings"] = averagings(fresh(mode, folder, llama, ROWS[:8], max_steps=1))
        results["verified first"] = fresh(mode, folder, llama).verify().gradient_error
        trainer = fresh(mode, folder, with_term(TERMS["halved"], 1), make_rows([12] * 24), lean={"audit": False})
        trainer.add_callback(EveryStep())
        trainer.train()
        results["late term"] = outcome(trainer, mode)
        trainer = fresh(mode, folder, llama, ROWS[:8], average_tokens_across_devices=False, max_steps=1)
        trainer.train()
        results["unaveraged"] = trainer.kept.gradients
        trainer = fresh(mode, folder, llama, ddp_static_graph=True)
        trainer.train()
        results["static graph"] = outcome(trainer, mode)
        results["sft"] = sft_run(folder)
        stream = Stream(masked(ROWS, range(24)))
        with pytest.raises(NoSupervisedTokensError):  # only rank 0 reads a stream
            fresh(mode, folder, llama, stream, per_device_train_batch_size=1).train()
        bad = [*ROWS[:2], {"input_ids": [9, 9], "labels": [9, 999]}, *ROWS[3:]]
        with pytest.raises(ValueError, match=("Rank 1 has stopped", "outside the vocabulary")[dist.get_rank()]):
            fresh(mode, folder, llama, bad).train()
    with pytest.raises(NoSupervisedTokensError):
        fresh(mode, folder, llama, masked(ROWS, range(24))).train()
    torch.save(results, folder / f"rank{dist.get_rank()}.pt")
    dist.barrier()


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = [{key: values[:4] for key, values in row.items()} for row in rows]

    def __iter__(self):
        return iter(self.rows)


def sft_trainer(kind, args, **lean):
    from datasets import Dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    args.dataset_kwargs = {"skip_prepare_dataset": True}
    return kind(llama(), args, collate, Dataset.from_list(ROWS), processing_class=tokenizer, **lean)


def sft_run(folder):
    from accelerate.state import AcceleratorState
    from trl import SFTConfig

    from lean_trainer import LeanSFTTrainer

    AcceleratorState._reset_state()
    args = rank_arguments("ddp", folder, kind=SFTConfig, bf16=False)
    trainer = sft_trainer(LeanSFTTrainer, args, lean={"max_tokens_per_forward": 64})
    trainer.train()
    return outcome(trainer, "ddp") | {"log": trainer.state.log_history[1]}


def three_ranks(folder):
    fresh_arguments("ddp", folder)
    results = {name: even_step("ddp", folder, rows) for name, rows in UNEVEN.items()}
    results["two rows"] = even_step("ddp", folder, masked(UNEVEN["uneven rows"], range(2, 12)))
    results["as dealt"] = even_step("ddp", folder, UNEVEN["four prompts"], balance_ranks=False)
    torch.save(results, folder / f"rank{dist.get_rank()}.pt")
    dist.barrier()


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "three":
        three_ranks(Path(sys.argv[2]))
    else:
        main(sys.argv[1], Path(sys.argv[2]))
