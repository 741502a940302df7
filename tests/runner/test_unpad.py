"""Padding and repeated prefixes are dropped inside the backbone, under objectives that must not be able to tell."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import Trainer

from lean_trainer import LeanMixin, LeanTrainer

from ..helpers import (
    Allocations,
    ForgetEarlierSteps,
    arguments,
    assert_same,
    assert_step_matches,
    collate,
    distinct,
    llama,
    losses,
    make_rows,
    make_trainer,
    positions,
    shared_rows,
    with_lora,
)
from ..zoo import VOCAB, tiny_config, tiny_model


def forward(model, inputs, **options):
    return model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"], **options)


def log_probabilities(model, inputs):
    labels = inputs["labels"][:, 1:]
    picked = forward(model, inputs).logits[:, :-1].log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])
    return picked[..., 0] * (labels != -100)


def trainer_for(loss):
    class Custom(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            value = loss(self, model, inputs)
            return (value, {}) if return_outputs else value

    return Custom


def one_pass(trainer, model, inputs):
    return -(log_probabilities(model, inputs).sum(1) / inputs["attention_mask"].sum(1)).mean()


PerSequence = trainer_for(one_pass)
NEVER_KEPT = 6  # tokens of `shared_rows` that end a sequence, and so are computed again in its call


def compare(build, loss, rows=None, steps=2, tolerance=1e-4, prepare=lambda trainer: None, lean=None, **kwargs):
    """Train both ways. Returns our trainer, with the positions that its first layer computed in the last step."""
    stock_kind, options = loss if isinstance(loss, type) else trainer_for(loss), kwargs.pop("options", {})
    trainers = []
    for kind, extra in ((type("Ours", (LeanMixin, stock_kind), {}), {"lean": lean}), (stock_kind, {})):
        trainer = make_trainer(build(), rows, kind, arguments(4, 2, max_steps=steps, **options), **kwargs, **extra)
        prepare(trainer)
        with positions(trainer.model) as seen:
            trainer.add_callback(ForgetEarlierSteps(seen))
            trainer.train()
        trainer.seen = sum(seen)
        trainers.append(trainer)
    assert_same(trainers[0].kept.gradients, trainers[1].kept.gradients, tolerance)
    assert losses(trainers[0]) == pytest.approx(losses(trainers[1]), rel=tolerance)
    return trainers[0]


def test_a_micro_batch_without_targets_adds_no_gradient():
    rows = [row | {"labels": [-100] * len(row["labels"])} if at < 4 else row for at, row in enumerate(make_rows())]
    trainer = compare(llama, lambda trainer, model, inputs: model(**inputs).loss, rows)
    assert trainer.plan["fused_loss"].enabled and trainer.plan["unpad"].enabled


REAL = sum(len(row["input_ids"]) for row in make_rows())
FIRST_REAL = sum(len(row["input_ids"]) for row in make_rows()[:4])  # in the call that keeps its padding


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("checkpointing", [None, {}])
def test_a_custom_loss_computes_no_padding(model_type, checkpointing):
    trainer = compare(lambda: tiny_model(model_type), one_pass, options={"checkpointing": checkpointing})
    assert trainer.seen == REAL and trainer.plan.counts.computed_positions == 2 * REAL - FIRST_REAL
    assert trainer.plan["fused_loss"].enabled and not trainer.plan["regroup"].enabled


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "roberta", "bloom"])
def test_left_padding(model_type):
    rows = make_rows()[:-1] + make_rows([9, 9])[:1]
    trainer = compare(lambda: tiny_model(model_type), one_pass, rows, collator=partial(collate, side="left", pad=1))
    assert model_type in ("roberta", "bloom") or trainer.seen == sum(len(row["input_ids"]) for row in rows)


def test_prefixes_are_shared_within_each_call_and_between_them():
    rows = shared_rows()
    assert compare(llama, one_pass, rows).seen == distinct(rows) + NEVER_KEPT
    assert compare(llama, one_pass, rows, lean={"share_prefixes": False}).seen == sum(len(r["labels"]) for r in rows)
    assert not compare(llama, one_pass, rows, lean={"unpad": False}).plan["share_prefixes"].enabled


def test_several_forwards_before_one_backward_each_find_their_layout():
    def two_passes(trainer, model, inputs):
        other = {key: value[1:].flip(0) for key, value in inputs.items()}
        with torch.no_grad(), model.disable_adapter():
            baseline = log_probabilities(model, inputs).sum(1)
        whole = model(input_ids=inputs["input_ids"][:, :3]).logits.logsumexp(-1).mean()
        return (log_probabilities(model, inputs).sum(1) - baseline).tanh().mean() + one_pass(0, model, other) + whole

    trainer = compare(lambda: with_lora(llama()), two_passes, shared_rows(), options={"checkpointing": {}})
    assert "unpad" not in trainer._lean_run.notices.told and trainer.plan["checkpointing"].enabled


def test_embedded_inputs_and_hidden_states_lose_their_padding_and_share_nothing():
    def loss(trainer, model, inputs):
        embedded = model.get_input_embeddings()(inputs["input_ids"]) + torch.arange(4.0)[:, None, None] / 9
        states = model(inputs_embeds=embedded, attention_mask=inputs["attention_mask"], output_hidden_states=True)
        return sum((each.square().mean(-1) * inputs["attention_mask"]).mean() for each in states.hidden_states[:-1])

    trainer = compare(llama, loss, shared_rows())
    assert trainer.seen == sum(len(row["labels"]) for row in shared_rows())
    assert "embedded inputs" in trainer.plan["share_prefixes"].reason


READERS = {
    "a mean over all positions": lambda t, m, x: forward(m, x).logits.logsumexp(-1).mean(),
    "a square": lambda t, m, x: forward(m, x, output_hidden_states=True).hidden_states[1].square().mean(),
    "a maximum": lambda t, m, x: forward(m, x, output_hidden_states=True).hidden_states[-1].max(1).values.mean(),
    "a detached weight": lambda t, m, x: one_pass(t, m, x) * forward(m, x).logits.detach().std(),
    "a number": lambda t, m, x: one_pass(t, m, x) * (1 + forward(m, x).logits.argmax(-1).float().mean().item() / VOCAB),
    "a list": lambda t, m, x: one_pass(t, m, x) * sum(forward(m, x).logits.logsumexp(-1)[:, -1].tolist()),
    "only the gradient": lambda t, m, x: one_pass(t, m, x) + ((z := forward(m, x).logits.mean(-1)) - z.detach()).mean(),
    "labels on padding": lambda t, m, x: forward(m, x, labels=x["input_ids"]).loss,
}


@pytest.mark.falls_back
@pytest.mark.parametrize("name", READERS)
def test_a_loss_that_reads_padding_gets_stocks_result(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = compare(llama, READERS[name], steps=3)
    assert sum("unpad fell back" in str(each.message) for each in caught) == 1
    assert "padded positions" in trainer.plan["unpad"].reason and trainer.plan["fused_layers"].enabled


@pytest.mark.falls_back
def test_a_loss_on_what_a_hook_captured_gets_stocks_result():
    def prepare(trainer):
        trainer.model.model.layers[0].mlp.register_forward_hook(lambda m, args, output: vars(trainer).update(z=output))

    assert (
        not compare(llama, lambda t, m, x: one_pass(t, m, x) + t.z.square().mean(), prepare=prepare)
        .plan["unpad"]
        .enabled
    )


@pytest.mark.falls_back
@pytest.mark.parametrize("masked", [True, False])
def test_outputs_that_are_kept_for_later_have_stocks_values_at_the_padding(masked):
    kept = []

    def loss(trainer, model, inputs):
        logits = forward(model, inputs).logits.detach()
        kept.append(logits.logsumexp(-1) * inputs["attention_mask"] if masked else logits)
        return one_pass(trainer, model, inputs)

    assert compare(llama, loss).plan["unpad"].enabled == masked
    for ours, stock in zip(kept[-8:-4], kept[-4:], strict=True):
        torch.testing.assert_close(ours + 0, stock, rtol=1e-4, atol=1e-4)


def test_the_objective_is_called_once_for_each_micro_batch():
    calls = []

    class Logging(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            calls.append(loss.item())
            return loss

    assert compare(llama, Logging).seen == REAL
    assert calls[:4] == pytest.approx(calls[4:], rel=1e-5)


def with_teacher(trainer):
    trainer.teacher = tiny_model("qwen2", seed=3, vocab_size=trainer.model.config.vocab_size, use_cache=True).eval()


def distil(trainer, model, inputs):
    with torch.no_grad():
        teacher = F.softmax(forward(trainer.teacher, inputs).logits / 2, dim=-1)
    each = F.kl_div(F.log_softmax(forward(model, inputs).logits / 2, dim=-1), teacher, reduction="none").sum(-1)
    return (each * inputs["attention_mask"]).sum() / inputs["attention_mask"].sum()


def test_a_teacher_is_unpadded_too():
    trainer = compare(llama, distil, prepare=with_teacher)
    assert f"for teacher, 3 calls computed {2 * REAL - FIRST_REAL}" in trainer.plan["unpad"].reason


@pytest.mark.falls_back
def test_a_loss_that_uses_the_teachers_cache_gets_it():
    def loss(trainer, model, inputs):
        outputs = forward(trainer.teacher, inputs)
        cache = outputs.cache if hasattr(outputs, "cache") else outputs.past_key_values
        return one_pass(trainer, model, inputs) * cache.get_seq_length()

    assert not compare(llama, loss, prepare=with_teacher).plan["unpad"].enabled


@pytest.mark.parametrize("loss", [one_pass, distil])
def test_log_probabilities_and_distillation_never_hold_the_logits(loss):
    vocab, rows = 20_000, make_rows([250, 200, 120, 240])
    model = with_lora(llama(vocab_size=vocab))
    trainer = make_trainer(
        model, rows, type("Ours", (LeanMixin, trainer_for(loss)), {}), arguments(4, 1), lean={"loss_chunk_tokens": 16}
    )
    with_teacher(trainer)
    with Allocations() as made:
        trainer.train()
    assert made.peak < 0.25 * (4 * 250 * vocab * 4) and made.rows[vocab] <= 40
    assert trainer.plan["fused_loss"].enabled and trainer.plan["unpad"].enabled


def test_a_classifier():
    def build():
        torch.manual_seed(0)
        return transformers.AutoModelForSequenceClassification.from_config(tiny_config("llama", pad_token_id=0))

    def collator(rows):
        return collate(rows) | {"labels": torch.tensor([len(row["labels"]) % 2 for row in rows])}

    assert compare(build, Trainer, collator=collator).seen == REAL


@pytest.mark.parametrize("model_type", ["bloom", "mpt"])
def test_a_model_that_cannot_pack_runs_in_groups_of_like_length(model_type):
    rows = make_rows([90, 8, 88, 9] * 2)
    assert compare(lambda: tiny_model(model_type), one_pass, rows).seen == 2 * (2 * 90 + 2 * 9)


def test_a_router_loss_is_unchanged_and_computes_no_padding():
    model = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    with positions(model) as seen:
        assert_step_matches(model, args=arguments(8, 1, checkpointing={}))
    assert seen[1:] == [REAL]  # the first is the reference's


def test_a_z_loss_over_the_padding_keeps_the_padding():
    model = tiny_model("bamba", z_loss_coefficient=0.5)
    plan = assert_step_matches(model, args=arguments(8, 1), tolerance=1e-4).plan
    assert "z-loss" in plan["regroup"].reason and not plan["unpad"].enabled


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_token_types_that_are_all_zero_lose_their_padding(model_type):
    def collator(rows):
        return (batch := collate(rows)) | {"token_type_ids": torch.zeros_like(batch["input_ids"])}

    with positions(model := tiny_model(model_type)) as seen:
        assert_step_matches(model, collator=collator)
    assert sum(seen[1:]) == REAL


IMAGE = VOCAB - 1
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}


def llava():
    vision = TOWER | {"model_type": "clip_vision_model"}
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama().config, image_token_index=IMAGE)
    return transformers.LlavaForConditionalGeneration(config), lambda ids: {"pixel_values": pixels(len(ids), 3, 8, 8)}


def gemma3():
    text = tiny_config("gemma3_text", sliding_window=6)
    config = transformers.Gemma3Config(
        text_config=text, vision_config=TOWER, mm_tokens_per_image=4, image_token_index=IMAGE
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model, lambda ids: {"pixel_values": pixels(len(ids), 3, 8, 8), "token_type_ids": (ids == IMAGE).long()}


def qwen(name, **vision):
    text = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
    vision |= {
        "depth": 2,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 32,
        "patch_size": 2,
    }
    config = getattr(transformers, f"{name}Config")(text_config=text, vision_config=vision, image_token_id=IMAGE)

    def extras(ids):
        grid, types = torch.tensor([[1, 4, 4]] * len(ids)), (ids == IMAGE).int()
        return {"pixel_values": pixels(16 * len(ids), 24), "image_grid_thw": grid, "mm_token_type_ids": types}

    return getattr(transformers, f"{name}ForConditionalGeneration")(config), extras


def pixels(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


VLMS = {
    "llava": llava,
    "gemma3": gemma3,
    "qwen2.5-vl": partial(qwen, "Qwen2_5_VL", fullatt_block_indexes=[1], window_size=8),
    "qwen3-vl": partial(qwen, "Qwen3VL", deepstack_visual_indexes=[0], num_position_embeddings=16),
}


@pytest.mark.parametrize("name", VLMS)
@pytest.mark.parametrize("checkpointing", [None, {}])
def test_a_vision_language_model_computes_no_padding(name, checkpointing):
    torch.manual_seed(0)
    model, extras = VLMS[name]()
    head = {"input_ids": [9, 10] + [IMAGE] * 4, "labels": [-100] * 6}  # equal ids, and different images
    rows = [{key: head[key] + row[key] for key in row} for row in make_rows()]

    def collator(rows):
        return (batch := collate(rows)) | extras(batch["input_ids"])

    with positions(model) as seen:
        assert_step_matches(model, rows, collator, 1e-4, args=arguments(8, 1, checkpointing=checkpointing))
    assert seen[1:] == [REAL + 8 * 4 + 2]  # the two tokens before the images are shared


def test_generation_inside_the_objective_passes_through():
    def loss(trainer, model, inputs):
        new = model.generate(
            inputs["input_ids"][:, :4], max_new_tokens=3, min_new_tokens=3, do_sample=False, use_cache=True
        )
        return one_pass(trainer, model, inputs) * new.float().mean()

    plan = compare(llama, loss).plan
    assert plan["unpad"].enabled


def test_evaluation_under_a_custom_loss_is_unpadded():
    model = llama()
    trainer = make_trainer(model, kind=type("Ours", (PerSequence, LeanTrainer), {}))
    with positions(model) as seen:
        loss = trainer.evaluate(make_rows())["eval_loss"]
    assert sum(seen) == REAL + 23 - 7  # the first batch keeps its padding
    assert loss == pytest.approx(
        make_trainer(copy.deepcopy(model), kind=PerSequence).evaluate(make_rows())["eval_loss"]
    )


def test_equal_ids_at_other_positions_are_not_shared():
    def loss(trainer, model, inputs):
        shifts = torch.arange(len(inputs["input_ids"]))[:, None]
        positions = torch.arange(inputs["input_ids"].shape[1]) * (1 + shifts)
        return forward(model, inputs, position_ids=positions, labels=inputs["labels"]).loss

    rows = shared_rows()
    assert compare(llama, loss, rows).seen > distinct(rows[:4]) + distinct(rows[4:])


def test_a_mean_squared_error_is_no_false_alarm():
    def loss(trainer, model, inputs):
        scores = log_probabilities(model, inputs).sum(1)
        return F.mse_loss(scores, torch.ones_like(scores)) / 1000

    assert compare(llama, loss, steps=4).seen == REAL
