"""The Hopper GEMM kernel's operands and compile-time configuration. `tilings.py` chooses the latter."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.common.strided import is_column_major
from octile.kernels.common.types import Constexpr, Descriptor, Function, Int32, Maybe
from octile.kernels.gemm.epilogue import StepScales
from octile.kernels.gemm.pairing import GATE_RUN
from octile.kernels.sm90.pipeline import Pipeline
from octile.kernels.sm90.renames import tma_load, tma_store
from octile.kernels.sm90.tma import byte_strides
from octile.runtime.arguments import Box, TensorMap, constants


class Tiled(NamedTuple):
    """A batch of matrices that TMA copies a block at a time. Blocks that pass a matrix's edge are clipped.

    In shared memory a block keeps the order that it has outside, with all of a box's axes but the last as one.
    """

    descriptor: Descriptor
    rows: Constexpr[int]  # of a block
    used_rows: Constexpr[int]  # its first so many, since the buffer is a power of two and a tile need not be
    skipped_bytes: Constexpr[int]  # of the others, if TMA leaves them out
    column_major: Constexpr[bool]
    interleave: Constexpr[int]  # the width of a group of columns, or 0
    paired_rows: Constexpr[int]  # a run of gates and a run of ups, if TMA gathers the rows in that order; or 0


def tiled(
    tensor: torch.Tensor,
    used_rows: int,
    columns: int,
    interleave: int | None,
    pair_offsets: tuple[int, int] | None = None,
) -> Tiled:
    """With a `Pairing`'s offsets, the rows' axis becomes three: pairs of runs, gate or up, and the rows of a run."""
    column_major, rows = not interleave and is_column_major(tensor), power_of_two_from(used_rows)
    box: tuple[int, ...]
    if interleave:
        box = columns // interleave, rows, interleave
    else:
        tensor, box = (tensor.mT, (1, columns, rows)) if column_major else (tensor, (1, rows, columns))
    paired_rows = 0 if pair_offsets is None else 2 * GATE_RUN
    if pair_offsets is not None:
        (up, step), (outer, row, column) = pair_offsets, tensor.stride()
        shape = tensor.shape[0], tensor.shape[1] // paired_rows, 2, GATE_RUN, tensor.shape[2]
        tensor = tensor.as_strided(shape, (outer, GATE_RUN * step * row, up * row, step * row, column))
        box = box[0], rows // paired_rows, 2, GATE_RUN, box[2]
    skipped = 0 if column_major or interleave else rows - used_rows
    copied = (box[0], box[1] * used_rows // rows, *box[2:-1]) if skipped else None
    array = TensorMap(tensor.data_ptr(), tuple(tensor.shape), byte_strides(tensor), Box(tensor.dtype, box), copied)
    skipped_bytes = skipped * columns * tensor.itemsize
    return Tiled(array, *constants((rows, used_rows, skipped_bytes, column_major, interleave or 0, paired_rows)))


def power_of_two_from(n: int) -> int:
    return 1 << (n - 1).bit_length()


@gluon.jit
def _coordinates(matrix: Tiled, batch: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    if matrix.interleave:
        batch, column = column // matrix.interleave, 0
    if matrix.paired_rows:
        return batch, row // matrix.paired_rows, 0, 0, column
    elif matrix.column_major:
        return batch, column, row
    else:
        return batch, row, column


@gluon.jit
def load_block(
    matrix: Tiled,
    batch: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    buffer: gl.tensor,
    full: gl.tensor,
    pred: gl.tensor = True,
) -> None:
    box = buffer.reshape(matrix.descriptor.block_shape)
    tma_load(matrix.descriptor, _coordinates(matrix, batch, row, column), full, box, pred=pred)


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


# --- What the warp roles share.
#
# A consumer holds its part of a tile as fragments, each one wgmma's accumulator: a band of rows by a piece of the
# columns. They travel as a flat tuple, row by row.


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int  # of all consumers together
    stages: int
    swizzle: int
    swapped: bool
    consumers: int
    cooperating: int  # consumers that share a tile: 2 is cooperative, and 1 of 2 consumers is ping-pong
    band: int  # rows: 64 for each warpgroup of a consumer
    bands: int  # for each consumer
    piece_width: int  # of the columns; the last pieces may be narrower
    strip_width: int  # of the columns that the epilogue takes at a time
    staging: int  # strips that may be on their way out at once, for each consumer
    columns_in_smem: bool  # the columns' scales and biases have their own buffers in shared memory
    promoted: bool  # each step's sum leaves the tensor cores, and is added in fp32
    scale_blocks: int  # of the right operand's scales, that a piece can span: 1, 2, or 0 for any number
    gate_run: int  # as in `Problem`, like the next
    keeps_zero: bool
    group_strips: int  # strips that share a dynamic scale, or 1
    narrowed: bool  # the last piece is one wgmma of any width; otherwise it is several, each a power of two
    part_k: int  # of a step's weights, that are converted at a time; 0 if there are none, or if `promoted`
    cluster: int  # CTAs whose tiles share the right operand's loads: 1 or 2
    ctas_per_sm: int
    registers: int  # for each thread of a consumer
    producer_registers: int
    gathers: bool  # the producer is a whole warpgroup, which copies the tokens' rows with `cp.async`
    takes_turns: bool  # cooperating consumers issue their promoted wgmmas strictly in turn


class Corner(NamedTuple):
    """Where a block of a matrix begins."""

    batch: Int32
    top: Int32
    left: Int32


class Ragged(NamedTuple):
    """What the host cannot know of a work tile in a grouped GEMM."""

    row_end: Int32  # of its group, among the output's rows
    whole_tiles: Int32  # as in `Slicing`, like the next
    slices: Int32


class Weights(NamedTuple):
    """What it takes, besides their codes, to convert weights."""

    scales: tuple[Descriptor, ...]  # one or none, of `[batch, K / group, N]`; in halves, N is two axes
    zeros: tuple[Descriptor, ...]  # likewise
    places: tuple[Constexpr[int], ...]  # as in `Packed`
    order: Constexpr[int]  # of the gates and ups along N, if a tile takes them in runs
    group: Constexpr[int]  # 0 if there is one for all of K
    bits: Constexpr[int]
    zero: Constexpr[int]  # unless there are `zeros`
    convert: Function
    convert_scale: Function
    unit: Constexpr[int]  # what the accumulator must be multiplied by


class Operands(NamedTuple):
    left: Tiled  # [batch, M, K]
    right: tuple[Tiled, ...]  # [batch, N, K], once for each piece of the tile's columns
    scales: StepScales
    weights: Maybe[Weights]  # if left's values must be converted


class Pipelines(NamedTuple):
    """All that passes from the producer to the consumers."""

    work_tiles: Pipeline  # a mailbox: a `WorkTile`, the count of `stages` at its first step, and any `Ragged`
    stages: Pipeline  # [stages, block_m, block_k] of left, then [stages, piece, block_k] of each piece of right
