import pytest

from lean_trainer.ops import cross_entropy, kernel_choice


@pytest.fixture(autouse=True)
def without_triton(monkeypatch):
    monkeypatch.setattr(kernel_choice, "checked_row_step", lambda *args: cross_entropy.torch_row_step)
