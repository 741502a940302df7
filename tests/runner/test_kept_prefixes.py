"""A prefix is computed once in a step, whatever its micro-batches and its objective."""

import copy
import gc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import Parameter
from transformers import Trainer, TrainerCallback

from lean_trainer import LeanMixin, LeanTrainer, load_model
from lean_trainer.memory.footprint import footprint
from lean_trainer.planning.trunks import plan_trunk
from lean_trainer.sequence.mixers import find_mixers
from lean_trainer.sequence.trunk import Trunk

from ..helpers import (
    Allocations,
    ForgetEarlierSteps,
    arguments,
    assert_same,
    assert_step_matches,
    collate,
    collator_for,
    distinct,
    in_a_check,
    llama,
    make_rows,
    make_trainer,
    positions,
    pretrained,
    reference,
    train,
    with_lora,
)
from ..memory.test_planner import tensors_only  # noqa: F401
from ..memory.test_weights import SIZES, budget
from ..test_zoo import SHARES
from ..zoo import POPULAR, tiny_model
from .test_mixers import behind_one_prompt

STEPS = 2


def behind_prompts(count=8, seed=0):
    """Two prompts behind one system prompt, in turn. One row is a copy, and one shares nothing."""
    generator = torch.Generator().manual_seed(seed)

    def tokens(length):
        return torch.randint(10, 80, (length,), generator=generator).tolist()

    system = tokens(20)
    prompts = [system + tokens(15), system + tokens(22)]
    sequences = [prompts[index % 2] + tokens(3 + index % 4) for index in range(count - 2)]
    sequences += [sequences[0], tokens(9)]
    return [{"input_ids": ids, "labels": [-100] * 5 + ids[5:]} for ids in sequences]


def squared(model, inputs):
    """No mean over tokens, so the micro-batches stay as they are."""
    return model(**inputs).loss ** 2


def run(kind, model, objective, batch=1, rows=None, options=None, **kwargs):
    class Own(kind):
        def compute_loss(self, model, inputs, **_):
            if getattr(objective, "steps", False) and inputs["input_ids"].shape[1] % 2:
                self.optimizer.step()
            return objective(model, inputs)

    args = arguments(batch, 8 // batch, **{"max_steps": STEPS, "learning_rate": 1e-3, **(options or {})})
    with positions(model) as seen:
        callbacks = [ForgetEarlierSteps(seen), *kwargs.pop("callbacks", ())]
        trainer = train(model, rows or behind_prompts(), Own, args, callbacks=callbacks, **kwargs)
    return trainer, sum(seen)


def compare(model, objective=squared, tolerance=2e-5, lean=None, stock_model=None, **kwargs):
    """The lean trainer, and the positions of its last step."""
    stock, _ = run(Trainer, stock_model or copy.deepcopy(model), copy.deepcopy(objective), **kwargs)
    ours, seen = run(LeanTrainer, model, objective, lean=lean, **kwargs)
    assert_same(ours.kept.gradients, stock.kept.gradients, tolerance)
    return ours, seen


ONCE = distinct(behind_prompts()) + 4  # a sequence's last two tokens are never kept, and one row is a copy
MODELS = {
    "lora": lambda: with_lora(pretrained(llama())),
    "full": llama,
    "eager": lambda: pretrained(llama(), attn_implementation="eager"),
    "a window": lambda: tiny_model("mistral", sliding_window=12),
    "sinks and experts": lambda: tiny_model("gpt_oss"),
    "a hybrid": lambda: with_lora(tiny_model("lfm2")),
    "a multimodal class": lambda: tiny_model("gemma3"),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_token_is_computed_once(name):
    ours, seen = compare(MODELS[name](), batch=1 + len(name) % 2)
    assert seen <= ONCE and ours.plan.counts.kept_positions > 0
    gc.collect()
    assert not any(each.rows for each in gc.get_objects() if type(each) is Trunk)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(POPULAR))
def test_the_popular_families(model_type):
    model = tiny_model(model_type)
    ours, seen = compare(
        model, tolerance=1e-4, collator=collator_for(model), options={"checkpointing": {}, "learning_rate": 0.0}
    )
    assert seen <= ONCE or model_type not in SHARES


def test_on_streamed_weights(tensors_only):  # noqa: F811
    llama(**SIZES, intermediate_size=1024).save_pretrained("base")
    model, stock = (with_lora(load_model("base"), r=1, lora_alpha=1) for _ in range(2))
    ours, seen = compare(model, stock_model=stock, lean=budget(model, 0.9), tolerance=1e-4)
    assert seen <= ONCE and ours.plan["stream_weights"].enabled


def test_a_budget_without_room_for_all_of_them_keeps_the_most_useful():
    calls = [[np.array(row["input_ids"])] for row in behind_prompts()]
    sizes = [plan_trunk(calls, 32, lambda shape, most=most: shape.tokens <= most) for most in (100, 45, 10)]
    assert sizes[0].layout.tokens >= 57 and 35 <= sizes[1].layout.tokens <= 45 and sizes[2] is None
    assert plan_trunk(calls, 1024, bool) is None and plan_trunk([sum(calls, [])], 32, bool) is None


@settings(max_examples=8)
@given(
    st.integers(0, 999), st.sampled_from([None, 3, 20]), st.sampled_from(["sdpa", "eager"]), st.sampled_from([1, 2, 4])
)
def test_no_tree_window_or_batch_size_makes_a_difference(seed, window, attention, batch):
    random = np.random.default_rng(seed)
    sequences = [random.integers(10, 80, 40).tolist()]
    while len(sequences) < 8:  # each goes on from any place in an earlier one, or ends there
        start = sequences[random.integers(len(sequences))][: random.integers(2, 50)]
        sequences.append(start + random.integers(10, 80, random.choice([0, 1, 2, 15])).tolist())
    rows = [{"input_ids": ids, "labels": ids} for ids in sequences]
    model = pretrained(tiny_model("mistral", sliding_window=window, num_hidden_layers=2), attn_implementation=attention)
    compare(model, batch=batch, rows=rows, options={"learning_rate": 0.0})


def test_with_left_padding():
    def left(rows):
        return collate(rows, side="left")

    assert compare(with_lora(llama()), batch=2, collator=left)[1] <= ONCE


def test_with_checkpointing_and_offload():
    ours, seen = compare(with_lora(llama()), options={"checkpointing": {}}, lean={"offload": "disk"})
    assert seen <= ONCE and ours.plan.counts.offloaded_bytes and ours.verify().ok


def test_on_a_quantised_base():
    llama().save_pretrained("base")
    ours, stock = (with_lora(load_model("base", load_in_4bit=True)) for _ in range(2))
    assert compare(ours, stock_model=stock, tolerance=1e-4)[1] <= ONCE


def with_a_reference(model, inputs):
    with torch.no_grad(), model.disable_adapter():
        reference = model(**inputs).loss
    return (model(**inputs).loss - reference) ** 2


def twice(model, inputs):
    return squared(model, inputs) * model(**inputs).loss


def with_another_scale(model, inputs):
    layer = next(each for each in model.modules() if hasattr(each, "scaling") and hasattr(each, "lora_A"))
    layer.scaling["default"] *= 4
    other = model(**inputs).loss
    layer.scaling["default"] /= 4
    return squared(model, inputs) + other


def weighted_by_its_own_gradient(model, inputs):
    loss, trained = squared(model, inputs), [each for each in model.parameters() if each.requires_grad]
    return loss / torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained, retain_graph=True)]).norm()


