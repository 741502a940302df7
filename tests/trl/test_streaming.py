"""TRL's trainers on streamed weights, whose reference passes and generation run outside a training step."""

import pytest

from lean_trainer import load_model
from lean_trainer.probes.cost import run_footprint
from lean_trainer.utils import system

from ..helpers import assert_same, llama
from ..memory.test_planner import tensors_only  # noqa: F401
from ..memory.test_weights import SIZES, budget, pytestmark, resident_weights  # noqa: F401
from ..models.test_load import saved
from .test_post_training import build, run
from .test_sft import VOCAB, tokenizer  # noqa: F401


@pytest.mark.parametrize(("name", "options"), [("DPO", {}), ("DPO", {"precompute_ref_log_probs": True}), ("GRPO", {})])
def test_the_update_is_trls_and_every_pass_keeps_the_budget(name, options, tokenizer, tensors_only):  # noqa: F811
    folder = saved(llama(**SIZES | {"vocab_size": VOCAB}, intermediate_size=2048))
    model, resident = load_model(folder), []
    lean = budget(model, 0.6)
    model.model.norm.register_forward_hook(lambda *_: resident.append(resident_weights(model)))
    ours = build(name, True, tokenizer, model, lean=lean, max_steps=1, **options)
    update = run(ours)
    assert ours.plan["stream_weights"].enabled and max(resident) < lean["memory_budget"]
    assert_same(update, run(build(name, False, tokenizer, load_model(folder), max_steps=1, **options)), 2e-4)


@pytest.fixture
def without_an_engine(monkeypatch):
    """vLLM needs a GPU."""
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", lambda **options: None)


def test_vllm_is_refused_at_the_start_on_weights_that_would_be_streamed(tokenizer, tensors_only, without_an_engine):  # noqa: F811
    model = load_model(saved(llama(**SIZES | {"vocab_size": VOCAB}, intermediate_size=2048)))
    with pytest.raises(ValueError, match="cannot be streamed: use_vllm=True.*Generate without vLLM"):
        build("GRPO", True, tokenizer, model, lean=budget(model, 0.6), use_vllm=True)


def test_the_planner_leaves_a_colocated_engine_its_share(tokenizer, tensors_only, without_an_engine):  # noqa: F811
    def held(**options):
        trainer = build("GRPO", True, tokenizer, use_vllm=True, vllm_gpu_memory_utilization=0.4, **options)
        run = trainer._lean_current_run()
        return run_footprint([trainer.model], run.context, run.planner.tiers, 1).total / system.host_capacity()

    assert held() - held(vllm_enable_sleep_mode=True) == pytest.approx(0.4, abs=0.01)
