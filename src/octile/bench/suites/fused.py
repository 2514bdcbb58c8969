"""The fused suite: what the quantizing epilogue saves, or costs, against Octile's own kernels without it."""

import functools
from collections.abc import Callable

import torch
from torch.nn.functional import gelu

from octile import Quant, Quantized, attention, gemm, quantize
from octile.bench.harness import attention as attention_cases
from octile.bench.harness import gemm as gemm_cases
from octile.bench.harness.numerics import error_beyond_rounding
from octile.bench.harness.suite import Case, Contender, Group, Suite, Trial
from octile.bench.suites.gemm import STANDARD_SHAPES
from octile.bench.suites.prefill import batches

_INT8 = gemm_cases.Recipe("int8", torch.int8, torch.int8)
_PER_TOKEN = Quant(torch.int8)
_STATIC_SCALE = 6 / 127  # a causal sequence's first output is a row of V, whose values stay below 6
_TOLERANCE = 0.02  # beyond the half step of rounding to int8; bf16's own rounding gives about 0.004

_Result = torch.Tensor | Quantized
_Producer = Callable[..., _Result]  # takes `quant`
_Peers = Callable[[_Producer, Quant], dict[str, Contender]]
_QuantFor = Callable[[attention_cases.Inputs], Quant]


def _two_passes(produce: _Producer, quant: Quant) -> dict[str, Contender]:
    def run() -> _Result:
        out = produce()
        assert isinstance(out, torch.Tensor)
        return quantize(out.flatten(2) if out.ndim == 4 else out, quant)  # attention's heads share a row

    return {"two passes": run}


def _unquantized(produce: _Producer, quant: Quant) -> dict[str, Contender]:
    return {"bf16 output": produce}


def _per_token(inputs: attention_cases.Inputs) -> Quant:
    return _PER_TOKEN


def _per_head(inputs: attention_cases.Inputs) -> Quant:
    return Quant(torch.int8, group=inputs.shape.dim)


def _static(inputs: attention_cases.Inputs) -> Quant:
    return Quant(torch.int8, scale=torch.full((), _STATIC_SCALE, device=inputs.q.device))


def _gemm_case(shape: gemm_cases.Shape, bias_and_gelu: bool = False) -> Case:
    def prepare(device: torch.device) -> Trial:
        inputs = gemm_cases.random_inputs(shape, _INT8, device)
        # The bias is as large as the accumulators, or a kernel that dropped the bias would pass the check.
        bias = torch.randn(shape.n, device=device) * shape.k**0.5 if bias_and_gelu else None
        produce = functools.partial(gemm, inputs.a, inputs.b, bias=bias, activation="gelu" if bias_and_gelu else None)

        def error(result: _Result) -> float:
            rows, product = gemm_cases.sampled_product(inputs.a, inputs.b)
            return error_beyond_rounding(result, rows, product if bias is None else gelu(product + bias), _PER_TOKEN)

        return Trial(functools.partial(produce, quant=_PER_TOKEN), _two_passes(produce, _PER_TOKEN), error)

    return Case(str(shape), shape.operations, shape.k * (shape.m + shape.n), _TOLERANCE, prepare)


def _attention_case(shape: attention_cases.Shape, quant_for: _QuantFor, peers: _Peers) -> Case:
    def prepare(device: torch.device) -> Trial:
        inputs = attention_cases.random_inputs(shape, device)
        quant = quant_for(inputs)
        produce = functools.partial(attention, inputs.q, inputs.k, inputs.v, causal=shape.causal)

        def error(result: _Result) -> float:
            spans, outputs = zip(*attention_cases.sampled_outputs(inputs), strict=True)
            rows = torch.cat([torch.arange(span.start, span.stop, device=device) for span in spans])
            return error_beyond_rounding(result, rows, torch.cat(outputs).flatten(1), quant)

        return Trial(functools.partial(produce, quant=quant), peers(produce, quant), error)

    return Case(str(shape), shape.operations, shape.input_bytes, _TOLERANCE, prepare)


def _attention_group(name: str, title: str, quant_for: _QuantFor, peers: _Peers) -> Group:
    return Group(name, title, "TFLOP/s", [_attention_case(shape, quant_for, peers) for shape in batches(1_024, 4_096)])


SUITE = Suite(
    "fused",
    "Race gemm and attention that quantize to int8 against the same kernels without quant. Shapes of gemm are M×N×K.",
    [
        Group(
            "gelu",
            "int8 GEMM, bias and GELU, per token",
            "TFLOP/s",
            [_gemm_case(gemm_cases.Shape(8192, 3072, 768), bias_and_gelu=True)],
        ),
        Group("gemm", "int8 GEMM, per token", "TFLOP/s", [_gemm_case(shape) for shape in STANDARD_SHAPES]),
        _attention_group("per-head", "Attention with a scale for each token and head", _per_head, _unquantized),
        _attention_group("static", "Attention with a static scale", _static, _unquantized),
        _attention_group("per-token", "Attention with a scale for each token", _per_token, _two_passes),
    ],
)
