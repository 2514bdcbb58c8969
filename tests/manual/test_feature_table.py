"""Every cell of docs/features.md is what `octile.support` answers."""

import re
from pathlib import Path

import pytest

import octile

pytest.importorskip("triton")

from feature_calls import CALLS

PAGE = Path(__file__).parents[2] / "docs" / "features.md"
BACKENDS = "hopper", "portable", "reference"
ARCHS = {"hopper": ["sm_90"], "portable": ["sm_80", "sm_89", "sm_90"], "reference": ["sm_90"]}


def table_rows():
    text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", PAGE.read_text(encoding="utf-8")).replace("`", "").replace("*", "")
    header = "| Feature | " + " | ".join(f'"{name}"' for name in BACKENDS) + " |\n|---|---|---|---|\n"
    lines = [line for table in text.split(header)[1:] for line in table.partition("\n\n")[0].splitlines()]
    cells = [line.strip("| ").split(" | ") for line in lines]
    return {feature: dict(zip(BACKENDS, rest, strict=True)) for feature, *rest in cells}


ROWS = table_rows()


def what_runs(cell, backend, arch):
    return {"Yes": backend, "Shared": "portable", "From sm_89": None if arch == "sm_80" else backend, "No": None}[cell]


def test_every_row_has_calls():
    assert list(ROWS) == list(CALLS)


@pytest.mark.parametrize("feature", ROWS)
def test_named_back_ends(feature):
    for backend, cell in ROWS[feature].items():
        for arch in ARCHS[backend]:
            for call in CALLS[feature]:
                found = octile.support(call, backend=backend, arch=arch)
                assert found.backend == what_runs(cell, backend, arch), f"{backend} on {arch}: {found.reason}"


@pytest.mark.parametrize("feature", ROWS)
def test_a_call_without_a_name_goes_to_the_first_that_takes_it(feature):
    takers = [what_runs(cell, backend, "sm_90") for backend, cell in ROWS[feature].items()]
    for call in CALLS[feature]:
        found = octile.support(call, arch="sm_90")
        assert found.backend == (None if "fnuz" in feature else next(filter(None, takers), None)), found.reason
