"""The interleaved int8 layout."""

import pytest
import torch
from support.gemm import check_gemm, random_values
from support.gemm_oracle import from_panels
from support.gemm_recipes import RAGGED, RECIPES
from support.guards import Guarded
from support.refusals import assert_refused

import octile


@pytest.mark.parametrize("options", [{}, {"width": 64}], ids=str)
def test_interleave_and_back(options):
    width = options.get("width", 32)
    x = torch.randint(-128, 128, (192, 5), dtype=torch.int8).T
    panels = octile.interleave(x, **options)
    assert panels.shape == (192 // width, 5, width)
    assert panels.is_contiguous()
    assert panels[2, 3, 7] == x[3, 2 * width + 7]
    assert torch.equal(from_panels(panels), x)
    assert torch.equal(octile.deinterleave(panels), x)


@pytest.mark.parametrize(("shape", "width", "mention"), [((4, 48), 32, "32"), ((4, 48), 16, "width"), ((64,), 32, "x")])
def test_interleave_refuses(shape, width, mention):
    assert_refused(octile.interleave, {"x": torch.ones(shape, dtype=torch.int8), "width": width}, mention)


def test_one_gemm_feeds_the_next(backend):
    recipe = RECIPES["interleaved to int8"]
    hidden, _ = check_gemm(backend, **recipe.arguments(*RAGGED))
    check_gemm(backend, **recipe.arguments(RAGGED[0], RAGGED[1], RAGGED[1]) | {"a": hidden})


def test_rows_of_larger_buffers(backend):
    m, n, k = RAGGED[0], 320, 448
    arguments = RECIPES["interleaved 64"].arguments(m, n, k)
    a = random_values(k // 64, m + 9, 64, dtype=torch.int8)[:, 4 : 4 + m]
    out = Guarded((n // 64, m + 5, 64), torch.int32, lambda panels: panels[:, 2 : 2 + m])
    check_gemm(backend, **arguments | {"a": a}, out=out)
