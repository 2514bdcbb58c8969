"""Tensors that a kernel addresses by pointer: `Strided` for heads of rows, and `Matrix` for batches of matrices."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.common.interpreter import mend_loop_bounds
from octile.kernels.common.types import Constexpr, Int32, Pointer, Stride
from octile.runtime.arguments import Aligned, Const, Int64

VECTOR_BYTES = 16

mend_loop_bounds()  # here, because every kernel that the interpreter can run imports this module


class Strided(NamedTuple):
    """A `[batch, heads, rows, dim]` or `[batch, heads, rows]` tensor, with strides in elements."""

    pointer: Pointer
    batch: Stride
    head: Stride
    row: Stride
    column: Stride = Const(0)
    panel: Stride = Const(0)  # if interleaved, the stride between panels of columns
    panel_width: Constexpr[int] = Const(0)


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether every row is contiguous and starts on a 16-byte boundary, as vector loads and TMA need."""
    *strides, last = tensor.stride()
    offsets = 0
    for size, stride in zip(tensor.shape, strides, strict=False):
        offsets |= stride * tensor.itemsize if size > 1 else 0
    return (
        (last == 1 or tensor.shape[-1] == 1) and offsets % VECTOR_BYTES == 0 and tensor.data_ptr() % VECTOR_BYTES == 0
    )


def strided(tensor: torch.Tensor | None, aligned: bool = False, vector_bytes: int = VECTOR_BYTES) -> Strided | None:
    """Describe a tensor to a kernel. With `aligned`, the compiler may take rows to start on `vector_bytes`.

    A shorter vector lets narrow elements keep the layout of wide ones, which saves an exchange between threads.
    """
    if tensor is None:
        return None
    if not aligned:
        return Strided(tensor, *map(Int64, tensor.stride()))
    batch, head, row = (Aligned(Int64(stride), vector_bytes // tensor.itemsize) for stride in tensor.stride()[:3])
    return Strided(Aligned(tensor, vector_bytes), batch, head, row, Const(1))


def padded_like(x: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """An empty tensor of x's `[batch, heads, rows, dim]` shape, whose rows are aligned whatever its head size."""
    batches, heads, rows, dim = x.shape
    padded = triton.cdiv(dim, VECTOR_BYTES) * VECTOR_BYTES
    return x.new_empty(batches, rows, heads, padded, dtype=dtype)[..., :dim].transpose(1, 2)


def in_panels(panels: torch.Tensor) -> Strided:
    """Describe an interleaved `[heads, panels, rows, width]` tensor as one batch entry of whole heads."""
    described = strided(panels, is_aligned(panels))
    assert described is not None
    pointer, head, panel, row, column, *_ = described
    return Strided(pointer, Const(0), head, row, column, panel, Const(panels.shape[3]))


@triton.jit
def rows_of_program(heads: tl.tensor, length: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The batch entry, head and rows of a CTA in a grid that has one for each head of each block of rows."""
    blocks = tl.cdiv(length, ROWS)
    head, block = tl.program_id(0) % heads, tl.program_id(0) // heads
    return block // blocks, head, block % blocks * ROWS + tl.arange(0, ROWS)


@triton.jit
def column_offsets(tensor: Strided, columns: tl.tensor) -> tl.tensor:
    if tensor.panel_width:
        within = (columns % tensor.panel_width).to(tl.int64) * tensor.column
        return (columns // tensor.panel_width).to(tl.int64) * tensor.panel + within
    else:
        return columns.to(tl.int64) * tensor.column


@triton.jit
def row_pointers(tensor: Strided, batch: tl.tensor, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Pointers to the first element of each row. Offsets are 64-bit, because any one product may pass 2³¹."""
    base = tensor.pointer + tl.cast(batch, tl.int64) * tensor.batch + tl.cast(head, tl.int64) * tensor.head
    return base + tl.cast(rows, tl.int64) * tensor.row


@triton.jit
def block_pointers(
    tensor: Strided, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    return row_pointers(tensor, batch, head, rows)[:, None] + column_offsets(tensor, columns)[None, :]


def is_column_major(matrices: torch.Tensor) -> bool:
    return matrices.stride(1) == 1 and matrices.stride(2) != 1


# --- Matrices: row-major, column-major, interleaved or none of these.


class Matrix(NamedTuple):
    """Strides are in elements."""

    pointer: Pointer  # [batch, rows, columns], or interleaved [columns / width, rows, width]
    outer: Stride  # between batch entries or, if interleaved, between groups of columns
    row: Stride
    column: Stride
    rows: Int32
    columns: Int32
    interleave: Constexpr[int]  # the groups' width, or 0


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


@triton.jit
def load_matrix(matrix: Matrix, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The elements at `rows` and `columns`, with zeros past the edges."""
    pointers, inside = elements(matrix, batch, rows, columns)
    return tl.load(pointers, inside, 0.0)
