"""Each kind of operand, scale and epilogue, at sizes that fill no tile evenly."""

import pytest
import torch
from support.gemm import check_gemm
from support.gemm_recipes import GENERAL_RECIPES, RAGGED, RECIPES

import octile

SKINNY_ROWS = {
    "bf16": 1,
    "fp16 swiglu": 64,
    "int8 vectors": 17,
    "int8 groups": 5,
    "e4m3 blocks": 2,
    "bf16 int8 weights": 33,
}


@pytest.mark.parametrize("name", RECIPES)
def test_recipe(backend, name):
    check_gemm(backend, **RECIPES[name].arguments(*RAGGED))


@pytest.mark.parametrize("name", GENERAL_RECIPES)
def test_general_recipe(general_backend, name):
    check_gemm(general_backend, **GENERAL_RECIPES[name].arguments(70, 90, 135))


@pytest.mark.parametrize("name", SKINNY_ROWS)
def test_few_rows(backend, name):
    _, call = check_gemm(backend, **RECIPES[name].arguments(SKINNY_ROWS[name], *RAGGED[1:]))
    assert backend != "hopper" or "skinny" in call.name


def test_transposed_weights_keep_their_scales(backend):
    arguments = RECIPES["int8 groups"].arguments(*RAGGED)
    weight = octile.Quantized(arguments["b"].data.T, arguments["b"].scale.T.contiguous(), (1, 64))
    result, _ = check_gemm(backend, **arguments)
    assert torch.equal(check_gemm(backend, **arguments | {"b": weight.T})[0], result)


def test_scales_for_each_entry_of_a_batch(backend, device):
    arguments = RECIPES["int8 vectors"].but(batch=(2,)).arguments(*RAGGED)
    factors = torch.arange(1, 3, device=device).view(2, 1, 1)
    for name in "ab":
        arguments[name] = octile.Quantized(arguments[name].data, arguments[name].scale * factors)
    check_gemm(backend, **arguments)


def ones(dtype, scale=None):
    data = torch.ones(4, 4).to(dtype)
    return data if scale is None else octile.Quantized(data, scale)


DEFAULT_DTYPES = [
    *(((dtype,), (dtype,), dtype) for dtype in (torch.half, torch.bfloat16, torch.float32, torch.float64)),
    ((torch.int8,), (torch.int8,), torch.int32),
    ((torch.float8_e4m3fn,), (torch.float8_e5m2,), torch.bfloat16),
    ((torch.int8, 1.0), (torch.int8, 1.0), torch.bfloat16),
    ((torch.float8_e4m3fn, 1.0), (torch.float8_e4m3fn, 1.0), torch.bfloat16),
    ((torch.half,), (torch.int8, 1.0), torch.half),
    ((torch.bfloat16,), (torch.float8_e5m2, 1.0), torch.bfloat16),
]


@pytest.mark.parametrize(("a", "b", "dtype"), DEFAULT_DTYPES, ids=str)
def test_default_output(a, b, dtype):
    result = octile.gemm(ones(*a), ones(*b), backend="reference")
    torch.testing.assert_close(result, torch.full((4, 4), 4, dtype=dtype), rtol=0, atol=0)
