"""Attention where the usual kernel does not apply: right gradients, and a number of calls that does not grow."""

import pytest
import torch
from transformers import Trainer

from lean_trainer import LeanTrainer
from lean_trainer.core import MemoryPolicy, Shape
from lean_trainer.sequence import backends as attention_calls
from lean_trainer.sequence import masks
from lean_trainer.sequence.layout import lay_out, shape_of

from ..helpers import llama, make_rows, shared_rows
from ..zoo import tiny_model
from . import simcuda
from .count import count
from .steps import GROUPED, HALF, KERNEL, assert_matches, loaded, not_on_sm_90, only_on, run

EAGER = {"attn_implementation": "eager"}
WITHOUT_KERNEL = {
    "softcap": ("gemma2", {"sliding_window": 5}, EAGER),
    "sinks": ("gpt_oss", {"sliding_window": 5}, {}),
    "window": ("mistral", {"sliding_window": 5, **GROUPED}, {}),
}


@only_on(75)
@pytest.mark.parametrize("rows", [make_rows, shared_rows])
@pytest.mark.parametrize("case", WITHOUT_KERNEL)
@pytest.mark.parametrize("is_long", [False, True])
def test_softcaps_sinks_and_windows_run_in_padded_groups(monkeypatch, case, rows, is_long):
    if is_long:  # cut these short rows as long ones would be
        limits = {"_FEWEST_QUERIES": 4, "_PAIRS_FOR_A_CALL": 8, "_MOST_CACHED_PAIRS_IN_GROUPS": 0}
        for name, value in limits.items():
            monkeypatch.setattr(masks, name, value)
        monkeypatch.setattr(attention_calls, "_MOST_PAIRS", 200)
        monkeypatch.setattr(attention_calls, "_MOST_SCORES", 400)
    model_type, shape, loading = WITHOUT_KERNEL[case]
    model = tiny_model(model_type, num_hidden_layers=2, **shape)
    trainer = assert_matches(model, rows(), loading=loading, checkpointing={} if is_long else None)
    assert "a few padded calls a layer" in trainer.plan["regroup"].reason
    assert set(trainer.counts.attention) <= {"efficient"}


@not_on_sm_90
@pytest.mark.parametrize(
    ("model_type", "dtype", "options", "share"),
    [
        ("llama", torch.bfloat16, GROUPED, 1.0),
        ("gemma3_text", HALF, {"sliding_window": 5}, 1.0),
        pytest.param("gemma2", HALF, {"sliding_window": 5, "loading": EAGER}, 1.25, marks=pytest.mark.slow),
        pytest.param("gpt_oss", HALF, {"sliding_window": 5}, 1.25, marks=pytest.mark.slow),
        pytest.param("gpt2", HALF, {}, 1.25, marks=pytest.mark.slow),  # its table of positions is shorter than a pack
    ],
)
def test_device_calls_stay_near_trainers_whatever_the_number_of_sequences(model_type, dtype, options, share):
    def calls(kind, sequences):
        return count(kind, model_type, dtype, sequences, **options).kernels.total()

    ours = calls(LeanTrainer, 32)
    assert ours <= share * calls(Trainer, 32)
    assert calls(LeanTrainer, 64) <= ours


@only_on(75)
@pytest.mark.parametrize("window", [None, 5])
def test_bf16_on_a_card_without_it_never_takes_the_quadratic_kernel(window):
    model = tiny_model("mistral", sliding_window=window, num_hidden_layers=2, **GROUPED)
    trainer = assert_matches(model, shared_rows(), torch.bfloat16)
    assert set(trainer.counts.attention) == {"efficient" if window else "efficient varlen"}


@not_on_sm_90
@pytest.mark.parametrize(
    ("model_type", "shape", "kernel"),
    [
        ("llama", {"head_dim": 12, **GROUPED}, KERNEL[HALF]),
        ("llama", {"head_dim": 264}, "efficient varlen"),
        ("minicpm3", {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 8}, KERNEL[HALF]),
    ],
)
def test_odd_wide_and_uneven_heads_get_a_kernel(model_type, shape, kernel):
    trainer = assert_matches(tiny_model(model_type, num_hidden_layers=2, **shape), shared_rows(), HALF)
    assert trainer.counts.attention == {kernel: 2}


@only_on(75)
def test_attention_dropout_takes_one_call_and_its_recompute():
    trainer = run(loaded(llama(attention_dropout=0.1)), make_rows(), HALF)
    assert trainer.counts.attention == {"efficient": 4}
    assert all(each.isfinite().all() and each.any() for each in trainer.kept.gradients.values())


@only_on(75)
@pytest.mark.parametrize("prefix", [[], [10, 11, 12, 13]])
def test_one_long_sequence_among_short_ones_keeps_the_workspace_small_and_priced(prefix):
    lengths = [500, *[6, 9] * 20]
    rows = [{"input_ids": prefix + row["input_ids"], "labels": prefix + row["input_ids"]} for row in make_rows(lengths)]
    trainer = assert_matches(llama(max_position_embeddings=2048, **GROUPED), rows, shape=(len(rows), 1))
    cost, config = trainer._lean_run.planner.budget.cost, trainer.model.config
    row_bytes = 4 * config.num_attention_heads * config.head_dim
    assert trainer.counts.attention == {"efficient varlen": 4}
    assert max(simcuda.workspaces) <= 2 * sum(lengths) * row_bytes
    shape = shape_of(lay_out(lengths))
    priced = cost.peak(shape, MemoryPolicy(chunk=1)) - cost.peak(Shape(*shape[:3]), MemoryPolicy(chunk=1))
    assert priced >= max(simcuda.workspaces)


@only_on(80)
def test_rows_with_next_to_no_padding_run_as_a_padded_batch_where_attention_would_pad_them():
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in make_rows([30, 31, 32, 31] * 2)]
    trainer = assert_matches(tiny_model("gemma2", num_hidden_layers=2), rows, loading=EAGER)
    assert trainer.plan.counts.grouped and not trainer.plan.counts.packed
