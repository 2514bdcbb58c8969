"""The oracle agrees with PyTorch, and its slack is too small to hide the usual faults."""

import pytest
import torch
import torch.nn.functional as F
from support.gemm import assert_gemm
from support.gemm_oracle import naive_gemm
from support.gemm_recipes import RAGGED, RECIPES

TORCH_ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "swiglu": lambda x: F.silu(x.view(5, 3, 2)[..., 0]) * x.view(5, 3, 2)[..., 1],
}


@pytest.mark.parametrize("activation", TORCH_ACTIVATIONS)
def test_equals_pytorch(activation):
    a, b, c, bias = (torch.randn(shape, dtype=torch.float64) for shape in [(5, 7), (7, 6), (5, 6), (6,)])
    exact, _ = naive_gemm(a, b, c, alpha=0.5, beta=-2, bias=bias, activation=activation, out_dtype=torch.float64)
    torch.testing.assert_close(exact, TORCH_ACTIVATIONS[activation](torch.addmm(c, a, b, alpha=0.5, beta=-2) + bias))


@pytest.mark.parametrize("name", ["bf16", "int8", "e5m2"])
def test_notices_one_missing_term(name):
    recipe = RECIPES[name]
    keywords = recipe.keywords(*RAGGED)
    a, b = keywords["a"].double(), keywords["b"].double()
    assert_gemm((a @ b).to(recipe.out), **keywords)
    with pytest.raises(AssertionError, match="wrong"):
        assert_gemm((a[:, 1:] @ b[1:]).to(recipe.out), **keywords)


def test_notices_truncation():
    a, b = torch.randn(20, 30).half(), torch.randn(30, 20).half()
    product = a.float() @ b.float()
    with pytest.raises(AssertionError, match="wrong"):
        assert_gemm(product.to(torch.int8), a, b)
    with pytest.raises(AssertionError, match="wrong"):
        assert_gemm((product.view(torch.int32) & -(2**13)).view(torch.float32).half(), a, b)
