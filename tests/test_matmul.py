import pytest
import torch

from lean_trainer import matmul

from .helpers import Allocations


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
