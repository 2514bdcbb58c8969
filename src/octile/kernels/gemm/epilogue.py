"""GEMM's epilogue for both back ends: `activation(alpha · scales · acc + beta · c + bias)`.

It comes in three calls: `edge_values`, `linear_combination` and `common/activations.py`'s `activate`. So a kernel can
load scales and biases long before it needs them, and can transpose a tile for an activation that pairs its columns.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.activations import Gating, function_of, gating_of
from octile.kernels.common.strided import Matrix, elements, matrix
from octile.kernels.common.types import Constexpr, Float32, Function, Int32, Maybe, Pointer, Stride
from octile.kernels.gemm.arguments import Factor, GemmArgs
from octile.kernels.gemm.pairing import Pairing, source_of
from octile.kernels.gemm.problem import Oriented
from octile.runtime.arguments import Const, Float64, Int64

NO_VALUES = ()  # not None, which Triton 3.6 mishandles in front of a tuple that holds constants


class Gather(NamedTuple):
    """Which of an operand's rows each row of the product takes. Rows that no tile stores may hold any number."""

    rows: Pointer  # int32
    last: Int32


class RowValues(NamedTuple):
    """A scale or a bias: a number for each row of an operand or block of rows, and perhaps for each block of K."""

    pointer: Pointer  # [batch, rows / block_rows, K / block_k], any float
    batch: Stride
    row: Stride
    k: Stride
    last_row: Int32
    gather: Maybe[Gather]
    block_rows: Constexpr[int]
    block_k: Constexpr[int]  # 0 if the values are the same all along K


class StepScales(NamedTuple):
    """Scales that change along K, and so must multiply each step's product."""

    left: Maybe[RowValues]
    right: Maybe[RowValues]
    left_pairing: Maybe[Pairing]
    right_pairing: Maybe[Pairing]


def bias_of(bias: torch.Tensor) -> RowValues:
    batch, row = Int64(bias.stride(0) if bias.ndim == 2 else 0), Int64(bias.stride(-1))
    return RowValues(bias, batch, row, Int64(0), bias.shape[-1] - 1, (), Const(1), Const(0))


def gather_of(factor: Factor) -> Gather | tuple[()]:
    return () if factor.gather is None else Gather(factor.gather, factor.gather.shape[0] - 1)


def scale_of(factor: Factor, along_k: bool) -> RowValues | tuple[()]:
    """A factor's scale, if it is a tensor and of the kind asked for."""
    if not isinstance(factor.scale, torch.Tensor) or (factor.block_k is not None) != along_k:
        return NO_VALUES
    blocks = Const(factor.block_rows), Const(factor.block_k or 0)
    batch, row, k = map(Int64, factor.scale.stride())
    return RowValues(factor.scale, batch, row, k, factor.data.shape[1] - 1, gather_of(factor), *blocks)


def step_scales(oriented: Oriented) -> StepScales:
    return StepScales(scale_of(oriented.left, along_k=True), scale_of(oriented.right, along_k=True), *oriented.pairings)


@triton.jit
def _gathered(gather: Gather, rows: tl.tensor) -> tl.tensor:
    """The load is declared pure, so that a main loop which asks at every step makes it once for each tile."""
    pointers = gather.rows + tl.minimum(rows, gather.last)
    return tl.maximum(tl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", [pointers], tl.int32, True, 1), 0)


@triton.jit
def values_at(values: RowValues, batch: tl.tensor, rows: tl.tensor, k: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    """Load the values of some rows.

    Past the end, scales repeat and a bias is 0. With no values this is the constant ABSENT.
    """
    if len(values) == 0:
        return tl.cast(ABSENT, tl.float32)
    else:
        if len(values.gather) > 0:
            rows = _gathered(values.gather, rows)
        pointer = values.pointer + batch.to(tl.int64) * values.batch
        if values.block_k:
            pointer += (k // values.block_k).to(tl.int64) * values.k
        loaded = tl.load(pointer + (tl.minimum(rows, values.last_row) // values.block_rows).to(tl.int64) * values.row)
        if ABSENT == 0:
            loaded = tl.where(rows <= values.last_row, loaded, 0)
        return loaded if loaded.dtype == tl.float64 else loaded.to(tl.float32)


# --- The epilogue itself.


class Edge(NamedTuple):
    """The scale and the bias that belong to a tile's rows, or to its columns."""

    scale: Maybe[RowValues]
    bias: Maybe[RowValues]
    pairing: Maybe[Pairing]


class Scalar(NamedTuple):
    """The product of a number and of one that lies on the device. Either may be None."""

    host: Maybe[Float32]  # fp64 with fp64 operands
    device: Maybe[Pointer]  # to one float


class EpilogueParams(NamedTuple):
    """The epilogue's arguments. Whatever is None compiles out."""

    bare: Constexpr[bool]  # the accumulator is stored as it is
    alpha: Scalar  # times the operands' scales that came as numbers
    rows: Edge
    columns: Edge
    c: Maybe[Matrix]
    beta: Scalar
    gating: Maybe[Gating]
    activation: Maybe[Function]


def _scalar(value: float | torch.Tensor, factor: float, is_fp64: bool) -> Scalar:
    host, device = (factor, value) if isinstance(value, torch.Tensor) else (factor * value, None)
    return Scalar(None if host == 1 else Float64(host) if is_fp64 else host * 1.0, device)


def epilogue_params(args: GemmArgs, oriented: Oriented) -> EpilogueParams:
    is_fp64 = args.a.data.dtype == torch.float64
    host_scale = math.prod(factor.scale for factor in (args.a, args.b) if isinstance(factor.scale, float))
    bias = NO_VALUES if args.bias is None else bias_of(args.bias)
    return EpilogueParams(
        Const(args.is_bare),
        _scalar(args.alpha, host_scale, is_fp64),
        Edge(scale_of(oriented.left, along_k=False), bias if oriented.swapped else NO_VALUES, oriented.pairings[0]),
        Edge(scale_of(oriented.right, along_k=False), NO_VALUES if oriented.swapped else bias, oriented.pairings[1]),
        None if oriented.c is None else matrix(oriented.c, args.interleave),
        _scalar(1.0 if args.c is None else args.beta, 1, is_fp64),
        gating_of(args.activation, oriented.gate_run),
        function_of(args.activation),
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
    indices = source_of(edge.pairing, indices)
    return values_at(edge.scale, batch, indices, 0, 1.0), values_at(edge.bias, batch, indices, 0, 0.0)


@triton.jit
def linear_combination(
    acc: tl.tensor,
    epilogue: EpilogueParams,
    of_rows: tl.tuple,
    of_columns: tl.tuple,
    batch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    """All that comes before the activation. Rows and their values are `[R, 1]`, and columns and theirs `[1, C]`."""
    if not epilogue.bare:
        real: tl.constexpr = tl.float64 if acc.dtype == tl.float64 else tl.float32
        acc = acc.to(real) * (_value(epilogue.alpha, real) * of_rows[0].to(real)) * of_columns[0].to(real)
        if epilogue.c is not None:
            beta = _value(epilogue.beta, real)
            if beta != 0:
                pointers, inside = elements(
                    epilogue.c,
                    batch,
                    source_of(epilogue.rows.pairing, rows),
                    source_of(epilogue.columns.pairing, columns),
                )
                acc += beta * tl.load(pointers, inside, 0).to(real)
        acc += (of_rows[1] if len(epilogue.rows.bias) > 0 else of_columns[1]).to(real)
    return acc
