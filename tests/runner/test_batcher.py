import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback

from lean_trainer import compat
from lean_trainer.core import Counting
from lean_trainer.ops.attention import Block, cpu_attention
from lean_trainer.planning.sequences import TokenSequence, packed
from lean_trainer.probes.loss import LossProbe
from lean_trainer.probes.origin import read_origin
from lean_trainer.saving import Record
from lean_trainer.sequence.attention import LayoutAttention
from lean_trainer.sequence.layout import lay_out, upload_with

from ..helpers import (
    Allocations,
    arguments,
    assert_same,
    assert_step_matches,
    collate,
    collator_for,
    llama,
    make_rows,
    make_trainer,
    reference,
    train,
    training_forwards,
    weights,
    with_lora,
)
from ..zoo import tiny_model

MODELS = {
    "llama": lambda: with_lora(llama()),
    "gpt2": lambda: tiny_model("gpt2", n_layer=1),
    "sliding": lambda: tiny_model("mistral", sliding_window=4, num_hidden_layers=1),
    "unshifted": lambda: tiny_model("bart", decoder_layers=1),
    "conv": lambda: tiny_model("lfm2"),
}


@settings(max_examples=40)
@given(
    name=st.sampled_from(list(MODELS)),
    masks=st.lists(st.lists(st.booleans(), min_size=2, max_size=24), min_size=1, max_size=9),
    side=st.sampled_from(["left", "right"]),
    batch=st.integers(1, 4),
    limit=st.sampled_from([None, 9, 40]),
)
def test_no_lengths_masks_padding_or_batching_make_a_difference(name, masks, side, batch, limit):
    masks[0][-1] = True
    rows = make_rows(list(map(len, masks)))
    for row, mask in zip(rows, masks, strict=True):
        row["labels"] = [token if keep else -100 for token, keep in zip(row["input_ids"], mask, strict=True)]
    whole = collate(rows, side=side)  # left padding moves positions, so every micro-batch has the global batch's width
    rows = [{key: value[index] for key, value in whole.items()} for index in range(len(rows))]
    args = arguments(batch, -(-len(rows) // batch))
    assert_step_matches(
        MODELS[name](), rows, torch.utils.data.default_collate, args=args, lean={"max_tokens_per_forward": limit}
    )


def needed(rows):
    return sum(max(at for at, label in enumerate(row["labels"]) if label != -100) + 1 for row in rows)


def test_only_the_tokens_up_to_each_last_label_are_run():
    model, rows = llama(), make_rows()
    with training_forwards(model) as seen:
        trainer = train(model, rows, lean={"max_tokens_per_forward": 50})
    assert sum(ids.numel() for ids in seen) == needed(rows)
    assert len(seen) == 3 and max(ids.numel() for ids in seen) <= 50
    padded = sum(collate(rows[at : at + 2])["input_ids"].numel() for at in range(0, 8, 2))
    assert (trainer.plan.counts.computed_positions, trainer.plan.counts.stock_positions) == (needed(rows), padded)


def test_left_padding_is_stripped():
    model, rows = tiny_model("gpt2"), make_rows()[:-1]
    with training_forwards(model) as seen:
        assert_step_matches(model, rows, partial(collate, side="left"), args=arguments(7, 1))
    assert sum(ids.numel() for ids in seen[1:]) == needed(rows)  # the first is the reference's


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mistral", {"sliding_window": 5}),
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
        ("gpt_oss", {"sliding_window": 5}),
        ("gemma3_text", {"sliding_window": 16}),  # wider than the probe's rows
        ("llama", {"attn_implementation": "eager"}),
    ],
)
@pytest.mark.parametrize("checkpointing", [None, {}])
def test_windows_softcaps_and_sinks_pack(model_type, options, checkpointing):
    trainer = assert_step_matches(tiny_model(model_type, **options), args=arguments(checkpointing=checkpointing))
    assert trainer.plan.counts.packed


@pytest.mark.parametrize("model_type", ["rwkv", "llama4_text"])
def test_rows_are_not_joined_where_they_would_leak(model_type):
    model = tiny_model(model_type, **({"attention_chunk_size": 16} if "llama4" in model_type else {}))
    with training_forwards(model) as seen:
        trainer = assert_step_matches(model, tolerance=1e-4)
    assert trainer.plan.counts.grouped and max(ids.shape[1] for ids in seen) <= 31


