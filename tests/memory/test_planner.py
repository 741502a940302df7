import copy
import itertools
import sys
import warnings
from dataclasses import replace

import pytest
import torch
from transformers import LlamaForCausalLM, Trainer, TrainerCallback

from lean_trainer import LeanMixin, LeanTrainer, load_model
from lean_trainer.config import parse_bytes
from lean_trainer.core import Shape
from lean_trainer.loss import chunked
from lean_trainer.planning.policy import HEADROOM
from lean_trainer.probes.cost import run_footprint
from lean_trainer.runner.planner import Planner
from lean_trainer.utils import system

from ..adapters.bases import quantised
from ..helpers import (
    Allocations,
    arguments,
    assert_same,
    collate,
    in_a_check,
    llama,
    losses,
    make_rows,
    make_trainer,
    pretrained,
    reference,
    run_python,
    train,
    weights,
    with_lora,
)
from ..runner.test_unpad import forward, one_pass, trainer_for
from ..zoo import tiny_config


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("14GB", 14 * 10**9),
        ("14gb", 14 * 10**9),
        ("14 GiB", 14 << 30),
        ("1.5GiB", 3 << 29),
        ("512 MB", 512 * 10**6),
        ("14G", 14 * 10**9),
        ("14 Gi", 14 << 30),
        ("512m", 512 * 10**6),
        ("1000", 1000),
        (1000, 1000),
        (14e9, 14 * 10**9),
    ],
)
def test_sizes_parse(text, size):
    assert parse_bytes(text) == size


@pytest.fixture
def tensors_only(monkeypatch):
    """Leave the libraries out of the budget, as on an accelerator, so that tiny models can be planned for."""
    monkeypatch.setattr(
        "lean_trainer.runner.planner.run_footprint", lambda *args: replace(run_footprint(*args), other=0)
    )
    monkeypatch.setattr("lean_trainer.memory.placement._beside_the_model", lambda *args: 0)
    monkeypatch.setattr("lean_trainer.utils.system.peak_bytes", lambda device: 0)  # which earlier tests have set


def as_dataset(rows):
    from datasets import Dataset  # here, so that the GPU tests below run without it

    return Dataset.from_list(rows)


def deep(**options):
    return with_lora(llama(num_hidden_layers=8, intermediate_size=256, max_position_embeddings=4096, **options))


def policies_of(trainer):
    """Records each pack's length and policy."""
    seen, pricing = [], Planner.pricing

    def spy(planner, pack, counts):
        seen.append((pack.shape.longest, pack.policy))
        return pricing(planner, pack, counts)

    return seen, spy


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_the_peak_stays_under_the_budget_and_remedies_come_in_order(tensors_only, monkeypatch, implementation):
    model, used = deep(attn_implementation=implementation), []
    rows = make_rows([1600 if implementation == "sdpa" else 600, 20, 30])
    expected = reference(model, collate(rows))[1]
    for budget in (200, 36, 20, 8) if implementation == "sdpa" else (200, 20, 12):
        trainer = make_trainer(
            copy.deepcopy(model), rows, args=arguments(1, 3, checkpointing={}), lean={"memory_budget": f"{budget} MiB"}
        )
        seen, spy = policies_of(trainer)
        with monkeypatch.context() as patch, Allocations() as made:
            patch.setattr(Planner, "pricing", spy)
            trainer.train()
        assert made.peak + trainer._lean_run.planner.budget.fixed.weights <= budget * 2**20
        assert_same(trainer.kept.gradients, expected)
        (_, long), (short_length, short) = seen
        assert short_length <= 30 and not short.layers
        used.append((len(long.layers), long.offload, bool(long.tile)))
    assert used == sorted(set(used)) and used[0] == (0, False, False) and 0 < used[1][0] < 8
    assert implementation == "eager" or used[-1] == (8, True, True)


class SecondStep(TrainerCallback):
    """Starts the peak afresh once the checks are over."""

    def __init__(self, made):
        self.made = made

    def on_step_begin(self, *args, **kwargs):
        self.made.peak = self.before = self.made.held

    def on_pre_optimizer_step(self, *args, **kwargs):
        self.peak = self.made.peak - self.before


