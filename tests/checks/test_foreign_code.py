"""Inputs on which Trainer is right and a careless saving would be wrong. Each must match it at every step."""

import copy
import threading
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from peft import IA3Config, LoraConfig, get_peft_model
from torch.ao.quantization import FakeQuantize
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaForCausalLM, Trainer, TrainerCallback
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from lean_trainer import LeanMixin, LeanTrainer
from lean_trainer.layers import gated_mlp
from lean_trainer.probes.backbone import Probe
from lean_trainer.probes.origin import read_origin

from ..helpers import (
    arguments,
    assert_same,
    assert_step_matches,
    collate,
    in_a_check,
    llama,
    losses,
    make_rows,
    make_trainer,
    reference,
    shared_rows,
    train,
    wake_adapters,
    weights,
    with_lora,
)
from ..runner.test_unpad import forward, one_pass, trainer_for
from ..zoo import VOCAB, tiny_model


class EveryStep(TrainerCallback):
    """Keeps each step's gradients, and tells the modules that follow a schedule which step it is."""

    def __init__(self):
        self.gradients = []

    def on_step_begin(self, args, state, control, model, **kwargs):
        for module in model.modules():
            if hasattr(module, "step"):
                module.step = state.global_step

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradients.append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})


@contextmanager
def our_warnings():
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if "lean_trainer" in each.filename]


def same_as_trainer(
    build, rows=None, base=Trainer, steps=2, shape=(2, 4), callbacks=tuple, lean=None, tolerance=1e-4, **options
):
    """Returns our trainer, with the warnings that it gave as `warned`."""
    runs, collator = [], options.pop("collator", collate)
    for kind, extra in ((type("Ours", (LeanMixin, base), {}), {"lean": lean}), (base, {})):
        keeper, args = EveryStep(), arguments(*shape, max_steps=steps, **options)
        with our_warnings() as warned:
            trainer = train(build(), rows, kind, args, collator, callbacks=[keeper, *callbacks()], **extra)
        trainer.warned = warned
        runs.append((trainer, keeper.gradients))
    for got, expected in zip(runs[0][1], runs[1][1], strict=True):
        assert_same(got, expected, tolerance)
    assert losses(runs[0][0]) == pytest.approx(losses(runs[1][0]), rel=tolerance)
    runs[0][0].stock = runs[1][0]
    return runs[0][0]


@pytest.mark.parametrize("checkpointing", [None, {}])
def test_activated_lora(checkpointing):
    rows = [
        {"input_ids": r["input_ids"][:3] + [150, 151] + r["input_ids"], "labels": [-100] * 5 + r["input_ids"]}
        for r in make_rows()
    ]
    build = lambda: with_lora(llama(), alora_invocation_tokens=[150, 151], task_type="CAUSAL_LM")  # noqa: E731
    trainer = same_as_trainer(build, rows, checkpointing=checkpointing)
    assert "ALora" in trainer.plan["regroup"].reason and trainer.plan["fused_loss"].enabled
    if checkpointing is None:
        assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(
            reference(trainer.model, collate(rows))[0], rel=1e-5
        )


def with_term(term, start=0):
    class Penalised(LlamaForCausalLM):
        step = 0

        def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
            outputs = super().forward(input_ids, attention_mask, labels=labels, **kwargs)
            if self.training and labels is not None and self.step >= start:
                outputs.loss = term(self, outputs, labels)
            return outputs

    def build():
        model = llama()
        model.__class__ = Penalised
        return model

    return build


def mean_over_sequences(model, outputs, labels):
    each = F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return (each.sum(1) / (labels[:, 1:] != -100).sum(1)).mean()


def every_other_target(model, outputs, labels):
    labels = labels.masked_fill(labels % 2 == 0, -100).index_copy(
        1, torch.tensor([1]), torch.full_like(labels[:, :1], 9)
    )
    return F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


