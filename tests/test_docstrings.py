"""The examples in docstrings and in the manual run."""

import doctest
import re
from pathlib import Path

import pytest
import torch

import octile

ROOT = Path(__file__).parents[1]
PAGES = "api", "attention", "attention-8bit", "encoder", "gemm", "paged", "quantization", "rows"


@pytest.mark.parametrize("name", octile.__all__)
def test_public_docstring_has_an_example_that_runs(name):
    names = {"torch": torch, "octile": octile, **vars(octile)}
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(getattr(octile, name), name, globs=names):
        runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_manual_page_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
