import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))])
)
gc.set_threshold(100_000)  # as in startup/sitecustomize.py
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for subprocesses: spinning threads on a busy core are many times slower


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` imports only the files that have such tests, and so needs neither trl nor datasets."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None
    return None


def pytest_configure(config):
    if config.option.markexpr == "gpu":  # or `from_pretrained` would download kernels
        os.environ.setdefault("USE_HUB_KERNELS", "0")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="fail a test that is skipped, unless it needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"This test must run here. {report.longrepr[2]}"
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tokenizer_of_few_words():
    from transformers import AutoTokenizer

    from .helpers import ROOT

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return tokenizer.train_new_from_iterator([(ROOT / "tests/released/v0_3/manual.py").read_text()], 512)


@pytest.fixture
def small_model(tmp_path, tokenizer_of_few_words):
    """The folder of a tiny Llama with a real chat template, and a tokenizer of few words."""
    from .helpers import llama

    model = llama(vocab_size=len(tokenizer_of_few_words), hidden_size=64, intermediate_size=128, head_dim=32)
    for part in (model, tokenizer_of_few_words):
        part.save_pretrained(tmp_path / "small")
    return str(tmp_path / "small")


@pytest.fixture
def checkpointing_as_asked(monkeypatch):
    """For a test of the recompute on a tiny model, which would fit within the stock trainer's peak without one."""
    monkeypatch.setattr("lean_trainer.runner.planner.Planner.stay_within_stock", lambda planner, micro_batch: None)


@pytest.fixture(autouse=True)
def quick_collections():
    """Each `train()` collects garbage. Walking the imported libraries every time would double the suite's time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Run in an empty folder, with none of the state that accelerate keeps for the process."""
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    before = dict(os.environ)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in [name for name in os.environ if name.startswith("ACCELERATE_") and name not in before]:
        del os.environ[name]


@pytest.fixture(autouse=True)
def no_unexpected_fallback(request, monkeypatch):
    """A fallback gives the right gradient, and so would hide a broken saving from a test that compares gradients."""
    from lean_trainer.checks.knowledge import Knowledge

    reasons, warn_of = [], Knowledge.warn_of
    monkeypatch.setattr(Knowledge, "warn_of", lambda known, *why: reasons.append(why) or warn_of(known, *why))
    yield
    assert not reasons or request.node.get_closest_marker("falls_back"), "a saving fell back"


@pytest.fixture(autouse=True)
def only_the_packages_savings(monkeypatch):
    monkeypatch.setattr("lean_trainer.runner.runner.ADDED", [])