TERMS = {
    "z-loss": lambda model, outputs, labels: outputs.loss + 0.05 * outputs.logits.logsumexp(-1).square().mean(),
    "growing": lambda model, outputs, labels: outputs.loss + 0.1 * model.step * model.lm_head.weight.square().sum(),
    "halved": lambda model, outputs, labels: outputs.loss / 2,
    "mean over sequences": mean_over_sequences,
    "fewer targets": every_other_target,
}


@pytest.mark.falls_back
@pytest.mark.parametrize("name", TERMS)
@pytest.mark.parametrize(("start", "audit"), [(0, True), (2, True), (2, False)])
def test_a_term_that_only_training_adds_at_any_step(name, start, audit):
    trainer = same_as_trainer(
        with_term(TERMS[name], start), steps=3, shape=(1, 8) if "mean" in name else (2, 4), lean={"audit": audit}
    )
    assert "not a mean over tokens" in trainer.plan["regroup"].reason and trainer.plan["fused_layers"].enabled
    assert sum("regroup" in text for text in trainer.warned) == 1


class Mixing(torch.nn.Module):
    def __init__(self, inner, mix):
        super().__init__()
        self.inner, self.mix, self.step, self.gate = inner, mix, 0, torch.nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.mix(self, self.inner(x))


def top_half(module, y):
    norms = y.norm(dim=-1, keepdim=True)
    return y * (norms >= norms.median(1, keepdim=True).values) if module.training else y


MIXES = {
    "top half in train mode": top_half,
    "on a schedule": lambda module, y: y + 0.5 * y.cumsum(1) if module.step >= 2 else y,
    "only on many tokens": lambda module, y: y + y.mean(1, keepdim=True) if y.shape[1] > 60 else y,
    "through a gate that starts at zero": lambda module, y: y + module.gate * y.mean(1, keepdim=True),
}


def mixing(mix):
    model = llama()
    model.model.layers[0].mlp = Mixing(model.model.layers[0].mlp, mix)
    return model


@pytest.mark.falls_back
@pytest.mark.parametrize("name", MIXES)
@pytest.mark.parametrize("base", [Trainer, trainer_for(one_pass)], ids=["token mean", "custom"])
def test_a_module_that_mixes_positions(name, base):
    trainer = same_as_trainer(lambda: mixing(MIXES[name]), base=base, steps=3)
    assert all(trainer.plan[saving].enabled for saving in ("fused_loss", "fused_layers"))
    assert len(trainer.warned) <= 2 and "probed again" in trainer.warned[0]


@pytest.mark.falls_back
@pytest.mark.parametrize("start", [0, 2])
def test_a_hook_that_begins_to_mix(start):
    def build():
        mlp = (model := llama()).model.layers[0].mlp
        mlp.step = 0
        mlp.register_forward_hook(lambda module, args, y: y + y.mean(1, keepdim=True) if module.step >= start else None)
        return model

    assert not same_as_trainer(build, steps=3).plan["regroup"].enabled


def test_foreign_code_that_treats_positions_alone_keeps_every_saving_and_is_audited_on_schedule():
    trainer = same_as_trainer(lambda: mixing(lambda module, y: y.tanh()), shared_rows(), steps=5)
    (warning,) = trainer.warned
    assert "before every step" in warning and "the class Mixing" in warning and trainer.plan["share_prefixes"].enabled
    assert not same_as_trainer(lambda: mixing(lambda module, y: y.tanh()), lean={"audit": False}).warned
    assert trainer.plan["audit"].reason.startswith("3 comparisons")
    assert train(llama(), args=arguments(max_steps=5)).plan["audit"].reason.startswith("1 comparison ")


