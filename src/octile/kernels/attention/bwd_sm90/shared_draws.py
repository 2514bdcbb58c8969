"""Dropout's random bytes for a transposed block.

There a draw's 16 bytes belong to the same lane of all four warps. Each thread would have to make four times the draws
that it does in the forward pass. Instead each warp draws for a quarter of the queries, and they swap words through
shared memory. A word has the bytes of two queries and two keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octile.kernels.attention.dropout import Dropout, Stream, eight_bytes
from octile.kernels.attention.mask import Block
from octile.kernels.sm90.wgmma import column_numbers, row_numbers

# The words have a row for each 16 keys. A column counts through 16 queries, a lane, and its two neighbouring queries.
_AS_DRAWN = gl.constexpr(gl.BlockedLayout([1, 2], [1, 32], [1, 4], [1, 0]))
_AS_USED = gl.constexpr(gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))


@gluon.jit
def draws_buffer(dropout: Dropout, QUERIES: gl.constexpr) -> gl.shared_memory_descriptor:
    if len(dropout) == 0:
        return 0
    else:
        return gl.allocate_shared_memory(gl.uint32, [4, 4 * QUERIES], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def start_draws(buffer: gl.tensor, dropout: Dropout, stream: Stream, block: Block) -> None:
    """Draw for a block whose first key is a multiple of 64."""
    if len(dropout) > 0:
        words = gl.zeros([4, 4 * block.rows.numel], gl.uint32, _AS_DRAWN)
        band, column = row_numbers(words), column_numbers(words)
        rows, residue = column >> 6 << 4 | column & 7, column >> 3 & 7
        upper = eight_bytes(stream, block.row, rows, block.key >> 6, residue) >> 16 * band
        lower = eight_bytes(stream, block.row, rows | 8, block.key >> 6, residue) >> 16 * band
        buffer.store(upper.to(gl.uint32) & 0xFFFF | lower.to(gl.uint32) << 16)


@gluon.jit
def take_draws(buffer: gl.tensor, like: gl.tensor) -> gl.tensor:
    """`random_bytes` of the block, in the layout of `like`."""
    words = buffer.load(_AS_USED)
    each = gl.join(gl.join(words << 24, words << 16), gl.join(words << 8, words))
    each = each.reshape([4, like.shape[1] // 16, 8, 4, 2, 2, 2]).permute(0, 5, 2, 1, 6, 3, 4).reshape(like.shape)
    return gl.convert_layout(each, like.type.layout, assert_trivial=True)
