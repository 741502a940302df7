import pytest

from lean_trainer.ops import kernel_choice


@pytest.fixture(autouse=True)
def without_triton(monkeypatch):
    monkeypatch.setattr(kernel_choice, "has_triton", lambda: False)