@pytest.mark.falls_back
def test_the_audit_switches_off_only_the_saving_at_fault(monkeypatch):
    silu = gated_mlp.ACTIVATIONS[0]
    wrong = silu._replace(backward=lambda *args: 1.2 * silu.backward(*args))
    monkeypatch.setattr(gated_mlp, "ACTIVATIONS", [wrong])
    trainer = same_as_trainer(lambda: with_lora(llama()), shared_rows())
    assert len(trainer.warned) == 1 and "audit" in trainer.plan["fused_layers"].reason
    assert all(trainer.plan[name].enabled for name in ("fused_loss", "fused_lora", "regroup", "share_prefixes"))


def test_a_leak_too_small_for_half_precisions_bound_is_found():
    def leak(module, y):
        return y + 0.03 * y.roll(1, 1) * (torch.arange(y.shape[1]) > 0)[:, None]  # causal, yet across sequences

    backbone = mixing(leak).bfloat16().model
    found = Probe(backbone, backbone, torch.device("cpu"), read_origin(backbone)).run()
    assert not found.no_splitting and found.no_packing


class Counter(torch.nn.Module):
    def __init__(self, inner, in_buffer):
        super().__init__()
        self.inner, self.calls = inner, torch.nn.Buffer(torch.zeros(())) if in_buffer else 0

    def forward(self, x):
        self.calls += 1
        return self.inner(x) * (1 + 0.1 * float(self.calls))


@pytest.mark.falls_back
@pytest.mark.parametrize("base", [Trainer, trainer_for(one_pass)], ids=["token mean", "custom"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda mlp: torch.nn.Sequential(mlp, FakeQuantize()),
        lambda mlp: Counter(mlp, False),
        lambda mlp: Counter(mlp, True),
    ],
    ids=["observer", "counter", "buffer"],
)
def test_state_that_a_forward_moves(wrap, base):
    def build():
        model = llama()
        model.model.layers[0].mlp = wrap(model.model.layers[0].mlp)
        return model

    trainer = same_as_trainer(build, base=base, lean={"fused_layers": False})
    for ours, theirs in zip(trainer.model.buffers(), trainer.stock.model.buffers(), strict=True):
        torch.testing.assert_close(ours, theirs)


@pytest.mark.falls_back
@pytest.mark.parametrize(
    "derive", [lambda z: z.detach(), lambda z: z.detach().log_softmax(-1)], ids=["logits", "derived"]
)
def test_logits_that_are_kept_have_the_values_that_they_had(derive):
    def loss(trainer, model, inputs):
        logits, earlier = forward(model, inputs).logits, vars(trainer).get("earlier")
        trainer.earlier = derive(logits[:, :3])
        return one_pass(trainer, model, inputs) + (0 if earlier is None else F.mse_loss(logits[:, :3], earlier))

    trainer = same_as_trainer(llama, base=trainer_for(loss), steps=3, shape=(8, 1), learning_rate=1.0)
    torch.testing.assert_close(trainer.earlier.sum(-1), trainer.stock.earlier.sum(-1), rtol=1e-3, atol=1e-3)


@pytest.mark.falls_back
@pytest.mark.parametrize(
    "build",
    [lambda: tiny_model("gpt2", attn_implementation="eager"), lambda: with_lora(llama(attn_implementation="eager"))],
    ids=["gpt2", "llama"],
)
@pytest.mark.parametrize(
    "first", [one_pass, lambda trainer, model, inputs: model(**inputs).loss], ids=["gather", "own"]
)
def test_a_loss_that_differentiates_a_gradient(build, first):
    def penalised(trainer, model, inputs):
        loss = first(trainer, model, inputs)
        slopes = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], create_graph=True)
        return loss + 0.5 * sum(slope.square().sum() for slope in slopes)

    same_as_trainer(build, base=trainer_for(penalised))


