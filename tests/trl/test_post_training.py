"""The ready-made classes against TRL's own trainers: weights, logged metrics, evaluation and resuming."""

import importlib
import itertools
import math
import re

import datasets
import pytest
import torch
import transformers
import trl
from peft import LoraConfig

import lean_trainer

from ..checks.test_foreign_code import our_warnings
from ..helpers import (
    CHECKPOINTING,
    ROOT,
    ForgetEarlierSteps,
    arguments,
    assert_same,
    in_a_check,
    llama,
    positions,
    shared_rows,
    train,
    wake_adapters,
    weights,
    with_lora,
)
from ..memory.test_planner import Fault
from ..zoo import tiny_config, tiny_model
from .test_sft import PAIRS, VOCAB, sft, tokenizer  # noqa: F401

PROMPT = "Say red Say tall Say old "
PREFERENCES = [{"prompt": PROMPT + q, "chosen": a, "rejected": "No. " * (1 + len(q) % 4)} for q, a in PAIRS]
UNPAIRED = [{"prompt": PROMPT + q, "completion": a, "label": len(a) % 2 == 0} for q, a in PAIRS]
PROMPTS = [{"prompt": PROMPT + question} for question, _ in PAIRS]
GENERATING = {"num_generations": 4, "max_completion_length": 6}
DATA = {
    "DPO": PREFERENCES,
    "KTO": UNPAIRED,
    "Reward": PREFERENCES,
    "GRPO": PROMPTS,
    "RLOO": PROMPTS,
    "Distillation": PROMPTS,
}
OPTIONS = {"GRPO": GENERATING, "RLOO": GENERATING, "Distillation": {"max_completion_length": 6}}


def variety(completion_ids, **kwargs):
    return [float(sum(ids) % 7) for ids in completion_ids]


def build(name, is_lean, tokenizer, model=None, lora=True, rows=None, shape=(4, 2), lean=None, **options):  # noqa: F811
    options = {
        "max_steps": 2,
        "bf16": False,
        "remove_unused_columns": name not in OPTIONS,
        **OPTIONS.get(name, {}),
        **options,
    }
    args, data = (
        arguments(*shape, getattr(trl, f"{name}Config"), **options),
        datasets.Dataset.from_list(rows or DATA[name]),
    )
    torch.manual_seed(0)
    if name == "Reward":
        model = transformers.AutoModelForSequenceClassification.from_config(
            tiny_config("llama", vocab_size=VOCAB, num_labels=1)
        )
    model = model or llama(vocab_size=VOCAB)
    extra = {"peft_config": LoraConfig(r=4, target_modules="all-linear")} if lora else {}
    if not lora and name != "Reward":  # so that TRL can load its reference model
        model.save_pretrained("base")
        model = "base"
    extra |= {"reward_funcs": variety} if name in ("GRPO", "RLOO") else {}
    extra |= {"teacher_model": llama(vocab_size=VOCAB, seed=5)} if name == "Distillation" else {}
    extra |= {"lean": lean} if is_lean else {}
    kind = getattr(lean_trainer, f"Lean{name}Trainer") if is_lean else getattr(trl, f"{name}Trainer")
    return kind(model, args=args, train_dataset=data, eval_dataset=data, processing_class=tokenizer, **extra)


def run(trainer, resume=None):
    wake_adapters(trainer.model)
    before = weights(trainer.model)
    torch.manual_seed(0)
    with positions(trainer.model) as trainer.seen, our_warnings() as trainer.warned:
        trainer.train(resume)
    return {name: value - before[name] for name, value in weights(trainer.model).items()}


def assert_like_stock(name, tokenizer, model=lambda: None, **options):  # noqa: F811
    ours, stock = (build(name, is_lean, tokenizer, model(), **options) for is_lean in (True, False))
    assert_same(run(ours), run(stock), 2e-4)
    for got, expected in zip(ours.state.log_history, stock.state.log_history, strict=True):
        keys = [key for key in expected if not re.search("time|second|duration|flos", key)]
        assert {key: got[key] for key in keys} == pytest.approx(
            {key: expected[key] for key in keys}, rel=1e-3, abs=2e-5, nan_ok=True
        )
    assert sum(ours.seen) < sum(stock.seen) and not ours.warned
    return ours


