"""No imports in `runtime` form a cycle, between modules or between folders, even from inside a function."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import octile

ROOT = Path(octile.__file__).parents[1]
FILES = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in ROOT.glob("octile/runtime/**/*.py")}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("depth", [None, 3], ids=["modules", "folders"])
def test_no_cycle(depth):
    graph = TopologicalSorter()
    for module, file in FILES.items():
        importer, *imported = (name.split(".")[:depth] for name in (module, *FILES.keys() & imported_by(file)))
        graph.add(".".join(importer), *(".".join(name) for name in imported if name != importer))
    graph.prepare()
