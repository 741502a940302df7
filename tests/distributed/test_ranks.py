"""Two real processes in each mode, against one stock process that takes the whole window as its batch."""

import importlib.util
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer

from lean_trainer import LeanTrainer

from ..helpers import (
    arguments,
    assert_same,
    collate,
    distinct,
    llama,
    losses,
    make_rows,
    make_trainer,
    reference,
    shared_rows,
    train,
    weights,
    with_lora,
)
from . import ranks
from .launch import as_ranks, pytest_on_ranks, succeed

needs_deepspeed = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="deepspeed is not installed")


def launch(mode, folder, count=2):
    succeed(as_ranks(["-m", "tests.distributed.ranks", mode, folder], count), folder)
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(count)]


def assert_like_one_process(got, trainer):
    start = weights(trainer.model)
    trainer.train()
    assert_same(
        *({name: end[name] - start[name] for name in start} for end in (got["weights"], weights(trainer.model))), 1e-4
    )
    assert got["losses"] == pytest.approx(losses(trainer), rel=1e-5)


class StockDense(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return ranks.dense_loss(model, inputs) * 2  # stock does not divide a custom loss by the accumulation


@pytest.mark.parametrize(
    "mode",
    [
        "ddp",
        pytest.param("fsdp", marks=pytest.mark.slow),
        *(pytest.param(each, marks=[needs_deepspeed, pytest.mark.slow]) for each in ("zero2", "zero3")),
    ],
)
def test_two_ranks_reach_the_weights_of_one_stock_process(mode, tmp_path):
    results, other = launch(mode, tmp_path)
    args = arguments(8, 1, **ranks.TRAINING)
    for name, build in ranks.MODELS.items():
        stock, got = make_trainer(build(), ranks.ROWS, Trainer, args), results[name]
        stock.model_accepts_loss_kwargs = False
        assert_like_one_process(got, stock)
        assert got["eval"] == pytest.approx(reference(stock.model, collate(ranks.EVALUATION))[0], rel=1e-5)
        assert got["plan"] == other[name]["plan"] and got["plan"]["regroup"]
        assert got["plan"]["fused_loss"] == ((mode, name) != ("zero3", "lora on the head"))
        assert got["plan"]["fused_lora"] == ("lora" in name)
    assert results["tied"]["plan"]["offload"]
    for name in ("tied", "lora"):
        assert_same(results[f"{name}, resumed"]["weights"], results[name]["weights"], 1e-6)
    assert_like_one_process(
        results["custom"], make_trainer(ranks.MODELS["softcap"](), make_rows([12] * 24), StockDense, args)
    )
    stock = make_trainer(ranks.MODELS["lora"](), shared_rows() * 3, Trainer, args)
    assert_like_one_process(results["shared"], stock)
    assert results["shared"]["plan"]["share_prefixes"] and results["shared"]["verified"] and other["shared"]["verified"]
    ids, merged = torch.arange(30)[None], AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids).logits, stock.model(ids).logits, rtol=1e-4, atol=1e-4)
    if mode != "zero2":
        from trl import DPOTrainer

        assert_like_one_process(
            results["dpo"], ranks.dpo_trainer(DPOTrainer, partial(arguments, 8, 1, **ranks.TRAINING))
        )
        assert all(results["dpo"]["plan"][name] for name in ("unpad", "share_prefixes"))
        assert bool(results["dpo"]["kept"]) == (mode == "ddp")
    assert not results["penalty"]["unpad"] and (mode != "fsdp" or results["switched"]["checkpointing"])
    if "bf16" in results:
        assert all(map(torch.equal, results["bf16"]["weights"].values(), other["bf16"]["weights"].values()))
        norms = torch.cat([each for name, each in results["bf16"]["weights"].items() if "norm" in name])
        assert results["bf16"]["plan"]["half_precision"] and not torch.equal(norms, norms.new_ones(len(norms)))
    if mode == "ddp":
        check_what_needs_only_one_mode(results)
        for name, rows in ranks.UNEVEN.items():
            assert slowest([results["even"][name], other["even"][name]], rows) <= 1.1 * distinct(rows) / 2


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize("names", [["sharding"], ["streaming", "loading", "oldest", "sequences"]], ids="-".join)
def test_sharding_streaming_and_parallelism_on_two_ranks(names, tmp_path):
    """Sequence parallelism comes last, as DeepSpeed leaves its groups in place."""
    pytest_on_ranks(2, [f"tests/distributed/on_{name}.py" for name in names], tmp_path)


@pytest.mark.slow
def test_tensor_parallelism_with_fsdp_on_four_ranks(tmp_path):
    pytest_on_ranks(4, ["tests/distributed/on_loading.py"], tmp_path)


def slowest(outcomes, rows):
    """The most positions that a rank has computed. Each must have the gradient of one process."""
    expected = reference(ranks.long_llama(), collate(rows))[1]
    for gradients, _ in outcomes:
        assert_same(gradients, expected, 1e-4)
    return max(positions for _, positions in outcomes)