def weighted_by_the_gradient_so_far(model, inputs):
    return squared(model, inputs) / (1 + sum(each.grad.norm() for each in model.parameters() if each.grad is not None))


class ChangingWeights:
    def __init__(self, change):
        self.change, self.calls = change, 0

    def __call__(self, model, inputs):
        self.calls += 1
        if self.calls == 12:
            self.change(next(each for name, each in model.named_modules() if name.endswith("v_proj")))
        return squared(model, inputs)


class AlsoStepping:
    steps = True
    __call__ = staticmethod(squared)


class SkippingTheLast:
    calls = 0

    def __call__(self, model, inputs):
        self.calls += 1
        if self.calls % 8:
            return squared(model, inputs)
        return next(each for each in model.parameters() if each.requires_grad).sum()


@pytest.mark.parametrize(
    ("objective", "passes"),
    [
        (with_a_reference, 2),
        (twice, 1.5),
        (with_another_scale, 2),
        (weighted_by_its_own_gradient, 1),
        (weighted_by_the_gradient_so_far, 1),
        (SkippingTheLast(), 1),
        (AlsoStepping(), 4),
        (ChangingWeights(lambda layer: setattr(layer.lora_A.default.weight, "grad", None)), 1),
        (ChangingWeights(lambda layer: layer.requires_grad_(False)), 3),
        (ChangingWeights(lambda layer: layer.lora_B.default.weight.data.mul_(3)), 3),
        (ChangingWeights(lambda layer: setattr(layer.weight, "data", layer.weight * 3)), 3),
        (ChangingWeights(lambda layer: setattr(layer.base_layer, "weight", Parameter(layer.weight * 3, False))), 3),
    ],
    ids=lambda each: getattr(each, "__name__", type(each).__name__),
)
def test_whatever_the_objective_does_to_the_model(objective, passes):
    recomputes = objective is not with_another_scale  # Trainer's recompute would take the wrong scale
    assert (
        compare(with_lora(llama()), objective, options={"checkpointing": {}} if recomputes else None)[1]
        <= passes * ONCE
    )


def test_each_call_draws_its_own_noise():
    ours, _ = compare(tiny_model("mixtral", router_jitter_noise=1e-9), tolerance=1e-4)
    assert not ours.plan.counts.kept_positions and "dropout is active" in ours.plan["share_prefixes"].reason


