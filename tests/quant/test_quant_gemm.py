"""gemm(quant=), against the oracle. Each case mixes independent features, since each is another compilation."""

import pytest
import torch
from support.gemm import assert_gemm
from support.gemm_oracle import from_panels, real_values
from support.gemm_recipes import FIXED_FP16, RAGGED, RECIPES
from support.machine import DEVICE, HAS_GPU, needs_hopper
from support.quant import PER_ROW, STATIC, Form, in_two_passes, run_traced
from support.quant_gemm import (
    INT8_GELU,
    check_gemm_into_quantized,
    check_quantized_gemm,
    quantizing_keywords,
    unquantized_product,
)
from support.quant_oracle import E4M3, E5M2, assert_quantized

import octile

WIDE = (130, 1056, 144)  # each row spans many tiles, and a part of one
LONG_K = (130, 288, 1040)

CASES = {
    "int8 gelu per row": (INT8_GELU, PER_ROW, WIDE),
    "swiglu per row": (RECIPES["fp16 swiglu"], Form(E4M3, smooth=True), WIDE),
    "swiglu in groups": (RECIPES["fp16 swiglu"], Form(group=128, smooth=True), WIDE),
    "e4m3 blocks to e4m3 groups": (RECIPES["e4m3 blocks"], Form(E4M3, group=128, scale_dtype=torch.bfloat16), RAGGED),
    "batches static": (RECIPES["bf16 batches gelu"], Form(E5M2, static="tensor", smooth=True), (70, 144, 80)),
    "batches per row": (FIXED_FP16.but(batch=(3,), b_batched=False), PER_ROW, (70, 288, 80)),
    "split per row": (FIXED_FP16.but(split_k=4), Form(rounding="truncate", scale_dtype=torch.half), LONG_K),
    "split batches in groups": (FIXED_FP16.but(split_k=3, batch=(2,)), Form(E5M2, group=32), (70, 144, 400)),
    "few rows per row": (INT8_GELU, Form(smooth=True), (17, 1056, 400)),
    "few rows split in groups": (RECIPES["bf16 int8 weights"].but(split_k=2), Form(group=64), (64, 288, 400)),
    "groups wider than a tile": (FIXED_FP16, Form(group=384), WIDE),
    "odd groups": (FIXED_FP16, Form(group=7), (130, 288, 80)),
}


@pytest.mark.parametrize("case", CASES)
def test_new_result_and_a_callers(backend, case):
    keywords = quantizing_keywords(*CASES[case])
    check_quantized_gemm(backend, **keywords)
    check_gemm_into_quantized(backend, **keywords)


@pytest.mark.parametrize("form", [Form(smooth=True), Form(E4M3, group=64)], ids=["per row", "groups"])
def test_column_major_out(fastest_backend, form):
    """The operands swap, but scales still belong to rows and smoothing to columns."""
    check_gemm_into_quantized(fastest_backend, "c", **quantizing_keywords(FIXED_FP16, form, (208, 288, 80)))


@pytest.mark.parametrize("n", [1, 90, 257])
def test_rows_of_any_width(general_backend, n):
    check_quantized_gemm(general_backend, **quantizing_keywords(FIXED_FP16, PER_ROW, (70, n, 80)))


@pytest.mark.parametrize("n", [8192, 8256, 32_832])
def test_a_row_finds_its_maximum_in_its_last_column(general_backend, n):
    """The second pass holds 8,192 columns in a program, and reads the scales of 32,768 at a time."""
    a, b = torch.ones(2, 16, device=DEVICE).half(), torch.full((n, 16), 1 / 16, device=DEVICE).half()
    b[-1] *= -127
    result, call = run_traced(octile.gemm, a, b.T, quant=PER_ROW.quant(n), backend=general_backend)
    assert in_two_passes(call) or general_backend == "reference"
    assert result.scale.flatten().tolist() == [1, 1]
    assert result.data.tolist() == [[1] * (n - 1) + [-127]] * 2


def test_k_of_zero_quantizes_the_other_terms(general_backend):
    check_quantized_gemm(general_backend, **quantizing_keywords(FIXED_FP16, PER_ROW, (70, 144, 0)))


@pytest.mark.parametrize("form", [STATIC, Form(smooth=True), Form(group=128)], ids=["static", "per row", "groups"])
def test_interleaved(fastest_backend, form):
    """The codes are in panels, and the scales those of the plain matrix. A second GEMM reads them as they are."""
    recipe, (m, n, k) = RECIPES["interleaved vectors"], RAGGED
    keywords, quant = recipe.keywords(m, n, k), form.quant(n)
    del keywords["out_dtype"]
    result, call = run_traced(octile.gemm, **keywords, quant=quant, backend=fastest_backend)
    assert result.shape == (n // 32, m, 32)
    as_matrix = octile.Quantized(from_panels(result.data), result.scale, result.block)
    assert_quantized(as_matrix, *map(from_panels, unquantized_product(**keywords)), quant, in_two_passes(call))
    assert torch.equal(from_panels(result.dequantize(torch.float64)), real_values(as_matrix))

    weight = recipe.keywords(m, 64, n)["b"]
    product = octile.gemm(result, weight, layout="interleaved", out_dtype=torch.half, backend=fastest_backend)
    assert_gemm(from_panels(product), as_matrix, octile.Quantized(from_panels(weight.data), weight.scale).T)


@pytest.mark.gpu
@needs_hopper
def test_rows_that_hopper_cannot_store_go_to_portable():
    keywords = quantizing_keywords(FIXED_FP16, PER_ROW, (70, 88, 80))  # whole vectors in fp16, but not in 8 bits
    with pytest.raises(ValueError, match="hopper"):
        octile.gemm(**keywords, backend="hopper")
    assert check_quantized_gemm(None, **keywords)[1].backend == "portable"


def test_trace_tells_of_a_second_pass(general_backend):
    calls = [
        run_traced(octile.gemm, **quantizing_keywords(*CASES[case]), backend=general_backend)[1]
        for case in ("batches per row", "batches static", "split batches in groups")
    ]
    assert list(map(in_two_passes, calls)) == [general_backend == "portable", False, False]


@pytest.mark.skipif(HAS_GPU, reason="another compilation, of arithmetic that the interpreter shares")
def test_sums_beyond_16_bits_survive_between_passes(backend):
    keywords = quantizing_keywords(FIXED_FP16, Form(E4M3), (70, 288, 80))
    for alpha in (1e20, 1e-20):
        check_quantized_gemm(backend, **keywords | {"alpha": alpha, "beta": 0.0})


@pytest.mark.parametrize("term", ["bias", "activation"])
def test_columns_past_the_end_do_not_reach_a_scale(backend, term):
    """Every real sum is −1,000 and every result is 1. A tile's spare columns sum to 0, and would give 1,001."""
    shifted = pytest.importorskip("support.hooks").plus_1001
    a, b = torch.full((130, 16), -62.5, device=DEVICE).half(), torch.ones(144, 16, device=DEVICE).half().T
    terms = {"bias": torch.full((144,), 1001.0, device=DEVICE), "activation": (shifted, lambda x: x + 1001)}
    result = octile.gemm(a, b, **{term: terms[term]}, quant=octile.Quant(torch.int8), backend=backend)
    assert (result.data == 127).all()
    torch.testing.assert_close(result.scale, torch.full_like(result.scale, 1 / 127))
