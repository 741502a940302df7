"""Ordinary objectives of a user's own that a careless saving would get wrong. Each must match Trainer at every step."""

import itertools
import random
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from peft import LoraConfig

from lean_trainer import LeanMixin
from lean_trainer.loss import rowwise
from lean_trainer.memory.budget import Budget
from lean_trainer.utils import journal
from lean_trainer.utils.fallback import Fallback

from ..evidence.test_evidence import mixing, same_as_trainer
from ..helpers import (
    Allocations,
    arguments,
    assert_same,
    assert_step_matches,
    llama,
    make_rows,
    make_trainer,
    shared_rows,
    train,
    wake_adapters,
    with_lora,
)
from ..memory.test_planner import Fault
from ..packing.test_unpad import forward, one_pass, trainer_for
from ..zoo import tiny_model


def matches(build, loss, rows=None, **options):
    return same_as_trainer(build, rows, trainer_for(loss), **{"shape": (4, 2), "steps": 2, **options})


def lean(loss):
    return type("Ours", (LeanMixin, trainer_for(loss)), {})


def divergence(logits, other, mask):
    each = F.kl_div(logits.log_softmax(-1), other.log_softmax(-1), log_target=True, reduction="none").sum(-1)
    return (each * mask).sum() / mask.sum()


def layer_of(model, name):
    return next(module for path, module in model.named_modules() if path.endswith(name))


# State that outlives a call


def against_earlier_logits(trainer, model, inputs):
    outputs, earlier = model(**inputs), vars(trainer).get("earlier")
    trainer.earlier = outputs.logits.detach()[:, :4]
    return outputs.loss + (0 if earlier is None else divergence(outputs.logits[:, :4], earlier, torch.ones(4)))


@pytest.mark.falls_back  # what is kept refers to the padded positions too
def test_detached_logits_that_a_later_step_uses_in_full_fine_tuning():
    assert matches(llama, against_earlier_logits, steps=3).plan["fused_loss"].enabled


def through_hidden_states(use):
    def loss(trainer, model, inputs):
        outputs = model(**inputs, output_hidden_states=True)
        return outputs.loss + use(outputs)

    return loss


def scale_a_gradient(outputs):
    outputs.hidden_states[1].register_hook(lambda gradient: gradient * 3)
    return 0


def weigh_by_a_gradient(outputs):
    (slope,) = torch.autograd.grad(outputs.loss, outputs.hidden_states[1], retain_graph=True, materialize_grads=True)
    return outputs.loss * slope.norm() * 10


@pytest.mark.falls_back
@pytest.mark.parametrize("use", [scale_a_gradient, weigh_by_a_gradient])
def test_a_hidden_state_that_is_used_as_a_place_in_the_graph(use):
    assert not matches(llama, through_hidden_states(use)).plan["unpad"].enabled


# Randomness that sharing would merge


def two_views(trainer, model, inputs):
    twice = {key: value.repeat(2, 1) for key, value in inputs.items()}
    outputs = model(**twice)
    term = divergence(*outputs.logits.chunk(2), inputs["attention_mask"])
    trainer.term = term.item()
    return outputs.loss + term


def test_two_views_of_a_row_get_their_own_dropout_masks():
    trainer = train(with_lora(llama(), lora_dropout=0.3), kind=lean(two_views))
    assert trainer.term > 1e-4 and "dropout is active" in trainer.plan["share_prefixes"].reason
    assert trainer.plan["unpad"].enabled
    assert train(with_lora(llama()), kind=lean(two_views)).plan["share_prefixes"].enabled


@pytest.mark.falls_back
def test_and_their_own_noise_where_no_rate_shows_it():
    model = mixing(lambda module, y: y + 0.3 * torch.randn_like(y))
    assert train(model, kind=lean(two_views), lean={"audit": False}).term > 1e-4


# A model that changes between calls


def steer(module, args, output):
    return output + (torch.arange(output.shape[1]) >= 12)[:, None] * torch.arange(output.shape[2]).sin()


@contextmanager
def with_a_hook(model):
    hook = layer_of(model, "layers.0.mlp").register_forward_hook(steer)
    yield
    hook.remove()


@contextmanager
def with_a_forward(model):
    mlp = layer_of(model, "layers.0.mlp")
    before = mlp.forward
    mlp.forward = lambda x: steer(mlp, x, before(x))
    yield
    mlp.forward = before


