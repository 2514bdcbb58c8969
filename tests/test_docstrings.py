"""The examples in docstrings run."""

import doctest

import pytest
import torch

import octile


@pytest.mark.parametrize("name", octile.__all__)
def test_public_docstring_has_an_example_that_runs(name):
    names = {"torch": torch, "octile": octile, **vars(octile)}
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(getattr(octile, name), name, globs=names):
        runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0
