"""Optimizer state, gradients and trained weights off the device: Trainer's update, within the budget."""

import copy
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

from lean_trainer import LeanTrainer, load_model, save_merged
from lean_trainer.memory import movers, tiers
from lean_trainer.memory.footprint import footprint
from lean_trainer.memory.parking import PIECE_ELEMENTS
from lean_trainer.modules.parts import streamer_of

from ..helpers import Allocations, arguments, assert_same, collate, llama, losses, make_rows, weights, with_lora
from ..models.test_load import assert_same_logits, saved
from ..zoo import tiny_model
from .fake_streams import FakeStreams
from .test_planner import tensors_only  # noqa: F401
from .test_weights import limit_pinned_memory, pytestmark, resident_bytes_of  # noqa: F401

SIZES = {"hidden_size": 128, "num_hidden_layers": 8, "vocab_size": 256, "num_attention_heads": 8}
SIZES |= {"num_key_value_heads": 8}
MODELS = {
    "dense": lambda **other: llama(**SIZES | {"intermediate_size": 512} | other),
    "tied": lambda: llama(**SIZES, intermediate_size=512, tie_word_embeddings=True),
    "experts": lambda: tiny_model("qwen3_moe", **SIZES, num_experts=4, moe_intermediate_size=128),
}
ROWS = make_rows([14, 9, 20, 11])
# The budgets, as multiples of the weights, at which each kind leaves under AdamW.
STATE, GRADIENTS, WEIGHTS = 3.0, 1.8, 0.8
# A large epsilon keeps a rounding error in a tiny gradient from deciding the sign of a whole step.
ADAM = {"optim": "adamw_torch_fused", "adam_epsilon": 1e-3, "weight_decay": 0.1}


@pytest.fixture(autouse=True)
def the_budget_is_the_models_alone(tensors_only, monkeypatch):  # noqa: F811
    monkeypatch.setitem(movers.SLICE_BYTES, "cpu", 1 << 17)
    monkeypatch.setitem(PIECE_ELEMENTS, "cpu", 1 << 14)
    monkeypatch.setattr("lean_trainer.checks.audit._MOST_SAMPLED", 1 << 16)
    monkeypatch.setattr("lean_trainer.checks.pieces.LARGEST_COMPARED", 1 << 15)


def build(model, share=None, kind=LeanTrainer, lean=None, extra=None, **options):
    """With clipping, accumulation and a schedule. `share` is the budget, as a multiple of the weights."""
    defaults = {"max_steps": 3, "learning_rate": 0.01, "lr_scheduler_type": "linear", "max_grad_norm": 0.5, **ADAM}
    extra = dict(extra or {})
    if kind is not Trainer:
        budget = {} if share is None else {"memory_budget": int(footprint(model, "sgd").weights * share)}
        extra["lean"] = budget | (lean or {})
    return kind(model, arguments(1, 4, **defaults | options), collate, ROWS, **extra)


def update_of(trainer, resume=None):
    before = weights(trainer.model)
    trainer.train(resume)
    return {name: each.float() - before[name].float() for name, each in weights(trainer.model).items()}


def norms(trainer):
    return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


def kinds_off_the_device(trainer):
    row = trainer.plan["offload_optimizer"]
    return [kind for kind in ("optimizer state", "gradients", "trained weights") if f"{kind}: " in row.reason]


def assert_like_trainer(make, share, tolerance=1e-3, prepare=lambda trainer: None, lean=None, **options):
    ours, stock = build(make(), share, lean=lean, **options), build(make(), kind=Trainer, **options)
    for trainer in (ours, stock):
        prepare(trainer)
    assert_same(update_of(ours), update_of(stock), tolerance)
    assert norms(ours) == pytest.approx(norms(stock), rel=tolerance, nan_ok=True)
    assert losses(ours) == pytest.approx(losses(stock), rel=tolerance)
    return ours


def held_in_the_store(trainer):
    """By the kernel's own page tables."""
    parking, streamer = trainer._lean_parking, streamer_of(trainer.model)
    homes = [*parking.state_homes(), *parking.gradient_homes()]
    homes += [home for layer in (streamer.layers if streamer else ()) for home in layer.homes]
    return resident_bytes_of([home.tensor for home in homes])


