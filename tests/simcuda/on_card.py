"""Whole steps through the branches that a GPU takes. Every figure here is a count, and none is a measurement."""

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers import LlamaConfig, Trainer

from lean_trainer import LeanTrainer, estimate_memory
from lean_trainer.command.__main__ import main
from lean_trainer.layers.fused import find_norms, fused_norms
from lean_trainer.ops import varlen
from lean_trainer.ops.tensors import rounds_like_half
from lean_trainer.planning import policy as pack_size
from lean_trainer.saving import Counts
from lean_trainer.sequence.decoding import UnfinishedRows

from ..helpers import (
    arguments,
    assert_same,
    collate,
    llama,
    make_rows,
    make_trainer,
    reference,
    shared_rows,
    with_lora,
)
from ..runner.test_mixers import behind_one_prompt
from ..runner.test_unpad import PerSequence
from ..test_scripts import logged_losses
from ..zoo import tiny_model
from . import simcuda
from .steps import GROUPED, HALF, KERNEL, TOLERANCE, assert_matches, loaded, not_on_sm_90, only_on, run


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(("method", "checkpointing"), [("lora", None), ("full", {})])
@pytest.mark.parametrize("rows", [make_rows, shared_rows])
def test_a_step_matches_with_one_attention_call_a_layer(dtype, method, checkpointing, rows):
    trainer = assert_matches(llama(**GROUPED), rows(), dtype, lora=method == "lora", checkpointing=checkpointing)
    assert trainer.counts.attention == {KERNEL[dtype]: 2 if checkpointing is None else 4}
    assert trainer.plan["share_prefixes"].enabled == (rows is shared_rows)
    assert "call a layer" in trainer.plan["regroup"].reason


@pytest.mark.parametrize("rows", [make_rows, shared_rows])
def test_a_sliding_window_goes_only_to_the_kernel_whose_backward_honours_it(rows):
    trainer = assert_matches(tiny_model("mistral", sliding_window=5, num_hidden_layers=2, **GROUPED), rows(), HALF)
    assert set(trainer.counts.attention) == {"flash varlen" if simcuda.SM >= 80 else "efficient"}


@pytest.mark.parametrize("lengths", [[30], [12] * 4])
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_one_sequence_and_equal_lengths_get_the_kernel_too(lengths, dtype):
    trainer = run(with_lora(loaded(llama(**GROUPED))), make_rows(lengths), dtype, (len(lengths), 1))
    assert set(trainer.counts.attention) == {KERNEL[dtype]}


@not_on_sm_90
@pytest.mark.parametrize(("dtype", "window"), [(torch.float32, None), (HALF, None), (HALF, 50)])
def test_a_prefix_is_kept_from_one_micro_batch_to_the_next(dtype, window):
    rows = behind_one_prompt(8, 150)
    built = tiny_model("mistral", sliding_window=window, num_hidden_layers=2, max_position_embeddings=512, **GROUPED)
    ours, stock = (
        run(with_lora(loaded(built)), rows, dtype, (1, 8), kind)
        for kind in (type("Ours", (PerSequence, LeanTrainer), {}), PerSequence)
    )
    assert_same(ours.kept.gradients, stock.kept.gradients, TOLERANCE[dtype])
    assert ours.plan.counts.kept_positions >= 7 * 150


@only_on(80)
def test_finished_rows_leave_a_generation_in_a_few_steps():
    model, counts, sizes = loaded(llama()), Counts(), []
    ids, stops = torch.arange(10, 58).view(16, 3).cuda(), list(range(0, 100, 9))
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 50, "eos_token_id": stops, "do_sample": False}
    expected = model.generate(ids, **options)
    model.model.norm.register_forward_hook(lambda _, args, output: sizes.append(len(output)))
    model.forward = UnfinishedRows(model.forward, stops, lambda: True, counts)
    assert torch.equal(model.generate(ids, **options), expected)
    assert 1 < len(set(sizes)) <= 4 and counts.finished_positions == sum(16 - each for each in sizes)


