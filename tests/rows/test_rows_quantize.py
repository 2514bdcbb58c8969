"""quantize, against the oracle."""

import pytest
import torch
from support.gemm_oracle import result_columns
from support.quant import PER_ROW, Form
from support.quant_oracle import E4M3, E5M2
from support.rows import check_quantize, random_rows

import octile
from octile import Gated

# The input's dtype and shape, the form, and the activation.
CASES = {
    "bf16 to e4m3 per row": (torch.bfloat16, (2, 5, 768), Form(E4M3, smooth=True), None),
    "fp32 truncated": (torch.float32, (9, 577), Form(rounding="truncate", scale_dtype=torch.bfloat16), "relu"),
    "gelu to e5m2": (torch.half, (9, 3072), Form(E5M2), "gelu"),
    "ragged last group": (torch.half, (9, 400), Form(E4M3, group=128, smooth=True), "silu"),
    "odd groups": (torch.half, (9, 400), Form(group=7, scale_dtype=torch.half), None),
    "groups of one": (torch.half, (3, 40), Form(group=1), None),
    "group wider than the row": (torch.half, (9, 100), Form(group=1000), None),
    "static": (torch.bfloat16, (2, 3, 2, 68), Form(static="tensor", smooth=True), "gelu_tanh"),
    "swiglu per row": (torch.half, (9, 1056), Form(smooth=True), "swiglu"),
    "swiglu in groups": (torch.bfloat16, (9, 400), Form(E4M3, group=64), "swiglu"),
    "halves per row": (torch.half, (2, 5, 1056), Form(smooth=True), Gated()),
    "odd halves in groups": (torch.half, (9, 202), Form(group=32), Gated("gelu_tanh", limit=1.5, shift=1.0)),
    "halves, static": (torch.float32, (9, 520), Form(static="tensor"), Gated("relu")),
    "widest halves": (torch.half, (2, 131_072), PER_ROW, Gated("gelu")),
    "clamped pairs": (torch.half, (9, 400), PER_ROW, Gated(interleaved=True, limit=2.0, alpha=1.702, shift=1.0)),
    "a vector": (torch.half, (512,), PER_ROW, None),
    "widest in groups": (torch.half, (2, 131_072), Form(group=128), None),
    "wide groups": (torch.half, (2, 100_003), Form(group=40_000, smooth=True), None),
}


@pytest.mark.parametrize("case", CASES)
def test_features(general_backend, case):
    dtype, shape, form, activation = CASES[case]
    quant = form.quant(result_columns(shape[-1], activation))
    check_quantize(random_rows(*shape, dtype=dtype), quant, general_backend, activation)


@pytest.mark.parametrize(("first", "pitch"), [(1, 258), (0, 257)])
@pytest.mark.parametrize("activation", ["swiglu", Gated()], ids=["pairs", "halves"])
def test_gates_at_odd_addresses(general_backend, first, pitch, activation):
    x = random_rows(9, pitch)[:, first : first + 256]
    check_quantize(x, PER_ROW.quant(128), general_backend, activation)


@pytest.mark.parametrize("width", [1, 3, 4097, 100_003, 131_072])
def test_width_with_the_largest_value_at_either_end(general_backend, width):
    x = random_rows(3, width)
    x[0, 0], x[1, -1] = 500, -500
    check_quantize(x, PER_ROW.quant(width), general_backend)


def test_nan_anywhere_in_a_wide_row_reaches_its_scale(general_backend):
    x = random_rows(4, 131_072)
    x[0, 0] = x[1, 70_000] = x[3, -1] = torch.nan
    result = octile.quantize(x, PER_ROW.quant(131_072), backend=general_backend)
    assert result.scale.isfinite()[:, 0].tolist() == [False, False, True, False]


def test_extremes_of_fp32(general_backend):
    """The smallest rows meet the scale's floor, whose inverse is still finite."""
    x = random_rows(4, 256, dtype=torch.float32)
    x *= x.new_tensor([1e36, 1e-30, 1e-36, 1e-37])[:, None]
    x[x.abs() < torch.finfo(torch.float32).tiny] = 0  # a GPU may flush subnormal inputs
    check_quantize(x, PER_ROW.quant(256), general_backend)
