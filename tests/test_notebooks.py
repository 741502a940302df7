import os
import re

import nbformat
import pytest
from nbclient import NotebookClient

from .helpers import ROOT

pytestmark = pytest.mark.slow


def execute(name, check, tmp_path, monkeypatch):
    """Run all cells and then `check`. Returns the cells' outputs."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])))
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    NotebookClient(notebook, timeout=800, resources={"metadata": {"path": tmp_path}}).execute()
    nbformat.write(notebook, tmp_path / "executed.ipynb")
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def shown(outputs, kind):
    return [output["data"][kind] for output in outputs if kind in output.get("data", {})]


def test_swap_one_word(tmp_path, monkeypatch):
    check = (
        "stock, lean = results.values()\n"
        "assert all(abs(a - b) < 0.05 * stock['losses'][0] for a, b in zip(stock['losses'], lean['losses']))\n"
        "assert lean['mib'] < stock['mib']"
    )
    outputs = execute("1_swap_one_word", check, tmp_path, monkeypatch)
    assert shown(outputs, "image/png") and sum("lean_trainer plan" in html for html in shown(outputs, "text/html")) == 1


def test_chat_qlora(tmp_path, monkeypatch):
    check = "assert after < before / 4 and trainer.evaluate()['eval_loss'] == after"
    outputs = execute("2_chat_qlora", check, tmp_path, monkeypatch)
    text = "".join(output.get("text", "") for output in outputs)
    assert "Truncation probably removed" in text and any("<mark>" in html for html in shown(outputs, "text/html"))
    assert re.search(r'After: \{"', text) and re.search(r'Merged: \{"', text)


def test_long_context(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")  # so that it measures live memory, which the plan bounds
    outputs = execute("3_long_context", "assert max(peaks) < allowance", tmp_path, monkeypatch)
    assert shown(outputs, "image/png") and any("layers checkpointed" in html for html in shown(outputs, "text/html"))


def test_preference_pairs(tmp_path, monkeypatch):
    outputs = execute(
        "4_preference_pairs", "assert abs(losses[0] - 0.6931) < 1e-3 > losses[-1] - 0.6", tmp_path, monkeypatch
    )
    text = "".join(output.get("text", "") for output in outputs)
    assert (
        "were computed" in text and "Merged:" in text and any("<mark>" in html for html in shown(outputs, "text/html"))
    )


def test_check_your_gpu(tmp_path, monkeypatch):
    outputs = execute("5_check_your_gpu", "assert run.returncode == 0", tmp_path, monkeypatch)
    table = outputs[-1]["text"]
    assert re.search(r"\| lean_trainer \| [\d.]+ \|", table) and re.search(r"pairwise \| [\d.,]+ \|.*\| ok, ", table)


def test_larger_than_the_card(tmp_path, monkeypatch):
    check = "assert trainer.plan['stream_weights'].enabled"
    outputs = execute("6_larger_than_the_card", check, tmp_path, monkeypatch)
    assert re.search(r'After: \{"', "".join(output.get("text", "") for output in outputs))


def test_full_fine_tuning(tmp_path, monkeypatch):
    check = (
        "first, *_, last = (each['loss'] for each in trainer.state.log_history if 'loss' in each)\n"
        "assert last < first / 2 and 'gradients: ' in trainer.plan['offload_optimizer'].reason"
    )
    execute("7_full_fine_tuning", check, tmp_path, monkeypatch)
    assert (tmp_path / "outputs/tuned/config.json").is_file()


def test_two_cards(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    text = "".join(each.get("text", "") for each in execute("8_two_cards", "", tmp_path, monkeypatch))
    assert "dealt anew to 2 ranks" in text and (tmp_path / "outputs/adapter-merged/config.json").is_file()
