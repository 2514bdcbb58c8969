"""Reading a block of an elementwise bias or a bool mask, in place and with any strides."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.mask import Block
from octile.kernels.attention.scheduler import Tile
from octile.kernels.attention.softmax import as_column
from octile.kernels.common.interpreter import as_mask
from octile.kernels.common.strided import VECTOR_BYTES, Strided, is_aligned, row_pointers, strided
from octile.kernels.common.types import Constexpr, Int32
from octile.runtime.arguments import Aligned, Const

_FP32_MAX = tl.constexpr(torch.finfo(torch.float32).max)


class ByScore(NamedTuple):
    """A tensor with an element for each score."""

    tensor: Strided  # [batch, heads, rows, columns], any float or uint8
    columns: Int32
    vector: Constexpr[int]  # elements in one access: every block's rows begin at a multiple of it
    one_row: Constexpr[bool]  # all queries share one row, as with a padding mask
    packed: Constexpr[bool]  # columns count from the sequence's first key, not from K's first row
    is_mask: Constexpr[bool]


def by_score(tensor: torch.Tensor | None, args: AttentionArgs) -> ByScore | tuple[()]:
    if tensor is None:
        return ()
    is_mask, columns = tensor.dtype == torch.bool, tensor.shape[3]
    one_row = tensor.stride(2) == 0 and tensor.shape[2] > 1
    tensor = tensor.view(torch.uint8) if is_mask else tensor
    blocks_aligned = args.left is None and (args.packed or args.k_seqs.starts is None)
    vector = VECTOR_BYTES // tensor.itemsize
    if one_row or not (blocks_aligned and is_aligned(tensor) and columns % vector == 0):
        vector = 1
    described = strided(tensor, aligned=vector > 1)
    assert described is not None
    if tensor.stride(3) == 1:
        described = described._replace(column=Const(1))
    return ByScore(described, Aligned(columns, vector), *map(Const, (vector, one_row, args.packed, is_mask)))


@triton.jit
def elements_of(array: ByScore, tile: Tile, block: Block) -> tl.tuple:
    """Pointers to a block's elements, and which of them lie in the tile's rows and in the tensor."""
    first = block.key if array.packed else tile.k_start + block.key
    columns = first // array.vector * array.vector + block.columns  # the rounding only tells the compiler
    head = as_column(tile.head)
    if array.one_row:
        starts, in_rows = row_pointers(array.tensor, tile.batch, head, 0), as_mask(tile.row_end > 0)
    else:
        rows = block.row + block.rows
        starts = row_pointers(array.tensor, tile.batch, head, tile.q_start + rows)
        in_rows = (rows >= 0) & (rows < tile.row_end)
    return starts + columns.to(tl.int64) * array.tensor.column, in_rows & (columns < array.columns)


@triton.jit
def load_bias(bias: ByScore, tile: Tile, block: Block) -> tl.tensor:
    """Load a block of the bias, `[rows, keys]` or `[1, keys]`, in its own dtype. With no bias this is an unused 0."""
    if len(bias) == 0:
        return 0.0
    else:
        pointers, inside = elements_of(bias, tile, block)
        return tl.load(pointers, inside, 0)


@triton.jit
def as_fp32(bias: tl.tensor) -> tl.tensor:
    """Convert a bias to fp32. Finite fp64 values are clamped, so that they stay finite."""
    if bias.dtype == tl.float64:
        bias = tl.where(tl.abs(bias) < float("inf"), tl.minimum(tl.maximum(bias, -_FP32_MAX), _FP32_MAX), bias)
    return bias.to(tl.float32)