@pytest.mark.parametrize("name", DATA)
def test_weights_metrics_evaluation_resuming_verify_and_the_table_in_the_docs(name, tokenizer):  # noqa: F811
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 1}
    ours = assert_like_stock(name, tokenizer, **options, lean={"offload": "disk"})
    resumed = [build(name, is_lean, tokenizer) for is_lean in (True, False)]
    assert resumed[0].verify().ok
    assert_same(*(run(trainer, "out/checkpoint-1") for trainer in resumed), 2e-4)
    assert_documented(f"Lean{name}Trainer", ours.plan)


def assert_documented(trainer, plan):
    lines = (ROOT / "docs/trainers.md").read_text().splitlines()
    heading, row = (
        [cell.strip(" `") for cell in next(line for line in lines if line.startswith(start)).split("|")[2:-1]]
        for start in ("| Trainer |", f"| `{trainer}` |")
    )
    assert dict(zip(heading, row, strict=True)) == {name: "yes" if plan[name].enabled else "no" for name in heading}


LOSS_TYPES = [
    "sigmoid",
    "hinge",
    "ipo",
    "exo_pair",
    "nca_pair",
    "robust",
    "bco_pair",
    "sppo_hard",
    "aot",
    "apo_zero",
    "apo_down",
    "discopop",
    "sft",
]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DPO", {"loss_type": LOSS_TYPES, "label_smoothing": 0.1, "loss_weights": [0.03] * len(LOSS_TYPES)}),
        ("DPO", {"precompute_ref_log_probs": True, "ld_alpha": 0.5}),
        ("DPO", {"lora": False, "use_weighting": True}),
        ("GRPO", {"beta": 0.1, "temperature": 0.7}),
        ("GRPO", {"beta": 0.1, "lora": False, "num_iterations": 2}),
    ],
    ids=["loss types", "precomputed", "reference model", "kl", "kl with a reference model"],
)
def test_options(name, options, tokenizer):  # noqa: F811
    plan = assert_like_stock(name, tokenizer, **options).plan
    assert ("for ref_model" in plan["unpad"].reason) == (options.get("lora") is False)


def test_dpo_with_a_router_loss(tokenizer):  # noqa: F811
    model = lambda: tiny_model("mixtral", vocab_size=VOCAB, num_hidden_layers=2, router_aux_loss_coef=0.5)  # noqa: E731
    assert "aux_loss" in assert_like_stock("DPO", tokenizer, model).state.log_history[0]


@pytest.mark.parametrize("precompute", [False, True])
@pytest.mark.parametrize("emulated", [False, True])
def test_a_fresh_adapter_in_bf16_gives_ln_2_and_rewards_of_zero(tokenizer, monkeypatch, precompute, emulated):  # noqa: F811
    monkeypatch.setattr("lean_trainer.ops.matmul._cpu_emulates", lambda dtype: emulated and dtype.itemsize == 2)
    # TRL caches the reference's log-probabilities by data and weights, which all the cases have in common.
    monkeypatch.setattr("datasets.fingerprint._TEMP_DIR_FOR_TEMP_CACHE_FILES", None)
    model = llama(vocab_size=VOCAB, hidden_size=128, intermediate_size=256).bfloat16()
    trainer = build("DPO", True, tokenizer, model, bf16=True, max_steps=1, precompute_ref_log_probs=precompute)
    trainer.train()
    log = trainer.state.log_history[0]
    assert log["loss"] == pytest.approx(math.log(2)) and log["rewards/chosen"] == log["rewards/rejected"] == 0
    assert len(trainer.plan.counts.lora_layers) == 14
    assert re.match(r"\d+ calls of the fused loss scored", trainer.plan["fused_loss"].reason)


def long_prompts(tokenizer, tokens):  # noqa: F811
    return [
        {"prompt": tokenizer.decode(tokenizer(f"{word} it is. " * tokens).input_ids[:tokens])}
        for word in ("red", "old")
    ]


