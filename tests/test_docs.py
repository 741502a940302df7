"""Each Python block of the manual, run on a tiny model with the names that the reference page introduces."""

import re

import pytest
from transformers import AutoModelForCausalLM

import lean_trainer

from .helpers import ROOT, arguments, collate, make_rows

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("block", BLOCKS)
def test_the_code_runs(block, small_model):
    names = {
        "model": AutoModelForCausalLM.from_pretrained(small_model),
        "args": arguments(),
        "data": make_rows(),
        "collator": collate,
        "batch": collate(make_rows()),
    }
    exec(BLOCKS[block].replace("HuggingFaceTB/SmolLM2-135M-Instruct", small_model), names)
    assert any(getattr(value, "__module__", "").startswith("lean_trainer") for value in names.values())


def test_the_public_names_are_documented():
    reference = (ROOT / "docs/reference.md").read_text()
    names = [*lean_trainer.__all__, "LeanSFTTrainer", *vars(lean_trainer.LeanConfig())]
    assert [name for name in names if f"`{name}" not in reference] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [heading.lower().replace("`", "").replace(" ", "-") for heading in headings]
