import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer

from lean_trainer import LeanTrainer, estimate_memory, load_model
from lean_trainer.memory.footprint import footprint
from lean_trainer.memory.parking import PIECE_ELEMENTS

from ..helpers import Allocations, arguments, collate, make_rows, run_python, train
from ..zoo import tiny_config, tiny_model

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
    ("length", "method", "checkpointing"),
    [(128, "full", False), (512, "lora", False), pytest.param(1500, "lora", True, marks=pytest.mark.slow)],
)
def test_estimates_are_within_15_percent(model_type, length, method, checkpointing):
    config = tiny_config(model_type, **CONFIGS[model_type])
    estimate = estimate_memory(
        config, seq_len=length, method=method, checkpointing=checkpointing, dtype=torch.float32, device="cpu"
    )
    for kind, usage in ((LeanTrainer, estimate.lean), (Trainer, estimate.stock)):
        assert usage.total == pytest.approx(measured(config, method, length, kind, checkpointing), rel=0.15), kind


@pytest.mark.slow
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


def test_what_the_host_has_no_room_for_does_not_fit():
    estimate = estimate_memory(LlamaConfig(num_hidden_layers=16), seq_len=59_000, method="qlora")
    assert estimate.fits("12GB", host="1GB", disk=estimate.lean.host)
    assert estimate.fits("12GB", host=estimate.lean.host) and not estimate.fits("12GB", host="1GB")
    assert estimate.longest_row("12GB", host="1GB") < 59_000 < estimate.longest_row("12GB", host="1TB")


def test_streamed_weights_need_room_elsewhere_and_cost_time():
    estimate = estimate_memory(LlamaConfig(**LLAMA_70B), seq_len=2048, method="qlora")
    assert estimate.fits("16GB", host="8GB", disk="40GB") and not estimate.fits("16GB", host="8GB", disk="10GB")
    cost = estimate.streaming("16GB", host="8GB")
    assert cost.host == 8e9 - estimate.lean.host and 30e9 < cost.host + cost.disk < 35e9 and 50 < cost.seconds < 65
    assert "frozen weights: " in str(cost) and not estimate.streaming("80GB").seconds
    assert not estimate_memory(LlamaConfig(), seq_len=512, stream_weights=False).fits("8GB", disk="1TB")


def test_full_fine_tuning_gives_up_its_state_then_its_gradients_and_then_its_weights():
    estimate = estimate_memory(LlamaConfig(), seq_len=2048, method="full")  # 6.7 billion weights, in bf16
    weights = estimate.lean.weights
    assert estimate.lean.gradients + estimate.lean.optimizer == pytest.approx(3 * weights, rel=1e-3)
    costs = [estimate.streaming(memory, host="30GB") for memory in ("80GB", "40GB", "24GB", "12GB")]
    stored = [(each.host + each.disk) / weights for each in costs]
    assert stored[:3] == pytest.approx([0, 2, 4], abs=0.01) and 4.3 < stored[3] < 5
    assert costs[1].moved == pytest.approx(4 * weights, rel=0.01) and not costs[1].written
    assert costs[2].written == costs[2].disk > 20e9 and costs[2].tokens > 10 * costs[1].tokens > 0
    assert estimate.fits("12GB", host="30GB", disk="40GB") and not estimate.fits("12GB", host="30GB", disk="20GB")
    assert not estimate_memory(LlamaConfig(), seq_len=2048, method="full", offload_optimizer=False).fits("40GB")


def test_a_default_full_fine_tune_in_bf16_is_estimated_within_15_percent(monkeypatch):
    monkeypatch.setitem(PIECE_ELEMENTS, "cpu", 1 << 16)
    config = tiny_config("llama", **CONFIGS["llama"], dtype=torch.bfloat16)
    estimate = estimate_memory(config, seq_len=128, method="full", checkpointing=False, device="cpu")
    assert estimate.lean.total == pytest.approx(measured(config, "full", 128, LeanTrainer, False), rel=0.15)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mixtral", {"method": "qlora", "dtype": torch.float16}),
        ("gpt2", {"method": "full"}),
        ("mamba", {"method": "full"}),
        ("gemma3", {}),
        ("qwen3_vl", {}),
        ("mistral3", {"method": "qlora"}),
    ],
)
@pytest.mark.slow
def test_other_kinds_of_model_are_estimated(model_type, options):
    estimate = estimate_memory(tiny_config(model_type), seq_len=100, **options)
    assert estimate.lean.activations > 0 and 100 < estimate.longest_row("2GB") < estimate.longest_row("4GB")


