"""How the programs that each hold a section of a very wide row share its sums and its maximum.

Each posts its value with a flag beside it, and reads the others' once all have landed. The launch is cooperative, and
its grid is a multiple of a row's sections, so those always run side by side and the wait cannot deadlock.
"""

import torch
import triton
import triton.language as tl

from octile.kernels.portable.rows.tiles import Tile

MOST_SECTIONS = tl.constexpr(32)
MEAN, VARIANCE, MAXIMUM = map(tl.constexpr, range(3))
_TOPICS = tl.constexpr(3)
_POSTED = tl.constexpr(1 << 32)


def empty_board(items: int, like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(items * _TOPICS.value, dtype=torch.int64)


@triton.jit
def meet(board: tl.tensor, tile: Tile, ours: tl.tensor, TOPIC: tl.constexpr) -> tl.tensor:
    """Every section's value, and then zeros, as `[1, 1, MOST_SECTIONS]`. `ours` is `[1, 1, 1]`, of 32 bits."""
    sections = tl.arange(0, MOST_SECTIONS)[None, None, :]
    posts = board + (tile.block.to(tl.int64) * _TOPICS + TOPIC) * tile.sections + sections
    tl.store(posts, ours.to(tl.uint32, bitcast=True).to(tl.int64) | _POSTED, sections == tile.section)
    theirs = tl.load(posts, sections < tile.sections, _POSTED, volatile=True)
    while tl.min(theirs) == 0:
        theirs = tl.load(posts, sections < tile.sections, _POSTED, volatile=True)
    return theirs.to(tl.uint32).to(ours.dtype, bitcast=True)
