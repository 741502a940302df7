"""Imports point one way, and the package installs beside the libraries that are already there."""

import ast
import configparser
import importlib.util

import pytest
from packaging.requirements import Requirement

from .helpers import ROOT, run_python

ORDER = (
    "__init__ command trl trainer estimate models step data checks runner probes planning memory sequence loss layers "
    "adapters modules ops plan saving core config utils compat"
)


def imports(path):
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_the_list():
    order = ORDER.split()
    for path in (ROOT / "lean_trainer").rglob("*.py"):
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for module in imports(path):
            library, _, rest = module.partition(".")
            assert library != "lean_trainer" or order.index(rest.partition(".")[0]) >= order.index(own), (path, module)
            assert library != "trl" or own == "trl", path
            assert own != "ops" or library not in ("transformers", "peft", "accelerate"), path


@pytest.mark.parametrize("torch_version", ["2.10.0+cu128", "2.11.0+cu128"], ids=["Kaggle", "Colab"])
def test_installing_keeps_the_torch_that_is_there(torch_version):
    (settings := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    wanted = {
        each.name: each for each in map(Requirement, settings["options"]["install_requires"].strip().splitlines())
    }
    assert torch_version in wanted["torch"].specifier and not {"triton", "trl"} & wanted.keys()
    tested = [Requirement(line) for line in (ROOT / ".ci/floors.txt").read_text().splitlines()[1:]]
    floors = {each.name: str(each.specifier).replace("==", ">=").removesuffix(".0") for each in tested}
    assert all(floors[name] == str(each.specifier) for name, each in wanted.items() if each.specifier)


def test_the_gpu_tests_are_collected_without_trl_or_datasets():
    script = "import sys, pytest; sys.modules.update(trl=None, datasets=None); sys.exit(pytest.main(sys.argv[1:]))"
    assert "error" not in run_python("-c", script, "-m", "gpu", "--collect-only", "-q", ROOT / "tests").splitlines()[-1]