@pytest.mark.parametrize(
    ("model_type", "packs"), [("llama", True), ("mixtral", True), ("lfm2", True), ("rwkv", False), ("bart", False)]
)
def test_the_probe_decides_the_same_in_bf16(model_type, packs):
    model = tiny_model(model_type, use_cache=False).bfloat16()
    found = probe(model)
    assert not found.no_splitting and (not found.no_packing) == packs


def probe(model):
    return LossProbe(model, model, torch.device("cpu"), read_origin(model)).run()


def run_packed(model, rows):
    attention, layout = LayoutAttention(model), lay_out([len(row) for row in rows])
    inputs = packed([TokenSequence(row.numpy(), row.numpy()) for row in rows], layout, Counting())
    with attention.running(layout, Record()):
        return model(**upload_with(layout, inputs | attention.inputs(layout), model.device)).logits[0]


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_changing_one_packed_row_moves_no_other(implementation):
    model = llama(attn_implementation=implementation, use_cache=True)
    first, second, third = torch.arange(10, 31).split([9, 7, 5])
    before, after = run_packed(model, [first, second, third]), run_packed(model, [first, second + 50, third])
    assert torch.equal(before[:9], after[:9]) and torch.equal(before[16:], after[16:])
    assert not torch.equal(before[9:16], after[9:16])


def test_attention_cost_grows_with_the_rows_not_with_their_square():
    model = llama(attn_implementation="eager")

    def flops(rows):
        with FlopCounterMode(display=False) as counter:
            run_packed(model, [torch.arange(10, 40)] * rows + [torch.arange(10, 30)] * rows)
        return counter.get_total_flops()

    assert flops(4) == 4 * flops(1)


def test_attention_on_a_cpu_skips_most_of_the_pairs_that_causality_hides(monkeypatch):
    pairs, kernel = [], compat.cpu_attention_forward

    def counting(query, key, *args, **kwargs):
        pairs.append(query.shape[2] * key.shape[2])
        return kernel(query, key, *args, **kwargs)

    monkeypatch.setattr(compat, "cpu_attention_forward", counting)
    model, ids = llama(num_hidden_layers=1, max_position_embeddings=600), torch.arange(600) % 90 + 10
    results = []
    for logits in (run_packed(model, [ids]), model(ids[None]).logits[0]):
        results.append([logits, *torch.autograd.grad(logits.sin().mean(), list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)
    assert 0.5 < sum(pairs) / 600**2 < 0.65


def test_short_bf16_attention_is_as_close_to_fp64_as_torchs():
    torch.manual_seed(0)
    *operands, upstream = (torch.randn(1, heads, 90, 32).mul(2).bfloat16() for heads in (6, 2, 2, 6))

    def gradients(attend, dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in operands]
        return torch.autograd.grad(attend(*leaves), leaves, upstream.to(dtype))

    stock = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True, scale=0.2)
    ours = gradients(
        lambda *qkv: cpu_attention(*qkv, [Block(slice(0, 90), None, None)], 0.2).transpose(1, 2), torch.bfloat16
    )
    for a, b, truth in zip(ours, gradients(stock, torch.bfloat16), gradients(stock, torch.float64), strict=True):
        assert (a - truth).norm() <= (b - truth).norm()


@pytest.mark.parametrize(
    ("extras", "model_type"),
    [({}, "llama"), ({}, "lfm2"), ({"return_flash_attn_kwargs": True, "return_seq_idx": True}, "llama")],
)
def test_batches_that_are_packed_already(extras, model_type):
    model = tiny_model(model_type)
    args, lean = arguments(8, 1), {"max_tokens_per_forward": 50}
    trainer = assert_step_matches(model, collator=DataCollatorWithFlattening(**extras), args=args, lean=lean)
    assert trainer.plan["regroup"].enabled == (model_type == "llama")


ROPES = {
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "longrope": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
        "factor": 2.0,
        "original_max_position_embeddings": 16,
    },
}


