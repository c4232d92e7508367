"""Imports run one way: between files, between the package's folders, and between those of ops."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "python"


def imports():
    """Pairs of dotted names, for the imports at the top of each file."""
    files = {".".join(p.relative_to(SOURCE).with_suffix("").parts): p for p in SOURCE.rglob("*.py")}
    for name, path in files.items():
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ImportFrom) and node.level and not name.endswith("__"):
                relative = "." * node.level + (node.module or "")
                target = importlib.util.resolve_name(relative, name.rpartition(".")[0])
                for own in (f"{target}.{alias.name}" for alias in node.names):
                    yield name, own if own in files else target


@pytest.mark.parametrize("depth", [2, 3, 9])
def test_there_is_no_cycle(depth):
    order = graphlib.TopologicalSorter()
    for pair in imports():
        own, other = (".".join(name.split(".")[:depth]) for name in pair)
        if own != other and (depth != 3 or all(".ops." in name for name in (own, other))):
            order.add(own, other)
    assert len(list(order.static_order())) > 5
