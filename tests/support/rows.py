"""The row operations from their definitions in fp64, and calls held against them."""

import torch

import octile
from support.gemm_oracle import Product, activate, store
from support.guards import amid_poison
from support.machine import rounded_rightly_here
from support.quant import run_traced
from support.quant_oracle import assert_between, assert_quantized
from support.tensors import randn
from support.tolerance import assert_same_bits

NORM_ERROR = 2**-18  # of a variance summed in fp32, and its approximate root
MEAN_ERROR = 2**-21  # relative to the mean itself
DEFAULT_EPS = {"rms_norm": 1e-6, "layer_norm": 1e-5}


def random_rows(*shape, dtype=torch.half):
    """Rows of unlike sizes, so that one row's statistics will not do for another."""
    sizes = 2 ** randn(*shape[:-1], 1, dtype=torch.float32)
    return amid_poison((sizes * randn(*shape, dtype=torch.float32)).to(rounded_rightly_here(dtype)))


def norm_inputs(name, *shape, dtype=torch.half, residual=None):
    """The keywords of the norm called `name`. `residual` is a dtype."""
    vectors = ("weight", "bias") if name == "layer_norm" else ("weight",)
    inputs = {"x": random_rows(*shape, dtype=dtype)} | {key: random_rows(shape[-1], dtype=dtype) for key in vectors}
    return inputs | ({"residual": random_rows(*shape, dtype=residual)} if residual else {})


def naive_norm(name, x, weight, bias=None, eps=None):
    x, weight, bias = x.double(), weight.double(), 0 if bias is None else bias.double()
    centred = name == "layer_norm"
    mean = x.mean(-1, keepdim=True) if centred else 0
    variance = (x - mean).square().mean(-1, keepdim=True)
    factor = weight / (variance + (DEFAULT_EPS[name] if eps is None else eps)).sqrt()
    normalised = (x - mean) * factor
    mean_slack = MEAN_ERROR * (mean.abs() + variance.sqrt()) if centred else 0
    return Product(normalised + bias, NORM_ERROR * (normalised.abs() + abs(bias)) + mean_slack * factor.abs())


def assert_stored(actual, exact, slack):
    assert actual.shape == exact.shape
    exact, slack = store(exact, slack, actual.dtype)
    assert_between("values", actual.double(), exact - slack, exact + slack)


def check_quantize(x, quant, backend, activation=None):
    result, _ = run_traced(octile.quantize, x, quant, activation=activation, backend=backend)
    exact = x.double()
    assert_quantized(result, *activate(exact, torch.zeros_like(exact), activation, torch.half), quant)
    return result


def check_norm(name, backend, x, *, residual=None, quant=None, keep=None, **parameters):
    """`keep` is a `Guarded`."""
    total = x if residual is None else x.float() + residual.float()
    expected = naive_norm(name, total, **parameters)
    options = {"residual": residual, "quant": quant, "keep": keep and keep.tensor}
    result, _ = run_traced(getattr(octile, name), x, **parameters, **options, backend=backend)
    if residual is not None:
        result, returned_total = result
        assert_same_bits(returned_total, total.to(residual.dtype))
    if quant is None:
        assert result.dtype == x.dtype
        assert_stored(result, *expected)
    else:
        assert_quantized(result, *expected, quant)
    if keep is not None:
        keep.assert_guards_intact()
        assert_stored(keep.tensor, *expected)
    return result
