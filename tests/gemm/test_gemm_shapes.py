"""Sizes from zero up, and batches."""

import pytest
import torch
from support.gemm import check_gemm
from support.gemm_recipes import FIXED_FP16, FIXED_INT8, RECIPES

import octile

AROUND_TILE_EDGES = [(1, 8, 1), (127, 136, 63), (128, 128, 128), (129, 120, 65), (1, 264, 129), (257, 8, 900)]


@pytest.mark.parametrize("recipe", [FIXED_FP16, FIXED_INT8], ids=["fp16", "int8"])
def test_sizes_around_tile_edges(backend, recipe):
    for sizes in AROUND_TILE_EDGES:
        check_gemm(backend, **recipe.arguments(*sizes))


def test_rows_of_out_that_end_inside_a_vector(general_backend):
    for sizes in [(1, 1, 1), (2, 3, 5), (129, 127, 65), (70, 129, 63)]:
        check_gemm(general_backend, **FIXED_FP16.arguments(*sizes))


@pytest.mark.parametrize("b_batched", [True, False], ids=["batched b", "one b"])
def test_batches(backend, b_batched):
    for batch in [(1,), (3,), (2, 1, 3)]:
        check_gemm(backend, **FIXED_FP16.but(batch=batch, b_batched=b_batched).arguments(130, 40, 70))


def test_empty_outputs(backend):
    for batch, m, n in [((), 0, 32), ((), 70, 0), ((), 0, 0), ((0,), 70, 32), ((2, 0), 70, 32), ((2,), 0, 32)]:
        keywords = FIXED_FP16.but(batch=batch).keywords(m, n, 64)
        assert octile.gemm(**keywords, backend=backend).shape == (*batch, m, n)
        check_gemm(backend, **keywords)


EMPTY_SUMS = {
    "beta c": FIXED_FP16,
    "split": FIXED_FP16.but(split_k=3),
    "int8": FIXED_INT8,
    "no blocks": RECIPES["int8 groups"],
}


@pytest.mark.parametrize("name", EMPTY_SUMS)
def test_k_of_zero_leaves_the_epilogue(general_backend, name):
    arguments = EMPTY_SUMS[name].arguments(130, 40, 0)
    result, _ = check_gemm(general_backend, **arguments)
    expected = torch.zeros_like(result) if arguments["c"] is None else arguments["beta"] * arguments["c"]
    assert torch.equal(result, expected)