@contextmanager
def with_averaged_weights(model):
    kept = [p.detach().clone() for p in model.parameters()]
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.data.mul_(0.7)
        yield
        for parameter, value in zip(model.parameters(), kept, strict=True):
            parameter.data.copy_(value)


@contextmanager
def with_the_other_adapter(model):
    model.set_adapter("other")
    yield
    model.set_adapter("default")


def two_adapters():
    model = with_lora(llama())
    model.add_adapter("other", LoraConfig(r=2, target_modules="all-linear"))
    return wake_adapters(model)


def changed(change):
    def loss(trainer, model, inputs):
        with change(model):
            first = forward(model, inputs).logits
        outputs = model(**inputs)
        return outputs.loss + divergence(outputs.logits, first, inputs["attention_mask"])

    return loss


@pytest.fixture
def short_of_memory(monkeypatch):
    """The planner checkpoints every layer by itself."""
    monkeypatch.setattr(Budget, "choose", lambda budget, shape, room=None: budget.leanest(shape))


@pytest.mark.parametrize("build", [llama, lambda: with_lora(llama())], ids=["full", "lora"])
@pytest.mark.parametrize("change", [with_a_hook, with_a_forward, with_averaged_weights])
def test_a_model_that_the_objective_changes_for_one_pass(change, build):
    trainer = matches(build, changed(change))
    assert trainer.plan["unpad"].enabled and trainer.plan["fused_loss"].enabled


@pytest.mark.parametrize("change", [with_a_hook, with_the_other_adapter])
def test_a_recompute_finds_the_layer_as_it_was_in_its_own_pass(change, short_of_memory):
    assert matches(two_adapters, changed(change)).plan["checkpointing"].enabled


# A repeat that would see the lost attempt


def reads_padding(model, inputs):
    return forward(model, inputs).logits.logsumexp(-1).mean()