def test_grpo_scores_a_prompts_generations_on_one_copy_of_it(tokenizer):  # noqa: F811
    options = {"num_generations": 8, "max_completion_length": 50, "generation_kwargs": {"min_new_tokens": 50}}
    model, rows = llama(vocab_size=VOCAB, max_position_embeddings=1024), long_prompts(tokenizer, 500)
    trainer = build("GRPO", True, tokenizer, model, rows=rows, shape=(8, 1), max_steps=1, beta=0.1, **options)
    trainer.train()
    stock, _, computed, _ = (
        int(each.replace(",", "")) for each in re.findall(r"\d[\d,]+", trainer.plan["share_prefixes"].reason)
    )
    assert stock >= 2 * 8 * 545 and computed <= 0.25 * stock


def test_a_budget_on_grpo_keeps_the_checkpointing_and_says_what_it_cannot_promise(tokenizer):  # noqa: F811
    model, rows = llama(vocab_size=VOCAB, max_position_embeddings=1024), long_prompts(tokenizer, 800)
    trainer = build(
        "GRPO", True, tokenizer, model, rows=rows, shape=(4, 1), max_steps=1, lean={"memory_budget": "20GB"}
    )
    trainer.train()
    assert len(trainer.plan.counts.checkpointed_layers) == 2
    assert "not guaranteed" in trainer.plan["memory_budget"].reason
    assert trainer._lean_run.planner.attempt.shape.longest > 800


def test_the_table_in_the_docs_for_supervised_training(tokenizer):  # noqa: F811
    lean, lora = {"offload": "disk"}, LoraConfig(target_modules="all-linear")
    trainer = train(with_lora(llama()), shared_rows(), args=arguments(checkpointing={}), lean=lean)
    assert_documented("LeanTrainer", trainer.plan)
    rows = [{"prompt": PROMPT + question, "completion": answer} for question, answer in PAIRS]
    (trainer := sft(lean_trainer.LeanSFTTrainer, tokenizer, rows, peft_config=lora, lean=lean)).train()
    assert_documented("LeanSFTTrainer", trainer.plan)


@pytest.mark.parametrize("place", ["first forward", "later backward"])
@pytest.mark.parametrize("name", DATA)
def test_an_out_of_memory_error_ends_in_the_weights_and_metrics_of_an_undisturbed_run(name, place, tokenizer):  # noqa: F811
    """A trainer that generates has its first forward there."""
    calm, disturbed = (build(name, True, tokenizer, max_steps=1) for _ in range(2))
    if place == "first forward":
        fault = Fault({1})
        disturbed.model.get_input_embeddings().register_forward_pre_hook(lambda *_: None if in_a_check() else fault())
    else:
        next(each for each in disturbed.model.parameters() if each.requires_grad).register_hook(fault := Fault({2}))
    assert_same(run(disturbed), run(calm), 1e-4)
    assert fault.count > 2 and len(disturbed.warned) <= 1
    got, expected = (each.state.log_history[0] for each in (disturbed, calm))
    keys = [key for key in expected if not re.search("time|second|duration|memory", key)]
    assert {key: got[key] for key in keys} == pytest.approx({key: expected[key] for key in keys}, abs=1e-5, nan_ok=True)


