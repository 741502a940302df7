"""Ordinary objectives of a user's own that a careless saving would get wrong. Each must match Trainer at every step."""

import collections
import itertools
import queue
import random
import re
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from transformers import Trainer

from lean_trainer import LeanConfig, LeanMixin, LeanTrainer
from lean_trainer.loss import rowwise
from lean_trainer.planning.policy import Budget

from ..checks.test_foreign_code import mixing, same_as_trainer
from ..helpers import (
    Allocations,
    arguments,
    assert_same,
    assert_step_matches,
    llama,
    losses,
    make_rows,
    make_trainer,
    shared_rows,
    train,
    wake_adapters,
    weights,
    with_lora,
)
from ..memory.test_planner import Fault
from ..runner.test_unpad import forward, one_pass, trainer_for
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


# The objective runs once


def reads_padding(model, inputs):
    return forward(model, inputs).logits.logsumexp(-1).mean()


def zeroes_ignored_labels(trainer, model, inputs):
    labels = inputs["labels"]
    used = labels != -100
    labels[~used] = 0
    each = F.cross_entropy(forward(model, inputs).logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return (each * used[:, 1:]).mean()


@dataclass(slots=True)
class Slotted:
    calls: int = 0


def counter_in(place):
    """A function that returns 1, 2, 3 and so on, through state that is kept in this place."""
    count, slotted, kind = 0, Slotted(), type("Holder", (), {"calls": 0})
    table, tensor, iterator = dict.fromkeys(range(10_001), 0), torch.zeros(()), itertools.count(1)
    library, generator = queue.SimpleQueue(), random.Random(0)

    def increased(owner):
        owner.calls = getattr(owner, "calls", 0) + 1
        return owner.calls

    def closed(trainer):
        nonlocal count
        count += 1
        return count

    def in_the_table(trainer):
        table[10_000] += 1
        return table[10_000]

    return {
        "a closure": closed,
        "a class": lambda trainer: increased(kind),
        "slots": lambda trainer: increased(slotted),
        "the arguments": lambda trainer: increased(trainer.args),
        "an object": lambda trainer: increased(vars(trainer).setdefault("own", SimpleNamespace())),
        "a library's class": lambda trainer: library.put(0) or library.qsize(),
        "a large table": in_the_table,
        "a tensor": lambda trainer: float(tensor.add_(1)),
        "an iterator": lambda trainer: next(iterator),
        "a generator": lambda trainer: 1 + generator.random(),
    }[place]


PLACES = ["a closure", "a class", "slots", "the arguments", "an object", "a library's class", "a large table"]
PLACES += ["a tensor", "an iterator", "a generator"]


def compare_with_fresh_state(make_loss, prepare=lambda trainer: None, build=llama, rows=None, **options):
    """Both trainers get a loss of their own, and must call it equally often."""
    trainers, calls = [], collections.Counter()

    def counting(loss):
        return lambda trainer, model, inputs: calls.update([id(trainer)]) or loss(trainer, model, inputs)

    for kind in (lean(counting(make_loss())), trainer_for(counting(make_loss()))):
        trainers.append(make_trainer(build(), rows, kind, arguments(2, 4, max_steps=2, **options)))
        if len(trainers) == 1:
            prepare(trainers[0])
        trainers[-1].train()
    assert_same(*(each.kept.gradients for each in trainers), 1e-4)
    assert list(calls.values()) == [8, 8]
    return trainers[0]


@pytest.mark.falls_back
def test_a_loss_that_edits_its_labels_and_reads_padding():
    trainer = matches(llama, lambda t, m, x: zeroes_ignored_labels(t, m, x) + reads_padding(m, x))
    assert not trainer.plan["unpad"].enabled


@pytest.mark.falls_back
@pytest.mark.parametrize("place", PLACES)
def test_a_loss_with_state_that_reads_padding_is_called_once(place):
    def make_loss():
        advance = counter_in(place)
        return lambda trainer, model, inputs: model(**inputs).loss + advance(trainer) * reads_padding(model, inputs)

    assert "padded positions" in compare_with_fresh_state(make_loss).plan["unpad"].reason


def test_a_forward_that_runs_out_of_memory_is_repeated_inside_the_objectives_one_call():
    def inject(trainer):
        fault = Fault({2})
        trainer.model.model.norm.register_forward_hook(lambda *args: fault() if trainer.state.global_step else None)

    with pytest.warns(UserWarning, match="ran out of memory"):
        trainer = compare_with_fresh_state(lambda: changed(with_a_hook), inject)
    assert not trainer.model.model.layers[0].mlp._forward_hooks


def test_what_the_trainer_holds_is_never_read():
    class Untouchable(list):
        def __iter__(self):
            raise AssertionError("The list was read.")

        __copy__ = __deepcopy__ = __reduce_ex__ = copy = __getitem__ = __iter__

    def hold_rows(trainer):
        trainer.rows = Untouchable(range(10_000))

    compare_with_fresh_state(lambda: one_pass, hold_rows)


def penalty_without_a_value(model, inputs):
    penalty = reads_padding(model, inputs)
    return penalty - penalty.detach()


@pytest.mark.falls_back
def test_a_penalty_that_shows_only_in_backward_under_a_step_of_the_users():
    class Own(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model(**inputs).loss + penalty_without_a_value(model, inputs)
            self.accelerator.backward(loss)
            return loss.detach()

    assert not same_as_trainer(llama, base=Own).plan["unpad"].enabled


def test_a_loss_that_begins_to_read_padding_later_stops_with_a_checkpoint_that_resumes():
    def loss(trainer, model, inputs):
        return model(**inputs).loss + (reads_padding(model, inputs) if trainer.state.global_step >= 2 else 0)

    def run(kind, **options):
        # With its default epsilon, Adam turns the rounding of a gradient that is all but zero into a whole step.
        args = arguments(4, 2, max_steps=4, optim="adamw_torch", adam_epsilon=1e-4)
        return make_trainer(llama(), None, kind, args, **options)

    stock, stopped, resumed = run(trainer_for(loss)), run(lean(loss)), run(lean(loss), lean={"unpad": False})
    stock.train()
    with pytest.raises(RuntimeError, match=r"stopped after step 2, .*LeanConfig\(unpad=False\)") as raised:
        stopped.train()
    assert all(parameter.grad is None for parameter in stopped.model.parameters())
    resumed.train(resume_from_checkpoint=re.search("checkpoint='(.*)'", str(raised.value))[1])
    assert_same(weights(resumed.model), weights(stock.model), 1e-3)
    assert losses(resumed) == pytest.approx(losses(stock), rel=1e-4)


# The global batch is what the loop iterates over


def editing_the_global_batch(edit):
    class Editing(Trainer):
        def get_batch_samples(self, *args, **kwargs):
            return edit(*super().get_batch_samples(*args, **kwargs))

    return Editing


EDITS = {
    "drops one": lambda batches, count: (batches[:-1], count),
    "adds one": lambda batches, count: ([*batches, batches[0]], count),
    "sorts": lambda batches, count: (sorted(batches, key=lambda batch: batch["labels"].numel()), count),
    "copies": lambda batches, count: ([dict(batch) for batch in batches], count),
    "counts": lambda batches, count: (batches, count * 9),
    "has no count": lambda batches, count: (batches, None),
}


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("is_above_the_mixin", [True, False])
def test_a_subclass_that_edits_the_global_batch(name, is_above_the_mixin):
    editing = editing_the_global_batch(EDITS[name])
    bases = (editing, LeanTrainer) if is_above_the_mixin else (LeanMixin, editing)
    ours, stock = (
        train(llama(), make_rows() * 4, kind, arguments(2, 4, max_steps=2))
        for kind in (type("Ours", bases, {}), editing)
    )
    assert_same(ours.kept.gradients, stock.kept.gradients, 1e-4)
    assert losses(ours) == pytest.approx(losses(stock), rel=1e-5) and ours.plan["unpad"].enabled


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
    assert assert_step_matches(model, tolerance=1e-4).plan.counts.packed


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
    start=st.sampled_from([0, 0, 1, 5]),
    rows=st.sampled_from([make_rows, shared_rows]),
    recomputes=st.booleans(),
    place=st.sampled_from(PLACES),
)
def test_any_sum_of_such_terms(terms, teacher, start, rows, recomputes, place):
    """Terms that join after the first call may stop the run. The setting that it names then makes it match."""

    def make_loss():
        advance, calls = counter_in(place), itertools.count(1)

        def loss(trainer, model, inputs):
            total, divisor = changed(with_averaged_weights)(trainer, model, inputs) if teacher else 0, advance(trainer)
            for term in terms if next(calls) > start else terms[:1]:
                total = total + term(trainer, model, inputs | {"labels": inputs["labels"].clone()}) / divisor
            return total

        return loss

    def without_unpadding(trainer):
        trainer.lean = LeanConfig(unpad=False)

    with pytest.MonkeyPatch.context() as patch:
        if recomputes:
            patch.setattr(Budget, "choose", lambda budget, shape, room=None: budget.leanest(shape))
        try:
            compare_with_fresh_state(make_loss, build=two_adapters, rows=rows())
        except RuntimeError as error:
            assert start and "LeanConfig(unpad=False)" in str(error)
            compare_with_fresh_state(make_loss, without_unpadding, two_adapters, rows())
