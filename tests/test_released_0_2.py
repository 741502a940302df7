"""A program written against release 0.2.0, through every name and flag of its reference, and the files it wrote."""

import dataclasses
import inspect
import pickle
from pathlib import Path

import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer

import lean_trainer
from lean_trainer import LeanConfig, LeanMixin

from .helpers import arguments, assert_same, collate, llama, shared_rows, weights, with_lora
from .released.v0_2 import make
from .test_released import FIELDS as FIRST_FIELDS

FILES = Path(make.__file__).parent
EXPECTED = torch.load(FILES / "expected.pt")
FIELDS = FIRST_FIELDS | {"unpad": True, "share_prefixes": True, "fused_layers": None, "audit": True}
ALGORITHMS = ("DPO", "KTO", "GRPO", "RLOO", "Reward", "Distillation")
SIGNATURES = {
    "tokenize_chat": "messages, tokenizer, *, tools=None",
    "save_merged": "model, folder, *, tokenizer=None, dtype=None, max_shard_size='2GB'",
    "estimate_memory": "model_or_id, *, seq_len, batch_size=1, method='lora', lora_rank=16, dtype=torch.bfloat16, "
    "optim='adamw_torch', checkpointing=True, device='cuda', compute_capability=None",
}


def test_each_of_trls_trainers_has_its_lean_one():
    for name in ("SFT", *ALGORITHMS):
        assert getattr(lean_trainer, f"Lean{name}Trainer").__bases__ == (LeanMixin, getattr(trl, f"{name}Trainer"))


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_keep_their_names_order_and_defaults(name):
    parameters = inspect.signature(getattr(lean_trainer, name)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare).startswith(f"({SIGNATURES[name]}")


def test_a_script_that_takes_every_flag_and_reads_every_result():
    flags = (
        "--fused_loss true --loss_chunk_tokens 8 --regroup true --max_tokens_per_forward 64 --fused_lora true "
        "--offload disk --offload_dir offload --tile_mlp true --memory_budget 20G --label_check warn "
        "--embedding_learning_rate 0.01 --no_unpad --share_prefixes true --fused_layers true --audit true"
    )
    (config,) = HfArgumentParser(LeanConfig).parse_args_into_dataclasses(flags.split())
    assert list(dataclasses.asdict(LeanConfig()).items())[: len(FIELDS)] == list(FIELDS.items())

    class Mine(LeanMixin, Trainer):
        pass

    model = with_lora(llama(), modules_to_save=["lm_head"])
    trainer = Mine(model, arguments(), collate, shared_rows(), lean=dataclasses.asdict(config))
    seen = trainer.preview(count=2)
    assert (seen.sequences, seen.tokens, seen.targets, seen.at_limit, seen.limit) == (8, 94, 46, 1, 17)
    assert seen.padding > 0 and "<" in seen._repr_html_()
    check = trainer.verify()
    assert check.ok and max(check.gradient_error, check.loss_error, check.worst_error) < check.bound == 0.002
    assert check.worst_parameter in dict(model.named_parameters()) and not check.notes
    assert check.lean.positions < check.stock.positions and check.lean.loss == pytest.approx(check.stock.loss)
    assert check.lean.seconds > 0 and check.stock.peak_bytes >= 0
    trainer.train()
    on = {name for name in (*FIELDS, "checkpointing") if trainer.plan[name].enabled}
    assert on == set(FIELDS) - {"offload", "offload_dir", "tile_mlp", "unpad"}


def test_a_script_that_labels_a_chat_and_exports():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    row = lean_trainer.tokenize_chat(chat, tokenizer, tools=None, unused_by_the_template=1)
    assert row["input_ids"] == tokenizer.apply_chat_template(chat)["input_ids"]
    assert tokenizer.decode([label for label in row["labels"] if label != -100]) == "Good day<|im_end|>"
    lean_trainer.save_merged(with_lora(llama()), "out", tokenizer=tokenizer, dtype=torch.half, max_shard_size="20KB")
    assert AutoModelForCausalLM.from_pretrained("out").dtype == torch.half
    assert len(list(Path("out").glob("*.safetensors"))) > 1 and len(AutoTokenizer.from_pretrained("out")) == 49152


def test_a_checkpoint_resumes_to_the_same_weights_and_token_count():
    trainer = make.trainer("out")
    trainer.train(str(FILES / "checkpoint-1"))
    assert_same(weights(trainer.model), EXPECTED["resumed"])
    assert trainer.state.log_history[0]["num_tokens"] == EXPECTED["num_tokens"]


def test_an_export_opens():
    model = AutoModelForCausalLM.from_pretrained(FILES / "merged")
    torch.testing.assert_close(model(make.IDS).logits, EXPECTED["merged"])


def test_a_pickled_config_has_its_fields_and_the_defaults_of_later_ones():
    assert pickle.loads((FILES / "config.pickle").read_bytes()) == LeanConfig(**make.CONFIG)