@pytest.mark.parametrize("name", ROPES)
def test_rope_that_depends_on_the_width_keeps_wide_batches_whole(name):
    def build():
        return llama(
            max_position_embeddings=16 if name == "dynamic" else 32, rope_parameters=ROPES[name] | {"rope_theta": 1e4}
        )

    assert "RoPE" in assert_step_matches(build(), args=arguments(8, 1)).plan["regroup"].reason
    assert assert_step_matches(build(), make_rows([9, 4, 14, 6]), args=arguments(2, 2)).plan["regroup"].enabled


def test_neftune_and_unknown_keys_keep_the_batches():
    assert "NEFTune" in train(llama(), args=arguments(neftune_noise_alpha=5.0)).plan["regroup"].reason

    def with_types(rows):
        batch = collate(rows)
        return batch | {"token_type_ids": batch["input_ids"] % 2}

    assert "token_type_ids" in assert_step_matches(tiny_model("gpt2"), collator=with_types).plan["regroup"].reason

    def with_square_mask(rows):
        batch = collate(rows)
        mask = batch["attention_mask"].bool()
        return batch | {
            "attention_mask": (mask[:, None, :] & mask[:, :, None] | torch.eye(mask.shape[1]).bool())[:, None]
        }

    assert "attention_mask" in assert_step_matches(llama(), collator=with_square_mask).plan["regroup"].reason


def test_a_model_that_rebuilds_itself_for_short_inputs_is_put_back():
    model = tiny_model("big_bird", block_size=2, num_random_blocks=1)
    before = [type(module) for module in model.modules()]
    assert probe(model).no_splitting
    assert [type(module) for module in model.modules()] == before


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(make_rows() * 2 + make_rows()[:3])


class Events(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_substep_end(self, args, state, control, **kwargs):
        self.seen.append(("substep", state.global_step, state.num_input_tokens_seen))

    def on_step_end(self, args, state, control, lr_scheduler, **kwargs):
        self.seen.append((state.global_step, state.epoch, state.num_input_tokens_seen, lr_scheduler.get_last_lr()))


@pytest.mark.parametrize("data", [list(Stream()), Stream()], ids=["list", "stream"])
def test_steps_schedules_callbacks_and_token_counts_are_stocks(data):
    ours, stock = llama(), llama()
    args = partial(
        arguments,
        2,
        3,
        max_steps=6,
        lr_scheduler_type="linear",
        include_num_input_tokens_seen="all",
        accelerator_config={"dispatch_batches": False},
    )
    events = Events(), Events()
    lean = train(ours, data, args=args(), callbacks=[events[0]])
    theirs = train(stock, data, Trainer, args(), callbacks=[events[1]])
    assert events[0].seen == events[1].seen and lean.state.total_flos == theirs.state.total_flos
    assert_same(weights(ours), weights(stock))


def test_the_probe_keeps_only_a_sample_of_a_wide_vocabulary():
    model = llama(vocab_size=20_000)
    kept = assert_step_matches(model)._lean_run.known._probe.reference
    assert kept.untyped_storage().nbytes() < kept.shape[:-1].numel() * 20_000 * kept.itemsize / 5


@pytest.mark.parametrize("shape", [(1, 16), (4, 4)])
def test_the_default_pack_needs_no_more_memory_than_stocks_batch(shape):
    peaks, model = [], with_lora(llama(num_hidden_layers=4, vocab_size=2000))
    for options in ({}, {"kind": Trainer}):
        trainer = make_trainer(copy.deepcopy(model), make_rows(range(100, 116)), args=arguments(*shape), **options)
        with Allocations() as made:
            trainer.train()
        peaks.append(made.peak)
        if not options:  # the room that the logits leave is used
            assert max(trainer.plan.counts.pack_limits) > 115 * shape[0]
    assert peaks[0] <= peaks[1]


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_packing_on_a_gpu(implementation):
    model = with_lora(llama(attn_implementation=implementation)).cuda()
    expected = reference(model, collate(make_rows()))[1]
    trainer = train(model, args=arguments(use_cpu=False))
    assert_same(trainer.kept.gradients, expected, 1e-4)
    assert trainer.plan.counts.packed


def test_a_model_that_skips_the_pad_token_when_it_counts_positions_is_not_packed_with_one_inside():
    model, rows = tiny_model("roberta"), make_rows()
    for row in rows:
        row["input_ids"][2] = model.config.pad_token_id
    trainer = assert_step_matches(model, rows, collator_for(model), 1e-4)
    assert trainer.plan.counts.grouped
