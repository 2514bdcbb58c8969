"""`packed_attention` reads what one GEMM wrote and writes what the next one reads, with no copy between."""

import pytest
import torch
from support.attention import back_to_back
from support.eight_bit import INT8
from support.eight_bit_oracle import assert_expected
from support.encoder import HINTS, INT8_BY_TOKEN, expect_packed, from_interleaved, hinted
from support.gemm import assert_gemm, random_values
from support.gemm_oracle import from_panels
from support.quant import PER_ROW, STATIC

import octile

LENGTHS, HEADS, DIM = [20, 0, 70], 2, 64
TOKENS, WIDTH = sum(LENGTHS), HEADS * DIM


def unit_matrix(rows, variance=1, interleaved=False):
    codes = random_values(rows, WIDTH, dtype=INT8)
    return octile.Quantized(octile.interleave(codes) if interleaved else codes, variance**0.5 / 74)


def test_scales_by_head(fastest_backend):
    weight = unit_matrix(3 * WIDTH, 1 / WIDTH).T
    projected = octile.gemm(unit_matrix(TOKENS), weight, quant=octile.Quant(INT8, group=DIM), backend=fastest_backend)
    fused, seqs = projected.unflatten(-1, (3, HEADS, DIM)), hinted(back_to_back(LENGTHS), HINTS["looped"])
    quant = INT8_BY_TOKEN.form.quant(WIDTH)
    result = octile.packed_attention(fused, seqs, quant=quant, return_lse=True, backend=fastest_backend)
    assert_expected(result, expect_packed(fused, seqs, fastest_backend, None), quant)

    weight = unit_matrix(96).T
    assert_gemm(octile.gemm(result[0], weight, out_dtype=torch.half, backend=fastest_backend), result[0], weight)


@pytest.mark.parametrize(("form", "probs_scale"), [(STATIC, 1 / 127), (PER_ROW, None)], ids=["static", "by token"])
def test_interleaved(fastest_backend, form, probs_scale):
    options = {"layout": "interleaved", "backend": fastest_backend}
    x, weight = unit_matrix(TOKENS, interleaved=True), unit_matrix(3 * WIDTH, 1 / WIDTH, interleaved=True)
    projected = octile.gemm(x, weight, quant=form.quant(3 * WIDTH), **options)
    seqs, quant = hinted(back_to_back(LENGTHS), HINTS["unrolled"]), form.quant(WIDTH)
    qkv = projected.unflatten(0, (3, HEADS, DIM // 32))
    out, lse = octile.packed_attention(qkv, seqs, quant=quant, probs_scale=probs_scale, return_lse=True, **options)

    fused = octile.Quantized(from_panels(projected.data), projected.scale).unflatten(-1, (3, HEADS, DIM))
    expected = expect_packed(fused, seqs, fastest_backend, None, probs_scale=probs_scale)
    assert_expected((from_interleaved(out), lse), expected, quant, two_passes=form is PER_ROW)

    attended = octile.Quantized(out.data.view(WIDTH // 32, TOKENS, 32), out.scale)
    weight = unit_matrix(96, interleaved=True)
    assert_gemm(octile.gemm(attended, weight, out_dtype=torch.half, **options), attended, weight, layout="interleaved")
