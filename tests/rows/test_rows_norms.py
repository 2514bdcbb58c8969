"""rms_norm and layer_norm: known values, the residual, `keep`, and every width."""

import pytest
import torch
from support.guards import Guarded
from support.machine import DEVICE, rounded_rightly_here
from support.quant import PER_ROW, Form
from support.quant_oracle import E4M3, E5M2
from support.rows import check_norm, naive_norm, norm_inputs
from support.tolerance import assert_same_bits

import octile

both_norms = pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])

# The norm, the shape, the dtypes of x, the residual and keep, and the form.
CASES = {
    "pre-norm": ("rms_norm", (2, 5, 4096), torch.bfloat16, torch.bfloat16, None, Form(E4M3, smooth=True)),
    "post-norm": ("layer_norm", (9, 768), torch.half, torch.half, torch.half, Form(smooth=True)),
    "fp32 residual": ("rms_norm", (9, 577), torch.half, torch.float32, None, None),
    "fp32 keep": ("layer_norm", (9, 400), torch.bfloat16, None, torch.float32, Form(E5M2, group=128)),
    "static": ("rms_norm", (9, 68), torch.float32, None, torch.half, Form(static="tensor", rounding="truncate")),
    "odd groups": ("layer_norm", (9, 400), torch.half, torch.half, None, Form(group=48, scale_dtype=torch.half)),
    "one column": ("layer_norm", (9, 1), torch.half, None, None, PER_ROW),
    "a vector of one": ("rms_norm", (1,), torch.half, None, None, None),
    "widest": ("layer_norm", (2, 131_072), torch.half, torch.half, torch.half, Form(smooth=True)),
    "wide and odd in groups": ("rms_norm", (2, 100_003), torch.half, torch.float32, None, Form(group=128)),
}


def floats(values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


@both_norms
def test_oracle_agrees_with_pytorch(name):
    inputs = {key: tensor.double() for key, tensor in norm_inputs(name, 5, 40).items()}
    x = inputs.pop("x")
    expected = getattr(torch.nn.functional, name)(x, (40,), **inputs, eps=0.1)
    torch.testing.assert_close(naive_norm(name, x, **inputs, eps=0.1).exact, expected)


def test_rms_norm_known_values(general_backend):
    x, weight = floats([[1, -5, 1, 5], [0, 0, 0, 0]]), floats([4, 4, -8, 2])
    result = octile.rms_norm(x, weight, eps=3.0, backend=general_backend)  # the mean square is 13
    torch.testing.assert_close(result, floats([[1, -5, -2, 2.5], [0, 0, 0, 0]]))


def test_layer_norm_known_values(general_backend):
    x, weight, bias = floats([[11, 5, 9, 15], [7, 7, 7, 7]]), floats([4, 4, -8, 2]), floats([0, 1, 2, 3])
    result = octile.layer_norm(x, weight, bias, eps=3.0, backend=general_backend)  # the mean is 10, the variance 13
    torch.testing.assert_close(result, floats([[1, -4, 4, 5.5], [0, 1, 2, 3]]))


@pytest.mark.parametrize("case", CASES)
def test_features(general_backend, case):
    name, shape, dtype, residual, kept, form = CASES[case]
    inputs = norm_inputs(name, *shape, dtype=dtype, residual=residual)
    before = tuple(tensor.clone() for tensor in inputs.values())
    keep = kept and Guarded(shape, rounded_rightly_here(kept))
    check_norm(name, general_backend, **inputs, keep=keep, quant=form and form.quant(shape[-1]))
    assert_same_bits(tuple(inputs.values()), before)


@pytest.mark.parametrize("width", [1000, 100_003])
def test_layer_norm_without_bias_of_a_large_mean(general_backend, width):
    """The mean of the squares less the square of the mean would lose the variance."""
    inputs = norm_inputs("layer_norm", 3, width, dtype=torch.float32)
    check_norm("layer_norm", general_backend, inputs["x"] + 3000, weight=inputs["weight"])


@both_norms
def test_rows_that_are_tiny_huge_or_zero(general_backend, name):
    """The default eps rules the first; the second's squares, and its sum with the residual, would overflow fp16."""
    inputs = norm_inputs(name, 3, 512, residual=torch.half)
    for key in ("x", "residual"):
        inputs[key][0] *= 1e-3
        inputs[key][1] = inputs["x"][1].sign() * 40_000
        inputs[key][2] = 0
    check_norm(name, general_backend, **inputs, quant=PER_ROW.quant(512))


@both_norms
def test_nan_and_infinity_stay_in_their_rows(general_backend, name):
    inputs = norm_inputs(name, 6, 512, residual=torch.half) | {"quant": PER_ROW.quant(512), "backend": general_backend}
    clean, _ = getattr(octile, name)(**inputs)
    inputs["x"][1, 300], inputs["residual"][3, 0] = torch.nan, torch.inf
    result, _ = getattr(octile, name)(**inputs)
    others = [0, 2, 4, 5]
    assert not result.scale[[1, 3]].isfinite().any()
    assert_same_bits((result.data[others], result.scale[others]), (clean.data[others], clean.scale[others]))
