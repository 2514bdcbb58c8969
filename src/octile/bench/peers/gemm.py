"""PyTorch's GEMMs: cuBLAS in bf16, `torch._scaled_mm` in fp8 and `torch._int_mm` in int8."""

import functools
from typing import Any

import torch

from octile import Quantized
from octile.bench.harness.gemm import Inputs, Peers, dequantized
from octile.bench.harness.suite import Contender


def _cublas(inputs: Inputs) -> Contender:
    a, weights = (dequantized(operand, torch.bfloat16).contiguous() for operand in (inputs.a, inputs.b.T))
    return functools.partial(torch.matmul, a, weights.T)


def _scaled_mm(inputs: Inputs) -> Contender:
    a, weights = inputs.a, inputs.b.T
    assert isinstance(a, Quantized)
    assert isinstance(weights, Quantized)
    a_codes, weight_codes = (operand.data.to(torch.float8_e4m3fn) for operand in (a, weights))
    options: dict[str, Any] = {"scale_a": a.scale, "scale_b": weights.T.scale, "out_dtype": torch.bfloat16}
    fast = inputs.recipe.precision == "fast"
    return functools.partial(torch._scaled_mm, a_codes, weight_codes.T, use_fast_accum=fast, **options)


def _int_mm(inputs: Inputs) -> Contender:
    return functools.partial(torch._int_mm, inputs.a.data, inputs.b.data)


CUBLAS_BF16: Peers = {"cuBLAS bf16": _cublas}
SCALED_MM: Peers = {"_scaled_mm": _scaled_mm}
INT_MM: Peers = {"_int_mm": _int_mm}
