"""The rows suite: quantize and the norms, against the GPU's bandwidth and against torch.compile."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from octile import Quant, Quantized, layer_norm, quantize, rms_norm
from octile.bench.harness.numerics import error_beyond_rounding
from octile.bench.harness.suite import Case, Contender, Group, Suite, Trial
from octile.operands.scale_grid import count_blocks

_DTYPE = torch.bfloat16
_EPS = 1e-5
_SAMPLED_ROWS = 64
_TOLERANCES = {torch.int8: 0.005, torch.float8_e4m3fn: 0.04}  # e4m3's own rounding gives about 0.027


class Recipe(NamedTuple):
    name: str
    quant: Quant
    norm: str | None = None  # "rms_norm" or "layer_norm", applied after a residual add


class _Inputs(NamedTuple):
    x: torch.Tensor
    residual: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor


_Peer = Callable[[Recipe, _Inputs], dict[str, Contender]]


def _bytes_moved(recipe: Recipe, rows: int, width: int) -> int:
    wide_tensors = 3 if recipe.norm else 1  # x, the residual and their sum
    scales = count_blocks(width, recipe.quant.group or width) * torch.float32.itemsize
    return rows * (width * (wide_tensors * _DTYPE.itemsize + 1) + scales)


def _in_octile(recipe: Recipe, inputs: _Inputs) -> Any:
    x, residual, weight, bias = inputs
    if recipe.norm is None:
        return quantize(x, recipe.quant), None
    if recipe.norm == "rms_norm":
        return rms_norm(x, weight, eps=_EPS, residual=residual, quant=recipe.quant)
    return layer_norm(x, weight, bias, eps=_EPS, residual=residual, quant=recipe.quant)


def _in_pytorch(norm: str | None, inputs: _Inputs) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the fp32 values that are to be quantized, and the sum if there is one."""
    x, residual, weight, bias = (tensor.float() for tensor in inputs)
    if norm is None:
        return x, None
    x = x + residual
    if norm == "rms_norm":
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + _EPS) * weight, x.to(_DTYPE)
    return functional.layer_norm(x, weight.shape, weight, bias, _EPS), x.to(_DTYPE)


def _int8_in_pytorch(norm: str | None, inputs: _Inputs) -> tuple[Any, ...]:
    y, total = _in_pytorch(norm, inputs)
    scale = (y.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return (y / scale).round().to(torch.int8), scale, total


def against_compile(recipe: Recipe, inputs: _Inputs) -> dict[str, Contender]:
    compiled = torch.compile(_int8_in_pytorch, fullgraph=True, dynamic=False)

    def run() -> tuple[Quantized, torch.Tensor | None]:
        codes, scale, total = compiled(recipe.norm, inputs)
        return Quantized(codes, scale), total

    return {"torch.compile": run}


def against_bandwidth(recipe: Recipe, inputs: _Inputs) -> dict[str, Contender]:
    """Return a `torch.mul` that moves as many bytes as our call, so that the ratio of times is that of bandwidths."""
    x = inputs.x.new_empty(_bytes_moved(recipe, *inputs.x.shape) // (2 * _DTYPE.itemsize)).normal_()
    return {"torch.mul": functools.partial(torch.mul, x, 2, out=torch.empty_like(x))}


def _error(recipe: Recipe, inputs: _Inputs, result: Any) -> float:
    if isinstance(result, torch.Tensor):
        return 0.0  # torch.mul's: it measures the memory, and claims no result of ours
    codes, total = result
    count = len(inputs.x)
    rows = torch.linspace(0, count - 1, min(count, _SAMPLED_ROWS), device=codes.device).round().long()
    expected, expected_total = _in_pytorch(
        recipe.norm, inputs._replace(x=inputs.x[rows], residual=inputs.residual[rows])
    )
    if expected_total is not None and not torch.equal(total[rows], expected_total):
        return float("inf")
    return error_beyond_rounding(codes, rows, expected, recipe.quant)


def rows_case(recipe: Recipe, peer: _Peer, rows: int = 32_768, width: int = 4_096) -> Case:
    """Return the case that races Octile against `peer`. Both are credited with the bytes that must move."""

    def prepare(device: torch.device) -> Trial:
        shapes = (rows, width), (rows, width), (width,), (width,)
        inputs = _Inputs(*(torch.randn(shape, dtype=_DTYPE, device=device) for shape in shapes))
        ours = functools.partial(_in_octile, recipe, inputs)
        return Trial(ours, peer(recipe, inputs), functools.partial(_error, recipe, inputs))

    work, input_bytes = _bytes_moved(recipe, rows, width), rows * width * _DTYPE.itemsize
    return Case(recipe.name, work, input_bytes, _TOLERANCES[recipe.quant.dtype], prepare)


_INT8, _E4M3 = Quant(torch.int8), Quant(torch.float8_e4m3fn)
PER_ROW_INT8 = [
    Recipe("quantize int8", _INT8),
    Recipe("add + rms_norm int8", _INT8, "rms_norm"),
    Recipe("add + layer_norm int8", _INT8, "layer_norm"),
]
RECIPES = [
    *PER_ROW_INT8,
    Recipe("quantize e4m3", _E4M3),
    Recipe("quantize e4m3, groups of 128", Quant(torch.float8_e4m3fn, group=128)),
    Recipe("add + rms_norm e4m3", _E4M3, "rms_norm"),
    Recipe("add + layer_norm e4m3", _E4M3, "layer_norm"),
]

SUITE = Suite(
    "rows",
    "Race quantize, rms_norm and layer_norm on 32768×4096 bf16 against the GPU's bandwidth and torch.compile.",
    [
        Group(
            "bandwidth",
            "Against doubling as many bytes",
            "GB/s",
            [rows_case(recipe, against_bandwidth) for recipe in RECIPES],
        ),
        Group(
            "compile",
            "Against the same PyTorch code, compiled",
            "GB/s",
            [rows_case(recipe, against_compile) for recipe in PER_ROW_INT8],
        ),
    ],
)
