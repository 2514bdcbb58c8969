"""Slices of K: the same answer, in a fixed order, with the epilogue applied once."""

import pytest
import torch
from support.gemm import check_gemm, matrix, run_guarded
from support.gemm_recipes import FIXED_FP16, FIXED_INT8, RAGGED, RECIPES, same
from support.guards import poisoned_allocations
from support.machine import too_slow_to_interpret
from support.tolerance import assert_same_bits

import octile


@pytest.mark.parametrize("name", ["fp16 swiglu", "int8 to int8", "e4m3 blocks"])
def test_scales_and_epilogue_apply_once(backend, name):
    arguments = RECIPES[name].but(split_k=3).arguments(*RAGGED)
    with poisoned_allocations():
        first, _ = run_guarded(backend, **arguments)
    assert_same_bits(check_gemm(backend, **arguments)[0], first)


def test_uneven_slices(backend):
    arguments = FIXED_INT8.arguments(8, 40, 12_800)
    assert torch.equal(check_gemm(backend, **arguments | {"split_k": 8})[0], check_gemm(backend, **arguments)[0])


def test_any_count_of_slices_in_any_order_of_calls(backend):
    for split_k, sizes in [(2, (130, 144, 200)), (7, (20, 32, 104)), (5, (260, 24, 384)), (3, (5, 8, 8))]:
        check_gemm(backend, **FIXED_FP16.but(split_k=split_k).arguments(*sizes))


def test_slices_are_added_in_fp32(backend):
    """Each slice's sum overflows fp16, and what is left of them is too fine for bf16."""
    a, b = matrix([[60_000] * 64 + [1025] + [0] * 63 + [-60_000] * 64]), matrix([[1] * 8] * 192, order="c")
    arguments = FIXED_FP16.but(split_k=3).arguments(1, 8, 192) | {"a": a, "b": b, "c": matrix([[0] * 8]), "alpha": 0.5}
    assert run_guarded(backend, **arguments)[0].tolist() == [[512.5] * 8]


@too_slow_to_interpret
@pytest.mark.parametrize("split_k", [None, 8])
def test_long_k_with_few_rows_is_repeatable(backend, split_k):
    keywords = same(torch.half, torch.float32, split_k=split_k).keywords(8, RAGGED[1], 12_800)
    first, _ = check_gemm(backend, **keywords)
    repeats = torch.stack([octile.gemm(**keywords, backend=backend) for _ in range(10)])
    assert_same_bits(repeats, first.expand_as(repeats))


def test_more_slices_than_the_gpu_runs_at_once(gpu_backend):
    arguments = FIXED_FP16.but(split_k=5).arguments(2100, 2200, 904)
    assert_same_bits(run_guarded(gpu_backend, **arguments)[0], check_gemm(gpu_backend, **arguments)[0])