@pytest.mark.parametrize(
    "options",
    [{"neftune_noise_alpha": 5.0}, {"kind": type("Ours", (trainer_for(one_pass), LeanTrainer), {})}],
    ids=["neftune", "custom"],
)
def test_auto_find_batch_size(options):
    def too_large(module, args):
        if args[0].shape[:2].numel() > 70 and not in_a_check():
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model, kind = llama(), options.get("kind", LeanTrainer)
    model.model.layers[0].register_forward_pre_hook(too_large)
    args = arguments(8, 1, auto_find_batch_size=True, neftune_noise_alpha=options.get("neftune_noise_alpha"))
    trainer = train(model, kind=kind, args=args)
    assert trainer.state.global_step == 1 and trainer.state.train_batch_size < 8


def test_two_trainers_in_two_threads():
    models, meeting = [with_lora(llama()), tiny_model("gemma2")], threading.Barrier(2, timeout=60)
    rows, before = [make_rows(), shared_rows()], set(ALL_ATTENTION_FUNCTIONS)
    expected = [reference(model, collate(own))[1] for model, own in zip(models, rows, strict=True)]
    trainers = [
        make_trainer(model, own, args=arguments(checkpointing={})) for model, own in zip(models, rows, strict=True)
    ]
    for model in models:  # both are inside a layout at once, in forward and again in backward
        layer = next(module for name, module in model.named_modules() if name.endswith("layers.0.input_layernorm"))
        layer.register_forward_pre_hook(lambda *args: None if in_a_check() else [meeting.wait(), None][1])
    threads = [threading.Thread(target=trainer.train) for trainer in trainers]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for trainer, own in zip(trainers, expected, strict=True):
        assert_same(trainer.kept.gradients, own)
        assert trainer.plan.counts.packed
    assert set(ALL_ATTENTION_FUNCTIONS) == before


@pytest.mark.parametrize("tied", [True, False])
def test_a_callback_resizes_the_vocabulary(tied):
    class Resize(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            torch.manual_seed(0)
            model.resize_token_embeddings(VOCAB + 8, mean_resizing=False)

    later = [{key: [*row[key], VOCAB + 3] for key in row} for row in make_rows()]
    trainer = same_as_trainer(
        lambda: llama(tie_word_embeddings=tied), make_rows() + later, callbacks=lambda: [Resize()]
    )
    assert trainer.plan["fused_loss"].enabled and trainer.plan["regroup"].enabled


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "gemma2", "qwen3_moe", "gpt2", "lfm2", "gpt_oss"])
def test_the_audit_raises_no_false_alarm_in_bf16_or_with_dropout(model_type):
    model = tiny_model(model_type, attention_dropout=0.3).bfloat16()
    model = with_lora(
        model, lora_dropout=0.3 * (model_type not in ("mixtral", "qwen3_moe"))
    )  # PEFT has none for experts
    with our_warnings() as warned:
        assert train(model, shared_rows(), args=arguments(bf16=True)).plan["audit"].enabled
    assert not warned


def test_the_audit_allows_for_a_model_that_amplifies_rounding():
    model = tiny_model("cpmant").bfloat16()  # one rounding step moves its own gradient by about 100%
    assert train(model, shared_rows(), args=arguments(bf16=True)).plan["fused_layers"].enabled


@pytest.mark.falls_back
def test_the_audit_still_catches_a_wrong_backward_in_bf16(monkeypatch):
    silu = gated_mlp.ACTIVATIONS[0]
    wrong = silu._replace(backward=lambda gradient, x: -3 * silu.backward(gradient, x))
    monkeypatch.setattr(gated_mlp, "ACTIVATIONS", (wrong,))
    with pytest.warns(UserWarning, match="fused_layers fell back.*in the audit"):
        train(llama().bfloat16(), shared_rows(), args=arguments(bf16=True))


def test_the_z_loss_of_the_config_keeps_batches_whole_even_where_the_probe_sees_none():
    assert "z-loss" in assert_step_matches(llama(z_loss_coefficient=0.1)).plan["regroup"].reason


