import warnings

import datasets
import pytest
import torch
from peft import LoraConfig, PromptTuningConfig
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer, TrlParser

from lean_trainer import LeanConfig, LeanMixin, LeanSFTTrainer, NoSupervisedTokensError

from ..helpers import Allocations, arguments, assert_same, collate, llama, moved, wake_adapters, weights
from ..zoo import tiny_model

WORDS = ["red", "green", "tall", "old", "blue", "wide", "warm", "late"]
PAIRS = [
    (f"Say {word} " * (1 + index % 3), f"{word} it is. " * (1 + index * 5 % 7)) for index, word in enumerate(WORDS)
]
TEXT = [{"text": question + answer} for question, answer in PAIRS]
COMPLETIONS = [{"prompt": question, "completion": answer} for question, answer in PAIRS]
CHATS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in PAIRS]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}{{ m.content }}{{ eos_token }}"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}\n{% endfor %}"
)
VOCAB = 400


@pytest.fixture(scope="module")
def tokenizer():
    full = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    small = full.train_new_from_iterator([row["text"] for row in TEXT], VOCAB)
    small.chat_template = TEMPLATE
    return small


def sft(kind, tokenizer, rows=COMPLETIONS, model=None, stream=False, options=None, **kwargs):
    data = datasets.Dataset.from_list(rows)
    args = arguments(
        2, 2, SFTConfig, **{"max_steps": 2, "bf16": False, "remove_unused_columns": True, **(options or {})}
    )
    model = model or llama(vocab_size=VOCAB)
    trainer = kind(
        model, args, train_dataset=data.to_iterable_dataset() if stream else data, processing_class=tokenizer, **kwargs
    )
    wake_adapters(trainer.model)
    return trainer


def updates(trainer):
    before = weights(trainer.model)
    trainer.train()
    return {name: value - before[name] for name, value in weights(trainer.model).items()}


CASES = {
    "text": {"rows": TEXT},
    "completions": {},
    "chats": {"rows": CHATS},
    "assistant only": {"rows": CHATS, "options": {"assistant_only_loss": True}},
    "packing": {"options": {"packing": True, "max_length": 48}},
    "wrapped packing": {"options": {"packing": True, "packing_strategy": "wrapped", "max_length": 24}},
    "padding free": {"options": {"padding_free": True, "max_length": None}},
    "dft": {"options": {"loss_type": "dft"}},
    "smoothing": {"options": {"label_smoothing_factor": 0.1}},
    "stream": {"stream": True},
    "peft": {"peft_config": LoraConfig(r=4, target_modules="all-linear")},
}


@pytest.mark.parametrize("case", CASES)
def test_weights_match_and_the_savings_run(tokenizer, case):
    ours = sft(LeanSFTTrainer, tokenizer, **CASES[case], lean={"offload": "disk"})
    stock = sft(SFTTrainer, tokenizer, **CASES[case])
    assert_same(updates(ours), updates(stock), 1e-4)
    assert all(ours.plan[saving].enabled for saving in ("fused_loss", "regroup", "offload"))
    assert moved(ours) > 0
    for a, b in zip(ours.state.log_history[:2], stock.state.log_history[:2], strict=True):
        assert a["loss"] == pytest.approx(b["loss"], rel=1e-5) and a["num_tokens"] == b["num_tokens"]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("loss_type", ["nll", "dft"])
def test_logged_metrics_match_where_a_step_is_one_batch(tokenizer, fused, loss_type):
    class Mine(LeanMixin, SFTTrainer):
        pass

    llama(vocab_size=VOCAB).save_pretrained("base")
    options = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8, "gradient_accumulation_steps": 1}
    options |= {"max_steps": 4, "learning_rate": 1.0, "eval_strategy": "steps", "eval_steps": 2, "loss_type": loss_type}
    common = {"model": "base", "options": options, "eval_dataset": datasets.Dataset.from_list(COMPLETIONS)}
    ours = sft(Mine, tokenizer, **common, lean={"fused_loss": fused, "max_tokens_per_forward": 64})
    stock = sft(SFTTrainer, tokenizer, **common)
    assert_same(updates(ours), updates(stock), 1e-4)
    for a, b in zip(ours.state.log_history[:-1], stock.state.log_history[:-1], strict=True):
        keys = [key for key in b if "runtime" not in key and "second" not in key and "time" not in key]
        assert {key: a[key] for key in keys} == pytest.approx({key: b[key] for key in keys}, rel=1e-4)
    assert loss_type == "dft" or ours.state.log_history[-2]["eval_mean_token_accuracy"] > 0


