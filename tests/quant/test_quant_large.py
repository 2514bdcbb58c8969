"""Sizes that only a GPU reaches: many tiles for each multiprocessor, grid limits and 64-bit offsets."""

import pytest
import torch
from support.attention import batched_qkv, ragged
from support.gemm_recipes import FIXED_FP16, RAGGED, RECIPES
from support.quant import PER_ROW, Form, in_two_passes, tensors_of
from support.quant_attention import check_quantized_attention
from support.quant_gemm import FEED_FORWARD, INT8_GELU, check_quantized_gemm, quantizing_keywords
from support.quant_oracle import E4M3
from support.tensors import spread_over
from support.tolerance import assert_same_bits

import octile

MANY_TILES = {
    "ragged per row": (INT8_GELU, PER_ROW, (4100, 3104, 650)),
    "swiglu per row": (RECIPES["fp16 swiglu"], Form(E4M3, smooth=True), (4100, 2208, 200)),
    "groups": (FIXED_FP16, Form(group=64), (4100, 2208, 200)),
    "rows of more tiles than multiprocessors": (FIXED_FP16, PER_ROW, (130, 70_016, 80)),
    "few rows of many columns": (INT8_GELU, Form(smooth=True), (17, 70_016, 400)),
    "rows beyond a grid axis": (FIXED_FP16, PER_ROW, (70_000, 288, 80)),
    "batch beyond a grid axis": (FIXED_FP16.but(batch=(66_000,)), PER_ROW, (3, 16, 8)),
}


@pytest.mark.parametrize("case", MANY_TILES)
def test_gemm_of_many_tiles(gpu_backend, case):
    keywords = quantizing_keywords(*MANY_TILES[case])
    first, _ = check_quantized_gemm(gpu_backend, **keywords)
    assert_same_bits(tensors_of(octile.gemm(**keywords, backend=gpu_backend)), tensors_of(first))


def test_hopper_fuses_a_feed_forward_layer(gpu_backend):
    _, call = check_quantized_gemm(gpu_backend, **quantizing_keywords(INT8_GELU, PER_ROW, FEED_FORWARD))
    assert ("fused" in call.name, in_two_passes(call)) == (gpu_backend == "hopper", gpu_backend != "hopper")


@pytest.mark.parametrize("form", [PER_ROW, Form(group=64)], ids=["per token", "per head"])
def test_attention_of_many_tiles(gpu_backend, form):
    lengths = [700, 1, 129, 0, 513, 64] * 4
    qkv, seqs = ragged(lengths, lengths, heads=12)
    check_quantized_attention(*qkv, gpu_backend, form.quant(768), **seqs)


def test_attention_beyond_a_grid_axis(gpu_backend):
    for batch, queries in [(66_000, 1), (1, 70_000)]:
        check_quantized_attention(*batched_qkv(queries, 3, batch=batch), gpu_backend, PER_ROW.quant(128))


def check_spread_outputs(call, buffer):
    """The same result with the first axis of its codes, and then of its scales, stretched over the whole buffer."""
    expected = call(None)
    for index, tensor in enumerate(tensors_of(expected)):
        parts = [torch.zeros_like(part) for part in tensors_of(expected)]
        parts[index] = spread_over(buffer.view(tensor.dtype), parts[index], 0)
        call(octile.Quantized(*parts, expected.block))
        assert_same_bits(tuple(parts), tensors_of(expected))


@pytest.mark.parametrize("group", [None, 64])
def test_offsets_past_32_bits(gpu_backend, huge_buffer, group):
    keywords = quantizing_keywords(FIXED_FP16, Form(group=group), RAGGED)
    check_spread_outputs(lambda out: octile.gemm(**keywords, out=out, backend=gpu_backend), huge_buffer)

    qkv, seqs = ragged([130, 70], [130, 70])
    options = seqs | {"quant": keywords["quant"], "return_lse": True, "backend": gpu_backend}
    check_spread_outputs(lambda out: octile.attention(*qkv, out=out, **options)[0], huge_buffer)
