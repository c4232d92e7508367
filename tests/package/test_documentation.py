"""Every example in a docstring, the README and the manual runs."""

import doctest
import importlib.util
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import figures
import fredholm as fh

ROOT = Path(__file__).parents[2]
MODULES = [module.name for module in pkgutil.walk_packages(fh.__path__, "fredholm.")]
SNIPPETS = {
    page.name: snippets
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (snippets := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}
SLOW = ("deployment.md", "tutorial.md")


def has_examples(name):
    """From the source, since importing some modules needs neuraloperator."""
    source = Path(importlib.util.find_spec(name).origin)
    return source.suffix == ".py" and ">>>" in source.read_text("utf-8")


@pytest.mark.parametrize("name", [name for name in MODULES if has_examples(name)])
def test_docstrings(name):
    module, runner = importlib.import_module(name), doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(module, globs={"fh": fh, "torch": torch}):
        torch.manual_seed(0)
        runner.run(test)
    assert runner.tries > 0 and runner.failures == 0


@pytest.mark.parametrize(
    "page", [pytest.param(p, marks=[pytest.mark.slow] * (p in SLOW)) for p in SNIPPETS]
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(SNIPPETS[page]), {"fh": fh, "torch": torch})


@pytest.mark.slow
def test_the_example_of_a_new_op():
    """In a process of its own, since an op stays registered."""
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.S)
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_tests_requirements_are_those_of_the_extra():
    listed = (ROOT / "tests/requirements.txt").read_text("utf-8").splitlines()
    extras = (ROOT / "pyproject.toml").read_text("utf-8")
    own = re.search(r"\ntest = \[(.*?)\n\]", extras, re.DOTALL)[1]
    assert [line for line in listed if line[0] != "#"] == re.findall(r'"(.*?)"', own)


def test_links_and_named_tests_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        for target in re.findall(r"\]\(([\w./]+\.\w+)(?:#[\w-]+)?\)", text):
            assert (page.parent / target).exists(), (page.name, target)
        for file, test in re.findall(r"`(test_\w+\.py)::(\w+)`", text):
            (path,) = (ROOT / "tests").rglob(file)
            assert f"def {test}(" in path.read_text("utf-8"), test


def test_the_figures_are_those_of_the_results_file():
    results = figures.load()
    for page in figures.PAGES:
        text = page.read_text("utf-8")
        assert figures.updated(text, *results) == text, "run python .ci/figures.py"
        assert figures.updated(text.replace("×]", "9×]").replace("× |", "9× |"), *results) == text