def test_metrics_come_from_the_chunks(tokenizer):
    rows = [{"text": "red it is. " * 40}] * 4
    trainer = sft(LeanSFTTrainer, tokenizer, rows, lean={"loss_chunk_tokens": 8})
    with Allocations() as made:
        trainer.train()
    assert made.rows[VOCAB] <= 40 and trainer.state.log_history[0]["entropy"] > 0


def test_compute_metrics_gets_stocks_logits(tokenizer):
    def evaluate(kind):
        options = {"compute_metrics": lambda p: {"sum": p.predictions[p.label_ids >= 0].sum()}}
        trainer = sft(
            kind, tokenizer, preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1), **options
        )
        return trainer.evaluate(datasets.Dataset.from_list(COMPLETIONS))["eval_sum"]

    assert evaluate(LeanSFTTrainer) == evaluate(SFTTrainer)


def test_the_router_loss_keeps_its_meaning(tokenizer):
    options = {"router_aux_loss_coef": 0.5, "gradient_accumulation_steps": 1}
    ours, stock = (
        sft(kind, tokenizer, model=tiny_model("mixtral", vocab_size=VOCAB), options=options)
        for kind in (LeanSFTTrainer, SFTTrainer)
    )
    assert_same(updates(ours), updates(stock), 1e-4)
    assert ours.state.log_history[0]["aux_loss"] == pytest.approx(stock.state.log_history[0]["aux_loss"])


def test_activation_offloading_is_read_as_a_request_for_ours(tokenizer):
    ours = sft(LeanSFTTrainer, tokenizer, options={"activation_offloading": True, "gradient_checkpointing": False})
    assert_same(updates(ours), updates(sft(SFTTrainer, tokenizer)), 1e-4)
    assert moved(ours) > 0


@pytest.mark.parametrize("stream", [False, True])
def test_dropped_rows_are_reported(tokenizer, stream):
    rows = COMPLETIONS + [{"prompt": "Say red " * 30, "completion": "No."}] * 3
    with pytest.warns(UserWarning, match="dropped 3 of the 11 rows of the train dataset: within max_length=40"):
        sft(LeanSFTTrainer, tokenizer, rows, stream=stream, options={"max_length": 40})
    with pytest.raises(NoSupervisedTokensError, match="dropped 3 of the 3 rows.*raise max_length"):
        sft(LeanSFTTrainer, tokenizer, rows[-3:], stream=stream, options={"max_length": 40})
    with warnings.catch_warnings(record=True) as caught:
        sft(LeanSFTTrainer, tokenizer, rows, stream=stream)
    assert not any("dropped" in str(each.message) for each in caught)


def test_image_batches_train_as_under_stock(tokenizer):
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    def build(kind):
        torch.manual_seed(0)
        vision = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
        vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
        config = LlavaConfig(
            vision_config=vision, text_config=llama(vocab_size=VOCAB).config, image_token_index=VOCAB - 1
        )
        options = {"dataset_kwargs": {"skip_prepare_dataset": True}, "remove_unused_columns": False}
        rows = [{"input_ids": [VOCAB - 1] * 4 + tokenizer(row["text"]).input_ids} for row in TEXT]
        rows = [row | {"labels": [-100] * 4 + row["input_ids"][4:]} for row in rows]
        return sft(
            kind, tokenizer, rows, LlavaForConditionalGeneration(config), options=options, data_collator=collator
        )

    def collator(rows):
        images = torch.randn(len(rows), 3, 8, 8, generator=torch.Generator().manual_seed(len(rows[0]["labels"])))
        return collate(rows) | {"pixel_values": images}

    ours = build(LeanSFTTrainer)
    assert_same(updates(ours), updates(build(SFTTrainer)), 1e-4)
    assert ours.plan["fused_loss"].enabled and "pixel_values" in ours.plan["regroup"].reason


