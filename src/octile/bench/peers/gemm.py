"""PyTorch's GEMMs: cuBLAS in bf16, `torch._scaled_mm` in fp8 and `torch._int_mm` in int8. And our own int4."""

import dataclasses
import functools
from typing import Any

import torch

from octile import Quantized4, gemm
from octile.bench.harness.gemm import Inputs, OptionalPeers, Peers, dequantized, in_8_bits, sampled_error
from octile.bench.harness.suite import Contender, Peer


def _cublas(inputs: Inputs) -> Contender:
    a, weights = (dequantized(operand, torch.bfloat16).contiguous() for operand in (inputs.a, inputs.b.T))
    return functools.partial(torch.matmul, a, weights.T)


def _scaled_mm(inputs: Inputs) -> Contender:
    a, b = in_8_bits(inputs)
    weights = b.T
    a_codes, weight_codes = (operand.data.to(torch.float8_e4m3fn) for operand in (a, weights))
    options: dict[str, Any] = {"scale_a": a.scale, "scale_b": weights.T.scale, "out_dtype": torch.bfloat16}
    fast = inputs.recipe.precision == "fast"
    return functools.partial(torch._scaled_mm, a_codes, weight_codes.T, use_fast_accum=fast, **options)


def _int_mm(inputs: Inputs) -> Contender:
    return functools.partial(torch._int_mm, *(operand.data for operand in in_8_bits(inputs)))


def _own_int4(inputs: Inputs) -> Peer:
    """The same weights, rounded again to int4. They have other values, so this has a check of its own."""
    int4 = dataclasses.replace(inputs, b=Quantized4.from_float(dequantized(inputs.b.T, torch.bfloat16)).T)
    return Peer(functools.partial(gemm, int4.a, int4.b), functools.partial(sampled_error, int4))


CUBLAS_BF16: Peers = {"cuBLAS bf16": _cublas}
SCALED_MM: Peers = {"_scaled_mm": _scaled_mm}
INT_MM: Peers = {"_int_mm": _int_mm}
OWN_INT4: OptionalPeers = {"Octile int4": _own_int4}
