"""Where a block of scores lies in its sequence."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Block(NamedTuple):
    """Score (r, c) is that of query `row + r` and key `key + c`.

    The corner stays apart from the offsets, because those are nearly constants: the compiler knows them for each
    register, but for a few bits that name the thread.
    """

    row: Any  # a multiple of 16
    key: Any
    rows: Any  # [rows, 1], from 0 up
    columns: Any  # [1, keys], from 0 up


@triton.jit
def split_keys(block: Block) -> tl.tuple:
    """Key numbers as two terms: a constant for each register of a tensor core's result, and one for each thread.

    Moving the second to the other side of a comparison or a difference saves a register for every column.
    """
    return block.columns & ~6, block.key + (block.columns & 6)
