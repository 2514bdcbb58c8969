"""A wrong call raises before anything is launched or written, and the message names the argument."""

import pytest
import torch
from support.gemm_recipes import E4M3
from support.refusals import assert_refused

import octile
from octile import GemmConfig, Quantized


def ones(*shape, dtype=torch.half):
    return torch.ones(shape).to(dtype)


def int8(*shape):
    return ones(*shape, dtype=torch.int8)


def both(dtype):
    return {"a": ones(5, 64, dtype=dtype), "b": ones(64, 6, dtype=dtype)}


def quantized(a_scale=1.0, b_scale=1.0, a_block=None, b_block=None):
    return {"a": Quantized(int8(5, 64), a_scale, a_block), "b": Quantized(int8(64, 6), b_scale, b_block)}


def interleaved(a=(2, 5, 32), b=(2, 64, 32), dtype=torch.int8):
    return {"a": ones(*a, dtype=dtype), "b": ones(*b, dtype=dtype), "layout": "interleaved", "out": None}


# What to change in a good call with a [5, 64], b [64, 6] and out [5, 6], then what the message must mention.
MISTAKES = {
    "a is no tensor": (lambda: {"a": [[1.0]]}, "a", "list"),
    "b is missing": (lambda: {"b": None}, "b"),
    "a is a vector": (lambda: {"a": ones(64)}, "a"),
    "b is a vector": (lambda: {"b": ones(64)}, "b"),
    "K differs": (lambda: {"b": ones(48, 6)}, "b", "48", "64"),
    "batches differ": (lambda: {"a": ones(2, 5, 64), "b": ones(3, 64, 6), "out": None}, "b", "2", "3"),
    "only b is batched": (lambda: {"b": ones(3, 64, 6), "out": None}, "b"),
    "mixed floats": (lambda: {"b": ones(64, 6, dtype=torch.bfloat16)}, "b", "bfloat16", "float16"),
    "int8 with fp8": (lambda: {"a": int8(5, 64), "b": ones(64, 6, dtype=E4M3)}, "int8", "float8_e4m3fn"),
    "scaled int8 with fp8": (lambda: quantized() | {"b": Quantized(ones(64, 6, dtype=E4M3), 1.0)}, "float8_e4m3fn"),
    "int32 operands": (lambda: both(torch.int32), "a", "int32"),
    "only a is Quantized": (lambda: {"a": quantized()["a"]}, "a", "b"),
    "fp32 a with Quantized b": (lambda: quantized() | {"a": ones(5, 64).float()}, "a", "float32"),
    "b on another device": (lambda: {"b": ones(64, 6).to("meta")}, "b", "meta"),
    "a's scale varies along K": (lambda: quantized(a_scale=torch.ones(1, 64)), "a", "scale"),
    "b's scale varies along K": (lambda: quantized(b_scale=torch.ones(64, 1)), "b", "scale"),
    "c is no tensor": (lambda: {"c": 1.0}, "c"),
    "c has another shape": (lambda: {"c": ones(6, 5)}, "c"),
    "c is larger than the output": (lambda: {"c": ones(2, 5, 6)}, "c"),
    "c on another device": (lambda: {"c": ones(5, 6).to("meta")}, "c", "meta"),
    "alpha is text": (lambda: {"alpha": "2"}, "alpha"),
    "alpha is a vector": (lambda: {"alpha": torch.ones(6)}, "alpha"),
    "beta is a vector": (lambda: {"c": ones(5, 6), "beta": torch.ones(6)}, "beta"),
    "bias has M entries": (lambda: {"bias": ones(5)}, "bias", "5", "6"),
    "bias is a matrix": (lambda: {"bias": ones(5, 6)}, "bias"),
    "bias on another device": (lambda: {"bias": ones(6).to("meta")}, "bias", "meta"),
    "unknown activation": (lambda: {"activation": "mish"}, "activation", "mish", "gelu"),
    "activation is a plain function": (lambda: {"activation": torch.relu}, "activation"),
    "swiglu of odd N": (lambda: {"b": ones(64, 7), "activation": "swiglu", "out": None}, "swiglu", "7"),
    "swiglu into N columns": (lambda: {"activation": "swiglu"}, "out", "3"),
    "unknown precision": (lambda: {"precision": "tf32"}, "precision", "tf32", "fast"),
    "unknown layout": (lambda: {"layout": "col32"}, "layout", "col32", "interleaved"),
    "unknown back end": (lambda: {"backend": "cublas"}, "backend", "cublas", "portable"),
    "no slices": (lambda: {"split_k": 0}, "split_k", "0"),
    "fractional slices": (lambda: {"split_k": 1.5}, "split_k"),
    "config is a dict": (lambda: {"config": {"warps": 4}}, "config", "GemmConfig"),
    "out is no tensor": (lambda: {"out": True}, "out"),
    "out has another shape": (lambda: {"out": ones(6, 5)}, "out"),
    "out holds bools": (lambda: {"out": ones(5, 6, dtype=torch.bool)}, "out", "bool"),
    "out on another device": (lambda: {"out": ones(5, 6).to("meta")}, "out", "meta"),
    "out overlaps itself": (lambda: {"out": ones(6).expand(5, 6)}, "out"),
    "out_dtype is text": (lambda: {"out_dtype": "float16", "out": None}, "out_dtype"),
    "out_dtype is int64": (lambda: {"out_dtype": torch.int64, "out": None}, "out_dtype", "int64"),
    "out_dtype contradicts out": (lambda: {"out_dtype": torch.float32}, "out_dtype", "out"),
    "interleaved floats": (lambda: interleaved(dtype=torch.half), "interleaved", "int8"),
    "interleaved matrices": (lambda: interleaved((5, 64), (64, 64)), "a"),
    "interleaved by 16": (lambda: interleaved((4, 5, 16), (4, 64, 16)), "16", "32"),
    "interleaved by two widths": (lambda: interleaved(b=(1, 64, 64)), "b"),
    "interleaved K differs": (lambda: interleaved(b=(3, 64, 32)), "b"),
    "interleaved N fills no panel": (lambda: interleaved(b=(2, 40, 32)), "40", "32"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake(mistake):
    changes, *mentions = MISTAKES[mistake]
    out = torch.full((5, 6), torch.nan).half()
    assert_refused(octile.gemm, both(torch.half) | {"out": out} | changes(), *mentions)
    assert out.isnan().all()


@pytest.mark.parametrize(
    "fields",
    [{"tile": (64, 64)}, {"tile": (64, 0, 64)}, {"warps": 0}, {"stages": 0}, {"swizzle": -1}, {"unit": "mma"}],
    ids=str,
)
def test_malformed_config(fields):
    assert_refused(lambda: octile.gemm(**both(torch.half), config=GemmConfig(**fields)), {}, *fields)


@pytest.mark.parametrize(("name", "shift"), [("a", 0), ("a", 3), ("b", 0), ("b", 3), ("c", 3)])
def test_out_overlaps_an_input(name, shift):
    buffer = ones(11, 8)
    arguments = {"a": ones(8, 8), "b": ones(8, 8), name: buffer[:8], "out": buffer[shift : shift + 8]}
    assert_refused(octile.gemm, arguments, "out", name)


def test_swizzle_beyond_int32():
    assert_refused(GemmConfig, {"swizzle": 2**31}, "swizzle", str(2**30))


@pytest.mark.parametrize("view", [False, True], ids=["itself", "a view"])
def test_out_is_a_leaf_that_requires_grad(view):
    leaf = torch.zeros(5, 6, dtype=torch.half, requires_grad=True)
    arguments = both(torch.half) | {"out": leaf[:] if view else leaf, "backend": "reference"}
    assert_refused(octile.gemm, arguments, "out", "no_grad")
    assert (leaf == 0).all()
    with torch.no_grad():
        octile.gemm(**arguments)
    assert (leaf == 64).all()


def test_out_is_c_transposed():
    c = ones(8, 8)
    assert_refused(octile.gemm, {"a": ones(8, 8), "b": ones(8, 8), "c": c, "out": c.T}, "out", "c")
