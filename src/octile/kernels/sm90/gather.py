"""Copying scattered rows to shared memory, as TMA cannot: each thread finds one row, and then all share the copying.

A row that is absent is never read, and arrives as zeros. So do the columns past its end.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.common.rounding import upcast
from octile.kernels.common.strided import VECTOR_BYTES, Matrix, Strided, column_offsets
from octile.kernels.common.types import Constexpr, Maybe
from octile.kernels.sm90.renames import copy_async
from octile.kernels.sm90.wgmma import row_numbers

ABSENT = gl.constexpr(-VECTOR_BYTES)  # an offset, as aligned as the real ones
_VECTOR_BITS = gl.constexpr(8 * VECTOR_BYTES)
_LINE_VECTORS = 8  # in a cache line
_HELD_BYTES = 128  # by each thread, on their way through its registers


class Rows(NamedTuple):
    tensor: Maybe[Strided]  # [batch or pages, heads, rows, dim]
    dim: Constexpr[int]
    whole_vectors: Constexpr[bool]  # each 16 bytes of a row are contiguous and aligned
    in_runs: Constexpr[bool]  # or of a column, in every block; the buffer is then column-major


@gluon.jit
def row_each(ROWS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def offsets_of(rows: Rows, pages: gl.tensor, head: gl.tensor, numbers: gl.tensor, present: gl.tensor) -> gl.tensor:
    """Each row's offset in elements, or ABSENT. Offsets are used because a pointer has no value to spare for that."""
    first = gl.cast(pages, gl.int64) * rows.tensor.batch + head.to(gl.int64) * rows.tensor.head
    return gl.where(present, first + numbers.to(gl.int64) * rows.tensor.row, ABSENT)


