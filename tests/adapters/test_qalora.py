import pytest
import torch
from peft import LoraConfig, PeftModel

from lean_trainer import get_qalora_model
from lean_trainer.modules.parts import lora_layers

from ..helpers import arguments, assert_same, make_trainer, run_python, train, wake_adapters, weights, with_lora
from .bases import FORMATS, needs_hqq, quantised
from .test_quantised import PROJECTIONS, pefts_gradients

IDS = torch.arange(10, 22)[None]
GROUPS = {"4bit": 64, "4bit nested": 64, "torchao int4": 16}


def build(name, **options):
    base = quantised(name)
    torch.manual_seed(0)
    return wake_adapters(get_qalora_model(base, LoraConfig(r=4, target_modules=PROJECTIONS), **options))


def logits(model):
    with torch.no_grad():
        return {"logits": model.train()(IDS).logits}


@pytest.mark.parametrize("name", ["dense", *FORMATS])
def test_it_trains_saves_an_ordinary_adapter_and_resumes(name):
    size = GROUPS.get(name, 32)
    assert lora_layers(build(name))[0].lora_A["default"].pooled.shape == (4, 64 // size)
    assert_same(train(build(name)).kept.gradients, pefts_gradients(build(name)))

    def run(resume):
        model = build(name)
        args = arguments(2, 1, max_steps=3, optim="adamw_torch", save_strategy="steps", save_steps=1)
        make_trainer(model, args=args).train(resume)
        return model

    model = run(None)
    assert_same(logits(PeftModel.from_pretrained(quantised(name), "out/checkpoint-3")), logits(model))
    assert_same(weights(run("out/checkpoint-1")), weights(model), 0)


def test_the_adapter_reads_group_averages():
    down, x = lora_layers(build("dense", group_size=4))[0].lora_A["default"], torch.randn(3, 64)
    torch.testing.assert_close(down(x), 4 * x.view(3, 16, 4).mean(2) @ down.pooled.T)


@pytest.mark.slow
def test_it_loads_without_this_package_and_merges_into_a_dense_base():
    quantised("dense").save_pretrained("dense")
    model = build("dense")
    model.save_pretrained("adapter")
    expected = logits(model)
    script = (
        "import sys; sys.modules['lean_trainer'] = None; import torch, peft, transformers;"
        "model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained('dense'), 'adapter');"
        "torch.save({'logits': model(torch.arange(10, 22)[None]).logits.detach()}, 'logits.pt')"
    )
    run_python("-c", script)
    assert_same(torch.load("logits.pt"), expected)
    assert_same(logits(model.merge_and_unload()), expected)


@needs_hqq
@pytest.mark.parametrize("size", [None, 64])
def test_merging_folds_into_hqq_zero_points(size):
    model = build("hqq", group_size=size)
    expected, base = logits(model), lora_layers(model)[0].base_layer
    codes = base.W_q.clone()
    model.merge_adapter()
    model.unmerge_adapter()
    assert_same(logits(model), expected)
    merged = model.merge_and_unload()
    assert merged.model.layers[0].self_attn.q_proj is base and torch.equal(base.W_q, codes)
    assert_same(logits(merged), expected)
    assert not torch.allclose(logits(quantised("hqq"))["logits"], expected["logits"], atol=1e-3)


@needs_hqq
def test_groups_finer_than_hqqs_cannot_be_folded():
    with pytest.raises(ValueError, match="cannot be folded"):
        build("hqq", group_size=16).merge_and_unload()


def test_a_group_size_that_does_not_divide_is_refused_and_the_model_is_kept():
    model = quantised("dense")
    with pytest.raises(ValueError, match="48 does not divide the 64 inputs of model.layers.0.self_attn.q_proj"):
        get_qalora_model(model, LoraConfig(target_modules=PROJECTIONS), group_size=48)
    assert not lora_layers(model) and all(parameter.requires_grad for parameter in model.parameters())
    assert not hasattr(model, "peft_config")


def test_an_ordinary_adapter_does_not_load_as_a_pooled_one():
    with_lora(quantised("dense"), target_modules=PROJECTIONS).save_pretrained("plain")
    with pytest.raises(ValueError, match="not a QA-LoRA adapter"):
        build("dense").load_adapter("plain", "default")
