"""A batch of matrices that TMA copies a block at a time. Blocks that pass the matrix's edge are clipped."""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.hopper.boxes import byte_strides
from octile.kernels.hopper.renames import tma_load, tma_store
from octile.kernels.parts.gemm.problem import is_column_major
from octile.runtime.arguments import Box, Const, TensorMap


class Tiled(NamedTuple):
    """In shared memory a block keeps the order that it has outside, with a box's first two axes as one."""

    descriptor: Any
    rows: Any  # of a block
    column_major: Any
    interleave: Any  # the width of a group of columns, or 0


def tiled(tensor: torch.Tensor, rows: int, columns: int, interleave: int | None) -> Tiled:
    column_major = not interleave and is_column_major(tensor)
    if interleave:
        box = columns // interleave, rows, interleave
    else:
        tensor, box = (tensor.mT, (1, columns, rows)) if column_major else (tensor, (1, rows, columns))
    array = TensorMap(tensor.data_ptr(), tuple(tensor.shape), byte_strides(tensor), Box(tensor.dtype, box))
    return Tiled(array, Const(rows), Const(column_major), Const(interleave or 0))


@gluon.jit
def _coordinates(matrix: Tiled, batch: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    if matrix.interleave:
        return column // matrix.interleave, row, 0
    elif matrix.column_major:
        return batch, column, row
    else:
        return batch, row, column


@gluon.jit
def load_block(
    matrix: Tiled, batch: gl.tensor, row: gl.tensor, column: gl.tensor, buffer: gl.tensor, full: gl.tensor
) -> None:
    box = buffer.reshape(matrix.descriptor.block_shape)
    tma_load(matrix.descriptor, _coordinates(matrix, batch, row, column), full, box)


@gluon.jit
def store_block(matrix: Tiled, batch: gl.tensor, row: gl.tensor, column: gl.tensor, buffer: gl.tensor) -> None:
    box = buffer.reshape(matrix.descriptor.block_shape)
    tma_store(matrix.descriptor, _coordinates(matrix, batch, row, column), box)


@gluon.jit
def rows_of(matrix: Tiled, buffer: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tuple:
    """Some rows of a loaded block, as `[COUNT, columns]` views: one, or one for each interleaved group."""
    if matrix.column_major:
        return (buffer.slice(FIRST, COUNT, 1).permute((1, 0)),)
    else:
        views: gl.tuple = ()
        GROUPS: gl.constexpr = matrix.descriptor.block_shape[0]
        for group in gl.static_range(GROUPS):
            views += (buffer.slice(group * matrix.rows + FIRST, COUNT),)
        return views