def test_verify_says_where_sft_trainer_is_wrong(tokenizer):  # noqa: F811
    model = tiny_model("gemma4_text", vocab_size=VOCAB, vocab_size_per_layer_input=VOCAB)
    model.accepts_loss_kwargs = False  # as its multimodal class declares
    rows = [{"prompt": PROMPT + question, "completion": answer} for question, answer in PAIRS]
    args = arguments(2, 4, trl.SFTConfig, bf16=False)
    trainer = lean_trainer.LeanSFTTrainer(
        model, args, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    result = trainer.verify()
    assert result.ok and result.gradient_error < 1e-4 and "SFTTrainer differs" in result.notes[0]


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_grpo_prefills_each_prompt_once_and_shares_prompts_of_mixed_lengths(model_type, tokenizer):  # noqa: F811
    """The same seed draws the same completions as under TRL, so the weights can be compared."""
    system = long_prompts(tokenizer, 120)[0]["prompt"]
    rows = [{"prompt": system + " tall" * count} for count in (1, 2, 3, 4)]
    model = lambda: tiny_model(model_type, vocab_size=VOCAB, max_position_embeddings=1024)  # noqa: E731
    ours = assert_like_stock("GRPO", tokenizer, model, rows=rows, shape=(16, 1), max_steps=1)
    prefill = [120, 4 * 4] if model_type == "llama" else [4 * 124]  # a mixer would read padding in the middle
    assert ours.seen[: len(prefill)] == prefill and ours.seen[-1] <= 120 + 10 + 16 * 6
    assert ours.plan.counts.prefills_saved == 16 * 124 - sum(prefill)


@pytest.mark.parametrize("lora", [True, False])
def test_dpo_in_bf16_starts_with_rewards_of_exactly_zero(lora, tokenizer):  # noqa: F811
    trainer = build("DPO", True, tokenizer, lora=lora, bf16=True, max_steps=1)
    trainer.train()
    assert [trainer.state.log_history[0][f"rewards/{name}"] for name in ("chosen", "rejected")] == [0, 0]


def test_verify_passes_under_rloo_in_bf16(tokenizer):  # noqa: F811
    trainer = build("RLOO", True, tokenizer, llama(vocab_size=VOCAB).bfloat16(), bf16=True)
    wake_adapters(trainer.model)
    assert trainer.verify().ok


LONG = PROMPT * 12


@pytest.mark.parametrize(
    ("name", "lora"), [("DPO", True), ("DPO", False), ("KTO", True), ("GRPO", True), ("RLOO", True)]
)
def test_a_prompt_is_computed_once_for_each_pass_of_a_step(name, lora, tokenizer):  # noqa: F811
    rows, length = [{**row, "prompt": LONG + row["prompt"]} for row in DATA[name]], len(tokenizer(LONG).input_ids)
    shape = (2, 4) if name == "KTO" else (1, 8)
    ours = assert_like_stock(name, tokenizer, rows=rows, shape=shape, lora=lora, beta=0.1, checkpointing={})
    passes = 1 + lora + (name in OPTIONS) + (name in ("KTO", "RLOO"))  # with the reference, prefill and scoring
    assert sum(count >= length for count in ours.seen) <= 2 * passes
    check = ours.verify()
    assert check.ok and check.lean.positions < check.stock.positions / 3


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_generation_computes_no_row_that_has_finished(model_type, tokenizer):  # noqa: F811
    def model():
        return tiny_model(model_type, vocab_size=VOCAB)

    stops = [tokenizer.eos_token_id, *range(0, VOCAB, 6)]
    options = {"max_completion_length": 12, "generation_kwargs": {"eos_token_id": stops}}
    ours = assert_like_stock("GRPO", tokenizer, model, **options)
    assert ours.plan.counts.finished_positions > 0.3 * 2 * 8 * 12


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "prompt_tokens", "share"), [((8, 8), 60, 0.34), ((1, 16), 250, 0.27)])
def test_a_steady_step_of_grpo_computes_little_more_than_its_distinct_tokens(shape, prompt_tokens, share, tokenizer):  # noqa: F811
    """The completions end at random, after about 40 of at most 128 tokens."""
    words = tokenizer(LONG * 20).input_ids[: prompt_tokens - 4]
    rows = [{"prompt": f"{index} {tokenizer.decode(words)}"} for index in range(16)]
    stops = [tokenizer.eos_token_id, *range(30, VOCAB, 30)]
    options = {"num_generations": 8, "max_completion_length": 128, "generation_kwargs": {"eos_token_id": stops}}
    seen, updates = [], []
    for is_lean in (False, True):
        model = llama(vocab_size=VOCAB, max_position_embeddings=512)
        trainer = build("GRPO", is_lean, tokenizer, model, rows=rows, shape=shape, **options)
        with positions(trainer.model) as last_step:
            trainer.add_callback(ForgetEarlierSteps(last_step))
            updates.append(run(trainer))
        seen.append(sum(last_step))
    assert_same(updates[1], updates[0], 2e-4)
    count, logged = math.prod(shape), trainer.state.log_history[-2]
    distinct = count // 8 * len(tokenizer(rows[0]["prompt"]).input_ids) + count * logged["completions/mean_length"]
    assert seen[1] <= share * seen[0] and seen[1] <= 1.2 * 2 * distinct


