import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer

from lean_trainer import LeanTrainer, estimate_memory

from ..helpers import Allocations, arguments, collate, run_python
from ..zoo import tiny_config

LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
SIZES = {"hidden_size": 128, "vocab_size": 2000, "max_position_embeddings": 2048, "num_hidden_layers": 3}
CONFIGS = {
    "llama": SIZES | {"intermediate_size": 384, "head_dim": 64},
    "qwen3": SIZES | {"intermediate_size": 256, "head_dim": 64},
    "gpt_neox": SIZES | {"intermediate_size": 512},
}


def measured(config, method, length, kind, checkpointing):
    """The second step, when the optimizer's state exists, and a second micro-batch, when the gradients do."""
    with Allocations() as made:
        model = AutoModelForCausalLM.from_config(config)
        if method == "lora":
            model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
        rows = [dict.fromkeys(["input_ids", "labels"], list(range(start, start + length))) for start in range(4)]
        args = arguments(1, 2, max_steps=2, optim="adamw_torch_fused", checkpointing={} if checkpointing else None)
        options = {"lean": {"max_tokens_per_forward": length}} if kind is LeanTrainer else {}
        kind(model, args, collate, rows, **options).train()
    return made.peak


@pytest.mark.parametrize("model_type", CONFIGS)
@pytest.mark.parametrize(
    ("length", "method", "checkpointing"), [(128, "full", False), (512, "lora", False), (1500, "lora", True)]
)
def test_estimates_are_within_15_percent(model_type, length, method, checkpointing):
    config = tiny_config(model_type, **CONFIGS[model_type])
    estimate = estimate_memory(
        config, seq_len=length, method=method, checkpointing=checkpointing, dtype=torch.float32, device="cpu"
    )
    for kind, usage in ((LeanTrainer, estimate.lean), (Trainer, estimate.stock)):
        assert usage.total == pytest.approx(measured(config, method, length, kind, checkpointing), rel=0.15), kind


def test_a_70b_config_needs_under_2_gib():
    script = (
        "import resource; from transformers import LlamaConfig; from lean_trainer import estimate_memory;"
        f"estimate = estimate_memory(LlamaConfig(**{LLAMA_70B}), seq_len=8192, method='qlora');"
        "print(estimate.lean.weights, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)"
    )
    weights, peak = map(int, run_python("-c", script).split()[-2:])
    assert weights == pytest.approx(68.45e9 * 0.5625 + 2.1e9 * 2 + 207e6 * 4, rel=0.01) and peak < 2 << 30


def test_the_table_and_the_longest_row():
    config = LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_attention_heads=32)
    state = torch.get_rng_state()
    estimate = estimate_memory(config, seq_len=4096)
    assert torch.equal(state, torch.get_rng_state())
    for row in ("weights", "gradients", "optimizer", "activations", "loss", "host", "Trainer"):
        assert row in str(estimate) and row in estimate._repr_html_()
    longest = estimate.longest_row("8GB")
    assert longest > 2 * estimate.longest_row("8GB", stock=True) > 0 == estimate.longest_row("1GB")
    assert estimate_memory(config, seq_len=longest).fits("8GB")
    assert not estimate_memory(config, seq_len=longest + 1).fits("8GB")


@pytest.mark.parametrize("model_type", ["mixtral", "gemma2", "gpt2", "mamba", "qwen3_5_text", "gemma3"])
def test_other_kinds_of_model_are_estimated(model_type):
    short, long = (estimate_memory(tiny_config(model_type), seq_len=n, method="full") for n in (100, 200))
    assert 0 < short.lean.activations < long.lean.activations


@pytest.mark.parametrize("bad", [{"method": "dora"}, {"seq_len": 0}, {"batch_size": 1.5}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        estimate_memory(tiny_config("llama"), **{"seq_len": 8} | bad)
