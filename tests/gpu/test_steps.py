"""A Llama of real proportions on a real card: the rounding of each precision, and the allocator's own peak."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer

from lean_trainer import load_model, save_merged
from lean_trainer.memory.footprint import DEVICE_RESERVE

from ..helpers import assert_same, collate, make_rows, pretrained, reference, with_lora
from ..runner.test_mixers import behind_one_prompt
from .steps import assert_rounds_like_trainer, error, half, peak_of, real_llama, run

pytestmark = pytest.mark.gpu
ROWS = make_rows([700, 90, 333, 1024, 17, 512, 260, 41])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("rows", [ROWS, behind_one_prompt(8, 600)], ids=["uneven", "one prompt"])
def test_half_precision_rounds_no_worse_than_under_trainer(dtype, method, rows):
    model = pretrained(real_llama(), device_map="cuda", dtype=dtype if method == "lora" else torch.float32)
    trainer = assert_rounds_like_trainer(with_lora(model) if method == "lora" else model, rows, dtype)
    assert "call a layer" in trainer.plan["regroup"].reason and trainer.verify().ok


def test_tf32_rounds_no_worse_than_under_trainer(request):
    model = with_lora(pretrained(real_llama(), device_map="cuda"))
    truth = reference(model, collate(ROWS))[1]
    request.addfinalizer(lambda: setattr(torch.backends, "fp32_precision", "none"))
    torch.backends.fp32_precision = "tf32"
    stock, ours = run(copy.deepcopy(model), ROWS, kind=Trainer), run(model, ROWS)
    assert error(ours.kept.gradients, truth) <= 2 * error(stock.kept.gradients, truth) + 1e-6


def test_a_step_takes_under_half_of_trainers_memory():
    def peak(**options):
        model = with_lora(pretrained(real_llama(), device_map="cuda", dtype=half()))
        return peak_of(lambda: run(model, ROWS, half(), (8, 1), **options))[1]

    assert peak() < peak(kind=Trainer) / 2


@pytest.mark.parametrize("room", [1500, 700, 400, 360])
def test_the_allocators_peak_stays_within_the_budget(room):
    """From all layers resident, through checkpoints and offload, to streamed weights."""
    real_llama(hidden_size=1024, intermediate_size=4096, num_hidden_layers=12).to(half()).save_pretrained("base")
    rows = make_rows([2000, 300, 1200, 64])
    twin = with_lora(AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32))
    truth = {name: each.cpu() for name, each in reference(copy.deepcopy(twin).cuda(), collate(rows))[1].items()}

    def train():
        model = with_lora(AutoModelForCausalLM.from_pretrained("base"))
        return run(model, rows, half(), (2, 2), lean={"memory_budget": DEVICE_RESERVE + (room << 20)})

    trainer, peak = peak_of(train)
    assert peak <= room << 20, trainer.plan
    assert error(trainer.kept.gradients, truth) < 0.05
    assert trainer.plan["stream_weights"].enabled == (room <= 400)


def test_qlora_trains_like_trainer_and_exports():
    pytest.importorskip("bitsandbytes")
    real_llama().to(half()).save_pretrained("base")
    ours, stock = (with_lora(load_model("base", load_in_4bit=True)) for _ in range(2))
    trainer = run(ours, ROWS, half())
    assert_same(trainer.kept.gradients, run(stock, ROWS, half(), kind=Trainer).kept.gradients, 0.05)
    assert trainer.plan["fused_lora"].enabled and trainer.verify().ok
    save_merged(ours, "merged")
    ids = torch.tensor([ROWS[1]["input_ids"]], device="cuda")
    exported = AutoModelForCausalLM.from_pretrained("merged", device_map="cuda")
    assert_same({"": exported(ids).logits}, {"": ours(ids).logits}, 0.05)


@pytest.mark.parametrize("optimizer", ["adamw_torch_fused", "adamw_torch", "adamw_8bit", "paged_adamw_8bit"])
def test_half_precision_weights_learn_as_fp32_ones_do(optimizer):
    if "8bit" in optimizer:
        pytest.importorskip("bitsandbytes")

    def loss(model):
        """In a new model, as accelerate leaves autocast on the trained one, which would round its weights."""
        plain = real_llama().cuda()
        plain.load_state_dict(model.state_dict())
        return reference(plain, collate(ROWS))[0]

    def fall(model):
        before = loss(model)
        run(model, ROWS, half(), optim=optimizer, learning_rate=2e-6, max_steps=8, max_grad_norm=1.0)
        return before - loss(model)

    model = pretrained(real_llama(), device_map="cuda", dtype=half())
    assert fall(copy.deepcopy(model)) == pytest.approx(fall(model.float()), rel=0.05)
