"""A wrong `Quant`, or one that does not fit its call, raises before anything is launched or written."""

import pytest
import torch
from support.attention import batched_qkv
from support.guards import is_poison
from support.machine import DEVICE
from support.quant import GuardedQuantized
from support.quant_oracle import E4M3
from support.refusals import assert_refused
from support.tensors import randn

import octile

SHAPE = (2, 5, 128)  # of every result here


def ones(*shape, dtype=torch.float32, device=DEVICE):
    return torch.ones(shape, dtype=dtype, device=device)


def int8(**options):
    return octile.Quant(torch.int8, **options)


def out_of(shape=SHAPE, dtype=torch.int8, scale=None, block=None):
    return octile.Quantized(ones(*shape, dtype=dtype), ones(*shape[:-1], 1) if scale is None else scale, block)


ROW_CALLS = {
    "quantize": lambda: {"x": randn(*SHAPE)},
    "rms_norm": lambda: {"x": randn(*SHAPE), "weight": randn(128)},
    "layer_norm": lambda: {"x": randn(*SHAPE), "weight": randn(128)},
}
CALLS_WITH_OUT = {
    "gemm": lambda: {"a": randn(2, 5, 16), "b": randn(16, 128)},
    "attention": lambda: dict(zip("qkv", batched_qkv(5, 7, batch=2), strict=True)),
    "merge_attention": lambda: {"outs": randn(3, 2, 5, 2, 64), "lses": ones(3, 2, 2, 5)},
}
CALLS = ROW_CALLS | CALLS_WITH_OUT

# What to change in Quant(torch.int8), then what the message must mention.
QUANT_MISTAKES = {
    "16-bit dtype": (lambda: {"dtype": torch.half}, "dtype", "float16", "int8"),
    "unsigned dtype": (lambda: {"dtype": torch.uint8}, "dtype", "uint8"),
    "dtype is text": (lambda: {"dtype": "int8"}, "dtype"),
    "unknown rounding": (lambda: {"rounding": "up"}, "rounding", "up", "nearest"),
    "truncated fp8": (lambda: {"dtype": E4M3, "rounding": "truncate"}, "truncate", "int8"),
    "group of zero": (lambda: {"group": 0}, "group", "0"),
    "negative group": (lambda: {"group": -32}, "group"),
    "fractional group": (lambda: {"group": 32.0}, "group"),
    "group with a static scale": (lambda: {"group": 32, "scale": 0.5}, "group", "scale"),
    "scale of several elements": (lambda: {"scale": ones(5, 1)}, "scale"),
    "scale is text": (lambda: {"scale": "0.5"}, "scale"),
    "scale of zero": (lambda: {"scale": 0.0}, "scale"),
    "scale is NaN": (lambda: {"scale": torch.nan}, "scale"),
    "scale holds an integer": (lambda: {"scale": ones(dtype=torch.int32)}, "scale", "int32"),
    "integer scale_dtype": (lambda: {"scale_dtype": torch.int32}, "scale_dtype", "int32"),
    "smooth is a list": (lambda: {"smooth": [1.0] * 128}, "smooth"),
    "smooth is a matrix": (lambda: {"smooth": ones(5, 128)}, "smooth"),
    "smooth holds integers": (lambda: {"smooth": ones(128, dtype=torch.int32)}, "smooth", "int32"),
}

# A `quant` that no call here can take.
MISFITS = {
    "a bare dtype": (lambda: torch.int8, "quant", "Quant"),
    "smooth of another width": (lambda: int8(smooth=ones(64)), "smooth", "64", "128"),
    "smooth on another device": (lambda: int8(smooth=ones(128, device="meta")), "smooth", "meta"),
    "scale on another device": (lambda: int8(scale=ones(device="meta")), "scale", "meta"),
}

# What to change in a call with quant=int8().
OUT_MISTAKES = {
    "a plain tensor": (lambda: {"out": ones(*SHAPE, dtype=torch.int8)}, "out", "Quantized"),
    "Quantized without quant": (lambda: {"out": out_of(), "quant": None}, "out"),
    "another dtype": (lambda: {"out": out_of(dtype=E4M3)}, "out", "int8"),
    "another shape": (lambda: {"out": out_of((2, 5, 64))}, "out", "128"),
    "a float for dynamic scales": (lambda: {"out": out_of(scale=1.0)}, "out", "scale"),
    "one scale for all rows": (lambda: {"out": out_of(scale=ones(1, 1, 1))}, "out", "scale"),
    "scales per column": (lambda: {"out": out_of(scale=ones(128))}, "out", "scale"),
    "scales overlap": (lambda: {"out": out_of(scale=ones(1).expand(2, 5, 1))}, "out", "scale"),
    "another scale_dtype": (lambda: {"out": out_of(scale=ones(2, 5, 1).half())}, "out", "float16"),
    "no blocks for groups": (lambda: {"out": out_of(), "quant": int8(group=64)}, "out"),
    "other blocks": (lambda: {"out": out_of(scale=ones(2, 5, 2), block=(1, 96)), "quant": int8(group=64)}, "out"),
}


@pytest.mark.parametrize("mistake", QUANT_MISTAKES)
def test_wrong_quant(mistake):
    def build_and_use(**options):
        octile.quantize(randn(*SHAPE), octile.Quant(**options))

    changes, *mentions = QUANT_MISTAKES[mistake]
    assert_refused(build_and_use, {"dtype": torch.int8} | changes(), *mentions)


@pytest.mark.parametrize("name", CALLS)
def test_quant_that_does_not_fit(name):
    function, out = getattr(octile, name), GuardedQuantized(SHAPE, int8())
    for quant, *mentions in MISFITS.values():
        assert_refused(function, CALLS[name]() | {"quant": quant()}, *mentions)
        if name in CALLS_WITH_OUT:
            assert_refused(function, CALLS[name]() | {"quant": quant(), "out": out.quantized})
    assert all(is_poison(part.tensor).all() for part in out.parts)


@pytest.mark.parametrize("mistake", OUT_MISTAKES)
def test_wrong_out(mistake):
    changes, *mentions = OUT_MISTAKES[mistake]
    for name, arguments in CALLS_WITH_OUT.items():
        assert_refused(getattr(octile, name), arguments() | {"quant": int8()} | changes(), *mentions)


@pytest.mark.parametrize("name", ["gemm", "attention"])
def test_out_dtype_contradicts_quant(name):
    arguments = CALLS[name]() | {"quant": int8(), "out_dtype": torch.half}
    assert_refused(getattr(octile, name), arguments, "out_dtype", "quant")


def test_swiglu_smooths_the_columns_that_come_out():
    arguments = CALLS["gemm"]() | {"activation": "swiglu", "quant": int8(smooth=ones(128))}
    assert_refused(octile.gemm, arguments, "smooth", "64", "128")


def test_codes_overlap_an_operand():
    out = out_of()
    arguments = {"a": out, "b": out_of((128, 128)).T, "quant": int8(), "out": out}
    assert_refused(octile.gemm, arguments, "out", "a")


@pytest.mark.parametrize("group", [16, 96, 256])
def test_group_that_the_interleaved_layout_cannot_take(group):
    a, b = (ones(2, rows, 32, dtype=torch.int8) for rows in (5, 512))
    assert_refused(octile.gemm, {"a": a, "b": b, "layout": "interleaved", "quant": int8(group=group)}, "group")
