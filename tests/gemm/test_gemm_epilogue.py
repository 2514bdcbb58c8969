"""How c, alpha, beta, bias and the activations are read."""

import pytest
import torch
from support.gemm import assert_gemm, check_gemm, random_values
from support.gemm_recipes import FIXED_FP16, RAGGED, RECIPES, same
from support.machine import HAS_GPU

import octile


def test_c_is_not_read_when_beta_is_zero(backend):
    arguments = FIXED_FP16.arguments(*RAGGED)
    arguments["c"].fill_(torch.nan)
    check_gemm(backend, **arguments | {"beta": 0})


def test_c_is_not_read_when_beta_is_zero_on_the_device(backend):
    arguments = RECIPES["fp16 device scalars"].arguments(*RAGGED)
    arguments["c"].fill_(torch.nan)
    arguments["beta"].zero_()
    check_gemm(backend, **arguments)


def test_scalars_are_not_frozen_into_a_kernel(backend):
    arguments = FIXED_FP16.arguments(70, 96, 112)
    for alpha, beta in [(0.5, 3), (-2, 1), (0, 0.25)]:
        check_gemm(backend, **arguments | {"alpha": alpha, "beta": beta})


@pytest.mark.parametrize("split_k", [1, 3])
def test_out_may_be_c(backend, split_k):
    keywords = FIXED_FP16.but(split_k=split_k).keywords(*RAGGED)
    before = keywords["c"].clone()
    result = octile.gemm(**keywords, out=keywords["c"], backend=backend)
    assert result is keywords["c"]
    assert_gemm(result, **keywords | {"c": before})


def test_c_broadcasts(backend):
    arguments = FIXED_FP16.but(batch=(2,)).arguments(140, 48, 48)
    for shape in [(140, 48), (48,), (2, 1, 48), (140, 1), ()]:
        check_gemm(backend, **arguments | {"c": random_values(1, *shape, dtype=torch.half)[0]})


def test_c_bias_and_scales_take_any_strides(backend):
    def scattered(tensor):
        return torch.stack([tensor.new_full(tensor.shape, torch.nan), tensor, -tensor], dim=-1)[..., 1]

    arguments = RECIPES["int8 vectors"].but(c=True, out=torch.half).arguments(*RAGGED)
    arguments |= {name: scattered(arguments[name]) for name in ("c", "bias")}
    arguments |= {name: octile.Quantized(arguments[name].data, scattered(arguments[name].scale)) for name in "ab"}
    check_gemm(backend, **arguments)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", *([] if HAS_GPU else ["relu", "silu", "swiglu"])])
def test_activation_from_tail_to_tail(backend, device, activation):
    """An fp32 output tells the two GELUs apart, and the far values overflow a careless exponential."""
    near, far = torch.linspace(-6, 6, 200, device=device), torch.logspace(1, 12, 20, device=device)
    arguments = same(torch.half, torch.float32, activation=activation).arguments(3, 240, 16)
    arguments["a"].zero_()
    check_gemm(backend, **arguments | {"bias": torch.cat([near, far, -far])})
