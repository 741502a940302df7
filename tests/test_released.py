"""What release 0.1.0 offered, used as a script would use it, and the files that it wrote."""

import dataclasses
import inspect
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, Trainer

import lean_trainer
from lean_trainer import LeanConfig, LeanTrainer

from .helpers import arguments, assert_same, collate, gradients, llama, make_rows, reference, weights, with_lora
from .released import make

FILES = Path(make.__file__).parent
EXPECTED = torch.load(FILES / "expected.pt")
FIELDS = {
    "fused_loss": True,
    "loss_chunk_tokens": None,
    "regroup": True,
    "max_tokens_per_forward": None,
    "fused_lora": True,
    "offload": "auto",
    "offload_dir": None,
    "tile_mlp": True,
    "memory_budget": None,
    "label_check": "error",
    "embedding_learning_rate": None,
}
SIGNATURES = {
    "fused_linear_cross_entropy": "hidden, weight, labels, *, bias=None, shift=False, mask=None, num_items=None, "
    "logit_scale=1.0, softcap=None, label_smoothing=0.0, ignore_index=-100, reduction='mean', chunk_tokens=None",
    "offloaded_checkpointing": "model, *, offload='auto', offload_dir=None",
    "estimate_memory": "model_or_id, *, seq_len, batch_size=1, method='lora', lora_rank=16, dtype=torch.bfloat16, "
    "optim='adamw_torch', checkpointing=True, device='cuda'",
    "prepare_for_training": "model, *, trainable_dtype=torch.float32, fp32_norms=False, train_norms=None, "
    "train_embeddings=None, train_head=None",
    "get_qalora_model": "model, lora_config, *, group_size=None",
    "LabelCheckCallback": "mode='error'",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_keep_their_names_order_and_defaults(name):
    parameters = inspect.signature(getattr(lean_trainer, name)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare).startswith(f"({SIGNATURES[name]}")


def test_a_script_that_sets_every_field_by_position_and_reads_every_row_of_the_plan():
    assert list(dataclasses.asdict(LeanConfig()).items())[: len(FIELDS)] == list(FIELDS.items())
    config = LeanConfig(True, 8, True, 64, True, "disk", "offload", True, "20GB", "warn", 0.01)
    model = with_lora(llama(), modules_to_save=["lm_head"])
    trainer = LeanTrainer(model, arguments(checkpointing={}), collate, make_rows(), lean=config)
    assert trainer.plan["fused_loss"].enabled
    trainer.train()
    assert list(trainer.plan)[: len(FIELDS)] == list(FIELDS) and trainer.lean is config
    on = {name for name in FIELDS if trainer.plan[name].enabled}
    assert on == set(FIELDS) - {"offload", "offload_dir", "tile_mlp"}  # the budget leaves room for every activation
    assert all(isinstance(each.reason, str) and each.reason for each in trainer.plan.values())
    assert {"peak_memory_mib", "supervised_tokens_per_second"} <= trainer.state.log_history[0].keys()


def test_a_hand_written_loop():
    model, batch = lean_trainer.prepare_for_training(with_lora(llama())), collate(make_rows())
    expected, base = reference(model, batch)[1], model.get_base_model()
    with lean_trainer.offloaded_checkpointing(model, offload="disk", offload_dir="offload"):
        hidden = base.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
        lean_trainer.fused_linear_cross_entropy(hidden, base.lm_head.weight, batch["labels"], shift=True).backward()
    assert_same(gradients(model), expected)


def test_an_estimate_and_the_label_check():
    estimate = lean_trainer.estimate_memory(llama().config, seq_len=200, batch_size=2, method="qlora")
    assert estimate.fits("1GB") and estimate.lean.total < estimate.stock.total
    assert estimate.longest_row("1GB") > estimate.longest_row("1GB", stock=True)
    rows = [row | {"labels": [-100] * len(row["labels"])} for row in make_rows()]
    with pytest.raises(lean_trainer.NoSupervisedTokensError):
        Trainer(llama(), arguments(), collate, rows, callbacks=[lean_trainer.LabelCheckCallback("error")]).train()


def base_model():
    return AutoModelForCausalLM.from_pretrained(FILES / "checkpoint-1")


def test_a_checkpoint_resumes_to_the_same_weights():
    model = base_model()
    LeanTrainer(model, make.arguments("out"), train_dataset=make.DATA).train(str(FILES / "checkpoint-1"))
    assert_same(weights(model), EXPECTED["resumed"])


def test_a_qalora_adapter_opens_as_plain_lora_and_as_qalora():
    pooled = lean_trainer.get_qalora_model(base_model(), LoraConfig(r=2, target_modules=["q_proj"]), group_size=4)
    pooled.load_adapter(str(FILES / "qalora"), "default")
    for model in (PeftModel.from_pretrained(base_model(), FILES / "qalora"), pooled):
        torch.testing.assert_close(model(make.IDS).logits, EXPECTED["qalora"])


def test_a_pickled_config_has_its_fields_and_the_defaults_of_later_ones():
    config = pickle.loads((FILES / "config.pickle").read_bytes())
    assert config == LeanConfig(fused_lora=False, memory_budget="14GB")
    assert LeanTrainer(llama(), arguments(), collate, make_rows(), lean=config).train().global_step == 1


def test_a_pickled_prepared_model_runs():
    model = torch.load(FILES / "prepared.pt", weights_only=False)
    output = model(make.IDS.view(3, 8).bfloat16())
    assert F.mse_loss(output.float(), EXPECTED["prepared"].float()) < 1e-4 and model[1]._forward_pre_hooks
