import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lean_trainer import compat, fused_linear_cross_entropy
from lean_trainer.layers.lora import fused_lora
from lean_trainer.modules.parts import lora_layers
from lean_trainer.ops import matmul

from ..checks.test_foreign_code import same_as_trainer
from ..helpers import Allocations, assert_same, gradients, llama, shared_rows, with_lora


@pytest.fixture(params=[True, False], ids=["emulated", "native"])
def emulated(request, monkeypatch):
    monkeypatch.setattr(matmul, "_cpu_emulates", lambda dtype: request.param and dtype.itemsize == 2)
    monkeypatch.setattr(matmul, "_BLOCK", 16)
    return request.param


def operands(dtype, rows=37, inner=50, columns=41):
    torch.manual_seed(0)
    return torch.randn(rows, inner).to(dtype), torch.randn(columns, inner).to(dtype).T


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("start", [None, "bias", "itself"])
def test_a_product_is_the_exact_one_rounded_once(emulated, dtype, start):
    left, right = operands(dtype)
    out = torch.full((37, 41), torch.nan if start != "itself" else 3.0, dtype=dtype)
    start = {None: None, "bias": torch.randn(41).to(dtype), "itself": out}[start]
    exact = 0.5 * left.double() @ right.double() + (0 if start is None else start.double())
    assert matmul.product_into(out, left, right, start, 0.5) is out
    torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-5)


def test_no_rows_give_a_zero_sum(emulated):
    assert not matmul.product(*operands(torch.bfloat16, inner=0)).any()
    assert matmul.product(*operands(torch.bfloat16, rows=0)).shape == (0, 41)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_wide_sum_needs_no_temporary_of_its_size(emulated, dtype):
    left, right = operands(dtype, rows=2000)
    total = torch.full((2000, 41), 1000.0)
    with Allocations() as made:
        matmul.add_product(total, left, right)
    assert made.peak < total.nbytes / 10
    torch.testing.assert_close(total - 1000, left.float() @ right.float(), rtol=torch.finfo(dtype).eps, atol=1e-3)


class Matmuls(TorchDispatchMode):
    """The dtypes in which matrix products run."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.dtypes.add(args[1].dtype)
        return func(*args, **(kwargs or {}))


def test_the_loss_and_fused_lora_avoid_emulation_and_keep_stocks_gradients(emulated):
    def step(model, fused):
        with fused_lora(lora_layers(model) if fused else []), Matmuls() as seen:
            hidden = model.base_model.model.model.layers[0].mlp(x.to(model.dtype))
            if fused:
                loss = fused_linear_cross_entropy(hidden, model.lm_head.weight, labels)
            else:
                loss = torch.nn.functional.cross_entropy(model.lm_head(hidden), labels)
            loss.backward()
        return gradients(model), seen.dtypes

    model = with_lora(llama()).bfloat16()
    model.lm_head.requires_grad_()
    x, labels = torch.randn(40, 32, generator=torch.Generator().manual_seed(0)).bfloat16(), torch.arange(40)
    expected = step(copy.deepcopy(model).float(), False)[0]
    got, dtypes = step(model, True)
    assert dtypes == {torch.float32 if emulated else torch.bfloat16}
    assert_same(got, expected, 4 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("adapters", [True, False], ids=["lora", "full"])
def test_onednn_gives_stocks_gradients_and_never_gets_a_slice_of_a_matrix(adapters, monkeypatch):
    real, weights = compat.onednn_linear, []
    monkeypatch.setattr(matmul, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(matmul, "_NARROWEST", 16)
    monkeypatch.setattr(matmul, "_BLOCK", 4)
    monkeypatch.setattr(
        compat, "onednn_linear", lambda x, weight, bias: weights.append(weight.detach()) or real(x, weight, bias)
    )
    same_as_trainer(lambda: with_lora(llama()) if adapters else llama(), shared_rows())
    assert weights and all(weight.is_contiguous() or weight.T.is_contiguous() for weight in weights)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_takes_the_frozen_weights_products_in_both_passes(monkeypatch):
    real, calls, model = compat.onednn_linear, [], with_lora(llama())
    monkeypatch.setattr(matmul, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(matmul, "_NARROWEST", 16)
    monkeypatch.setattr(compat, "onednn_linear", lambda *args: calls.append(args) or real(*args))
    with fused_lora(lora_layers(model)):
        output = model.base_model.model.model.layers[0].mlp(torch.ones(40, 32, requires_grad=True))
        assert len(calls) == 3
        output.sum().backward()
    assert len(calls) == 6
