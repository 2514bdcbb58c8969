"""A batch of matrices that a kernel addresses by pointer: row-major, column-major, interleaved or none of these."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.parts.gemm.problem import is_column_major
from octile.kernels.parts.strided import VECTOR_BYTES, is_aligned
from octile.runtime.arguments import Aligned, Const, Int64


class Matrix(NamedTuple):
    """Strides are in elements."""

    pointer: Any
    outer: Any  # between batch entries or, if interleaved, between groups of columns
    row: Any
    column: Any
    rows: Any
    columns: Any
    interleave: Any  # the groups' width, or 0


def is_vectorized(matrices: torch.Tensor) -> bool:
    """Whether the rows, or else the columns, are whole 16-byte vectors."""
    lines = matrices.mT if is_column_major(matrices) else matrices
    return is_aligned(lines) and lines.shape[2] * lines.itemsize % VECTOR_BYTES == 0


def matrix(tensor: torch.Tensor, interleave: int | None) -> Matrix:
    outer, row, column = map(Int64, tensor.stride())
    rows, columns = tensor.shape[1], tensor.shape[2] * (tensor.shape[0] if interleave else 1)
    width = Const(interleave or 0)
    if not is_vectorized(tensor):
        return Matrix(tensor, outer, row, column, rows, columns, width)
    vector = VECTOR_BYTES // tensor.itemsize
    start = Aligned(tensor, VECTOR_BYTES), Aligned(outer, vector)
    if is_column_major(tensor):
        return Matrix(*start, Const(1), Aligned(column, vector), Aligned(rows, vector), columns, width)
    return Matrix(*start, Aligned(row, vector), Const(1), rows, Aligned(columns, vector), width)


@triton.jit
def elements(matrix: Matrix, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Pointers to the elements at `rows` and `columns`, which broadcast together, and which of them exist."""
    inside = (rows < matrix.rows) & (columns < matrix.columns)
    outer = batch
    if matrix.interleave:
        outer, columns = columns // matrix.interleave, columns % matrix.interleave
    pointers = matrix.pointer + outer.to(tl.int64) * matrix.outer + rows.to(tl.int64) * matrix.row
    return pointers + columns.to(tl.int64) * matrix.column, inside