@pytest.mark.slow
def test_three_ranks_share_uneven_work(tmp_path):
    outcomes, rows = launch("three", tmp_path, 3), ranks.UNEVEN["uneven rows"]
    assert slowest([each["uneven rows"] for each in outcomes], rows) <= 1.1 * distinct(rows) / 3
    assert slowest([each["two rows"] for each in outcomes], rows[:2]) <= 200
    dealt, own = (
        slowest([each[name] for each in outcomes], ranks.UNEVEN["four prompts"])
        for name in ("four prompts", "as dealt")
    )
    assert dealt < 700 and own > 4 * 300


def test_a_process_that_sees_two_cards_gets_every_saving_and_trainers_global_batch():
    trainers = []
    for kind in (LeanTrainer, Trainer):
        args = arguments(2, 2, max_steps=2)
        args._n_gpu = 2  # without GPUs, nn.DataParallel calls the model as it is
        trainers.append(make_trainer(with_lora(llama()), make_rows() + shared_rows(), kind, args))
    ours = trainers[0]
    ours.train()
    assert ours.args.train_batch_size == trainers[1].args.train_batch_size == 4
    assert_like_one_process(
        {"weights": weights(ours.model), "losses": losses(ours)},
        make_trainer(with_lora(llama()), make_rows() + shared_rows(), Trainer, arguments(4, 2, max_steps=2)),
    )
    assert all(ours.plan[name].enabled for name in ("fused_loss", "regroup", "fused_lora"))
    assert "torchrun --nproc_per_node 2" in ours.plan["balance_ranks"].reason


def test_trl_refuses_two_cards_in_one_process_and_its_lean_trainer_takes_them():
    from trl import SFTConfig

    from lean_trainer import LeanSFTTrainer

    args = arguments(2, 2, SFTConfig, bf16=False)
    args._n_gpu = 2
    (trainer := ranks.sft_trainer(LeanSFTTrainer, args)).train()
    assert_same(weights(trainer.model), weights(train(llama(), ranks.ROWS, Trainer, arguments(8, 1)).model), 1e-5)


def check_what_needs_only_one_mode(results):
    from trl import SFTConfig, SFTTrainer

    assert results["averagings"][0] == 1 < results["averagings"][1] and results["verified first"] < 1e-5
    assert_same(results["static graph"]["weights"], results["untied"]["weights"], 1e-6)
    late = ranks.with_term(ranks.TERMS["halved"], 1)()
    stock = make_trainer(late, make_rows([12] * 24), Trainer, arguments(2, 4, **ranks.TRAINING))
    stock.add_callback(ranks.EveryStep())
    assert_like_one_process(results["late term"], stock)
    halves = [reference(llama(), collate([ranks.ROWS[at + 2 * rank] for at in (0, 1, 4, 5)]))[1] for rank in (0, 1)]
    assert_same(results["unaveraged"], {name: (halves[0][name] + halves[1][name]) / 2 for name in halves[0]})
    stock = ranks.sft_trainer(SFTTrainer, arguments(8, 1, SFTConfig, bf16=False, **ranks.TRAINING))
    assert_like_one_process(results["sft"], stock)
    for key in ("entropy", "mean_token_accuracy", "num_tokens"):
        assert results["sft"]["log"][key] == pytest.approx(stock.state.log_history[1][key], rel=1e-5)


@pytest.mark.parametrize("kind", ["DataParallel", "DeepSpeed's tensor", "context", "sequence"])
def test_other_kinds_of_parallelism_fall_back_and_say_so(kind):
    trainers = [
        make_trainer(with_lora(llama()), kind=each, args=arguments(average_tokens_across_devices=False))
        for each in (LeanTrainer, Trainer)
    ]
    for trainer in trainers:
        if kind == "DataParallel":  # without GPUs it wraps the model and calls it as it is
            trainer.args._n_gpu = 2
        else:
            setattr(trainer, f"get_{kind.split()[-1][0]}p_size", lambda: 2)
        trainer.train()
    assert_same(trainers[0].kept.gradients, trainers[1].kept.gradients, 0)
    for saving in ("fused_loss", "regroup", "fused_lora", "offload", "tile_mlp"):
        assert not trainers[0].plan[saving].enabled and kind in trainers[0].plan[saving].reason


@pytest.mark.parametrize("checkpointing", [None, {}])
@pytest.mark.slow
def test_torch_compile_matches_and_stops_recompiling(checkpointing):
    from torch._dynamo.utils import counters
    from transformers import TrainerCallback

    class Count(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            frames.append(counters["frames"]["total"])

    frames, options = [], {"torch_compile": True, "torch_compile_backend": "aot_eager", "checkpointing": checkpointing}
    torch._dynamo.reset()
    rows, model = make_rows([9 + index * 7 % 41 for index in range(80)]), with_lora(llama(num_hidden_layers=1))
    stock = train(with_lora(llama(num_hidden_layers=1)), rows, Trainer, arguments(max_steps=10))
    trainer = train(model, rows, args=arguments(max_steps=10, **options), callbacks=[Count()])
    assert_same(trainer.kept.gradients, stock.kept.gradients, 1e-4)
    assert trainer.plan["fused_loss"].enabled and trainer.plan["regroup"].enabled
    # After the first step, torch compiles once more: it treats the first pack of a single row as a special case.
    assert frames[0] > 0 and len(set(frames)) <= 2