@not_on_sm_90
def test_a_custom_loss_is_unpadded_with_the_kernel():
    ours, stock = (
        run(with_lora(loaded(llama(**GROUPED))), shared_rows(), shape=(4, 2), kind=kind)
        for kind in (type("Ours", (PerSequence, LeanTrainer), {}), PerSequence)
    )
    assert_same(ours.kept.gradients, stock.kept.gradients, 1e-4)
    assert ours.counts.attention == {"efficient varlen": 4} and ours.plan["share_prefixes"].enabled


@not_on_sm_90
def test_a_kernel_that_disagrees_with_sdpa_is_not_used(monkeypatch):
    backward = varlen.compat.efficient_backward
    monkeypatch.setattr(varlen.compat, "efficient_backward", lambda *a, **k: [x * 1.1 for x in backward(*a, **k)[:3]])
    varlen._first_use_problem.cache_clear()
    trainer = assert_matches(llama(**GROUPED), shared_rows())
    varlen._first_use_problem.cache_clear()
    assert "away from SDPA" in trainer.plan["regroup"].reason and set(trainer.counts.attention) == {"efficient"}


def test_a_step_makes_fewer_launches_than_trainers_and_waits_once_more():
    def counts(kind, number=32, shape=None):
        model = with_lora(loaded(llama(num_hidden_layers=4, **GROUPED).to(HALF)))
        return run(model, make_rows(range(8, 8 + number)), HALF, shape or (number, 1), kind).counts

    ours, stock = counts(LeanTrainer), counts(Trainer)
    print(f"launches: {ours.kernels.total()} against {stock.kernels.total()}")
    assert ours.kernels.total() <= 0.8 * stock.kernels.total()
    assert ours.kernels == counts(LeanTrainer, 8).kernels
    assert ours.kernels["to device"] == 1
    assert [(name.split(":")[0], n) for name, n in ours.syncs.items() if "lean_trainer" in name] == [
        ("to host lean_trainer.ops.tensors", 1)
    ]
    assert ours.syncs.total() <= stock.syncs.total() + 1
    assert counts(LeanTrainer, 16, (1, 16)).attention.total() == 4  # sixteen micro-batches run as one pack


@not_on_sm_90
def test_gemmas_norm_uses_torchs_kernel():
    norm = tiny_model("gemma2").model.norm.to("cuda", HALF)
    x = torch.randn(50, 32).to("cuda", HALF).requires_grad_()
    launches, results = [], []
    for norms in (find_norms(norm), []):
        with fused_norms(norms):
            norm(x)
            simcuda.listen(True)
            results.append(dict(enumerate(torch.autograd.grad(norm(x), (x, norm.weight), x.detach().flip(0)))))
            launches.append(simcuda.kernels.copy())
    assert_same(*results, 0.01)
    assert launches[0]["rms_norm"] and launches[0].total() < 0.8 * launches[1].total()


@pytest.mark.skipif(simcuda.SM < 80, reason="TF32 came with sm_80")
def test_tf32_trains(request):
    request.addfinalizer(lambda: setattr(torch.backends, "fp32_precision", "none"))
    torch.backends.fp32_precision = "tf32"  # what tf32=True and torch_compile=True set
    assert rounds_like_half(torch.float32, torch.device("cuda"))
    assert_matches(llama(), make_rows())


