"""The rows suite: the bytes that it credits, and its check."""

import functools

import pytest
import torch

from octile.bench.harness.measure import WrongResultError, measure
from octile.bench.suites.rows import (
    PER_ROW_INT8,
    RECIPES,
    SUITE,
    _in_octile,
    against_bandwidth,
    against_compile,
    rows_case,
)

CPU = torch.device("cpu")
SHAPE = (70, 512)


def test_work_counts_each_byte_once():
    work = {case.name: case.work for case in SUITE.groups[0].cases}
    assert work["quantize e4m3, groups of 128"] == 32768 * (4096 * 3 + 32 * 4)
    assert work["add + rms_norm int8"] == 32768 * (4096 * 7 + 4)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_torch_mul_moves_as_many_bytes(raced, recipe):
    result = measure(rows_case(recipe, against_bandwidth, *SHAPE), CPU)
    assert 2 * raced["torch.mul"][0]().nbytes == result.work


@pytest.mark.parametrize("recipe", PER_ROW_INT8, ids=lambda recipe: recipe.name)
def test_compiled_code_agrees(raced, monkeypatch, recipe):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    result = measure(rows_case(recipe, against_compile, *SHAPE), CPU)
    assert list(result.errors) == ["octile", "torch.compile"]


@pytest.mark.parametrize("part", ["codes", "scale", "sum"])
def test_a_wrong_last_row_stops_the_race(raced, part):
    def faulty(recipe, inputs):
        codes, total = _in_octile(recipe, inputs)
        {"codes": codes.data, "scale": codes.scale, "sum": total}[part][-1, -8:] = 0
        return {"faulty": lambda: (codes, total)}

    with pytest.raises(WrongResultError, match="faulty is wrong"):
        measure(rows_case(PER_ROW_INT8[1], faulty, *SHAPE), CPU)
    assert not raced
