"""TMA: shared memory for its boxes, and copies of attention's operands that stop at a sequence's end."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from octile.kernels.common.packed_gqa import MOST_PACKED, Packing
from octile.kernels.common.types import Constexpr, Descriptor, Int32, Long, Maybe
from octile.kernels.sm90.pipeline import Pipeline, producer_acquire
from octile.kernels.sm90.renames import barrier, reinterpreted, tma_add, tma_load, tma_store
from octile.runtime.arguments import Box, Const, Int64, TensorMap

_MOST_PACKED = gl.constexpr(MOST_PACKED)
STRIP_BYTES = gl.constexpr(128)  # the widest box that TMA can swizzle


def byte_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The strides in bytes of all axes but the last. An axis of one element gets 0, which TMA always accepts."""
    axes = zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True)
    return tuple(stride * tensor.itemsize if size > 1 else 0 for size, stride in axes)


@gluon.constexpr_function
def _rows_in(descriptor: gl.tensor) -> int:
    return descriptor.block_type.numel // descriptor.block_shape[-1]


@gluon.jit
def allocate_matrices(
    dtype: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Allocate `[SLOTS, ROWS, WIDTH]` of shared memory, swizzled as both TMA and wgmma need it."""
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, WIDTH], dtype)
    return gl.allocate_shared_memory(dtype, [SLOTS, ROWS, WIDTH], layout)


@gluon.jit
def allocate_boxes(descriptor: gl.tensor, SLOTS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for SLOTS copies, each as a matrix whose columns are the box's last axis."""
    return allocate_matrices(descriptor.dtype, SLOTS, _rows_in(descriptor), descriptor.block_shape[-1])


@gluon.constexpr_function
def bytes_in(descriptors: gl.tuple) -> int:
    return sum(descriptor.block_type.nbytes for descriptor in descriptors)


# --- Clipped copies stop at a row chosen at run time: loads give zeros past it, and stores leave memory alone.
#
# A sequence ends in the middle of a tensor, where a plain box would run on into its neighbour. TMA clips only at the
# end of an axis, so the descriptor claims `_ROWS` rows, and each copy slides that axis until its end meets the
# sequence's. Two more axes do the sliding. Their strides are 16 bytes and 16 GiB, so between them they spell any
# aligned 64-bit offset, and a negative one wraps round. The head has an axis of its own, and columns past its size are
# clipped too.
#
# TMA cannot slide its innermost axis, nor start part of the way into 16 bytes of it. So a column-major tensor is
# clipped only at its own end, and its copies must start at aligned rows.

_ROWS = gl.constexpr(2**30)
_FINE_BYTES = gl.constexpr(16)
_SLIDE_STEPS = gl.constexpr(2**30)


class Clipped(NamedTuple):
    """A `[batch, heads, rows, dim]` tensor. Blocks are powers of two, so a head is copied as one or more chunks."""

    chunks: tuple[Descriptor, ...]  # one for each chunk
    batch_bytes: Long
    row_bytes: Long
    packing: Maybe[Packing]  # if a block has several heads
    column_major: Constexpr[bool]  # its blocks in shared memory are then column-major too


class Place(NamedTuple):
    """The coordinates of one head of one sequence."""

    coarse: Int32  # along the two sliding axes
    fine: Int32  # along the two sliding axes
    head: Int32
    row: Int32


def clipped(tensor: torch.Tensor, rows: int, widths: tuple[int, ...], packing: Packing | None = None) -> Clipped:
    """Describe a tensor for copies of `rows` rows.

    With `packing`, the kernel is compiled for whole blocks and given a descriptor with another box, which leaves the
    spare rows alone. Gluon's blocks are powers of two, and TMA's boxes need not be.
    """
    _, heads, _, dim = tensor.shape
    batch_bytes, head_bytes, row_bytes = byte_strides(tensor)
    axes = [(heads, head_bytes), (_ROWS.value, row_bytes)]
    sizes, steps = zip(*(axes[::-1] if packing else axes), strict=True)
    shape = _SLIDE_STEPS.value, _SLIDE_STEPS.value, *sizes, dim
    strides = _SLIDE_STEPS.value * _FINE_BYTES.value, _FINE_BYTES.value, *steps
    copied = packing and (1, 1, packing.tokens, packing.heads)
    chunks = (
        TensorMap(tensor.data_ptr(), shape, strides, Box(tensor.dtype, (1, 1, 1, rows, w)), copied) for w in widths
    )
    return Clipped(tuple(chunks), Int64(batch_bytes), Int64(row_bytes), packing or (), Const(False))


def clipped_panels(panels: torch.Tensor, rows: int) -> Clipped:
    """Describe an interleaved `[heads, panels, rows, width]` tensor. Each panel is one chunk of the head."""
    heads, count, length, width = panels.shape
    head, panel, row, _ = panels.stride()
    offsets = [panels.storage_offset() + i * (panel - width) for i in range(count)]
    views = [
        panels.as_strided((1, heads, length, (i + 1) * width), (0, head, row, 1), x) for i, x in enumerate(offsets)
    ]
    each = [clipped(view, rows, (width,)) for view in views]
    return each[0]._replace(chunks=tuple(one.chunks[0] for one in each))


def column_major(tensor: torch.Tensor, rows: int, widths: tuple[int, ...]) -> Clipped:
    batches, heads, length, dim = tensor.shape
    batch_bytes, head_bytes, column_bytes = byte_strides(tensor.mT)
    shape, strides = (batches, 1, heads, dim, length), (batch_bytes, 0, head_bytes, column_bytes)
    chunks = tuple(TensorMap(tensor.data_ptr(), shape, strides, Box(tensor.dtype, (1, 1, 1, w, rows))) for w in widths)
    return Clipped(chunks, Const(0), Const(0), (), Const(True))


@gluon.jit
def place_of(tensor: Clipped, batch: gl.tensor, head: gl.tensor, start: gl.tensor, end: gl.tensor) -> Place:
    """Row 0 of the sequence that begins at the tensor's row `start`. Copies stop at its own row `end`."""
    if tensor.column_major:
        return Place(batch, 0 * batch, head, gl.where(end > 0, start, _ROWS))
    else:
        return _slid(tensor, batch, head, start + end - _ROWS, _ROWS - end)


@gluon.jit
def _slid(tensor: Clipped, batch: gl.tensor, head: gl.tensor, origin: gl.tensor, row: gl.tensor) -> Place:
    """Row `row` of an axis that has been slid to begin at the tensor's row `origin`."""
    offset = batch.to(gl.int64) * tensor.batch_bytes + origin.to(gl.int64) * tensor.row_bytes
    steps = offset.to(gl.uint64, bitcast=True) // _FINE_BYTES
    return Place((steps // _SLIDE_STEPS).to(gl.int32), (steps % _SLIDE_STEPS).to(gl.int32), head, row)


@gluon.jit
def place_of_box(
    tensor: Clipped, batch: gl.tensor, head: gl.tensor, start: gl.tensor, skipped: gl.tensor, end: gl.tensor
) -> Place:
    """One copy from the tensor's row `start`. It gives zeros from its own row `end`, or else before row `skipped`."""
    row = gl.where(end < tensor.chunks[0].block_shape[3], _ROWS - end, -skipped)
    return _slid(tensor, batch, head, start - row, row)


@gluon.jit
def _coordinates(tensor: Clipped, place: Place, column: gl.tensor) -> gl.tuple:
    if tensor.column_major:
        return place.coarse, place.fine, place.head, column, place.row
    elif len(tensor.packing) > 0:
        return place.coarse, place.fine, place.row, place.head, column
    else:
        return place.coarse, place.fine, place.head, place.row, column


@gluon.jit
def tokens_in(tensor: Clipped) -> gl.tensor:
    """How many tokens a block holds."""
    if len(tensor.packing) > 0:
        return tensor.packing.tokens
    else:
        return _rows_in(tensor.chunks[0])


@gluon.jit
def moved(place: Place, rows: gl.tensor) -> Place:
    """The place `rows` rows further on. A negative row is clipped, like one past the sequence's end."""
    return Place(place.coarse, place.fine, place.head, gl.where(rows < 0, _ROWS, place.row + rows))


@gluon.jit
def allocate(tensor: Clipped, SLOTS: gl.constexpr) -> gl.tuple:
    """Allocate SLOTS buffers in shared memory for each chunk of a tensor's head."""
    return [allocate_boxes(chunk, SLOTS) for chunk in tensor.chunks]


@gluon.jit
def load_into(pipeline: Pipeline, count: gl.tensor, tensor: Clipped, place: Place) -> None:
    start_load(*producer_acquire(pipeline, count), tensor, place, True)


@gluon.constexpr_function
def _may_be_spare(rows: int, spare: int) -> bool:
    return any(rows % heads == spare for heads in range(1, MOST_PACKED + 1))


@gluon.jit
def _expect_packed(full: gl.tensor, tensor: Clipped, pred: gl.tensor) -> None:
    """Gluon takes only a constant number of bytes, so this tries each of the few that there can be."""
    ROWS: gl.constexpr = _rows_in(tensor.chunks[0])
    for spare in gl.static_range(_MOST_PACKED):
        if _may_be_spare(ROWS, spare):
            fits = tensor.packing.tokens * tensor.packing.heads == ROWS - spare
            mbarrier.expect(full, bytes_in(tensor.chunks) // ROWS * (ROWS - spare), pred=fits & pred)


@gluon.jit
def start_load(
    buffers: gl.tuple, full: gl.tensor, tensor: Clipped, place: Place, pred: gl.tensor, first_column: gl.tensor = 0
) -> None:
    if len(tensor.packing) > 0:
        _expect_packed(full, tensor, pred)
    else:
        mbarrier.expect(full, bytes_in(tensor.chunks), pred=pred)
    column = first_column
    for i in gl.static_range(len(buffers)):
        box = buffers[i].reshape(tensor.chunks[i].block_shape)
        tma_load(tensor.chunks[i], _coordinates(tensor, place, column), full, box, pred=pred)
        column += buffers[i].shape[0 if tensor.column_major else 1]


@gluon.jit
def start_store(
    buffer: gl.tensor, tensor: Clipped, CHUNK: gl.constexpr, place: Place, column: gl.tensor, ADDS: gl.constexpr = False
) -> None:
    """With ADDS, the buffer's floats are added to the tensor's, atomically."""
    box = buffer.reshape(tensor.chunks[CHUNK].block_shape)
    if ADDS:
        tma_add(tensor.chunks[CHUNK], _coordinates(tensor, place, column), box)
    else:
        tma_store(tensor.chunks[CHUNK], _coordinates(tensor, place, column), box)


@gluon.jit
def store_from(buffers: gl.tuple, tensor: Clipped, place: Place, column: gl.tensor) -> None:
    """Start to store what this role has just written to `buffers`."""
    fence_async_shared()
    barrier()
    for i in gl.static_range(len(buffers)):
        start_store(buffers[i], tensor, i, place, column)
        column += buffers[i].shape[1]


@gluon.jit
def _element(values: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    """Over a whole warp this is one `redux`, whose result lies in a uniform register, where TMA wants it."""
    return gl.sum(gl.where(gl.arange(0, values.shape[0], values.type.layout) == INDEX, values, 0), 0)


@gluon.constexpr_function
def _bytes_of(buffers: gl.tuple) -> int:
    return sum(buffer.numel * buffer.dtype.primitive_bitwidth // 8 for buffer in buffers)


@gluon.jit
def strips_in(buffer: gl.tensor, HEIGHT: gl.constexpr) -> gl.shared_memory_descriptor:
    """View a swizzled matrix as `[strips × bands, HEIGHT, width]`. Each strip of 128 bytes has all the rows."""
    WIDTH: gl.constexpr = min(buffer.shape[1], STRIP_BYTES * 8 // buffer.dtype.primitive_bitwidth)
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([HEIGHT, WIDTH], buffer.dtype)
    return reinterpreted(buffer, buffer.dtype, [buffer.numel // (HEIGHT * WIDTH), HEIGHT, WIDTH], layout)


@gluon.jit
def load_boxes(
    buffers: gl.tuple, full: gl.tensor, tensor: Clipped, places: Place, FIRST: gl.constexpr, RUN: gl.constexpr
) -> None:
    """Fill buffers with boxes from several places, one above the other.

    Lane i of `places` holds the place of row i × RUN, and the buffers begin at row FIRST.
    """
    mbarrier.expect(full, _bytes_of(buffers))
    HEIGHT: gl.constexpr = tensor.chunks[0].block_shape[3]
    BOXES: gl.constexpr = buffers[0].shape[0] // HEIGHT
    for box in gl.static_range(BOXES):
        coarse, fine, _, row = [_element(x, (FIRST + box * HEIGHT) // RUN) if len(x.shape) else x for x in places]
        place, column = Place(coarse, fine, places.head, row), 0
        for i in gl.static_range(len(buffers)):
            strips = strips_in(buffers[i], HEIGHT)
            for strip in gl.static_range(strips.shape[0] // BOXES):
                target = strips.index(strip * BOXES + box).reshape(tensor.chunks[i].block_shape)
                tma_load(tensor.chunks[i], _coordinates(tensor, place, column), full, target)
                column += strips.shape[2]