@pytest.mark.parametrize(("share", "kinds"), [(5.0, 0), (STATE, 1), (GRADIENTS, 2), (WEIGHTS, 3)])
def test_what_a_step_touches_least_leaves_first_and_the_update_is_trainers(share, kinds):
    folder = saved(MODELS["dense"]())
    trainer = assert_like_trainer(lambda: load_model(folder), share, lean={"max_tokens_per_forward": 30})
    assert kinds_off_the_device(trainer) == ["optimizer state", "gradients", "trained weights"][:kinds]
    assert trainer.plan["offload_optimizer"].enabled == bool(kinds) and trainer.plan.counts.packs == 6


@settings(max_examples=6, phases=[Phase.generate])
@given(
    st.sampled_from(list(MODELS)),
    st.sampled_from(["adamw_torch", "adamw_torch_fused", "adamw_8bit", "sgd", "adafactor", "rmsprop"]),
    st.floats(0.9, 1.9),
)
def test_any_budget_is_kept_and_the_weights_are_those_of_a_run_without_one(name, optimizer, share):
    folder, peaks = saved(MODELS[name](), name), []
    options = {"optim": optimizer, "max_steps": 2, "learning_rate": 1e-3, "lean": {"max_tokens_per_forward": 20}}
    expected = update_of(build(load_model(folder), **options))
    trainer = build(model := load_model(folder), share, **options)
    before, size = weights(model), footprint(model, "sgd").weights

    def note(*_):
        streamer = streamer_of(model)
        peaks.append(size - (streamer.own_bytes if streamer else 0) + held_in_the_store(trainer) + made.peak)

    for layer in model.model.layers[1::3]:  # inside the layer, so also in its recompute
        next(layer.children()).register_forward_hook(note)
    if streamer_of(model) is not None:
        streamer_of(model).drop_pages()
    with Allocations() as made:
        trainer.train()
    note()
    assert_same({name: each - before[name] for name, each in weights(model).items()}, expected, 2e-3)
    assert max(peaks) <= trainer.lean.memory_budget and trainer.plan["offload_optimizer"].enabled


class Signed(torch.optim.Optimizer):
    """Treats each parameter alone, and reads a mark on it."""

    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                moment = self.state[weight].setdefault("moment", torch.zeros_like(weight)).lerp_(weight.grad, 0.5)
                weight.sub_(moment / moment.norm(), alpha=group["lr"] * getattr(weight, "pace", 1))


