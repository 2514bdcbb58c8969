"""Sizes that only a GPU reaches: many tiles for each multiprocessor, grid limits and 64-bit offsets."""

import pytest
import torch
from support.gemm import assert_gemm, check_gemm
from support.gemm_recipes import FIXED_FP16, RAGGED, RECIPES
from support.tensors import spread_over
from support.tolerance import assert_same_bits

import octile

MAIN_PATHS = ["bf16", "fp16 swiglu", "int8 vectors", "e4m3 vectors fast", "e5m2", "e4m3 blocks", "bf16 int8 weights"]


@pytest.mark.parametrize("name", MAIN_PATHS)
def test_many_tiles_for_each_multiprocessor(gpu_backend, name):
    keywords = RECIPES[name].keywords(4100, 4384, 650)
    first, _ = check_gemm(gpu_backend, **keywords)
    assert_same_bits(octile.gemm(**keywords, backend=gpu_backend), first)


def test_many_tiles_of_one_step(gpu_backend):
    check_gemm(gpu_backend, **FIXED_FP16.but(batch=(7,)).arguments(1300, 1400, 40))


def test_few_rows_and_many_columns(gpu_backend):
    check_gemm(gpu_backend, **RECIPES["int8 vectors"].arguments(17, 70_008, 400))


def test_batch_beyond_a_grid_axis(gpu_backend):
    check_gemm(gpu_backend, **FIXED_FP16.but(batch=(66_000,)).arguments(3, 8, 8))


def check_spread(backend, buffer, keywords, name, axis):
    """The same product with one axis of one tensor stretched over the whole buffer."""
    tensors = keywords | {"out": torch.full_like(keywords["c"], torch.nan)}
    if name == "b" and axis == 0 and tensors["b"].ndim == 3:  # keep K innermost, and so the same kernel
        spread = spread_over(buffer, tensors["b"].mT, axis).mT
    else:
        spread = spread_over(buffer, tensors[name], axis)
    assert_gemm(octile.gemm(**tensors | {name: spread}, backend=backend), **keywords)


def test_offsets_past_32_bits(gpu_backend, huge_buffer):
    keywords = FIXED_FP16.keywords(*RAGGED)
    for name, axis in [("a", 0), ("a", 1), ("b", 0), ("b", 1), ("c", 0), ("out", 0)]:
        check_spread(gpu_backend, huge_buffer, keywords, name, axis)


def test_batch_offsets_past_32_bits(gpu_backend, huge_buffer):
    for batch in (2, 3):  # with two entries the stride itself passes 2³¹; with three, only its product
        keywords = FIXED_FP16.but(batch=(batch,)).keywords(*RAGGED)
        for name in ("a", "b", "c", "out"):
            check_spread(gpu_backend, huge_buffer, keywords, name, 0)