def zeroes_ignored_labels(trainer, model, inputs):
    labels = inputs["labels"]
    used = labels != -100
    labels[~used] = 0
    each = F.cross_entropy(forward(model, inputs).logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return (each * used[:, 1:]).mean()


def state_in(place):
    """A function whose value changes with every call, through state that is kept in this place."""
    closed = {"calls": 0, "tensor": torch.zeros(()), "generator": torch.Generator(), "random": random.Random(0)}
    count = 0

    def advance(trainer):
        nonlocal count
        own = vars(trainer).setdefault("own", SimpleNamespace(calls=0, tensor=torch.zeros(())))
        count += 1
        own.calls += 1
        closed["calls"] += 1
        return {
            "an object": own.calls,
            "a tensor": float(own.tensor.add_(1) + closed["tensor"].add_(1)),
            "a closure": count + closed["calls"],
            "a generator": float(torch.rand((), generator=closed["generator"])) + closed["random"].random(),
        }[place]

    return advance


def compare_with_fresh_state(make_loss, prepare=lambda trainer: None, **options):
    trainers = []
    for kind in (lean(make_loss()), trainer_for(make_loss())):
        trainers.append(make_trainer(llama(), None, kind, arguments(2, 4, max_steps=2, **options)))
        if len(trainers) == 1:
            prepare(trainers[0])
        trainers[-1].train()
    assert_same(*(each.kept.gradients for each in trainers), 1e-4)
    return trainers[0]


@pytest.mark.falls_back
def test_a_repeat_gets_the_labels_as_they_were():
    trainer = matches(llama, lambda t, m, x: zeroes_ignored_labels(t, m, x) + reads_padding(m, x))
    assert not trainer.plan["unpad"].enabled


@pytest.mark.falls_back
@pytest.mark.parametrize("place", ["an object", "a tensor", "a closure", "a generator"])
def test_a_repeat_gets_the_objectives_own_state_as_it_was(place):
    """A fallback in the first forward, and then an error in a later backward, which loses earlier micro-batches."""

    def make_loss():
        advance = state_in(place)
        return lambda trainer, model, inputs: advance(trainer) * reads_padding(model, inputs)

    def inject(trainer):
        trainer.model.lm_head.weight.register_hook(Fault({7}))

    with pytest.warns(UserWarning, match="ran out of memory"):
        compare_with_fresh_state(make_loss, inject)


def test_an_error_that_interrupts_the_objective_leaves_no_hook_behind():
    def inject(trainer):
        fault = Fault({2})
        trainer.model.model.norm.register_forward_hook(lambda *args: fault() if trainer.state.global_step else None)

    with pytest.warns(UserWarning, match="ran out of memory"):
        trainer = compare_with_fresh_state(lambda: changed(with_a_hook), inject)
    assert not trainer.model.model.layers[0].mlp._forward_hooks


def test_an_objective_with_an_iterator_is_never_repeated():
    def make_loss():
        weights = itertools.count(1)
        return lambda trainer, model, inputs: next(weights) * reads_padding(model, inputs)

    assert "iterator" in compare_with_fresh_state(make_loss).plan["unpad"].reason


def test_a_repeat_that_cannot_be_exact_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(journal, "_MOST_BYTES", 0)
    with pytest.raises(Fallback, match=r"LeanConfig\(unpad=False\)"):
        train(llama(), kind=lean(lambda t, m, x: zeroes_ignored_labels(t, m, x) + reads_padding(m, x)))


# Cost


@pytest.mark.parametrize("calls", ["one", "one a row"])
def test_a_loop_of_cross_entropies_with_a_trained_head_takes_no_more_memory_than_stock(calls):
    def loss(trainer, model, inputs):
        ids = inputs["input_ids"]
        logits = model(ids).logits if calls == "one" else [model(row[None]).logits[0] for row in ids]
        return sum(F.cross_entropy(logits[row][:-1], ids[row, 1:]) for row in range(len(ids)))

    peaks, gradients = [], []
    for kind in (lean(loss), trainer_for(loss)):
        trainer = make_trainer(
            llama(vocab_size=8000, num_hidden_layers=1), make_rows([12] * 32), kind, arguments(32, 1)
        )
        with Allocations() as made:
            trainer.train()
        peaks.append(made.peak)
        gradients.append(trainer.kept.gradients)
    assert_same(*gradients, 1e-4)
    assert peaks[0] <= peaks[1]


@pytest.mark.parametrize(
    "operation", [lambda z: z * 1.001, lambda z: z + 0.01 * z.tanh(), lambda z: z[:, :] - 0.01], ids=["a", "b", "c"]
)
def test_a_long_chain_of_operations_on_the_logits_costs_its_length(operation, monkeypatch):
    def loss(trainer, model, inputs):
        logits = forward(model, inputs).logits
        for _ in range(150):
            logits = operation(logits)
        return (logits.logsumexp(-1) * inputs["attention_mask"]).mean()

    computed, compute = itertools.count(), rowwise.Apply.compute
    monkeypatch.setattr(rowwise.Apply, "compute", lambda *args: (next(computed), compute(*args))[1])
    assert matches(llama, loss, make_rows([9, 7]), shape=(2, 1), steps=1).plan["fused_loss"].enabled
    assert next(computed) <= 4 * (3 * 150 + 1)  # forward, backward, and twice for the padding


def test_queries_that_are_scaled_by_their_index_in_the_batch():
    model = tiny_model(
        "llama4_text",
        attention_chunk_size=None,
        floor_scale=40,
        attn_scale=1.0,
        no_rope_layer_interval=2,
        layer_types=["full_attention"] * 4,
    )
    assert "packed" in assert_step_matches(model, tolerance=1e-4).plan["regroup"].reason


# Any mixture


def own_loss(trainer, model, inputs):
    return model(**inputs).loss


TERMS = [
    own_loss,
    one_pass,
    against_earlier_logits,
    zeroes_ignored_labels,
    lambda trainer, model, inputs: reads_padding(model, inputs),
    through_hidden_states(scale_a_gradient),
    *map(changed, [nullcontext, with_a_hook, with_a_forward, with_the_other_adapter]),
]


@pytest.mark.falls_back
@settings(max_examples=20, phases=[Phase.generate])
@given(
    terms=st.lists(st.sampled_from(TERMS), min_size=2, max_size=3),
    teacher=st.booleans(),
    start=st.sampled_from([0, 1, 3]),
    rows=st.sampled_from([make_rows, shared_rows]),
    recomputes=st.booleans(),
)
def test_any_sum_of_such_terms(terms, teacher, start, rows, recomputes):
    def loss(trainer, model, inputs):
        trainer.calls = vars(trainer).get("calls", 0) + 1
        total = changed(with_averaged_weights)(trainer, model, inputs) if teacher else 0
        for term in terms if trainer.calls > start else terms[:1]:
            total = total + term(trainer, model, inputs | {"labels": inputs["labels"].clone()}) / trainer.calls
        return total

    with pytest.MonkeyPatch.context() as patch:
        if recomputes:
            patch.setattr(Budget, "choose", lambda budget, shape, room=None: budget.leanest(shape))
        matches(two_adapters, loss, rows())
