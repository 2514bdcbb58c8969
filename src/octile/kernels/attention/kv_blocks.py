"""The KV-block iterator: which blocks of keys a tile visits. Every attention loop, producer or consumer, goes by it.

    blocks = kv_blocks(tile)
    for cursor in range(blocks.begin, blocks.end, BLOCK_N):    # or down from `last_cursor`, as Hopper's prefill goes
        key = key_at(blocks, cursor)

Triton loops only over a `range`, so the iterator is a range of cursors and a map from cursors to keys. A cursor counts
the keys that are visited. Those are one contiguous run, so the map is the identity and compiles to nothing. A list of
blocks would change `kv_blocks` and `key_at`, and no loop. Split-KV gives a CTA part of a tile's run, with `narrowed`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.attention.scheduler import Tile
from octile.kernels.common.types import Int32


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
