"""DeepSpeed's sequence parallelism on two ranks. It leaves its groups in place for the rest of the process."""

import sys
from functools import partial
from types import SimpleNamespace

import deepspeed
import pytest
import torch
from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from datasets import Dataset
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from torch.utils.data import DataLoader
from transformers import AutoTokenizer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from trl import SFTConfig

from lean_trainer import LabelCheckCallback, LeanSFTTrainer, NoSupervisedTokensError

from ..helpers import assert_same, collate, llama, losses, make_rows, reference, with_lora
from .on_ranks import joined, trainer_on, update_of, update_of_one_process
from .ranks import fresh_arguments


def with_positions(rows):
    """All are equally long, as gloo gathers no others."""
    batch = {key: value[:-1] for key, value in collate([*rows, *make_rows([64])]).items()}
    return {**batch, "position_ids": torch.arange(batch["input_ids"].shape[1]).expand(len(rows), -1).contiguous()}


def sft_trainer(folder, model, rows, lean, **options):
    options |= {"max_steps": 1, "learning_rate": 1.0, "per_device_train_batch_size": 1, "bf16": False}
    args = fresh_arguments("zero2", folder / "run", kind=SFTConfig, **options)
    args.dataset_kwargs = {"skip_prepare_dataset": True}
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return LeanSFTTrainer(model, args, collate, Dataset.from_list(rows), processing_class=tokenizer, lean=lean)


@pytest.mark.parametrize("make", [partial(trainer_on, "zero2"), sft_trainer], ids=["Trainer", "SFTTrainer"])
def test_the_loss_is_fused_and_long_sequences_are_offloaded_and_tiled(make, folder, monkeypatch):
    joined()
    monkeypatch.setattr(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None)
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "sdpa", ALL_ATTENTION_FUNCTIONS["sdpa"])  # so that it is put back
    for group in ("_SEQUENCE_PARALLEL_GROUP", "_SEQUENCE_DATA_PARALLEL_GROUP"):  # DeepSpeed makes each only once
        monkeypatch.setattr(parallel_state_sp, group, None)
    deepspeed.init_distributed("gloo")  # on a CPU, accelerate does not
    monkeypatch.setattr("lean_trainer.runner.planner.tile_tokens", lambda device: 8)
    rows = make_rows([64, 40, 56, 36])
    rows[1]["labels"][18:] = [-100] * 22  # so that the second rank's part has no target
    loss, expected = reference(with_lora(llama()), collate(rows))[0], update_of_one_process(with_lora(llama()), rows)
    handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
    options = {"parallelism_config": ParallelismConfig(sp_size=2, sp_backend="deepspeed", sp_handler=handler)}
    options |= {"gradient_accumulation_steps": 4, "checkpointing": {}, "lean": {"offload": "disk"}}
    trainer = make(folder, with_lora(llama()), rows, **options)
    trainer.data_collator = with_positions
    assert_same(update_of(trainer), expected, 1e-4)
    assert losses(trainer) == pytest.approx([loss], rel=1e-5)
    counts = trainer.plan.counts
    assert (counts.head_calls if make is sft_trainer else counts.loss_calls) == 4  # TRL brings its own chunked head
    assert counts.offloaded_bytes and counts.tiles and counts.lora_layers
    assert trainer.plan["audit"].enabled
    trainer.save_model()
    masked = [row | {"labels": [-100] * len(row["labels"])} for row in rows]
    loader = SimpleNamespace(dl=DataLoader(masked, collate_fn=collate))  # as DeepSpeed wraps it
    assert type(trainer.callback_handler.train_dataloader.dl) is type(trainer.get_train_dataloader())
    with pytest.raises(NoSupervisedTokensError):
        LabelCheckCallback().on_train_begin(trainer.args, None, None, model=llama(), train_dataloader=loader)