WINDOWS = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
FAMILIES = {
    "gpt_oss": WINDOWS,
    "gemma3_text": WINDOWS | {"intermediate_size": 384},
    "qwen3_5_text": {"intermediate_size": 384, "num_hidden_layers": 4},
    "lfm2": {"intermediate_size": 384, "num_hidden_layers": 4},
    "nemotron_h": {"chunk_size": 64},
    "granitemoehybrid": {"num_hidden_layers": 4, "mamba_chunk_size": 64, "mamba_d_head": 64},
}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_windows_sinks_and_hybrids_are_estimated_within_15_percent(model_type):
    sizes = {"hidden_size": 128, "vocab_size": 5000, "max_position_embeddings": 8192}
    config = tiny_config(model_type, **sizes | FAMILIES[model_type])
    estimate = estimate_memory(
        config, seq_len=2048, method="full", checkpointing=False, dtype=torch.float32, device="cpu"
    )
    assert estimate.lean.total == pytest.approx(measured(config, "full", 2048, LeanTrainer, False), rel=0.15)


class Largest(Allocations):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if type(result) is torch.Tensor and not func.is_view:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma3_text"])
def test_one_long_sequence_builds_nothing_quadratic_under_sinks_or_a_window(model_type):
    shares = []
    for length in (1536, 3072):
        with Largest() as made:
            train(
                tiny_model(model_type, max_position_embeddings=8192, **WINDOWS),
                make_rows([length]),
                args=arguments(1, 1),
            )
        shares.append(made.elements / length**2)
    assert shares[1] <= 0.6 * shares[0] <= 0.6 * 0.3


@pytest.mark.parametrize("bad", [{"method": "dora"}, {"seq_len": 0}, {"batch_size": 1.5}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        estimate_memory(tiny_config("llama"), **{"seq_len": 8} | bad)


EXPERTS = {"hidden_size": 128, "vocab_size": 2000, "max_position_embeddings": 2048, "num_hidden_layers": 3}
EXPERTS |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 128}


@pytest.mark.parametrize(("method", "checkpointing"), [("lora", False), ("lora", True), ("full", False)])
def test_experts_are_estimated_within_15_percent(method, checkpointing):
    config = tiny_config("qwen3_moe", **EXPERTS)
    estimate = estimate_memory(
        config, seq_len=768, method=method, checkpointing=checkpointing, dtype=torch.float32, device="cpu"
    )
    for kind, usage in ((LeanTrainer, estimate.lean), (Trainer, estimate.stock)):
        assert usage.total == pytest.approx(measured(config, method, 768, kind, checkpointing), rel=0.15), kind


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_4_bit_experts_are_estimated_as_load_model_holds_them(dtype):
    tiny_model("qwen3_moe", **EXPERTS | {"num_experts": 8}).save_pretrained("base")
    model = get_peft_model(
        load_model("base", load_in_4bit=True, dtype=dtype), LoraConfig(r=16, target_modules="all-linear")
    )
    estimate = estimate_memory("base", seq_len=100, method="qlora", dtype=dtype)
    assert estimate.lean.weights == pytest.approx(footprint(model, "sgd").weights, rel=0.01)
    assert estimate.lean.weights < estimate.stock.weights


def test_several_cards():
    config = LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_attention_heads=32)
    one, ddp, fsdp = (
        estimate_memory(config, seq_len=1024, method="full", **options)
        for options in ({}, {"devices": 4}, {"devices": 4, "sharding": "fsdp"})
    )
    assert (ddp.lean.weights, ddp.lean.gradients) == (one.lean.weights, 2 * one.lean.gradients)
    assert (fsdp.lean.optimizer, fsdp.lean.gradients) == (one.lean.optimizer // 4, one.lean.gradients // 4)
    layer, head = 2 * (4 * 2048**2 + 3 * 2048 * 8192 + 2 * 2048), 2 * 2048 * config.vocab_size
    assert fsdp.lean.weights == one.lean.weights // 4 + 3 * layer + 2 * head
    assert "4 cards under FSDP" in str(fsdp) and not fsdp.fits("3GB", host="1000GB")
    # Each rank keeps its own optimizer state on the host.
    assert one.fits("7GB", host="6GB") and not ddp.fits("9.5GB", host="6GB") and ddp.fits("9.5GB", host="24GB")
    with pytest.raises(ValueError, match="None for DDP"):
        estimate_memory(config, seq_len=8, sharding="zero")
