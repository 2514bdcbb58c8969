"""Whatever a producer returns, the next kernel takes as it is."""

import pytest
import torch
from support import producers
from support.attention import batched_qkv
from support.gemm import check_gemm, random_values
from support.gemm_oracle import real_values
from support.gemm_recipes import FIXED_FP16, with_scale
from support.quant import PER_ROW, STATIC, Form
from support.quant_gemm import check_quantized_gemm, quantizing_keywords
from support.quant_oracle import E4M3
from support.rows import random_rows

import octile

WIDTH = 512
PRODUCERS = [function for name, function in vars(producers).items() if name.startswith("by_")]


def check_projection(activations, backend):
    weight = with_scale(random_values(96, activations.shape[-1], dtype=activations.dtype), "vector", vector_axis=-2)
    check_gemm(backend, activations, weight.T, out_dtype=torch.half)


@pytest.mark.parametrize("produce", PRODUCERS, ids=lambda function: function.__name__)
def test_gemm_takes_each_producers_rows(general_backend, produce):
    activations, _ = produce(random_rows(3, WIDTH), PER_ROW.quant(WIDTH), general_backend)
    check_projection(activations, general_backend)


@pytest.mark.parametrize(
    "form", [PER_ROW, STATIC, Form(E4M3, group=64, scale_dtype=torch.half)], ids=["per token", "static", "per head"]
)
def test_gemm_takes_attentions_batches(fastest_backend, form):
    activations, _ = octile.attention(
        *batched_qkv(70, 30, batch=2), quant=form.quant(128), return_lse=True, backend=fastest_backend
    )
    check_projection(activations, fastest_backend)


def test_gemm_takes_a_ragged_last_group(fastest_backend):
    check_projection(
        octile.quantize(random_rows(70, 288), Form(group=128).quant(288), backend=fastest_backend), fastest_backend
    )


def test_gemm_takes_odd_groups(general_backend):
    activations = octile.quantize(random_rows(70, 144), Form(group=48).quant(144), backend=general_backend)
    check_projection(activations, general_backend)


def test_next_weight_absorbs_the_smoothing(general_backend):
    x, weight = random_rows(70, 256), torch.eye(256)
    quant = Form(smooth=True).quant(256)
    activations = octile.quantize(x, quant, backend=general_backend)
    absorbed = octile.quantize(weight.to(x.device) / quant.smooth, PER_ROW.quant(256), backend=general_backend)
    result = octile.gemm(activations, absorbed.T, out_dtype=torch.float32, backend=general_backend)
    assert ((result - x).abs() <= 0.501 * activations.scale / quant.smooth).all()


def test_fused_qkv_projection_unflattens_to_scales_per_head(backend):
    tokens, heads, dim = 70, 2, 64
    keywords = quantizing_keywords(FIXED_FP16, Form(group=dim), (tokens, 3 * heads * dim, 80))
    fused, _ = check_quantized_gemm(backend, **keywords)
    expected = real_values(fused).view(tokens, 3, heads, dim).unbind(1)
    for part, values in zip(fused.unflatten(-1, (3, heads, dim)).unbind(1), expected, strict=True):
        assert (part.scale.shape, part.block) == ((tokens, heads, 1), None)
        assert part.data.untyped_storage().data_ptr() == fused.data.untyped_storage().data_ptr()
        assert torch.equal(real_values(part), values)
