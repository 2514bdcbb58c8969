"""A tensor that a kernel addresses by pointer."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octile.runtime.arguments import Aligned, Const, Int64

VECTOR_BYTES = 16


class Strided(NamedTuple):
    """A `[batch, heads, rows, dim]` or `[batch, heads, rows]` tensor, with strides in elements."""

    pointer: Any
    batch: Any
    head: Any
    row: Any
    column: Any = Const(0)


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether every row is contiguous and starts on a 16-byte boundary, as vector loads and TMA need."""
    *strides, last = tensor.stride()
    offsets = tensor.data_ptr()
    for size, stride in zip(tensor.shape, strides, strict=False):
        offsets |= stride * tensor.itemsize if size > 1 else 0
    return offsets % VECTOR_BYTES == 0 and (last == 1 or tensor.shape[-1] == 1)


def strided(tensor: torch.Tensor | None, aligned: bool = False) -> Strided | None:
    if tensor is None:
        return None
    if not aligned:
        return Strided(tensor, *map(Int64, tensor.stride()))
    batch, head, row = (Aligned(Int64(stride), VECTOR_BYTES // tensor.itemsize) for stride in tensor.stride()[:3])
    return Strided(Aligned(tensor, VECTOR_BYTES), batch, head, row, Const(1))


@triton.jit
def row_pointers(tensor: Strided, batch: tl.tensor, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Where rows begin. Offsets are 64-bit: any one product may pass 2³¹."""
    base = tensor.pointer + tl.cast(batch, tl.int64) * tensor.batch + tl.cast(head, tl.int64) * tensor.head
    return base + tl.cast(rows, tl.int64) * tensor.row


@triton.jit
def block_pointers(
    tensor: Strided, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    return row_pointers(tensor, batch, head, rows)[:, None] + columns.to(tl.int64)[None, :] * tensor.column
