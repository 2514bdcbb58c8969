"""A wrong call raises before anything is launched or written, and the message names the argument."""

import pytest
import torch
from support.guards import Guarded, is_poison
from support.refusals import assert_refused
from support.rows import norm_inputs
from support.tensors import randn

import octile

# What to change in a good call with x [5, 64], then what the message must mention.
SHARED_MISTAKES = {
    "x is no tensor": (lambda: {"x": [[1.0]]}, "x", "list"),
    "x has no axis": (lambda: {"x": randn()}, "x"),
    "x holds integers": (lambda: {"x": randn(5, 64, dtype=torch.int32)}, "x", "int32"),
    "unknown back end": (lambda: {"backend": "cudnn"}, "backend", "cudnn", "portable"),
}
QUANTIZE_MISTAKES = SHARED_MISTAKES | {
    "no quant": (lambda: {"quant": None}, "quant"),
    "unknown activation": (lambda: {"activation": "mish"}, "activation", "mish", "gelu"),
    "swiglu of an odd width": (lambda: {"x": randn(5, 63), "activation": "swiglu"}, "swiglu", "63"),
}
NORM_MISTAKES = SHARED_MISTAKES | {
    "weight of another width": (lambda: {"weight": randn(32)}, "weight", "32", "64"),
    "weight is a matrix": (lambda: {"weight": randn(5, 64)}, "weight"),
    "weight holds integers": (lambda: {"weight": randn(64, dtype=torch.int32)}, "weight", "int32"),
    "weight on another device": (lambda: {"weight": randn(64).to("meta")}, "weight", "meta"),
    "eps is text": (lambda: {"eps": "1e-6"}, "eps"),
    "eps is negative": (lambda: {"eps": -1.0}, "eps"),
    "residual of another shape": (lambda: {"residual": randn(4, 64)}, "residual", "4", "5"),
    "residual holds integers": (lambda: {"residual": randn(5, 64, dtype=torch.int8)}, "residual", "int8"),
    "residual on another device": (lambda: {"residual": randn(5, 64).to("meta")}, "residual", "meta"),
    "keep is a flag": (lambda: {"keep": True}, "keep"),
    "keep of another shape": (lambda: {"keep": randn(5, 32)}, "keep", "32", "64"),
    "keep holds integers": (lambda: {"keep": randn(5, 64, dtype=torch.int8)}, "keep", "int8"),
    "keep overlaps itself": (lambda: {"keep": randn(64).expand(5, 64)}, "keep"),
}


def assert_norm_refused(name, changes, *mentions):
    keep = Guarded((5, 64), torch.half).tensor
    good = norm_inputs(name, 5, 64) | {"quant": octile.Quant(torch.int8), "keep": keep}
    assert_refused(getattr(octile, name), good | changes, *mentions)
    assert is_poison(keep).all()


@pytest.mark.parametrize("mistake", QUANTIZE_MISTAKES)
def test_quantize_mistake(mistake):
    changes, *mentions = QUANTIZE_MISTAKES[mistake]
    assert_refused(octile.quantize, {"x": randn(5, 64), "quant": octile.Quant(torch.int8)} | changes(), *mentions)


@pytest.mark.parametrize("mistake", NORM_MISTAKES)
def test_norm_mistake(mistake):
    changes, *mentions = NORM_MISTAKES[mistake]
    for name in ("rms_norm", "layer_norm"):
        assert_norm_refused(name, changes(), *mentions)


def test_bias_of_another_width():
    assert_norm_refused("layer_norm", {"bias": randn(32)}, "bias", "32", "64")


def test_keep_overlaps_other_rows_of_x():
    buffer = randn(6, 64)
    assert_norm_refused("rms_norm", {"x": buffer[:5], "keep": buffer[1:]}, "keep", "x")