def test_dpo_keeps_its_objective_and_still_offloads(tokenizer):
    class LeanDPO(LeanMixin, DPOTrainer):
        pass

    def build(kind, **lean):
        data = datasets.Dataset.from_list([{"prompt": q, "chosen": a, "rejected": "No."} for q, a in PAIRS])
        args = arguments(2, 2, DPOConfig, max_steps=2, bf16=False, remove_unused_columns=True)
        peft = LoraConfig(r=4, target_modules="all-linear")
        trainer = kind(
            llama(vocab_size=VOCAB), args=args, train_dataset=data, processing_class=tokenizer, peft_config=peft, **lean
        )
        wake_adapters(trainer.model)
        return trainer

    ours = build(LeanDPO, lean={"offload": "disk"})
    assert_same(updates(ours), updates(build(DPOTrainer)), 1e-4)
    assert moved(ours) > 0 and not ours.plan["regroup"].enabled


def test_trl_parser_fills_the_config():
    assert TrlParser([LeanConfig]).parse_args_and_config(["--memory_budget", "14GB"])[0].memory_budget == "14GB"


def ragged_rows():
    for index, row in enumerate(COMPLETIONS * 40):
        yield row | {"note": index if index % 2 else "text"}


def test_a_stream_whose_unused_column_changes_its_type(tokenizer):
    def build(kind):
        args = arguments(2, 2, SFTConfig, bf16=False, remove_unused_columns=True)
        data = datasets.IterableDataset.from_generator(ragged_rows)
        return kind(llama(vocab_size=VOCAB), args, train_dataset=data, processing_class=tokenizer)

    assert_same(updates(build(LeanSFTTrainer)), updates(build(SFTTrainer)), 1e-4)


QUEUE = []


def queued_rows():
    while QUEUE:
        yield QUEUE.pop(0)


def test_a_stream_that_cannot_restart_loses_no_more_rows_than_under_stock(tokenizer):
    def left(kind):
        QUEUE[:] = COMPLETIONS * 40
        data = datasets.IterableDataset.from_generator(queued_rows)
        kind(
            llama(vocab_size=VOCAB),
            arguments(2, 2, SFTConfig, bf16=False),
            train_dataset=data,
            processing_class=tokenizer,
        )
        return len(QUEUE)

    assert left(LeanSFTTrainer) == left(SFTTrainer)


@pytest.mark.parametrize("first", [LeanSFTTrainer, SFTTrainer])
def test_num_tokens_goes_on_after_resuming(tokenizer, first):
    logging = 2 if first is LeanSFTTrainer else 1  # ours also knows the count between two logs
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 3, "logging_steps": logging}
    (straight := sft(first, tokenizer, options=options)).train()
    (resumed := sft(LeanSFTTrainer, tokenizer, options=options)).train("out/checkpoint-3")
    assert resumed.state.log_history[-2]["num_tokens"] == straight.state.log_history[-2]["num_tokens"]
    sft(SFTTrainer, tokenizer, options=options | {"restore_callback_states_from_checkpoint": True}).train(
        "out/checkpoint-3"
    )


@pytest.mark.parametrize("rows", [TEXT, COMPLETIONS], ids=["text", "completions"])
def test_prompt_tuning_matches_or_the_plan_says_why(rows, tokenizer):
    config = {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)}
    ours = sft(LeanSFTTrainer, tokenizer, rows, **config)
    update = updates(ours)
    assert "SFTTrainer's gradient differs" in ours.plan["regroup"].reason and ours.verify().ok
    if rows is COMPLETIONS:  # whose first tokens have no labels
        assert_same(update, updates(sft(SFTTrainer, tokenizer, rows, **config)), 1e-4)
