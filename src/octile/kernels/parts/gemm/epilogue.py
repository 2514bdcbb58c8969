"""From a tile's sums to its results: scales and alpha, beta · c, the bias and the activation.

It comes in three calls, so that a kernel can load the edges' values long before it needs them, and can rearrange a
tile for an activation that pairs its columns.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.gemm.arguments import GemmArgs
from octile.kernels.parts import activations
from octile.kernels.parts.gemm.matrix import elements, matrix
from octile.kernels.parts.gemm.problem import Oriented
from octile.kernels.parts.gemm.scales import NO_VALUES, bias_of, scale_of, values_at
from octile.runtime.arguments import Const, Float64


class Edge(NamedTuple):
    """What belongs to the tile's rows, or to its columns. Either may be NO_VALUES."""

    scale: Any
    bias: Any


class Scalar(NamedTuple):
    """The product of a number and of one that lies on the device. Either may be None."""

    host: Any
    device: Any


class Terms(NamedTuple):
    """Whatever is None compiles out."""

    bare: Any  # the sums are the results
    alpha: Any  # with the scales that came by value
    rows: Any
    columns: Any
    c: Any
    beta: Any
    activation: Any


def _scalar(value: float | torch.Tensor, factor: float, is_fp64: bool) -> Scalar:
    host, device = (factor, value) if isinstance(value, torch.Tensor) else (factor * value, None)
    return Scalar(None if host == 1 else Float64(host) if is_fp64 else host * 1.0, device)


def terms_of(args: GemmArgs, oriented: Oriented) -> Terms:
    is_fp64 = args.a.data.dtype == torch.float64
    host_scale = math.prod(factor.scale for factor in (args.a, args.b) if isinstance(factor.scale, float))
    bias = NO_VALUES if args.bias is None else bias_of(args.bias)
    activation = args.activation and (args.activation.kernel or activations.BY_NAME[args.activation.name])
    return Terms(
        Const(args.is_bare),
        _scalar(args.alpha, host_scale, is_fp64),
        Edge(scale_of(oriented.left, along_k=False), bias if oriented.swapped else NO_VALUES),
        Edge(scale_of(oriented.right, along_k=False), NO_VALUES if oriented.swapped else bias),
        None if oriented.c is None else matrix(oriented.c, args.interleave),
        _scalar(1.0 if args.c is None else args.beta, 1, is_fp64),
        activation and Const(activation),
    )


@triton.jit
def _value(scalar: Scalar, dtype: tl.constexpr) -> tl.tensor:
    value = tl.cast(1, dtype) if scalar.device is None else tl.load(scalar.device).to(dtype)
    if scalar.host is not None:
        value *= scalar.host
    return value


@triton.jit
def edge_values(edge: Edge, batch: tl.tensor, indices: tl.tensor) -> tl.tuple:
    """The scale and the bias of some rows or columns. An absent one is a scalar that changes nothing."""
    return values_at(edge.scale, batch, indices, 0, 1.0), values_at(edge.bias, batch, indices, 0, 0.0)


@triton.jit
def linear_terms(
    sums: tl.tensor,
    terms: Terms,
    of_rows: tl.tuple,
    of_columns: tl.tuple,
    batch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    """All that comes before the activation. Rows and their values are `[R, 1]`, and columns and theirs `[1, C]`."""
    if not terms.bare:
        real: tl.constexpr = tl.float64 if sums.dtype == tl.float64 else tl.float32
        sums = sums.to(real) * (_value(terms.alpha, real) * of_rows[0].to(real)) * of_columns[0].to(real)
        if terms.c is not None:
            beta = _value(terms.beta, real)
            if beta != 0:
                pointers, inside = elements(terms.c, batch, rows, columns)
                sums += beta * tl.load(pointers, inside, 0).to(real)
        sums += (of_rows[1] if len(terms.rows.bias) > 0 else of_columns[1]).to(real)
    return sums


@triton.jit
def activate(x: tl.tensor, terms: Terms) -> tl.tensor:
    """`x` is the right way up: its columns are b's."""
    if terms.activation is not None:
        x = terms.activation(x)
    return x