@pytest.mark.parametrize("way", ["4 bits", "4 bits, cast", "cast", "trained"])
def test_the_copies_of_a_weight_that_a_layer_holds_for_a_moment_are_priced(way):
    model = LlamaForCausalLM(tiny_config("llama", hidden_size=256, intermediate_size=16384, num_hidden_layers=1))
    if "4 bits" in way:
        model.save_pretrained("base")
        model = load_model("base", load_in_4bit=True, dtype=torch.float32)
    args = arguments(1, 2, max_steps=2, bf16="cast" in way)
    rows = make_rows([8] * 4)
    with Allocations() as made:
        watch = SecondStep(made)
        model = model if way == "trained" else with_lora(model)
        trainer = LeanTrainer(model, args, collate, rows, callbacks=[watch], lean={"max_tokens_per_forward": 8})
        trainer.train()
    budget, shape = trainer._lean_run.planner.budget, Shape.of(1, 8)
    planned = budget.cost.peak(shape, budget.choose(shape))
    assert watch.peak - budget.fixed.gradients == pytest.approx(planned, rel=0.15)


def test_measuring_the_cost_returns_freed_pages_after_each_layer_that_runs(monkeypatch):
    planner = train(deep(), lean={"stream_weights": False, "offload_optimizer": False})._lean_run.planner
    trims, sizes = [], itertools.count(0, 64 << 20)
    monkeypatch.setattr("lean_trainer.utils.system.resident_bytes", lambda: next(sizes))
    monkeypatch.setattr("lean_trainer.utils.system.trim_heap", lambda: trims.append(None))
    planner.make_room([Shape.of(1, 1 << 30)])
    assert len(trims) == 2


def test_packs_shrink_before_any_layer_is_checkpointed(tensors_only):
    trainer = train(deep(), make_rows([100] * 8), args=arguments(8, 1), lean={"memory_budget": "12 MiB"})
    assert 100 <= max(trainer.plan.counts.pack_limits) < 400
    assert not trainer.plan.counts.checkpointed_layers


def test_without_a_budget_checkpointing_comes_on_only_for_what_would_not_fit(tensors_only, monkeypatch):
    monkeypatch.setattr("lean_trainer.utils.system.capacity", lambda device: 25 << 20)
    assert not train(deep(), make_rows([200])).plan["checkpointing"].enabled
    assert train(deep(), make_rows([1600])).plan["checkpointing"].enabled


def test_optimizer_state_is_counted_before_it_exists():
    model = llama()
    trainer = train(model, args=arguments(optim="adamw_torch"))
    fixed = trainer._lean_run.planner.budget.fixed
    state = [value for entry in trainer.optimizer.state.values() for value in entry.values() if value.ndim]
    assert fixed.optimizer == sum(value.nbytes for value in state)
    assert fixed.gradients == sum(parameter.nbytes for parameter in model.parameters())
    assert fixed.other > 100 << 20  # the libraries


@pytest.mark.skipif(not system.can_drop_pages(), reason="needs Linux")
@pytest.mark.parametrize("streams", [False, True])
def test_weights_that_have_not_been_read_yet_do_not_hide_the_libraries(streams, monkeypatch):
    """`from_pretrained` maps the checkpoint, so a large head need not be resident before the first step."""
    found = []

    def before_and_after_reading(models, context, tiers, devices):
        head = models[0].get_output_embeddings().weight.data
        if streams:  # with so much room that the head is not streamed
            assert tiers.move_more(2**40)
        system.MappedFiles().pages_of(head).drop()
        found.append(run_footprint(models, context, tiers, devices))
        head.max()
        found.append(run_footprint(models, context, tiers, devices))
        return found[-1]

    monkeypatch.setattr("lean_trainer.runner.planner.run_footprint", before_and_after_reading)
    config = llama(hidden_size=256).config
    config.vocab_size = 100_000
    train(with_lora(pretrained(LlamaForCausalLM(config))))
    before, after = found
    assert before.weights > (95 if streams else 190) << 20 and abs(after.total - before.total) <= 32 << 20