@pytest.mark.parametrize(
    ("name", "shape", "options", "skips"),
    [
        ("GRPO", (1, 8), {}, True),
        ("GRPO", (8, 1), {"max_completion_length": 30}, True),
        ("RLOO", (2, 4), {"beta": 0.0}, True),
        ("GRPO", (1, 8), {"beta": 0.1}, False),
        ("GRPO", (1, 8), {"entropy_coef": 0.1}, False),
    ],
)
def test_a_completion_without_advantage_has_no_backward(name, shape, options, skips, tokenizer, monkeypatch):  # noqa: F811
    def every_other_prompt(completion_ids, **kwargs):
        return [0.0] * 4 + variety_of(completion_ids[4:])

    variety_of = variety
    monkeypatch.setitem(globals(), "variety", every_other_prompt)
    rows = [{"prompt": LONG + row["prompt"]} for row in PROMPTS] if shape[0] < 8 else None
    ours = assert_like_stock(name, tokenizer, shape=shape, rows=rows, **options)
    assert bool(ours.plan.counts.positions_without_backward) == skips


def test_a_step_without_any_advantage_still_gives_the_optimizer_its_zeros(tokenizer, monkeypatch):  # noqa: F811
    def only_at_first(completion_ids, trainer_state, **kwargs):
        return [each * (not trainer_state.global_step) for each in variety_of(completion_ids)]

    variety_of = variety
    monkeypatch.setitem(globals(), "variety", only_at_first)
    assert_like_stock("GRPO", tokenizer, shape=(1, 8), optim="sgd", optim_args="momentum=0.9")


@pytest.mark.parametrize("name", ["ORPO", "CPO"])
def test_trainers_that_log_the_mean_of_their_logits_count_the_real_tokens(name, tokenizer):  # noqa: F811
    module = importlib.import_module(f"trl.experimental.{name.lower()}")
    kind, config = getattr(module, f"{name}Trainer"), getattr(module, f"{name}Config")
    rows = datasets.Dataset.from_list([{**row, "prompt": LONG * 2 + row["prompt"]} for row in PREFERENCES])
    ours, stock = (
        each(
            with_lora(llama(vocab_size=VOCAB)),
            args=arguments(4, 2, config, bf16=False, max_steps=3),
            train_dataset=rows,
            processing_class=tokenizer,
        )
        for each in (type("Ours", (lean_trainer.LeanMixin, kind), {}), kind)
    )
    means = []
    for batch in itertools.islice(stock.get_train_dataloader(), 2):
        logits = wake_adapters(stock.model)(batch["chosen_input_ids"], batch["chosen_attention_mask"]).logits
        width = max(batch[f"{side}_input_ids"].shape[1] for side in ("chosen", "rejected")) - (name == "ORPO")
        means.append(logits[:, :width][batch["chosen_attention_mask"][:, :width] == 1].mean().item())
    assert_same(run(ours), run(stock), 2e-4)
    assert ours.state.log_history[0]["logits/chosen"] == pytest.approx(sum(means) / 2, abs=1e-6)
    assert sum(ours.seen[-3:]) < 0.18 * sum(stock.seen[-2:]) and not ours.warned


@pytest.mark.parametrize("name", ["DPO", "GRPO"])
def test_trls_default_checkpointing_recomputes_nothing_that_fits_within_its_peak(name, tokenizer):  # noqa: F811
    ours = assert_like_stock(name, tokenizer, lambda: llama(vocab_size=8000), max_steps=1)
    assert getattr(ours.args, CHECKPOINTING) and not ours.plan.counts.checkpointed_layers


def test_continuous_batching_gives_trls_update_with_the_fused_loss(tokenizer):  # noqa: F811
    batching = {"num_blocks": 16, "max_batch_tokens": 128, "seed": 0}
    options = {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": batching}
    ours = assert_like_stock("GRPO", tokenizer, **options)
    assert ours.plan["fused_loss"].enabled and "GRPOTrainer has a loss of its own" in ours.plan["regroup"].reason
