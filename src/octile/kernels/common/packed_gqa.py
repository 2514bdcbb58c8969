"""Packed GQA: a block's row r is head `r % heads` of token `r // heads`. The sizes are not compiled in."""

from typing import NamedTuple

from octile.kernels.common.fast_divmod import Divisor, divisor
from octile.kernels.common.types import Int32

MOST_PACKED = 16  # heads in a block. A larger GQA group is divided among several


class Packing(NamedTuple):
    heads: Int32  # query heads of one KV head
    tokens: Int32  # as many as fit; any rows after theirs are spare
    by_heads: Divisor
    by_tokens: Divisor


def packing_of(rows: int, heads: int) -> Packing:
    return Packing(heads, rows // heads, divisor(heads), divisor(rows // heads))
