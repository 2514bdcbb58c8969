"""A caller's own function at the end of the epilogue."""

import pytest
import torch
from support.gemm import check_gemm
from support.gemm_recipes import RAGGED, same
from support.refusals import assert_refused
from support.tracing import assert_same_as_eager, compiled

import octile

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def leaky(x):
    return tl.maximum(x, 0.25 * x)


@triton.jit
def capped(x):
    return tl.minimum(x, 1.0)


@triton.jit
def against_zeros(x):
    return tl.maximum(x, tl.zeros(x.shape, tl.float32))


LEAKY = leaky, lambda x: torch.maximum(x, 0.25 * x)
CAPPED = capped, lambda x: x.clamp(max=1)
RECIPE = same(torch.half, scalars="value", bias=True)


def test_each_function_gets_its_own_kernel(backend):
    for activation in (LEAKY, CAPPED):
        check_gemm(backend, **RECIPE.but(activation=activation).arguments(*RAGGED))


def test_a_function_that_makes_a_tensor_is_left_to_the_portable_kernel(general_backend):
    activation = against_zeros, torch.relu
    check_gemm(general_backend, **RECIPE.but(activation=activation).arguments(*RAGGED))
    a = torch.empty(256, 256, dtype=torch.half)
    found = octile.support(octile.gemm, a, a.T, activation=activation, arch="sm_90")
    assert found.backend == "portable"
    assert "tl.zeros" in found.reason


def test_a_tensor_that_is_made_through_a_closure_is_seen_too():
    inner = against_zeros

    @triton.jit
    def outer(x):
        return inner(x)

    a = torch.empty(256, 256, dtype=torch.half)
    assert octile.support(octile.gemm, a, a.T, activation=(outer, torch.relu), arch="sm_90").backend == "portable"


def test_reference_needs_the_pytorch_twin():
    arguments = {"a": torch.ones(4, 4), "b": torch.ones(4, 4), "activation": leaky, "backend": "reference"}
    assert_refused(octile.gemm, arguments, "activation")


def test_compile():
    def function(a, b):
        return (octile.gemm(a, b, activation=LEAKY, backend="reference"),)

    assert_same_as_eager(compiled(function), function, torch.randn(5, 7), torch.randn(7, 6))
