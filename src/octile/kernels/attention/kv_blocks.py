"""The KV-block iterator: which blocks of keys a tile visits. Every attention loop, producer or consumer, goes by it.

    blocks = kv_blocks(tile)
    for cursor in range(blocks.begin, blocks.end, BLOCK_N):    # or down from `last_cursor`, as Hopper's prefill goes
        key = key_at(blocks, cursor)

Triton loops only over a `range`, so the iterator is a range of cursors and a map from cursors to keys. A cursor counts
the keys that are visited. Those are usually one contiguous run, so the map is the identity and compiles to nothing.
Split-KV gives a CTA part of a tile's run, with `narrowed`.

A loop that also serves block-sparse calls takes its range from `listed_blocks`, and its keys from `block_at`. With
lists, a cursor counts through the tile's list. Without, those two are `kv_blocks` and `key_at`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.scheduler import Tile, with_keys
from octile.kernels.common.interpreter import as_mask
from octile.kernels.common.strided import Strided, row_pointers, strided
from octile.kernels.common.types import Constexpr, Int32, Maybe, Pointer
from octile.runtime.arguments import Const


class KVBlocks(NamedTuple):
    """A range of cursors. Blocks are laid from `begin`, so only the last may be partial."""

    begin: Int32
    end: Int32


@triton.jit
def kv_blocks(tile: Tile) -> KVBlocks:
    return KVBlocks(tile.key, tile.key_end)


@triton.jit
def key_at(blocks: KVBlocks, cursor: tl.tensor) -> tl.tensor:
    """The key at a cursor, or at each of a tensor of cursors. One past `blocks.end` gives a key past the tile's end."""
    return cursor


@triton.jit
def last_cursor(blocks: KVBlocks, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Where the last block begins. A tile that sees no key counts as having one block, which is wholly masked."""
    return blocks.begin + tl.maximum(blocks.end - blocks.begin - 1, 0) // BLOCK_N * BLOCK_N


@triton.jit
def narrowed(tile: Tile, origin: tl.tensor, begin: tl.tensor, end: tl.tensor, BLOCK_N: tl.constexpr) -> Tile:
    """The tile with only its blocks `begin` to `end`, in a numbering in which its first block is `origin`."""
    key = tile.key + (begin - origin).to(tl.int32) * BLOCK_N
    key_end = tl.minimum(tile.key + (end - origin).to(tl.int32) * BLOCK_N, tile.key_end)
    number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, _, _ = tile
    return Tile(number, batch, head, kv_batch, kv_head, q_start, k_start, shift, row, row_end, key, key_end)


# --- Block-sparse lists. A tile lies within one query block, and a step within one key block.


class Lists(NamedTuple):
    indices: Strided  # [sequences, heads, query blocks, entries] int32 or int64
    counts: Maybe[Strided]  # [sequences, heads, query blocks] int32 or int64
    order: Maybe[tuple[Pointer]]  # [work tiles] int32: their numbers, in the order in which to take them
    query_blocks: Int32
    entries: Int32
    size: Constexpr[int]


def lists_of(args: AttentionArgs) -> Lists | tuple[()]:
    if args.blocks is None:
        return ()
    indices, counts, size = args.blocks
    return Lists._make((strided(indices), strided(counts) or (), (), *indices.shape[2:], Const(size)))


@triton.jit
def in_order(lists: Lists, place: tl.tensor) -> tl.tensor:
    """The number of the work tile at a place in the queue."""
    if len(lists) > 0 and len(lists.order) > 0:
        return tl.load(lists.order[0] + place)
    else:
        return place


@triton.jit
def listed_blocks(lists: Lists, tile: Tile) -> KVBlocks:
    """The cursors of the tile's list. A count is clamped, and a query block that has no list sees no key."""
    if len(lists) == 0:
        return kv_blocks(tile)
    else:
        query_block = tile.row // lists.size
        count = tl.where((tile.row_end > 0) & (query_block < lists.query_blocks), lists.entries, 0)
        if len(lists.counts) > 0:
            given = tl.load(row_pointers(lists.counts, tile.sequence, tile.head, query_block), as_mask(count > 0), 0)
            count = tl.minimum(tl.maximum(given, 0), count).to(tl.int32)
        return KVBlocks(0 * count, count * lists.size)


@triton.jit
def block_at(lists: Lists, tile: Tile, blocks: KVBlocks, cursor: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """The first key of the step at a cursor, and the tile as that step must see it.

    A listed block is cut to the keys that the tile may see, because those before a window may hold NaN. The tile then
    ends where the block does, so loads and masks need know nothing of lists. An entry that names none has no keys.
    """
    if len(lists) == 0:
        return key_at(blocks, cursor), tile
    else:
        cursor = tl.cast(cursor, tl.int32)  # the interpreter's loops count in Python's ints
        entry = (cursor // lists.size).to(tl.int64) * lists.indices.column
        pointer = row_pointers(lists.indices, tile.sequence, tile.head, tile.row // lists.size) + entry
        index = tl.load(pointer, as_mask(cursor < blocks.end), -1)
        first = tl.minimum(tl.maximum(index, -1), tile.key_end // lists.size + 1).to(tl.int32) * lists.size
        first += cursor % lists.size
        key, key_end = tl.maximum(first, tile.key), tl.minimum(first + BLOCK_N, tile.key_end)
        key, key_end = tl.where(key < key_end, key, 0), tl.where(key < key_end, key_end, 0)
        return key, with_keys(tile, key, key_end)
