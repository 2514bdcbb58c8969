"""Results with no values still have the right shapes."""

import pytest
import torch
from support.attention import batched_qkv
from support.quant import PER_ROW, STATIC, Form
from support.quant_oracle import assert_form
from support.tensors import randn

import octile

forms = pytest.mark.parametrize("form", [PER_ROW, Form(group=48), STATIC], ids=["per row", "groups", "static"])


@forms
def test_no_rows(backend, form):
    x, weight, options = randn(2, 0, 128), randn(128), {"quant": form.quant(128), "backend": backend}
    parts, lses = randn(3, 2, 0, 2, 64), randn(3, 2, 2, 0, dtype=torch.float32)
    for result in (
        octile.quantize(x, **options),
        octile.rms_norm(x, weight, **options),
        octile.layer_norm(x, weight, residual=x, **options)[0],
        octile.gemm(x, randn(128, 128), **options),
        octile.attention(*batched_qkv(0, 9, batch=2), **options),
        octile.merge_attention(parts, lses, **options)[0],
    ):
        assert_form(result, x.shape, options["quant"])


@forms
def test_no_columns(general_backend, form):
    """A row of nothing is all zero."""
    options = {"quant": form.quant(0), "backend": general_backend}
    for result in (octile.quantize(randn(5, 0), **options), octile.gemm(randn(5, 16), randn(16, 0), **options)):
        assert_form(result, (5, 0), options["quant"])
        assert ((result.scale > 0) & result.scale.isfinite()).all()