class Normalised(Signed):
    @torch.no_grad()
    def step(self, closure=None):
        live = [weight for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        total = sum(weight.grad.norm() for weight in live)
        for weight in live:
            weight.sub_(weight.grad / total, alpha=0.1)


class WithItsOwnOptimizer(LeanTrainer):
    def create_optimizer(self):
        self.optimizer = Normalised(self.model.parameters())


def given_optimizer(kind):
    def prepare(trainer):
        trainer.model.model.layers[2].mlp.up_proj.weight.pace = 3
        trainer.optimizer = kind(trainer.model.parameters())

    return prepare


def torchaos(parameters):
    from torchao.optim import AdamW8bit

    return AdamW8bit(parameters, lr=1e-3, eps=1e-3)


@pytest.mark.parametrize("kind", [Signed, torchaos])
def test_an_unknown_optimizer_that_treats_each_parameter_alone_leaves_too(kind):
    with torch.compiler.set_stance("force_eager"):
        trainer = assert_like_trainer(MODELS["dense"], WEIGHTS, 5e-3, prepare=given_optimizer(kind))
    assert len(kinds_off_the_device(trainer)) == 3


def test_another_optimizer_stays_and_the_plan_or_the_error_says_why():
    why = "Normalised does not treat each parameter alone"

    def half_frozen():
        model = MODELS["dense"]()
        model.model.layers[:7].requires_grad_(False)
        return model

    trainer = assert_like_trainer(half_frozen, 1.2, prepare=given_optimizer(Normalised))
    assert trainer.plan["offload_optimizer"].reason == why and trainer.plan["stream_weights"].enabled
    for share in (STATE, WEIGHTS):
        with pytest.raises(ValueError, match=why):
            build(MODELS["dense"](), share, WithItsOwnOptimizer).train()


@pytest.mark.parametrize("optimizer", ["adamw_torch", "adamw_torch_fused"])
def test_fp16_loss_scaling_skips_the_same_steps(optimizer):
    def with_a_scaler(trainer):
        accelerator = trainer.accelerator
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(trainer.optimizer.optimizer)
        weight = trainer.model.model.layers[3].mlp.up_proj.weight
        weight.register_hook(lambda each: each + torch.inf if trainer.state.global_step == 1 else each)

    trainer = assert_like_trainer(MODELS["dense"], WEIGHTS, prepare=with_a_scaler, optim=optimizer)
    assert trainer.accelerator.scaler.get_scale() == 512 and len(kinds_off_the_device(trainer)) == 3


def test_a_callback_reads_and_changes_the_true_gradient():
    class Edit(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            first, second = (layer.mlp.up_proj.weight for layer in model.model.layers[:2])
            self.kept.append(model.lm_head.weight.grad)
            self.read.append(torch.tensor(first.grad.detach().cpu().numpy()) * (first.grad * first).sum().sign())
            model.get_input_embeddings().weight.grad[:50] = 0
            first.grad.data.T[::2].mul_(3)
            second.grad = second.grad.clamp(min=0)
            torch.nn.utils.clip_grad_value_(model.model.layers[2].parameters(), 1e-4)

    def add(trainer):
        trainer.add_callback(callback := Edit())
        callback.kept, callback.read = [], []
        callbacks.append(callback)

    callbacks = []
    assert_like_trainer(MODELS["dense"], WEIGHTS, prepare=add)
    assert_same(*(dict(enumerate([*each.kept, *each.read])) for each in callbacks), 1e-3)


def test_large_adapters_on_experts_and_a_trained_head_leave():
    folder = saved(MODELS["experts"]())
    options = {"r": 128, "lora_alpha": 8, "modules_to_save": ["lm_head"]}
    trainer = assert_like_trainer(lambda: with_lora(load_model(folder), **options), 0.6)
    assert len(kinds_off_the_device(trainer)) == 3
    trainer.save_model("adapter")
    assert held_in_the_store(trainer) < trainer.lean.memory_budget / 2


@pytest.mark.parametrize(
    ("name", "dtype", "optimizer"),
    [
        ("tied", torch.float32, "adamw_torch"),
        ("experts", torch.bfloat16, "adamw_torch_fused"),
        pytest.param("dense", torch.float32, "adamw_8bit", marks=pytest.mark.slow),
    ],
)
def test_all_that_surrounds_a_step(name, dtype, optimizer):
    folder = saved(MODELS[name]().to(dtype))
    before = {file: file.read_bytes() for file in Path(folder).iterdir()}
    options = {"optim": optimizer, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    share = 0.9 * 4 / dtype.itemsize * (0.6 if dtype.itemsize == 2 else 1)
    trainer = build(model := load_model(folder), share, **options)
    limit = trainer.lean.memory_budget
    with Allocations() as made:
        assert trainer.verify().ok and all(each.grad is None for each in model.parameters())
        trainer.train()
        loss = trainer.evaluate(ROWS)["eval_loss"]
        save_merged(model, "merged")
    assert made.peak + held_in_the_store(trainer) < limit and len(kinds_off_the_device(trainer)) == 3
    for each in ("merged", "out/checkpoint-2"):
        assert_same_logits(AutoModelForCausalLM.from_pretrained(each), copy.deepcopy(model), 0)
    plain = AutoModelForCausalLM.from_pretrained("merged")
    assert loss == pytest.approx(plain(**collate(ROWS)).loss.item(), rel=1e-5 if dtype.itemsize == 4 else 1e-2)

    options["output_dir"] = "again"
    resumed, stock = build(load_model(folder), share, **options), build(load_model(folder), kind=Trainer, **options)
    with Allocations() as made:
        resumed.train("out/checkpoint-1")
    assert made.peak + held_in_the_store(resumed) < limit
    assert all(map(torch.equal, weights(resumed.model).values(), weights(model).values()))
    stock.train("out/checkpoint-1")
    assert stock.state.global_step == 2
    if dtype == torch.float32:
        assert_same(weights(stock.model), weights(model), 1e-4)
    assert before == {file: file.read_bytes() for file in Path(folder).iterdir()}


def test_a_streamed_model_with_some_layers_unfrozen_is_saved_and_resumed_within_the_budget():
    def load():
        model = load_model(folder).requires_grad_(False)
        model.model.layers[-1].mlp.down_proj.requires_grad_(True)
        return model

    folder, options = saved(MODELS["dense"]()), {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    (trainer := build(load(), 0.6, **options)).train()
    (resumed := build(load(), 0.6, **options, output_dir="again")).train("out/checkpoint-1")
    assert_same(weights(resumed.model), weights(trainer.model), 0)
    largest = max(file.stat().st_size for file in Path("out/checkpoint-1").glob("*.safetensors"))
    assert all(largest + held_in_the_store(each) < each.lean.memory_budget for each in (trainer, resumed))


def test_a_full_disk_is_found_before_the_first_step_and_no_file_has_a_name(monkeypatch):
    model, usage = MODELS["dense"](), shutil.disk_usage(".")
    trainer, before = build(model, GRADIENTS, lean={"offload_dir": "store"}), weights(model)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="only 5.0 MiB are free.* set .*offload_dir"):
        patch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=5 << 20))
        trainer.train()
    assert_same(weights(model), before, 0)
    trainer.train()
    assert len(kinds_off_the_device(trainer)) == 2 and not os.listdir("store")


def test_the_plan_gives_the_bytes_and_advises_more_tokens():
    (trainer := build(model := MODELS["dense"](), STATE)).train()
    state = 2 * sum(each.nbytes for each in model.parameters() if each.ndim == 2) / 2**20
    text = trainer.plan["offload_optimizer"].reason
    assert text.startswith(f"optimizer state: 0.0 MiB in host memory and {state:.0f} MiB in files")
    assert f"moves {2 * state:.0f} MiB and writes {state:.0f} MiB" in text


def with_fake_streams(monkeypatch, pinned_room=1 << 40, **options):
    """Each stream has a queue of its own, and all know the pinned buffers."""
    made = []

    def make(device):
        made.append(FakeStreams(**options))
        made[-1].buffers = made[0].buffers
        return made[-1]

    monkeypatch.setattr(tiers, "streams_for", lambda device: make)
    limit_pinned_memory(monkeypatch, pinned_room)
    return made


SHORT = {"max_steps": 2, "lean": {"max_tokens_per_forward": 30}}


@pytest.mark.parametrize(
    ("pinned_room", "optimizer"), [(0, "adamw_torch"), (24 << 20, "adafactor"), (1 << 40, "rmsprop")]
)
def test_copies_are_ordered_from_every_tier(pinned_room, optimizer, monkeypatch):
    made = with_fake_streams(monkeypatch, pinned_room)
    trainer = assert_like_trainer(MODELS["dense"], 1.1, 5e-3, optim=optimizer, learning_rate=1e-4, **SHORT)
    assert not any(each.faults or each.pending for each in made) and streamer_of(trainer.model).trained_bytes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wait", ["send", "_finish"])
def test_removing_a_wait_is_caught(wait, monkeypatch):
    with_fake_streams(monkeypatch, ignored=wait)
    with pytest.raises(AssertionError):
        assert_like_trainer(lambda: MODELS["dense"](num_hidden_layers=4), 2.0, **SHORT)


def test_an_objective_that_asks_for_a_copied_weights_own_gradient_is_refused(monkeypatch):
    class Asking(LeanTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            loss = model(**inputs).loss
            torch.autograd.grad(loss, model.model.layers[1].mlp.up_proj.weight, retain_graph=True, allow_unused=True)
            return loss

    with_fake_streams(monkeypatch)
    with pytest.raises(RuntimeError, match="Call backward.. and read .grad instead"):
        build(MODELS["dense"](), 1.1, Asking).train()


def test_a_users_objective_trains_as_under_trainer():
    class Doubled:
        def compute_loss(self, model, inputs, **kwargs):
            first, second = (
                model(**inputs | {"input_ids": ids}).loss for ids in (inputs["input_ids"], inputs["input_ids"] + 1)
            )
            return first * second + model.model.layers[3].mlp.up_proj.weight.square().mean()

    ours = build(MODELS["dense"](), 0.9, type("Ours", (Doubled, LeanTrainer), {}), max_steps=2)
    stock = type("Stock", (Doubled, Trainer), {})(MODELS["dense"](), ours.args, collate, ROWS)
    assert_same(update_of(ours), update_of(stock), 1e-3)
    assert len(kinds_off_the_device(ours)) == 3
