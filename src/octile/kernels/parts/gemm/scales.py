"""Scales and biases: numbers that belong to an operand's rows, or to blocks of them, and perhaps to blocks of K."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.gemm.arguments import Factor
from octile.runtime.arguments import Const, Int64

NO_VALUES = ()  # not None, which Triton 3.6 mishandles in front of a tuple that holds constants


class RowValues(NamedTuple):
    """Strides are in elements."""

    pointer: Any
    batch: Any
    row: Any
    k: Any
    last_row: Any
    block_rows: Any
    block_k: Any  # 0 if the values are the same all along K


class StepScales(NamedTuple):
    """Scales that change along K, and so must multiply each step's sum. Either may be NO_VALUES."""

    left: Any
    right: Any


def bias_of(bias: torch.Tensor) -> RowValues:
    return RowValues(bias, Int64(0), Int64(bias.stride(0)), Int64(0), bias.shape[0] - 1, Const(1), Const(0))


def scale_of(factor: Factor, along_k: bool) -> RowValues | tuple[()]:
    """A factor's scale, if it is a tensor and of the kind asked for."""
    if not isinstance(factor.scale, torch.Tensor) or (factor.block_k is not None) != along_k:
        return NO_VALUES
    blocks = Const(factor.block_rows), Const(factor.block_k or 0)
    batch, row, k = map(Int64, factor.scale.stride())
    return RowValues(factor.scale, batch, row, k, factor.data.shape[1] - 1, *blocks)


def step_scales(left: Factor, right: Factor) -> StepScales:
    return StepScales(scale_of(left, along_k=True), scale_of(right, along_k=True))


@triton.jit
def values_at(values: RowValues, batch: tl.tensor, rows: tl.tensor, k: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    """Past the end, scales repeat and a bias is 0. With no values it is the constant ABSENT, which folds away."""
    if len(values) == 0:
        return tl.cast(ABSENT, tl.float32)
    else:
        pointer = values.pointer + batch.to(tl.int64) * values.batch
        if values.block_k:
            pointer += (k // values.block_k).to(tl.int64) * values.k
        loaded = tl.load(pointer + (tl.minimum(rows, values.last_row) // values.block_rows).to(tl.int64) * values.row)
        if ABSENT == 0:
            loaded = tl.where(rows <= values.last_row, loaded, 0)
        return loaded if loaded.dtype == tl.float64 else loaded.to(tl.float32)