@gluon.constexpr_function
def _layout(height: int, width: int, bits: int, by_rows: bool, warps: int) -> gl.BlockedLayout:
    """The layout of a copy. Neighbouring threads read along a row if it is contiguous, and otherwise down the rows."""
    vector = VECTOR_BYTES * 8 // bits
    across = min(width // vector, _LINE_VECTORS) if by_rows else 32 // min(height, 32)
    down = min(max(height * across // 32, 1), warps)
    return gl.BlockedLayout(
        [max(height * across // 32 // down, 1), vector], [32 // across, across], [down, warps // down], [1, 0]
    )


@gluon.constexpr_function
def _in_runs(height: int, run: int, warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([run, 1], [height // run, 32 * run // height], [1, warps], [0, 1])


@gluon.jit
def clear_rows_from(buffer: gl.tensor, row: gl.tensor) -> None:
    layout: gl.constexpr = _in_runs(buffer.shape[0], _VECTOR_BITS // buffer.dtype.primitive_bitwidth, gl.num_warps())
    values = buffer.load(layout)
    buffer.store(gl.where(row_numbers(values) < row, values, gl.zeros_like(values)))


@gluon.jit
def _spread(values: gl.tensor, rows: Rows, WIDTH: gl.constexpr) -> gl.tensor:
    """Move a value for each row from the thread that found it to the threads that copy that row, as `[rows, 1]`."""
    BITS: gl.constexpr = rows.tensor.pointer.dtype.element_ty.primitive_bitwidth
    BY_ROWS: gl.constexpr = rows.whole_vectors and not rows.tensor.panel_width
    layout: gl.constexpr = _layout(values.shape[0], WIDTH, BITS, BY_ROWS, gl.num_warps())
    return gl.convert_layout(values, gl.SliceLayout(1, layout))[:, None]


@gluon.jit
def _block(rows: Rows, offsets: gl.tensor, FIRST: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """Pointers to some columns of the rows, which of them may be read, and the columns."""
    columns = FIRST + gl.arange(0, WIDTH, gl.SliceLayout(0, offsets.type.layout))[None, :]
    pointers = rows.tensor.pointer + offsets + column_offsets(rows.tensor, columns)
    if rows.whole_vectors:  # Triton 3.8 no longer works this out
        pointers = gl.multiple_of(pointers, [16, 16])
    return pointers, (offsets >= 0) & (columns < rows.dim), columns


@gluon.jit
def _gather_runs(buffer: gl.tensor, rows: Rows, offsets: gl.tensor) -> None:
    """Copy column-major rows with `cp.async`, 16 bytes of a column at a time.

    The hints make each run go by its first row. They are set here because Triton loses those put on a call's result.
    """
    RUN: gl.constexpr = _VECTOR_BITS // buffer.dtype.primitive_bitwidth
    layout: gl.constexpr = _in_runs(buffer.shape[0], RUN, gl.num_warps())
    offsets = gl.convert_layout(offsets, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, layout))[None, :]
    pointers = gl.multiple_of(rows.tensor.pointer + offsets + column_offsets(rows.tensor, columns), [16, 16])
    inside = gl.max_constancy((offsets >= 0) & (columns < rows.dim), [RUN, 1])
    copy_async(buffer, gl.max_contiguous(pointers, [RUN, 1]), inside)


@gluon.jit
def gather(buffer: gl.tensor, rows: Rows, offsets: gl.tensor, FIRST: gl.constexpr = 0) -> None:
    """Fill a buffer of the rows' own dtype from column FIRST on.

    Aligned rows go by `cp.async`, and the caller waits.
    """
    if rows.whole_vectors:
        pointers, inside, _ = _block(rows, _spread(offsets, rows, buffer.shape[1]), FIRST, buffer.shape[1])
        copy_async(buffer, pointers, inside)
    elif rows.in_runs:
        _gather_runs(buffer, rows, offsets)
    else:
        gather_dequantized(buffer, rows, offsets, (), (), FIRST)


@gluon.constexpr_function
def _strip_width(shape: list[int], bits: int, whole_vectors: bool, warps: int) -> int:
    """How many columns pass through the registers at once. Unaligned elements take a register each."""
    held = _HELD_BYTES * 8 // (bits if whole_vectors else 32)
    return min(max(held * 32 * warps // shape[0], 32), shape[1])


@gluon.jit
def gather_dequantized(
    buffer: gl.tensor, rows: Rows, offsets: gl.tensor, scales: gl.tuple, channels: gl.tuple, FIRST: gl.constexpr
) -> None:
    """Fill a buffer through registers, a strip at a time, upcasting codes and applying their scales.

    `scales` is empty or holds each row's factor. `channels` is empty or holds a pointer to per-channel scales and a
    stride.
    """
    BITS: gl.constexpr = rows.tensor.pointer.dtype.element_ty.primitive_bitwidth
    WIDTH: gl.constexpr = _strip_width(buffer.shape, BITS, rows.whole_vectors, gl.num_warps())
    offsets, scales = _spread(offsets, rows, WIDTH), [_spread(each, rows, WIDTH) for each in scales]
    END: gl.constexpr = buffer.shape[1]
    for first in gl.static_range(0, END, WIDTH):
        pointers, inside, columns = _block(rows, offsets, FIRST + first, WIDTH)
        values = gl.load(pointers, inside, 0.0)
        if values.dtype != buffer.dtype:
            values = upcast(values, gl.float16, True)
        if len(scales) > 0:
            values = values.to(gl.float32) * scales[0]
        if len(channels) > 0:
            values = values.to(gl.float32) * gl.load(channels[0] + columns * channels[1], columns < rows.dim, 0.0)
        buffer.slice(first, WIDTH, 1).store(values.to(buffer.dtype))


@gluon.constexpr_function
def _line_by_line(width: int, bits: int, warps: int) -> gl.BlockedLayout:
    """A thread's rows lie a multiple of 8 apart, and so share one swizzled address."""
    vector = VECTOR_BYTES * 8 // bits
    across = min(width // vector, _LINE_VECTORS)
    return gl.BlockedLayout([1, vector], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def rows_to_gather(buffer: gl.tensor) -> gl.tensor:
    """A buffer's row numbers, each in the threads that copy that row in `gather_rows`."""
    layout: gl.constexpr = _line_by_line(buffer.shape[1], buffer.dtype.primitive_bitwidth, gl.num_warps())
    return gl.arange(0, buffer.shape[0], gl.SliceLayout(1, layout))


@gluon.jit
def gather_rows(buffer: gl.tensor, x: Matrix, rows: gl.tensor, first: gl.tensor, SOME_ABSENT: gl.constexpr) -> None:
    """Start to copy rows of a matrix of whole vectors, from column `first` on. With SOME_ABSENT, negative ones are."""
    columns = first + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, rows.type.layout.parent))[None, :]
    pointers = gl.multiple_of(x.pointer + rows[:, None].to(gl.int64) * x.row + columns, [16, 16])
    inside = columns < x.columns
    copy_async(buffer, pointers, inside & (rows[:, None] >= 0) if SOME_ABSENT else inside)


@gluon.jit
def start_scales(buffer: gl.tensor, pointers: gl.tensor, present: gl.tensor) -> None:
    """Start to copy some keys' scales to shared memory, as fp32. An absent key's is 0."""
    if pointers.dtype.element_ty == gl.float32:
        copy_async(buffer, pointers, present)
    else:
        buffer.store(gl.load(pointers, present, 0.0).to(gl.float32))
