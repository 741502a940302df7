"""Each Python block of the manual, run on a tiny model with the names that the reference page introduces."""

import re

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import lean_trainer

from . import families
from .helpers import ROOT, arguments, collate, llama, make_rows

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
# torchao's optimizers compile their step, which takes half a minute.
CASES = [pytest.param(name, marks=[pytest.mark.slow] * ("torchao.optim" in code)) for name, code in BLOCKS.items()]


def without_measurements(text):
    """Losses, errors, times and sizes vary with the machine. Words and counts do not."""
    return re.sub(r"[ ]*\d+(\.\d+(e-?\d+)?( [MG]iB)?| [MG]iB)( in \S+)?", " #", text.replace("e+", "e-")).strip()


@pytest.mark.parametrize("block", CASES)
def test_the_code_runs_and_prints_what_is_shown(block, small_model):
    printed = []
    if block == "tasks-0":  # its output is shown, and the counts in it are the real tokenizer's
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        for part in (llama(vocab_size=len(tokenizer)), tokenizer):
            part.save_pretrained(small_model)
    names = {
        "model": AutoModelForCausalLM.from_pretrained(small_model),
        "tokenizer": AutoTokenizer.from_pretrained(small_model),
        "args": arguments(),
        "data": make_rows(),
        "collator": collate,
        "batch": collate(make_rows()),
        "print": lambda *values: printed.extend(map(str, values)),
    }
    exec(BLOCKS[block].replace("HuggingFaceTB/SmolLM2-135M-Instruct", small_model), names)
    assert any(getattr(value, "__module__", "").startswith("lean_trainer") for value in names.values())
    if block == "tasks-0":
        shown = re.findall(r"```text\n(.*?)```", (ROOT / "docs/tasks.md").read_text(), re.DOTALL)
        assert list(map(without_measurements, printed)) == list(map(without_measurements, shown)), "\n".join(printed)


def test_the_public_names_are_documented():
    reference = (ROOT / "docs/reference.md").read_text()
    names = [*lean_trainer.__all__, *lean_trainer._NEED_TRL, *vars(lean_trainer.LeanConfig())]
    assert [name for name in names if f"`{name}" not in reference] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [heading.lower().replace("`", "").replace(" ", "-") for heading in headings]


def test_the_table_of_families_is_what_its_command_writes():
    page = families.PAGE.read_text()
    assert [family for family in families.FAMILIES if families.row(family) not in page] == []
