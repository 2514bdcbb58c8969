"""Call a GEMM that quantizes, and hold the result against the oracles."""

import torch

import octile
from support.gemm import SCHEDULING
from support.gemm_oracle import codes, naive_gemm, result_columns
from support.gemm_recipes import scaled
from support.machine import rounded_rightly_here
from support.quant import GuardedQuantized, in_two_passes, run_traced
from support.quant_oracle import assert_quantized

INT8_GELU = scaled(torch.int8, "vector", "vector", bias=True, activation="gelu")
FEED_FORWARD = (8192, 3072, 768)  # BERT's, at which Hopper finds each row's maximum inside the GEMM


def output_shape(a, b, activation=None, **_):
    return *codes(a).shape[:-1], result_columns(codes(b).shape[-1], activation)


def quantizing_keywords(recipe, form, sizes):
    """The keywords of `octile.gemm`."""
    if recipe.a.itemsize > 1:
        recipe = recipe.but(a=rounded_rightly_here(recipe.a))
    if isinstance(recipe.b, torch.dtype) and recipe.b.itemsize > 1:
        recipe = recipe.but(b=rounded_rightly_here(recipe.b))
    keywords = recipe.keywords(*sizes)
    del keywords["out_dtype"]
    return keywords | {"quant": form.quant(output_shape(**keywords)[-1])}


def unquantized_product(**keywords):
    """Exact values and their slack. An activation may be as coarse as it is for an fp16 output."""
    keywords = {name: value for name, value in keywords.items() if name not in SCHEDULING}
    return naive_gemm(**keywords, out_dtype=torch.half if keywords.get("activation") else torch.float32)


def assert_quantized_gemm(result, call, *, quant, **keywords):
    assert_quantized(result, *unquantized_product(**keywords), quant, in_two_passes(call))


def check_quantized_gemm(backend, **keywords):
    result, call = run_traced(octile.gemm, backend=backend, **keywords)
    assert_quantized_gemm(result, call, **keywords)
    return result, call


def check_gemm_into_quantized(backend, order="r", **keywords):
    out = GuardedQuantized(output_shape(**keywords), keywords["quant"], order)
    returned, call = run_traced(octile.gemm, out=out.quantized, backend=backend, **keywords)
    assert returned is out.quantized
    out.assert_guards_intact()
    assert_quantized_gemm(returned, call, **keywords)