def test_a_budget_below_the_fixed_part_is_an_error_before_the_first_step():
    trainer = make_trainer(llama(), lean={"memory_budget": "20MB"})
    with pytest.raises(ValueError, match="19 MiB, but .* needs at least .*weights .*libraries .*Raise the budget"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("wrap", [list, as_dataset])
def test_the_longest_row_is_checked_before_the_first_step(tensors_only, wrap):
    trainer = make_trainer(deep(), wrap(make_rows([20] * 30 + [4000])), lean={"memory_budget": "5 MiB"})
    with pytest.raises(ValueError, match="a sequence of 3,998 tokens needs"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_late_row_of_a_stream_over_the_budget_warns(tensors_only):
    stream = as_dataset(make_rows([20, 2000])).to_iterable_dataset()
    with pytest.warns(UserWarning, match="over its budget"):
        assert (
            train(deep(), stream, args=arguments(1, 1, max_steps=2), lean={"memory_budget": "4 MiB"}).state.global_step
            == 2
        )


class Fault:
    """Raises on the given calls of a training pass."""

    def __init__(self, calls):
        self.calls, self.count = calls, 0

    def __call__(self, *args):
        self.count += 1
        if self.count in self.calls:
            raise torch.OutOfMemoryError("CUDA out of memory")


def inject(place, fault, trainer, monkeypatch):
    layer = trainer.model.model.layers[1]
    if place == "forward":
        layer.register_forward_pre_hook(lambda *args: None if in_a_check() else fault())
    elif place == "backward":
        layer.self_attn.q_proj.weight.register_hook(fault)
    else:
        step = chunked.row_step
        monkeypatch.setattr(chunked, "row_step", lambda *args: (None if in_a_check() else fault()) or step(*args))


class Custom(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss.square()


@pytest.mark.parametrize("place", ["loss", "backward"])
def test_a_users_objective_that_runs_out_of_memory_outside_the_backbone_raises_as_under_trainer(place, monkeypatch):
    trainer, fault = make_trainer(llama(), kind=type("Ours", (LeanMixin, Custom), {})), Fault({2})
    inject(place, fault, trainer, monkeypatch)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        trainer.train()
    assert fault.count == 2


@pytest.mark.parametrize(
    ("base", "place"), [(Trainer, "forward"), (Trainer, "loss"), (Trainer, "backward"), (Custom, "forward")]
)
def test_out_of_memory_ends_in_the_weights_of_an_undisturbed_run(place, base, monkeypatch):
    def build():
        args = arguments(2, 2, max_steps=2, include_num_input_tokens_seen="all")
        return make_trainer(
            llama(), kind=type("Ours", (LeanMixin, base), {}), args=args, lean={"max_tokens_per_forward": 40}
        )

    calm, disturbed, fault = build(), build(), Fault({2})
    calm.train()
    inject(place, fault, disturbed, monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        disturbed.train()
    assert_same(weights(disturbed.model), weights(calm.model))
    assert losses(disturbed) == pytest.approx(losses(calm), rel=1e-5)
    assert disturbed.state.num_input_tokens_seen == calm.state.num_input_tokens_seen
    assert disturbed._lean_meter.tokens == calm._lean_meter.tokens
    assert sum("ran out of memory" in str(each.message) for each in caught) == 1
    assert disturbed._lean_run.planner.budget.room < calm._lean_run.planner.budget.room / HEADROOM


def test_with_nothing_left_to_tighten_the_error_names_the_row(monkeypatch):
    trainer = make_trainer(llama())
    inject("forward", Fault(range(999)), trainer, monkeypatch)
    with pytest.raises(torch.OutOfMemoryError, match="A sequence of 29 tokens .* shorten the sequences"):
        trainer.train()
    assert trainer._lean_run.planner.attempt.policy == trainer._lean_run.planner.budget.leanest(Shape.of(1, 29))


def test_a_repeated_step_draws_the_dropout_masks_of_an_undisturbed_one(monkeypatch):
    def run(fault):
        trainer = make_trainer(llama(attention_dropout=0.5), lean={"max_tokens_per_forward": 1})
        inject("backward", fault, trainer, monkeypatch)
        trainer.train()
        return trainer.kept.gradients

    with pytest.warns(UserWarning, match="ran out of memory"):
        assert_same(run(Fault({3})), run(Fault(())))


def ranked(trainer, model, inputs):
    return forward(model, inputs).logits.sort(-1).values[..., -2].mean()


@pytest.mark.falls_back
def test_a_loss_that_needs_real_logits_names_the_budget_that_they_break(tensors_only):
    kind = type("Ours", (LeanMixin, trainer_for(ranked)), {})
    with pytest.warns(UserWarning, match="memory_budget is 50 MiB, but .* needs at least"):
        plan = train(llama(vocab_size=32_000), make_rows([200]), kind, lean={"memory_budget": "50 MiB"}).plan
    assert (
        "`sort` needs the full logits" in plan["fused_loss"].reason and "not guaranteed" in plan["memory_budget"].reason
    )


def test_a_forward_is_priced_from_what_reaches_the_backbone(tensors_only):
    def loss(trainer, model, inputs):
        batches = [{key: value[at : at + 1] for key, value in inputs["hidden away"].items()} for at in (0, 1)]
        return sum(one_pass(trainer, model, batch) for batch in batches)

    def run(kind, **lean):
        trainer = make_trainer(
            deep(),
            make_rows([900, 900]),
            kind,
            arguments(2, 1, max_steps=2),
            lambda rows: {"hidden away": collate(rows)},
            **lean,
        )
        with Allocations() as made:
            trainer.train()
        return trainer, made.peak

    (ours, peak), (stock, _) = (
        run(type("Ours", (LeanMixin, trainer_for(loss)), {}), lean={"memory_budget": "30 MiB"}),
        run(trainer_for(loss)),
    )
    assert_same(ours.kept.gradients, stock.kept.gradients, 1e-4)
    assert peak < 30 << 20 and ours.plan["checkpointing"].enabled


def test_a_measured_peak_above_the_budget_warns_and_tightens(monkeypatch):
    peaks = iter([0, 9 << 30, 9 << 30])
    monkeypatch.setattr("lean_trainer.utils.system.peak_bytes", lambda device: next(peaks))
    with pytest.warns(UserWarning, match="Step 1 peaked at 9.00 GiB, above the memory_budget of 8.00 GiB"):
        budget = train(llama(), args=arguments(max_steps=2), lean={"memory_budget": "8GiB"})._lean_run.planner.budget
    assert budget.room <= (budget.total - budget.fixed.total) / HEADROOM - (1 << 30)


def test_a_cost_that_cannot_be_measured_is_in_the_plan_and_keeps_the_checkpointing(monkeypatch):
    monkeypatch.setattr("lean_trainer.probes.cost.measure", lambda *args: 1 / 0)
    plan = train(llama(), args=arguments(checkpointing={}), lean={"memory_budget": "20GB"}).plan
    assert "could not be measured (ZeroDivisionError" in plan["memory_budget"].reason and plan["checkpointing"].enabled


def test_other_errors_are_not_retried():
    model, calls = llama(), []
    model.lm_head.weight.register_hook(lambda gradient: calls.append(1) or gradient.view(-7))
    with pytest.raises(RuntimeError, match="invalid"):
        train(model)
    assert calls == [1]


CAPPED = """
import copy, resource, psutil, torch, warnings
from tests.helpers import *
torch.set_num_threads(1)
model = with_lora(llama(num_hidden_layers=8, intermediate_size=4096, max_position_embeddings=2048))
rows, twin = make_rows([2000]), copy.deepcopy(model)
train(copy.deepcopy(model), make_rows([40]), args=arguments(checkpointing={}), lean={"offload": "disk"})
limits = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (600 << 20), limits[1]))
with warnings.catch_warnings(record=True) as caught:
    train(model, rows)
resource.setrlimit(resource.RLIMIT_AS, limits)
assert sum("ran out of memory" in str(each.message) for each in caught) == 1
train(twin, rows)
assert_same(weights(model), weights(twin))
print("recovered")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.slow
def test_a_real_allocation_failure_is_recovered_from():
    assert "recovered" in run_python("-c", CAPPED)


@pytest.mark.gpu
def test_a_real_allocation_failure_on_a_gpu_is_recovered_from():
    model = with_lora(llama(num_hidden_layers=8, intermediate_size=4096, max_position_embeddings=4096)).cuda()
    rows = make_rows([4000])
    expected = reference(model, collate(rows))[1]
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (1 << 30)) / total)
    try:
        with pytest.warns(UserWarning, match="ran out of memory"):
            trainer = train(model, rows, args=arguments(use_cpu=False))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same(trainer.kept.gradients, expected, 1e-4)


def test_a_budget_that_is_too_small_advises_only_what_is_not_in_use():
    with pytest.raises(ValueError, match="choose a smaller model") as raised:
        train(with_lora(quantised("4bit")), lean={"memory_budget": "1MB"})
    assert "4 bits" not in str(raised.value) and "train LoRA" not in str(raised.value)


@pytest.mark.parametrize("wrap", [list, as_dataset])
def test_without_a_budget_a_row_that_cannot_fit_the_device_is_refused(tensors_only, monkeypatch, wrap):
    monkeypatch.setattr("lean_trainer.utils.system.capacity", lambda device: 5 << 20)
    trainer = make_trainer(deep(), wrap(make_rows([20] * 30 + [4000])))
    with pytest.raises(ValueError, match="The device has 5.0 MiB, but a sequence of 3,998 tokens .* shorten"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize(("vocab", "layers"), [(200, range(6, 7)), (2500, range(1, 6)), (20_000, range(1))])
def test_checkpointing_that_was_asked_for_goes_only_as_far_as_trainers_peak_needs(vocab, layers):
    rows, peaks = make_rows([60, 40, 50, 30] * 2), []
    for kind in (Trainer, LeanTrainer):
        model = with_lora(llama(vocab_size=vocab, num_hidden_layers=6, hidden_size=128, intermediate_size=256))
        expected = reference(model, collate(rows))[1]
        trainer = make_trainer(model, rows, kind, arguments(4, 2, checkpointing={}))
        with Allocations() as made:
            trainer.train()
        peaks.append(made.peak)
    assert_same(trainer.kept.gradients, expected)
    assert len(trainer.plan.counts.checkpointed_layers) in layers and (vocab == 200 or peaks[1] <= peaks[0])