class Clipping(TrainerCallback):
    def on_substep_end(self, args, state, control, model, **kwargs):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def test_nothing_is_kept_where_code_between_the_micro_batches_reads_the_gradients():
    assert not compare(llama(), callbacks=[Clipping()])[0].plan.counts.kept_positions
    models = llama(), llama()
    for model in models:
        model.model.layers[0].mlp.up_proj.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    assert compare(models[0], stock_model=models[1])[0].plan.counts.why_not_kept == {"a gradient has a hook"}


LARGE_TREES = {
    "lora": (lambda: with_lora(pretrained(llama(max_position_embeddings=1024))), None),
    "checkpointed": (lambda: llama(max_position_embeddings=1024), {}),
    "a window": (lambda: tiny_model("mistral", sliding_window=40, max_position_embeddings=1024), None),
    "a hybrid": (lambda: tiny_model("lfm2", max_position_embeddings=1024), {}),
    "a multimodal class": (lambda: tiny_model("qwen3_5"), None),
}


@pytest.mark.parametrize("name", LARGE_TREES)
def test_a_tree_larger_than_a_pack_computes_its_trunk_once(name):
    build, checkpointing = LARGE_TREES[name]
    model, rows = build(), behind_one_prompt(24, 150) + make_rows([9, 30])
    with positions(model) as seen:
        options = {"args": arguments(2, 13, checkpointing=checkpointing), "lean": {"max_tokens_per_forward": 180}}
        trainer = assert_step_matches(model, rows, tolerance=1e-4, **options)
    assert trainer.plan.counts.computed_positions == sum(seen[1:]) <= 1.02 * distinct(rows)
    assert len(seen) > 3 and max(seen[1:]) <= 180 and trainer.verify().ok


def test_a_tree_larger_than_the_budget_keeps_to_it(tensors_only):  # noqa: F811
    rows = [row | {"labels": row["input_ids"]} for row in make_rows([60] * 32)]
    rows = [{key: [10 + at % 80 for at in range(400)] + values for key, values in row.items()} for row in rows]
    model = with_lora(llama(num_hidden_layers=4, intermediate_size=512, max_position_embeddings=4096))
    fixed = footprint(model, "sgd").total
    trainer = make_trainer(model, rows, args=arguments(1, 32), lean={"memory_budget": fixed + (20 << 20)})
    with Allocations() as made:
        trainer.train()
    assert_same(
        trainer.kept.gradients,
        reference(
            with_lora(llama(num_hidden_layers=4, intermediate_size=512, max_position_embeddings=4096)), collate(rows)
        )[1],
        1e-4,
    )
    counts = trainer.plan.counts
    assert counts.packs > 2 and counts.computed_positions <= 1.02 * distinct(rows) and made.peak <= 20 << 20


@pytest.mark.parametrize(
    ("model_type", "checkpointing"), [("qwen3_5", None), ("nemotron_h", {}), ("lfm2", {}), ("granitemoehybrid", None)]
)
def test_a_mixer_goes_on_from_its_kept_state(model_type, checkpointing):
    model, calls = tiny_model(model_type), []
    rows = [
        {key: [*row[key][:at], 7 + at % 2, *row[key][at:]] for key in row}
        for at, row in zip([60, 91] * 4, behind_one_prompt(8, 120), strict=True)
    ]
    stock, projection = copy.deepcopy(model), find_mixers(model)[0].out_proj

    def note(module, args):
        if not in_a_check() and torch._C._current_graph_task_id() == -1:
            calls.append(args[0].shape[:2].numel())

    with projection.register_forward_pre_hook(note):
        options = {"checkpointing": checkpointing, "learning_rate": 0.0, "max_steps": 3}
        compare(model, stock_model=stock, rows=rows, tolerance=1e-4, options=options, callbacks=[Clearing(calls)])
    assert 0 < sum(calls) <= 1.1 * distinct(rows)


class Clearing(TrainerCallback):
    def __init__(self, calls):
        self.calls = calls

    def on_step_begin(self, *args, **kwargs):
        self.calls.clear()


def test_a_training_step_that_samples_and_calls_the_model_itself_shares_its_prompts():
    class Online(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            prompts = inputs["input_ids"][:, :150].repeat(4, 1)
            ids = model.generate(prompts, max_new_tokens=4, min_new_tokens=4, do_sample=True, use_cache=True)
            scores = model(ids).logits[:, 149:-1].log_softmax(-1).gather(-1, ids[:, 150:, None]).sum((1, 2))
            loss = -torch.nn.functional.logsigmoid(scores[::2] - scores[1::2]).mean()
            self.accelerator.backward(loss)
            return loss.detach()

    def stepped(kind):
        model = with_lora(llama(max_position_embeddings=512))
        with positions(model) as seen:
            trainer = train(model, behind_one_prompt(4, 150), kind, arguments(2, 1, max_steps=2))
        return trainer, seen[-1]

    (ours, few), (stock, many) = stepped(type("Ours", (LeanMixin, Online), {})), stepped(Online)
    assert_same(ours.kept.gradients, stock.kept.gradients, 1e-4)
    assert few <= 0.15 * many and ours.plan["unpad"].enabled
