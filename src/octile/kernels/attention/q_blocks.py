"""The query-block iterator: which blocks of queries a tile of keys visits in the backward pass.

    blocks = query_blocks(readers, window, tile, key, BLOCK_M, BLOCK_N)
    for cursor in range(blocks.begin, blocks.end, BLOCK_M):
        row = row_at(readers, tile, cursor)

It mirrors `kv_blocks.py`. `tile` is one head of a whole sequence. Without `blocks`, a cursor is a row. With them, it
counts through the query blocks whose lists name the tile's key block.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.mask import Window, rows_to_visit
from octile.kernels.attention.scheduler import Tile
from octile.kernels.common.interpreter import as_mask
from octile.kernels.common.strided import Strided, row_pointers, strided
from octile.kernels.common.types import Constexpr, Int32
from octile.runtime.arguments import Const
from octile.runtime.plans.tensors import made_by, real

_QUERY_BITS = tl.constexpr(32)


class QueryBlocks(NamedTuple):
    """A range of cursors."""

    begin: Int32
    end: Int32


class Readers(NamedTuple):
    """The lists of `blocks`, turned round: each entry as `key block << 32 | query block`, in rising order."""

    pairs: Strided  # [sequences, heads, count] int64
    count: Int32
    size: Constexpr[int]


def _sorted_pairs(indices: torch.Tensor, counts: torch.Tensor | None) -> torch.Tensor:
    """An entry that names no block comes before all that do, or after them."""
    query_blocks, entries = (torch.arange(size, device=indices.device) for size in indices.shape[2:])
    named = indices.long().clamp(-1, torch.iinfo(torch.int32).max)
    if counts is not None:
        named = named.where(entries < counts[..., None], -1)
    return (named * (1 << _QUERY_BITS.value) + query_blocks[:, None]).flatten(2).sort().values.contiguous()


def readers_of(args: AttentionArgs) -> Readers | tuple[()]:
    """Sorting takes memory in proportion to the lists, where a mask of blocks would be quadratic in the length."""
    if args.blocks is None:
        return ()
    indices, counts, size = args.blocks
    lists = [x for x in (indices, counts) if x is not None]
    distinct = tuple(slice(None if any(x.stride(axis) != 0 for x in lists) else 1) for axis in range(2))
    shape = *indices[distinct].shape[:2], indices.shape[2] * indices.shape[3]
    operands = real(indices[distinct]), None if counts is None else real(counts[distinct])
    pairs = made_by(_sorted_pairs, operands, shape, torch.int64, indices.device)
    return Readers._make((strided(pairs.expand(*indices.shape[:2], shape[2])), shape[2], Const(size)))


@triton.jit
def _count_below(readers: Readers, tile: Tile, first: tl.tensor, second: tl.tensor) -> tl.tuple:
    """How many of a head's pairs are less than each of two. Both bisections share one loop, so their loads overlap."""
    below_first, below_second, candidates = 0 * tile.head, 0 * tile.head, readers.count + 1 + 0 * tile.head
    while candidates > 1:
        half = candidates // 2
        at_first = tl.load(row_pointers(readers.pairs, tile.sequence, tile.head, below_first + half - 1))
        at_second = tl.load(row_pointers(readers.pairs, tile.sequence, tile.head, below_second + half - 1))
        below_first += tl.where(at_first < first, half, 0)
        below_second += tl.where(at_second < second, half, 0)
        candidates -= half
    return below_first, below_second


@triton.jit
def query_blocks(
    readers: Readers, window: Window, tile: Tile, key: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> QueryBlocks:
    """The cursors of the queries that may see any of the block of keys from `key`."""
    first, last = tl.maximum(key, tile.key), tl.minimum(key + BLOCK_N, tile.key_end)
    begin, end = rows_to_visit(window, tile.shift, first, last, tile.row_end, BLOCK_M)
    if len(readers) == 0:
        return QueryBlocks(begin, end)
    else:
        of_key = tl.cast(key // readers.size, tl.int64) << _QUERY_BITS
        low, high = _count_below(readers, tile, of_key + begin // readers.size, of_key + tl.cdiv(end, readers.size))
        return QueryBlocks(
            low.to(tl.int64) * readers.size, tl.where(begin < end, high, low).to(tl.int64) * readers.size
        )


@triton.jit
def row_at(readers: Readers, tile: Tile, blocks: QueryBlocks, cursor: tl.tensor) -> tl.tensor:
    """The first row of the step at a cursor. In a listed block it may lie past the sequence's end."""
    if len(readers) == 0:
        return tl.cast(cursor, tl.int32)
    else:
        cursor = tl.cast(cursor, tl.int64)  # the interpreter's loops count in Python's ints
        pointer = row_pointers(readers.pairs, tile.sequence, tile.head, cursor // readers.size)
        query_block = tl.load(pointer, as_mask(cursor < blocks.end), 0).to(tl.int32)
        return query_block * readers.size + (cursor % readers.size).to(tl.int32)
