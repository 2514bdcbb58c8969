"""The scales of 8-bit operands. Kernels multiply the codes, and apply each scale where that is cheapest.

| Scale | Applied to |
|---|---|
| Q's; K's for a whole head or page | each row of scores, inside the softmax's multiply-add if nothing comes between |
| K's for each token | each column of scores |
| K's for each channel, in a cache | Q's columns; or K itself, where it is upcast anyway |
| V's for a whole head | the output's divisor |
| V's for each channel | the output's columns |
| V's for each token | each column of P; or V itself, where it is upcast anyway |
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.paged_kv import PageTable, pages_of, rows_in, table_of
from octile.kernels.attention.scheduler import Tile
from octile.kernels.attention.softmax import as_column
from octile.kernels.common.interpreter import as_mask
from octile.kernels.common.strided import Strided, row_pointers, strided
from octile.kernels.common.types import Constexpr, Maybe
from octile.runtime.arguments import Const


class Scale(NamedTuple):
    tensor: Maybe[Strided]  # [batch or pages, heads, rows, dim], any float, broadcast by strides of 0
    table: Maybe[PageTable]  # if the scales lie in pages
    by_token: Constexpr[bool]
    by_channel: Constexpr[bool]
    by_page: Constexpr[bool]  # by token, but constant through each block of keys


def varies(scale: torch.Tensor | None, axis: int) -> bool:
    """Whether a `[batch, heads, rows, dim]` scale changes along an axis."""
    return scale is not None and scale.stride(axis) != 0 and scale.shape[axis] > 1


def scale_of(scale: torch.Tensor | None, by_page: bool = False) -> Scale | tuple[()]:
    if scale is None:
        return ()
    return Scale(strided(scale), (), Const(by_page or varies(scale, 2)), Const(varies(scale, 3)), Const(by_page))


def key_and_value_scales(args: AttentionArgs) -> list[Scale | tuple[()]]:
    scales = [scale_of(args.scales.k, by_page=args.pages_keys), scale_of(args.scales.v)]
    for index, by_token in enumerate(() if args.pages is None else (args.pages.k_scale, args.pages.v_scale)):
        if by_token is not None:
            scales[index] = Scale(strided(by_token), table_of(args), Const(True), Const(False), Const(False))
    return scales


@triton.jit
def of_rows(scale: Scale, tile: Tile, rows: tl.tensor) -> tl.tensor:
    """The scale of each query row, or 1 for rows outside the tile. A scale that is not by token stays a scalar."""
    if scale.by_token:
        rows, inside = tile.q_start + rows, (rows >= 0) & (rows < tile.row_end)
    else:
        rows, inside = 0, as_mask(tile.row_end > 0)
    return tl.load(row_pointers(scale.tensor, tile.batch, tile.head, rows), inside, 1.0).to(tl.float32)


@triton.jit
def of_kv_head(scale: Scale, tile: Tile) -> tl.tensor:
    """The scale of the tile's KV head if it is constant through that head, and otherwise 1."""
    if len(scale) == 0 or scale.by_token or scale.by_channel:
        return tl.cast(1, tl.float32)
    else:
        pointer = row_pointers(scale.tensor, tile.kv_batch, tile.kv_head, 0)
        return tl.load(pointer, as_mask(tile.key < tile.key_end), 1.0).to(tl.float32)


@triton.jit
def of_keys(scale: Scale, tile: Tile, key: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """The scale of each key if there is one for each token, and otherwise 1. Keys past the tile's end get 0."""
    if len(scale) == 0 or not scale.by_token:
        return tl.cast(1, tl.float32)
    else:
        keys = key if scale.by_page else key + offsets
        pages = pages_of(scale.table, tile, keys)
        rows, present = rows_in(scale.table, tile, keys, pages)
        return tl.load(row_pointers(scale.tensor, pages, tile.kv_head, rows), present, 0.0).to(tl.float32)


@triton.jit
def of_channels(scale: Scale, tile: Tile, columns: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """The scale of each column if there is one for each channel, and otherwise 1."""
    if len(scale) == 0 or not scale.by_channel:
        return tl.cast(1, tl.float32)
    else:
        first = row_pointers(scale.tensor, tile.kv_batch, as_column(tile.kv_head), 0)
        inside = (columns < DIM) & as_mask(tile.key < tile.key_end)
        return tl.load(first + columns * scale.tensor.column, inside, 0.0).to(tl.float32)