@not_on_sm_90
def test_fp16_accumulation_trains(request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    assert_matches(llama(), make_rows(), torch.float16)


@not_on_sm_90
def test_layers_on_two_devices_with_a_sliding_window():
    model, rows = tiny_model("mistral", sliding_window=5, num_hidden_layers=3), shared_rows()
    expected = reference(model, collate(rows))[1]
    for index, layer in enumerate(model.cuda().model.layers):
        add_hook_to_module(layer, AlignDevicesHook("cpu" if index == 1 else "cuda:0", place_submodules=True))
    model.hf_device_map = {"model.layers.0": 0, "model.layers.1": 1}
    trainer = run(model, rows)
    assert_same({name: each.cpu() for name, each in trainer.kept.gradients.items()}, expected, 1e-4)
    assert not model.model.layers[1].mlp.up_proj.weight.is_cuda and trainer.plan["share_prefixes"].enabled


@only_on(80)
def test_a_peak_above_the_cards_size_tightens_the_plan_as_the_driver_may_have_spilled(monkeypatch):
    peaks = iter([0, 2 * simcuda.MEMORY])
    monkeypatch.setattr("lean_trainer.runner.planner.system.peak_bytes", lambda device: next(peaks, 1))
    with pytest.warns(UserWarning, match="above the device's 15.00 GiB"):
        trainer = run(loaded(llama()), make_rows())
    assert trainer._lean_run.planner.budget.room < simcuda.MEMORY / 4


def test_verify_runs_on_the_card():
    args = arguments(use_cpu=False, bf16=torch.bfloat16 == HALF, fp16=torch.float16 == HALF)
    result = make_trainer(with_lora(loaded(llama(**GROUPED).to(HALF))), shared_rows(), args=args).verify()
    assert result.ok and 0 < result.gradient_error < 0.05


def test_the_estimate_knows_the_card():
    config = llama(**GROUPED, max_position_embeddings=8192).config
    here, on_a100 = (
        estimate_memory(config, seq_len=8192, dtype=HALF, compute_capability=each) for each in (None, (8, 0))
    )
    assert here.lean == on_a100.lean
    assert (here.stock.activations > 20 * on_a100.stock.activations) == (simcuda.SM < 80)


@only_on(75)
def test_bf16_with_a_trained_head_keeps_the_fused_loss_on_a_card_without_bf16():
    assert_matches(llama(**GROUPED), shared_rows(), torch.bfloat16)


@only_on(80)
def test_trls_selective_log_softmax_keeps_the_logits_lazy_where_it_would_use_triton():
    from trl.trainer.utils import is_triton_available, selective_log_softmax

    def scored(score):
        def compute_loss(self, model, inputs, **kwargs):
            logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits[:, :-1]
            return -(score(logits, inputs["input_ids"][:, 1:]) * inputs["attention_mask"][:, 1:]).mean()

        return {"compute_loss": compute_loss}

    plain = scored(lambda logits, ids: logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0])
    stock = run(loaded(llama()), make_rows(), kind=type("Stock", (Trainer,), plain))
    ours = run(loaded(llama()), make_rows(), kind=type("Ours", (LeanTrainer,), scored(selective_log_softmax)))
    assert_same(ours.kept.gradients, stock.kept.gradients, 1e-4)
    assert is_triton_available() and ours.plan["fused_loss"].enabled


@only_on(80)
def test_a_large_model_gets_smaller_packs_and_the_estimate_says_how_large():
    large = LlamaConfig(hidden_size=4096, intermediate_size=14336, num_key_value_heads=8, num_hidden_layers=2)
    small = LlamaConfig(hidden_size=1024, intermediate_size=4096, num_attention_heads=8, num_hidden_layers=2)
    for config, method, tokens in (large, "lora", "1,536"), (large, "qlora", "4,096"), (small, "lora", "8,192"):
        text = " ".join(repr(estimate_memory(config, seq_len=512, method=method)).split())
        assert f"packs of up to {tokens} tokens" in text


@only_on(80)
@pytest.mark.parametrize(("shape", "packs"), [((1, 32), 4), ((32, 1), 1)])
def test_packs_grow_only_while_that_buys_time_and_never_cut_a_micro_batch(monkeypatch, shape, packs):
    monkeypatch.setattr(pack_size, "_WORK_ON_AN_A100", 1.0)
    model = with_lora(loaded(llama(max_position_embeddings=9000)))
    assert run(model, make_rows([127, 126] * 16), shape=shape).counts.forwards == packs


@not_on_sm_90
@pytest.mark.slow
def test_the_command_trains_and_verifies(small_model, monkeypatch, capsys, caplog):
    """QLoRA in fp16 on a T4, and LoRA in bf16 on an A100."""
    flags = ["--model", small_model, "--steps", "3", "--batch_size", "2", "--learning_rate", "0.02", "--verify"]
    main([*flags, *["--load_in_4bit"] * (simcuda.SM < 80), "--eval_fraction", "0.01", "--traceback"])
    output = capsys.readouterr().out + caplog.text
    losses = logged_losses(output)
    assert losses[-1] < losses[0] and "After:" in output
    assert "14 of 14 LoRA layers fused" in output and "call a layer" in output and "foreign" not in output