class Unfreeze(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        model.get_output_embeddings().weight.requires_grad_(True)


class Generate(TrainerCallback):
    def on_substep_end(self, args, state, control, model, **kwargs):
        model.generate(input_ids=torch.tensor([[9, 10]]), max_new_tokens=2, do_sample=False)


class SwapActivation(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        next(module for name, module in model.named_modules() if name.endswith("mlp")).act_fn = torch.nn.Tanh()


class ChangeEpsilon(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        next(module for name, module in model.named_modules() if name.endswith("layernorm")).variance_epsilon = 0.009


def adapted(config):
    def adapt(model):
        torch.manual_seed(1)
        return wake_adapters(get_peft_model(model, copy.deepcopy(config)))

    return adapt


PARTS = {
    "model": [
        llama,
        with_term(TERMS["z-loss"], 1),
        with_term(mean_over_sequences),
        lambda: mixing(MIXES["on a schedule"]),
        lambda: mixing(top_half),
    ],
    "adapter": [
        lambda model: model,
        with_lora,
        adapted(LoraConfig(r=2, use_dora=True)),
        adapted(IA3Config(init_ia3_weights=False)),
    ],
    "objective": [Trainer, trainer_for(one_pass), trainer_for(lambda t, m, x: m(**x).loss.sqrt())],
    "keys": [
        lambda batch: {},
        lambda batch: {"token_type_ids": torch.zeros_like(batch["input_ids"])},
        lambda batch: {"position_ids": batch["attention_mask"].cumsum(1) + 2},
        lambda batch: {"length": batch["attention_mask"].sum(1)},
    ],
    "callback": [TrainerCallback, Unfreeze, Generate, SwapActivation, ChangeEpsilon],
    "rows": [make_rows, shared_rows],
    "side": ["left", "right"],
    "checkpointing": [None, {}],
}


@pytest.mark.falls_back
@settings(max_examples=25, phases=[Phase.generate])
@given(st.fixed_dictionaries({name: st.sampled_from(choices) for name, choices in PARTS.items()}))
@pytest.mark.slow
def test_any_mixture_of_objectives_terms_keys_adapters_and_callbacks(parts):
    def collator(rows):
        return (batch := collate(rows, side=parts["side"])) | parts["keys"](batch)

    same_as_trainer(
        lambda: parts["adapter"](parts["model"]()),
        parts["rows"](),
        parts["objective"],
        steps=3,
        shape=(4, 2),
        callbacks=lambda: [parts["callback"]()],
        collator=collator,
        checkpointing=parts["checkpointing"],
    )


class Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text", "gemma3_text"])
def test_the_checks_cost_the_same_at_any_depth(model_type):
    """With streamed weights, each pass through a layer would read it."""

    def products(layers, steps):
        kinds = getattr(tiny_model(model_type).config, "layer_types", None)
        options = {"layer_types": (kinds * layers)[:layers]} if kinds else {}
        model = with_lora(tiny_model(model_type, num_hidden_layers=layers, **options))
        counter, rows = Products(), shared_rows()

        class Counting(TrainerCallback):
            def on_train_begin(self, *args, **kwargs):
                counter.__enter__()

            def on_train_end(self, *args, **kwargs):
                counter.__exit__(None, None, None)

        if steps == 1:
            assert_step_matches(model, rows, tolerance=1e-4, callbacks=[Counting()])
        else:
            train(model, rows, args=arguments(max_steps=steps), callbacks=[Counting()])
        return counter.count

    shallow, deep = (2 * products(layers, 1) - products(layers, 2) for layers in (8, 16))
    assert shallow == deep > 0


@pytest.mark.falls_back
def test_a_layer_in_the_middle_that_is_unlike_the_others_is_checked():
    model = llama(num_hidden_layers=6)
    model.model.layers[3].mlp.register_forward_hook(lambda module, args, output: output + output.mean(1, keepdim=True))
    ours, stock = (train(copy.deepcopy(model), kind=kind, args=arguments(8, 1)) for kind in (LeanTrainer, Trainer))
    assert_same(ours.kept.gradients, stock.kept.gradients)
    assert not ours.plan["regroup"].enabled


# Foreign code at the real length


def mixes_far_neighbours(y):
    return y + y.roll(1, 1) * (torch.arange(y.shape[1]) >= 256)[:, None]


class FarMixingMLP(modeling_llama.LlamaMLP):
    def forward(self, x):
        return 8 * mixes_far_neighbours(super().forward(x)) if x.shape[1] > 256 else super().forward(x)


def far_mixing(dtype=torch.float32):
    model = llama(max_position_embeddings=4096)
    model.model.layers[0].mlp.__class__ = FarMixingMLP
    return model.to(dtype)


@pytest.mark.usefixtures("checkpointing_as_asked")
@pytest.mark.falls_back
@pytest.mark.parametrize("base", [Trainer, trainer_for(one_pass)], ids=["token mean", "custom"])
@pytest.mark.parametrize(
    "lengths", [[600, 500] * 3, [30, 20] * 2 + [200, 190]], ids=["long rows", "a long pack at step 3"]
)
@pytest.mark.parametrize("checkpointing", [None, {}])
def test_a_module_that_mixes_positions_only_in_long_sequences(base, lengths, checkpointing):
    trainer = same_as_trainer(far_mixing, make_rows(lengths), base, 3, (2, 1), checkpointing=checkpointing)
    has_a_pack_for_each_row = base is Trainer and lengths[0] == 600
    assert has_a_pack_for_each_row or "at the real length" in trainer.plan["unpad"].reason


@pytest.mark.falls_back
def test_in_half_precision_that_is_told_from_rounding():
    rows, args = make_rows([200, 190]), arguments(2, 1, bf16=True)
    assert not train(with_lora(far_mixing(torch.bfloat16)), rows, args=args).plan["regroup"].enabled
    sound = with_lora(mixing(lambda module, y: y.tanh()).bfloat16())
    assert train(sound, rows, args=args).plan["regroup"].enabled


PATCHES = {
    "an MLP": (modeling_llama.LlamaMLP, "forward", lambda stock: lambda self, x: 3 * stock(self, x)),
    "a norm": (modeling_llama.LlamaRMSNorm, "forward", lambda stock: lambda self, x: stock(self, x).tanh()),
    "a linear layer": (torch.nn.Linear, "forward", lambda stock: lambda self, x: 1.2 * stock(self, x)),
    "a function": (modeling_llama, "rotate_half", lambda stock: lambda x: -stock(x)),
}


@pytest.mark.falls_back
@pytest.mark.parametrize("name", PATCHES)
@pytest.mark.parametrize("base", [Trainer, trainer_for(one_pass)], ids=["token mean", "custom"])
def test_a_callback_that_patches_a_librarys_code(name, base, monkeypatch):
    owner, attribute, wrap = PATCHES[name]
    stock = getattr(owner, attribute)

    class Patch(TrainerCallback):
        def on_step_end(self, args, state, *others, **kwargs):
            if state.global_step != 2:
                monkeypatch.setattr(owner, attribute, wrap(stock) if state.global_step == 1 else stock)

    same_as_trainer(lambda: with_lora(llama()), base=base, steps=3, callbacks=lambda: [Patch()])


def test_a_head_whose_adapter_a_callback_has_merged_gets_no_gradient():
    class Merge(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 1:
                model.get_output_embeddings().merge()

    build = lambda: with_lora(llama(), target_modules=["lm_head", "q_proj"])  # noqa: E731
    trainer = same_as_trainer(build, callbacks=lambda: [Merge()], optim="adamw_torch", learning_rate=1e-3)
    assert trainer.kept.gradients.keys() == trainer.stock.kept.gradients.keys()
    assert_same(weights(trainer.model), weights(trainer.stock.model), 1e-4)
