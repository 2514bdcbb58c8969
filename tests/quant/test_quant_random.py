"""Seeded random mixes of the features, to find the interactions that nobody thought to list."""

import random

import pytest
import torch
from support.attention import ragged
from support.gemm_recipes import FIXED_FP16, RECIPES
from support.machine import HAS_GPU, INTERPRETED
from support.quant import PER_ROW, Form
from support.quant_attention import check_quantized_attention
from support.quant_gemm import check_gemm_into_quantized, quantizing_keywords
from support.quant_oracle import LARGEST_CODE
from support.rows import check_norm, check_quantize, norm_inputs, random_rows

seeds = pytest.mark.parametrize("seed", range(6 if HAS_GPU or INTERPRETED else 15))
MATRIX_RECIPES = [recipe for recipe in RECIPES.values() if not recipe.width]


def random_form(rng):
    if HAS_GPU:  # every other mix would be another compilation
        return rng.choice([PER_ROW, Form(group=64)])
    dtype = rng.choice(list(LARGEST_CODE))
    rounding = rng.choice(["nearest", "truncate"]) if dtype == torch.int8 else "nearest"
    form = Form(dtype, smooth=rng.random() < 0.5, rounding=rounding)
    if rng.random() < 0.25:
        return form._replace(static=rng.choice(["float", "tensor"]))
    group = rng.choice([None, None, 32, 64, 128, rng.randint(1, 300)])
    return form._replace(group=group, scale_dtype=rng.choice([torch.float32, torch.half, torch.bfloat16]))


@seeds
def test_random_gemm(backend, seed):
    rng = random.Random(seed)
    longest = 1500 if HAS_GPU else 200
    sizes = rng.randint(1, longest), 32 * rng.randint(1, longest // 20), rng.randint(1, 200)
    recipe = FIXED_FP16 if HAS_GPU else rng.choice(MATRIX_RECIPES).but(split_k=rng.choice([None, 1, 3]))
    order = "r" if HAS_GPU else rng.choice("rrc")
    check_gemm_into_quantized(backend, order, **quantizing_keywords(recipe, random_form(rng), sizes))


@seeds
def test_random_attention(backend, seed):
    rng = random.Random(seed)
    q_lengths, k_lengths = ([rng.randint(0, 400 if HAS_GPU else 80) for _ in range(3)] for _ in "qk")
    heads, dim = rng.randint(1, 3), 64 if HAS_GPU else rng.choice([16, 40, 64])
    qkv, seqs = ragged(q_lengths, k_lengths, heads=heads, dim=dim)
    check_quantized_attention(*qkv, backend, random_form(rng).quant(heads * dim), rng.random() < 0.5, **seqs)


@pytest.mark.skipif(HAS_GPU, reason="every mix would be another compilation")
@seeds
def test_random_rows(general_backend, seed):
    rng = random.Random(seed)
    shape = *rng.choice([(1,), (5,), (2, 3)]), rng.randint(1, rng.choice([10, 300, 5000]))
    dtype, name = rng.choice([torch.half, torch.bfloat16, torch.float32]), rng.choice(["rms_norm", "layer_norm"])
    quant = random_form(rng).quant(shape[-1])
    check_quantize(random_rows(*shape, dtype=dtype), quant, general_backend, rng.choice([None, "relu", "gelu", "silu"]))
    inputs = norm_inputs(name, *shape, dtype=dtype, residual=rng.choice([None, dtype, torch.float32]))
    check_norm(name, general_backend, **inputs, quant=quant)
